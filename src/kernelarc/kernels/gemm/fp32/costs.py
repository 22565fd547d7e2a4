"""The tilings of one FP32 product, the most promising first. The constants are a fit to times measured on an H100."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .. import ranking
from ..tilings import Tiling
from . import halves
from .thirds import Side, Thirds

HopperTiling = Thirds | Tiling
_WIDTHS = (128, 96, 64, 32, 16)
_LEAST_STAGES = 2
_MOST_HALVED = 32  # members of a batch, each of which takes launches of its own
_PORTABLE_TERMS = 1 << 27  # in fewer, the launch takes most of the time
_LAUNCH = 4.5  # microseconds that any kernel takes
_EPILOGUE = 5  # that a further launch takes, where the library cannot fuse its steps
_LEAST_GAIN = 2  # for which a kernel is worth building


class Task(NamedTuple):
    """A batch of products."""

    members: int
    m: int
    n: int
    k: int
    a: Side
    b: Side

    @property
    def wide_operands(self) -> int:
        return (self.a.dtype == torch.float32) + (self.b.dtype == torch.float32)


def is_possible(tiling: HopperTiling, task: Task) -> bool:
    if isinstance(tiling, Thirds):
        return tiling.memory(task.a, task.b)[0] >= _LEAST_STAGES
    return task.members <= _MOST_HALVED and task.wide_operands == 2


def _with_splits(tiling: HopperTiling, task: Task, multiprocessors: int) -> Iterator[HopperTiling]:
    if not isinstance(tiling, Thirds):
        yield tiling
        return
    tiles = tiling.tiles(task.members, task.m, task.n)
    for split_k in ranking.SPLITS:
        if split_k == 1 or (split_k * tiling.terms <= task.k and tiles * split_k <= 2 * multiprocessors):
            yield tiling._replace(split_k=split_k)


def _by_time(tilings: Sequence[HopperTiling], task: Task, multiprocessors: int) -> list[HopperTiling]:
    possible = [tiling for tiling in tilings if is_possible(tiling, task)]
    found = [one for tiling in possible for one in _with_splits(tiling, task, multiprocessors)]
    return sorted(found, key=lambda tiling: _microseconds(tiling, task, multiprocessors))


@functools.lru_cache(256)
def ranked(task: Task, multiprocessors: int = 132) -> list[HopperTiling]:
    tiles = itertools.product((128, 64), _WIDTHS, (False, True), (32, 64))
    tilings: list[HopperTiling] = [Thirds(m, n, swapped, terms=terms) for m, n, swapped, terms in tiles]
    tilings += ranking.ranked(halves.form_of(task.k), task.m, (task.n,), task.k, multiprocessors)
    return _by_time(tilings, task, multiprocessors)


@functools.lru_cache(4096)
def fastest(
    task: Task, offered: tuple[HopperTiling, ...] | None = None, multiprocessors: int = 132, fuses: bool = False
) -> HopperTiling | None:
    """Returns the best of all tilings, or of those offered with any `split_k`. It is None if cuBLAS is quicker."""
    tilings = ranked(task, multiprocessors) if offered is None else _by_time(offered, task, multiprocessors)
    library = _library_microseconds(task) + (_EPILOGUE if fuses else 0)
    if tilings and _microseconds(tilings[0], task, multiprocessors) + _LEAST_GAIN < library:
        return tilings[0]
    return None


def is_portable_quicker(task: Task) -> bool:
    """Whether the Triton kernel beats cuBLAS on any GPU with BF16 tensor cores. That is sure if nothing is split."""
    return not task.wide_operands and task.members * task.m * task.n * task.k >= _PORTABLE_TERMS


def _library_microseconds(task: Task) -> float:
    """Its tiles are 64 wide or more, but for a few rows or columns. It needs 16-bit operands cast up first."""
    m, n = (side if side <= 4 else side + -side % 64 for side in (task.m, task.n))
    operands = [(task.m, task.a), (task.n, task.b)]
    casts = sum(2 + task.members * rows * task.k / 0.5e6 for rows, side in operands if side.dtype != torch.float32)
    entries = task.members * (task.m * task.n + (task.m + task.n) * task.k)
    longest_sum = task.k / 60 if task.members > 1 else 0  # in a batch, its blocks never share K
    return 8 + max(task.members * m * n * task.k / 25e6 + entries / 1.5e6, longest_sum) + casts


def _microseconds(tiling: HopperTiling, task: Task, multiprocessors: int) -> float:
    if isinstance(tiling, Thirds):
        return _thirds_microseconds(tiling, task, multiprocessors)
    halving = 6 + (task.m + task.n) * task.k / 0.38e6
    product = ranking.microseconds(tiling, halves.form_of(task.k), task.m, (task.n,), task.k, multiprocessors)
    return task.members * (_LAUNCH + halving + product)


def _thirds_microseconds(tiling: Thirds, task: Task, multiprocessors: int) -> float:
    # Larger clusters leave some of each GPC's multiprocessors unused.
    resident = (multiprocessors if tiling.split_k <= 2 else multiprocessors * 10 // 11) // tiling.split_k
    waves = -(-tiling.tiles(task.members, task.m, task.n) // max(resident, 1))
    steps = -(-task.k // (tiling.terms * tiling.split_k))
    size = tiling.block_m * tiling.block_n / 16384
    first, second = (side.dtype == torch.float32 for side in tiling.oriented(task.a, task.b))
    products = (1, 3, 6)[task.wide_operands]
    # Against a 16-bit operand, splitting in shared memory does not hide behind the products.
    splitting = 0.105 * first + (0.016 if first else 0.3) * second * tiling.block_n / tiling.block_m
    step = 0.22 + tiling.terms / 32 * (0.139 * products * size + splitting)
    ending = 1.08 + size * (1.01 + 0.36 * tiling.swapped)
    if tiling.split_k > 1:
        ending += 1.89 + 0.91 * size
    operand_bytes = task.k * (task.m * task.a.dtype.itemsize + task.n * task.b.dtype.itemsize)
    from_memory = task.members * (operand_bytes + 4 * task.m * task.n) / 2.9e6
    return _LAUNCH + float(((waves * (steps * step + ending)) ** 4 + from_memory**4) ** 0.25)
