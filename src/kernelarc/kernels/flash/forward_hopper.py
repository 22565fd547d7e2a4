"""Builds forward_hopper.cu, and packs its `Arguments`."""

import functools
import math
import struct
from pathlib import Path

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import multiprocessors
from ..cuda.tensor_maps import aligned_arguments
from .masks import TILE_KEYS, TILE_QUERIES, Summary, padded
from .operands import TYPES, empty_heads, heads_map

_WARPGROUP = 128
_SHARED_BYTES = 225 << 10
_CACHED_BYTES = 16 << 20  # of keys and values that are in use together
_ARGUMENTS = struct.Struct("5Q12i2f")


@functools.cache
def kernel(dtype: torch.dtype, size: int, strips: int, masks: bool, drops: bool) -> Kernel:
    path = Path(__file__).with_name("forward_hopper.cu")
    macros = {"SIZE": size, "STRIPS": strips, "MASKS": masks, "DROPS": drops, "SHARED_BYTES": _SHARED_BYTES}
    return Kernel(path, "attend", "-default-device", TYPE=TYPES[dtype], **macros)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    is_causal: bool,
    mask: Summary | None,
    keep: Tensor | None,
    keep_scale: float,
    strips: int | None = None,
) -> tuple[Tensor, Tensor]:
    """As `plain.attention`, for 16-bit heads of up to 128 whose rows start at multiples of 16 bytes."""
    batch, heads, queries, size = query.shape
    _, key_heads, keys, _ = key.shape
    strips = strips or (3 if size <= 64 else 2)
    out = empty_heads(query)
    log_sums = query.new_empty(query.shape[:3], dtype=torch.float32)
    group = heads // key_heads
    planes = batch * key_heads
    down = math.ceil(math.ceil(queries / TILE_QUERIES.value) * group / strips)
    sections = math.ceil(planes * 2 * keys * size * key.itemsize / _CACHED_BYTES)
    rest = _ARGUMENTS.pack(
        *(0 if tensor is None else tensor.data_ptr() for tensor in (out, log_sums, *(mask or (None, None)), keep)),
        mask is not None and len(mask.kinds) > 1,
        heads,
        group,
        queries,
        keys,
        padded(queries),
        padded(keys) // TILE_KEYS.value,
        1 if is_causal else keys,
        planes,
        down,
        planes * down,
        math.ceil(planes / sections),
        scale * math.log2(math.e),
        keep_scale,
    )
    maps = [heads_map(query, TILE_QUERIES.value), heads_map(key, TILE_KEYS.value), heads_map(value, TILE_KEYS.value)]
    launch = kernel(query.dtype, size, strips, mask is not None, keep is not None)
    blocks = min(planes * down, multiprocessors(query.get_device()))
    launch(blocks, (strips + 1) * _WARPGROUP, aligned_arguments(*maps, rest), shared=_SHARED_BYTES, early=True)
    return out, log_sums
