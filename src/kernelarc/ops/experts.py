"""`moe_backward`."""

import torch
from torch import Tensor

from kernelarc.kernels.moe import backward, plain
from kernelarc.kernels.moe.expert_blocks import PRECISIONS
from kernelarc.ops.arguments import FLOATS, INDICES, Arguments
from kernelarc.ops.dispatch import is_watched, needs_gradient, triton_shared_memory
from kernelarc.ops.operators import Operator


def moe_backward(
    grad_output: Tensor,
    hidden_states: Tensor,
    expert_indices: Tensor,
    routing_weights: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    precision: str = "fp32",
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `hidden_states`, `routing_weights`, `gate`, `up` and `down`, in a mixture of SwiGLU experts.

    An expert is `down @ (silu(gate @ x) * (up @ x))`, and a token's output is the weighted sum of its experts'. An
    index that names no expert adds nothing. `precision="tf32"` lets FP32 operands be rounded to TF32.
    """
    operands = (grad_output, hidden_states, expert_indices, routing_weights, gate, up, down)
    check_moe(*operands)
    if precision not in PRECISIONS:
        raise ValueError(f"moe_backward's precision is one of {PRECISIONS}, not {precision!r}")
    function = MOE_BACKWARD if is_watched(hidden_states) or needs_gradient(*operands) else _gradients
    result: tuple[Tensor, Tensor, Tensor, Tensor, Tensor] = function(*operands, precision)
    return result


def check_moe(
    grad_output: Tensor,
    hidden_states: Tensor,
    expert_indices: Tensor,
    routing_weights: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
) -> None:
    given = Arguments("moe_backward")
    given.require("hidden_states", hidden_states, "tokens, hidden", FLOATS)
    given.require("grad_output", grad_output, "tokens, hidden", [hidden_states.dtype])
    given.require("expert_indices", expert_indices, "tokens, choices", INDICES)
    given.require("routing_weights", routing_weights, "tokens, choices", FLOATS)
    given.require("gate", gate, "experts, inner, hidden", [hidden_states.dtype])
    given.require("up", up, "experts, inner, hidden", [hidden_states.dtype])
    given.require("down", down, "experts, hidden, inner", [hidden_states.dtype])


def _gradients(
    grad_output: Tensor,
    hidden_states: Tensor,
    expert_indices: Tensor,
    routing_weights: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    precision: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    operands = (grad_output, hidden_states, expert_indices, routing_weights, gate, up, down)
    if triton_shared_memory(gate) and backward.covers(expert_indices, gate):
        with torch.cuda.device(gate.device):
            return backward.gradients(*operands, precision=precision, config=backward.Config())
    with torch.autocast(gate.device.type, enabled=False):
        return plain.gradients(*operands)


def empty_moe_results(
    grad_output: Tensor,
    hidden_states: Tensor,
    expert_indices: Tensor,
    routing_weights: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    *_: object,
) -> tuple[Tensor, ...]:
    by_token = (tensor.new_empty(tensor.shape) for tensor in (hidden_states, routing_weights))
    return *by_token, *map(torch.empty_like, (gate, up, down))


def _definition(
    grad_output: Tensor,
    hidden_states: Tensor,
    expert_indices: Tensor,
    routing_weights: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    precision: str = "fp32",
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """It has full precision, whatever is allowed."""
    return plain.gradients(grad_output, hidden_states, expert_indices, routing_weights, gate, up, down)


MOE_BACKWARD = Operator("moe_backward", _definition, fake=empty_moe_results, usual=_gradients)
