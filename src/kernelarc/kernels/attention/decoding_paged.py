"""Attention of one query for each request over a paged cache. Builds decoding_paged.cu, and packs its `Batch`."""

import functools
import math
import struct
from pathlib import Path

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import has_hopper, multiprocessors
from . import decoding_launch as launch
from .decoding_launch import Heads, Tiling

_INDICES = {torch.int32: "int", torch.int64: "long long"}
_BATCH = struct.Struct(launch.NEW_HEADS_FORMAT + 2 * "P3I" + launch.RESULTS_FORMAT + "3P4if0P")
_LARGEST_STRIDE = launch.UNIT << 32
_BLOCKS_A_MULTIPROCESSOR = 2
_SMALL_BYTES = 128 << 10  # that a block reads sooner than a second kernel could merge its parts


@functools.cache
def kernel(heads: Heads, tiling: Tiling, index: torch.dtype, page: int) -> Kernel:
    macros = tiling.macros(heads) | dict.fromkeys(("APPENDS", "NORM", "NORM_OFFSET", "NORM_ROUNDS", "ROTATED"), 0)
    path = Path(__file__).with_name("decoding_paged.cu")
    return Kernel(path, "attend", "-default-device", **macros, INDEX=_INDICES[index], PAGE=page)


def covers(q: Tensor, k: Tensor, v: Tensor) -> bool:
    are_readable = all(launch.has_aligned_rows(cache) and max(cache.stride()) < _LARGEST_STRIDE for cache in (k, v))
    return has_hopper(q) and launch.covers_size(q.shape[2]) and are_readable


def usual_split(heads: Heads, requests: int, keys: int, blocks: int) -> tuple[Tiling, int]:
    """Returns the tiling, and the keys of a part. With zero, no request is divided among clusters."""
    tiling = launch.usual_tiling(heads.size, keys, blocks // (requests * heads.teams))
    if 4 * heads.size * keys <= _SMALL_BYTES * tiling.cluster:  # even if one request has them all
        return tiling, 0
    tiling = tiling._replace(cluster=1)
    share = keys * heads.teams // (_BLOCKS_A_MULTIPROCESSOR * blocks)
    return tiling, max(share, tiling.warps * launch.CHUNK)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    integers: list[Tensor | None],
    listed: int,
    scale: float,
    natural_log: bool,
    split: tuple[Tiling, int] | None = None,
) -> None:
    """`integers` are the offsets, the pages and the last pages' lengths."""
    requests, query_heads, size = q.shape
    pages, page, kv_heads, _ = k.shape
    heads = Heads(q.dtype, size, kv_heads, query_heads // kv_heads)
    device = q.get_device()
    tiling, share = split or usual_split(heads, requests, listed * page, multiprocessors(device))
    slots = requests + (listed * page // share if share else 0)
    results = launch.Results(heads, out, lse, slots, 0.0, 1.0 if natural_log else math.log2(math.e))
    index = torch.int32 if all(x is None or x.dtype == torch.int32 for x in integers) else torch.int64
    integers = [x if x is None else x.to(index) for x in integers]
    q = launch.in_units(q)
    batch = _BATCH.pack(
        *launch.strided(q),
        *launch.strided(None) * 4,
        *(0, 0, 0.0),
        *launch.strided(k, 3),
        *launch.strided(v, 3),
        *results.fields,
        *map(launch.address, integers),
        requests,
        listed,
        pages,
        share,
        scale,
    )
    blocks = slots * heads.teams * tiling.cluster
    kernel(heads, tiling, index, page).launch_struct(
        device, blocks, 32 * tiling.warps, tiling.shared_bytes(heads), batch
    )
    results.merge()
