"""`geqrf` and `qr`."""

from typing import Any

import torch
from torch import Tensor

from kernelarc.kernels.qr import householder
from kernelarc.kernels.qr.gradient import qr_gradient
from kernelarc.kernels.qr.tuning import PRECISIONS
from kernelarc.ops.dispatch import HALVES, is_watched
from kernelarc.ops.operators import Operator
from kernelarc.runtime.torch_compat.core import is_transformed

_MODES = ("reduced", "complete", "r")


def geqrf(A: Tensor, precision: str = "fp32") -> tuple[Tensor, Tensor]:
    """As `torch.geqrf`. FP16 and BF16 are computed in FP32, and the results rounded."""
    _check("geqrf", A, precision)
    if A.dtype in HALVES:
        factors, tau = (result.to(A.dtype) for result in geqrf(A.float(), precision))
    elif _is_for_torch(A):
        return torch.geqrf(A)
    elif is_watched(A):
        factors, tau = GEQRF(A, precision)
    else:
        factors, tau = householder.geqrf(A, precision=precision)
    return torch.return_types.geqrf((factors, tau))


def qr(A: Tensor, mode: str = "reduced", precision: str = "fp32") -> tuple[Tensor, Tensor]:
    """As `torch.linalg.qr`, with its gradients. FP16 and BF16 are computed in FP32, and the results rounded."""
    _check("qr", A, precision)
    if mode not in _MODES:
        raise ValueError(f"qr's mode is one of {_MODES}, not {mode!r}")
    if A.dtype in HALVES:
        q, r = (result.to(A.dtype) for result in qr(A.float(), mode, precision))
    elif _is_for_torch(A):
        return torch.linalg.qr(A, mode)  # type: ignore[no-any-return]
    elif is_watched(A):
        q, r = QR(A, mode, precision)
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
    return not householder.may_run(A) or A.layout != torch.strided or is_transformed()


def _column_major(A: Tensor, rows: int, columns: int) -> Tensor:
    return A.new_empty((*A.shape[:-2], columns, rows)).mT


def _plain_geqrf(matrices: Tensor, precision: str = "fp32") -> tuple[Tensor, Tensor]:
    factors, tau = torch.geqrf(matrices)
    return factors, tau


def _usual_geqrf(matrices: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    factors, tau = householder.geqrf(matrices, precision=precision)
    return factors, tau


def _geqrf_shapes(A: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    *batch, rows, columns = A.shape
    return _column_major(A, rows, columns), A.new_empty((*batch, torch.sym_min(rows, columns)))


def _plain_qr(matrices: Tensor, mode: str = "reduced", precision: str = "fp32") -> tuple[Tensor, Tensor]:
    q, r = torch.linalg.qr(matrices, mode)
    return q, r


def _usual_qr(matrices: Tensor, mode: str, precision: str) -> tuple[Tensor, Tensor]:
    q, r = householder.qr(matrices, mode, precision=precision)
    return q, r


def _qr_shapes(A: Tensor, mode: str, precision: str) -> tuple[Tensor, Tensor]:
    rows, columns = A.shape[-2:]
    kept = rows if mode == "complete" else torch.sym_min(rows, columns)
    return A.new_empty(0) if mode == "r" else _column_major(A, rows, kept), _column_major(A, kept, columns)


class _Qr(Operator):
    """Its gradient comes from its results, with no second factorisation."""

    def remember(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        A, mode = inputs[:2]
        ctx.has_gradient = mode == "reduced" or (mode == "complete" and A.shape[-2] <= A.shape[-1])
        ctx.save_for_backward(*output)

    def backward(self, ctx: Any, *cotangents: Any) -> Any:
        if not ctx.has_gradient:
            raise RuntimeError("qr has no gradient in mode 'r', nor in mode 'complete' on tall matrices: use 'reduced'")
        return qr_gradient(*ctx.saved_tensors, *cotangents), *(None for _ in ctx.needs_input_grad[1:])


GEQRF = Operator("geqrf", _plain_geqrf, fake=_geqrf_shapes, usual=_usual_geqrf)
QR = _Qr("qr", _plain_qr, fake=_qr_shapes, usual=_usual_qr)
