"""Launches `stacked.cu`, for a few tall matrices of few columns, whose time would otherwise go into launches."""

import functools
import struct
from pathlib import Path

from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from .layout import ceil_div, column_major, shared_pitch

_WIDEST = 64
_CLUSTER = 16
_SHARED_BYTES = 227 * 1024
_LEAST_ROWS = 2048  # for fewer, one block is as quick; and the first block must hold the whole diagonal
_MOST_MATRICES = 4  # that a GPU works on at once
_JOB = struct.Struct("4P3q4i")


@functools.cache
def _built() -> Kernel:
    macros = {"WIDEST": _WIDEST, "CLUSTER": _CLUSTER, "SHARED_BYTES": _SHARED_BYTES}
    return Kernel(Path(__file__).with_name("stacked.cu"), "factor_stacked", **macros)


@functools.lru_cache(1024)
def _block(rows: int, columns: int) -> tuple[int, int, int, int]:
    """Returns a block's threads, its bytes of shared memory, its rows, and the pitch of a column there."""
    height = ceil_div(rows, _CLUSTER)
    warps = min(max(columns, height * columns // 256), 32)
    pitch = shared_pitch(height)
    return 32 * warps, 4 * (2 * _WIDEST * (_CLUSTER + 1) + columns * (4 + pitch)), height, pitch


def suits(batch: int, rows: int, columns: int) -> bool:
    is_few_and_tall = batch <= _MOST_MATRICES and rows >= _LEAST_ROWS and columns <= _WIDEST
    return is_few_and_tall and _block(rows, columns)[1] <= _SHARED_BYTES


def factor(matrices: Tensor, q: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the results of `geqrf`, and fills `q` with the reduced Q."""
    batch, rows, columns = matrices.shape
    factors = column_major(matrices, rows, columns)
    tau = matrices.new_empty(batch, columns)
    threads, shared, height, pitch = _block(rows, columns)
    addresses = matrices.data_ptr(), factors.data_ptr(), tau.data_ptr(), 0 if q is None else q.data_ptr()
    job = _JOB.pack(*addresses, *matrices.stride(), rows, columns, height, pitch)
    _built().launch_struct(matrices.get_device(), batch * _CLUSTER, threads, shared, job)
    return factors, tau
