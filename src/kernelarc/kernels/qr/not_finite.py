"""Factors a matrix again, a column at a time, if its result is not finite.

A panel's Gram matrix mixes its columns, so a NaN in one spoils those before it, which LAPACK leaves finite.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS = 128
_COLUMNS = 32


@triton.jit
def _is_spoilt(
    r: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    steps: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Returns whether R's first row or diagonal is not finite. Every column and reflector affects those."""
    total = tl.zeros([ROWS], tl.float32)
    for first in range(0, columns, ROWS):
        column = first + tl.arange(0, ROWS).to(tl.int64)
        total += 0 * tl.load(r + column * column_stride, column < columns, other=0)
        total += 0 * tl.load(r + column * (row_stride + column_stride), column < steps, other=0)
    return tl.sum(total) != 0


@triton.jit
def _make_reflector(column: tl.tensor, step: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Turns a column into a reflector in place, as LAPACK's `larfg` does, and returns tau."""
    squares = tl.zeros([ROWS], tl.float64)
    for first in range(step + 1, rows, ROWS):
        row = first + tl.arange(0, ROWS)
        below = tl.load(column + row, row < rows, other=0).to(tl.float64)
        squares += below * below
    rest = tl.sum(squares)
    alpha = tl.load(column + step).to(tl.float64)
    norm = tl.sqrt(alpha * alpha + rest)
    beta = tl.where(alpha < 0, norm, -norm)
    tl.debug_barrier()
    if rest != 0:
        for first in range(step + 1, rows, ROWS):
            row = first + tl.arange(0, ROWS)
            tl.store(column + row, tl.load(column + row, row < rows, other=0) / (alpha - beta), row < rows)
        tl.store(column + step, beta)
    tl.debug_barrier()
    return tl.where(rest != 0, (beta - alpha) / beta, 0).to(tl.float32)


@triton.jit
def _reflect(
    matrix: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    reflector: tl.tensor,
    tau: tl.tensor,
    step: tl.tensor,
    rows: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Applies one reflector to the columns from `start` on, in a column-major matrix."""
    if tau != 0:
        for left in range(start, columns, COLUMNS):
            column = left + tl.arange(0, COLUMNS).to(tl.int64)[None, :]
            projection = tl.zeros([COLUMNS], tl.float64)
            for first in range(step, rows, ROWS):
                row = first + tl.arange(0, ROWS)[:, None]
                v = tl.where(row == step, 1, tl.load(reflector + row, row < rows, other=0))
                tile = tl.load(matrix + column * rows + row, (row < rows) & (column < columns), other=0)
                projection += tl.sum(v * tile.to(tl.float64), 0)
            tl.debug_barrier()
            for first in range(step, rows, ROWS):
                row = first + tl.arange(0, ROWS)[:, None]
                v = tl.where(row == step, 1, tl.load(reflector + row, row < rows, other=0))
                inside = (row < rows) & (column < columns)
                tile = tl.load(matrix + column * rows + row, inside, other=0)
                tl.store(matrix + column * rows + row, tile - tau * projection[None, :] * v, inside)
    tl.debug_barrier()


@triton.jit
def _refactor(
    source: tl.tensor,
    batch_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    factors: tl.tensor,
    taus: tl.tensor,
    q: tl.tensor,
    r: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    q_columns: tl.tensor,
    r_rows: tl.tensor,
    HAS_R: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Handles one matrix per block. All but `source` are column-major. Without `HAS_R`, `r` is the factors."""
    batch = tl.program_id(0).to(tl.int64)
    steps = tl.minimum(rows, columns)
    source += batch * batch_stride
    factors += batch * rows * columns
    taus += batch * steps
    q += batch * rows * q_columns
    r += batch * r_rows * columns
    if _is_spoilt(r, 1, r_rows, steps, columns, ROWS):
        tl.debug_barrier()
        for column in range(columns):
            wide = tl.cast(column, tl.int64)
            for first in range(0, rows, ROWS):
                row = first + tl.arange(0, ROWS).to(tl.int64)
                given = tl.load(source + row * row_stride + wide * column_stride, row < rows)
                tl.store(factors + wide * rows + row, given, row < rows)
                tl.store(q + wide * rows + row, (row == column).to(tl.float32), (row < rows) & (column < q_columns))
        for column in range(columns, q_columns):
            for first in range(0, rows, ROWS):
                row = first + tl.arange(0, ROWS).to(tl.int64)
                tl.store(q + tl.cast(column, tl.int64) * rows + row, (row == column).to(tl.float32), row < rows)
        tl.debug_barrier()
        for step in range(steps):
            reflector = factors + tl.cast(step, tl.int64) * rows
            tau = _make_reflector(reflector, step, rows, ROWS)
            tl.store(taus + step, tau)
            _reflect(factors, step + 1, columns, reflector, tau, step, rows, ROWS, COLUMNS)
        if HAS_R:
            for done in range(steps):
                last = steps - 1 - done
                reflector = factors + tl.cast(last, tl.int64) * rows
                _reflect(q, last, q_columns, reflector, tl.load(taus + last), last, rows, ROWS, COLUMNS)
            for column in range(columns):
                wide = tl.cast(column, tl.int64)
                for first in range(0, r_rows, ROWS):
                    row = first + tl.arange(0, ROWS).to(tl.int64)
                    upper = tl.load(factors + wide * rows + row, (row <= column) & (row < r_rows), other=0)
                    tl.store(r + wide * r_rows + row, upper, row < r_rows)


def _launch(matrices: Tensor, factors: Tensor, tau: Tensor, q: Tensor | None, r: Tensor) -> None:
    flat = matrices.reshape(-1, *matrices.shape[-2:])
    batch, rows, columns = flat.shape
    q_columns = 0 if q is None else q.shape[-1]
    arrays = (factors, tau, factors if q is None else q, r)
    sizes = (rows, columns, q_columns, r.shape[-2])
    _refactor[(batch,)](flat, *flat.stride(), *arrays, *sizes, r is not factors, _ROWS, _COLUMNS)


def mend_factors(matrices: Tensor, factors: Tensor, tau: Tensor) -> None:
    """Repairs the results of `geqrf` in place."""
    _launch(matrices, factors, tau, None, factors)


def mend_q_and_r(matrices: Tensor, q: Tensor, r: Tensor) -> None:
    """Repairs the results of `qr` in place. `q` is empty in mode "r"."""
    workspace = torch.empty(matrices.shape, dtype=torch.float32, device=matrices.device)
    tau = workspace.new_empty((*matrices.shape[:-2], min(matrices.shape[-2:])))
    _launch(matrices, workspace, tau, q if q.numel() else None, r)
