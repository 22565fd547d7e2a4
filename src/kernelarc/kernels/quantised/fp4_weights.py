"""Products of BF16 rows with NVFP4 or MXFP4 weights. For few rows, fp4_weights.cu decodes the weights as it goes."""

import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import has_hopper, multiprocessors
from ..cuda.tensor_maps import aligned_arguments, tensor_map
from ..gemm.fp32.epilogue import TYPES, Epilogue
from . import scaled_gemm
from .standard_formats import FP4_BLOCKS, FP4_SCALES, from_fp4, plain_from_fp4

MOST_ROWS = 256  # with more, a pass that decodes the weights once costs less
_FEATURES = 64  # of a tile
_TERMS = 128  # of a step
_GROUPS = 3  # warpgroups
_SHARED_BYTES = 226 << 10
_LEAST_STEPS = 12  # of each block that shares a tile. With fewer, joining their sums costs more than it saves


class Tiling(NamedTuple):
    rows: int  # of a tile: 16, 32, 64 or 128
    split_k: int = 1  # blocks that sum one tile

    @property
    def sharers(self) -> int:
        """Blocks that fetch their rows together."""
        return 2 if self.rows >= 64 and self.split_k == 1 else 1

    @property
    def resident(self) -> int:
        """Blocks that a multiprocessor may hold, so that one starts while another works."""
        return 2 if self.rows <= 32 else 1

    @property
    def stages(self) -> int:
        """Of each warpgroup."""
        return _SHARED_BYTES // self.resident // (_GROUPS * (_step_bytes(self.rows, _FEATURES) + 16))

    def tiles(self, m: int, n: int) -> int:
        return -(-m // self.rows) * -(-n // (_FEATURES * self.sharers)) * self.sharers


def _step_bytes(rows: int, features: int) -> int:
    return 2 * _TERMS * rows + _TERMS // 2 * features


def usual_tiling(m: int, n: int, k: int, processors: int) -> Tiling:
    """Shares out K until the card is full. Clusters of more than two leave some multiprocessors unused."""
    tiling = Tiling(next(rows for rows in (16, 32, 64, 128) if rows >= min(m, 128)))
    for split_k in (8, 4, 2):
        room = processors if split_k == 2 else processors * 10 // 11
        split = tiling._replace(split_k=split_k)
        if split.tiles(m, n) * split_k <= room and split_k * _LEAST_STEPS * _TERMS <= k:
            return split
    return tiling


def suits(m: int, k: int, dtype: torch.dtype) -> bool:
    """Whether the kernel takes such a product. Tensor cores truncate their sums, which an FP32 result would show."""
    return m <= MOST_ROWS and k % _TERMS == 0 and dtype.itemsize == 2


@functools.cache
def kernel(tiling: Tiling, scale_dtype: torch.dtype, bias_dtype: torch.dtype, dtype: torch.dtype) -> Kernel:
    return Kernel(
        Path(__file__).with_name("fp4_weights.cu"),
        "gemm",
        "-default-device",
        BLOCK_M=_FEATURES,
        BLOCK_N=tiling.rows,
        TERMS=_TERMS,
        B_TRANSPOSED=False,
        GROUPS=_GROUPS,
        STAGES=tiling.stages,
        RESIDENT=tiling.resident,
        SHARERS=tiling.sharers,
        SCALED=FP4_BLOCKS[scale_dtype],
        TYPE="bf16",
        BIAS=TYPES[bias_dtype],
        **Epilogue(dtype=dtype).ending.macros(),
    )


def _launch(
    matrices: Sequence[Tensor], factors: Sequence[Tensor | None], bias: Tensor | None, out: Tensor, tiling: Tiling
) -> None:
    x, codes, scales = matrices
    m, n = out.shape
    k = x.shape[1]
    rows = min(m, tiling.rows)
    features = min(n, _FEATURES)
    bias = bias if bias is None else bias.contiguous()
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (scales, *factors, bias)]
    arguments = aligned_arguments(
        tensor_map(x.data_ptr(), (k, m), (k,), (64, rows)),
        tensor_map(codes.data_ptr(), (k // 4, n), (k // 4,), (_TERMS // 4, features)),
        Epilogue().packed(out),
        struct.pack("4Q3i", *addresses, k // _TERMS, _step_bytes(rows, features), tiling.split_k),
    )
    blocks = tiling.tiles(m, n) * tiling.split_k
    # Two blocks of a cluster would otherwise share a multiprocessor while others are idle.
    resident = tiling.resident if blocks > multiprocessors(x.get_device()) else 1
    built = kernel(tiling, scales.dtype, out.dtype if bias is None else bias.dtype, out.dtype)
    cluster = tiling.split_k * tiling.sharers
    built(blocks, 128 * _GROUPS, arguments, shared=_SHARED_BYTES // resident, cluster=cluster, early=True)


def _typed(scales: Tensor, k: int) -> Tensor:
    return scales.view(FP4_SCALES[k // scales.shape[1]])


def _as_scales(factors: Sequence[Tensor | None], x: Tensor) -> tuple[Tensor, Tensor]:
    first, second = (x.new_ones(1, 1, dtype=torch.float32) if one is None else one.view(1, 1) for one in factors)
    return first, second


def unfused(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    x_factor: Tensor | None,
    factor: Tensor | None,
    dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """The definition of `matmul`."""
    weights = plain_from_fp4(codes[None], _typed(scales, x.shape[1])[None])[0]
    block = (len(weights), x.shape[1])
    return scaled_gemm.unfused(x, weights, *_as_scales((x_factor, factor), x), block, dtype, bias)


def matmul(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    x_factor: Tensor | None,
    factor: Tensor | None,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    *,
    tiling: Tiling | None = None,
) -> Tensor:
    """Returns `x @ weights.T * x_factor * factor + bias`, for BF16 `x` [M, K] and bytes of `codes` [N, K / 2].

    `scales` are bytes too, and their count tells the format. Each factor is one FP32 number on the device.
    """
    m, k = x.shape
    n = len(codes)
    scales = _typed(scales, k)
    if not (has_hopper(x) and (tiling or suits(m, k, dtype))):
        weights = from_fp4(codes[None], scales[None])[0]
        return scaled_gemm.matmul(x, weights, *_as_scales((x_factor, factor), x), (n, k), dtype, bias, precise=True)
    tiling = tiling or usual_tiling(m, n, k, multiprocessors(x.get_device()))
    out = x.new_empty((m, n), dtype=dtype)
    with torch.cuda.device_of(x):
        _launch(list(map(scaled_gemm.dense, (x, codes, scales))), (x_factor, factor), bias, out, tiling)
    return out
