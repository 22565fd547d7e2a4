"""Launches `small.cu`, for matrices of up to `MOST_ROWS` rows."""

import functools
import struct
from pathlib import Path
from typing import NamedTuple

import triton
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from .layout import ceil_div, column_major

MOST_ROWS = 64
_JOB = struct.Struct("4P5q4i")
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


class _Plan(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    parts: int  # of one matrix
    groups_per_part: int  # of columns


@functools.lru_cache(1024)
def _plan(batch: int, rows: int, columns: int, q_columns: int) -> _Plan:
    size = triton.next_power_of_2(max(rows, 8))
    lanes = min(triton.next_power_of_2(max(columns, q_columns, 4)), size)
    groups = (columns - 1) // size
    groups_per_part = min(max(batch * columns // _ENOUGH_THREADS, 1), groups, _MOST_GROUPS)
    parts = ceil_div(groups, groups_per_part) if groups else 1
    kernel, threads, shared = _built(size, lanes, q_columns > 0, groups > 0)
    return _Plan(kernel, ceil_div(batch * parts * lanes, threads), threads, shared, parts, groups_per_part)


def factor(matrices: Tensor, q: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the results of `geqrf`, and fills `q` with the first columns of Q."""
    batch, rows, columns = matrices.shape
    factors = column_major(matrices, rows, columns)
    tau = matrices.new_empty(batch, min(rows, columns))
    q_address = 0 if q is None else q.data_ptr()
    q_columns = 0 if q is None else q.shape[2]
    plan = _plan(batch, rows, columns, q_columns)
    addresses = matrices.data_ptr(), factors.data_ptr(), tau.data_ptr(), q_address
    job = _JOB.pack(*addresses, *matrices.stride(), batch, columns, rows, q_columns, plan.parts, plan.groups_per_part)
    plan.kernel.launch_struct(matrices.get_device(), plan.blocks, plan.threads, plan.shared_bytes, job)
    return factors, tau
