"""Convolutions in the forms that the libraries are quick at. Inductor can fuse the copies into their neighbours."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from kernelarc.compiler.ir import Kernel, aten, is_symbolic, value
from kernelarc.compiler.move import KnobValues, Move, Phase, each_alone
from kernelarc.compiler.patterns.convolutions import Convolution, find_convolutions, rewrite_convolutions
from kernelarc.compiler.program import Program
from kernelarc.ops.convolutions import CONVOLUTION, MEND_PHASES
from kernelarc.problem.recipe import Knobs

_SEARCHED = Kernel("kernels.convolution.cudnn", "searched", CONVOLUTION)
_MEND_ON_HOST = Kernel("kernels.convolution.phases", "mend_phases", MEND_PHASES, needs_gpu=False, overwrites=True)
_MEND_ON_GPU = Kernel("kernels.convolution.redo", "mend_phases", MEND_PHASES, overwrites=True)
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_ALIGNMENT = 16  # bytes of channels, which cuDNN's tensor-core kernels read at once
_LARGE_PATCH = 2048  # terms of a sum
_LONG_WINDOW = 32  # taps
_NARROWEST_GROUP = 16  # channels, below which a matmul gains nothing
_MOST_PRODUCTS = 1 << 29  # which are kept in FP32


def _reshaped(program: Program, node: Node, *sizes: int) -> Node:
    return program.call(aten.reshape.default, node, list(sizes))


def _extended(program: Program, node: Node, more: Sequence[int]) -> Node:
    """With so many zeros at the end of each of its last axes."""
    sides = [side for count in reversed(more) for side in (0, count)]
    return program.call(aten.constant_pad_nd.default, node, sides) if any(more) else node


def _cropped(program: Program, node: Node, starts: Sequence[int], sizes: Sequence[int]) -> Node:
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True), 2):
        if size != value(node).shape[axis]:
            node = program.call(aten.narrow.default, node, axis, start, size)
    return node


def _interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def _biased(program: Program, result: Node, found: Convolution) -> Node:
    if found.bias is None:
        return result
    return program.call(aten.add.Tensor, result, _reshaped(program, found.bias, -1, *[1] * len(found.window)))


def _missing_channels(found: Convolution) -> int:
    source = value(found.input)
    return -source.shape[1] % (_ALIGNMENT // source.itemsize) if found.groups == 1 else 0


def _channels_last(program: Program, knobs: Knobs, found: Convolution, shape: list[int]) -> Node | None:
    if len(shape) not in _FORMATS:
        return None
    source = found.input
    weight = found.weight
    spatial = [0] * len(found.window)
    if knobs["pad_channels"] and (missing := _missing_channels(found)):
        source = _extended(program, source, [missing, *spatial])
        weight = _extended(program, weight, [missing, *([0] if found.is_transposed else []), *spatial])
    relaid = functools.partial(program.call, aten.contiguous.default, memory_format=_FORMATS[len(shape)])
    return dataclasses.replace(found, input=relaid(source), weight=relaid(weight)).call(program)


def _layout_knobs(programs: Sequence[Program]) -> KnobValues:
    is_ragged = any(_missing_channels(found) for program in programs for found in find_convolutions(program))
    return {"pad_channels": [False, True] if is_ragged else [False]}


def _mended(program: Program, phases: Node, found: Convolution, axes: list[tuple[int, int, int]]) -> Node:
    """The zeros that fill windows and margins would turn an infinite operand into NaN, where the reference has none."""
    dtype = torch.promote_types(value(phases).dtype, torch.float32)
    sums = [program.call(aten.sum.default, operand, dtype=dtype) for operand in (found.input, found.weight)]
    witness = program.call(aten.add.Tensor, *sums)
    mend = _MEND_ON_GPU if program.target.is_gpu else _MEND_ON_HOST
    return program.call(mend, phases, witness, found.input, found.weight, axes, like=value(phases))


def _direct(program: Program, knobs: Knobs, found: Convolution, shape: list[int]) -> Node | None:
    if not (found.is_transposed and found.is_dense):
        return None
    return as_direct(program, found, shape, bool(knobs["phases_first"]), mends=True)


def as_direct(program: Program, found: Convolution, shape: list[int], phases_first: bool, mends: bool) -> Node:
    """Outputs that lie a stride apart use the same taps. So each phase of the stride is a set of channels."""
    strides = found.stride
    batch, channels, *sizes = shape
    _, inner, *lengths = value(found.input).shape
    taps = [-(-size // stride) for size, stride in zip(found.window, strides, strict=True)]
    padding = []
    starts = []
    for stride, count, cut, size, length in zip(strides, taps, found.padding, sizes, lengths, strict=True):
        padding.append(max(count - 1 - cut // stride, (cut + size - 1) // stride - length + 1, 0))
        starts.append(cut - stride * (count - 1 - padding[-1]))
    axes = len(strides)
    phases_at, channel_at = (range(axes), axes) if phases_first else (range(1, 1 + axes), 0)
    weight = _extended(
        program, found.weight, [-size % stride for size, stride in zip(found.window, strides, strict=True)]
    )
    weight = _reshaped(program, weight, inner, channels, *_interleaved(taps, strides))
    of_taps = range(2, 2 + 2 * axes, 2)
    outer = [axis + 1 for axis in of_taps]
    outer.insert(channel_at, 1)
    weight = program.permuted(program.call(aten.flip.default, weight, list(of_taps)), [*outer, 0, *of_taps])
    kinds = value(weight).shape[: 1 + axes]
    ones = [1] * axes
    weight = _reshaped(program, weight, -1, inner, *taps)
    result = Convolution(found.input, weight, None, ones, padding, ones, False, [0] * axes, 1).call(program)
    steps = value(result).shape[2:]
    order = _interleaved(range(2 + axes, 2 + 2 * axes), [1 + axis for axis in phases_at])
    result = program.permuted(_reshaped(program, result, batch, *kinds, *steps), [0, 1 + channel_at, *order])
    if mends:
        result = _mended(program, result, found, list(zip(sizes, found.padding, starts, strict=True)))
    else:
        result = program.call(aten.contiguous.default, result)  # Inductor fuses this copy, but not a lone reshape's
    result = _reshaped(program, result, batch, channels, *map(math.prod, zip(steps, strides, strict=True)))
    return _biased(program, _cropped(program, result, starts, sizes), found)


def _direct_knobs(programs: Sequence[Program]) -> KnobValues:
    has_phases = any(found.is_transposed and max(found.stride) > 1 for p in programs for found in find_convolutions(p))
    return {"phases_first": [False, True] if has_phases else [False]}


def _as_product(program: Program, found: Convolution, shape: list[int]) -> Node | None:
    if found.is_transposed or not found.is_dense or found.stride != found.window or any(found.padding):
        return None
    batch, channels, *counts = shape
    window = found.window
    axes = len(found.window)
    covered = [count * size for count, size in zip(counts, window, strict=True)]
    patches = _cropped(program, found.input, [0] * axes, covered)
    patches = _reshaped(program, patches, batch, -1, *_interleaved(counts, window))
    patches = program.permuted(patches, [0, *range(2, 2 + 2 * axes, 2), 1, *range(3, 2 + 2 * axes, 2)])
    operands = _reshaped(program, patches, batch, *counts, -1), _reshaped(program, found.weight, channels, -1)
    return program.permuted(
        program.call(aten.linear.default, *operands, found.bias), [0, 1 + axes, *range(1, 1 + axes)]
    )


def _as_grouped_product(program: Program, found: Convolution, shape: list[int]) -> Node:
    """Over one axis, with a stride of 1. Each position is multiplied by all taps, and each window then sums its own.

    Padding the products, and not the input, keeps an infinite weight from meeting a zero.
    """
    batch, channels, length = shape
    groups = found.groups
    [taps] = found.window
    positions = value(found.input).shape[2]
    rows = program.permuted(_reshaped(program, found.input, batch, groups, -1, positions), [1, 0, 3, 2])
    filters = program.permuted(_reshaped(program, found.weight, groups, channels // groups, -1, taps), [0, 2, 3, 1])
    rows = _reshaped(program, program.cast(rows, torch.float32), groups, batch * positions, -1)
    filters = _reshaped(program, program.cast(filters, torch.float32), groups, value(rows).shape[2], -1)
    products = _reshaped(program, program.call(aten.matmul.default, rows, filters), groups, batch, positions, taps, -1)
    padded = program.call(aten.constant_pad_nd.default, products, [0, 0, 0, 0, *found.padding * 2])
    windows = program.call(aten.unfold.default, padded, 2, taps, 1)
    sums = program.call(aten.sum.dim_IntList, program.call(aten.diagonal.default, windows, 0, 3, 5), [-1])
    result = _reshaped(program, program.permuted(sums, [1, 2, 0, 3]), batch, length, channels)
    return _biased(program, program.permuted(program.cast(result, value(found.input).dtype), [0, 2, 1]), found)


def _unfolded(program: Program, found: Convolution, shape: list[int]) -> Node | None:
    """On these, cuDNN is ten or more times slower than a matmul. They embed patches, or positions in audio."""
    weight = value(found.weight)
    if weight.itemsize != 2 or found.is_transposed or is_symbolic([weight.shape, value(found.input).shape]):
        return None
    if found.groups == 1:
        terms = math.prod(weight.shape[1:])
        is_image = weight.shape[1] * weight.itemsize < _ALIGNMENT
        return _as_product(program, found, shape) if is_image and (terms > _LARGE_PATCH or weight.ndim == 5) else None
    is_long = weight.ndim == 3 and found.window[0] >= _LONG_WINDOW and found.dilation == found.stride == [1]
    is_wide = min(weight.shape[0] // found.groups, weight.shape[1]) >= _NARROWEST_GROUP
    products = value(found.input).numel() // value(found.input).shape[1] * weight.shape[0] * found.window[0]
    return _as_grouped_product(program, found, shape) if is_long and is_wide and products <= _MOST_PRODUCTS else None


def _searched(program: Program, found: Convolution, _: list[int]) -> Node:
    source, weight, _bias, *form = vars(found).values()
    like = program.infer(aten.convolution.default, (source, weight, None, *form), {})
    return _biased(program, program.call(_SEARCHED, source, weight, *form, like=like), found)


CHANNELS_LAST = Move(
    "channels_last",
    "convolutions on operands whose channels are innermost, and perhaps padded",
    lambda program, knobs: rewrite_convolutions(program, functools.partial(_channels_last, program, knobs)),
    knobs=_layout_knobs,
    priors=lambda programs: each_alone(_layout_knobs(programs)),
    phase=Phase.CONVOLUTION,
)
# It takes no site: the kernel table also serves deterministic runs, and its choice may differ in each process.
CUDNN_SEARCH = Move(
    "cudnn_search",
    "convolutions on the quickest of cuDNN's kernels, in place of its first guess",
    lambda program, _: rewrite_convolutions(program, functools.partial(_searched, program)),
    runs_on=lambda target: target.is_gpu,
)
DIRECT_CONVOLUTION = Move(
    "direct_convolution",
    "a transposed convolution as a direct one, with channels for each phase of its stride",
    lambda program, knobs: rewrite_convolutions(program, functools.partial(_direct, program, knobs)),
    knobs=_direct_knobs,
    priors=lambda programs: each_alone(_direct_knobs(programs)),
    phase=Phase.CONVOLUTION,
)
PATCH_PRODUCT = Move(
    "patch_product",
    "a convolution whose windows do not overlap as a matrix product",
    lambda program, _: rewrite_convolutions(program, functools.partial(_as_product, program)),
)
UNFOLDED_PRODUCT = Move(
    "unfolded_product",
    "a 16-bit convolution with large patches, or with long windows in groups, as a matrix product",
    lambda program, _: rewrite_convolutions(program, functools.partial(_unfolded, program)),
    runs_on=lambda target: target.is_gpu,
)
