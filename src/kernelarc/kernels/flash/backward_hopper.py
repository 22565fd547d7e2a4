"""Builds backward_hopper.cu and the passes around it, and packs their `Arguments`."""

import functools
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import multiprocessors
from ..cuda.tensor_maps import aligned_arguments
from .masks import TILE_KEYS, TILE_QUERIES, Summary
from .operands import TYPES, heads_map

_KEPT = TILE_KEYS.value  # keys of a job
_STEP = TILE_QUERIES.value  # queries of a step, and rows of a tile of sums
_PANEL = 64  # columns
_END_THREADS = 256
_SHARED_BYTES = 227 << 10
_ARGUMENTS = struct.Struct("27Q9i3f")


class Schedule(NamedTuple):
    job_heads: int  # consecutive heads of a group, over which a job sums its keys' gradients
    section: int  # runs of such heads whose jobs are handed out together


@functools.cache
def kernel(name: str, dtype: torch.dtype, size: int, **options: bool) -> Kernel:
    path = Path(__file__).with_name("backward_hopper.cu" if name == "backward" else "backward_hopper_ends.cu")
    return Kernel(path, name, "-default-device", TYPE=TYPES[dtype], SIZE=size, SHARED_BYTES=_SHARED_BYTES, **options)


def schedule(matrices: int, group: int, key_blocks: int, processors: int) -> Schedule:
    """Under a causal mask, a processor needs about two jobs, a long one and a short one, for loads to be even.

    So a job takes a whole group only if that leaves so many, and a section has so many too.
    """
    divisors = [heads for heads in range(1, group + 1) if group % heads == 0]
    job_heads = max((heads for heads in divisors if matrices // heads * key_blocks >= 1.9 * processors), default=1)
    runs = matrices // job_heads
    sections = max(1, round(runs * key_blocks / (2 * processors)))
    return Schedule(job_heads, -(-runs // sections))


def gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_sums: Tensor,
    scale: float,
    is_causal: bool,
    mask: Summary | None,
    keep: Tensor | None,
    keep_scale: float,
    results: Sequence[Tensor],
) -> None:
    """As `plain.gradients`. The order in which FP32 parts are added differs from call to call."""
    batch, heads, queries, size = query.shape
    _, key_heads, keys, _ = key.shape
    key_blocks = -(-keys // _KEPT)
    processors = multiprocessors(query.get_device())
    order = schedule(batch * heads, heads // key_heads, key_blocks, processors)
    splits = order.job_heads * key_heads < heads

    query_tiles = batch * heads * -(-queries // _STEP)
    key_tiles = batch * key_heads * key_blocks * _KEPT // _STEP
    tiles = query_tiles + 2 * key_tiles if splits else query_tiles
    sums = log_sums.new_empty((tiles, -(-size // _PANEL), _STEP, _PANEL))
    statistics = log_sums.new_empty((query_tiles, 2, _STEP))
    tickets = log_sums.new_empty(1, dtype=torch.int32)

    kinds, bits = mask or (None, None)
    strided = (out, gradient, *results)
    dense = (log_sums, kinds, bits, keep, sums, statistics, tickets)
    arguments = _ARGUMENTS.pack(
        *(number for tensor in strided for number in (tensor.data_ptr(), *tensor.stride()[:3])),
        *(0 if tensor is None else tensor.data_ptr() for tensor in dense),
        *(batch, heads, key_heads, queries, keys),
        1 if kinds is None else len(kinds),
        is_causal,
        *order,
        scale,
        scale * math.log2(math.e),
        1.0 if keep is None else keep_scale,
    )
    # The first launch also gives autograd's thread the CUDA context that encoding a map needs.
    kernel("prepare", query.dtype, size)(tiles, _END_THREADS, arguments, early=True)
    maps = heads_map(query, _STEP), heads_map(gradient, _STEP), heads_map(key, _KEPT), heads_map(value, _KEPT)
    backward = kernel("backward", query.dtype, size, MASKS=mask is not None, DROPS=keep is not None, SPLITS=splits)
    blocks = min(batch * heads // order.job_heads * key_blocks, processors)
    threads = 512 if size <= _PANEL else 384  # narrow heads have a warpgroup for the queries' gradient
    backward(blocks, threads, aligned_arguments(*maps, arguments), shared=_SHARED_BYTES, early=True)
    kernel("finish", query.dtype, size)(tiles, _END_THREADS, arguments, early=True)
