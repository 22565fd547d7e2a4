"""The operators that take the place of attention's backward pass in a graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kernelarc.kernels.attention.cudnn_backward import as_heads
from kernelarc.kernels.attention.sweeping import Result, View
from kernelarc.ops.operators import Operator


def _swept(
    kernel: Callable[..., list[Tensor]], inputs: Sequence[Tensor], views: Sequence[View], results: Sequence[Result]
) -> list[Tensor]:
    batches = [as_heads(tensor, view, 1)[0] for tensor, view in zip(inputs, views, strict=True)]
    pairs = zip(kernel(batches), results, strict=True)
    return [found.new_empty(shape, dtype=dtype).copy_(found) for found, (shape, dtype) in pairs]


def _split(x: Tensor, count: int) -> list[Tensor]:
    largest = torch.finfo(torch.bfloat16).max
    rest = x.float()
    parts = []
    for _ in range(count):
        parts.append(rest.clamp(-largest, largest).bfloat16())
        rest = rest - parts[-1]
    return parts


def _gradients(operands: Sequence[Tensor], views: Sequence[View], scale: float, is_causal: bool) -> list[Tensor]:
    heads = [as_heads(tensor, view, views[0][0][0]) for tensor, view in zip(operands, views, strict=True)]
    query, key, value, gradient = (tensor.float() for tensor in heads)
    scores = query @ key.mT * scale
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    weights = scores.softmax(-1)
    out = weights @ value
    of_scores = weights * (gradient @ value.mT - (gradient * out).sum(-1, keepdim=True)) * scale
    results = (out, of_scores @ key, of_scores.mT @ query, weights.mT @ gradient)
    return [torch.empty_like(like).copy_(result) for like, result in zip([heads[0], *heads[:3]], results, strict=True)]


SWEEP_SCORES = Operator("sweep_scores", _swept)
SPLIT_INTO_BF16 = Operator("split_into_bf16", _split)
ATTENTION_GRADIENTS = Operator("attention_gradients", _gradients)
