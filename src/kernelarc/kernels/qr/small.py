"""Launches `small.cu`, for matrices of up to `MOST_ROWS` rows."""

import functools
import struct
from pathlib import Path

from torch import Tensor

from ...gpu.nvrtc import Kernel
from .layout import column_major

MOST_ROWS = 64
_JOB = struct.Struct("4P5q4i")
_ENOUGH_THREADS, _MOST_GROUPS = 1 << 17, 16  # to fill a GPU; for one part


@functools.cache
def _built(size: int, forms_q: bool, wide: bool) -> tuple[Kernel, int, int]:
    threads = max(size, 32)
    shared = threads // size * ((size + (size if wide or forms_q else 1)) * (size + 4) + size) * 4
    macros = {"SIZE": size, "FORMS_Q": forms_q, "WIDE": wide, "SHARED_BYTES": shared}
    return Kernel(Path(__file__).with_name("small.cu"), "factor_small", **macros), threads, shared


@functools.lru_cache(1024)
def _plan(batch: int, rows: int, columns: int, forms_q: bool) -> tuple[Kernel, tuple[int, int, int], tuple[int, int]]:
    """The kernel; its blocks, threads and shared memory; and a matrix's parts, and the groups of columns in each."""
    size = 1 << (max(rows, 8) - 1).bit_length()
    groups = (columns - 1) // size
    each = min(max(batch * columns // _ENOUGH_THREADS, 1), groups, _MOST_GROUPS)
    parts = -(-groups // each) if groups else 1
    kernel, threads, shared = _built(size, forms_q, groups > 0)
    return kernel, (-(-batch * parts * size // threads), threads, shared), (parts, each)


def factor(matrices: Tensor, q: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """As `geqrf`. Also fills `q` with the first columns of Q."""
    batch, rows, columns = matrices.shape
    factors, tau = column_major(matrices, rows, columns), matrices.new_empty(batch, min(rows, columns))
    kernel, launch, parts = _plan(batch, rows, columns, q is not None)
    q_address, q_columns = (0, 0) if q is None else (q.data_ptr(), q.shape[2])
    addresses = matrices.data_ptr(), factors.data_ptr(), tau.data_ptr(), q_address
    job = _JOB.pack(*addresses, *matrices.stride(), batch, columns, rows, q_columns, *parts)
    kernel.launch_struct(matrices.get_device(), *launch, job)
    return factors, tau
