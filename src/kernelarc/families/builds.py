"""Builds a rewritten program's CUDA kernels side by side. Its plan would build each in turn, when it gets there."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from torch.fx import Node
from torch.fx.node import map_arg

from kernelarc.compiler.ir import is_symbolic, value
from kernelarc.compiler.program import Program
from kernelarc.compiler.symbolic import at_first_sizes
from kernelarc.families.fp32_convolution import DIRECT, HALO
from kernelarc.families.hopper_convolution import DENSE, DEPTHWISE
from kernelarc.families.hopper_gemm import BUILDS
from kernelarc.families.split_fp32 import SPLIT_BUILDS
from kernelarc.kernels.convolution import dense, depthwise
from kernelarc.kernels.convolution.epilogue import Axis, Epilogue
from kernelarc.kernels.convolution.fp32 import launch as fp32
from kernelarc.kernels.convolution.fp32.tilings import Column, Tile
from kernelarc.kernels.convolution.tilings import Tiling
from kernelarc.kernels.gemm import launch


class _Build(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    macros: tuple[tuple[str, Any], ...] = ()


def _of_convolution(call: Node, multiprocessors: int) -> Iterator[_Build]:
    operands: Any = map_arg(call.args, at_first_sizes)
    source, weight, sides, parts, tile = operands
    axes = tuple(Axis(*axis) for axis in sides)
    macros = tuple(Epilogue(**parts).macros(source.dtype).items())
    if call.target == DEPTHWISE:
        arguments = (source.shape[1:], weight.shape[2:], axes, tuple(tile), "norm" in call.kwargs)
        yield _Build(depthwise.kernel, arguments, macros)
        return
    tiling = Tiling(*tile)
    sizes = dense.sizes_of(at_first_sizes(call).shape, weight.shape, weight.shape[1] < source.shape[1])
    _, first_turns = tiling.grid(sizes, multiprocessors)
    # A block with several tiles may have another kernel, and a later batch should not wait for that.
    for turns in (1, 2) if is_symbolic(value(call)) else (first_turns,):
        keeps_weights = tiling.memory(sizes, turns).keeps_weights
        settings = dense.settings(source, sizes, weight.shape[-1], axes[-1], keeps_weights)
        yield _Build(dense.kernel, (tiling, *settings), macros)


def _of_fp32_convolution(call: Node) -> _Build:
    operands: Any = map_arg(call.args, at_first_sizes)
    source, weight, axes, parts, choice, _ = operands
    pooling = call.kwargs.get("pooling")
    form = fp32.form_of(source, weight, axes, parts.get("residual"), at_first_sizes(call), bool(pooling))
    macros = tuple(Epilogue(**parts).macros(source.dtype).items())
    if call.target == DIRECT:
        return _Build(fp32.direct_kernel, (form.for_columns(), Column(*choice)), macros)
    return _Build(fp32.halo_kernel, (form, form.layouts, Tile(*choice), pooling), macros)


def _needed(program: Program, multiprocessors: int) -> Iterator[_Build]:
    for node in program.nodes:
        for form_and_tiling in node.meta.get(BUILDS, ()):
            yield _Build(launch.kernel, form_and_tiling)
        for function, arguments in node.meta.get(SPLIT_BUILDS, ()):
            yield _Build(function, arguments)
        if node.target in (DENSE, DEPTHWISE):
            yield from _of_convolution(node, multiprocessors)
        if node.target in (HALO, DIRECT):
            yield _of_fp32_convolution(node)


def start(program: Program, multiprocessors: int) -> list[Future[Any]]:
    """The plan finds them in the cache on disk. It meets any error again, and reports it."""
    threads = ThreadPoolExecutor()
    distinct = dict.fromkeys(_needed(program, multiprocessors))
    started = [threads.submit(build.function, *build.arguments, **dict(build.macros)) for build in distinct]
    threads.shutdown(wait=False)
    return started
