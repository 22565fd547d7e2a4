"""Launches `small.cu`, for matrices of up to `MOST_ROWS` rows."""

import functools
import struct
from pathlib import Path

from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from .layout import column_major

MOST_ROWS = 64
_JOB = struct.Struct("4P5q4i")
_ENOUGH_THREADS = 1 << 17  # to fill a GPU
_MOST_GROUPS = 16  # for one part


@functools.cache
def _built(size: int, lanes: int, forms_q: bool, wide: bool) -> tuple[Kernel, int, int]:
    threads = max(lanes, 32)
    shared = threads // lanes * ((lanes + (lanes if wide or forms_q else 1)) * (size + 4) + lanes) * 4
    macros = {"SIZE": size, "LANES": lanes, "FORMS_Q": forms_q, "WIDE": wide, "SHARED_BYTES": shared}
    return Kernel(Path(__file__).with_name("small.cu"), "factor_small", **macros), threads, shared


@functools.lru_cache(1024)
def _plan(batch: int, rows: int, columns: int, q_columns: int) -> tuple[Kernel, tuple[int, int, int], tuple[int, int]]:
    """The kernel; its blocks, threads and shared memory; and a matrix's parts, and the groups of columns in each."""
    size = 1 << (max(rows, 8) - 1).bit_length()
    lanes = min(1 << (max(columns, q_columns, 4) - 1).bit_length(), size)
    groups = (columns - 1) // size
    each = min(max(batch * columns // _ENOUGH_THREADS, 1), groups, _MOST_GROUPS)
    parts = -(-groups // each) if groups else 1
    kernel, threads, shared = _built(size, lanes, q_columns > 0, groups > 0)
    return kernel, (-(-batch * parts * lanes // threads), threads, shared), (parts, each)


def factor(matrices: Tensor, q: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """As `geqrf`. Also fills `q` with the first columns of Q."""
    batch, rows, columns = matrices.shape
    factors = column_major(matrices, rows, columns)
    tau = matrices.new_empty(batch, min(rows, columns))
    q_address, q_columns = (0, 0) if q is None else (q.data_ptr(), q.shape[2])
    kernel, launch, parts = _plan(batch, rows, columns, q_columns)
    addresses = matrices.data_ptr(), factors.data_ptr(), tau.data_ptr(), q_address
    job = _JOB.pack(*addresses, *matrices.stride(), batch, columns, rows, q_columns, *parts)
    kernel.launch_struct(matrices.get_device(), *launch, job)
    return factors, tau
