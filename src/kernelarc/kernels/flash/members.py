"""Gives each pass to the fastest kernel that takes its operands."""

from typing import Any

import torch
from torch import Tensor

from ..cuda.hopper import has_hopper
from . import backward, backward_hopper, forward, forward_hopper
from .operands import TYPES, UNIT, aligned

_LARGEST_SIZE = 128  # of a head


def covers(query: Tensor) -> bool:
    """Whether the kernels take such queries, on a card that runs them."""
    size = query.shape[3]
    return query.dtype in TYPES and size <= _LARGEST_SIZE and size % UNIT == 0


def attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """As `plain.attention`."""
    member = forward_hopper.attention if has_hopper(query) else forward.attention
    return member(aligned(query), aligned(key), aligned(value), *rest)


def gradients(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, log_sums: Tensor, *rest: Any
) -> None:
    """As `plain.gradients`."""
    may_add_atomically = has_hopper(query) and not torch.are_deterministic_algorithms_enabled()
    member = backward_hopper.gradients if may_add_atomically else backward.gradients
    gradient, query, key, value, out = map(aligned, (gradient, query, key, value, out))
    member(gradient, query, key, value, out, log_sums.contiguous(), *rest)
