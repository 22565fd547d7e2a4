"""`linear_cross_entropy`, and its operator."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from kernelarc.kernels.loss.chunked_loss import loss_and_gradients, sum_dtype
from kernelarc.kernels.loss.row_losses import MAGNIFIED, Criterion, scores_of
from kernelarc.ops.arguments import FLOATS, Arguments
from kernelarc.ops.dispatch import needs_gradient
from kernelarc.ops.operators import Operator
from kernelarc.runtime.torch_compat.core import assert_async, is_transformed

REDUCTIONS = ("mean", "sum")


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy(linear(hidden, weight, bias).float(), labels)` with its gradients, and without holding the logits.

    `hidden` is [..., width] and `labels` is [...]. A `softcap` makes each logit `softcap * tanh(logit / softcap)`.
    """
    arguments = Arguments("linear_cross_entropy")
    arguments.require("hidden", hidden, None, FLOATS)
    arguments.require("labels", labels, None, [torch.int64])
    kind = hidden.device.type
    is_cast = torch.is_autocast_enabled(kind) and hidden.dtype != torch.float64
    dtypes = FLOATS if is_cast else [hidden.dtype]
    arguments.require("weight", weight, "classes, width", dtypes)
    if bias is not None:
        arguments.require("bias", bias, "classes", dtypes)
    if hidden.shape != (*labels.shape, weight.shape[1]) or not weight.numel():
        shapes = f"{list(hidden.shape)}, {list(weight.shape)} and {list(labels.shape)}"
        raise ValueError(f"linear_cross_entropy takes [..., width], [classes, width] and [...], not {shapes}")
    if reduction not in REDUCTIONS:
        raise ValueError(f"linear_cross_entropy takes the reduction 'mean' or 'sum', not {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"linear_cross_entropy takes a label_smoothing from 0 to 1, not {label_smoothing!r}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"linear_cross_entropy takes a positive softcap, not {softcap!r}")
    criterion = Criterion(ignore_index, label_smoothing, 1 / softcap if softcap else 1.0, softcap)
    dtype = torch.get_autocast_dtype(kind) if is_cast else hidden.dtype
    return projected_loss(hidden, weight, bias, labels, dtype, reduction, *criterion)


def projected_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    dtype: torch.dtype,
    reduction: str,
    *criterion: Any,
) -> Tensor:
    """Projects in `dtype`, and checks nothing. `criterion` has the fields of a Criterion."""
    hidden = hidden.reshape(-1, hidden.shape[-1]).to(dtype)
    weight = weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    labels = labels.reshape(-1)
    if is_transformed():  # the operator has neither a tangent nor a batching rule
        ignore_index, smoothing, *_ = criterion
        scores = scores_of(linear(hidden, weight, bias), Criterion(*criterion))
        return cross_entropy(scores, labels, ignore_index=ignore_index, reduction=reduction, label_smoothing=smoothing)
    needs = [needs_gradient(operand) for operand in (hidden, weight, bias)]
    total: Tensor = _LOSS(hidden, weight, bias, labels, *criterion, *needs)[0]
    return total / (labels != criterion[0]).sum() if reduction == "mean" else total


def _summed(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignore_index: int,
    label_smoothing: float,
    scale: float,
    cap: float | None,
    needs_hidden: bool,
    needs_weight: bool,
    needs_bias: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    is_valid = (labels == ignore_index) | ((labels >= 0) & (labels < len(weight)))
    assert_async(is_valid.all(), "a label of the cross-entropy is out of bounds")
    criterion = Criterion(ignore_index, label_smoothing, scale, cap)
    with torch.autocast(hidden.device.type, enabled=False), torch.cuda.device_of(hidden):
        return loss_and_gradients(hidden, weight, bias, labels, criterion, (needs_hidden, needs_weight, needs_bias))


def _empty_results(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    needs_hidden, needs_weight, needs_bias = rest[-3:]
    classes, width = weight.shape
    shapes: Sequence[tuple[int, ...]] = [
        (),
        (hidden.shape[0] if needs_hidden else 0, width),
        (classes if needs_weight else 0, width),
        (classes if needs_bias else 0,),
    ]
    return tuple(hidden.new_empty(shape, dtype=sum_dtype(hidden)) for shape in shapes)


class _Loss(Operator):
    """Its other results are its gradients but for a factor."""

    def remember(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        hidden, _, _, labels, ignore_index, *_ = inputs
        ctx.dtype = hidden.dtype
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward((labels != ignore_index).any(), *output[1:])

    def backward(self, ctx: Any, *cotangents: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("linear_cross_entropy has no second derivative: use cross_entropy with create_graph")
        needs = ctx.needs_input_grad
        if cotangents[0] is None:
            return (None,) * len(needs)
        has_labels, *unscaled = ctx.saved_tensors
        # The mean of no labels divides by zero, and PyTorch's gradients are then zeros.
        factor = torch.where(has_labels, cotangents[0] / MAGNIFIED, 0)
        found = [(one * factor).to(ctx.dtype) if need else None for one, need in zip(unscaled, needs, strict=False)]
        return *found, *(None for _ in needs[3:])


_LOSS = _Loss("linear_cross_entropy", _summed, fake=_empty_results)
