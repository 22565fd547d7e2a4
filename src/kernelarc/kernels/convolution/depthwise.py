"""A depthwise 16-bit convolution with its epilogue, and perhaps a layer norm, as one launch of depthwise.cu."""

import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import has_hopper
from .epilogue import Axis, Epilogue, address, aligned, as_plane, channels_last, new_output, plain
from .relayout import DEPTHWISE, readable

_THREADS = 128
_REGISTERS = 65536  # of a multiprocessor
_NAMES = ("LENGTH", "SIZE", "TAPS", "TILE", "STRIDE", "PADDING", "DILATION")


def _threads(channels: int, normalises: bool) -> int:
    """A block that normalises has all channels of its patches."""
    pairs = channels // 2
    return -(-max(1, 192 // pairs) * pairs // 32) * 32 if normalises else _THREADS


@functools.cache
def kernel(
    shape: tuple[int, ...],
    window: tuple[int, ...],
    axes: tuple[Axis, ...],
    tile: tuple[int, int, int],
    normalises: bool,
    **epilogue: Any,
) -> Kernel:
    """`shape` is a sample's. `tile` is the rows and columns of a thread's patch, and its registers."""
    threads = _threads(shape[0], normalises)
    blocks = max(1, _REGISTERS // (threads * tile[2]))
    macros = {"CHANNELS": shape[0], "THREADS": threads, "BLOCKS": blocks, "NORMALISES": normalises}
    sides = zip("YX", as_plane(axes, Axis()), as_plane(shape[1:]), as_plane(window), tile[:2], strict=True)
    for letter, axis, length, taps, patch in sides:
        numbers = (length, axis.size(length, taps), taps, patch, axis.stride, axis.before, axis.dilation)
        macros |= {f"{name}_{letter}": number for name, number in zip(_NAMES, numbers, strict=True)}
    return Kernel(Path(__file__).with_name("depthwise.cu"), "depthwise", "-default-device", **macros, **epilogue)


def _launch(
    source: Tensor,
    weight: Tensor,
    out: Tensor,
    axes: tuple[Axis, ...],
    epilogue: Epilogue,
    norm: tuple[Tensor, Tensor, float] | None,
    tile: tuple[int, int, int],
    is_reversed: bool,
) -> None:
    samples, channels = source.shape[:2]
    normalises = norm is not None
    norm_weight, norm_bias, epsilon = norm or (None, None, 0.0)
    arguments = struct.pack("4Q", *map(address, (source, weight, epilogue.residual, out))) + epilogue.affine()
    arguments += struct.pack("2Qf2i4x", address(norm_weight), address(norm_bias), epsilon, samples, is_reversed)
    height, width = as_plane(out.shape[2:])
    pairs = channels // 2
    work = samples * -(-height // tile[0]) * -(-width // tile[1]) * pairs
    threads = _threads(channels, normalises)
    working = threads // pairs * pairs if normalises else threads
    shared = 4 * working * tile[0] * tile[1] if normalises else 0
    built = kernel(source.shape[1:], weight.shape[2:], axes, tile, normalises, **epilogue.macros(source.dtype))
    built(-(-work // working), threads, arguments, shared=shared, early=True)


def convolution(
    source: Tensor,
    weight: Tensor,
    axes: Sequence[tuple[int, int, int, int]],
    parts: dict[str, Any],
    tile: tuple[int, int, int],
    norm: tuple[Tensor, Tensor, float] | None = None,
    is_reversed: bool = False,
) -> Tensor:
    """Returns a tensor with the channels last. `axes` has each `Axis`, and `parts` are those of an `Epilogue`.

    Channels come in pairs. `norm` is the weight, bias and epsilon of a layer norm over them, which needs eights.
    """
    if not has_hopper(source):
        return plain(source, weight, axes, parts, norm)
    geometry = tuple(Axis(*axis) for axis in axes)
    with torch.cuda.device(source.device):
        weight = readable(weight, DEPTHWISE)
        out = new_output(source, weight, geometry)
        norm = norm and (aligned(norm[0]), aligned(norm[1]), norm[2])
        _launch(channels_last(source), weight, out, geometry, Epilogue(**parts).dense(), norm, tile, is_reversed)
    return out
