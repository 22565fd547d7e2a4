"""Products with their epilogues, and projections of one input, as launches of the Hopper kernel."""

import operator
from collections.abc import Sequence

from torch.fx import Node

from kernelarc.compiler.ir import Kernel, Program, aten, set_code, value
from kernelarc.compiler.move import KnobValues, Move, Phase, each_alone
from kernelarc.compiler.patterns.fused_products import Fused, Linear, find_groups
from kernelarc.kernels.gemm.hopper import inner_axis
from kernelarc.kernels.gemm.ranking import CLUSTERS, SPLITS, ranked
from kernelarc.kernels.gemm.tilings import Form, Tiling, is_possible
from kernelarc.problem.recipe import Knobs

_MATMUL = Kernel("kernels.gemm.hopper", "matmul")
_PROJECTIONS = Kernel("kernels.gemm.hopper", "projections")
_AUTO = "auto"
_TILES: KnobValues = {
    "tile": range(12),  # a rank in each product's own list
    "cluster": [_AUTO, *(f"{down}x{across}" for down, across in CLUSTERS)],
    "split_k": [_AUTO, *SPLITS],
}
_PIPELINES: KnobValues = {
    "streamed": ["ab", "a", "", "b"],
    "band": [_AUTO, 2, 4, 8, 16, 1],
    "stages": [_AUTO, 4, 6, 3],
    "overlap": [True, False],
}


def _linears(group: Sequence[Fused]) -> list[Linear]:
    return [linear for fused in group for linear in (fused.first, fused.up) if linear]


def form_of(group: Sequence[Fused]) -> Form:
    linears = _linears(group)
    product = group[0].first.product
    a = value(product.a).reshape(-1, product.sizes[2])
    return Form(
        a.dtype,
        inner_axis(a, 1) == 0,
        inner_axis(product.b_value, 0) == 1,
        len(linears),
        all(len(linear.columns) % 8 == 0 for linear in linears),
        any(linear.bias for linear in linears),
        group[0].activation,
        group[0].up is not None,
        group[0].residual is not None,
    )


def _tiling(tilings: list[Tiling], knobs: Knobs) -> Tiling:
    """A product that cannot have the cluster or the split that is asked for keeps its own."""
    asked = [
        tiling
        for tiling in tilings
        if knobs.get("cluster", _AUTO) in (_AUTO, f"{tiling.cluster_m}x{tiling.cluster_n}")
        and knobs.get("split_k", _AUTO) in (_AUTO, tiling.split_k)
    ]
    best = {tiling[:2]: tiling for tiling in reversed(asked or tilings)}  # of each size of tile
    return sorted(best.values(), key=tilings.index)[int(str(knobs["tile"])) % len(best)]


def operands(program: Program, linear: Linear) -> tuple[Node, Node | None]:
    b = program.transposed(linear.product.rows(program))
    bias = linear.bias
    columns = linear.columns
    if len(columns) == linear.product.sizes[1]:
        return b, bias
    bucket = (-1, columns.start, len(columns))
    return program.call(aten.narrow.default, b, *bucket), bias and program.call(aten.narrow.default, bias, *bucket)


def _call(program: Program, group: Sequence[Fused]) -> tuple[Node, list[Node]]:
    """The launch, and each member's result."""
    first = group[0]
    a = group[0].first.product.a
    likes = [value(a).new_empty((*value(a).shape[:-1], len(fused.first.columns))) for fused in group]
    bs, biases = zip(*(operands(program, linear) for linear in _linears(group)), strict=True)
    if len(group) > 1:
        call = program.call(_PROJECTIONS, a, list(bs), list(biases), like=likes)  # type: ignore[arg-type]
        return call, [program.call(operator.getitem, call, index) for index in range(len(group))]
    options = {"bias": biases[0], "activation": first.activation, "residual": first.residual}
    options |= {"up": bs[1], "up_bias": biases[1]} if first.up else {}
    if first.residual:
        options["residual"] = shaped(program, first.residual, likes[0].shape)
    call = program.call(_MATMUL, a, bs[0], like=likes[0], **{name: given for name, given in options.items() if given})
    return call, [call]


def shaped(program: Program, node: Node, shape: Sequence[int]) -> Node:
    return node if value(node).shape == shape else program.call(aten.reshape.default, node, list(shape))


def _set_tiling(call: Node, tiling: Tiling, form: Form, k: int) -> None:
    set_code(call, "tiling", f"hopper.{tiling!r}")
    call.meta["hopper"] = tiling, form, k


def choose_tiling(call: Node, form: Form, linears: Sequence[Linear], knobs: Knobs) -> None:
    m, _, k = linears[0].product.sizes
    tilings = ranked(form, m, tuple(len(linear.columns) for linear in linears), k)
    _set_tiling(call, _tiling(tilings, knobs), form, k)


def _use_hopper(program: Program, knobs: Knobs) -> bool:
    """From the last product backwards, so that no operand has been replaced before it is used."""
    groups = find_groups(program)
    for group in groups:
        with program.before(group[0].last):
            call, results = _call(program, group)
            results = [shaped(program, new, value(old.last).shape) for old, new in zip(group, results, strict=True)]
        choose_tiling(call, form_of(group), _linears(group), knobs)
        for fused, result in zip(group, results, strict=True):
            program.replace(fused.last, result)
    program.prune()
    return bool(groups)


def _adjust(program: Program, knobs: Knobs) -> bool:
    changed = False
    for call in (node for node in program.nodes if "hopper" in node.meta):
        tiling, form, k = call.meta["hopper"]
        adjusted = tiling._replace(**{name: chosen for name, chosen in knobs.items() if chosen != _AUTO})
        if adjusted != tiling and is_possible(adjusted, form, k):
            _set_tiling(call, adjusted, form, k)
            changed = True
    return changed


HOPPER_GEMM = Move(
    "hopper_gemm",
    "a 16-bit product with bias, activation, gate and residual, or up to three projections, as one CUDA kernel",
    _use_hopper,
    slot="product",
    runs_on=lambda target: target.is_hopper,
    knobs=lambda _: _TILES,
    priors=lambda _: each_alone({**_TILES, "tile": range(4), "split_k": [_AUTO, 1, 2]}),
    phase=Phase.MATMUL,
)
GEMM_PIPELINE = Move(
    "gemm_pipeline",
    "that kernel's schedule: its stages, its order of tiles, what L2 keeps, and when results are stored",
    _adjust,
    needs="hopper_gemm",
    runs_on=lambda target: target.is_hopper,
    knobs=lambda _: _PIPELINES,
    priors=lambda _: each_alone(_PIPELINES)[1:],
    phase=Phase.MATMUL,
)
