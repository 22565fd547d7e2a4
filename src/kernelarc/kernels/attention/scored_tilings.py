"""Chooses how scored.py divides its work."""

from typing import NamedTuple

import triton
from torch import Tensor

from .scored_operands import room_for

_PROGRAMS = 256  # that fill a card
_FEW_ROWS = 64  # for each head of keys, which are then read once
_FEW_KEYS = 64
_NARROWEST = 16  # of a tensor-core product
_SPARE_BYTES = 8 << 10


class Tiling(NamedTuple):
    block_q: int = 64
    block_k: int = 64
    stages: int = 2
    shares: int = 1  # programs among which a row's keys are divided
    halves: bool = True  # FP32 keys and values are split in a pass of their own
    warps: int = 0  # 0 gives one to each 16 rows, and at least four


def choose(query: Tensor, key: Tensor, value: Tensor, is_narrow: bool, tiles: int, shared_memory: int) -> Tiling:
    """`tiles` is the bytes that the score function loads for each score."""
    batch, key_heads, length, _ = key.shape
    rows = query.shape[2] * query.shape[1] // key_heads
    key_room: int = room_for(key.shape[3])
    value_room: int = room_for(value.shape[3])
    if max(key_room, value_room) == _NARROWEST and not is_narrow:  # so little work is best spread over single warps
        if length <= _NARROWEST:
            return Tiling(min(32, room_for(rows)), _NARROWEST, stages=1, halves=False, warps=1)
        if rows <= _NARROWEST:
            shares = max(1, min(4 * _PROGRAMS // (batch * key_heads), length // 64))
            return Tiling(_NARROWEST, 32, shares=shares, halves=False, warps=1)
    halves = rows > _FEW_ROWS and length > _FEW_KEYS
    is_wide = value_room > (128 if is_narrow else 64) and batch * key_heads * rows >= 128 * _PROGRAMS // 2
    block_q = min(128 if is_wide and (halves or is_narrow) else 64, room_for(rows))
    block_k = min(64 if halves or is_narrow or key_room <= 32 else 32, room_for(length))
    if halves and value_room > 64 and not (is_wide or is_narrow):  # so that two programs share a multiprocessor
        block_k = 32
    stages = 3 if is_narrow else 2

    def needed() -> int:
        operands = block_k * (key_room * max(key.itemsize, query.itemsize) + value_room * value.itemsize)
        queries = block_q * key_room * max(key.itemsize, query.itemsize) * (1 if halves or is_narrow else 2)
        return int(queries + stages * operands + (stages - 1) * block_q * block_k * tiles + _SPARE_BYTES)

    while needed() > shared_memory and block_k > 16:
        if stages > 2:
            stages -= 1
        elif block_k <= 32 and block_q > 64:
            block_q //= 2
        else:
            block_k //= 2
    programs = batch * key_heads * triton.cdiv(rows, block_q)
    shares = max(1, min(2 * _PROGRAMS // programs, length // (2 * block_k))) if 2 * programs <= _PROGRAMS else 1
    return Tiling(block_q, block_k, stages, shares, halves)
