"""A projection, its cross-entropy and their gradients, one chunk of rows at a time.

The loss is a sum, so its gradients are known but for one factor as soon as a chunk's logits are. They are made at once,
which takes the same three matmuls as the plain way, and no logit is kept.
"""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor
from torch.nn.functional import linear, pad

from . import exponential_loss
from .row_losses import Criterion, losses, plain_losses

CHUNK_BYTES = 1 << 29
WHOLE_BYTES = 1 << 31  # of logits that are not divided if the weight has a gradient, which each chunk reads and writes
_ALIGNMENT = 64  # of rows and of classes: a matmul is much slower on an odd number of columns


def sum_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _add_product(total: Tensor, a: Tensor, b: Tensor, is_first: bool) -> None:
    """Sums in FP32, so that a gradient is rounded once however many chunks there are."""
    if a.is_cuda and a.dtype != total.dtype:
        torch.addmm(total, a, b, beta=0 if is_first else 1, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=0 if is_first else 1)


def _chunks(hidden: Tensor, classes: int, has_weight_gradient: bool) -> list[slice]:
    """They come out about equal. There is one even for no rows, which gives zeros."""
    rows = max(len(hidden), 1)
    logits_bytes = rows * classes * hidden.itemsize
    count = 1 if has_weight_gradient and logits_bytes <= WHOLE_BYTES else triton.cdiv(logits_bytes, CHUNK_BYTES)
    step = triton.cdiv(rows, count * _ALIGNMENT) * _ALIGNMENT
    return [slice(start, start + step) for start in range(0, rows, step)]


def _empty_gradients(hidden: Tensor, classes: int, needs: Sequence[bool]) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = hidden.shape
    dtype = sum_dtype(hidden)
    of_hidden = hidden.new_empty((rows if needs[0] else 0, width), dtype=dtype)
    of_weight = hidden.new_empty((classes if needs[1] else 0, width), dtype=dtype)
    return of_hidden, of_weight, hidden.new_zeros(classes if needs[2] else 0, dtype=dtype)


def loss_and_gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, criterion: Criterion, needs: Sequence[bool]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the sum of the losses, and its gradients times MAGNIFIED, in FP32. One that nothing `needs` is empty.

    `hidden` is [rows, width], `weight` is [classes, width], and `needs` is for those and `bias`.
    """
    labels = labels.contiguous()
    if not exponential_loss.takes(hidden, weight, bias, criterion):
        return _through_logits(hidden, weight, bias, labels, criterion, needs)
    of_hidden, of_weight, of_bias = _empty_gradients(hidden, len(weight), needs)
    found = []
    for chunk in _chunks(hidden, len(weight), needs[1]):
        operands = (hidden[chunk], weight, labels[chunk])
        gradients = (of_hidden[chunk] if needs[0] else None, of_weight if needs[1] else None)
        found.append(exponential_loss.losses(*operands, criterion, *gradients, is_first=chunk.start == 0))
    return torch.cat(found).sum(), of_hidden, of_weight, of_bias


def _through_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, criterion: Criterion, needs: Sequence[bool]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    classes = len(weight)
    if padding := -classes % _ALIGNMENT:
        weight = pad(weight, (0, 0, 0, padding))
        bias = None if bias is None else pad(bias, (0, padding))
    of_hidden, of_weight, of_bias = _empty_gradients(hidden, len(weight), needs)
    losses_of = losses if hidden.is_cuda and of_hidden.dtype == torch.float32 else plain_losses
    found = []
    for chunk in _chunks(hidden, len(weight), needs[1]):
        logits = linear(hidden[chunk], weight, bias)
        found.append(losses_of(logits, labels[chunk], classes, criterion))
        if needs[0]:
            _add_product(of_hidden[chunk], logits, weight, is_first=True)
        if needs[1]:
            _add_product(of_weight, logits.T, hidden[chunk], is_first=chunk.start == 0)
        if needs[2]:
            of_bias += logits.sum(0, dtype=of_bias.dtype)
        del logits  # before the next ones are made
    return torch.cat(found).sum(), of_hidden, of_weight[:classes], of_bias[:classes]
