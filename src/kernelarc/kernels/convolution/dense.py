"""A dense 16-bit convolution with its epilogue, over one or two axes, as one launch of dense.cu."""

import ctypes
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
from ..cuda.hopper import has_hopper, multiprocessors
from .epilogue import Axis, Epilogue, as_plane, channels_last, new_output, plain
from .relayout import DENSE, GATHERED, readable
from .tilings import BLOCK_K, Tiling

_MAP_BYTES = 128
_NO_MAP = bytes(_MAP_BYTES)
_ARGUMENT_ALIGNMENT = 64
_ELEMENT = driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16
_MAP_OPTIONS = (
    driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
    driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
    driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
)
_WARP_ROWS = 16
_MOST_PREFETCHED_BYTES = 6 << 20


def weight_order(inputs: int) -> str:
    """The copy engine needs each pixel to start on 16 bytes."""
    return GATHERED if inputs % 8 else DENSE


@functools.cache
def kernel(tiling: Tiling, gathers: bool, **epilogue: Any) -> Kernel:
    macros = {"BLOCK_M": tiling.block_m, "BLOCK_N": tiling.block_n, "BLOCKS": tiling.blocks, "GATHERS": gathers}
    return Kernel(Path(__file__).with_name("dense.cu"), "convolve", "-default-device", **macros, **epilogue)


def _encoded(reply: tuple[Any, Any]) -> bytes:
    status, encoded = reply
    if status:
        raise RuntimeError(f"the copy engine cannot address an operand of a convolution: {status.name}")
    return ctypes.string_at(encoded.getPtr(), _MAP_BYTES)


def _extents(sizes: Sequence[int], strides: Sequence[int]) -> tuple[list[Any], list[Any]]:
    return [driver.cuuint64_t(size) for size in sizes], [driver.cuuint64_t(2 * stride) for stride in strides]


@functools.lru_cache(1024)
def _box_map(address: int, sizes: tuple[int, ...], strides: tuple[int, ...], rows: int) -> bytes:
    """Axes start with the innermost, whose stride is left out. A box has 64 of that, by `rows` of the outermost."""
    box = [driver.cuuint32_t(size) for size in (BLOCK_K, *[1] * (len(sizes) - 2), rows)]
    steps = [driver.cuuint32_t(1)] * len(sizes)
    extents = _extents(sizes, strides)
    return _encoded(driver.cuTensorMapEncodeTiled(_ELEMENT, len(sizes), address, *extents, box, steps, *_MAP_OPTIONS))


def _matrix_map(tensor: Tensor, rows: int) -> bytes:
    channels = tensor.shape[1]
    return _box_map(tensor.data_ptr(), (channels, tensor.numel() // channels), (channels,), rows)


@functools.lru_cache(256)
def _window_map(address: int, shape: torch.Size, window: torch.Size, axes: tuple[Axis, ...], pixels: int) -> bytes:
    height, width = as_plane(shape[2:])
    sizes = (shape[1], width, height, shape[0])
    extents = _extents(sizes, [math.prod(sizes[:count]) for count in (1, 2, 3)])
    sides = list(zip(as_plane(axes, Axis()), as_plane(window), strict=True))[::-1]
    lower = [-axis.before for axis, _ in sides]
    upper = [axis.after - (taps - 1) * axis.dilation for axis, taps in sides]
    steps = [driver.cuuint32_t(step) for step in (1, *(axis.stride for axis, _ in sides), 1)]
    reply = driver.cuTensorMapEncodeIm2col(
        _ELEMENT, 4, address, *extents, lower, upper, BLOCK_K, pixels, steps, *_MAP_OPTIONS
    )
    return _encoded(reply)


def _launch(
    source: Tensor,
    weight: Tensor,
    out: Tensor,
    axes: tuple[Axis, ...],
    epilogue: Epilogue,
    tiling: Tiling,
    is_reversed: bool,
) -> None:
    outputs, inputs, *window = weight.shape
    taps = math.prod(window)
    pixels = out.numel() // outputs
    gathered_terms = inputs * taps if weight_order(inputs) == GATHERED else 0
    is_pointwise = taps == 1 and all(axis == Axis() for axis in axes)
    if gathered_terms:
        of_source = _NO_MAP
    elif is_pointwise:
        of_source = _matrix_map(source, tiling.block_m)
    else:
        of_source = _window_map(source.data_ptr(), source.shape, weight.shape[2:], axes, tiling.block_m)
    sizes = (gathered_terms, 1, outputs) if gathered_terms else (inputs, taps, outputs)
    strides = (weight.stride(0) if gathered_terms else inputs, weight.stride(0))
    packed = [
        of_source,
        _box_map(weight.data_ptr(), sizes, strides, min(tiling.block_n, outputs)),
        _NO_MAP if epilogue.residual is None else _matrix_map(epilogue.residual, tiling.block_m),
        _matrix_map(out, _WARP_ROWS),
        epilogue.affine(),
        struct.pack("2Qq", weight.data_ptr(), source.data_ptr(), source.stride(0)),
    ]
    pitches = source.stride() if gathered_terms else (0,) * source.ndim
    sides = map(as_plane, (source.shape[2:], out.shape[2:], window, pitches[2:]))
    for axis, length, size, count, pitch in zip(as_plane(axes, Axis()), *sides, strict=True):
        packed.append(struct.pack("7i", length, size, count, axis.stride, axis.before, axis.dilation, pitch))
    stages = tiling.stages(gathered_terms)
    prefetched = min(weight.nbytes, _MOST_PREFETCHED_BYTES) // 16 * 16
    packed.append(struct.pack("8i", pitches[1], pixels, inputs, outputs, stages, prefetched, is_pointwise, is_reversed))
    arguments = b"".join(packed)
    arguments += bytes(-len(arguments) % _ARGUMENT_ALIGNMENT)
    blocks, _ = tiling.grid(pixels, outputs, multiprocessors(source.get_device()))
    built = kernel(tiling, bool(gathered_terms), **epilogue.macros(source.dtype))
    built(blocks, tiling.threads, arguments, shared=tiling.shared_bytes(gathered_terms), early=True)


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
    """
    if not has_hopper(source):
        return plain(source, weight, axes, parts)
    geometry = tuple(Axis(*axis) for axis in axes)
    order = weight_order(source.shape[1])
    with torch.cuda.device(source.device):
        source = channels_last(source) if order == DENSE else source
        out = new_output(source, weight, geometry)
        _launch(source, readable(weight, order), out, geometry, Epilogue(**parts).dense(), Tiling(*tiling), is_reversed)
    return out
