"""All five gradients of a mixture of SwiGLU experts. The host never waits, and no sum is atomic.

The time goes to memory: the gate and up weights are read twice, the down weights once, and each gradient written once.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from . import grouped, routing, weighted_sum
from .expert_blocks import arithmetic_of, strided

_FLAT_BLOCK = 1024


class Config(NamedTuple):
    block_f: int = 64  # features of a product with the weights
    tile: int = 64  # slots of that product
    block_bytes: int = 128  # of each row, in one stage
    stages: int = 3
    block_h: int = 128  # a tile of a weight's gradient
    block_i: int = 64

    def shared_bytes(self) -> int:
        return self.stages * self.block_bytes * (2 * self.block_f + self.tile)


def covers(expert_indices: Tensor, gate: Tensor) -> bool:
    """Returns whether the kernels support these sizes and this dtype."""
    is_sortable = len(gate) <= routing.MOST_EXPERTS and 0 < expert_indices.numel() < routing.MOST_PAIRS
    return gate.itemsize in (2, 4) and gate.numel() > 0 and is_sortable


def _rounded(rows: Tensor) -> Tensor:
    rounded = torch.empty_like(rows)
    grouped.round_to_tf32[(triton.cdiv(rows.numel(), _FLAT_BLOCK),)](rows, rounded, rows.numel(), _FLAT_BLOCK)
    return rounded


def gradients(
    grad_output: Tensor,
    hidden_states: Tensor,
    expert_indices: Tensor,
    routing_weights: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    precision: str = "fp32",
    config: Config,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the results of `kernelarc.ops.moe_backward`, for inputs that pass `covers`."""
    experts, inner, hidden = gate.shape
    tokens, choices = expert_indices.shape
    x = hidden_states.contiguous()
    dy = grad_output.contiguous()
    indices = expert_indices.contiguous()
    arithmetic = arithmetic_of(x.dtype, precision)
    if arithmetic == "tf32":
        x = _rounded(x)
        dy = _rounded(dy)
    sorted_pairs = tuple(routing.padded(indices, experts, config.tile))
    slots = len(sorted_pairs[0])
    tiles = len(sorted_pairs[2])
    inner_blocks = triton.cdiv(inner, config.block_f)
    sizes = (hidden, inner, choices, arithmetic)
    blocks = (config.block_f, config.tile, config.block_bytes // x.itemsize)
    launch = {"num_stages": config.stages, "num_warps": max(4, config.block_f // 16)}

    # Before its routing weight, this gradient may be too large for FP16.
    grad_gated = x.new_empty((inner, slots), dtype=torch.float32 if x.dtype == torch.float16 else x.dtype)
    grouped.through_down[(tiles * inner_blocks,)](
        dy, strided(down.mT), grad_gated, sorted_pairs, slots, *sizes, *blocks, **launch
    )
    by_feature = tuple(x.new_empty((inner, slots)) for _ in range(3))
    by_slot = tuple(x.new_empty((slots, inner)) for _ in range(2))
    routing_parts = x.new_zeros((tokens, choices, inner_blocks), dtype=torch.float32)
    grouped.through_swiglu[(tiles * inner_blocks,)](
        x,
        strided(gate),
        strided(up),
        grad_gated,
        routing_weights.contiguous(),
        by_feature,
        by_slot,
        routing_parts,
        sorted_pairs,
        slots,
        *sizes,
        *blocks,
        **launch,
    )

    grad_gate, grad_up, grad_down = map(torch.empty_like, (gate, up, down))
    programs = experts * triton.cdiv(hidden, config.block_h) * triton.cdiv(inner, config.block_i)
    for which, (rows, gradient) in enumerate([(x, grad_gate.mT), (x, grad_up.mT), (dy, grad_down)]):
        grouped.weight_gradient[(programs,)](
            rows,
            by_feature[which],
            strided(gradient),
            sorted_pairs,
            slots,
            *sizes,
            config.block_h,
            config.block_i,
            num_stages=2,
            num_warps=8 if config.block_h * config.block_i > 8192 else 4,
        )
    del grad_gated, by_feature  # their memory serves what follows

    by_pair = x.new_empty((tokens, choices, hidden), dtype=torch.float32)
    grad_hidden = torch.empty_like(x)
    grouped.through_projections[(tiles * triton.cdiv(hidden, config.block_f),)](
        by_slot,
        (strided(gate.mT), strided(up.mT)),
        by_pair,
        sorted_pairs,
        hidden,
        inner,
        arithmetic,
        *blocks,
        **launch,
    )
    weighted_sum.of_pairs(by_pair, indices, None, experts, grad_hidden)
    return grad_hidden, routing_parts.sum(2).to(routing_weights.dtype), grad_gate, grad_up, grad_down
