"""Launches `narrow.cu`, for matrices of up to `WIDEST` columns and at least as many rows."""

import functools
import struct
from pathlib import Path

from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from .layout import column_major, shared_pitch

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
    """Its threads, its bytes of shared memory, and the pitch of a column there."""
    warps = min(max(1 if is_crowded else columns, -(-height * columns // 1024)), 32)  # each repeats part of a step
    pitch = shared_pitch(height)
    return 32 * warps, 4 * (4 * columns + pitch * (columns + forms_q * min(warps, columns))), pitch


def holds(rows: int, columns: int, *, forms_q: bool) -> bool:
    return rows <= _MOST_ROWS and _block(rows, columns, forms_q, False)[1] <= _SHARED_BYTES


def _launch(name: str, matrices: Tensor, factors: Tensor, tau: Tensor | None, q: Tensor | None) -> None:
    batch, rows, columns = matrices.shape
    height, chunks = (rows, 1) if tau is not None else (_CHUNK_ROWS, factors.shape[1] // columns - 1)
    threads, shared, pitch = _block(height, columns, q is not None, batch * chunks > _CROWD)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (matrices, factors, tau, q)]
    job = _JOB.pack(*addresses, *matrices.stride(), rows, columns, height, chunks, pitch)
    _built(name).launch_struct(matrices.get_device(), batch * chunks, threads, shared, job)


def factor(matrices: Tensor, q: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """As `geqrf`, for what a block `holds`. Also fills `q` with the reduced Q."""
    batch, rows, columns = matrices.shape
    factors = column_major(matrices, rows, columns)
    tau = matrices.new_empty(batch, columns)
    _launch("factor_narrow", matrices, factors, tau, q)
    return factors, tau


def shortened(matrices: Tensor) -> Tensor:
    _, rows, columns = matrices.shape
    chunks = -(-(rows - columns) // _CHUNK_ROWS)
    short = column_major(matrices, (chunks + 1) * columns, columns)
    _launch("shorten", matrices, short, None, None)
    return short


def lengthened(short: Tensor, matrices: Tensor) -> Tensor:
    """`short` is column-major."""
    long = column_major(matrices, *matrices.shape[1:])
    _launch("lengthen", matrices, short, None, long)
    return long
