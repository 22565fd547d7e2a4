"""`epilogue(convolution(x, weight), extras)` as one Triton kernel, which reads and writes with the channels outermost.

The libraries transpose both tensors around their kernel, and the epilogue is another launch. Sizes and strides are
constants here, so that most of an element's address folds into its instruction.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gemm import triton_gemm  # noqa: F401 (generated epilogues import its helpers, so a plan must carry it)
from .geometry import MOST_TAPS, Axis, Config, Tiles, axes_of, tiles_of
from .redo import Side, five, redo, rounded

_ABSENT = tl.constexpr(1 << MOST_TAPS)  # a tap or channel that only fills a tile


@triton.jit
def _pixels(pixel: tl.tensor, AXES: tl.tuple) -> tl.tuple:
    row = pixel // AXES[2].pixels
    plane = row // AXES[1].pixels
    return plane // AXES[0].pixels, plane % AXES[0].pixels, row % AXES[1].pixels, pixel % AXES[2].pixels


@triton.jit
def _taps(step: tl.tensor, AXES: tl.tuple, TILES: tl.tuple, BLOCK_K: tl.constexpr) -> tl.tuple:
    """The input channel, and the tap along each axis."""
    within = tl.arange(0, BLOCK_K)
    chunk = step * (BLOCK_K // TILES.chunk) + within // TILES.chunk
    tap = chunk // TILES.chunks
    channel = chunk % TILES.chunks * TILES.chunk + within % TILES.chunk
    row = tap // AXES[2].taps
    return channel, row // AXES[1].taps, row % AXES[1].taps, tap % AXES[2].taps


@triton.jit
def _outputs(tile: tl.tensor, index: tl.tensor, AXES: tl.tuple, TILES: tl.tuple) -> tl.tuple:
    """The output channel, and the phase along each outer axis."""
    GROUPS: tl.constexpr = (AXES[0].phases * AXES[1].phases + TILES.outer - 1) // TILES.outer
    phase = tile % GROUPS * TILES.outer + index // TILES.channels
    return tile // GROUPS * TILES.channels + index % TILES.channels, phase // AXES[1].phases, phase % AXES[1].phases


@triton.jit
def _pack(
    weight: tl.tensor,
    packed: tl.tensor,
    witness: tl.tensor,
    STRIDES: tl.tuple,
    SIZES: tl.tuple,
    AXES: tl.tuple,
    TILES: tl.tuple,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> None:
    tl.store(witness, 0.0)
    column = tl.arange(0, BLOCK_N)[:, None]
    output, z, y = _outputs(tl.program_id(1), column // TILES.inner, AXES, TILES)
    channel, tap_z, tap_y, tap_x = _taps(tl.program_id(0), AXES, TILES, BLOCK_K)
    exists = (output < SIZES[2]) & (channel < SIZES[1]) & (z < AXES[0].phases) & (column % TILES.inner < AXES[2].phases)
    z = z + tap_z * AXES[0].phases
    y = y + tap_y * AXES[1].phases
    x = column % TILES.inner + tap_x * AXES[2].phases
    exists &= (z < AXES[0].window) & (y < AXES[1].window) & (x < AXES[2].window)
    offset = output * STRIDES[0] + channel * STRIDES[1] + z * STRIDES[2] + y * STRIDES[3] + x * STRIDES[4]
    block = (tl.program_id(1) * TILES.steps + tl.program_id(0)) * BLOCK_N
    values = tl.load(weight + offset, exists, 0)
    packed = packed + (block + column) * BLOCK_K + tl.arange(0, BLOCK_K)
    leading = rounded(values, "even" if ROUNDING == "none" else ROUNDING)
    tl.store(packed, leading)
    if ROUNDING == "none":
        tl.store(packed + TILES.across * TILES.steps * BLOCK_N * BLOCK_K, values - leading)


@triton.jit
def _outside(start: tl.tensor, AXIS: tl.tuple) -> tl.tensor:
    """A bit for each tap that falls on the padding."""
    bits = tl.zeros_like(start)
    for tap in tl.static_range(AXIS.taps):
        first = AXIS.start + tap * AXIS.dilation
        if first < 0 or first + (AXIS.pixels - 1) * AXIS.stride >= AXIS.length:
            bits |= tl.where((start + tap * AXIS.dilation).to(tl.uint32) < AXIS.length, 0, 1 << tap)
    return bits


@triton.jit
def _addresses(tensor: tl.tensor, STRIDES: tl.tuple, column: tl.tuple, row: tl.tuple) -> tl.tensor:
    """A column is a sample and a place, and a row a channel and the phases to add to that place."""
    start = tensor + column[0].to(tl.int64) * STRIDES[0]
    start += column[1] * STRIDES[2] + column[2] * STRIDES[3] + column[3] * STRIDES[4]
    return start + (row[0] * STRIDES[1] + row[1] * STRIDES[2] + row[2] * STRIDES[3])


@triton.jit
def _finish(
    sums: tl.tensor,
    extras: tl.tuple,
    out: tl.tensor,
    block: tl.tensor,
    tile: tl.tensor,
    EPILOGUE: tl.constexpr,
    STRIDES: tl.tuple,
    SIZES: tl.tuple,
    AXES: tl.tuple,
    TILES: tl.tuple,
) -> None:
    ROWS: tl.constexpr = TILES.outer * TILES.channels
    COLUMNS: tl.constexpr = sums.shape[0] * TILES.inner
    sums = sums.reshape(sums.shape[0], ROWS, TILES.inner).permute(1, 0, 2).reshape(ROWS, COLUMNS)
    across = tl.arange(0, COLUMNS)[None, :]
    sample, z, y, x = _pixels(block * (COLUMNS // TILES.inner) + across // TILES.inner, AXES)
    z = z * AXES[0].phases + AXES[0].shift
    y = y * AXES[1].phases + AXES[1].shift
    x = x * AXES[2].phases + across % TILES.inner + AXES[2].shift
    row = _outputs(tile, tl.arange(0, ROWS)[:, None], AXES, TILES)
    exists = (sample < SIZES[0]) & (across % TILES.inner < AXES[2].phases) & (x.to(tl.uint32) < AXES[2].size)
    exists &= (row[0] < SIZES[2]) & (row[1] < AXES[0].phases)
    exists &= ((z + row[1]).to(tl.uint32) < AXES[0].size) & ((y + row[2]).to(tl.uint32) < AXES[1].size)
    tiles = ()
    for at in tl.static_range(len(extras)):
        if STRIDES[at + 1][0] + STRIDES[at + 1][2] + STRIDES[at + 1][3] + STRIDES[at + 1][4] == 0:
            values = tl.load(extras[at] + row[0] * STRIDES[at + 1][1], row[0] < SIZES[2], 0)
        else:
            values = tl.load(_addresses(extras[at], STRIDES[at + 1], (sample, z, y, x), row), exists, 0)
        tiles += (values.to(tl.float32),)  # type: ignore[assignment]
    tl.store(_addresses(out, STRIDES[0], (sample, z, y, x), row), EPILOGUE(sums, sums, tiles), exists)


@triton.jit
def _convolve(
    source: tl.tensor,
    packed: tl.tensor,
    witness: tl.tensor,
    extras: tl.tuple,
    out: tl.tensor,
    EPILOGUE: tl.constexpr,
    READ: tl.tuple,
    STRIDES: tl.tuple,
    SIZES: tl.tuple,
    AXES: tl.tuple,
    TILES: tl.tuple,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> None:
    """`SIZES` are the samples and both counts of channels. `READ` are the source's strides."""
    block = tl.program_id(0) // TILES.across
    tile = tl.program_id(0) % TILES.across
    sample, z, y, x = _pixels(block * BLOCK_M + tl.arange(0, BLOCK_M), AXES)
    z = z * AXES[0].stride + AXES[0].start
    y = y * AXES[1].stride + AXES[1].start
    x = x * AXES[2].stride + AXES[2].start
    starts = (
        source + tl.minimum(sample, SIZES[0] - 1).to(tl.int64) * READ[0] + (z * READ[2] + y * READ[3] + x * READ[4])
    )
    outside = ((_outside(z, AXES[0]) << AXES[1].taps | _outside(y, AXES[1])) << AXES[2].taps) | _outside(x, AXES[2])
    weights = packed + (tile * TILES.steps * BLOCK_N + tl.arange(0, BLOCK_N))[:, None] * BLOCK_K + tl.arange(0, BLOCK_K)

    # A tile of one outer phase skips the taps that this phase lacks.
    SKIPS: tl.constexpr = TILES.outer == 1 and TILES.chunk == BLOCK_K and AXES[0].phases * AXES[1].phases > 1
    RUN: tl.constexpr = AXES[2].taps * TILES.chunks
    steps = TILES.steps
    if SKIPS:
        _, phase_z, phase_y = _outputs(tile, tl.zeros_like(tile), AXES, TILES)
        rows = tl.cdiv(-phase_y + AXES[1].window, AXES[1].phases)
        steps = tl.cdiv(-phase_z + AXES[0].window, AXES[0].phases) * rows * RUN
        rows = tl.maximum(rows, 1)
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for index in range(steps):
        count = tl.cast(index, tl.int32)  # the interpreter gives a Python number
        step = (count // RUN // rows * AXES[1].taps + count // RUN % rows) * RUN + count % RUN if SKIPS else count
        channel, tap_z, tap_y, tap_x = _taps(step, AXES, TILES, BLOCK_K)
        offset = channel * READ[1] + tap_z * (AXES[0].dilation * READ[2]) + tap_y * (AXES[1].dilation * READ[3])
        offset += tap_x * (AXES[2].dilation * READ[4])
        bits = ((1 << tap_z + AXES[1].taps | 1 << tap_y) << AXES[2].taps) | 1 << tap_x
        bits = tl.where((channel < SIZES[1]) & (tap_z < AXES[0].taps), bits, _ABSENT)
        values = tl.load(starts + offset[:, None], (outside | _ABSENT) & bits[:, None] == 0, 0)
        right = tl.load(weights + step * (BLOCK_N * BLOCK_K))
        if ROUNDING == "none":  # what truncation takes from each operand, times the other
            rest = tl.load(weights + (step + TILES.across * TILES.steps) * (BLOCK_N * BLOCK_K))
            # Both parts come from registers. Triton would refill the loaded tile while a product still read it.
            whole = values
            values = (values.to(tl.int32, bitcast=True) & -(1 << 13)).to(tl.float32, bitcast=True)
            sums = tl.dot(values.T, rest.T, sums, input_precision="tf32")
            sums = tl.dot((whole - values).T, right.T, sums, input_precision="tf32")
        sums = tl.dot(rounded(values.T, ROUNDING), right.T, sums, input_precision="tf32")
    total = tl.sum(sums, 1)  # of each row, so that no warp waits for another
    tl.store(witness + tl.zeros((BLOCK_M,), tl.int32), total, (tl.abs(total) < float("inf")) == 0)
    _finish(sums, extras, out, block, tile, EPILOGUE, STRIDES, SIZES, AXES, TILES)


@functools.lru_cache(256)
def _constant(numbers: tuple[int, ...]) -> tuple[Any, ...]:
    return tuple(map(tl.constexpr, numbers))


@functools.lru_cache(256)
def _within_reach(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    if sum(size * stride for size, stride in zip(shape[1:], strides[1:], strict=True)) >= 1 << 31:
        raise ValueError("the kernel counts the elements within a sample in 32 bits")
    return _constant(five(strides))


@functools.lru_cache(256)
def _layout(source: torch.Size, shape: tuple[int, ...], window: torch.Size, form: Any, config: Config) -> Any:
    axes = axes_of(source[2:], shape[2:], window, *form)
    tiles = tiles_of(axes, source[1], shape[1], config)
    pixels = shape[0] * math.prod(axis.pixels for axis in axes)
    sizes = _constant((shape[0], source[1], shape[1]))
    geometry = sizes, tuple(Axis(*_constant(axis)) for axis in axes), Tiles(*_constant(tiles))
    sides = tuple(map(Side, shape[2:], source[2:], window, *form[:3]))
    return geometry, tiles, pixels, sides


def convolve(
    source: Tensor,
    weight: Tensor,
    form: tuple[Any, ...],
    shape: tuple[int, ...],
    extras: Sequence[Tensor],
    epilogue: Any,
    dtype: torch.dtype,
    config: Config,
) -> Tensor:
    """`form` is the stride, padding and dilation, and whether it is transposed. `extras` broadcast to `shape`.

    The packed weights and the count of pixels must stay below 2**31.
    """
    geometry, tiles, pixels, sides = _layout(source.shape, shape, weight.shape[2:], form, config)
    may_round = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    rounding = "needless" if source.itemsize == 2 else config.rounding if may_round else "none"
    out = source.new_empty(shape, dtype=dtype)
    packed = weight.new_empty(2 * tiles.across * tiles.steps * tiles.width * config.block_k)
    strides = weight.stride()
    strides = _constant(five((strides[1], strides[0], *strides[2:]) if form[3] else strides))
    witness = source.new_empty((), dtype=torch.float32)  # not finite if any sum is not
    _pack[tiles.steps, tiles.across](weight, packed, witness, strides, *geometry, tiles.width, config.block_k, rounding)
    _convolve[(-(-pixels // config.block_m) * tiles.across,)](
        source,
        packed,
        witness,
        tuple(extras),
        out,
        epilogue,
        _within_reach(source.shape, source.stride()),
        tuple(_within_reach(shape, tensor.expand(shape).stride()) for tensor in (out, *extras)),
        *geometry,
        config.block_m,
        tiles.width,
        config.block_k,
        rounding,
        num_stages=config.stages,
        num_warps=config.warps,
    )
    redo(witness, source, weight, out, sides, form[3], [extra.expand(shape) for extra in extras], epilogue, rounding)
    return out
