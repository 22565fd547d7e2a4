"""Turns rows of logits into their losses, and overwrites them with their gradients."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention.sweeping import tanh

# The gradient of an unlikely class would be a denormal in FP16. A power of two rounds nothing.
MAGNIFIED = 2.0**14
_LARGEST_BLOCK = 8192


class Criterion(NamedTuple):
    """A score is `scale * logit`, or with a soft cap `cap * tanh(scale * logit)`."""

    ignore_index: int = -100
    label_smoothing: float = 0.0
    scale: float = 1.0
    cap: float | None = None


def scores_of(logits: Tensor, criterion: Criterion) -> Tensor:
    scaled = logits.to(torch.promote_types(logits.dtype, torch.float32)) * criterion.scale
    return scaled if criterion.cap is None else criterion.cap * scaled.tanh()


def plain_losses(logits: Tensor, labels: Tensor, classes: int, criterion: Criterion) -> Tensor:
    """Does what `losses` does, in plain PyTorch."""
    ignore_index, smoothing, scale, cap = criterion
    scores = scores_of(logits[:, :classes], criterion)
    found = torch.nn.functional.cross_entropy(
        scores, labels, ignore_index=ignore_index, label_smoothing=smoothing, reduction="none"
    )
    is_label = torch.arange(classes, device=labels.device) == labels[:, None]
    gradients = scores.softmax(1) - smoothing / classes - (1 - smoothing) * is_label.to(scores.dtype)
    gradients *= scale if cap is None else scale * (cap - scores * scores / cap)
    logits[:, :classes] = torch.where(labels[:, None] == ignore_index, 0, gradients * MAGNIFIED)
    logits[:, classes:] = 0
    return found


@triton.jit
def _scores(logits: tl.tensor, SCALE: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    scores = logits.to(tl.float32) * SCALE
    if CAP is not None:
        scores = CAP * tanh(scores)
    return scores


@triton.jit
def _row_losses(
    logits: tl.tensor,
    labels: tl.tensor,
    out: tl.tensor,
    CLASSES: tl.constexpr,
    WIDTH: tl.constexpr,
    IGNORE_INDEX: tl.constexpr,
    SMOOTHING: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    FACTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    label = tl.load(labels + row)
    is_counted = (label != IGNORE_INDEX) & (label >= 0) & (label < CLASSES)
    chosen = _scores(tl.load(logits + label, is_counted, 0.0), SCALE, CAP)

    peak = tl.full((), -3e38, tl.float32)  # finite, since a whole block of logits may be -inf
    total = tl.zeros((), tl.float32)
    summed = tl.zeros((), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores = _scores(tl.load(logits + columns, (columns < WIDTH) & is_counted, 0.0), SCALE, CAP)
        if SMOOTHING > 0:
            summed += tl.sum(tl.where(columns < CLASSES, scores, 0.0))
        scores = tl.where(columns < CLASSES, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(scores - higher))
        peak = higher

    loss = (1 - SMOOTHING) * (peak - chosen) + tl.log(total)
    if SMOOTHING > 0:
        loss += SMOOTHING * (peak - summed / CLASSES)
    tl.store(out + row, tl.where(is_counted, loss, 0.0))

    # Backwards, since L2 is likeliest to hold the end of the row.
    for done in range(0, WIDTH, BLOCK):
        columns = (WIDTH - 1) // BLOCK * BLOCK - done + tl.arange(0, BLOCK)
        scores = _scores(tl.load(logits + columns, (columns < WIDTH) & is_counted, 0.0), SCALE, CAP)
        gradients = tl.exp(scores - peak) * (1 / total) - SMOOTHING / CLASSES
        gradients -= tl.where(columns == label, 1.0 - SMOOTHING, 0.0)
        if CAP is not None:
            gradients *= CAP - scores * scores * (1 / CAP)
        gradients = tl.where((columns < CLASSES) & is_counted, gradients * (SCALE * FACTOR), 0.0)
        tl.store(logits + columns, gradients, columns < WIDTH)


def losses(logits: Tensor, labels: Tensor, classes: int, criterion: Criterion) -> Tensor:
    """Returns each row's loss in FP32, and leaves its gradient times MAGNIFIED in `logits`.

    Both tensors are contiguous. Columns past `classes` are padding, and get zeros.
    """
    rows, width = logits.shape
    out = logits.new_empty(rows, dtype=torch.float32)
    block = min(_LARGEST_BLOCK, triton.next_power_of_2(width))
    _row_losses[(rows,)](
        logits, labels, out, classes, width, *criterion, MAGNIFIED, block, num_warps=max(1, block // 512)
    )
    return out
