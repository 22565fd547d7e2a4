"""A projection, its cross-entropy and their gradients, one chunk of rows at a time.

The loss is a sum, so its gradients are known but for one factor as soon as a chunk's logits are. They are made at once,
which takes the same three matmuls as the plain way, and no logit is kept.
"""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor
from torch.nn.functional import linear, pad

from .row_losses import Criterion, losses, plain_losses

CHUNK_BYTES = 1 << 29  # each chunk reads and writes the weight's gradient, so smaller ones are slower
_ALIGNMENT = 64  # of rows and of classes: a matmul is much slower on an odd number of columns


def sum_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _add_product(total: Tensor, a: Tensor, b: Tensor, is_first: bool) -> None:
    """Sums in FP32, so that a gradient is rounded once however many chunks there are."""
    if a.is_cuda and a.dtype != total.dtype:
        torch.addmm(total, a, b, beta=0 if is_first else 1, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=0 if is_first else 1)


def _rows_of_a_chunk(rows: int, row_bytes: int) -> int:
    """The chunks come out about equal."""
    chunks = triton.cdiv(rows * row_bytes, CHUNK_BYTES)
    return int(triton.cdiv(rows, chunks * _ALIGNMENT) * _ALIGNMENT)


def loss_and_gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, criterion: Criterion, needs: Sequence[bool]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the sum of the losses, and its gradients times MAGNIFIED, in FP32. One that nothing `needs` is empty.

    `hidden` is [rows, width], `weight` is [classes, width], and `needs` is for those and `bias`.
    """
    rows, width = hidden.shape
    classes = len(weight)
    if padding := -classes % _ALIGNMENT:
        weight = pad(weight, (0, 0, 0, padding))
        bias = None if bias is None else pad(bias, (0, padding))
    dtype = sum_dtype(hidden)
    of_hidden = hidden.new_empty((rows if needs[0] else 0, width), dtype=dtype)
    of_weight = hidden.new_empty((len(weight) if needs[1] else 0, width), dtype=dtype)
    of_bias = hidden.new_zeros(len(weight) if needs[2] else 0, dtype=dtype)
    labels = labels.contiguous()
    losses_of = losses if hidden.is_cuda and dtype == torch.float32 else plain_losses
    step = _rows_of_a_chunk(max(rows, 1), len(weight) * hidden.itemsize)
    found = []
    for start in range(0, max(rows, 1), step):  # a chunk of no rows gives zeros
        chunk = slice(start, start + step)
        logits = linear(hidden[chunk], weight, bias)
        found.append(losses_of(logits, labels[chunk], classes, criterion))
        if needs[0]:
            _add_product(of_hidden[chunk], logits, weight, is_first=True)
        if needs[1]:
            _add_product(of_weight, logits.T, hidden[chunk], is_first=start == 0)
        if needs[2]:
            of_bias += logits.sum(0, dtype=dtype)
        del logits  # before the next ones are made
    return torch.cat(found).sum(), of_hidden, of_weight[:classes], of_bias[:classes]
