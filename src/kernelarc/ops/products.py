"""`matmul`, and the operators of the matmul kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelarc.kernels.gemm import hopper, split
from kernelarc.ops.dispatch import HALVES, is_watched, needs_gradient
from kernelarc.ops.operators import Operator
from kernelarc.runtime.torch_compat.core import is_transformed

_SPLIT_SIDE = 128  # below this or the next, splitting FP32 operands costs more than it saves
_SPLIT_TERMS = 1 << 33


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    up: Tensor | None = None,
    up_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(a @ b + bias) * (a @ up + up_bias) + residual`, with its gradients. Give a layer's weight as `w.T`.

    The activation is "relu", "relu6", "gelu", "gelu_tanh", "quick_gelu", "silu" or "hardswish".
    """
    given = {"a": a, "b": b, "bias": bias, "up": up, "up_bias": up_bias, "residual": residual}
    for name, tensor in given.items():
        if not isinstance(tensor, Tensor) and (tensor is not None or name in ("a", "b")):
            raise TypeError(f"matmul takes a tensor as {name}, not a {type(tensor).__name__}")
    if activation not in tuple(hopper.ACTIVATIONS):
        raise ValueError(f"matmul's activation is one of {tuple(hopper.ACTIVATIONS)}, not {activation!r}")
    if up is None and up_bias is not None:
        raise ValueError("matmul takes up_bias only with up")
    operands = (a, b, bias, activation, up, up_bias, residual)
    if not _is_plain_product(given):
        return hopper.unfused(*operands)
    tensors = [tensor for tensor in given.values() if tensor is not None]
    if needs_gradient(*tensors):
        return hopper.unfused(*operands, product=MATMUL)
    return MATMUL(*operands) if any(map(is_watched, tensors)) else _fused(*operands)


def _is_plain_product(given: dict[str, Any]) -> bool:
    """PyTorch has the rules, and the messages, for all others: broadcasting, promotion, autocast, wrong shapes."""
    a = given["a"]
    b = given["b"]
    if not (a.is_cuda and a.dtype in (*HALVES, torch.float32) and a.ndim >= 1 and b.ndim == 2):
        return False
    matrix = (a.shape[-1], b.shape[1])
    row = (b.shape[1],)
    shapes = {"a": a.shape, "b": matrix, "bias": row, "up": matrix, "up_bias": row, "residual": (*a.shape[:-1], *row)}
    return not (torch.is_autocast_enabled("cuda") or is_transformed()) and all(
        (tensor.shape, tensor.dtype, tensor.device, tensor.layout) == (shapes[name], a.dtype, a.device, torch.strided)
        for name, tensor in given.items()
        if tensor is not None
    )


def _fused(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    activation: str | None,
    up: Tensor | None,
    up_bias: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    if a.dtype in HALVES:
        return hopper.matmul(a, b, bias=bias, activation=activation, up=up, up_bias=up_bias, residual=residual)
    k, n = b.shape
    is_large = a.numel() * n >= _SPLIT_TERMS and min(a.numel() // k, n, k) >= _SPLIT_SIDE
    splits = is_large and hopper.has_hopper(a) and torch.backends.cuda.matmul.fp32_precision != "tf32"
    with torch.cuda.device(a.device):
        product = split.matmul if splits else torch.matmul
        return hopper.unfused(a, b, bias, activation, up, up_bias, residual, product).contiguous()


def _unfused(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    up: Tensor | None = None,
    up_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    return hopper.unfused(a, b, bias, activation, up, up_bias, residual).contiguous()


def _with_stages(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    factor: float | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: str | None = None,
    up: Tensor | None = None,
    up_bias: Tensor | None = None,
    residual: Tensor | None = None,
    residual_first: bool = False,
) -> Tensor:
    more: dict[str, Any] = {"factor": factor, "scale": scale, "shift": shift, "residual_first": residual_first}
    return hopper.unfused(a, b, bias, activation, up, up_bias, residual, **more).contiguous()


def _matmul_shape(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[1]))


class _Matmul(Operator):
    """The gradients of a product with no epilogue are two more products, on the same kernels."""

    def remember(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.is_bare = self.is_given_only(inputs, "a", "b")
        if ctx.is_bare:
            ctx.save_for_backward(*inputs[:2])
        else:
            super().remember(ctx, inputs, output)

    def backward(self, ctx: Any, *cotangents: Any) -> Any:
        if not ctx.is_bare:
            return super().backward(ctx, *cotangents)
        a, b = ctx.saved_tensors
        [gradient] = cotangents
        needs = ctx.needs_input_grad
        rows, gradient_rows = (torch.atleast_2d(x).flatten(0, -2) for x in (a, gradient))
        of_a = matmul(gradient, b.T) if needs[0] else None
        of_b = matmul(rows.T, gradient_rows) if needs[1] else None
        return of_a, of_b, *(None for _ in needs[2:])


def _with_epilogue(
    a: Tensor, bs: Sequence[Tensor], extras: Sequence[Tensor], epilogue: Callable[..., Tensor]
) -> Tensor:
    return epilogue([a @ b for b in bs], extras).contiguous()


def _residual_first(
    a: Tensor, b: Tensor, bias: Tensor | None = None, residual: Tensor | None = None, activation: str | None = None
) -> Tensor:
    return _with_stages(a, b, bias, activation=activation, residual=residual, residual_first=True)


def _projections(
    a: Tensor, bs: Sequence[Tensor], biases: Sequence[Tensor | None], factors: Sequence[float | None] | None = None
) -> list[Tensor]:
    each = zip(bs, biases, factors or [None] * len(bs), strict=True)
    return [_with_stages(a, b, bias, factor) for b, bias, factor in each]


def _keeping(a: Tensor, bs: Sequence[Tensor], biases: Sequence[Tensor | None], activation: str) -> list[Tensor]:
    kept = _projections(a, bs, biases)
    return [math.prod(kept[1:], start=hopper.ACTIVATIONS[activation](kept[0])), *kept]


MATMUL = _Matmul("matmul", _unfused, fake=_matmul_shape, usual=_fused)
MATMUL_WITH_STAGES = Operator("matmul_with_stages", _with_stages)
LIBRARY_MATMUL = Operator("library_matmul", _residual_first)
PROJECTIONS = Operator("projections", _projections)
KEEPING = Operator("keeping", _keeping)
MATMUL_WITH_EPILOGUE = Operator("matmul_with_epilogue", _with_epilogue)
