"""Gives each pass to the fastest kernel that takes its operands."""

from typing import Any

import torch
from torch import Tensor

from ..cuda.hopper import has_hopper
from . import backward, forward, forward_hopper

_LARGEST_SIZE = 128  # of a head
_UNIT = 8  # numbers in 16 bytes


def covers(query: Tensor) -> bool:
    """Whether the kernels take such queries, on a card that runs them."""
    size = query.shape[3]
    return query.dtype in (torch.bfloat16, torch.float16) and size <= _LARGEST_SIZE and size % _UNIT == 0


def _aligned(tensor: Tensor) -> Tensor:
    """The kernels read rows that are dense and start at multiples of 16 bytes."""
    strides = [stride for size, stride in zip(tensor.shape[:3], tensor.stride(), strict=False) if size > 1]
    if tensor.stride(3) == 1 and tensor.data_ptr() % 16 == 0 and all(one > 0 and one % _UNIT == 0 for one in strides):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """As `plain.attention`."""
    member = forward_hopper.attention if has_hopper(query) else forward.attention
    return member(_aligned(query), _aligned(key), _aligned(value), *rest)


def gradients(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, log_sums: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """As `plain.gradients`."""
    gradient, query, key, value, out = map(_aligned, (gradient, query, key, value, out))
    return backward.gradients(gradient, query, key, value, out, log_sums.contiguous(), *rest)
