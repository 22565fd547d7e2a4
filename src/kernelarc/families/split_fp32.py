"""FP32 products on tensor cores, with their epilogues."""

import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Node

from kernelarc.compiler.ir import Kernel, aten, is_symbolic, operation, tensor_argument, value
from kernelarc.compiler.move import KnobValues, Move, Phase
from kernelarc.compiler.patterns.epilogues import Epilogue, find_epilogues, in_groups
from kernelarc.compiler.patterns.fp32_stages import fits_the_fp32_kernels, fp32_stages
from kernelarc.compiler.patterns.products import Product, Traits
from kernelarc.compiler.patterns.prologues import widens
from kernelarc.compiler.patterns.stages import Linear
from kernelarc.compiler.patterns.steps import shaped
from kernelarc.compiler.program import Program, Role
from kernelarc.compiler.symbolic import tuned
from kernelarc.kernels.gemm import split
from kernelarc.kernels.gemm.fp32 import costs
from kernelarc.kernels.gemm.fp32.costs import HopperTiling, Task
from kernelarc.kernels.gemm.fp32.epilogue import Ending
from kernelarc.kernels.gemm.split import AnyTiling, Portable, Thirds, Tiling
from kernelarc.ops.products import FP32_MATMUL, FP32_PROJECTIONS, allows_tf32
from kernelarc.problem.recipe import Knobs

SPLIT_BUILDS = "split builds"  # in the `meta` of a call: the functions that build its kernels, with their arguments
_MATMUL = Kernel("kernels.gemm.split", "matmul", FP32_MATMUL)
_PROJECTIONS = Kernel("kernels.gemm.split", "projections", FP32_PROJECTIONS)
_AUTO = "auto"
_Tiling = TypeVar("_Tiling", HopperTiling, Portable)
_KNOBS: KnobValues = {
    "tile": [_AUTO, *range(8)],  # a rank in each product's own list
    "block_m": [_AUTO, 128, 64],
    "block_n": [_AUTO, 128, 112, 96, 80, 64],
    "stages": [_AUTO, 4, 3, 2],
}
_DEFAULT: Knobs = dict.fromkeys(_KNOBS, _AUTO)
_PRIORS: list[Knobs] = [{}, {"tile": 0}, {"tile": 1}, {"block_m": 128}, {"tile": 2}, {"tile": 3}, {"tile": 4}]
_PORTABLE = (Portable(128, 64), Portable(64, 64), Portable(64, 32), Portable(128, 128, 2))
_GROWTH = 8  # sizes that vary are also expected to be this many times smaller, and larger


def _dtypes(product: Product) -> tuple[torch.dtype, torch.dtype]:
    """Returns the narrowest types in which the kernels can take its operands. BF16 holds every FP8 number."""
    a, b = (torch.bfloat16 if one.dtype.itemsize == 1 else one.dtype for one in product.prologues)
    if a == b:
        return a, b
    return (torch.float32 if a == torch.float16 else a), (torch.float32 if b == torch.float16 else b)


def _at_tuned_sizes(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    shape = list(map(tuned, tensor.shape))
    return torch.empty_strided(shape, list(map(tuned, tensor.stride())), dtype=dtype, device="meta")


def _tasks(epilogue: Epilogue) -> list[Task]:
    """The first is at the tuned sizes. If sizes vary, two more are at smaller and larger ones."""
    product = epilogue.products[0]
    task = split.task_of(*map(_at_tuned_sizes, (value(product.a), product.b_value), _dtypes(product)))
    if stages := fp32_stages(epilogue):
        task = task._replace(n=len(stages.first.columns))
    sizes = dict(zip(("m", "n", "k", "members"), (*product.sizes, product.batch), strict=True))
    varying = {name: getattr(task, name) for name, size in sizes.items() if is_symbolic(size)}
    if not varying:
        return [task]
    smaller = task._replace(**{name: -(-size // _GROWTH) for name, size in varying.items()})
    larger = task._replace(**{name: size * _GROWTH for name, size in varying.items()})
    return [task, smaller, larger]


def _is_default(knobs: Knobs) -> bool:
    return knobs["tile"] == knobs["block_m"] == knobs["block_n"] == _AUTO


def _gains(program: Program, epilogue: Epilogue) -> bool:
    """Whether it is expected to beat the library. Where sizes vary, it may do so only at larger ones."""
    task, *others = _tasks(epilogue)
    if allows_tf32() and task.wide_operands:
        return False
    if program.target.is_hopper:
        stages = fp32_stages(epilogue)
        fuses = stages is not None and stages.residual is not None and not others
        return any(costs.fastest(one, fuses=fuses) for one in (task, *others[1:]))
    return costs.is_portable_quicker(task)


def _asked(tilings: Sequence[_Tiling], knobs: Knobs) -> _Tiling:
    """The sides and the stages are those of halves.cu. A product that it cannot take goes by the rank alone."""
    if sides := [name for name in ("block_m", "block_n") if knobs[name] != _AUTO]:
        halved = [tiling for tiling in tilings if isinstance(tiling, Tiling)]
        tilings = [one for one in halved if all(getattr(one, name) == knobs[name] for name in sides)] or tilings
    tiling = tilings[0 if knobs["tile"] == _AUTO else int(str(knobs["tile"])) % len(tilings)]
    if knobs["stages"] == _AUTO or isinstance(tiling, Thirds):
        return tiling
    return tiling._replace(stages=min(tiling.stages, int(str(knobs["stages"]))))


def _tilings(program: Program, tasks: Sequence[Task], knobs: Knobs) -> AnyTiling | tuple[HopperTiling, ...]:
    """Where sizes vary, the knobs set the tiling for the tuned ones, and others serve the rest."""
    if not program.target.is_hopper:
        return _asked(_PORTABLE, knobs)
    first, *others = tasks
    tiling = _asked(costs.ranked(first), knobs)
    if not others:
        return tiling
    offered = [tiling, *filter(None, map(costs.fastest, others))]
    return tuple(dict.fromkeys(one._replace(split_k=1) for one in offered))


def _a(program: Program, product: Product) -> Node:
    dtype = _dtypes(product)[0]
    return product.a if dtype == torch.float32 else program.cast(product.prologues[0].narrow(program), dtype)


def _b(program: Program, product: Product) -> Node:
    dtype = _dtypes(product)[1]
    if dtype == torch.float32:
        return program.transposed(product.rows(program))
    weight = program.cast(product.prologues[1].narrow(program), dtype)
    return program.transposed(weight) if operation(product.node) == "linear" else weight


def _b_and_bias(program: Program, linear: Linear) -> tuple[Node, Node | None]:
    b = _b(program, linear.product)
    bias = linear.bias.vector(program) if linear.bias else None
    if linear.is_whole:
        return b, bias
    run = (-1, linear.columns.start, len(linear.columns))
    return program.call(aten.narrow.default, b, *run), bias and program.call(aten.narrow.default, bias, *run)


def _like(epilogue: Epilogue) -> Tensor:
    *rows, n = value(epilogue.products[0].node).shape
    stages = fp32_stages(epilogue)
    return value(epilogue.last).new_empty((*rows, len(stages.first.columns) if stages else n))


def _arguments(program: Program, epilogue: Epilogue) -> dict[str, Any]:
    """Returns those of `split.matmul` but `a` and the tiling."""
    product = epilogue.products[0]
    if not (stages := fp32_stages(epilogue)):
        return {"b": _b(program, product), "residual": product.addend}
    b, bias = _b_and_bias(program, stages.first)
    up, up_bias = _b_and_bias(program, stages.up) if stages.up else (None, None)
    like = _like(epilogue)
    return {
        "b": b,
        "bias": bias,
        "factor": stages.factor,
        "scale": stages.scale and stages.scale.vector(program),
        "shift": stages.shift and stages.shift.vector(program),
        "activation": stages.activation,
        "up": up,
        "up_bias": up_bias,
        "residual": stages.residual and shaped(program, stages.residual.unpermuted(program), like.shape),
        "residual_first": stages.residual_first,
        "dtype": None if like.dtype == torch.float32 else like.dtype,
    }


def _builds(task: Task, arguments: dict[str, Any], tilings: AnyTiling | tuple[HopperTiling, ...]) -> list[Any]:
    ending = Ending(
        activation=arguments.get("activation"),
        gated=arguments.get("up") is not None,
        residual=arguments.get("residual") is not None,
        residual_first=arguments.get("residual_first", False),
        dtype=arguments.get("dtype") or torch.float32,
    )
    endings = [ending, Ending()] if ending.gated else [ending]
    offered = [tilings] if isinstance(tilings, AnyTiling) else tilings
    return [build for tiling in offered for one in endings for build in split.builds(task, one, tiling)]


def _rewrite(program: Program, group: Sequence[Epilogue], knobs: Knobs) -> None:
    tasks = list(map(_tasks, group))
    tilings = [_tilings(program, own, knobs) for own in tasks]
    likes = list(map(_like, group))
    with program.before(group[0].last):
        a = _a(program, group[0].products[0])
        arguments = [_arguments(program, epilogue) for epilogue in group]
        if len(group) == 1:
            given = {name: argument for name, argument in arguments[0].items() if argument}
            call = program.call(_MATMUL, a, given.pop("b"), like=likes[0], **given, tiling=tilings[0])
            results = [call]
        else:
            lists = [[own[name] for own in arguments] for name in ("b", "bias", "factor")]
            call = program.call(_PROJECTIONS, a, *lists, tilings, like=likes)  # type: ignore[arg-type]
            results = [program.call(operator.getitem, call, index) for index in range(len(group))]
        results = [epilogue.restored(program, result) for epilogue, result in zip(group, results, strict=True)]
    each = zip(tasks, arguments, tilings, strict=True)
    call.meta[SPLIT_BUILDS] = [build for own, given, tiling in each for build in _builds(own[0], given, tiling)]
    for epilogue, result in zip(group, results, strict=True):
        program.replace(epilogue.last, result)


def _fits_the_portable_kernel(epilogue: Epilogue) -> bool:
    stages = fp32_stages(epilogue)
    return fits_the_fp32_kernels(epilogue) and (stages is None or stages.has_only("factor"))


def _widen_late(program: Program) -> None:
    """References often begin by casting every input up. A kernel between a cast and its use would have it stored."""
    for cast in filter(widens, program.nodes):
        source = tensor_argument(cast, 0)
        if cast.users and source.op == "placeholder" and program.role(source) is not Role.STATE:
            min(cast.users).prepend(cast)


def _use_split(program: Program, knobs: Knobs) -> bool:
    """Unless a knob names a tile, products that would not gain stay with the library."""
    knobs = _DEFAULT | knobs
    takes = fits_the_fp32_kernels if program.target.is_hopper else _fits_the_portable_kernel
    epilogues = find_epilogues(program, takes, traits=Traits.BATCHED)
    if _is_default(knobs):
        epilogues = [epilogue for epilogue in epilogues if _gains(program, epilogue)]
    for group in in_groups(epilogues):
        _rewrite(program, group, knobs)
    program.prune()
    if epilogues:
        _widen_late(program)
    return bool(epilogues)


SPLIT_FP32 = Move(
    "split_fp32",
    "an FP32 product or a batch of them, with its epilogue, as 16-bit products on tensor cores at FP32 accuracy",
    _use_split,
    runs_on=lambda target: target.has_bf16_cores,
    knobs=lambda _: _KNOBS,
    priors=lambda _: [_DEFAULT | prior for prior in _PRIORS],
    phase=Phase.FP32_MATMUL,
)
