"""`matmul` and `matmul_fp32`, and the operators of the matmul kernels."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelarc.kernels.gemm import backward, hopper, split
from kernelarc.ops.dispatch import HALVES, is_watched, needs_gradient
from kernelarc.ops.operators import Operator
from kernelarc.runtime.torch_compat.core import is_transformed

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_SPLIT_TERMS = 1 << 30  # with fewer, cuBLAS has finished an FP32 product before the host has launched ours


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
    _check("matmul", given, activation)
    operands = (a, b, bias, activation, up, up_bias, residual)
    if not _is_plain_product(given):
        return hopper.unfused(*operands)
    tensors = [tensor for tensor in given.values() if tensor is not None]
    if needs_gradient(*tensors):
        return hopper.unfused(*operands, product=MATMUL)
    return MATMUL(*operands) if any(map(is_watched, tensors)) else _fused(*operands)


def matmul_fp32(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    up: Tensor | None = None,
    up_bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`matmul` of its tensors cast to FP32, and then rounded to `out_dtype`. A 16-bit operand is read as it is."""
    given = {"a": a, "b": b, "bias": bias, "up": up, "up_bias": up_bias, "residual": residual}
    _check("matmul_fp32", given, activation)
    if out_dtype not in _FLOATS:
        raise ValueError(f"matmul_fp32's out_dtype is one of {_FLOATS}, not {out_dtype!r}")
    tensors = [tensor for tensor in given.values() if tensor is not None]
    for tensor in tensors:
        if tensor.dtype not in _FLOATS:
            raise TypeError(f"matmul_fp32 takes tensors of {_FLOATS}, not of {tensor.dtype}")
    is_fused = _has_plain_shapes(given) and _is_large(a, b) and not needs_gradient(*tensors)
    kept = ("a", "b", "up") if is_fused else ()
    cast: Any = {name: x if x is None or name in kept else x.float() for name, x in given.items()}
    if is_fused:
        result: Tensor = FP32_MATMUL(**cast, activation=activation, dtype=out_dtype)
        return result
    with torch.autocast(a.device.type, enabled=False):
        return matmul(**cast, activation=activation).to(out_dtype)


def allows_tf32() -> bool:
    """Whether PyTorch may round the operands of FP32 products, which is quicker than splitting them."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _check(function: str, given: dict[str, Any], activation: str | None) -> None:
    for name, tensor in given.items():
        if not isinstance(tensor, Tensor) and (tensor is not None or name in ("a", "b")):
            raise TypeError(f"{function} takes a tensor as {name}, not a {type(tensor).__name__}")
    if activation not in tuple(hopper.ACTIVATIONS):
        raise ValueError(f"{function}'s activation is one of {tuple(hopper.ACTIVATIONS)}, not {activation!r}")
    if given["up"] is None and given["up_bias"] is not None:
        raise ValueError(f"{function} takes up_bias only with up")


def _has_plain_shapes(given: dict[str, Any]) -> bool:
    """PyTorch has the rules, and the messages, for all others: broadcasting, autocast, wrong shapes."""
    a = given["a"]
    b = given["b"]
    if not (a.is_cuda and a.ndim >= 1 and b.ndim in (2, max(2, a.ndim))):
        return False
    matrix = (*a.shape[: b.ndim - 2], a.shape[-1], b.shape[-1])
    row = (b.shape[-1],)
    shapes = {"a": a.shape, "b": matrix, "bias": row, "up": matrix, "up_bias": row, "residual": (*a.shape[:-1], *row)}
    return not (torch.is_autocast_enabled("cuda") or is_transformed()) and all(
        (tensor.shape, tensor.device, tensor.layout) == (shapes[name], a.device, torch.strided)
        for name, tensor in given.items()
        if tensor is not None
    )


def _is_plain_product(given: dict[str, Any]) -> bool:
    """Only the FP32 kernels take a batch of `b`."""
    dtype = given["a"].dtype
    has_kernel = dtype == torch.float32 or (dtype in HALVES and given["b"].ndim == 2)
    return has_kernel and _has_plain_shapes(given) and all(x is None or x.dtype == dtype for x in given.values())


def _is_large(a: Tensor, b: Tensor) -> bool:
    return a.numel() * b.shape[-1] >= _SPLIT_TERMS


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
    if _is_large(a, b) and hopper.has_hopper(a) and not allows_tf32():
        return split.matmul(a, b, bias=bias, activation=activation, up=up, up_bias=up_bias, residual=residual)
    return _unfused(a, b, bias, activation, up, up_bias, residual)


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
    return a.new_empty((*a.shape[:-1], b.shape[-1]))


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
        of_a = matmul(gradient, b.mT) if needs[0] else None
        if b.ndim == 2:
            a, gradient = (torch.atleast_2d(x).flatten(0, -2) for x in (a, gradient))
        of_b = matmul(a.mT, gradient) if needs[1] else None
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


def _in_fp32(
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
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    wide_up = None if up is None else up.float()
    stages = (bias, factor, scale, shift, activation, wide_up, up_bias, residual, residual_first)
    return _with_stages(a.float(), b.float(), *stages).to(dtype)


def _split(*arguments: Any) -> Tensor:
    return split.matmul(**dict(zip(inspect.signature(_in_fp32).parameters, arguments, strict=True)))


def _projections_in_fp32(
    a: Tensor, bs: Sequence[Tensor], biases: Sequence[Tensor | None], factors: Sequence[float | None]
) -> list[Tensor]:
    return _projections(a.float(), [b.float() for b in bs], biases, factors)


def _keeping(a: Tensor, bs: Sequence[Tensor], biases: Sequence[Tensor | None], activation: str) -> list[Tensor]:
    kept = _projections(a, bs, biases)
    return [math.prod(kept[1:], start=hopper.ACTIVATIONS[activation](kept[0])), *kept]


MATMUL = _Matmul("matmul", _unfused, fake=_matmul_shape, usual=_fused)
MATMUL_WITH_STAGES = Operator("matmul_with_stages", _with_stages)
LIBRARY_MATMUL = Operator("library_matmul", _residual_first)
PROJECTIONS = Operator("projections", _projections)
FP32_MATMUL = Operator("fp32_matmul", _in_fp32, usual=_split)
FP32_PROJECTIONS = Operator("fp32_projections", _projections_in_fp32)
KEEPING = Operator("keeping", _keeping)
SUMMED = Operator("summed_products", backward.plain_summed)
FP32_SUMS = Operator("fp32_sums", backward.plain_fp32_sums)
DERIVATIVE = Operator("matmul_with_derivative", backward.plain_derivative)
MATMUL_WITH_EPILOGUE = Operator("matmul_with_epilogue", _with_epilogue)
