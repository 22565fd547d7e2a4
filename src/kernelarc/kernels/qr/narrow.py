"""Launches `narrow.cu`, for matrices of up to `WIDEST` columns and at least as many rows."""

import functools
import struct
from pathlib import Path

from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from .layout import ceil_div, column_major, shared_pitch

WIDEST = 64
_CHUNK_ROWS = 512
_SHARED_BYTES = 227 * 1024
_MOST_ROWS = 20_000  # for more, many blocks are worth three launches
_CROWD = 1024  # blocks that keep a GPU busy with few warps each
_JOB = struct.Struct("4P4q4i")


@functools.cache
def _built(name: str) -> Kernel:
    return Kernel(Path(__file__).with_name("narrow.cu"), name, SHARED_BYTES=_SHARED_BYTES)


@functools.lru_cache(1024)
def _block(height: int, columns: int, forms_q: bool, is_crowded: bool) -> tuple[int, int, int]:
    """Returns a block's threads, its bytes of shared memory, and the pitch of a column there."""
    fewest_warps = 1 if is_crowded else columns  # each warp repeats part of every step
    warps = min(max(fewest_warps, ceil_div(height * columns, 1024)), 32)
    q_columns = min(warps, columns) if forms_q else 0
    pitch = shared_pitch(height)
    return 32 * warps, 4 * (4 * columns + pitch * (columns + q_columns)), pitch


def holds(rows: int, columns: int, *, forms_q: bool) -> bool:
    """Returns whether one block can factor a whole matrix of this size."""
    return rows <= _MOST_ROWS and _block(rows, columns, forms_q, False)[1] <= _SHARED_BYTES


def _launch(name: str, matrices: Tensor, factors: Tensor, tau: Tensor | None, q: Tensor | None) -> None:
    batch, rows, columns = matrices.shape
    is_whole = tau is not None
    height = rows if is_whole else _CHUNK_ROWS
    chunks = 1 if is_whole else factors.shape[1] // columns - 1
    threads, shared, pitch = _block(height, columns, q is not None, batch * chunks > _CROWD)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (matrices, factors, tau, q)]
    job = _JOB.pack(*addresses, *matrices.stride(), rows, columns, height, chunks, pitch)
    _built(name).launch_struct(matrices.get_device(), batch * chunks, threads, shared, job)


def factor(matrices: Tensor, q: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the results of `geqrf` for matrices that fit one block, and fills `q` with the reduced Q."""
    batch, rows, columns = matrices.shape
    factors = column_major(matrices, rows, columns)
    tau = matrices.new_empty(batch, columns)
    _launch("factor_narrow", matrices, factors, tau, q)
    return factors, tau


def shortened(matrices: Tensor) -> Tensor:
    """Replaces each chunk of rows with its own R, as `tall.py` explains."""
    _, rows, columns = matrices.shape
    chunks = ceil_div(rows - columns, _CHUNK_ROWS)
    short = column_major(matrices, (chunks + 1) * columns, columns)
    _launch("shorten", matrices, short, None, None)
    return short


def lengthened(short: Tensor, matrices: Tensor) -> Tensor:
    """Turns the column-major reflectors or Q of the shortened matrices into those of `matrices`."""
    long = column_major(matrices, *matrices.shape[1:])
    _launch("lengthen", matrices, short, None, long)
    return long
