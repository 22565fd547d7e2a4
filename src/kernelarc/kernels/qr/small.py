"""Launches `small.cu`, for matrices of up to `MOST_ROWS` rows."""

import ctypes
import functools
import struct
import threading
from pathlib import Path

import triton
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from .layout import ceil_div, empty_results

MOST_ROWS = 64
_JOB = struct.Struct("4P5q4i")
_ADDRESSES = struct.Struct("4P")  # with which the job begins
_ENOUGH_THREADS = 1 << 17  # to fill a GPU
_MOST_GROUPS = 16  # for one part


@functools.cache
def _built(size: int, lanes: int, forms_q: bool, wide: bool) -> tuple[Kernel, int, int]:
    """Returns the kernel, its threads and its bytes of shared memory."""
    threads = max(lanes, 32)
    reflectors = lanes if wide or forms_q else 1
    floats_per_matrix = (lanes + reflectors) * (size + 4) + lanes
    shared = threads // lanes * floats_per_matrix * 4
    macros = {"SIZE": size, "LANES": lanes, "FORMS_Q": forms_q, "WIDE": wide, "SHARED_BYTES": shared}
    return Kernel(Path(__file__).with_name("small.cu"), "factor_small", **macros), threads, shared


class _Launcher:
    """For one shape, and for one thread, since a call writes its addresses into the job that it keeps."""

    def __init__(self, shape: tuple[int, ...], strides: tuple[int, ...], q_columns: int) -> None:
        batch, rows, columns = shape
        size = triton.next_power_of_2(max(rows, 8))
        lanes = min(triton.next_power_of_2(max(columns, q_columns, 4)), size)
        groups = (columns - 1) // size
        groups_per_part = min(max(batch * columns // _ENOUGH_THREADS, 1), groups, _MOST_GROUPS)
        parts = ceil_div(groups, groups_per_part) if groups else 1
        kernel, threads, shared = _built(size, lanes, q_columns > 0, groups > 0)
        job = _JOB.pack(0, 0, 0, 0, *strides, batch, columns, rows, q_columns, parts, groups_per_part)
        self.job = ctypes.create_string_buffer(job, len(job))
        self.launch = kernel.early_launcher(ceil_div(batch * parts * lanes, threads), threads, shared, self.job)


@functools.lru_cache(1024)
def _launcher(thread: int, device: int, shape: tuple[int, ...], strides: tuple[int, ...], q_columns: int) -> _Launcher:
    return _Launcher(shape, strides, q_columns)


def factor(matrices: Tensor, q: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the results of `geqrf`. Given `q`, it writes Q's first columns there, and zeros for the reflectors."""
    factors, tau = empty_results(matrices)
    q_address = 0 if q is None else q.data_ptr()
    q_columns = 0 if q is None else q.shape[2]
    launcher = _launcher(threading.get_ident(), matrices.get_device(), matrices.shape, matrices.stride(), q_columns)
    _ADDRESSES.pack_into(launcher.job, 0, matrices.data_ptr(), factors.data_ptr(), tau.data_ptr(), q_address)
    launcher.launch()
    return factors, tau
