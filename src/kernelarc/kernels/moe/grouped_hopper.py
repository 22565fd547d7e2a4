"""Builds and launches grouped_hopper.cu."""

import functools
import struct
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import has_hopper, is_in_units, multiprocessors
from ..cuda.tensor_maps import aligned_arguments, tensor_map

_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_INDICES = {torch.int32: "int", torch.int64: "long long"}
_WIDE_ACTIVATIONS = (None, "relu", "silu", "quick_gelu", "gelu_tanh")  # its GELU has the accuracy of 16 bits
_SHARED_BYTES = 227 << 10
_TURNED_BYTES = 2 * 16 * 272  # of each warpgroup
_MOST_STAGES = 8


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


def _weight_map(matrices: Tensor) -> bytes:
    """Of experts' matrices as they are stored."""
    return tensor_map(matrices.data_ptr(), matrices.shape[::-1], matrices.stride()[1::-1], (64, 64, 1))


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
    maps = map(_weight_map, stored)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (x, out, *routing)]
    sizes = (x.stride(0) // 8, x.stride(1) // 8, tokens, len(out), experts, features, terms)
    arguments = aligned_arguments(*maps, struct.pack("5Qq6i", *addresses, *sizes))
    index = torch.int64 if routing[2] is None else routing[2].dtype
    built = kernel(tiles, x.dtype, pieces, is_transposed, index, activation, len(matrices) == 2, out.itemsize == 4)
    built(processors, 128 * (tiles.groups + 1), arguments, shared=tiles.shared_bytes(pieces), early=True)
