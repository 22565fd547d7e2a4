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
_CLEARERS, _RESIDENT = 30, 3  # blocks of paged_few.cu, for each multiprocessor
_TYPES, _INDICES = {torch.bfloat16: "bf16", torch.float16: "f16"}, {torch.int32: "int", torch.int64: "long long"}
_UNIT, _MOST_UNITS = 8, (1 << 32) - 1  # numbers that are copied at once; the kernel counts those in 32 bits
_ROWS, _SLOTS, _FEW_KEYS, _FEW_WARPS = 128, 7, 256, 2048
_SHARED_FROM, _TILED_FROM = 16, 176  # keys of the average request
_ARGUMENTS = struct.Struct(3 * "P4I" + "7P6i2f")


@functools.cache
def kernel(
    sharers: int, dtype: torch.dtype, index: torch.dtype, size: int, kv_heads: int, group: int, page: int
) -> Kernel:
    """paged_few.cu with that many warps for a query, or paged_hopper.cu with none."""
    file, name = ("paged_few.cu", "attend_to_few") if sharers else ("paged_hopper.cu", "attend")
    return Kernel(
        Path(__file__).with_name(file), name, "-default-device", SHARERS=sharers,
        TYPE=_TYPES[dtype], INDEX=_INDICES[index], SIZE=size, KV_HEADS=kv_heads, GROUP=group, PAGE=page,
    )  # fmt: skip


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
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, integers: list[Tensor | None], requests: int,
    listed: int, scale: float, natural_log: bool,
) -> None:  # fmt: skip
    """`integers` are both offsets, the pages and the last pages' lengths."""
    (queries, heads, size), (pages, page, kv_heads, _), device = q.shape, k.shape, q.get_device()
    index = torch.int32 if all(x is None or x.dtype == torch.int32 for x in integers) else torch.int64
    group, keys, blocks, taken = heads // kv_heads, listed * page, multiprocessors(device), None
    cleared = min(32, -(-queries // (_CLEARERS * blocks)))
    if sharers := has_few_keys(keys, requests, kv_heads, group) * sharers_for(keys, requests):
        blocks, threads, shared = -(-keys * sharers // 4) * kv_heads * -(-group // 8) + -(-queries // cleared), 128, 0
    else:
        threads, shared, attending = 384, _SLOTS * _ROWS * (128 if size <= 64 else 256) + 1024, min(queries, keys)
        if (attending * group // _ROWS + min(requests, attending)) * kv_heads > blocks:  # tiles, at most
            taken = lse.new_empty((), dtype=torch.int32)
    tensors = [out, lse, *(x if x is None or x.dtype == index else x.to(index) for x in integers), taken]
    arguments = _ARGUMENTS.pack(
        *_strided(q), *_strided(k), *_strided(v), *(0 if x is None else x.data_ptr() for x in tensors),
        requests, queries, listed, pages, cleared, _RESIDENT * multiprocessors(device),
        scale * math.log2(math.e), math.log(2) if natural_log else 1,
    )  # fmt: skip
    launch = kernel(sharers, q.dtype, index, size, kv_heads, group, page).launch_struct
    if taken is not None:
        taken.zero_()  # only now, so that the GPU does not wait for the host between the two
    launch(device, blocks, threads, shared, arguments)
