"""A dense 16-bit convolution with its epilogue, over one or two axes, as one launch of dense.cu."""

import functools
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ...runtime.dispatch.tree import reach
from ..cuda.hopper import has_hopper, multiprocessors
from ..cuda.tensor_maps import ELEMENT, MAP_BYTES, aligned_arguments, encoded_map, map_extents, map_options, tensor_map
from .epilogue import Axis, Epilogue, as_plane, channels_last, new_output, plain
from .relayout import DENSE, order_for, readable
from .tilings import CHUNK, Sizes, Tiling

GROUP_WIDTHS = (16, 32, 64)
_NO_MAP = bytes(MAP_BYTES)
_FETCHED_BYTES = 128  # by L2 at once
_WARP_ROWS = 16
_MOST_GATHERED_BYTES = 1 << 31  # of a sample, with its gaps
_MOST_PREFETCHED_BYTES = 6 << 20


def sizes_of(out: Sequence[int], weight: Sequence[int], is_grouped: bool) -> Sizes:
    """`out` and `weight` are shapes."""
    outputs, inputs, *window = weight
    return Sizes(math.prod(out) // outputs, outputs, inputs, math.prod(window), is_grouped)


@functools.cache
def kernel(
    tiling: Tiling, block_k: int = CHUNK, gathers: int = 0, group: int = 0, keeps_weights: bool = False, **epilogue: Any
) -> Kernel:
    """`gathers` is the numbers of one load, and `group` the channels of each group. Zero turns either off."""
    macros = {"BLOCK_M": tiling.block_m, "BLOCK_N": tiling.block_n, "BLOCK_K": block_k, "BLOCKS": tiling.blocks}
    macros |= {"GATHERS": gathers, "GROUPED": group > 0, "MMA_N": group or tiling.block_n}
    path = Path(__file__).with_name("dense.cu")
    return Kernel(path, "convolve", "-default-device", KEEPS_WEIGHTS=keeps_weights, **macros, **epilogue)


def _box_map(address: int, sizes: tuple[int, ...], strides: tuple[int, ...], columns: int, rows: int) -> bytes:
    """Axes start with the innermost, whose stride is left out. A box is `columns` of that by `rows` of the last."""
    return tensor_map(address, sizes, strides, (columns, *[1] * (len(sizes) - 2), rows), _FETCHED_BYTES)


def _matrix_map(tensor: Tensor, columns: int, rows: int) -> bytes:
    channels = tensor.shape[1]
    return _box_map(tensor.data_ptr(), (channels, tensor.numel() // channels), (channels,), columns, rows)


@functools.lru_cache(256)
def _window_map(
    address: int, shape: torch.Size, window: torch.Size, axes: tuple[Axis, ...], channels: int, pixels: int
) -> bytes:
    height, width = as_plane(shape[2:])
    sizes = (shape[1], width, height, shape[0])
    extents = map_extents(sizes, [math.prod(sizes[:count]) for count in (1, 2, 3)])
    sides = list(zip(as_plane(axes, Axis()), as_plane(window), strict=True))[::-1]
    lower = [-axis.before for axis, _ in sides]
    upper = [axis.after - (taps - 1) * axis.dilation for axis, taps in sides]
    steps = [driver.cuuint32_t(step) for step in (1, *(axis.stride for axis, _ in sides), 1)]
    box = (lower, upper, channels, pixels, steps)
    options = map_options(channels, _FETCHED_BYTES)
    return encoded_map(driver.cuTensorMapEncodeIm2col(ELEMENT, 4, address, *extents, *box, *options), sizes)


def _weight_map(weight: Tensor, sizes: Sizes, tiling: Tiling) -> bytes:
    """Gathered terms are the channels of a single tap."""
    extents = (sizes.inputs * sizes.taps, 1) if sizes.gathers else (sizes.inputs, sizes.taps)
    strides = (weight.stride(0) if sizes.gathers else sizes.inputs, weight.stride(0))
    rows = min(tiling.block_n, sizes.outputs)
    return _box_map(weight.data_ptr(), (*extents, sizes.outputs), strides, sizes.block_k, rows)


def _gathered_width(source: Tensor, taps: int, axis: Axis) -> int:
    """Returns how many taps of the last axis one aligned load can read."""
    *outer, inner = source.stride()
    if inner != 1 or axis != Axis(axis.stride):
        return 1
    return math.gcd(8, taps, axis.stride, source.data_ptr() // 2, *outer)


def settings(source: Tensor, sizes: Sizes, taps: int, axis: Axis, keeps_weights: bool) -> tuple[int, int, int, bool]:
    """Returns the arguments of `kernel` that follow the tiling. `taps` and `axis` are of the last axis."""
    gathers = _gathered_width(source, taps, axis) if sizes.gathers else 0
    group = sizes.inputs if sizes.is_grouped else 0
    return sizes.block_k, gathers, group, keeps_weights


def _launch(
    source: Tensor,
    weight: Tensor,
    out: Tensor,
    axes: tuple[Axis, ...],
    epilogue: Epilogue,
    tiling: Tiling,
    is_reversed: bool,
) -> None:
    window = weight.shape[2:]
    sizes = sizes_of(out.shape, weight.shape, weight.shape[1] < source.shape[1])
    blocks, turns = tiling.grid(sizes, multiprocessors(source.get_device()))
    memory = tiling.memory(sizes, turns)
    is_pointwise = sizes.taps == 1 and all(axis == Axis() for axis in axes)
    if sizes.gathers:
        of_source = _NO_MAP
    elif is_pointwise:
        of_source = _matrix_map(source, sizes.block_k, tiling.block_m)
    else:
        of_source = _window_map(source.data_ptr(), source.shape, window, axes, sizes.block_k, tiling.block_m)
    packed = [
        of_source,
        _weight_map(weight, sizes, tiling),
        _NO_MAP if epilogue.residual is None else _matrix_map(epilogue.residual, CHUNK, tiling.block_m),
        _matrix_map(out, CHUNK, _WARP_ROWS),
        epilogue.affine(),
        struct.pack("2Qq", weight.data_ptr(), source.data_ptr(), source.stride(0)),
    ]
    pitches = source.stride() if sizes.gathers else (0,) * source.ndim
    sides = map(as_plane, (source.shape[2:], out.shape[2:], window, pitches[2:]))
    for axis, length, size, taps, pitch in zip(as_plane(axes, Axis()), *sides, strict=True):
        packed.append(struct.pack("7i", length, size, taps, axis.stride, axis.before, axis.dilation, pitch))
    prefetched = min(weight.nbytes, _MOST_PREFETCHED_BYTES) // 16 * 16
    packed.append(struct.pack("4i", pitches[1], sizes.pixels, sizes.inputs, sizes.outputs))
    packed.append(struct.pack("4i", memory.stages, prefetched, is_pointwise, is_reversed))
    arguments = aligned_arguments(*packed)
    chosen = settings(source, sizes, window[-1], axes[-1], memory.keeps_weights)
    built = kernel(tiling, *chosen, **epilogue.macros(source.dtype))
    built(blocks, tiling.threads, arguments, shared=memory.total, early=True)


def convolution(
    source: Tensor,
    weight: Tensor,
    axes: Sequence[tuple[int, int, int, int]],
    parts: dict[str, Any],
    tiling: tuple[int, int, int],
    is_reversed: bool = False,
) -> Tensor:
    """Returns a tensor with the channels last. `axes` has each `Axis`, and `parts` are those of an `Epilogue`.

    Output channels come in eights. The source is copied unless its channels are last too, or do not come in eights.
    Groups have one of the `GROUP_WIDTHS`, for inputs and outputs alike, and need tiles of 64 channels.
    """
    if not has_hopper(source):
        return plain(source, weight, axes, parts)
    geometry = tuple(Axis(*axis) for axis in axes)
    order = order_for(source.shape[1])
    with torch.cuda.device(source.device):
        if order == DENSE or reach(source[0]) >= _MOST_GATHERED_BYTES:
            source = channels_last(source)
        out = new_output(source, weight, geometry)
        _launch(source, readable(weight, order), out, geometry, Epilogue(**parts).dense(), Tiling(*tiling), is_reversed)
    return out
