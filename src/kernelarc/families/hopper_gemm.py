"""Products with their epilogues, and projections of one input, as launches of the Hopper kernel."""

import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from kernelarc.compiler.ir import Kernel, aten, is_symbolic, set_knob, value
from kernelarc.compiler.move import KnobValues, Move, Phase, each_alone
from kernelarc.compiler.patterns.epilogues import Epilogue, find_epilogues, fits_the_hopper_kernel, in_groups
from kernelarc.compiler.patterns.products import Product
from kernelarc.compiler.patterns.stages import Linear, Stages
from kernelarc.compiler.patterns.steps import shaped
from kernelarc.compiler.program import Program
from kernelarc.compiler.symbolic import tuned
from kernelarc.kernels.gemm.hopper import inner_axis
from kernelarc.kernels.gemm.ranking import (
    CLUSTERS,
    SPLITS,
    for_any_rows,
    least_microseconds,
    library_microseconds,
    ranked,
    suits_narrow_tiles,
)
from kernelarc.kernels.gemm.tilings import Form, Tiling, is_possible
from kernelarc.ops.products import MATMUL_WITH_STAGES, PROJECTIONS
from kernelarc.problem.recipe import Knobs

_MATMUL = Kernel("kernels.gemm.hopper", "matmul", MATMUL_WITH_STAGES)
_PROJECTIONS = Kernel("kernels.gemm.hopper", "projections", PROJECTIONS)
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
_SHORT_K = 256
_FEW_ROWS = 512
_SMALL_WEIGHTS = 1 << 22
_SMALL_TERMS = 1 << 28
_THIN_ROWS = 384
_MARGIN = 1.01
_LAUNCH = 1  # microseconds between two kernels. Ours starts before the last has ended
_BYTES_A_MICROSECOND = 5e6  # of a pointwise kernel, with a part of them in L2
BUILDS = "builds"  # in the `meta` of a call of either GEMM kernel: each form and tiling that it needs


def stages_of(group: Sequence[Epilogue]) -> list[Stages]:
    return [stages for epilogue in group if (stages := epilogue.stages)]


def _linears(group: Sequence[Stages]) -> list[Linear]:
    return [linear for stages in group for linear in stages.linears]


def product_form(product: Product) -> Form:
    a = value(product.a)
    return Form(
        a.dtype,
        a_transposed=not a.is_contiguous() and inner_axis(a.reshape(-1, a.shape[-1]), 1) == 0,
        b_transposed=inner_axis(product.b_value, 0) == 1,
    )


def form_of(group: Sequence[Stages]) -> Form:
    linears = _linears(group)
    first = group[0]
    return product_form(first.first.product)._replace(
        parts=len(linears),
        aligned=all(len(linear.columns) % 8 == 0 for linear in linears),
        bias=any(linear.bias for linear in linears),
        activation=first.activation,
        gated=first.up is not None,
        residual=first.residual is not None,
        factor=any(stages.factor is not None for stages in group),
        scale=first.scale is not None,
        shift=first.shift is not None,
        residual_first=first.residual_first,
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
    bias = linear.bias.vector(program) if linear.bias else None
    if linear.is_whole:
        return b, bias
    run = (-1, linear.columns.start, len(linear.columns))
    return program.call(aten.narrow.default, b, *run), bias and program.call(aten.narrow.default, bias, *run)


def _call(program: Program, group: Sequence[Stages]) -> tuple[Node, list[Node]]:
    """The launch, and each member's result."""
    first = group[0]
    a = first.first.product.a
    likes = [value(a).new_empty((*value(a).shape[:-1], len(stages.first.columns))) for stages in group]
    bs, biases = map(list, zip(*(operands(program, linear) for linear in _linears(group)), strict=True))
    if len(group) > 1:
        factors = [stages.factor for stages in group]
        scaled: dict[str, Any] = {"factors": factors} if any(factors) else {}
        call = program.call(_PROJECTIONS, a, bs, biases, like=likes, **scaled)  # type: ignore[arg-type]
        return call, [program.call(operator.getitem, call, index) for index in range(len(group))]
    options: dict[str, Any] = {
        "bias": biases[0],
        "factor": first.factor,
        "scale": first.scale and first.scale.vector(program),
        "shift": first.shift and first.shift.vector(program),
        "activation": first.activation,
        "up": first.up and bs[1],
        "up_bias": first.up and biases[1],
        "residual": first.residual and shaped(program, first.residual.unpermuted(program), likes[0].shape),
        "residual_first": first.residual_first,
    }
    call = program.call(_MATMUL, a, bs[0], like=likes[0], **{name: given for name, given in options.items() if given})
    return call, [call]


def _set_tilings(call: Node, tilings: Sequence[Tiling], form: Form, k: int) -> None:
    set_knob(call, "tiling", tuple(tilings) if len(tilings) > 1 else tilings[0])
    call.meta["hopper"] = tilings, form, k
    call.meta[BUILDS] = [(form, tiling) for tiling in tilings]


def choose_tiling(call: Node, form: Form, linears: Sequence[Linear], knobs: Knobs) -> None:
    m, _, k = linears[0].product.sizes
    set_tiling(call, form, m, tuple(len(linear.columns) for linear in linears), k, knobs)


def set_tiling(call: Node, form: Form, m: int, widths: tuple[int, ...], k: int, knobs: Knobs) -> None:
    """Where M varies, the knobs set the tiling for its tuned value, and a few others serve the rest."""
    tiling = _tiling(ranked(form, tuned(m), widths, k), knobs)
    _set_tilings(call, for_any_rows(tiling, form, widths, k) if is_symbolic(m) else [tiling], form, k)


def has_fixed_weights(epilogue: Epilogue) -> bool:
    return not any(is_symbolic(value(product.weight)) for product in epilogue.products)


def _takes(epilogue: Epilogue) -> bool:
    return fits_the_hopper_kernel(epilogue) and has_fixed_weights(epilogue)


def _fills_waves_worse(stages: Stages) -> bool:
    """Whether cuBLAS's tiles save more time than a second kernel would take to add a residual or a bias."""
    product = stages.first.product
    m, n, k = product.sizes
    form = form_of([stages])._replace(bias=False, residual=False)
    if m < _THIN_ROWS or form.a_transposed:  # there the library is slower than its tiles suggest
        return False
    adds_apart = stages.residual or (stages.first.bias and product.addend is None)
    added = _LAUNCH + 3 * m * n * form.dtype.itemsize / _BYTES_A_MICROSECOND if adds_apart else 0
    return library_microseconds(form.dtype, m, n, k) * _MARGIN + _LAUNCH + added < least_microseconds(form, m, n, k)


def _is_left_to_the_library(group: Sequence[Stages]) -> bool:
    """Whether cuBLAS is quicker, even with the epilogue in another kernel. The limits were measured on an H200."""
    [first, *others] = group
    product = first.first.product
    m, n, k = product.sizes
    # Rows that are no multiple of 16 bytes are stored an element at a time, and only a long main loop hides that.
    if n % 8 and k < _SHORT_K:
        return True
    if is_symbolic(m):
        return False
    # Such weights are copied in each call.
    if max(product.b_value.stride()) % 8 and m < _FEW_ROWS:
        return True
    if others or not first.first.is_whole or suits_narrow_tiles(form_of(group), m, n, k):
        return False
    is_small = n * k <= _SMALL_WEIGHTS and m * n * k <= _SMALL_TERMS
    return (is_small and first.has_only()) or (first.has_only("residual") and _fills_waves_worse(first))


def _use_hopper(program: Program, knobs: Knobs) -> bool:
    """At its first knobs, it leaves those sites alone where it expects to lose."""
    groups = in_groups(find_epilogues(program, _takes))
    if all(knobs.get(name, values[0]) == values[0] for name, values in _TILES.items()):
        groups = [group for group in groups if not _is_left_to_the_library(stages_of(group))]
    for group in groups:
        stages = stages_of(group)
        with program.before(group[0].last):
            call, results = _call(program, stages)
            results = [epilogue.restored(program, result) for epilogue, result in zip(group, results, strict=True)]
        choose_tiling(call, form_of(stages), _linears(stages), knobs)
        for epilogue, result in zip(group, results, strict=True):
            program.replace(epilogue.last, result)
    program.prune()
    return bool(groups)


def _adjust(program: Program, knobs: Knobs) -> bool:
    changed = False
    for call in (node for node in program.nodes if "hopper" in node.meta):
        (tiling, *others), form, k = call.meta["hopper"]
        adjusted = tiling._replace(**{name: chosen for name, chosen in knobs.items() if chosen != _AUTO})
        if adjusted != tiling and is_possible(adjusted, form, k):
            _set_tilings(call, [adjusted, *others], form, k)
            changed = True
    return changed


HOPPER_GEMM = Move(
    "hopper_gemm",
    "a 16-bit product with bias, scale, activation, gate and residual, or up to three projections, as one CUDA kernel",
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
