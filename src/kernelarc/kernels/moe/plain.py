"""The backward pass in plain PyTorch, for the devices and types that the kernels leave."""

import torch
from torch import Tensor


def gradients(
    grad_output: Tensor, hidden_states: Tensor, expert_indices: Tensor, routing_weights: Tensor, gate: Tensor,
    up: Tensor, down: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    wide = torch.promote_types(hidden_states.dtype, torch.float32)
    grad_hidden = hidden_states.new_zeros(hidden_states.shape, dtype=wide)
    grad_routing = routing_weights.new_zeros(routing_weights.shape)
    grad_gate, grad_up, grad_down = map(torch.empty_like, (gate, up, down))
    for expert in range(len(gate)):
        token, choice = (expert_indices == expert).nonzero(as_tuple=True)
        x, dy, weight = hidden_states[token].to(wide), grad_output[token].to(wide), routing_weights[token, choice, None]
        w_gate, w_up, w_down = (weights[expert].to(wide) for weights in (gate, up, down))
        g, u, grad_gated = x @ w_gate.T, x @ w_up.T, dy @ w_down
        silu = g * (sigmoid := g.sigmoid())
        grad_routing[token, choice] = (grad_gated * silu * u).sum(1).to(grad_routing.dtype)
        weighted = grad_gated * weight.to(wide)
        grad_g, grad_u = weighted * u * (sigmoid + silu * (1 - sigmoid)), weighted * silu
        grad_gate[expert], grad_up[expert] = grad_g.T @ x, grad_u.T @ x
        grad_down[expert] = dy.T @ (silu * u * weight.to(wide))
        grad_hidden.index_add_(0, token, grad_g @ w_gate + grad_u @ w_up)
    return grad_hidden.to(hidden_states.dtype), grad_routing, grad_gate, grad_up, grad_down
