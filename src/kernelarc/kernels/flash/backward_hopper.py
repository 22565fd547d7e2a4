"""Builds backward_hopper.cu and the passes around it, and packs their `Arguments`."""

import functools
import math
import struct
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import has_hopper, multiprocessors
from ..cuda.tensor_maps import aligned_arguments, tensor_map
from .masks import Summary
from .plain import empty_heads

_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_KEPT = 128  # keys of a job
_STEP = 64  # queries of a step, and rows of a tile of sums
_PANEL = 64  # columns
_UNIT = 8  # numbers that are copied at once
_WIDEST = 128
_END_THREADS = 256
_SHARED_BYTES = 227 << 10
_ARGUMENTS = struct.Struct("18Q9i3f")


class Schedule(NamedTuple):
    job_heads: int  # consecutive heads of a group, over which a job sums its keys' gradients
    section: int  # runs of such heads whose jobs are handed out together


def takes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    has_heads = size == value.shape[-1] and size <= _WIDEST and size % _UNIT == 0
    return has_heads and query.dtype in _TYPES and has_hopper(query)


@functools.cache
def kernel(name: str, dtype: torch.dtype, size: int, **options: bool) -> Kernel:
    path = Path(__file__).with_name("backward_hopper.cu" if name == "backward" else "backward_hopper_ends.cu")
    return Kernel(path, name, "-default-device", TYPE=_TYPES[dtype], SIZE=size, SHARED_BYTES=_SHARED_BYTES, **options)


def schedule(matrices: int, group: int, key_blocks: int, processors: int) -> Schedule:
    """A job takes a whole group, unless that leaves too few jobs to even out the processors' loads."""
    divisors = [heads for heads in range(1, group + 1) if group % heads == 0]
    job_heads = max((heads for heads in divisors if matrices // heads * key_blocks >= 1.9 * processors), default=1)
    runs = matrices // job_heads
    sections = max(1, round(runs * key_blocks / (2 * processors)))
    return Schedule(job_heads, -(-runs // sections))


def _map(tensor: Tensor, rows: int) -> bytes:
    strides = tuple(tensor.stride(axis) if tensor.shape[axis] > 1 else _UNIT for axis in (2, 1, 0))
    return tensor_map(tensor.data_ptr(), tuple(tensor.shape)[::-1], strides, (_PANEL, rows, 1, 1))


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
) -> tuple[Tensor, Tensor, Tensor]:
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
    results = empty_heads(query), empty_heads(key), empty_heads(value)

    kinds, bits = mask or (None, None)
    tensors = (log_sums, kinds, bits, keep, *results, sums, statistics, tickets)
    arguments = _ARGUMENTS.pack(
        *(out.data_ptr(), *out.stride()[:3]),
        *(gradient.data_ptr(), *gradient.stride()[:3]),
        *(0 if tensor is None else tensor.data_ptr() for tensor in tensors),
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
    maps = _map(query, _STEP), _map(gradient, _STEP), _map(key, _KEPT), _map(value, _KEPT)
    backward = kernel("backward", query.dtype, size, MASKS=mask is not None, DROPS=keep is not None, SPLITS=splits)
    blocks = min(batch * heads // order.job_heads * key_blocks, processors)
    threads = 512 if size <= _PANEL else 384
    backward(blocks, threads, aligned_arguments(*maps, arguments), shared=_SHARED_BYTES, early=True)
    kernel("finish", query.dtype, size)(tiles, _END_THREADS, arguments, early=True)
    return results
