"""KernelArc's kernels as plain PyTorch functions. What a kernel does not cover goes to PyTorch."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kernelarc.kernels.gemm import hopper, split
from kernelarc.kernels.qr import householder
from kernelarc.kernels.qr.gradient import qr_gradient
from kernelarc.kernels.qr.tuning import PRECISIONS

__all__ = ["geqrf", "matmul", "qr"]

_HALVES = (torch.float16, torch.bfloat16)
_MODES = ("reduced", "complete", "r")
_SPLIT_SIDE, _SPLIT_TERMS = 128, 1 << 33  # below either, splitting FP32 operands costs more than it saves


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

    The activation is "relu", "gelu", "gelu_tanh" or "silu".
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
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return hopper.unfused(*operands, product=lambda x, y: _matmul(x, y, None, None, None, None, None))
    return _matmul(*operands) if any(map(_is_watched, tensors)) else _fused(*operands)


def _is_plain_product(given: dict[str, Any]) -> bool:
    """PyTorch has the rules, and the messages, for all others: broadcasting, promotion, autocast, wrong shapes."""
    a, b = given["a"], given["b"]
    if not (a.is_cuda and a.dtype in (*_HALVES, torch.float32) and a.ndim >= 1 and b.ndim == 2):
        return False
    matrix, row = (a.shape[-1], b.shape[1]), (b.shape[1],)
    shapes = {"a": a.shape, "b": matrix, "bias": row, "up": matrix, "up_bias": row, "residual": (*a.shape[:-1], *row)}
    return not (torch.is_autocast_enabled("cuda") or _is_transformed()) and all(
        (tensor.shape, tensor.dtype, tensor.device, tensor.layout) == (shapes[name], a.dtype, a.device, torch.strided)
        for name, tensor in given.items()
        if tensor is not None
    )


def _fused(
    a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, up: Tensor | None, up_bias: Tensor | None,
    residual: Tensor | None,
) -> Tensor:  # fmt: skip
    if a.dtype in _HALVES:
        return hopper.matmul(a, b, bias=bias, activation=activation, up=up, up_bias=up_bias, residual=residual)
    k, n = b.shape
    is_large = a.numel() * n >= _SPLIT_TERMS and min(a.numel() // k, n, k) >= _SPLIT_SIDE
    splits = is_large and hopper.has_hopper(a) and torch.backends.cuda.matmul.fp32_precision != "tf32"
    with torch.cuda.device(a.device):
        product = split.matmul if splits else torch.matmul
        return hopper.unfused(a, b, bias, activation, up, up_bias, residual, product).contiguous()


_matmul = torch.library.custom_op("kernelarc::matmul", _fused, mutates_args=())


@_matmul.register_fake
def _matmul_shape(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[1]))


def _remember_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _matmul_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Of the product alone: `matmul` leaves an epilogue that needs a gradient to PyTorch."""
    (a, b), needs = ctx.saved_tensors, ctx.needs_input_grad
    rows, gradient_rows = (torch.atleast_2d(x).flatten(0, -2) for x in (a, gradient))
    return matmul(gradient, b.T) if needs[0] else None, matmul(rows.T, gradient_rows) if needs[1] else None, *[None] * 5


_matmul.register_autograd(_matmul_backward, setup_context=_remember_operands)


def geqrf(A: Tensor, precision: str = "fp32") -> tuple[Tensor, Tensor]:
    """As `torch.geqrf`. FP16 and BF16 are computed in FP32, and the results rounded."""
    _check("geqrf", A, precision)
    if A.dtype in _HALVES:
        factors, tau = (result.to(A.dtype) for result in geqrf(A.float(), precision))
    elif _is_for_torch(A):
        return torch.geqrf(A)
    elif _is_watched(A):
        factors, tau = _geqrf(A, precision)
    else:
        factors, tau = householder.geqrf(A, precision=precision)
    return torch.return_types.geqrf((factors, tau))


def qr(A: Tensor, mode: str = "reduced", precision: str = "fp32") -> tuple[Tensor, Tensor]:
    """As `torch.linalg.qr`, with its gradients. FP16 and BF16 are computed in FP32, and the results rounded."""
    _check("qr", A, precision)
    if mode not in _MODES:
        raise ValueError(f"qr's mode is one of {_MODES}, not {mode!r}")
    if A.dtype in _HALVES:
        q, r = (result.to(A.dtype) for result in qr(A.float(), mode, precision))
    elif _is_for_torch(A):
        return torch.linalg.qr(A, mode)  # type: ignore[no-any-return]
    elif _is_watched(A):
        q, r = _qr(A, mode, precision)
    else:
        q, r = householder.qr(A, mode, precision=precision)
    return torch.return_types.linalg_qr((q, r))  # type: ignore[attr-defined,no-any-return]


def _check(name: str, A: Tensor, precision: str) -> None:
    if not isinstance(A, Tensor):
        raise TypeError(f"{name} takes a tensor, not a {type(A).__name__}")
    if A.ndim < 2:
        raise ValueError(f"{name} takes a tensor of at least 2 dimensions, not one of shape {tuple(A.shape)}")
    if precision not in PRECISIONS:
        raise ValueError(f"{name}'s precision is one of {PRECISIONS}, not {precision!r}")


def _is_for_torch(A: Tensor) -> bool:
    return not householder.may_run(A) or A.layout != torch.strided or _is_transformed()


def _is_transformed() -> bool:
    """By `torch.func` or forward-mode differentiation, for which PyTorch's operators have rules."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _is_watched(A: Tensor) -> bool:
    """By a compiler or by autograd. Only then is the dispatcher worth its time, which exceeds a small kernel's."""
    is_plain = type(A) in (Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()
    return not is_plain or (A.requires_grad and torch.is_grad_enabled()) or torch._C._len_torch_dispatch_stack() > 0


def _column_major(A: Tensor, rows: int, columns: int) -> Tensor:
    return A.new_empty((*A.shape[:-2], columns, rows)).mT


@torch.library.custom_op("kernelarc::geqrf", mutates_args=())
def _geqrf(A: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    factors, tau = householder.geqrf(A, precision=precision)
    return factors, tau


@_geqrf.register_fake
def _geqrf_shapes(A: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    *batch, rows, columns = A.shape
    return _column_major(A, rows, columns), A.new_empty((*batch, torch.sym_min(rows, columns)))


@torch.library.custom_op("kernelarc::qr", mutates_args=())
def _qr(A: Tensor, mode: str, precision: str) -> tuple[Tensor, Tensor]:
    q, r = householder.qr(A, mode, precision=precision)
    return q, r


@_qr.register_fake
def _qr_shapes(A: Tensor, mode: str, precision: str) -> tuple[Tensor, Tensor]:
    rows, columns = A.shape[-2:]
    kept = rows if mode == "complete" else torch.sym_min(rows, columns)
    return A.new_empty(0) if mode == "r" else _column_major(A, rows, kept), _column_major(A, kept, columns)


def _remember_qr(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    A, mode, _ = inputs
    ctx.has_gradient = mode == "reduced" or (mode == "complete" and A.shape[-2] <= A.shape[-1])
    ctx.save_for_backward(*output)


def _qr_backward(ctx: Any, q_gradient: Tensor, r_gradient: Tensor) -> tuple[Tensor, None, None]:
    if not ctx.has_gradient:
        raise RuntimeError("qr has no gradient in mode 'r', nor in mode 'complete' on tall matrices: use 'reduced'")
    q, r = ctx.saved_tensors
    return qr_gradient(q, r, q_gradient, r_gradient), None, None


_qr.register_autograd(_qr_backward, setup_context=_remember_qr)
