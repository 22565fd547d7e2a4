"""Frozen linear layers with their LoRA adapters, in both passes. The backend puts these functions into graphs.

A layer is `linear(x, weight, bias) + scale * linear(linear(dropout(x), down), up)`. Each pass is several operators, so
that a checkpoint recomputes only those that the backward pass needs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from kernelarc.kernels.gemm.hopper import ACTIVATIONS
from kernelarc.kernels.lora.launch import padded_rank
from kernelarc.ops import lora_operators as operators
from kernelarc.runtime.torch_compat.core import is_transformed

Layer = tuple[Tensor, Tensor | None, Tensor, Tensor]  # weight, bias, down and up, laid out as `linear` takes them
_Tensors = Sequence[Tensor]


class _Fixed(NamedTuple):
    """What gets no gradient."""

    weights: list[Tensor]
    biases: list[Tensor | None]
    seeds: Tensor | None
    first: int
    rate: float
    factor: float


def random_seeds(like: Tensor, masks: int) -> Tensor:
    return torch.randint(-(2**31), 2**31 - 1, (masks, 2), dtype=torch.int32, device=like.device)


def adapted_linears(x: Tensor, layers: Sequence[Layer], *settings: Any) -> tuple[Tensor, ...]:
    """Returns the results of up to three layers of one rank. See `_operands` for the `settings`."""
    if is_transformed():
        return tuple(_plainly(x, layer, index, *settings) for index, layer in enumerate(layers))
    outs = _Linears.apply(*_operands(x, layers, *settings))
    return tuple(out.view(*x.shape[:-1], out.shape[1]) for out in outs)


def adapted_mlp(x: Tensor, layers: Sequence[Layer], activation: str, *settings: Any) -> Tensor:
    """Returns `last(activation(gate(x)) * value(x))`, where the `layers` are gate, value and last."""
    if is_transformed():
        gate, value = adapted_linears(x, layers[:2], *settings)
        return _plainly(ACTIVATIONS[activation](gate) * value, layers[2], 2, *settings)
    out: Tensor = _Mlp.apply(activation, *_operands(x, layers, *settings))
    return out.view(*x.shape[:-1], out.shape[1])


def _plainly(
    x: Tensor, layer: Layer, index: int, dtype: torch.dtype, scale: float, rate: float, seeds: Tensor | None, first: int
) -> Tensor:
    """The operators have neither tangents nor batching rules."""
    weight, bias, down, up = layer
    x = x.to(dtype)
    kept = operators.dropped(x.reshape(-1, x.shape[-1]), seeds, first + index, rate).reshape(x.shape)
    thin = kept @ down.to(dtype).T @ up.to(dtype).T
    frozen = functional.linear(x, weight.to(dtype), None if bias is None else bias.to(dtype))
    return frozen + thin * (scale / (1 - rate))


def _operands(
    x: Tensor, layers: Sequence[Layer], dtype: torch.dtype, scale: float, rate: float, seeds: Tensor | None, first: int
) -> tuple[Any, ...]:
    """The layers compute in `dtype`, and their masks have the `seeds` from `first` on."""
    weights, biases, downs, ups = zip(*layers, strict=True)
    trained = [*downs, *ups]
    if any(one.dtype != dtype for one in trained):
        trained = [one.float() for one in trained]
    cast_biases = [one if one is None else one.to(dtype) for one in biases]
    fixed = _Fixed([one.to(dtype) for one in weights], cast_biases, seeds, first, rate, scale / (1 - rate))
    return fixed, x.reshape(-1, x.shape[-1]).to(dtype), *trained


def _rows_vary(x: Tensor) -> bool:
    return isinstance(x.shape[0], torch.SymInt)


def _project(x: Tensor, weights: _Tensors, biases: Sequence[Tensor | None], lows: _Tensors, ups: _Tensors) -> Any:
    extra = padded_rank(ups[0].shape[1]) - ups[0].shape[1]
    operands = [(functional.pad(up, (0, extra)) if extra else up).to(x.dtype) for up in ups]
    return operators.project(x, weights, biases, lows, operands, _rows_vary(x))


def _input_gradients(
    is_needed: bool, x: Tensor, d_lows: _Tensors, downs: _Tensors, d_outs: _Tensors, weights: _Tensors, *dropout: Any
) -> list[Tensor | None]:
    """Returns the gradient of x, if that is needed, and then of each `down`."""
    if not is_needed:
        return [None, *operators.down_gradients(x, d_lows, downs, [], [], False, *dropout)]
    *d_downs, d_x = operators.down_gradients(x, d_lows, downs, d_outs, weights, _rows_vary(x), *dropout)
    return [d_x, *d_downs]


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fixed: _Fixed, x: Tensor, *trained: Tensor) -> tuple[Tensor, ...]:
        weights, biases, seeds, *ctx.numbers = fixed
        count = len(weights)
        lows = operators.down(x, trained[:count], seeds, *ctx.numbers)
        ctx.save_for_backward(x, seeds, *trained, *lows, *weights)
        return tuple(_project(x, weights, biases, lows, trained[count:]))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_outs: Tensor) -> tuple[Tensor | None, ...]:
        x, seeds, *saved = ctx.saved_tensors
        first, rate, factor = ctx.numbers
        count = len(d_outs)
        downs, ups, lows, weights = (saved[at : at + count] for at in range(0, 4 * count, count))
        dense = [one.contiguous() for one in d_outs]
        thin = operators.up_gradients(dense, lows, ups, factor)
        found = _input_gradients(ctx.needs_input_grad[1], x, thin[:count], downs, dense, weights, seeds, first, rate)
        return None, *found, *thin[count:]


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: str, fixed: _Fixed, x: Tensor, *trained: Tensor) -> Tensor:
        weights, biases, seeds, first, rate, factor = fixed
        gate_down, value_down, last_down, gate_up, value_up, last_up = trained
        lows = operators.down(x, [gate_down, value_down], seeds, first, rate, factor)
        with torch.autocast(x.device.type, enabled=False):
            products = [functional.linear(x, weights[at], biases[at]) for at in (0, 1)]
        inner = [gate_up, value_up, last_down]
        hidden, last_low = operators.hidden(products, lows, inner, activation, seeds, first + 2, rate, factor)
        ctx.save_for_backward(x, seeds, gate_down, value_down, last_low, last_up, *inner, *weights, *products, *lows)
        ctx.settings = (activation, first, rate, factor)
        out: Tensor = _project(hidden, weights[2:], biases[2:], [last_low], [last_up])[0]
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        x, seeds, gate_down, value_down, last_low, last_up, *saved = ctx.saved_tensors
        inner, weights, products, lows = saved[:3], saved[3:6], saved[6:8], saved[8:]
        activation, first, rate, factor = ctx.settings
        d_out = given[0].contiguous()
        d_last_low, d_last_up = operators.up_gradients([d_out], [last_low], [last_up], factor)
        with torch.autocast(x.device.type, enabled=False):
            d_hidden = d_out @ weights[2]
        d_gate, d_value, *d_lows, d_gate_up, d_value_up, d_last_down = operators.hidden_gradients(
            [*products, d_hidden], [*lows, d_last_low], inner, activation, seeds, first + 2, rate, factor
        )
        layers = (d_lows, [gate_down, value_down], [d_gate, d_value], weights[:2])
        found = _input_gradients(ctx.needs_input_grad[2], x, *layers, seeds, first, rate)
        return None, None, *found, d_last_down, d_gate_up, d_value_up, d_last_up
