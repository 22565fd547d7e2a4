"""Builds paged_hopper.cu and paged_few.cu, and packs their `Arguments`."""

import functools
import math
import struct
from pathlib import Path

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import has_hopper, is_in_units, multiprocessors

LARGEST_SIZE = 128
_CLEARERS = 30
_RESIDENT = 3  # blocks of paged_few.cu, for each multiprocessor
_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_INDICES = {torch.int32: "int", torch.int64: "long long"}
_UNIT = 8  # numbers that are copied at once
_MOST_UNITS = (1 << 32) - 1  # the kernel counts those in 32 bits
_ROWS = 128
_SLOTS = 7
_FEW_KEYS = 256
_FEW_WARPS = 2048
_SHARED_FROM = 16  # keys of the average request
_TILED_FROM = 176  # likewise
_ARGUMENTS = struct.Struct(3 * "P4I" + "7P6i2f")


@functools.cache
def kernel(
    sharers: int, dtype: torch.dtype, index: torch.dtype, size: int, kv_heads: int, group: int, page: int
) -> Kernel:
    """paged_few.cu with that many warps for a query, or paged_hopper.cu with none."""
    file, name = ("paged_few.cu", "attend_to_few") if sharers else ("paged_hopper.cu", "attend")
    return Kernel(
        Path(__file__).with_name(file),
        name,
        "-default-device",
        SHARERS=sharers,
        TYPE=_TYPES[dtype],
        INDEX=_INDICES[index],
        SIZE=size,
        KV_HEADS=kv_heads,
        GROUP=group,
        PAGE=page,
    )


def _is_addressable(tensor: Tensor) -> bool:
    reach = sum(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return is_in_units(tensor) and reach < _UNIT * _MOST_UNITS


def covers(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return has_hopper(q) and q.shape[2] <= LARGEST_SIZE and all(map(_is_addressable, (q, k, v)))


def _strided(tensor: Tensor) -> list[int]:
    return [tensor.data_ptr(), *(stride // _UNIT for stride in tensor.stride()), 0][:5]


def has_few_keys(keys: int, requests: int, kv_heads: int, group: int) -> bool:
    """paged_few.cu has a warp for each key and eight heads, and a card should hold them all at once."""
    return keys <= min(_FEW_KEYS, _TILED_FROM * requests) and keys * kv_heads * -(-group // 8) <= _FEW_WARPS


def sharers_for(keys: int, requests: int) -> int:
    return 2 if keys >= _SHARED_FROM * requests else 1


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    integers: list[Tensor | None],
    requests: int,
    listed: int,
    scale: float,
    natural_log: bool,
) -> None:
    """`integers` are both offsets, the pages and the last pages' lengths."""
    queries, heads, size = q.shape
    pages, page, kv_heads, _ = k.shape
    device = q.get_device()
    index = torch.int32 if all(x is None or x.dtype == torch.int32 for x in integers) else torch.int64
    group = heads // kv_heads
    keys = listed * page
    blocks = multiprocessors(device)
    taken = None
    cleared = min(32, -(-queries // (_CLEARERS * blocks)))
    if sharers := has_few_keys(keys, requests, kv_heads, group) * sharers_for(keys, requests):
        blocks = -(-keys * sharers // 4) * kv_heads * -(-group // 8) + -(-queries // cleared)
        threads = 128
        shared = 0
    else:
        threads = 384
        shared = _SLOTS * _ROWS * (128 if size <= 64 else 256) + 1024
        attending = min(queries, keys)
        if (attending * group // _ROWS + min(requests, attending)) * kv_heads > blocks:  # tiles, at most
            taken = lse.new_empty((), dtype=torch.int32)
    tensors = [out, lse, *(x if x is None or x.dtype == index else x.to(index) for x in integers), taken]
    arguments = _ARGUMENTS.pack(
        *_strided(q),
        *_strided(k),
        *_strided(v),
        *(0 if x is None else x.data_ptr() for x in tensors),
        requests,
        queries,
        listed,
        pages,
        cleared,
        _RESIDENT * multiprocessors(device),
        scale * math.log2(math.e),
        math.log(2) if natural_log else 1,
    )
    launch = kernel(sharers, q.dtype, index, size, kv_heads, group, page).launch_struct
    if taken is not None:
        taken.zero_()  # only now, so that the GPU does not wait for the host between the two
    launch(device, blocks, threads, shared, arguments)
