"""Matrices with more rows than a cluster holds, and any number of columns: tall panels, and library products.

The updates are in FP64. Hopper's tensor cores make that as quick as FP32, and no precision flag can loosen it.
"""

import torch
from torch import Tensor

from . import strips, tall
from .layout import ceil_div, column_major
from .tuning import MOST_ROWS, WIDTH, Knobs, tiles_for


def _width(columns: int, parts: int) -> int:
    """Returns the width of one part, narrow enough that its FP64 copies stay within twice the input's size."""
    return min(tiles_for(ceil_div(columns, parts)) * WIDTH, tall.WIDEST)


def _compact(factors: Tensor, tau: Tensor, first: int, width: int) -> tuple[Tensor, Tensor]:
    """Returns the compact WY form, V and T, of the reflectors from `first` on.

    T is the inverse of I + diag(tau) triu(V'V, 1), times diag(tau).
    """
    tau = tau[:, first : first + width].double()
    v = factors[:, first:, first : first + tau.shape[1]].to(torch.float64, copy=True).tril_(-1)
    v.diagonal(dim1=1, dim2=2).fill_(1)
    overlaps = tau[..., None] * (v.mT @ v)
    return v, torch.linalg.solve_triangular(overlaps, tau.diag_embed(), upper=True, unitriangular=True)


def _reflect(v: Tensor, t: Tensor, target: Tensor, width: int) -> None:
    for block in target.split(width, dim=2):
        wide = block.double()
        block.copy_(wide.baddbmm_(v, t @ (v.mT @ wide), alpha=-1))
        del wide  # before the next one is made


def _write_product(target: Tensor, left: Tensor, right: Tensor, height: int) -> None:
    """Writes `left @ right`, in FP32 if flags allow: for a complete Q, an FP64 copy would take most of the time."""
    if torch.backends.cuda.matmul.fp32_precision in ("none", "ieee") and target.is_contiguous():
        torch.bmm(left.to(target.dtype), right.to(target.dtype), out=target)
        return
    for block, rows in zip(target.split(height, dim=1), left.split(height, dim=1), strict=True):
        block.copy_(rows @ right)


def geqrf(matrices: Tensor, knobs: Knobs) -> tuple[Tensor, Tensor]:
    batch, rows, columns = matrices.shape
    factors = column_major(matrices, rows, columns).copy_(matrices)
    tau = matrices.new_empty(batch, min(rows, columns))
    width = _width(columns, 4)
    piece = _width(columns, 8)
    for first in range(0, columns, width):
        rest = factors[:, first:, first:]
        end = first + width
        if rows - first <= MOST_ROWS:
            rest[:], tau[:, first:] = strips.geqrf(rest, knobs)
            break
        panel = rest[:, :, :width]
        panel[:], tau[:, first:end] = tall.geqrf(panel, knobs)
        for part in range(0, panel.shape[2], piece):
            v, t = _compact(panel, tau[:, first:end], part, piece)
            _reflect(v, t.mT, rest[:, part:, width:], piece)
            del v
    return factors, tau


def form_q(factors: Tensor, tau: Tensor, columns: int) -> Tensor:
    q = column_major(factors, factors.shape[1], columns)
    piece = _width(columns, 8)
    *earlier, last = range(0, tau.shape[1], piece)
    q[:, :last] = 0
    q[:, :, :last] = 0
    v, t = _compact(factors, tau, last, piece)  # these act on the identity, which need not be read
    _write_product(q.mT[:, last:, last:], v[:, : columns - last] @ -t.mT, v.mT, piece)
    q.diagonal(dim1=1, dim2=2).add_(1)
    del v
    for first in reversed(earlier):
        _reflect(*_compact(factors, tau, first, piece), q[:, first:, first:], piece)
    return q
