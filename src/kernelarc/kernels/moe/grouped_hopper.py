"""Builds and launches grouped_hopper.cu."""

import ctypes
import functools
import struct
from pathlib import Path
from typing import NamedTuple

import torch
from cuda.bindings import driver
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import has_hopper, is_in_units, multiprocessors

_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_INDICES = {torch.int32: "int", torch.int64: "long long"}
_WIDE_ACTIVATIONS = (None, "relu", "silu", "quick_gelu", "gelu_tanh")  # its GELU has the accuracy of 16 bits
_SHARED_BYTES = 227 << 10
_TURNED_BYTES = 2 * 16 * 272  # of each warpgroup
_MOST_STAGES = 8
_MAP_BYTES = 128
_ARGUMENT_BYTES = 384


class Tiles(NamedTuple):
    tile: int = 160  # slots, at most; a multiple of 16
    groups: int = 2  # warpgroups that multiply

    def stages(self, pieces: int) -> int:
        return min((_SHARED_BYTES - self._other_bytes()) // self._stage_bytes(pieces), _MOST_STAGES)

    def shared_bytes(self, pieces: int) -> int:
        return self.stages(pieces) * self._stage_bytes(pieces) + self._other_bytes()

    def _stage_bytes(self, pieces: int) -> int:
        return 128 * (128 * self.groups + pieces * self.tile)

    def _other_bytes(self) -> int:
        return self.groups * _TURNED_BYTES + 16 * _MOST_STAGES


def usual_tiles(slots: int, experts: int, features: int, pieces: int, processors: int) -> Tiles:
    """`features` counts both matrices. With few busy experts, smaller tiles keep every multiprocessor reading."""
    busy = min(slots, experts)
    if slots <= 16 * busy:
        return Tiles(32, 1 if busy * features < 4 * 256 * processors else 2)
    return Tiles(160 if pieces == 1 else 96, 2)


def _is_transposed(weights: Tensor) -> bool:
    return weights.stride(2) != 1


def covers(x: Tensor, matrices: list[Tensor], out: Tensor, activation: str | None) -> bool:
    """`x` is [pieces, tokens, terms]."""
    is_transposed = _is_transposed(matrices[0])
    stored = [matrix.mT if is_transposed else matrix for matrix in matrices]
    has_types = x.dtype in _TYPES and x.dtype == matrices[0].dtype
    has_result = out.dtype == x.dtype or (out.dtype == torch.float32 and activation in _WIDE_ACTIVATIONS)
    is_addressable = all(is_in_units(matrix) and min(matrix.stride()) > 0 for matrix in stored)
    return has_hopper(x) and has_types and has_result and is_addressable and is_in_units(x) and out.shape[1] % 8 == 0


@functools.cache
def kernel(
    tiles: Tiles,
    dtype: torch.dtype,
    pieces: int,
    is_transposed: bool,
    index: torch.dtype,
    activation: str | None,
    is_gated: bool,
    is_wide: bool,
) -> Kernel:
    return Kernel(
        Path(__file__).with_name("grouped_hopper.cu"),
        "grouped",
        "-default-device",
        TILE=tiles.tile,
        GROUPS=tiles.groups,
        STAGES=tiles.stages(pieces),
        TYPE=_TYPES[dtype],
        A_TRANSPOSED=is_transposed,
        PIECES=pieces,
        INDEX=_INDICES[index],
        ACTIVATION=activation or "none",
        GATED=is_gated,
        WIDE=is_wide,
    )


@functools.lru_cache(4096)
def _tensor_map(address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bytes:
    """Of experts' matrices as they are stored, in boxes of 64 x 64."""
    status, encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        3,
        address,
        [driver.cuuint64_t(size) for size in reversed(shape)],
        [driver.cuuint64_t(2 * stride) for stride in (strides[1], strides[0])],
        [driver.cuuint32_t(size) for size in (64, 64, 1)],
        [driver.cuuint32_t(1)] * 3,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status:
        raise RuntimeError(f"the copy engine cannot address weights of {list(shape)}: {status.name}")
    return ctypes.string_at(encoded.getPtr(), _MAP_BYTES)


def multiply(
    x: Tensor,
    matrices: list[Tensor],
    out: Tensor,
    routing: tuple[Tensor, Tensor | None, Tensor | None],
    activation: str | None,
    tiles: Tiles | None,
) -> None:
    """Takes what passes `covers`. `routing` holds the offsets and the order, in 32 bits, and the sources."""
    experts, features, terms = matrices[0].shape
    pieces, tokens, _ = x.shape
    processors = multiprocessors(x.get_device())
    tiles = tiles or usual_tiles(len(out), experts, len(matrices) * features, pieces, processors)
    is_transposed = _is_transposed(matrices[0])
    stored = [matrix.mT if is_transposed else matrix for matrix in (matrices[0], matrices[-1])]
    maps = [_tensor_map(matrix.data_ptr(), matrix.shape, matrix.stride()) for matrix in stored]
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (x, out, *routing)]
    sizes = (x.stride(0) // 8, x.stride(1) // 8, tokens, len(out), experts, features, terms)
    arguments = b"".join([*maps, struct.pack("5Qq6i", *addresses, *sizes)]).ljust(_ARGUMENT_BYTES, b"\0")
    index = torch.int64 if routing[2] is None else routing[2].dtype
    built = kernel(tiles, x.dtype, pieces, is_transposed, index, activation, len(matrices) == 2, out.itemsize == 4)
    built(processors, 128 * (tiles.groups + 1), arguments, shared=tiles.shared_bytes(pieces), early=True)
