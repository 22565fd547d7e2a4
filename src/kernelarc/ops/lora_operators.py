"""LoRA's kernels as operators, each with its definition in plain PyTorch. They are the steps of `ops.lora`'s passes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kernelarc.kernels.cuda.hopper import has_hopper
from kernelarc.kernels.gemm.backward import slope
from kernelarc.kernels.gemm.hopper import ACTIVATIONS
from kernelarc.kernels.lora import adapters
from kernelarc.kernels.lora.launch import padded_rank, threshold_of
from kernelarc.runtime.torch_compat.core import current_device

_LIBRARY = torch.library.Library("kernelarc", "FRAGMENT")
_Definition = Callable[..., list[Tensor]]
_WORD = 2**32 - 1


def _operator(shapes: Callable[..., Sequence[Tensor]]) -> Callable[[_Definition], Any]:
    """`shapes` returns a tensor like each result. As a fake, the definition would make compiling slow."""

    def fake(*args: Any) -> list[Tensor]:
        return [like.new_empty(like.shape) for like in shapes(*args)]

    def register(definition: _Definition) -> Any:
        """`custom_op` would take the host longer than the launches do."""
        name = f"lora_{definition.__name__}"
        schema = torch.library.infer_schema(definition, mutates_args=())
        _LIBRARY.define(name + schema, tags=[torch.Tag.needs_fixed_stride_order])
        run = functools.partial(_run, getattr(adapters, definition.__name__), definition)
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        operator = getattr(torch.ops.kernelarc, name).default
        torch.library.register_fake(operator, fake, lib=_LIBRARY)
        return operator

    return register


def _run(kernel: _Definition, definition: _Definition, *args: Any) -> list[Tensor]:
    wide = args[0] if isinstance(args[0], Tensor) else args[0][0]
    if wide.dtype != torch.bfloat16 or not has_hopper(wide):
        with torch.autocast(wide.device.type, enabled=False):
            return [result.contiguous() for result in definition(*args)]
    if wide.get_device() == current_device():
        return kernel(*args)
    with torch.cuda.device(wide.device):
        return kernel(*args)


def _beside(x: Tensor, width: int) -> Tensor:
    return x.new_empty((x.shape[0], width))


def _keys(seed: Tensor, count: int) -> Tensor:
    """As `Mask` in strips.cuh has them."""
    keys = (seed + torch.arange(count, device=seed.device)) & _WORD
    keys = (keys ^ keys >> 16) * 0x7FEB352D & _WORD
    keys = (keys ^ keys >> 15) * 0x846CA68B & _WORD
    return (keys ^ keys >> 16) | 1


def dropped(x: Tensor, seeds: Tensor | None, index: int, rate: float) -> Tensor:
    """What is kept is not scaled."""
    if seeds is None:
        return x
    products = _keys(seeds[index, 0], x.shape[0])[:, None] * _keys(seeds[index, 1], x.shape[1])
    return torch.where(products & _WORD >= threshold_of(rate), x, 0)


def _product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds both to `dtype`, and not the result."""
    wide = torch.promote_types(dtype, torch.float32)
    return a.to(dtype).to(wide) @ b.to(dtype).to(wide)


def _gathered(wide: Tensor, matrix: Tensor, factor: float) -> Tensor:
    rank = matrix.shape[1]
    return functional.pad(_product(wide, matrix, wide.dtype) * factor, (0, padded_rank(rank) - rank)).to(wide.dtype)


def _spread(low: Tensor, matrix: Tensor) -> Tensor:
    return _product(low[:, : len(matrix)], matrix, low.dtype)


def _gradient(low: Tensor, wide: Tensor, matrix: Tensor) -> Tensor:
    """Of a `matrix` that is [rank, width]."""
    return _product(low[:, : len(matrix)].T, wide, low.dtype).to(matrix.dtype)


@_operator(lambda x, downs, *_: [_beside(x, padded_rank(len(one))) for one in downs])
def down(x: Tensor, downs: list[Tensor], seeds: Tensor | None, first: int, rate: float, factor: float) -> list[Tensor]:
    return [_gathered(dropped(x, seeds, index, rate), one.T, factor) for index, one in enumerate(downs, first)]


@_operator(lambda x, weights, *_: [_beside(x, len(weight)) for weight in weights])
def project(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    lows: list[Tensor],
    ups: list[Tensor],
    rows_vary: bool,
) -> list[Tensor]:
    layers = zip(weights, biases, lows, ups, strict=True)
    return [functional.linear(x, weight, bias).addmm(low, up.T) for weight, bias, low, up in layers]


@_operator(lambda d_outs, lows, ups, _: [*lows, *ups])
def up_gradients(d_outs: list[Tensor], lows: list[Tensor], ups: list[Tensor], factor: float) -> list[Tensor]:
    d_lows = [_gathered(d_out, up, factor) for d_out, up in zip(d_outs, ups, strict=True)]
    return [*d_lows, *(_gradient(low, d_out, up.T).T for d_out, low, up in zip(d_outs, lows, ups, strict=True))]


@_operator(lambda x, d_lows, downs, d_outs, *_: [*downs, x] if d_outs else downs)
def down_gradients(
    x: Tensor,
    d_lows: list[Tensor],
    downs: list[Tensor],
    d_outs: list[Tensor],
    weights: list[Tensor],
    rows_vary: bool,
    seeds: Tensor | None,
    first: int,
    rate: float,
) -> list[Tensor]:
    layers = list(enumerate(zip(d_lows, downs, strict=True), first))
    d_downs = [_gradient(d_low, dropped(x, seeds, index, rate), one) for index, (d_low, one) in layers]
    if not weights:
        return d_downs
    terms = [dropped(_spread(d_low, one), seeds, index, rate) for index, (d_low, one) in layers]
    return [*d_downs, functools.reduce(torch.add, [*terms, *map(torch.mm, d_outs, weights)]).to(x.dtype)]


@_operator(lambda products, lows, *_: [products[0], lows[0]])
def hidden(
    products: list[Tensor],
    lows: list[Tensor],
    trained: list[Tensor],
    activation: str,
    seeds: Tensor | None,
    first: int,
    rate: float,
    factor: float,
) -> list[Tensor]:
    gate, value = (products[at] + _spread(lows[at], trained[at].T) for at in (0, 1))
    out = (ACTIVATIONS[activation](gate) * value).to(lows[0].dtype)
    return [out, *down(out, trained[2:], seeds, first, rate, factor)]


@_operator(lambda products, lows, trained, *_: [*products[:2], *lows[:2], *trained])
def hidden_gradients(
    products: list[Tensor],
    lows: list[Tensor],
    trained: list[Tensor],
    activation: str,
    seeds: Tensor | None,
    first: int,
    rate: float,
    factor: float,
) -> list[Tensor]:
    dtype = lows[0].dtype
    gate, value = (products[at] + _spread(lows[at], trained[at].T) for at in (0, 1))
    activated = ACTIVATIONS[activation](gate)
    d_hidden = products[2] + dropped(_spread(lows[2], trained[2]), seeds, first, rate)
    d_outs = [(d_hidden * value * slope(activation, gate)).to(dtype), (d_hidden * activated).to(dtype)]
    d_down = _gradient(lows[2], dropped(activated * value, seeds, first, rate), trained[2])
    return [*d_outs, *up_gradients(d_outs, lows[:2], trained[:2], factor), d_down]
