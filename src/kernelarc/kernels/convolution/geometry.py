"""A dense convolution, direct or transposed, as one product: pixels, by taps and channels, by phases and channels.

The outputs of a transposed convolution that lie a stride apart use the same taps. So it is a direct one that gives
each pixel an output for each phase of the stride. A direct convolution has one phase.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

MOST_TAPS = 30  # along all axes together, since each has a bit
_NARROWEST = 16


class Config(NamedTuple):
    block_m: int = 128
    block_n: int = 128
    block_k: int = 16
    stages: int = 4
    warps: int = 4
    rounding: str = "even"  # of ties to TF32, where torch allows that; or "away"; or "none", for FP32 accuracy


class Axis(NamedTuple):
    """Pixel j reads `j * stride + tap * dilation + start`, and writes `j * phases + phase + shift`."""

    pixels: int
    length: int  # of the input
    stride: int
    dilation: int
    start: int
    taps: int
    phases: int
    window: int
    shift: int
    size: int  # of the output


class Tiles(NamedTuple):
    """A tile's columns are some phases of the outer axes, by some channels, by all phases of the last axis."""

    outer: int
    channels: int
    inner: int
    across: int  # tiles
    chunk: int  # input channels that lie together for one tap
    chunks: int
    steps: int

    @property
    def width(self) -> int:
        return self.outer * self.channels * self.inner


def _power(count: int) -> int:
    return 1 << (count - 1).bit_length()


def axes_of(
    lengths: Sequence[int],
    sizes: Sequence[int],
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
) -> tuple[Axis, ...]:
    """Always three. A transposed convolution has no dilation."""
    axes = [Axis(1, 1, 1, 1, 0, 1, 1, 1, 0, 1)] * (3 - len(lengths))
    for length, size, taps, step, cut, gap in zip(lengths, sizes, window, stride, padding, dilation, strict=True):
        if is_transposed:
            pixels = -(-(size + cut % step) // step)
            axes.append(Axis(pixels, length, 1, -1, cut // step, -(-taps // step), step, taps, -(cut % step), size))
        else:
            axes.append(Axis(size, length, step, gap, -cut, taps, 1, taps, 0, size))
    return tuple(axes)


def tiles_of(axes: Sequence[Axis], inputs: int, outputs: int, config: Config) -> Tiles:
    phases = axes[0].phases * axes[1].phases
    inner = _power(axes[2].phases)
    channels = max(1, min(_power(outputs), config.block_n // inner))
    outer = max(1, min(_power(phases), config.block_n // (channels * inner)))
    channels = max(channels, _NARROWEST // (outer * inner))
    chunk = min(_power(inputs), config.block_k)
    chunks = -(-inputs // chunk)
    steps = -(-math.prod(axis.taps for axis in axes) * chunks * chunk // config.block_k)
    return Tiles(outer, channels, inner, -(-phases // outer) * -(-outputs // channels), chunk, chunks, steps)
