"""`moe` and `moe_backward`, and the operators of their parts."""

from typing import Any

import torch
from torch import Tensor

from kernelarc.kernels.moe import backward, expert_layer, grouped_linear, plain
from kernelarc.kernels.moe.expert_blocks import PRECISIONS
from kernelarc.ops.arguments import FLOATS, INDICES, Arguments
from kernelarc.ops.dispatch import is_watched, needs_gradient, triton_shared_memory
from kernelarc.ops.operators import Operator

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def moe(
    hidden_states: Tensor,
    expert_indices: Tensor,
    routing_weights: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    activation: str = "silu",
    capacity: int | None = None,
    scales: tuple[Tensor, Tensor, Tensor] | None = None,
    precision: str = "fp32",
) -> Tensor:
    """For each token, the weighted sum of its experts' `down @ (activation(gate @ x) * (up @ x))`.

    An index that names no expert adds nothing, and nor do an expert's pairs after its first `capacity`. FP8 weights
    need `scales`: for each of the three, a number for each of its equal blocks. `precision="tf32"` lets FP32 operands
    be rounded to TF32.
    """
    weights = (gate, up, down)
    _check_forward(hidden_states, expert_indices, routing_weights, weights, scales)
    _check_choice("moe", "activation", activation, tuple(filter(None, plain.ACTIVATIONS)))
    _check_choice("moe", "precision", precision, PRECISIONS)
    if capacity is not None:
        if not isinstance(capacity, int | torch.SymInt) or capacity < 0:
            raise ValueError(f"moe's capacity is a number of tokens, not {capacity!r}")
        expert_indices = _within_capacity(expert_indices, gate.shape[0], capacity)
    operands = (hidden_states, expert_indices, routing_weights, *weights, *(scales or (None, None, None)))
    function = MOE if is_watched(hidden_states) or needs_gradient(*operands) else _output
    result: Tensor = function(*operands, activation, precision)
    return result


def _check_choice(function: str, name: str, given: str, known: tuple[str, ...]) -> None:
    if given not in known:
        raise ValueError(f"{function}'s {name} is one of {known}, not {given!r}")


def _check_forward(
    hidden_states: Tensor,
    expert_indices: Tensor,
    routing_weights: Tensor,
    weights: tuple[Tensor, Tensor, Tensor],
    scales: tuple[Tensor, Tensor, Tensor] | None,
) -> None:
    gate, up, down = weights
    given = Arguments("moe")
    given.require("hidden_states", hidden_states, "tokens, hidden", FLOATS)
    given.require("expert_indices", expert_indices, "tokens, choices", INDICES)
    given.require("routing_weights", routing_weights, "tokens, choices", FLOATS)
    if scales is None and getattr(gate, "dtype", None) in _FP8:
        raise TypeError("moe takes FP8 weights only with their `scales`")
    given.require("gate", gate, "experts, inner, hidden", [hidden_states.dtype] if scales is None else _FP8)
    given.require("up", up, "experts, inner, hidden", [gate.dtype])
    given.require("down", down, "experts, hidden, inner", [gate.dtype])
    if scales is None:
        return
    if not isinstance(scales, tuple | list) or len(scales) != len(weights):
        raise TypeError("moe takes `scales` as three tensors: those of gate, up and down")
    axes = ["experts, inner blocks, hidden blocks"] * 2 + ["experts, blocks of rows, blocks of columns"]
    for name, matrix, its_scales, its_axes in zip(("gate", "up", "down"), weights, scales, axes, strict=True):
        given.require(f"the scales of {name}", its_scales, its_axes, FLOATS)
        if any(not count or size % count for size, count in zip(matrix.shape[1:], its_scales.shape[1:], strict=True)):
            blocks = list(its_scales.shape)
            raise ValueError(f"moe cannot cut {name} of {list(matrix.shape)} into equal blocks for scales of {blocks}")


def _within_capacity(expert_indices: Tensor, experts: int, capacity: int) -> Tensor:
    flat = expert_indices.flatten()
    if is_watched(flat) or not triton_shared_memory(flat):
        routing = plain.sort(flat, experts)
    else:
        with torch.cuda.device(flat.device):
            routing = grouped_linear.sort(flat, experts)
    return flat.masked_fill(plain.ranks(flat, *routing) >= capacity, -1).view(expert_indices.shape)


def _output(hidden_states: Tensor, expert_indices: Tensor, routing_weights: Tensor, gate: Tensor, *rest: Any) -> Tensor:
    arguments: Any = (hidden_states, expert_indices, routing_weights, gate, *rest)
    is_covered = hidden_states.itemsize <= 4 and expert_indices.numel() > 0 and gate.numel() > 0
    if is_covered and triton_shared_memory(gate):
        with torch.cuda.device(gate.device):
            return expert_layer.output(*arguments)
    with torch.autocast(gate.device.type, enabled=False):
        return plain.output(*arguments)


class _Moe(Operator):
    def backward(self, ctx: Any, *cotangents: Any) -> Any:
        """SwiGLU experts have `moe_backward`."""
        *operands, gate_scales = ctx.saved_tensors[:7]
        activation, precision = ctx.constants[9:11]
        if gate_scales is not None or activation != "silu":
            return super().backward(ctx, *cotangents)
        grad_hidden, *others = moe_backward(cotangents[0], *operands, precision=precision)
        gradients = [grad_hidden, None, *others]
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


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
    _check_choice("moe_backward", "precision", precision, PRECISIONS)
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


def _empty_sums(a: Tensor, b: Tensor, offsets: Tensor, order: Tensor | None) -> Tensor:
    return a.new_empty((offsets.shape[0], a.shape[1], b.shape[1]))


def _empty_product(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    order: Tensor | None,
    sources: Tensor | None,
    up: Tensor | None,
    activation: str | None,
    scales: Tensor | None,
    up_scales: Tensor | None,
    widens: bool,
) -> Tensor:
    slots = (x if sources is None else sources).shape[0]
    return x.new_empty((slots, weights.shape[1]), dtype=torch.float32 if widens else x.dtype)


MOE = _Moe("moe", plain.output, fake=lambda x, *_: x.new_empty(x.shape), usual=_output)
WEIGHTED_SUM = Operator("weighted_sum", plain.weighted_sum)
TOP_K = Operator("top_k", plain.top_k)
GROUPED_OUTER = Operator("grouped_outer", plain.outer, fake=_empty_sums)
SORT_BY_EXPERT = Operator("sort_by_expert", plain.sort)
GROUPED_LINEAR = Operator("grouped_linear", plain.linear, fake=_empty_product)
