"""Builds adapters.cu and totals.cu, and packs their `Arguments`. Tensors are dense, on the current device."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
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
_OVER_HALF_SHARED = 115 << 10
_STAGES = {1: 5, 2: 4, 3: 3}  # by the number of wide tensors
_SIZES = struct.Struct(f"{2 * MOST}q{MOST + 4}iI")  # what follows the addresses in a walk's `Arguments`
_TOTAL = struct.Struct("2q2ifi")


class Walk(NamedTuple):
    """A kernel, with the template arguments of its `Walk`."""

    name: str
    wides: int
    lows: int
    gathered: int


UP_GRADIENTS = Walk("up_gradients", 1, 1, 1)


def down(adapters: int) -> Walk:
    return Walk(f"down<{adapters}>", 1, 0, adapters)


def down_gradients(adapters: int) -> Walk:
    return Walk(f"down_gradients<{adapters}>", 1, adapters, 0)


def hidden(activation: str) -> Walk:
    return Walk(f"hidden<{activation}>", 2, 2, 1)


def hidden_gradients(activation: str) -> Walk:
    return Walk(f"hidden_gradients<{activation}>", 3, 3, 2)


class Dropout(NamedTuple):
    seeds: Tensor | None  # int32, [masks, 2]. None if the rate is zero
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
    macros: dict[str, int | str] = {
        "WEIGHT": weight,
        "CHUNKS": chunks,
        "STAGES": stages,
        "DROPS": drops,
        "SHARED_BYTES": shared,
    }
    return Kernel(Path(__file__).with_name("adapters.cu"), walk.name, "-default-device", TYPE="bf16", **macros), shared


@functools.cache
def totals_kernel() -> Kernel:
    return Kernel(Path(__file__).with_name("totals.cu"), "add_up", TYPE="bf16", THREADS=_TOTAL_THREADS)


def _span(height: int, strips: int, device: int) -> int:
    """Returns a block's rows. Each block has parts to store, so it takes the fewest waves that are nearly full."""
    room = multiprocessors(device)
    waves = next(count for count in range(1, strips + 1) if count * room % strips <= count * room // 8)
    return _ROWS * -(-height // (_ROWS * (waves * room // strips)))


def _places(numbers: Sequence[int], count: int = MOST) -> list[int]:
    return [*numbers, *[0] * (count - len(numbers))]


def _bound(kernel: Kernel, blocks: int, threads: int, shared: int, pointers: int, rest: bytes) -> Callable[..., None]:
    """Returns a launch that takes the addresses with which its `Arguments` start."""
    arguments = ctypes.create_string_buffer(bytes(8 * pointers) + rest, 8 * pointers + len(rest))
    words = (ctypes.c_uint64 * pointers).from_buffer(arguments)
    launch = kernel.early_launcher(blocks, threads, shared, arguments)

    def call(*addresses: int) -> None:
        words[:] = [*addresses]
        launch()

    return call


class _Launches(NamedTuple):
    room: int  # floats, for the parts
    walk: Callable[..., None]
    add_up: Callable[..., None]


@functools.lru_cache(4096)
def _launches(
    walk: Walk,
    height: int,
    widths: tuple[int, ...],
    rank: int,
    dtype: torch.dtype,
    gradients: int,
    rate: float,
    factor: float,
    device: int,
    thread: int,
) -> _Launches:
    """All of a call but its addresses. They are written in place, so it serves one thread."""
    strips = [-(-width // _THREADS) for width in widths]
    span = _span(height, sum(strips), device)
    spans = -(-height // span)
    lows = [(height * padded_rank(rank), count, False, factor) for count in strips * walk.gathered]
    weights = [(widths[at % len(widths)] * rank, spans, dtype == torch.float32, 1.0) for at in range(gradients)]
    starts = [0]
    totals = b""
    blocks = 0
    for size, count, is_float, times in (*lows, *weights):
        blocks += -(-size // (4 * _TOTAL_THREADS))
        totals += _TOTAL.pack(starts[-1], size // 4, count, is_float, times, blocks)
        starts.append(starts[-1] + size * count)
    parts = (*_places(starts[: len(lows)]), *_places(starts[len(lows) : -1]))
    sizes = _SIZES.pack(*parts, *_places(widths), sum(strips), height, span, rank, threshold_of(rate))
    kernel, shared = walking_kernel(walk, dtype, padded_rank(rank) // CHUNK, rate > 0)
    if sum(strips) * spans <= multiprocessors(device):  # or the first multiprocessors to fall idle would take two each
        shared = max(shared, _OVER_HALF_SHARED)
    return _Launches(
        starts[-1],
        _bound(kernel, sum(strips) * spans, _THREADS, shared, 4 * MOST + 2, sizes),
        _bound(totals_kernel(), blocks, _TOTAL_THREADS, 0, 2 * MOST + 1, totals.ljust(2 * MOST * _TOTAL.size, b"\0")),
    )


def _addresses(tensors: Sequence[Tensor], count: int = MOST) -> list[int]:
    return _places([one.data_ptr() for one in tensors], count)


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
    if not (height := wides[0].shape[0]):
        for gradient in gradients:
            gradient.zero_()
        return
    widths = tuple([one.shape[1] for one in wides[:: walk.wides]])
    kind = (rank, weights[0].dtype, len(gradients), dropout.rate, factor, wides[0].get_device(), threading.get_ident())
    launches = _launches(walk, height, widths, *kind)
    room = wides[0].new_empty(launches.room, dtype=torch.float32)
    seeds = 0 if dropout.seeds is None else dropout.seeds.data_ptr() + 8 * dropout.first
    operands = (*_addresses(wides), *_addresses(lows), *_addresses(weights))
    launches.walk(*operands, *_addresses(outs), seeds, room.data_ptr())
    launches.add_up(*_addresses([*gathered, *gradients], 2 * MOST), room.data_ptr())
