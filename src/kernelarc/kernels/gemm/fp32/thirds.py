"""Builds and launches thirds.cu, which splits its FP32 operands as it goes."""

import functools
import math
import struct
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ....runtime.cuda.nvrtc import Kernel
from ...cuda.hopper import multiprocessors
from .epilogue import TYPES, Ending, Epilogue, is_in_units, packed_matrix

_SHARED_BYTES = 227 << 10
_MOST_STAGES = 8
_T = TypeVar("_T")


class Side(NamedTuple):
    """What a build knows of an operand."""

    dtype: torch.dtype
    is_transposed: bool  # M or N has the unit stride, not K


class Doubts(NamedTuple):
    """Which results are to be computed again."""

    places: Tensor  # a byte for every 16 x 16
    any: Tensor  # an int32


class Thirds(NamedTuple):
    """A tiling. `block_m` counts rows of the operand that is split in registers, and `block_n` those of the other."""

    block_m: int
    block_n: int
    swapped: bool = False  # the first of those is `b`
    split_k: int = 1  # blocks that sum one tile
    terms: int = 32  # of a step

    @property
    def threads(self) -> int:
        return 2 * self.block_m + 256

    def oriented(self, of_a: _T, of_b: _T) -> tuple[_T, _T]:
        return (of_b, of_a) if self.swapped else (of_a, of_b)

    def tiles(self, members: int, m: int, n: int) -> int:
        rows, columns = self.oriented(m, n)
        return members * -(-rows // self.block_m) * -(-columns // self.block_n)

    def memory(self, a: Side, b: Side) -> tuple[int, int]:
        """Returns how many stages fit in shared memory, and the bytes that the kernel then needs."""
        first, second = self.oriented(a.dtype.itemsize, b.dtype.itemsize)
        stage = self.terms * (self.block_m * first + self.block_n * second) + 16
        splits = 2 * (6 * self.terms * self.block_n + 16) if second == 4 else 0
        lines, pitch = (self.block_n, 4 * 64 + 16) if self.swapped else (64, 4 * self.block_n + 32)
        fixed = splits + self.block_m // 64 * lines * pitch
        stages = min(_MOST_STAGES, (_SHARED_BYTES - fixed) // stage)
        return stages, fixed + stages * stage


def side_of(rows: Tensor) -> Side:
    """`rows` is [..., M or N, K]."""
    across, along = rows.stride()[-2:]
    return Side(rows.dtype, across == 1 and along != 1 and rows.shape[-2] > 1)


@functools.cache
def _compiled(a: Side, b: Side, ending: Ending, tiling: Thirds) -> Kernel:
    first, second = tiling.oriented(a, b)
    return Kernel(
        Path(__file__).with_name("thirds.cu"),
        "gemm",
        "-default-device",
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        TERMS=tiling.terms,
        STAGES=tiling.memory(a, b)[0],
        SWAPPED=tiling.swapped,
        A_SIZE=first.dtype.itemsize,
        B_SIZE=second.dtype.itemsize,
        A_TRANSPOSED=first.is_transposed,
        B_TRANSPOSED=second.is_transposed,
        TYPE=TYPES[torch.float16 if a.dtype == torch.float16 else torch.bfloat16],
        **ending.macros(),
    )


def kernel(a: Side, b: Side, ending: Ending, tiling: Thirds) -> Kernel:
    """One build serves every size, and every `split_k`."""
    return _compiled(a, b, ending, tiling._replace(split_k=1))


def _packed(rows: Tensor, side: Side) -> tuple[Tensor, bytes]:
    """Returns the operand that the kernel will read, and its `Operand`. Only a 16-bit one may need a copy."""
    axis = -2 if side.is_transposed else -1
    is_aligned = is_in_units(rows, axis)
    if rows.itemsize == 2 and not is_aligned:
        lines = rows.movedim(axis, -1)
        *outer, length = lines.shape
        rows = lines.new_empty((*outer, length + -length % 8))[..., :length].copy_(lines).movedim(-1, axis)
    return rows, packed_matrix(rows) + struct.pack("ii", rows.shape[-2], is_aligned)


def multiply(
    a: Tensor, b: Tensor, epilogue: Epilogue, out: Tensor, tiling: Thirds, doubts: Doubts | None = None
) -> None:
    """`a` is [..., M, K] and `b` is [..., N, K], with the batch of `out`. `doubts` limits the tiles that it computes.

    Both are FP16, or each is FP32 or BF16.
    """
    *batch, m, n = out.shape
    sides = (side_of(a), side_of(b))
    a, packed_a = _packed(a, sides[0])
    b, packed_b = _packed(b, sides[1])
    tiles = tiling.tiles(math.prod(batch), m, n)
    middle, inner = (1, 1, *batch)[-2:]
    addresses = (0, 0) if doubts is None else map(Tensor.data_ptr, doubts)
    rest = struct.pack("2Q5i4x", *addresses, a.shape[-1], middle, inner, tiles, tiling.split_k)
    arguments = b"".join([*tiling.oriented(packed_a, packed_b), epilogue.packed(out), rest])
    waves = -(-tiles // multiprocessors(out.get_device()))
    # No more blocks than it takes to finish in as few waves: idle multiprocessors leave power to the others.
    blocks = tiles * tiling.split_k if tiling.split_k > 1 else -(-tiles // waves)
    built = kernel(*sides, epilogue.ending, tiling)
    built(blocks, tiling.threads, arguments, shared=tiling.memory(*sides)[1], cluster=tiling.split_k, early=True)
