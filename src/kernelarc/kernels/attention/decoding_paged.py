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
from .paged_inputs import Call

REQUESTS_FORMAT = "5P6if0P"
_BATCH = struct.Struct(launch.NEW_HEADS_FORMAT + 2 * "P3I" + launch.RESULTS_FORMAT + REQUESTS_FORMAT)
_LARGEST_STRIDE = launch.UNIT << 32
_BLOCKS_A_MULTIPROCESSOR = 2
_FEW_TEAMS = 128
_LIGHT_KEYS = 1 << 17  # that all blocks read
_SMALL_BYTES = 128 << 10  # that a block reads sooner than a second kernel could merge its parts


@functools.cache
def kernel(heads: Heads, tiling: Tiling, index: torch.dtype, page: int) -> Kernel:
    macros = tiling.macros(heads) | dict.fromkeys(("APPENDS", "NORM", "NORM_OFFSET", "NORM_ROUNDS", "ROTATED"), 0)
    path = Path(__file__).with_name("decoding_paged.cu")
    return Kernel(path, "attend", "-default-device", **macros, INDEX=launch.INTEGERS[index], PAGE=page)


def covers(call: Call) -> bool:
    caches = (call.k, call.v)
    are_readable = all(launch.has_aligned_rows(cache) and max(cache.stride()) < _LARGEST_STRIDE for cache in caches)
    return has_hopper(call.q) and launch.covers_size(call.q.shape[2]) and are_readable


def has_few_queries(call: Call) -> bool:
    """Each query reads its keys anew, which beats a tile of queries only where tiles would leave the card idle."""
    queries = call.q.shape[0]
    teams = queries * call.k.shape[2] * -(-call.group // launch.HELD_HEADS)
    is_light = Division.keys_read(call) * call.k.shape[2] <= _LIGHT_KEYS
    return queries <= call.requests or (teams <= _FEW_TEAMS and is_light)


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


class Division:
    """The rows' slots, with a part for each `share` keys. `fields` are those of `Results`, and then of `Requests`."""

    def __init__(self, call: Call, heads: Heads, share: int) -> None:
        queries = call.q.shape[0]
        self.slots = queries + (self.keys_read(call) // share if share else 0)
        self._out, self._lse = call.empty_results()
        lse_factor = 1.0 if call.natural_log else math.log2(math.e)
        self._results = launch.Results(heads, self._out, self._lse, self.slots, 0.0, lse_factor)
        self.integer, integers = call.integers()
        stored_scale = call.scale.float() if isinstance(call.scale, Tensor) else None
        self._read = [*integers, stored_scale]  # which may be copies, and must outlive the launch
        self.fields = [
            *self._results.fields,
            *map(launch.address, self._read),
            queries,
            call.requests,
            call.listed,
            call.k.shape[0],
            share,
            self.slots,
            call.scale if stored_scale is None else 0.0,
        ]

    @staticmethod
    def keys_read(call: Call) -> int:
        """By all queries together, if each request has equally many."""
        return call.keys * -(-call.q.shape[0] // max(call.requests, 1))

    def merged(self) -> tuple[Tensor, Tensor]:
        self._results.merge(parts=self.slots // self._out.shape[0])
        return self._out, self._lse


def attend(call: Call, split: tuple[Tiling, int] | None = None) -> tuple[Tensor, Tensor]:
    _, page, kv_heads, size = call.k.shape
    heads = Heads(call.q.dtype, size, kv_heads, call.group)
    device = call.q.get_device()
    tiling, share = split or usual_split(heads, call.q.shape[0], Division.keys_read(call), multiprocessors(device))
    division = Division(call, heads, share)
    q = launch.in_units(call.q)
    batch = _BATCH.pack(
        *launch.strided(q),
        *launch.strided(None) * 4,
        *(0, 0, 0.0),
        *launch.strided(call.k, 3),
        *launch.strided(call.v, 3),
        *division.fields,
    )
    blocks = division.slots * heads.teams * tiling.cluster
    built = kernel(heads, tiling, division.integer, page)
    built.launch_struct(device, blocks, 32 * tiling.warps, tiling.shared_bytes(heads), batch)
    return division.merged()
