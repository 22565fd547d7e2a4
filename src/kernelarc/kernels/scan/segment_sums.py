"""Segment sums: entry [i, j] is the sum of the steps after j, up to and including i.

None is a difference of two running totals, which one large step would make cancel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .scan_tiles import load_vector, product

_ENOUGH_WARPS = 4096  # to fill a GPU
_AHEAD = tl.constexpr(16)  # steps that are loaded while as many earlier ones are added
_LEAST_STEP = tl.constexpr(-1e30)  # stands for minus infinity in a product, where zero times that would be NaN


@triton.jit
def on_the_diagonal(steps: tl.tuple, first: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The tile whose corner is [first, first], as a product of two triangles. Above its diagonal it is zero."""
    places = tl.arange(0, BLOCK)
    own = load_vector(steps, first + places, (first + places < length) & (places > 0))
    own = tl.where(own < _LEAST_STEP, _LEAST_STEP, own)
    reached = tl.where(places[None, :] <= places[:, None], own[None, :], 0)
    is_after = tl.where(places[:, None] > places[None, :], 1.0, 0.0)
    return product(reached, is_after.to(tl.bfloat16))


@triton.jit
def from_the_start(steps: tl.tuple, first: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """For each place of a block, the sum of the block's steps up to and including its own."""
    places = first + tl.arange(0, BLOCK)
    return tl.cumsum(load_vector(steps, places, places < length), 0)


@triton.jit
def to_the_end(steps: tl.tuple, first: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """For each place of a block, the sum of the block's steps after its own. And the sum of them all."""
    places = first + tl.arange(0, BLOCK)
    later = load_vector(steps, places + 1, places + 1 < tl.minimum(first + BLOCK, length))
    return tl.cumsum(later, 0, reverse=True), tl.sum(load_vector(steps, places, places < length), 0)


@triton.jit
def _load_ahead(steps: tl.tensor, inside: tl.tensor, first: tl.tensor, length: tl.constexpr) -> tl.tuple:
    loaded = ()
    for offset in tl.static_range(_AHEAD):
        step = tl.load(steps + first + offset, inside & (first + offset < length), 0)
        loaded = loaded + (step,)  # type: ignore[assignment]  # noqa: RUF005
    return loaded


@triton.jit
def _segment_sums(
    steps: tl.tensor,
    out: tl.tensor,
    matrices: tl.tensor,
    length: tl.constexpr,
    EXPONENTIAL: tl.constexpr,
    SUMS: tl.constexpr,
    MATRICES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Goes down the rows, as PyTorch's `cumsum` does on a GPU. So it rounds each sum as that does."""
    blocks = tl.cdiv(length, COLUMNS)
    own = (tl.program_id(0) // blocks * MATRICES + tl.arange(0, MATRICES))[:, None].to(tl.int64)
    columns = (tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    sums = tl.zeros((MATRICES, COLUMNS), tl.float32)
    loaded = _load_ahead(steps + own * length, own < matrices, 0, length)
    for first in range(0, length, _AHEAD):
        coming = _load_ahead(steps + own * length, own < matrices, first + _AHEAD, length)
        for offset in tl.static_range(_AHEAD):
            row = first + offset
            sums = tl.where(row > columns, sums + loaded[offset].to(tl.float32), 0).to(SUMS).to(tl.float32)
            values = tl.where(row >= columns, sums, -float("inf"))
            inside = (own < matrices) & (row < length) & (columns < length)
            tl.store(out + (own * length + row) * length + columns, tl.exp(values) if EXPONENTIAL else values, inside)
        loaded = coming


def segment_sums(
    steps: Tensor, exponential: bool, dtype: torch.dtype, sums: torch.dtype = torch.float32, block: int | None = None
) -> Tensor:
    """From [..., length] to [..., length, length], with minus infinity above the diagonal; or the `exp` of that.

    `sums` is the type in which they are added up, and `block` the entries of a row that one warp takes.
    """
    length = steps.shape[-1]
    matrices = steps.numel() // length
    out = steps.new_empty((*steps.shape, length), dtype=dtype)
    block = block or min(max(triton.next_power_of_2(steps.numel() // _ENOUGH_WARPS), 32), 512 // dtype.itemsize)
    columns = min(triton.next_power_of_2(length), block)
    grid = (triton.cdiv(matrices, block // columns) * triton.cdiv(length, columns),)
    kind = getattr(tl, str(sums).removeprefix("torch."))
    _segment_sums[grid](
        steps.contiguous(), out, matrices, length, exponential, kind, block // columns, columns, num_warps=1
    )
    return out
