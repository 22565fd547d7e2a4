"""`torch.geqrf` and `torch.linalg.qr` for FP32 on Hopper: chooses a kernel by the size of the matrices."""

import contextlib
import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...runtime.torch_compat.core import current_device
from . import huge, medium, narrow, not_finite, small, stacked, strips, tall
from .layout import column_major
from .tuning import MOST_ROWS, Knobs, knobs_for, narrow_columns

_ALREADY_THERE = contextlib.nullcontext()


@functools.cache
def _is_hopper(index: int) -> bool:
    return torch.cuda.get_device_capability(index) == (9, 0)


def may_run(matrices: Tensor) -> bool:
    """Returns whether the device type and dtype suit the kernels, which is all that a fake tensor can tell."""
    return matrices.is_cuda and matrices.dtype == torch.float32


def _runs(matrices: Tensor) -> bool:
    return may_run(matrices) and _is_hopper(matrices.get_device()) and matrices.numel() > 0


def _is_current(matrices: Tensor) -> bool:
    return not matrices.is_cuda or matrices.get_device() == current_device()


def _on_device_of(matrices: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Switches device only if needed, because even a no-op switch takes as long as the smallest kernels."""
    return _ALREADY_THERE if _is_current(matrices) else torch.cuda.device(matrices.device)


def _flat(matrices: Tensor) -> Tensor:
    if matrices.is_neg():  # such a view keeps its sign outside its memory
        matrices = matrices.resolve_neg()
    return matrices if matrices.ndim == 3 else matrices.reshape(-1, *matrices.shape[-2:])


def _batched_as(matrices: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    if matrices.ndim == 3:
        return first, second
    batch = matrices.shape[:-2]
    return first.view((*batch, *first.shape[1:])), second.view((*batch, *second.shape[1:]))


def _kernel_for(batch: int, rows: int, columns: int, knobs: Knobs) -> ModuleType:
    is_narrow = columns <= min(rows, narrow.WIDEST)
    if knobs.mapping == "narrow" and is_narrow:
        return narrow
    if knobs.mapping != "strips" and rows <= small.MOST_ROWS:
        return small
    if knobs.mapping != "strips" and columns >= medium.FEWEST_COLUMNS and max(rows, columns) <= medium.LONGEST_SIDE:
        return medium
    if knobs.mapping != "strips" and is_narrow:
        is_thin = columns <= narrow_columns(rows)
        if (is_thin or rows > MOST_ROWS) and stacked.suits(batch, rows, columns):
            return stacked
        if is_thin:
            return narrow
    if rows <= MOST_ROWS:
        return strips
    return tall if columns <= tall.WIDEST else huge


def _factor(matrices: Tensor, knobs: Knobs) -> tuple[Tensor, Tensor]:
    batch, rows, columns = matrices.shape
    kernel = _kernel_for(batch, rows, columns, knobs)
    if kernel in (small, medium, stacked):
        return kernel.factor(matrices)  # type: ignore[no-any-return]
    if kernel is not narrow:
        return kernel.geqrf(matrices, knobs)  # type: ignore[no-any-return]
    if narrow.holds(rows, columns, forms_q=False):
        return narrow.factor(matrices)
    factors, tau = _factor(narrow.shortened(matrices), knobs)
    return narrow.lengthened(factors, matrices), tau


def _q_and_r(matrices: Tensor, kept: int, knobs: Knobs) -> tuple[Tensor, Tensor]:
    """Returns the first `kept` columns of Q, and as many rows of R."""
    batch, rows, columns = matrices.shape
    kernel = _kernel_for(batch, rows, columns, knobs)
    if kernel is small:
        q = column_major(matrices, rows, kept)
        return q, _top(small.factor(matrices, q)[0], kept)
    if kernel is medium or (kernel is stacked and kept == columns):
        q = column_major(matrices, rows, kept)
        return q, _upper(kernel.factor(matrices, q)[0], kept)
    if kernel is narrow and kept == columns:
        if narrow.holds(rows, columns, forms_q=True):
            q = column_major(matrices, rows, columns)
            return q, _upper(narrow.factor(matrices, q)[0], kept)
        q, r = _q_and_r(narrow.shortened(matrices), columns, knobs)
        return narrow.lengthened(q, matrices), r
    if rows <= MOST_ROWS:
        q, r = strips.qr(matrices, kept, knobs)
        return q, _top(r, kept)
    if kernel is tall and kept == columns:
        q, r = tall.qr(matrices, knobs)
        return q, _top(r, kept)
    factors, tau = _factor(matrices, knobs)
    return huge.form_q(factors, tau, kept), _upper(factors, kept)


def geqrf(matrices: Tensor, **knobs: Any) -> tuple[Tensor, Tensor]:
    if not _runs(matrices):
        return torch.geqrf(matrices)
    if matrices.ndim == 3 and not matrices.is_neg() and _is_current(matrices):  # the usual case, in fewer calls
        return _factor(matrices, knobs_for(matrices.shape, **knobs))
    with _on_device_of(matrices):
        flat = _flat(matrices)
        return _batched_as(matrices, *_factor(flat, knobs_for(flat.shape, **knobs)))


def qr(matrices: Tensor, mode: str = "reduced", **knobs: Any) -> tuple[Tensor, Tensor]:
    if not _runs(matrices):
        return torch.linalg.qr(matrices, mode)  # type: ignore[no-any-return]
    rows, columns = matrices.shape[-2:]
    kept = rows if mode == "complete" else min(rows, columns)
    if mode == "r":
        return matrices.new_empty(0), _upper(geqrf(matrices, **knobs)[0], kept)
    with _on_device_of(matrices):
        flat = _flat(matrices)
        return _batched_as(matrices, *_q_and_r(flat, kept, knobs_for(flat.shape, **knobs)))


def exact_geqrf(matrices: Tensor, **knobs: Any) -> tuple[Tensor, Tensor]:
    """Runs `geqrf` and one more launch, so that the result is finite wherever LAPACK's is."""
    factors, tau = geqrf(matrices, **knobs)
    if _runs(matrices):
        with _on_device_of(matrices):
            not_finite.mend_factors(matrices, factors, tau)
    return factors, tau


def exact_qr(matrices: Tensor, mode: str = "reduced", **knobs: Any) -> tuple[Tensor, Tensor]:
    """Runs `qr` and one more launch, so that the result is finite wherever LAPACK's is."""
    q, r = qr(matrices, mode, **knobs)
    if _runs(matrices):
        with _on_device_of(matrices):
            not_finite.mend_q_and_r(matrices, q, r)
    return q, r


def _top(factors: Tensor, rows: int) -> Tensor:
    return factors if rows == factors.shape[-2] else factors[..., :rows, :].mT.contiguous().mT


def _upper(factors: Tensor, rows: int) -> Tensor:
    return _top(factors, rows).mT.tril_().mT
