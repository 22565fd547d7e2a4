"""LoRA's kernels as operators, each with its definition in plain PyTorch. They are the steps of `ops.lora`'s passes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kernelarc.kernels.gemm.hopper import ACTIVATIONS
from kernelarc.kernels.lora import adapters, gated
from kernelarc.kernels.lora.tiles import threshold_of
from kernelarc.ops.dispatch import HALVES, triton_shared_memory


def has_kernels(x: Tensor) -> bool:
    return x.dtype in HALVES and triton_shared_memory(x) > 0


def _operator(kernel: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """The definition is also the fake, and serves where the kernel does not run. Tensors come contiguous."""

    def register(definition: Callable[..., Any]) -> Any:
        def defined(*args: Any) -> Any:
            with torch.autocast(args[0].device.type, enabled=False):
                return definition(*args)

        @functools.wraps(definition)
        def run(*args: Any) -> Any:
            if not has_kernels(args[0]):
                return defined(*args)
            with torch.cuda.device(args[0].get_device()):
                return kernel(*args)

        operator = torch.library.custom_op(f"kernelarc::lora_{definition.__name__}", run, mutates_args=())
        operator.register_fake(defined)
        return operator

    return register


def _dropped(x: Tensor, keys: Tensor | None, rate: float) -> Tensor:
    """Takes [rows, width] or one such for each adapter. What is kept is not scaled."""
    if keys is None:
        return x
    width = x.shape[-1]
    products = (keys[:, width:, None] | 1) * (keys[:, None, :width] | 1)
    return torch.where(products >= threshold_of(rate), x, 0)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@_operator(adapters.down)
def down(x: Tensor, downs: Tensor, keys: Tensor | None, rate: float) -> Tensor:
    return (_dropped(_wide(x), keys, rate) @ _wide(downs).mT / (1 - rate)).to(x.dtype).contiguous()


@_operator(adapters.project)
def project(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], lows: Tensor, ups: list[Tensor], scale: float
) -> list[Tensor]:
    layers = zip(weights, biases, lows, ups, strict=True)
    return [functional.linear(x, weight, bias) + scale * (low @ up.T) for weight, bias, low, up in layers]


@_operator(adapters.up_gradients)
def up_gradients(lows: Tensor, ups: list[Tensor], d_outs: list[Tensor], scale: float, rate: float) -> list[Tensor]:
    d_lows = torch.stack([_wide(d_out) @ _wide(up) for d_out, up in zip(d_outs, ups, strict=True)])
    d_ups = [scale * (_wide(d_out).T @ _wide(low)) for d_out, low in zip(d_outs, lows, strict=True)]
    return [(d_lows * (scale / (1 - rate))).to(lows.dtype), *d_ups]


@_operator(adapters.down_gradients)
def down_gradients(
    x: Tensor,
    downs: Tensor,
    keys: Tensor | None,
    d_lows: Tensor,
    weights: list[Tensor],
    d_outs: list[Tensor],
    rate: float,
) -> list[Tensor]:
    d_downs = (_wide(d_lows).mT @ _dropped(_wide(x), keys, rate)).contiguous()
    if not weights:
        return [d_downs]
    thin = _dropped(_wide(d_lows) @ _wide(downs), keys, rate).sum(0)
    return [d_downs, sum(map(torch.mm, d_outs, weights), thin).to(x.dtype)]


def _adapted(gate: Tensor, value: Tensor, lows: Tensor, ups: Tensor, scale: float) -> tuple[Tensor, ...]:
    return (torch.stack([gate, value]) + scale * (_wide(lows) @ _wide(ups).mT)).unbind()


@_operator(gated.hidden)
def hidden(
    gate: Tensor,
    value: Tensor,
    lows: Tensor,
    ups: Tensor,
    downs: Tensor,
    keys: Tensor | None,
    scale: float,
    rate: float,
    activation: str,
) -> list[Tensor]:
    gate, value = _adapted(gate, value, lows, ups, scale)
    out = (ACTIVATIONS[activation](gate) * value).to(lows.dtype)
    return [out, down(out, downs, keys, rate)]


@_operator(gated.gradients)
def hidden_gradients(
    d_hidden: Tensor,
    d_next_lows: Tensor,
    gate: Tensor,
    value: Tensor,
    lows: Tensor,
    ups: Tensor,
    downs: Tensor,
    keys: Tensor | None,
    scale: float,
    rate: float,
    activation: str,
) -> list[Tensor]:
    gate, value = _adapted(gate, value, lows, ups, scale)
    activated = ACTIVATIONS[activation](gate)
    d_out = d_hidden + _dropped(_wide(d_next_lows) @ _wide(downs), keys, rate)[0]
    if activation == "silu":
        d_gate = torch.ops.aten.silu_backward(d_out * value, gate)
    else:
        d_gate = torch.ops.aten.gelu_backward(d_out * value, gate, approximate="tanh")
    d_outs = [d_gate.to(lows.dtype), (d_out * activated).to(lows.dtype)]
    d_lows, *d_ups = up_gradients(lows, list(ups), d_outs, scale, rate)
    [d_downs] = down_gradients((activated * value).to(lows.dtype), downs, keys, d_next_lows, [], [], rate)
    return [*d_outs, d_lows, torch.stack(d_ups), d_downs]
