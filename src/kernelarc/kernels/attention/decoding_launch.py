"""What the dense and the paged decoding kernels share on the host: their macros, tilings and partial results."""

import functools
import struct
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import is_in_units

LARGEST_SIZE = 256
HELD_HEADS = 8  # of a group, by one block
CHUNK = 16  # keys that a warp takes at once
UNIT = 8  # numbers that are copied at once
TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
INTEGERS = {torch.int32: "int", torch.int64: "long long"}
HEADS_FORMAT = "P2q"
NEW_HEADS_FORMAT = 5 * HEADS_FORMAT + "2Pf"
RESULTS_FORMAT = "5P2f"
_LARGEST_CLUSTER = 8  # a larger one waits long for room beside other kernels
_PARTS_A_SHARER = 24
_MOST_SHARERS = 16
_PARTIAL_BYTES = 32
_RESIDENT_THREADS = 1 << 16


class Heads(NamedTuple):
    dtype: torch.dtype
    size: int
    kv_heads: int
    group: int

    @property
    def teams(self) -> int:
        """The clusters that serve one part of a row's keys."""
        return self.kv_heads * -(-self.group // HELD_HEADS)

    def macros(self) -> dict[str, int | str]:
        return {"TYPE": TYPES[self.dtype], "SIZE": self.size, "KV_HEADS": self.kv_heads, "GROUP": self.group}


class Tiling(NamedTuple):
    warps: int
    stages: int  # chunks that each warp has on their way
    cluster: int

    def shared_bytes(self, heads: Heads) -> int:
        """The size of `Shared` in decoding.cuh."""
        held = min(heads.group, HELD_HEADS)
        row = 32 * -(-heads.size // 16) + 16
        owned = -(-held * heads.size // 4 // self.cluster)
        return row * (self.warps * self.stages * 2 * CHUNK + held + 2) + 24 * self.cluster * owned + 16

    def macros(self, heads: Heads) -> dict[str, int | str]:
        own = {"WARPS": self.warps, "STAGES": self.stages, "CLUSTER": self.cluster}
        return {**heads.macros(), **own, "SHARED_BYTES": self.shared_bytes(heads)}


def usual_tiling(size: int, keys: int, teams: int, multiprocessors: int) -> Tiling:
    """For that many teams, each with that many keys.

    A multiprocessor should have 64 KB on their way, which hides the memory's latency and leaves room for a neighbour.
    """
    warps = 8 if size <= 128 else 4
    stages = 2 if size <= 64 else 1
    if teams > 2 * multiprocessors:  # smaller blocks start and end at different times, and so keep the memory busy
        return Tiling(2 if teams > 4 * multiprocessors else warps // 2, stages, 1)
    if keys <= warps * CHUNK:
        return Tiling(warps, stages, 1)
    cluster = min(1 << (max(multiprocessors // teams, 1).bit_length() - 1), _LARGEST_CLUSTER)
    rounds = -(-keys // (4 * CHUNK * cluster))
    if rounds <= stages:  # four warps ask for all keys at once
        return Tiling(4, rounds, cluster)
    return Tiling(warps, stages, cluster)


def covers_size(size: int) -> bool:
    return 0 < size <= LARGEST_SIZE and size % UNIT == 0


def in_units(tensor: Tensor) -> Tensor:
    """Returns it, or a copy, with rows that can be read 16 bytes at a time."""
    return tensor if has_aligned_rows(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def has_aligned_rows(tensor: Tensor) -> bool:
    """The stride of an axis with one entry may be anything."""
    return is_in_units(tensor) or is_in_units(tensor.squeeze())


def strided(tensor: Tensor | None, axes: int = 2) -> list[int]:
    """Returns its address, and its first strides in units. An axis with one entry is broadcast."""
    if tensor is None:
        return [0] * (1 + axes)
    pairs = zip(tensor.shape[:axes], tensor.stride()[:axes], strict=True)
    return [tensor.data_ptr(), *(stride // UNIT if size > 1 else 0 for size, stride in pairs)]


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def start(kernel: Kernel, device: int, blocks: int, threads: int, shared: int, packed: bytes, early: bool) -> None:
    if early:
        kernel(blocks, threads, packed, shared=shared, early=True)
    else:  # it takes less of the host's time
        kernel.launch_struct(device, blocks, threads, shared, packed)


def _merge_threads(sharers: int) -> int:
    return max(128, 32 * sharers)


@functools.cache
def merge_kernel(heads: Heads, sharers: int = 1) -> Kernel:
    threads = _merge_threads(sharers)
    macros = {**heads.macros(), "SHARERS": sharers, "THREADS": threads, "SHARED_BYTES": _PARTIAL_BYTES * threads}
    path = Path(__file__).with_name("decoding_merge.cu")
    return Kernel(path, "merge_parts", "-default-device", **macros)


class Results:
    """`Results` in decoding_sums.cuh. With more slots than rows, a row's keys may be divided among clusters."""

    def __init__(
        self, heads: Heads, out: Tensor, lse: Tensor | None, slots: int, hidden_row: float, lse_factor: float = 1.0
    ) -> None:
        self._heads = heads
        self._rows = len(out)
        self._partial: list[Tensor] = []
        if slots > self._rows:
            places = slots * heads.kv_heads * heads.group
            counts = [places * heads.size, places * 2, self._rows * 2]
            self._partial = list(out.new_empty(sum(counts), dtype=torch.float32).split(counts))
        partial = list(map(address, self._partial)) or [0, 0, 0]
        self.fields = [out.data_ptr(), address(lse), *partial, hidden_row, lse_factor]

    def merge(self, parts: int = 1) -> None:
        """Where the average row has many `parts`, several warps share them, if the card has room for those."""
        if not self._partial:
            return
        _, size, kv_heads, group = self._heads
        items = kv_heads * group * size // 4
        most_sharers = min(_MOST_SHARERS, _RESIDENT_THREADS // (self._rows * items))
        sharers = 1
        while _PARTS_A_SHARER * sharers < parts and 4 * sharers <= most_sharers:
            sharers *= 4
        threads = _merge_threads(sharers)
        shared = _PARTIAL_BYTES * threads if sharers > 1 else 0
        blocks = self._rows * -(-items * sharers // threads)
        fields = struct.pack(RESULTS_FORMAT, *self.fields)
        merge_kernel(self._heads, sharers)(blocks, threads, fields, shared=shared, early=True)
