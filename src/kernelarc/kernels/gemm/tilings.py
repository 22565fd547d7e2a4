"""The knobs of hopper.cu and fp32/halves.cu."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

BLOCK_K = 64
_SHARED_BYTES = 227 << 10


class Form(NamedTuple):
    """What a product asks of the kernel, sizes aside."""

    dtype: torch.dtype
    a_transposed: bool = False  # M has the unit stride, not K
    b_transposed: bool = False  # N has it
    parts: int = 1  # right operands
    aligned: bool = True  # rows of the output, the residual and the bias start at multiples of 16 bytes
    bias: bool = False
    activation: str | None = None
    gated: bool = False
    residual: bool = False
    keeps: bool = False  # each half is also stored as it is before the activation
    factor: bool = False  # each part is multiplied by a number of its own
    scale: bool = False  # each column is
    shift: bool = False
    residual_first: bool = False  # it is added before the activation
    short_sums: bool = False  # FP32 only: tensor cores add 16 terms at a time, and not 32
    scaled: int = 0  # for scaled.cu, the bytes of an operand's element. `dtype` is then the result's
    one_block: bool = False  # its operands are 16-bit, and all their terms share a scale
    terms: int = 1  # products that are summed
    epilogue: str = ""  # one of a backward pass, in place of the usual: "derivative", "exponentials" or "fp32_sums"
    saved: int = 0  # matrices that a derivative reads: the activation's input, and a gated pair's other half
    column_sums: bool = False  # of a derivative's result
    rounds: bool = False  # sums that are stored in FP32 are first rounded to 16 bits


class Tiling(NamedTuple):
    block_m: int
    block_n: int  # of both halves of a gated pair
    stages: int
    cluster_m: int = 1  # tiles above each other, which share their part of b
    cluster_n: int = 1  # tiles side by side, which share their part of a
    split_k: int = 1  # blocks that sum one tile
    overlap: bool = True  # a tile is stored during the next one's products
    band: int = 8  # rows of clusters that run together
    streamed: str = "ab"  # the operands that L2 evicts first

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.split_k

    @property
    def groups(self) -> int:
        return 2 if self.block_m == 256 else self.block_m // 64

    @property
    def threads(self) -> int:
        return 128 * (self.groups + 1)

    @property
    def stage_bytes(self) -> int:
        return 2 * BLOCK_K * (self.block_m + self.block_n)

    def _result_bytes(self, form: Form) -> int:
        """An FP32 tile leaves through shared memory, in padded rows."""
        return self.block_m * (4 * self.block_n + 32) if form.dtype == torch.float32 else 0

    def shared_bytes(self, form: Form) -> int:
        return self.stages * (self.stage_bytes + 16) + self._result_bytes(form)

    def most_stages(self, form: Form) -> int:
        return min(16, (_SHARED_BYTES - self._result_bytes(form)) // (self.stage_bytes + 16))

    @property
    def mma_n(self) -> int:
        """One instruction is at most 256 wide."""
        return self.block_n // -(-self.block_n // 256)

    def piece_n(self, form: Form) -> int:
        """Returns the columns that share a scale in scaled.cu."""
        return min(128, self.block_n // (1 + form.gated))

    @property
    def sums(self) -> int:
        """Of each thread."""
        return self.block_m * self.block_n // (128 * self.groups)

    def boxes(self, form: Form) -> tuple[int, int]:
        """Rows of a and of b that the copy engine takes at once."""
        pieces = max(1 + form.gated, self.cluster_m, self.block_n // self.mma_n)
        a_box = self.block_m // self.cluster_n
        b_box = self.block_n // pieces
        return 64 if form.a_transposed else a_box, 64 if form.b_transposed else b_box

    def chunks(self, form: Form) -> int:
        """In which a warp stores its share of a tile."""
        return self.block_m // (64 * self.groups) * -(-self.block_n // (32 + 32 * form.gated))

    def held(self, form: Form) -> int:
        """Chunks of a finished tile that fit in a thread's registers beside the next one's sums."""
        room = (120 if self.groups == 3 else 192) - 8 * form.bias - 4 * form.scale - 4 * form.shift - self.sums
        room -= 8 * form.saved
        if form.epilogue == "fp32_sums":
            return 0
        if form.scaled:  # one step's sums, and the scales
            room -= 8 if form.one_block else self.piece_n(form) // 2 + 8
        return max(0, min(self.chunks(form), room // (16 if form.gated and not form.residual else 8))) * self.overlap

    def grid(self, m: int, widths: Sequence[int], gated: bool) -> tuple[int, int, int]:
        """Rows and columns of clusters; and their turns, with those for rows of tiles that are left over."""
        down = -(-m // self.block_m)
        across = -(-2 * widths[0] // self.block_n) if gated else sum(-(-n // self.block_n) for n in widths)
        if self.cluster_n == 1:
            return down // self.cluster_m, across, -(-down * across // self.cluster_m)
        rows = -(-down // self.cluster_m)
        columns = -(-across // self.cluster_n)
        return rows, columns, rows * columns


def is_possible(tiling: Tiling, form: Form, k: int) -> bool:
    b_box = tiling.boxes(form)[1]
    b_block = 64 if form.b_transposed else 8  # rows of one block of the swizzle
    partial_sums = 4 * tiling.block_m * tiling.block_n * (tiling.split_k > 1)
    # The FP32 kernel has three sets of sums.
    if form.dtype == torch.float32 and (max(tiling.block_m, tiling.block_n) > 128 or tiling.split_k > 1):
        return False
    if form.epilogue == "derivative" and (tiling.split_k > 1 or not tiling.held(form)):
        return False
    if form.epilogue == "exponentials" and (tiling.split_k > 1 or tiling.held(form) < tiling.chunks(form)):
        return False
    return (
        tiling.mma_n % 16 == 0
        and b_box % b_block == tiling.mma_n % b_block == tiling.block_n % (b_box * (1 + form.gated)) == 0
        and tiling.sums <= (96 if tiling.groups == 3 else 192)
        and 2 <= tiling.stages <= tiling.most_stages(form)
        and partial_sums <= tiling.stages * tiling.stage_bytes
        and tiling.split_k * BLOCK_K < k + BLOCK_K
        and tiling.cluster <= 8
    )
