"""Builds adapters.cu and totals.cu, and packs their `Arguments`. Tensors are contiguous, and on the current device."""

import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import multiprocessors

MOST = 3  # tensors of each kind
CHUNK = 16  # ranks in one product on the tensor cores
_ROWS = 16
_THREADS = 256  # and columns of a strip
_TOTAL_THREADS = 128
_STAGES = {1: 8, 2: 6, 3: 4}  # by the number of wide tensors
_ARGUMENTS = struct.Struct(f"{6 * MOST + 1}P{MOST + 4}iI")
_TOTAL = struct.Struct("2Pq2ifi")


class Walk(NamedTuple):
    """A kernel, with the template arguments of its `Walk`."""

    name: str
    wides: int
    lows: int
    gathered: int


class Dropout(NamedTuple):
    seeds: Tensor | None  # int32, [masks, 2]
    first: int  # of the masks that this call takes
    rate: float


NO_DROPOUT = Dropout(None, 0, 0.0)


def padded_rank(rank: int) -> int:
    return rank + -rank % CHUNK


def threshold_of(rate: float) -> int:
    """Returns the least product of keys that is kept."""
    return min(round(rate * 2**32), 2**32 - 1)


@functools.cache
def walking_kernel(walk: Walk, dtype: torch.dtype, chunks: int, drops: bool) -> tuple[Kernel, int]:
    """Returns it with its bytes of shared memory."""
    stages = _STAGES[walk.wides]
    stage = 2 * _ROWS * (walk.wides * _THREADS + walk.lows * chunks * CHUNK)
    shared = stages * stage + 2 * walk.gathered * chunks * 32 * _THREADS
    weight = "float" if dtype == torch.float32 else "Element"
    macros = {"WEIGHT": weight, "CHUNKS": chunks, "STAGES": stages, "DROPS": drops, "SHARED_BYTES": shared}
    return Kernel(Path(__file__).with_name("adapters.cu"), walk.name, "-default-device", TYPE="bf16", **macros), shared


@functools.cache
def totals_kernel() -> Kernel:
    return Kernel(Path(__file__).with_name("totals.cu"), "add_up", TYPE="bf16", THREADS=_TOTAL_THREADS)


def _span(height: int, strips: int, device: int) -> int:
    """Returns a block's rows. Each block has parts to store, so it takes the fewest waves that are nearly full."""
    room = multiprocessors(device)
    waves = next(count for count in range(1, strips + 1) if count * room % strips <= count * room // 8)
    return _ROWS * -(-height // (_ROWS * (waves * room // strips)))


def _places(addresses: Sequence[int]) -> list[int]:
    return [*addresses, *[0] * (MOST - len(addresses))]


def run(
    walk: Walk,
    wides: Sequence[Tensor],
    lows: Sequence[Tensor],
    weights: Sequence[Tensor],
    rank: int,
    dropout: Dropout,
    *,
    outs: Sequence[Tensor] = (),
    gathered: Sequence[Tensor] = (),
    factor: float = 1.0,
    gradients: Sequence[Tensor] = (),
) -> None:
    """Fills the wide `outs`, the thin `gathered` times `factor`, and the `gradients` of the weights.

    If there are more `wides` than the kernel reads together, each is a task of its own.
    """
    device = wides[0].get_device()
    height = len(wides[0])
    if not height:
        for gradient in gradients:
            gradient.zero_()
        return
    read = [[one.clone() if one.data_ptr() % 16 else one for one in tensors] for tensors in (wides, lows)]
    widths = [one.shape[1] for one in wides[:: walk.wides]]
    strips = [-(-width // _THREADS) for width in widths]
    span = _span(height, sum(strips), device)
    spans = -(-height // span)

    totals = [(one, strips[at % len(strips)], factor) for at, one in enumerate(gathered)]
    totals += [(one, spans, 1.0) for one in gradients]
    room = wides[0].new_empty(sum(one.numel() * count for one, count, _ in totals), dtype=torch.float32)
    parts = [room.data_ptr()]
    packed = b""
    blocks = 0
    for total, count, times in totals:
        fours = total.numel() // 4
        blocks += -(-fours // _TOTAL_THREADS)
        packed += _TOTAL.pack(parts[-1], total.data_ptr(), fours, count, total.itemsize == 4, times, blocks)
        parts.append(parts[-1] + 16 * fours * count)

    addresses = [[one.data_ptr() for one in tensors] for tensors in (*read, weights, outs)]
    addresses += [parts[: len(gathered)], parts[len(gathered) : -1]]
    seeds = 0 if dropout.seeds is None else dropout.seeds.data_ptr() + 8 * dropout.first
    sizes = (*_places(widths), sum(strips), height, span, rank, threshold_of(dropout.rate))
    arguments = _ARGUMENTS.pack(*[one for listed in addresses for one in _places(listed)], seeds, *sizes)
    kernel, shared = walking_kernel(walk, weights[0].dtype, padded_rank(rank) // CHUNK, bool(seeds))
    kernel.launch_struct(device, sum(strips) * spans, _THREADS, shared, arguments)
    totals_kernel().launch_struct(device, blocks, _TOTAL_THREADS, 0, packed.ljust(2 * MOST * _TOTAL.size, b"\0"))
