"""The forward pass of a mixture of gated experts: a sort, two grouped products and a weighted sum."""

import torch
from torch import Tensor

from . import grouped_linear, weighted_sum


def output(
    hidden_states: Tensor,
    expert_indices: Tensor,
    routing_weights: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    gate_scales: Tensor | None = None,
    up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    activation: str = "silu",
    precision: str = "fp32",
) -> Tensor:
    """Returns the result of `kernelarc.ops.moe`, for tensors that are not empty and narrower than FP64."""
    tokens, choices = expert_indices.shape
    experts, _, hidden = gate.shape
    indices = expert_indices.contiguous()
    order, offsets = grouped_linear.sort(indices, experts)
    sources = torch.arange(tokens * choices, device=indices.device) // choices
    gated = grouped_linear.linear(
        hidden_states, gate, offsets, order, sources, up, activation, gate_scales, up_scales, precision=precision
    )
    by_pair = grouped_linear.linear(gated, down, offsets, order, scales=down_scales, precision=precision)
    result = hidden_states.new_empty((tokens, hidden))
    weighted_sum.of_pairs(by_pair, indices, routing_weights, experts, result)
    return result
