"""Launches `substitution.cu`, for FP32 matrices of up to `MOST_ROWS` rows."""

import functools
import math
import struct
from pathlib import Path

import triton
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel

MOST_ROWS = 64
_JOB = struct.Struct("3P2i")


@functools.cache
def _built(size: int, threads: int, in_place: bool) -> Kernel:
    path = Path(__file__).with_name("substitution.cu")
    return Kernel(path, "substitute", SIZE=size, THREADS=threads, IN_PLACE=in_place)


def substitute(matrices: Tensor, right: Tensor | None = None) -> Tensor:
    """Solves `(I + tril(matrices, -1)) @ result = right`, for batches of one shape.

    Without `right`, each row in turn gains `row[:i] @ result[:i, :i]` in its first i columns. If the matrices are
    strictly lower triangles, that gives `inverse(I - matrices) - I`.
    """
    matrices = matrices.contiguous()
    source = matrices if right is None else right.contiguous()
    *batch, size, columns = source.shape
    out = source.new_empty(source.shape)
    threads = 64 if columns <= 64 else 128
    blocks = triton.cdiv(columns, threads)
    job = _JOB.pack(matrices.data_ptr(), source.data_ptr(), out.data_ptr(), columns, blocks)
    _built(size, threads, right is None)(math.prod(batch) * blocks, threads, job)
    return out
