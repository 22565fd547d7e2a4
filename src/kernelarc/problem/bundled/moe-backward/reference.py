import torch
import torch.nn.functional as F


def run(
    grad_output: torch.Tensor,
    hidden_states: torch.Tensor,
    expert_indices: torch.Tensor,
    routing_weights: torch.Tensor,
    gate: torch.Tensor,
    up: torch.Tensor,
    down: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    grad_hidden_states, grad_routing_weights = torch.zeros_like(hidden_states), torch.zeros_like(routing_weights)
    grad_gate, grad_up, grad_down = torch.zeros_like(gate), torch.zeros_like(up), torch.zeros_like(down)
    for expert in range(gate.shape[0]):
        tokens, choices = torch.where(expert_indices == expert)
        if not len(tokens):
            continue
        x, incoming = hidden_states[tokens], grad_output[tokens]
        gated, lifted = F.linear(x, gate[expert]), F.linear(x, up[expert])
        activated = F.silu(gated)
        inner = activated * lifted
        grad_routing_weights[tokens, choices] = (incoming * F.linear(inner, down[expert])).sum(-1)
        grad_expert = incoming * routing_weights[tokens, choices].unsqueeze(-1)
        grad_down[expert] = grad_expert.T @ inner
        grad_inner, sigmoid = grad_expert @ down[expert], torch.sigmoid(gated)
        grad_gated = grad_inner * lifted * sigmoid * (1 + gated * (1 - sigmoid))
        grad_lifted = grad_inner * activated
        grad_gate[expert] = grad_gated.T @ x
        grad_up[expert] = grad_lifted.T @ x
        grad_hidden_states.index_add_(0, tokens, grad_gated @ gate[expert] + grad_lifted @ up[expert])
    return grad_hidden_states, grad_routing_weights, grad_gate, grad_up, grad_down


def generate(axes: dict[str, int], device: torch.device) -> dict[str, torch.Tensor]:
    tokens, experts, hidden, inner = (axes[name] for name in ("tokens", "experts", "hidden", "inner"))
    hidden_states, grad_output = torch.randn(tokens, hidden, device=device), torch.randn(tokens, hidden, device=device)
    logits, indices = torch.randn(tokens, experts, device=device).topk(axes["choices"])
    return {
        "grad_output": grad_output,
        "hidden_states": hidden_states,
        "expert_indices": indices,
        "routing_weights": logits.softmax(-1),
        "gate": torch.randn(experts, inner, hidden, device=device).mul_(0.02),
        "up": torch.randn(experts, inner, hidden, device=device).mul_(0.02),
        "down": torch.randn(experts, hidden, inner, device=device).mul_(0.02),
    }
