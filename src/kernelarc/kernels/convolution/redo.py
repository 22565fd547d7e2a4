"""A convolution computed again, term by term, where a quicker form has met an infinity or a NaN.

Those forms multiply by zeros that only fill a window, and split numbers in two. Either turns an infinity into NaN,
also in outputs that the convolution itself leaves finite. On finite operands the launch here ends at once.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024  # outputs that a program takes at once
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
def _read_at(place: tl.tensor, tap: tl.tensor, SIDE: tl.tuple, TRANSPOSED: tl.constexpr) -> tl.tuple:
    """The input's place along one axis, and whether there is one."""
    if TRANSPOSED:
        spread = place + SIDE.padding - tap * SIDE.dilation
        at = spread // SIDE.stride
        exists = (spread >= 0) & (at * SIDE.stride == spread)
    else:
        at = place * SIDE.stride - SIDE.padding + tap * SIDE.dilation
        exists = at >= 0
    return at, exists & (at < SIDE.length)


@triton.jit
def _stored_at(place: tl.tensor, STRIDE: tl.constexpr, SIDE: tl.tuple) -> tl.tensor:
    return (place + SIDE.start) // SIDE.phases * STRIDE + (place + SIDE.start) % SIDE.phases * SIDE.phase_stride


@triton.jit
def _offset(STRIDES: tl.tuple, first: tl.tensor, second: tl.tensor, place: tl.tuple) -> tl.tensor:
    spatial = place[0] * STRIDES[2] + place[1] * STRIDES[3] + place[2] * STRIDES[4]
    return first * STRIDES[0] + second * STRIDES[1] + spatial


@triton.jit
def _redo(
    witness: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    extras: tl.tuple,
    out: tl.tensor,
    count: tl.tensor,
    EPILOGUE: tl.constexpr,
    STRIDES: tl.tuple,
    CHANNELS: tl.tuple,
    SIDES: tl.tuple,
    TRANSPOSED: tl.constexpr,
    ROUNDING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`STRIDES` are those of the source, the weight, the output and each extra. `CHANNELS` are taken and given."""
    if tl.abs(tl.load(witness)) < float("inf"):
        return
    for block in range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0)):
        index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        inside = index < count
        row = index // SIDES[2].size
        plane = row // SIDES[1].size
        volume = plane // SIDES[0].size
        place = (plane % SIDES[0].size, row % SIDES[1].size, index % SIDES[2].size)
        sample = volume // CHANNELS[1]
        given = volume % CHANNELS[1]
        sums = tl.zeros((BLOCK,), witness.dtype.element_ty)
        for number in range(SIDES[0].window * SIDES[1].window * SIDES[2].window):
            tap = tl.cast(number, tl.int32)  # the interpreter gives a Python number
            line = tap // SIDES[2].window
            taps = (line // SIDES[1].window, line % SIDES[1].window, tap % SIDES[2].window)
            z, has_z = _read_at(place[0], taps[0], SIDES[0], TRANSPOSED)
            y, has_y = _read_at(place[1], taps[1], SIDES[1], TRANSPOSED)
            x, has_x = _read_at(place[2], taps[2], SIDES[2], TRANSPOSED)
            exists = inside & has_z & has_y & has_x
            values = source + _offset(STRIDES[0], sample, 0, (z, y, x))
            factors = weight + _offset(STRIDES[1], given, 0, taps)
            of_tap = tl.zeros_like(sums)
            for _ in range(CHANNELS[0]):
                left = _operand(values, exists, ROUNDING).to(sums.dtype)
                of_tap += left * _operand(factors, exists, ROUNDING).to(sums.dtype)
                values += STRIDES[0][1]
                factors += STRIDES[1][1]
            sums += of_tap
        if EPILOGUE is not None:
            tiles = ()
            for at in tl.static_range(len(extras)):
                extra = tl.load(extras[at] + _offset(STRIDES[at + 3], sample, given, place), inside, 0)
                tiles += (extra.to(tl.float32),)  # type: ignore[assignment]
            results = EPILOGUE(sums, sums, tiles)
        else:
            results = sums
        stored = out + sample * STRIDES[2][0] + given * STRIDES[2][1]
        for axis in tl.static_range(3):
            stored += _stored_at(place[axis], STRIDES[2][axis + 2], SIDES[axis])
        tl.store(stored, results, inside)


@functools.lru_cache(256)
def constants(numbers: tuple[int, ...]) -> tuple[Any, ...]:
    return tuple(map(tl.constexpr, numbers))


def five(strides: Sequence[int]) -> tuple[Any, ...]:
    """As constants, and as if there were three spatial axes."""
    return constants((*strides[:2], *[0] * (5 - len(strides)), *strides[2:]))


@functools.lru_cache(256)
def _three(sides: tuple[Side, ...]) -> tuple[Side, ...]:
    return tuple(Side(*constants(side)) for side in [Side()] * (3 - len(sides)) + list(sides))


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
    count = len(source) * len(weight) * math.prod(side.size for side in sides)
    strides = tuple(five(tensor.stride()) for tensor in (source, weight, out, *extras))
    channels = constants((source.shape[1], len(weight)))
    grid = (min(-(-count // _BLOCK), _MOST_PROGRAMS),)
    _redo[grid](
        witness,
        source,
        weight,
        tuple(extras),
        out,
        count,
        epilogue,
        strides,
        channels,
        _three(sides),
        is_transposed,
        rounding,
        _BLOCK,
        num_warps=8,
    )


def mend_phases(phases: Tensor, witness: Tensor, source: Tensor, weight: Tensor, axes: Sequence[Any]) -> Tensor:
    """Does what `phases.mend_phases` does, without the host waiting for the witness."""
    sides = []
    for axis, (size, padding, start) in enumerate(axes):
        stride = phases.shape[3 + 2 * axis]
        length = source.shape[2 + axis]
        window = weight.shape[2 + axis]
        sides.append(Side(size, length, window, stride, padding, 1, stride, start, phases.stride(3 + 2 * axis)))
    steps = phases[(slice(None), slice(None), *[slice(None), 0] * len(axes))]
    redo(witness, source, weight, steps, tuple(sides), is_transposed=True)
    return phases
