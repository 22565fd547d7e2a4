"""Matrices with more rows than a cluster holds, and any number of columns: tall panels, and library products.

The products are in FP64. Hopper's tensor cores make that as quick as FP32, and no precision flag can loosen it.
"""

import torch
from torch import Tensor

from . import strips, tall
from .layout import column_major
from .tuning import MOST_ROWS, WIDTH, Knobs, tiles_for


def _width(columns: int, parts: int) -> int:
    """Of a piece of the matrix: narrow enough that its copies keep the workspace within twice the input."""
    return min(tiles_for(-(-columns // parts)) * WIDTH, tall.WIDEST)


def _reflect(panel: Tensor, tau: Tensor, target: Tensor, width: int, *, transposed: bool) -> None:
    """target = Q target or Q' target. T is the inverse of I + diag(tau) triu(V'V, 1), times diag(tau)."""
    firsts = range(0, tau.shape[1], width)
    for first in firsts if transposed else reversed(firsts):
        scales = tau[:, first : first + width].double()
        v = panel[:, first:, first : first + scales.shape[1]].to(torch.float64, copy=True).tril_(-1)
        v.diagonal(dim1=1, dim2=2).fill_(1)
        overlaps = scales[..., None] * (v.mT @ v)
        t = torch.linalg.solve_triangular(overlaps, scales.diag_embed(), upper=True, unitriangular=True)
        for block in target[:, first:, 0 if transposed else first :].split(width, dim=2):
            wide = block.double()
            block.copy_(wide.baddbmm_(v, (t.mT if transposed else t) @ (v.mT @ wide), alpha=-1))


def geqrf(matrices: Tensor, knobs: Knobs) -> tuple[Tensor, Tensor]:
    batch, rows, columns = matrices.shape
    factors, tau = column_major(matrices, rows, columns).copy_(matrices), matrices.new_empty(batch, min(rows, columns))
    width = _width(columns, 4)
    for first in range(0, columns, width):
        rest, end = factors[:, first:, first:], first + width
        if rows - first <= MOST_ROWS:
            rest[:], tau[:, first:] = strips.geqrf(rest, knobs)
            break
        panel = rest[:, :, :width]
        panel[:], tau[:, first:end] = tall.geqrf(panel, knobs)
        _reflect(panel, tau[:, first:end], rest[:, :, width:], _width(columns, 8), transposed=True)
    return factors, tau


def form_q(factors: Tensor, tau: Tensor, columns: int) -> Tensor:
    q = column_major(factors, factors.shape[1], columns).zero_()
    q.diagonal(dim1=1, dim2=2).fill_(1)
    _reflect(factors, tau, q, _width(columns, 8), transposed=False)
    return q
