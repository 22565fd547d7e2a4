"""The operators that take the place of attention's backward pass in a graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kernelarc.kernels.attention.sweeping import Result, View, matrices
from kernelarc.ops.operators import Operator


def _batched(tensor: Tensor, view: View) -> Tensor:
    """Returns it as [matrices, rows, columns]."""
    tensor = matrices(tensor, view)
    for axis, size in enumerate(view[0]):
        tensor = tensor.repeat_interleave(size // tensor.shape[axis], axis)
    return tensor.reshape(-1, *tensor.shape[-2:])


def _swept(
    kernel: Callable[..., list[Tensor]], inputs: Sequence[Tensor], views: Sequence[View], results: Sequence[Result]
) -> list[Tensor]:
    pairs = zip(kernel(list(map(_batched, inputs, views))), results, strict=True)
    return [found.new_empty(shape, dtype=dtype).copy_(found) for found, (shape, dtype) in pairs]


def _split(x: Tensor, count: int) -> list[Tensor]:
    largest = torch.finfo(torch.bfloat16).max
    rest = x.float()
    parts = []
    for _ in range(count):
        parts.append(rest.clamp(-largest, largest).bfloat16())
        rest = rest - parts[-1]
    return parts


SWEEP_SCORES = Operator("sweep_scores", _swept)
SPLIT_INTO_BF16 = Operator("split_into_bf16", _split)
