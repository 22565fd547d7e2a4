"""Launches `medium.cu`, for matrices of up to `LONGEST_SIDE` rows and columns."""

import functools
import struct
from pathlib import Path

from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from .layout import ceil_div, column_major, shared_pitch

LONGEST_SIDE = 128
FEWEST_COLUMNS = 25  # with fewer, much of the block would idle
_LANES = 8
_GROUPS = 32
_JOB = struct.Struct("4P3q3i4x")


@functools.cache
def _built(row_blocks: int, column_blocks: int) -> tuple[Kernel, int]:
    """Returns the kernel and its bytes of shared memory. A block here is `_GROUPS` rows or columns."""
    row_slots = row_blocks * _GROUPS // _LANES
    shared = 4 * _GROUPS * min(row_blocks, column_blocks) * (_LANES * shared_pitch(row_slots) + 4)
    macros = {"ROW_SLOTS": row_slots, "COLUMN_SLOTS": column_blocks, "SHARED_BYTES": shared}
    return Kernel(Path(__file__).with_name("medium.cu"), "factor_medium", **macros), shared


def factor(matrices: Tensor, q: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the results of `geqrf`, and fills `q` with the first columns of Q."""
    batch, rows, columns = matrices.shape
    factors = column_major(matrices, rows, columns)
    tau = matrices.new_empty(batch, min(rows, columns))
    q_address = 0 if q is None else q.data_ptr()
    q_columns = 0 if q is None else q.shape[2]
    kernel, shared = _built(ceil_div(rows, _GROUPS), ceil_div(max(columns, q_columns), _GROUPS))
    addresses = matrices.data_ptr(), factors.data_ptr(), tau.data_ptr(), q_address
    job = _JOB.pack(*addresses, *matrices.stride(), rows, columns, q_columns)
    kernel.launch_struct(matrices.get_device(), batch, _LANES * _GROUPS, shared, job)
    return factors, tau
