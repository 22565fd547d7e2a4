"""Both passes in plain PyTorch, for the devices and types that the kernels do not support."""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": F.silu,
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def top_k(scores: Tensor, choices: int, is_sorted: bool = True) -> tuple[Tensor, Tensor]:
    """Of equal scores, the first is chosen. Unsorted, they keep their order, but those equal to the least come last."""
    values, indices = (result[..., :choices] for result in scores.sort(dim=-1, descending=True, stable=True))
    if not is_sorted:
        least = values[..., -1:]
        is_least = (values == least) | least.isnan()
        indices = indices.gather(-1, (indices + is_least * scores.shape[-1]).argsort(-1))
    return scores.gather(-1, indices), indices.contiguous()


def sort(indices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Returns the row in each slot, and the end of each expert's slots. Rows that name no expert come last."""
    flat = indices.flatten().long()
    keys, order = flat.masked_fill((flat < 0) | (flat >= experts), experts).sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(experts, device=flat.device), right=True, out_int32=True)
    return order.int(), offsets


def ranks(indices: Tensor, order: Tensor | None, offsets: Tensor) -> Tensor:
    """Returns each row's place among its expert's. It takes a vector of experts, and the results of its sort."""
    rows = torch.arange(indices.shape[0], device=indices.device)
    slots = rows if order is None else rows.scatter(0, order.long(), rows)
    starts = torch.cat([offsets.new_zeros(1), offsets])[indices.clamp(0, offsets.shape[0])]
    return torch.sub(slots, starts)


def joined(products: list[Tensor], activation: str | None) -> Tensor:
    first = ACTIVATIONS[activation](products[0])
    return first * products[1] if len(products) == 2 else first


def _matrix(weights: Tensor, scales: Tensor | None, expert: int, dtype: torch.dtype) -> Tensor:
    matrix = weights[expert].to(dtype)
    if scales is None:
        return matrix
    _, down, across = scales.shape
    blocks = matrix.unflatten(1, (across, -1)).unflatten(0, (down, -1))
    return torch.mul(blocks, scales[expert, :, None, :, None].to(dtype)).reshape(matrix.shape)


def linear(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    order: Tensor | None = None,
    sources: Tensor | None = None,
    up: Tensor | None = None,
    activation: str | None = None,
    scales: Tensor | None = None,
    up_scales: Tensor | None = None,
    widens: bool = False,
) -> Tensor:
    """Returns `activation(x[sources] @ weights[expert].T) * (x[sources] @ up[expert].T)`, row by row.

    An expert has the rows `order[offsets[expert - 1] : offsets[expert]]`, and a row of no expert gets zeros. `scales`
    has a number for each of the equal blocks of `weights`. The result has the type of `x`, or FP32 if it `widens`.
    """
    slots = len(x if sources is None else sources)
    dtype = torch.float32 if widens else x.dtype
    wide = torch.promote_types(x.dtype, torch.float32)
    rows = torch.arange(slots, device=x.device) if order is None else order.long()
    matrices = [(weights, scales)] if up is None else [(weights, scales), (up, up_scales)]
    out = x.new_zeros((slots, weights.shape[1]), dtype=dtype)
    start = 0
    for expert, end in enumerate(offsets.clamp(min=0).tolist()):
        own = rows[start:end]
        start = end
        if len(own):
            given = x[own if sources is None else sources[own]].to(wide)
            products = [(given @ _matrix(*matrix, expert, wide).T).to(dtype) for matrix in matrices]
            out[own] = joined(products, activation)
    return out


def outer(a: Tensor, b: Tensor, offsets: Tensor, order: Tensor | None = None) -> Tensor:
    """Returns `a[rows].T @ b[rows]` for each expert, whose rows are those of `linear`."""
    rows = torch.arange(len(a), device=a.device) if order is None else order.long()
    bounds = itertools.pairwise([0, *offsets.clamp(min=0).tolist()])
    return torch.stack([a[rows[start:end]].T @ b[rows[start:end]] for start, end in bounds])


def weighted_sum(by_row: Tensor, rows: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Returns `(by_row[rows] * weights[..., None]).sum(1)`. A row of -1 adds nothing."""
    terms = by_row[rows].to(torch.promote_types(by_row.dtype, torch.float32))
    if weights is not None:
        terms = terms * weights.unsqueeze(2)
    return terms.masked_fill((rows < 0).unsqueeze(2), 0).sum(1).to(dtype)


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
    """It has full precision, whatever is allowed."""
    tokens, choices = expert_indices.shape
    order, offsets = sort(expert_indices, len(gate))
    sources = torch.arange(tokens, device=order.device).repeat_interleave(choices)
    gated = linear(hidden_states, gate, offsets, order, sources, up, activation, gate_scales, up_scales)
    by_pair = linear(gated, down, offsets, order, scales=down_scales).unflatten(0, (tokens, choices))
    wide = torch.promote_types(hidden_states.dtype, torch.float32)
    shares = routing_weights.masked_fill((expert_indices < 0) | (expert_indices >= len(gate)), 0)
    return torch.sum(by_pair.to(wide) * shares.to(wide).unsqueeze(2), 1).to(hidden_states.dtype)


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
