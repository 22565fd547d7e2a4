"""Tells Hopper's copy engine how to fetch boxes of a tensor of 16-bit elements, or of FP32 ones as TF32."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver

MAP_BYTES = 128
MAP_ALIGNMENT = 64
ELEMENT = driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16
_TF32 = driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
_SWIZZLES = {  # by the 16-bit elements of a box's row
    16: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
    32: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    64: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}
_PROMOTIONS = {  # by the bytes that L2 fetches at once
    128: driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    256: driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
}


def map_options(columns: int, fetched_bytes: int) -> tuple[Any, ...]:
    return (
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        _SWIZZLES[columns],
        _PROMOTIONS[fetched_bytes],
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


def map_extents(sizes: Sequence[int], strides: Sequence[int], itemsize: int = 2) -> tuple[list[Any], list[Any]]:
    return [driver.cuuint64_t(size) for size in sizes], [driver.cuuint64_t(itemsize * stride) for stride in strides]


def encoded_map(reply: tuple[Any, Any], sizes: Sequence[int]) -> bytes:
    status, encoded = reply
    if status:
        raise RuntimeError(f"the copy engine cannot address a tensor of {list(reversed(sizes))}: {status.name}")
    return ctypes.string_at(encoded.getPtr(), MAP_BYTES)


@functools.lru_cache(4096)
def tensor_map(
    address: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...], fetched_bytes: int = 256
) -> bytes:
    """Axes start with the innermost, whose stride is left out."""
    sides = list(map(driver.cuuint32_t, box))
    steps = [driver.cuuint32_t(1)] * len(sizes)
    extents = map_extents(sizes, strides)
    options = map_options(box[0], fetched_bytes)
    reply = driver.cuTensorMapEncodeTiled(ELEMENT, len(sizes), address, *extents, sides, steps, *options)
    return encoded_map(reply, sizes)


@functools.lru_cache(4096)
def tf32_map(
    address: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...], steps: tuple[int, ...]
) -> bytes:
    """As `tensor_map`, for FP32 elements, which it rounds. Of a box it reads every so many `steps` along each axis."""
    sampling = [list(map(driver.cuuint32_t, numbers)) for numbers in (box, steps)]
    extents = map_extents(sizes, strides, itemsize=4)
    options = map_options(2 * box[0], 128)
    return encoded_map(driver.cuTensorMapEncodeTiled(_TF32, len(sizes), address, *extents, *sampling, *options), sizes)


def aligned_arguments(*parts: bytes) -> bytes:
    """Returns a struct that holds tensor maps, with the padding at its end."""
    packed = b"".join(parts)
    return packed + bytes(-len(packed) % MAP_ALIGNMENT)
