"""Prepares the keys and values of scored.py: each block's largest entry, and the FP16 halves of FP32 numbers.

A block is scaled by a power of two, so that its largest entry fills FP16's range. A number is then `high + low`, to 22
bits or to 2**-39 of that entry, and three products on the tensor cores stand for one.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..cuda.hopper import is_in_units

_FAINT = tl.constexpr(2.0**-16)  # a column of values that stays so far under their largest would lose bits


class Prepared(NamedTuple):
    numbers: Tensor  # as they were given, or their halves as [batch, 2 * heads, whole blocks of keys, room]
    peaks: Tensor | None  # [batch * heads, blocks]. Infinite where the halves would not do


@triton.constexpr_function
def room_for(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def _exponent(peak: tl.tensor) -> tl.tensor:
    return tl.maximum(peak.to(tl.int32, bitcast=True) >> 23, 15)


@triton.jit
def unit_of(peak: tl.tensor) -> tl.tensor:
    """Returns what 1 stands for among the halves of numbers up to `peak`."""
    return ((_exponent(peak) - 14) << 23).to(tl.float32, bitcast=True)


@triton.jit
def per_unit(peak: tl.tensor) -> tl.tensor:
    return ((268 - _exponent(peak)) << 23).to(tl.float32, bitcast=True)


@triton.jit
def halves_of(numbers: tl.tensor) -> tl.tuple:
    high = numbers.to(tl.float16)
    return high, (numbers - high.to(tl.float32)).to(tl.float16)


@triton.jit
def magnitudes(numbers: tl.tensor) -> tl.tensor:
    """A NaN counts as zero, since no bound on it would change a result."""
    wide = numbers.to(tl.float32)
    return tl.where(wide == wide, tl.abs(wide), 0.0)


@triton.jit
def _prepare_block(
    given: tl.tensor,
    strides: tl.tuple,
    halves: tl.tensor,
    peaks: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    IS_VALUES: tl.constexpr,
) -> None:
    ROOM: tl.constexpr = room_for(SIZE)
    blocks = tl.cdiv(length, BLOCK)
    plane = (tl.program_id(0) // blocks).to(tl.int64)
    first = tl.program_id(0) % blocks * BLOCK
    places = first + tl.arange(0, BLOCK)[:, None]
    # The last block's padding repeats earlier rows, so that a few rows alone never decide whether a column is faint.
    rows = tl.where(places < length, places, places - BLOCK)
    columns = tl.arange(0, ROOM)[None, :]
    start = given + plane // heads * strides[0] + plane % heads * strides[1]
    exists = (rows >= 0) & (columns < SIZE)
    numbers = tl.load(start + rows.to(tl.int64) * strides[2] + columns * strides[3], exists, 0.0).to(tl.float32)
    column_peaks = tl.max(magnitudes(numbers), 0)
    peak = tl.max(column_peaks)
    if halves is not None:
        high, low = halves_of(tl.where(places < length, numbers * per_unit(peak), 0.0))
        own = halves + (2 * plane * blocks * BLOCK + places) * ROOM + columns
        tl.store(own, high)
        tl.store(own + blocks.to(tl.int64) * (BLOCK * ROOM), low)
    if IS_VALUES:
        faintest = tl.min(tl.where(column_peaks > 0, column_peaks, peak))
        peak = tl.where(faintest < peak * _FAINT, float("inf"), peak)
    tl.store(peaks + tl.program_id(0), peak)


@triton.jit
def _prepare(
    key: tl.tensor,
    key_strides: tl.tuple,
    key_halves: tl.tensor,
    key_peaks: tl.tensor,
    value: tl.tensor,
    value_strides: tl.tuple,
    value_halves: tl.tensor,
    value_peaks: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
) -> None:
    if key_peaks is not None and tl.program_id(1) == 0:
        _prepare_block(key, key_strides, key_halves, key_peaks, heads, length, BLOCK, KEY_SIZE, False)
    if value_peaks is not None and tl.program_id(1) == tl.num_programs(1) - 1:
        _prepare_block(value, value_strides, value_halves, value_peaks, heads, length, BLOCK, VALUE_SIZE, True)


def suits_the_copy_engine(tensor: Tensor) -> bool:
    return tensor.itemsize == 2 and is_in_units(tensor) and all(tensor.stride())


def prepare(
    key: Tensor, value: Tensor, block: int, *, halves_keys: bool, halves_values: bool, measures_keys: bool
) -> tuple[Prepared, Prepared]:
    """Both are [batch, heads, length, size]. It takes one launch, or none if there is nothing to do."""
    batch, heads, length, key_size = key.shape
    value_size = value.shape[3]
    blocks = triton.cdiv(length, block)
    prepared = []
    sources: list[object] = []
    for given, is_halved, is_measured in ((key, halves_keys, measures_keys), (value, halves_values, False)):
        shape = (batch, 2 * heads, blocks * block, room_for(given.shape[3]))
        halves = given.new_empty(shape, dtype=torch.float16) if is_halved else None
        peaks = given.new_empty((batch * heads, blocks), dtype=torch.float32) if is_halved or is_measured else None
        prepared.append(Prepared(given if halves is None else halves, peaks))
        sources += [given, given.stride(), halves, peaks]
    if count := sum(one.peaks is not None for one in prepared):
        _prepare[(batch * heads * blocks, count)](*sources, heads, length, block, key_size, value_size)
    return prepared[0], prepared[1]
