"""Latent attention of a few queries a request. Builds latent_decoding.cu, and packs its `Batch`."""

import functools
import struct
from pathlib import Path

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import has_hopper, multiprocessors
from . import decoding_launch as launch
from .decoding_launch import Heads
from .decoding_paged import REQUESTS_FORMAT, Division
from .paged_inputs import Call

_BATCH = struct.Struct(4 * "P2I" + launch.RESULTS_FORMAT + REQUESTS_FORMAT)
_SIZES = (128, 256, 512)
_LARGEST_ROTARY = 64
_WARPS = 4
_HELD_HEADS = 16
_LIGHT_KEYS = 1 << 15  # that all blocks read
_MOST_STREAMED_KEYS = 1 << 18  # beyond them, the hint to L2 costs more than it saves
_BLOCKS_A_MULTIPROCESSOR = 2
_LEAST_SHARE = 64  # keys. A part's sums are as large as 28 of them


def _shared_bytes(size: int) -> int:
    """The size of `Shared` in latent_decoding.cu: each warp's two tiles of keys, and its queries or scores."""
    return _WARPS * (2 * (16 * size + 1024) + max(8 * size + 2048, 4096)) + 256


@functools.cache
def kernel(heads: Heads, rotary: int, integer: torch.dtype, page: int, streams: bool) -> Kernel:
    return Kernel(
        Path(__file__).with_name("latent_decoding.cu"),
        "attend",
        "-default-device",
        **heads.macros(),
        ROTARY=rotary,
        WARPS=_WARPS,
        STREAMS=streams,
        SHARED_BYTES=_shared_bytes(heads.size),
        INDEX=launch.INTEGERS[integer],
        PAGE=page,
    )


def covers(call: Call) -> bool:
    fits = call.q.shape[2] in _SIZES and call.rotary_size <= _LARGEST_ROTARY
    return fits and has_hopper(call.q) and call.is_addressable()


def _teams(call: Call) -> int:
    return -(-call.group // _HELD_HEADS)


def has_few_queries(call: Call) -> bool:
    """Each query reads its keys anew for each 16 heads, which beats tiles where those would be mostly empty."""
    queries = call.q.shape[0]
    is_light = Division.keys_read(call) * _teams(call) <= _LIGHT_KEYS and call.keys >= 4 * queries
    return is_light or queries * _teams(call) <= call.requests


def usual_share(queries: int, keys: int, teams: int, blocks: int) -> int:
    """Returns the keys of a part. With zero, no request is divided among blocks."""
    if keys <= _LEAST_SHARE:  # one block reads them sooner than a second kernel could merge its parts
        return 0
    slots = max(_BLOCKS_A_MULTIPROCESSOR * blocks // teams, 1)
    if 2 * queries <= slots:  # each request adds a slot, and a second wave of a few blocks would run alone
        slots -= queries
    return max(keys // slots + 1, _LEAST_SHARE if keys > 8 * _LEAST_SHARE else _LEAST_SHARE // 2)


def attend(call: Call) -> tuple[Tensor, Tensor]:
    assert call.rotary
    queries, query_heads, size = call.q.shape
    heads = Heads(call.q.dtype, size, 1, query_heads)
    device = call.q.get_device()
    share = usual_share(queries, Division.keys_read(call), _teams(call), multiprocessors(device))
    division = Division(call, heads, share)
    tensors = (call.q, call.rotary[0], call.k, call.rotary[1])
    batch = _BATCH.pack(*(field for tensor in tensors for field in launch.strided(tensor)), *division.fields)
    streams = queries * _teams(call) <= call.requests and call.keys <= _MOST_STREAMED_KEYS
    built = kernel(heads, call.rotary_size, division.integer, call.k.shape[1], streams)
    built.launch_struct(device, division.slots * _teams(call), 32 * _WARPS, _shared_bytes(size), batch)
    return division.merged()
