"""A chunk's losses and gradients by three products on Hopper, with no pass over the logits between them.

The first product stores `exp(logit - shift)`, and BF16 has FP32's range, so any shift near the row's largest logit
will do. Those numbers are the softmax but for a factor of each row, which the other two products apply to their small
side. The label's own logit serves as the shift. If it is too far from the largest, the first product runs again.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gemm.backward import launch_terms
from ..gemm.hopper import may_run
from ..gemm.tilings import Tiling
from .row_losses import MAGNIFIED, Criterion

_TILING = Tiling(128, 256, 4, cluster_m=2, streamed="")
_ROW_UNIT = 64  # to which exponentials.cu pads its rows
_FURTHEST = tl.constexpr(40.0)  # of a shift from the largest score. Its exponential leaves half of the range to others
_SMALLEST = tl.constexpr(1e-30)  # exponential that is far from being flushed to zero
_ROWS = 16  # of a program
_COLUMNS = 128


def takes(hidden: Tensor, weight: Tensor, bias: Tensor | None, criterion: Criterion) -> bool:
    is_plain = bias is None and criterion.cap is None and not criterion.label_smoothing and criterion.scale > 0
    return is_plain and hidden.dtype == torch.bfloat16 and may_run(hidden, weight.T)


@triton.jit
def _own_rows(labels: tl.tensor, count: int, CLASSES: tl.constexpr, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns this program's rows, which of them exist, their labels, and for each a class that exists."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    label = tl.load(labels + rows, rows < count, 0)
    return rows, rows < count, label, tl.where((label >= 0) & (label < CLASSES), label, 0)


@triton.jit
def _label_logits(
    hidden: tl.tensor,
    weight: tl.tensor,
    labels: tl.tensor,
    out: tl.tensor,
    count: int,
    class_stride: int,
    column_stride: int,
    CLASSES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, exists, _, chosen = _own_rows(labels, count, CLASSES, ROWS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(0, WIDTH, COLUMNS, loop_unroll_factor=4):
        columns = (start + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
        inside = exists[:, None] & (columns < WIDTH)
        left = tl.load(hidden + rows[:, None] * WIDTH + columns, inside, 0.0)
        right = tl.load(weight + chosen[:, None] * class_stride + columns * column_stride, inside, 0.0)
        sums += left.to(tl.float32) * right.to(tl.float32)
    tl.store(out + rows, tl.sum(sums, 1).to(tl.bfloat16).to(tl.float32), exists)


@triton.jit
def _notes_of(
    notes: tl.tensor, rows: tl.tensor, count: int, TILES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each row's sum of exponentials, and its largest logit."""
    totals = tl.zeros((COLUMNS, ROWS), tl.float32)
    peaks = tl.full((COLUMNS, ROWS), float("-inf"), tl.float32)
    for start in range(0, TILES, COLUMNS):
        tiles = (start + tl.arange(0, COLUMNS)).to(tl.int64)[:, None]
        inside = (tiles < TILES) & (rows < count)[None, :]
        places = notes + 2 * (tiles * count + rows[None, :])
        totals += tl.load(places, inside, 0.0)
        peaks = tl.maximum(peaks, tl.load(places + 1, inside, float("-inf")))
    return tl.sum(totals, 0), tl.max(peaks, 0)


@triton.jit
def _correct_shifts(
    notes: tl.tensor,
    own_logits: tl.tensor,
    shifts: tl.tensor,
    is_needed: tl.tensor,
    count: int,
    SCALE: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    _, peak = _notes_of(notes, rows, count, TILES, ROWS, COLUMNS)
    own = tl.load(own_logits + rows, rows < count, 0.0)
    is_near = tl.abs(peak - own) * SCALE <= _FURTHEST
    tl.store(shifts + rows, tl.where(is_near, own, peak), rows < count)
    tl.store(is_needed + 0 * rows, 1, (rows < count) & ~is_near)


@triton.jit
def _finish_rows(
    exponentials: tl.tensor,
    notes: tl.tensor,
    own_logits: tl.tensor,
    shifts: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    factors: tl.tensor,
    hidden: tl.tensor,
    scaled_hidden: tl.tensor,
    count: int,
    STRIDE: tl.constexpr,
    CLASSES: tl.constexpr,
    WIDTH: tl.constexpr,
    IGNORE_INDEX: tl.constexpr,
    SCALE: tl.constexpr,
    FACTOR: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Takes each row's total from its label's exponential. A row times its factor is then the logits' gradient."""
    rows, exists, label, chosen = _own_rows(labels, count, CLASSES, ROWS)
    is_counted = (label == chosen) & (label != IGNORE_INDEX)
    total, _ = _notes_of(notes, rows, count, TILES, ROWS, COLUMNS)
    place = exponentials + rows * STRIDE + chosen
    own = tl.load(place, exists, 1.0).to(tl.float32)
    below_shift = SCALE * (tl.load(own_logits + rows, exists, 0.0) - tl.load(shifts + rows, exists, 0.0))
    loss = tl.log(total) - tl.where(own > _SMALLEST, tl.log(own), below_shift)
    tl.store(losses + rows, tl.where(is_counted, loss, 0.0), exists)
    tl.debug_barrier()  # several threads may have to read one place
    rounded = (own - total).to(tl.bfloat16)
    tl.store(place, rounded, exists)
    # That is the row's largest number, so the factor makes up for its rounding.
    correction = tl.where(own == total, 1.0, (own - total) / rounded.to(tl.float32))
    factor = tl.where(is_counted, SCALE * FACTOR / total * correction, 0.0)
    tl.store(factors + rows, factor, exists)
    if scaled_hidden is not None:
        for start in tl.range(0, WIDTH, COLUMNS, loop_unroll_factor=4):
            columns = start + tl.arange(0, COLUMNS)[None, :]
            inside = exists[:, None] & (columns < WIDTH)
            offsets = rows[:, None] * WIDTH + columns
            tl.store(
                scaled_hidden + offsets, tl.load(hidden + offsets, inside).to(tl.float32) * factor[:, None], inside
            )


def _store_exponentials(
    hidden: Tensor, weight: Tensor, scale: float, out: Tensor, shifts: Tensor, notes: Tensor, is_needed: Tensor
) -> None:
    tensors = (out, None, shifts, notes, is_needed)
    factor = scale * math.log2(math.e)
    launch_terms([hidden], [weight.T], tensors, _TILING, factor, epilogue="exponentials", aligned=True)


def _store_product(out: Tensor, a: Tensor, b: Tensor, row_factors: Tensor | None, adds: bool) -> None:
    launch_terms([a], [b], (out, None, row_factors), None, epilogue="fp32_sums", residual=adds)


def losses(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    criterion: Criterion,
    of_hidden: Tensor | None,
    of_weight: Tensor | None,
    is_first: bool,
) -> Tensor:
    """Returns each row's loss, and writes the gradients times MAGNIFIED. Later chunks add to `of_weight`."""
    hidden = hidden.contiguous()
    count, width = hidden.shape
    classes = len(weight)
    tiles = triton.cdiv(classes, _TILING.block_n)
    stride = classes + -classes % _ROW_UNIT
    grid = (triton.cdiv(count, _ROWS),)
    block = (_ROWS, _COLUMNS)
    own_logits, shifts, found, factors = (hidden.new_empty(count, dtype=torch.float32) for _ in range(4))
    exponentials = hidden.new_empty((count, stride))[:, :classes]
    notes = hidden.new_empty((tiles, count, 2), dtype=torch.float32)
    if_too_far, always = torch.arange(2, dtype=torch.int32, device=hidden.device).split(1)

    _label_logits[grid](hidden, weight, labels, own_logits, count, *weight.stride(), classes, width, *block)
    _store_exponentials(hidden, weight, criterion.scale, exponentials, own_logits, notes, always)
    _correct_shifts[grid](notes, own_logits, shifts, if_too_far, count, criterion.scale, tiles, *block)
    _store_exponentials(hidden, weight, criterion.scale, exponentials, shifts, notes, if_too_far)

    scaled_hidden = None if of_weight is None else torch.empty_like(hidden)
    tensors = (exponentials, notes, own_logits, shifts, labels, found, factors, hidden, scaled_hidden)
    settings = (criterion.ignore_index, criterion.scale, MAGNIFIED)
    _finish_rows[grid](*tensors, count, stride, classes, width, *settings, tiles, *block)
    if of_hidden is not None:
        _store_product(of_hidden, exponentials, weight, factors, adds=False)
    if of_weight is not None and scaled_hidden is not None:
        _store_product(of_weight, exponentials.T, scaled_hidden, None, adds=not is_first)
    return found
