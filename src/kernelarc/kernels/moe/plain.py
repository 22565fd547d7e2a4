"""The backward pass in plain PyTorch, for the devices and types that the kernels do not support."""

import torch
from torch import Tensor


def gradients(
    grad_output: Tensor,
    hidden_states: Tensor,
    expert_indices: Tensor,
    routing_weights: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    wide = torch.promote_types(hidden_states.dtype, torch.float32)
    grad_hidden = hidden_states.new_zeros(hidden_states.shape, dtype=wide)
    grad_routing = routing_weights.new_zeros(routing_weights.shape)
    grad_gate, grad_up, grad_down = map(torch.empty_like, (gate, up, down))
    for expert in range(len(gate)):
        token, choice = (expert_indices == expert).nonzero(as_tuple=True)
        x = hidden_states[token].to(wide)
        dy = grad_output[token].to(wide)
        weight = routing_weights[token, choice, None]
        w_gate, w_up, w_down = (weights[expert].to(wide) for weights in (gate, up, down))
        g = x @ w_gate.T
        u = x @ w_up.T
        grad_gated = dy @ w_down
        sigmoid = g.sigmoid()
        silu = g * sigmoid
        grad_routing[token, choice] = (grad_gated * silu * u).sum(1).to(grad_routing.dtype)
        weighted = grad_gated * weight.to(wide)
        grad_g = weighted * u * (sigmoid + silu * (1 - sigmoid))
        grad_u = weighted * silu
        grad_gate[expert] = grad_g.T @ x
        grad_up[expert] = grad_u.T @ x
        grad_down[expert] = dy.T @ (silu * u * weight.to(wide))
        grad_hidden.index_add_(0, token, grad_g @ w_gate + grad_u @ w_up)
    return grad_hidden.to(hidden_states.dtype), grad_routing, grad_gate, grad_up, grad_down
