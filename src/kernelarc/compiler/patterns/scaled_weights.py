"""Reads experts' weights as FP8 numbers and a scale for each block, however the scales were spread out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.ir import argument, aten, has_fixed_sizes, is_tensor, operation, tensor_argument, value
from kernelarc.compiler.patterns.prologues import prologue_of
from kernelarc.compiler.program import Program

_RESHAPES = ("reshape", "flatten", "unflatten", "unsqueeze", "squeeze")
_COPIES = ("contiguous", "clone")
_MOST_STEPS = 12


class Scales(NamedTuple):
    """A tensor that is constant on blocks."""

    node: Node  # has a number for each block
    block: tuple[int, ...]

    @property
    def shape(self) -> list[int]:
        return [count * size for count, size in zip(value(self.node).shape, self.block, strict=True)]


class ScaledWeights(NamedTuple):
    numbers: Node
    scales: Scales


def _reshaped(program: Program, scales: Scales, shape: Sequence[int]) -> Scales | None:
    """Returns None if its blocks are none in that shape."""
    runs: list[range] = []  # of the strides in the flattened tensor, along which nothing changes
    stride = 1
    for size, along in zip(reversed(scales.shape), reversed(scales.block), strict=True):
        start = runs.pop().start if runs and runs[-1].stop == stride else stride
        runs.append(range(start, stride * along))
        stride *= size
    block = []
    for axis, size in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        fitting = [run for run in runs if stride in run and stride % run.start == run.stop % stride == 0]
        block.append(math.gcd(size, fitting[0].stop // stride) if fitting else 1)
    if math.prod(block) != math.prod(scales.block):
        return None
    counts = [size // along for size, along in zip(shape, block, strict=True)]
    return Scales(program.call(aten.reshape.default, scales.node, counts), tuple(block))


def _expanded(program: Program, scales: Scales, shape: Sequence[int]) -> Scales:
    missing = len(shape) - len(scales.block)
    node = program.call(aten.reshape.default, scales.node, [1] * missing + list(value(scales.node).shape))
    return Scales(node, tuple(size // count for size, count in zip(shape, value(node).shape, strict=True)))


def _sliced(program: Program, scales: Scales, node: Node) -> Scales | None:
    axis = argument(node, "dim")
    taken = range(scales.shape[axis])[argument(node, "start") : argument(node, "end") : argument(node, "step")]
    along = scales.block[axis]
    if taken.step != 1 or not taken:
        return None
    if value(scales.node).shape[axis] == 1:
        return scales._replace(block=_with(scales.block, axis, len(taken)))
    if taken.start % along or taken.stop % along:
        return None
    return scales._replace(
        node=program.call(aten.slice.Tensor, scales.node, axis, taken.start // along, taken.stop // along)
    )


def _with(block: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    changed = list(block)
    changed[axis] = size
    return tuple(changed)


def _is_view_or_cast(node: Node) -> bool:
    """A cast may round the products, which a kernel then need not."""
    is_cast = node.target is aten.to.dtype and value(node).is_floating_point() and value(node).itemsize > 1
    return has_fixed_sizes(node) and (is_cast or operation(node) in (*_RESHAPES, *_COPIES, "permute", "slice"))


def _moved(program: Program, scales: Scales, node: Node) -> Scales | None:
    """Returns the scales after a call that passes `_is_view_or_cast`."""
    name = operation(node)
    if name == "permute":
        order = argument(node, "dims")
        return Scales(program.permuted(scales.node, order), tuple(scales.block[axis] for axis in order))
    if name == "slice":
        return _sliced(program, scales, node)
    return _reshaped(program, scales, value(node).shape) if name in _RESHAPES else scales


def _scales_in(program: Program, node: Node, steps: int = _MOST_STEPS) -> Scales:
    """Any tensor is constant on blocks of one element."""
    as_it_is = Scales(node, (1,) * value(node).ndim)
    name = operation(node)
    repeats = name in ("expand", "repeat") or node.target is aten.repeat_interleave.self_int
    if not (steps and has_fixed_sizes(node) and (repeats or _is_view_or_cast(node))):
        return as_it_is
    source = tensor_argument(node, 0)
    before = _scales_in(program, source, steps - 1)
    shape = value(node).shape
    if name == "to":
        return before._replace(node=program.cast(before.node, value(node).dtype))
    if not repeats:
        return _moved(program, before, node) or as_it_is
    if name == "repeat_interleave":
        is_along_an_axis = argument(node, "dim") is not None
        return _expanded(program, before, shape) if is_along_an_axis else as_it_is
    sizes = zip(reversed(value(source).shape), reversed(shape), strict=False)
    return _expanded(program, before, shape) if all(size in (1, grown) for size, grown in sizes) else as_it_is


def scaled_weights(program: Program, node: Node, steps: int = _MOST_STEPS) -> ScaledWeights | None:
    """Adds the calls that it needs to the graph, also where it then finds nothing."""
    if node.target is aten.mul.Tensor and all(map(is_tensor, node.args)) and has_fixed_sizes(node):
        first = tensor_argument(node, 0)
        second = tensor_argument(node, 1)
        for numbers, scales in ((first, second), (second, first)):
            stored = prologue_of(numbers)
            is_fp8 = stored.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
            if is_fp8 and value(numbers).shape == value(node).shape and value(scales).itemsize > 1:
                spread = _expanded(program, _scales_in(program, scales), value(node).shape)
                return ScaledWeights(stored.narrow(program), spread)
    if not (steps and _is_view_or_cast(node)):
        return None
    before = scaled_weights(program, tensor_argument(node, 0), steps - 1)
    scales_after = before and _moved(program, before.scales, node)
    if not (before and scales_after):
        return None
    if operation(node) == "to":
        return before
    return ScaledWeights(
        program.call(node.target, before.numbers, *node.args[1:], like=None, **node.kwargs), scales_after
    )
