"""Attention of a few queries a request over a paged cache. Builds decoding_paged.cu, and packs its `Batch`."""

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

_BATCH = struct.Struct(launch.NEW_HEADS_FORMAT + 2 * "P3I" + launch.RESULTS_FORMAT + "5P6if0P")
_LARGEST_STRIDE = launch.UNIT << 32
_BLOCKS_A_MULTIPROCESSOR = 2
_FEW_TEAMS = 128
_SMALL_BYTES = 128 << 10  # that a block reads sooner than a second kernel could merge its parts


@functools.cache
def kernel(heads: Heads, tiling: Tiling, index: torch.dtype, page: int) -> Kernel:
    macros = tiling.macros(heads) | dict.fromkeys(("APPENDS", "NORM", "NORM_OFFSET", "NORM_ROUNDS", "ROTATED"), 0)
    path = Path(__file__).with_name("decoding_paged.cu")
    return Kernel(path, "attend", "-default-device", **macros, INDEX=launch.INTEGERS[index], PAGE=page)


def covers(q: Tensor, k: Tensor, v: Tensor) -> bool:
    are_readable = all(launch.has_aligned_rows(cache) and max(cache.stride()) < _LARGEST_STRIDE for cache in (k, v))
    return has_hopper(q) and launch.covers_size(q.shape[2]) and are_readable


def has_few_queries(queries: int, requests: int, teams: int) -> bool:
    """Each query reads its keys anew, which beats a tile of queries only where tiles would leave the card idle."""
    return queries <= requests or queries * teams <= _FEW_TEAMS


def usual_split(heads: Heads, queries: int, keys: int, blocks: int) -> tuple[Tiling, int]:
    """Returns the tiling, and the keys of a part. With zero, no request is divided among clusters."""
    teams = queries * heads.teams
    tiling = launch.usual_tiling(heads.size, keys, teams, blocks)
    if 4 * heads.size * keys <= _SMALL_BYTES * tiling.cluster:  # even if one request has them all
        return tiling, 0
    large = launch.usual_tiling(heads.size, keys, blocks, blocks)
    are_short = keys < queries * large.warps * launch.CHUNK
    tiling = tiling._replace(cluster=1) if are_short else large
    slots = max(_BLOCKS_A_MULTIPROCESSOR * blocks * large.warps // (tiling.warps * heads.teams), 1)
    if 2 * queries <= slots:  # each request adds a slot, and a second wave of a few blocks would run alone
        slots -= queries
    return tiling, max(keys // slots + 1, tiling.warps * launch.CHUNK)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    integers: list[Tensor | None],
    requests: int,
    listed: int,
    scale: float | Tensor,
    natural_log: bool,
    split: tuple[Tiling, int] | None = None,
) -> None:
    """`integers` are both offsets, the pages and the last pages' lengths."""
    queries, query_heads, size = q.shape
    pages, page, kv_heads, _ = k.shape
    heads = Heads(q.dtype, size, kv_heads, query_heads // kv_heads)
    device = q.get_device()
    keys = listed * page * -(-queries // max(requests, 1))
    tiling, share = split or usual_split(heads, queries, keys, multiprocessors(device))
    slots = queries + (keys // share if share else 0)
    results = launch.Results(heads, out, lse, slots, 0.0, 1.0 if natural_log else math.log2(math.e))
    index = torch.int32 if all(x is None or x.dtype == torch.int32 for x in integers) else torch.int64
    integers = [x if x is None else x.to(index) for x in integers]
    q = launch.in_units(q)
    stored_scale = scale.float() if isinstance(scale, Tensor) else None
    batch = _BATCH.pack(
        *launch.strided(q),
        *launch.strided(None) * 4,
        *(0, 0, 0.0),
        *launch.strided(k, 3),
        *launch.strided(v, 3),
        *results.fields,
        *map(launch.address, integers),
        launch.address(stored_scale),
        queries,
        requests,
        listed,
        pages,
        share,
        slots,
        scale if stored_scale is None else 0.0,
    )
    blocks = slots * heads.teams * tiling.cluster
    built = kernel(heads, tiling, index, page)
    built.launch_struct(device, blocks, 32 * tiling.warps, tiling.shared_bytes(heads), batch)
    results.merge()
