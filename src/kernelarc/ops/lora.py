"""Frozen linear layers with their LoRA adapters, in both passes. The backend puts these functions into graphs.

A layer is `linear(x, weight, bias) + scale * linear(linear(dropout(x), down), up)`. Each pass is several operators, so
that a checkpoint recomputes only those that the backward pass needs.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from kernelarc.ops import lora_operators as operators

Layer = tuple[Tensor, Tensor | None, Tensor, Tensor]  # weight, bias, down and up, laid out as `linear` takes them
_LEAST_RANK = 16  # that tensor cores take


def padded_rank(rank: int) -> int:
    return max(_LEAST_RANK, int(triton.next_power_of_2(rank)))


def random_keys(x: Tensor, layers: Sequence[Layer]) -> Tensor:
    """Returns the keys of a mask for each layer. Their input has as many rows as x."""
    size = (len(layers), layers[0][0].shape[1] + x.numel() // x.shape[-1])
    return torch.randint(-(2**31), 2**31 - 1, size, dtype=torch.int32, device=x.device)


def adapted_linears(
    x: Tensor, layers: Sequence[Layer], keys: Tensor | None, dtype: torch.dtype, scale: float, rate: float
) -> tuple[Tensor, ...]:
    """Returns the results of up to three layers of one rank, which compute in `dtype`."""
    weights, biases = _frozen(layers, dtype)
    downs, ups = _adapters(layers)
    outs = _Linears.apply(_rows(x, dtype), weights, biases, keys, scale, rate, torch.stack(downs), *ups)
    return tuple(out.view(*x.shape[:-1], out.shape[1]) for out in outs)


def adapted_mlp(
    x: Tensor,
    layers: Sequence[Layer],
    keys: Tensor | None,
    hidden_keys: Tensor | None,
    dtype: torch.dtype,
    scale: float,
    rate: float,
    activation: str,
) -> Tensor:
    """Returns `last(activation(gate(x)) * value(x))`, where the `layers` are gate, value and last."""
    weights, biases = _frozen(layers, dtype)
    downs, ups = _adapters(layers)
    trained = (torch.stack(downs[:2]), torch.stack(ups[:2]), downs[2][None], ups[2])
    out: Tensor = _Mlp.apply(_rows(x, dtype), weights, biases, keys, hidden_keys, scale, rate, activation, *trained)
    return out.view(*x.shape[:-1], out.shape[1])


def _rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.reshape(-1, x.shape[-1]).to(dtype).contiguous()


def _frozen(layers: Sequence[Layer], dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor | None]]:
    weights, biases, _, _ = zip(*layers, strict=True)
    return [one.to(dtype) for one in weights], [one if one is None else one.to(dtype).contiguous() for one in biases]


def _adapters(layers: Sequence[Layer]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    _, _, downs, ups = zip(*layers, strict=True)
    extra = padded_rank(len(downs[0])) - len(downs[0])
    if not extra:
        return downs, ups
    return [functional.pad(one, (0, 0, 0, extra)) for one in downs], [functional.pad(one, (0, extra)) for one in ups]


def _like(x: Tensor, *trained: Tensor) -> list[Tensor]:
    """Cast inside a pass, they get their gradients in FP32."""
    return [one.to(x.dtype).contiguous() for one in trained]


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: list[Tensor],
        biases: list[Tensor | None],
        keys: Tensor | None,
        scale: float,
        rate: float,
        *trained: Tensor,
    ) -> tuple[Tensor, ...]:
        downs, *ups = _like(x, *trained)
        lows = operators.down(x, downs, keys, rate)
        ctx.save_for_backward(x, keys, lows, downs, *ups, *weights)
        ctx.numbers = (scale, rate)
        return tuple(operators.project(x, weights, biases, lows, ups, scale))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        x, keys, lows, downs, *rest = ctx.saved_tensors
        scale, rate = ctx.numbers
        d_outs = [one.contiguous() for one in given]
        ups = rest[: len(lows)]
        weights = rest[len(lows) :] if ctx.needs_input_grad[0] else []
        d_lows, *d_ups = operators.up_gradients(lows, ups, d_outs, scale, rate)
        d_downs, *d_x = operators.down_gradients(x, downs, keys, d_lows, weights, d_outs[: len(weights)], rate)
        return *(d_x or [None]), None, None, None, None, None, d_downs, *d_ups


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: list[Tensor],
        biases: list[Tensor | None],
        keys: Tensor | None,
        hidden_keys: Tensor | None,
        scale: float,
        rate: float,
        activation: str,
        *trained: Tensor,
    ) -> Tensor:
        downs, ups, last_downs, last_up = _like(x, *trained)
        lows = operators.down(x, downs, keys, rate)
        with torch.autocast(x.device.type, enabled=False):
            gate, value = (functional.linear(x, weights[at], biases[at]) for at in (0, 1))
        inner = (gate, value, lows, ups, last_downs, hidden_keys)
        hidden, last_lows = operators.hidden(*inner, scale, rate, activation)
        ctx.save_for_backward(x, keys, downs, last_lows, last_up, *weights, *inner)
        ctx.settings = (scale, rate, activation)
        out: Tensor = operators.project(hidden, weights[2:], biases[2:], last_lows, [last_up], scale)[0]
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        x, keys, downs, last_lows, last_up, gate_weight, value_weight, last_weight, *inner = ctx.saved_tensors
        scale, rate, _ = ctx.settings
        d_out = given[0].contiguous()
        d_last_lows, d_last_up = operators.up_gradients(last_lows, [last_up], [d_out], scale, rate)
        with torch.autocast(x.device.type, enabled=False):
            d_hidden = d_out @ last_weight
        *d_outs, d_lows, d_ups, d_last_downs = operators.hidden_gradients(d_hidden, d_last_lows, *inner, *ctx.settings)
        weights = [gate_weight, value_weight] if ctx.needs_input_grad[0] else []
        d_downs, *d_x = operators.down_gradients(x, downs, keys, d_lows, weights, d_outs[: len(weights)], rate)
        return *(d_x or [None]), *[None] * 7, d_downs, d_ups, d_last_downs, d_last_up
