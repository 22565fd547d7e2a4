"""The tiles of dense.cu and depthwise.cu, and models of which is quickest."""

import math
from collections.abc import Sequence
from typing import NamedTuple

CHUNK = 64  # channels, which are 128 bytes
_BARRIER_BYTES = 256
_SHARED_BYTES = 228 << 10  # of a multiprocessor
_RESERVED_BYTES = 1024  # for each block
_MOST_STAGES = 12
_GATHERING_STAGES = 4  # it reads through the L1 cache, which gets the memory that is left
_MULTIPROCESSORS = 132  # for the models alone


class Sizes(NamedTuple):
    """A convolution as dense.cu sees it."""

    pixels: int
    outputs: int
    inputs: int  # of one group
    taps: int
    is_grouped: bool = False

    @property
    def gathers(self) -> bool:
        """The copy engine needs each pixel to start on 16 bytes."""
        return self.inputs % 8 > 0

    @property
    def block_k(self) -> int:
        """The copy engine is slow to fill the end of a row with zeros."""
        if self.gathers or self.is_grouped or self.inputs > 32:
            return CHUNK
        return 32 if self.inputs > 16 else 16

    @property
    def steps(self) -> int:
        if self.gathers:
            return -(-self.inputs * self.taps // CHUNK)
        return -(-self.inputs // self.block_k) * self.taps


class Memory(NamedTuple):
    """How a block of dense.cu uses shared memory."""

    keeps_weights: bool  # for all of its tiles. All blocks would otherwise read the same few lines of L2
    stages: int
    total: int  # bytes


class Tiling(NamedTuple):
    block_m: int  # pixels
    block_n: int  # output channels
    blocks: int = 1  # on each multiprocessor

    @property
    def threads(self) -> int:
        return 2 * self.block_m + 32

    def grid(self, sizes: Sizes, multiprocessors: int) -> tuple[int, int]:
        """Returns the number of blocks, and the most tiles that one has."""
        rows = -(-sizes.pixels // self.block_m)
        columns = -(-sizes.outputs // self.block_n)
        turns = -(-rows // max(1, self.blocks * multiprocessors // columns))
        return -(-rows // turns) * columns, turns

    def memory(self, sizes: Sizes, turns: int) -> Memory:
        tables = _BARRIER_BYTES + 16 * self.block_n + (8 * CHUNK * sizes.steps if sizes.gathers else 0)
        room = _SHARED_BYTES // self.blocks - _RESERVED_BYTES - tables
        chunk_bytes = 2 * CHUNK * self.block_m
        weight_bytes = 2 * sizes.block_k * self.block_n * sizes.steps
        fewest = self.block_n // CHUNK + 3  # a tile's output, and the next tile's first steps
        if turns > 1 and weight_bytes + fewest * chunk_bytes <= room:
            most = fewest if sizes.gathers else _MOST_STAGES
            stages = min((room - weight_bytes) // chunk_bytes, most)
            return Memory(True, stages, stages * chunk_bytes + weight_bytes + tables)
        stage_bytes = max(2 * sizes.block_k * (self.block_m + self.block_n), chunk_bytes)
        stages = min(room // stage_bytes, _GATHERING_STAGES if sizes.gathers else _MOST_STAGES)
        return Memory(False, stages, stages * stage_bytes + tables)

    def cycles(self, sizes: Sizes) -> float:
        """Fitted to the layers of image networks on an H200."""
        m, n, blocks = self
        missing = -sizes.outputs % n if sizes.outputs > n else 0  # rows of weights that the copy engine fills
        loading = (12 if sizes.gathers else 2.75) * m
        step = max(200, m * n / 32, loading, 8 * missing) * sizes.block_k / CHUNK
        _, turns = self.grid(sizes, _MULTIPROCESSORS)
        return turns * (blocks * (sizes.steps * step + m * n / 32) + 300)


TILINGS = [Tiling(m, n) for m in (128, 192, 64, 256) for n in (128, 64, 192, 256) if m * n <= 192 * 192]
GATHERING = [Tiling(128, 64, 2), Tiling(128, 128), Tiling(128, 192), Tiling(192, 192), Tiling(64, 64)]


def ranked(sizes: Sizes) -> list[Tiling]:
    tilings = GATHERING if sizes.gathers else TILINGS
    possible = [tiling for tiling in tilings if tiling.block_n == CHUNK or not sizes.is_grouped]
    return sorted(possible, key=lambda tiling: tiling.cycles(sizes))


def is_quicker_on_cudnn(sizes: Sizes) -> bool:
    """It divides a few long sums among several blocks. And it has kernels for narrow rows that need no filling."""
    has_few_long_sums = sizes.steps > 100 and sizes.pixels * sizes.outputs < 128 * 128 * _MULTIPROCESSORS / 2
    is_narrow = sizes.inputs in (8, 24) and sizes.outputs <= 32 and sizes.taps > 1
    return has_few_long_sums or (is_narrow and sizes.pixels > 256 * _MULTIPROCESSORS)


class Patch(NamedTuple):
    """The outputs of one thread of depthwise.cu, and the most registers that it gets."""

    rows: int
    columns: int
    registers: int


def ranked_patches(shape: Sequence[int], taps: int) -> list[Patch]:
    """`shape` is the output's. A large patch loads least for each output, and small ones fill the device sooner."""
    samples, channels, *plane = shape
    height, width = (1, *plane)[-2:]
    registers = {4: 168, 1: 96} if taps > 25 else {4: 128, 2: 112, 1: 96}  # by rows
    patches = [Patch(rows, columns, most) for rows, most in registers.items() for columns in (7, 8, 4)]

    def work(patch: Patch) -> float:
        warps = samples * -(-height // patch.rows) * -(-width // patch.columns) * channels / 64
        reach = math.isqrt(taps) - 1
        loads = (patch.rows + reach) * (patch.columns + reach) + taps
        return (warps / (4 * _MULTIPROCESSORS) + 1) * (patch.rows * patch.columns * (2 * taps + 12) + 4 * loads + 100)

    return sorted((patch for patch in patches if patch.rows * patch.columns <= 28), key=work)
