"""A convolution computed again, term by term, where a quicker form has met an infinity or a NaN.

Those forms multiply by zeros that only fill a window, and split numbers in two. Either turns an infinity into NaN,
also in outputs that the convolution itself leaves finite. On finite operands the launch here ends at once.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = tl.constexpr(512)  # outputs that a program takes at once
_MOST_PROGRAMS = 512


class Side(NamedTuple):
    """One spatial axis. Output p is stored at step `(p + start) // phases`, in the phase that is left over."""

    size: int = 1  # of the output
    length: int = 1  # of the input
    window: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    phases: int = 1
    start: int = 0
    phase_stride: int = 0


_SIZE = tl.constexpr(Side._fields.index("size"))
_WINDOW = tl.constexpr(Side._fields.index("window"))


@triton.jit
def rounded(x: tl.tensor, ROUNDING: tl.constexpr) -> tl.tensor:
    """Tensor cores truncate to TF32. cuDNN's kernels round first, and differ in what they do with ties."""
    if ROUNDING == "even":  # a sum with this has TF32's last place
        large = tl.minimum(x.to(tl.int32, bitcast=True) & 255 << 23, 230 << 23).to(tl.float32, bitcast=True) * 12288
        x = x + large - large
    elif ROUNDING == "away":
        x += (x.to(tl.int32, bitcast=True) & -(1 << 23)).to(tl.float32, bitcast=True) * 2.0**-11
    return x


@triton.jit
def _operand(addresses: tl.tensor, exists: tl.tensor, ROUNDING: tl.constexpr) -> tl.tensor:
    """As tensor cores take it, unless that would overflow."""
    x = tl.load(addresses, exists, 0)
    if ROUNDING == "even" or ROUNDING == "away":
        short = (rounded(x, ROUNDING).to(tl.int32, bitcast=True) & -(1 << 13)).to(tl.float32, bitcast=True)
        x = tl.where(tl.abs(short) < float("inf"), short, x)
    return x


@triton.jit
def _numbers(table: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    found = ()
    for at in tl.static_range(COUNT):
        found += (tl.load(table + at),)  # type: ignore[assignment]
    return found


@triton.jit
def _read_at(place: tl.tensor, tap: tl.tensor, side: tl.tuple, TRANSPOSED: tl.constexpr) -> tl.tuple:
    """The input's place along one axis, and whether there is one."""
    _, length, _, stride, padding, dilation, _, _, _ = side
    if TRANSPOSED:
        spread = place + padding - tap * dilation
        at = spread // stride
        exists = (spread >= 0) & (at * stride == spread)
    else:
        at = place * stride - padding + tap * dilation
        exists = at >= 0
    return at, exists & (at < length)


@triton.jit
def _stored_at(place: tl.tensor, step_stride: tl.tensor, side: tl.tuple) -> tl.tensor:
    _, _, _, _, _, _, phases, start, phase_stride = side
    return (place + start) // phases * step_stride + (place + start) % phases * phase_stride


@triton.jit
def _offset(strides: tl.tuple, first: tl.tensor, second: tl.tensor, place: tl.tuple) -> tl.tensor:
    spatial = place[0] * strides[2] + place[1] * strides[3] + place[2] * strides[4]
    return first * strides[0] + second * strides[1] + spatial


@triton.jit
def _divided(index: tl.tensor, sides: tl.tuple, FIELD: tl.constexpr) -> tl.tuple:
    """What lies outside the spatial axes, and the place along each. Their extents are that field of the sides."""
    row = index // sides[2][FIELD]
    plane = row // sides[1][FIELD]
    return plane // sides[0][FIELD], (plane % sides[0][FIELD], row % sides[1][FIELD], index % sides[2][FIELD])


@triton.jit
def _redo(
    witness: tl.tensor,
    table: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    extras: tl.tuple,
    out: tl.tensor,
    EPILOGUE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> None:
    if tl.abs(tl.load(witness)) < float("inf"):
        return
    count, taken, channels = _numbers(table, 3)
    sides = (_numbers(table + 3, 9), _numbers(table + 12, 9), _numbers(table + 21, 9))
    of_source = _numbers(table + 30, 5)
    of_weight = _numbers(table + 35, 5)
    of_out = _numbers(table + 40, 5)
    for block in range(tl.program_id(0), tl.cdiv(count, _BLOCK), tl.num_programs(0)):
        index = tl.cast(block, tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
        inside = index < count
        volume, place = _divided(index, sides, _SIZE)
        sample = volume // channels
        channel = volume % channels
        sums = tl.zeros((_BLOCK,), witness.dtype.element_ty)
        for number in range(sides[0][_WINDOW] * sides[1][_WINDOW] * sides[2][_WINDOW]):
            taps = _divided(tl.cast(number, tl.int64), sides, _WINDOW)[1]  # the interpreter gives a Python number
            z, has_z = _read_at(place[0], taps[0], sides[0], TRANSPOSED)
            y, has_y = _read_at(place[1], taps[1], sides[1], TRANSPOSED)
            x, has_x = _read_at(place[2], taps[2], sides[2], TRANSPOSED)
            exists = inside & has_z & has_y & has_x
            values = source + _offset(of_source, sample, 0, (z, y, x))
            factors = weight + _offset(of_weight, channel, 0, taps)
            of_tap = tl.zeros_like(sums)
            for _ in range(taken):
                left = _operand(values, exists, ROUNDING).to(sums.dtype)
                of_tap += left * _operand(factors, exists, ROUNDING).to(sums.dtype)
                values += of_source[1]
                factors += of_weight[1]
            sums += of_tap
        if EPILOGUE is not None:
            tiles = ()
            for at in tl.static_range(len(extras)):
                offsets = _offset(_numbers(table + 45 + 5 * at, 5), sample, channel, place)
                tiles += (tl.load(extras[at] + offsets, inside, 0).to(tl.float32),)  # type: ignore[assignment]
            results = EPILOGUE(sums, sums, tiles)
        else:
            results = sums
        stored = out + sample * of_out[0] + channel * of_out[1]
        for axis in tl.static_range(3):
            stored += _stored_at(place[axis], of_out[axis + 2], sides[axis])
        tl.store(stored, results, inside)


def five(strides: Sequence[int]) -> tuple[int, ...]:
    """As if there were three spatial axes."""
    return (*strides[:2], *[0] * (5 - len(strides)), *strides[2:])


@functools.cache  # never emptied, since a CUDA graph may hold the address
def _table(counts: tuple[int, ...], sides: tuple[Side, ...], strides: tuple[Any, ...], device: torch.device) -> Tensor:
    """Three counts, three sides and each tensor's five strides. As arguments, they would slow every launch."""
    rows = [counts, *[Side()] * (3 - len(sides)), *sides, *map(five, strides)]
    return torch.tensor([number for row in rows for number in row], dtype=torch.int64, device=device)


def redo(
    witness: Tensor,
    source: Tensor,
    weight: Tensor,
    out: Tensor,
    sides: tuple[Side, ...],
    is_transposed: bool,
    extras: Sequence[Tensor] = (),
    epilogue: Any = None,
    rounding: str = "none",
) -> None:
    """Overwrites `out` unless `witness` is finite. Sums have the witness's dtype, and `extras` the output's shape."""
    weight = weight.transpose(0, 1) if is_transposed else weight
    channels, taken = weight.shape[:2]
    count = source.shape[0] * channels * math.prod(side.size for side in sides)
    strides = tuple(tensor.stride() for tensor in (source, weight, out, *extras))
    table = _table((count, taken, channels), sides, strides, source.device)
    grid = (min(-(-count // _BLOCK.value), _MOST_PROGRAMS),)
    _redo[grid](witness, table, source, weight, tuple(extras), out, epilogue, is_transposed, rounding, num_warps=8)


def mend_phases(phases: Tensor, witness: Tensor, source: Tensor, weight: Tensor, axes: Sequence[Any]) -> Tensor:
    """Does what `phases.mend_phases` does, without the host waiting for the witness."""
    sides = []
    for axis, (size, padding, start) in enumerate(axes):
        stride = phases.shape[3 + 2 * axis]
        length = source.shape[2 + axis]
        window = weight.shape[2 + axis]
        sides.append(Side(size, length, window, stride, padding, 1, stride, start, phases.stride(3 + 2 * axis)))
    steps = phases
    for axis in range(len(axes)):
        steps = steps.select(3 + axis, 0)
    redo(witness, source, weight, steps, tuple(sides), is_transposed=True)
    return phases
