"""Builds forward_hopper.cu, and packs its `Arguments`."""

import functools
import math
import struct
from pathlib import Path

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.tensor_maps import aligned_arguments
from .masks import TILE_KEYS, TILE_QUERIES, Summary, padded
from .operands import TYPES, empty_heads, heads_map

_WARPGROUP = 128
_SHARED_BYTES = 225 << 10
_CACHED_BYTES = 32 << 20  # of keys and values that are in use together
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
) -> tuple[Tensor, Tensor]:
    """As `plain.attention`, for 16-bit heads of up to 128 whose rows start at multiples of 16 bytes."""
    batch, heads, queries, size = query.shape
    _, key_heads, keys, _ = key.shape
    out = empty_heads(query)
    log_sums = query.new_empty(query.shape[:3], dtype=torch.float32)
    group = heads // key_heads
    planes = batch * key_heads
    count = math.ceil(queries / TILE_QUERIES.value) * group  # of a plane's strips
    # Only narrow heads leave registers for a third warpgroup.
    strips = 3 if size <= 64 and math.ceil(count / 3) < math.ceil(count / 2) else 2
    down = math.ceil(count / strips)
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
    launch = kernel(query.dtype, size, strips, mask is not None, keep is not None)
    threads = (strips + 1) * _WARPGROUP
    # Asking also gives a new thread, such as autograd's, the CUDA context that encoding a map needs.
    blocks = min(planes * down, launch.resident_clusters(threads, 1, _SHARED_BYTES))
    maps = [heads_map(query, TILE_QUERIES.value), heads_map(key, TILE_KEYS.value), heads_map(value, TILE_KEYS.value)]
    launch(blocks, threads, aligned_arguments(*maps, rest), shared=_SHARED_BYTES, early=True)
    return out, log_sums
