"""Attention and its gradients by cuDNN's two kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .sweeping import View, matrices


def as_heads(tensor: Tensor, view: View, batch: int) -> Tensor:
    """Returns it as [batch, heads, rows, columns], with every matrix of its view. It is a copy only if it must be."""
    tensor = matrices(tensor, view)
    for axis, size in enumerate(view[0]):
        if tensor.shape[axis] < size:
            tensor = tensor.repeat_interleave(size // tensor.shape[axis], axis)
    return tensor.reshape(batch, -1, *tensor.shape[-2:])


def _aligned(tensor: Tensor) -> Tensor:
    offsets = [tensor.data_ptr(), *(stride * tensor.itemsize for stride in tensor.stride()[:-1])]
    is_aligned = tensor.stride(-1) == 1 and all(offset > 0 and offset % 16 == 0 for offset in offsets)
    return tensor if is_aligned else tensor.clone(memory_format=torch.contiguous_format)


def gradients(operands: Sequence[Tensor], views: Sequence[View], scale: float, is_causal: bool) -> list[Tensor]:
    """Takes the queries, keys, values and the output's gradient. Returns the output and those three's gradients."""
    batch = views[0][0][0]
    *inputs, gradient = (_aligned(as_heads(tensor, view, batch)) for tensor, view in zip(operands, views, strict=True))
    forward = torch.ops.aten._scaled_dot_product_cudnn_attention(*inputs, None, True, 0.0, is_causal, scale=scale)
    out, log_sums, *lengths, seed, offset, _ = forward
    found = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        gradient, *inputs, out, log_sums, seed, offset, None, *lengths, 0.0, is_causal, scale=scale
    )
    return [out, *found]
