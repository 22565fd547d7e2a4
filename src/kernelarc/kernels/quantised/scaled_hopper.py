"""Launches scaled.cu, and chooses its tiling."""

import functools
import itertools
import math
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from ..cuda.hopper import multiprocessors
from ..gemm.launch import OTHERS, Launch, Operand
from ..gemm.tilings import Form, Tiling, is_possible

SCALED_ROWS = 128  # of b, and terms, that share a scale
_TILES = ((128, 256), (256, 128), (192, 128), (128, 128), (128, 64), (64, 128), (64, 64), (64, 32))
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
_STAYS_IN_L2 = 16 << 20
_BAND_ROWS = 2048


def _microseconds(tiling: Tiling, form: Form, m: int, n: int, k: int, processors: int) -> float:
    """Less what all tilings share."""
    rows, columns, turns = tiling.grid(m, (n,) * form.parts, form.gated)
    waves = -(-turns // (processors // tiling.cluster))
    area = tiling.block_m * tiling.block_n
    piece = tiling.piece_n(form)
    # Narrow instructions wait for shared memory, and with one warpgroup nothing hides the scaling.
    cycles = area / 32 * max(1, (64 + piece) / (1.6 * piece)) + 150 * (tiling.groups == 1)
    steps = -(-k * form.scaled // 128)
    exposed = 1 - tiling.held(form) / tiling.chunks(form)
    busiest = waves * (steps * max(cycles, 280) / 1600 + 0.7 + 0.5 * exposed * area / 32768)
    from_l2 = k * form.scaled * (m * columns + n * form.parts * max(rows, 1)) / 12e6
    return float((busiest**6 + from_l2**6) ** (1 / 6) + 0.2 * from_l2 + 1.5 * (tiling.cluster > 1))


@functools.lru_cache(256)
def ranked(form: Form, m: int, n: int, k: int, processors: int = 132) -> list[Tiling]:
    """Returns the tilings of one product, the most promising first."""
    found = []
    stays_in_l2 = k * form.scaled * n * form.parts <= _STAYS_IN_L2
    for (block_m, block_n), (down, across) in itertools.product(_TILES, _CLUSTERS):
        stages = Tiling(block_m, block_n, 0).most_stages(form)
        band = 2 if stays_in_l2 else _BAND_ROWS // (block_m * down)
        tiling = Tiling(block_m, block_n, stages, down, across, band=band)
        fills_cluster = (down - 1) * block_m < m and (across - 1) * block_n < n * form.parts
        if fills_cluster and is_possible(tiling, form, k):
            found.append(tiling)
    return sorted(found, key=lambda tiling: _microseconds(tiling, form, m, n, k, processors))


def is_one_block(operand_bytes: int, blocks: int) -> bool:
    """Whether the tensor cores may add up all terms, whose scales are in that many `blocks`."""
    return operand_bytes == 2 and blocks == 1


def _addressable(matrix: Tensor) -> Tensor:
    """Returns it, or else a copy that the copy engine can address as 16-bit elements."""
    rows, k = matrix.shape
    is_aligned = math.gcd(matrix.stride(0) * matrix.itemsize, matrix.data_ptr()) % 16 == 0
    if matrix.stride(1) == 1 and matrix.stride(0) >= k and is_aligned and k % 2 == 0:
        return matrix
    room = matrix.new_zeros((rows, k + -k % 16))
    room[:, :k] = matrix
    return room[:, : k + k % 2]


def _operand(matrix: Tensor) -> Operand:
    rows, k = matrix.shape
    return Operand(rows, k * matrix.itemsize // 2, matrix.stride(0) * matrix.itemsize // 2, False)


def multiply(
    matrices: Sequence[Tensor],
    scales: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    activation: str | None,
    residual: Tensor | None,
    dtype: torch.dtype,
    tiling: Tiling | None,
) -> Tensor:
    """`matrices` are a, b and perhaps the other half of a gated pair. Their `scales` are dense."""
    matrices = list(map(_addressable, matrices))
    a, b, *up = matrices
    out = a.new_empty((len(a), len(b)), dtype=dtype)
    read = [tensor if tensor is None else tensor.contiguous() for tensor in (*biases, None, None, residual)]
    tensors = [out, *(None for _ in up), *read, *[None] * (OTHERS - 3)]
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    form = Form(
        dtype,
        parts=1 + len(up),
        aligned=math.gcd(2 * len(b), *addresses) % 16 == 0,
        bias=any(bias is not None for bias in biases),
        activation=activation,
        gated=bool(up),
        residual=residual is not None,
        scaled=a.itemsize,
        one_block=is_one_block(a.itemsize, scales[0].shape[1]),
    )
    launch = _launch(form, tuple(map(_operand, matrices)), tiling, a.get_device(), threading.get_ident())
    launch([matrix.data_ptr() for matrix in matrices], [*addresses, *(scale.data_ptr() for scale in scales)])
    return out


@functools.lru_cache(4096)
def _launch(form: Form, operands: tuple[Operand, ...], tiling: Tiling | None, device: int, thread: int) -> Launch:
    a, *bs = operands
    k = 2 * a.k // form.scaled
    if tiling is None or not is_possible(tiling, form, k):
        tiling = ranked(form, a.rows, bs[0].rows, k, multiprocessors(device))[0]
    return Launch(form, tiling, a, bs, [1.0] * len(bs))
