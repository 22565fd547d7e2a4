"""The tiles of dense.cu, and a model of which is quickest."""

import math
from collections.abc import Sequence
from typing import NamedTuple

BLOCK_K = 64
_ROW_BYTES = 128
_BARRIER_BYTES = 256
_SHARED_BYTES = 228 << 10  # of a multiprocessor
_RESERVED_BYTES = 1024  # for each block
_MOST_STAGES = 12


class Tiling(NamedTuple):
    block_m: int  # pixels
    block_n: int  # output channels
    blocks: int  # on each multiprocessor

    @property
    def threads(self) -> int:
        return 2 * self.block_m + 32

    def stages(self, gathered_terms: int) -> int:
        room = _SHARED_BYTES // self.blocks - _RESERVED_BYTES - self._tables(gathered_terms)
        # Gathering needs few stages, and reads through the L1 cache, which gets the memory that is left.
        return min(room // self._stage_bytes, 3 if gathered_terms else _MOST_STAGES)

    def shared_bytes(self, gathered_terms: int) -> int:
        return self.stages(gathered_terms) * self._stage_bytes + self._tables(gathered_terms)

    def grid(self, pixels: int, outputs: int, multiprocessors: int) -> tuple[int, int]:
        """Returns the number of blocks, and the most tiles that one has."""
        rows = -(-pixels // self.block_m)
        columns = -(-outputs // self.block_n)
        turns = -(-rows // max(1, self.blocks * multiprocessors // columns))
        return -(-rows // turns) * columns, turns

    @property
    def _stage_bytes(self) -> int:
        return (self.block_m + self.block_n) * _ROW_BYTES

    def _tables(self, gathered_terms: int) -> int:
        return _BARRIER_BYTES + 16 * self.block_n + 8 * -(-gathered_terms // BLOCK_K) * BLOCK_K


class Patch(NamedTuple):
    """The outputs of one thread of depthwise.cu."""

    rows: int
    columns: int
    registers: int


TILINGS = [Tiling(m, n, 1) for m, n in ((128, 128), (128, 256), (192, 128), (128, 64), (256, 64), (64, 64), (64, 128))]
GATHERING = [Tiling(128, 64, 2), Tiling(128, 128, 2)]


def ranked(pixels: int, weight: Sequence[int], gathers: bool) -> list[Tiling]:
    outputs, inputs, *window = weight
    steps = -(-inputs // BLOCK_K) * math.prod(window)

    def cycles(tiling: Tiling) -> float:
        m, n, blocks = tiling
        return tiling.grid(pixels, outputs, 132)[1] * blocks * (steps * max(m * n / 32, (m + n) * 2.4) + m * n / 16)

    return sorted(GATHERING if gathers else TILINGS, key=cycles)


def ranked_patches(shape: Sequence[int], window: Sequence[int], normalises: bool) -> list[Patch]:
    return [Patch(4, 7, 168) if math.prod(window) > 9 else Patch(2, 7, 96)]
