"""How a thin matmul is divided among blocks, and how a block divides its shared memory."""

import functools
from typing import NamedTuple

MOST_ROWS = 16
LONGEST_NORM = 16384  # a row must fit a block's registers
THREADS = 256  # without the warp that streams the weights
_LONGEST_SIDE = 1 << 26  # the kernel counts in 32 bits
_WARPS = THREADS // 32
_TILE_HEIGHT = 16
_DEPTH_STEP = 32 * _WARPS
_INPUT_BYTES = 34 << 10
_NORM_UNITS = 8  # of 16 bytes, that a thread of the matmul can hold
_MOST_SUMS = 4  # tiles of 8 rows, that it can hold


class Knobs(NamedTuple):
    depth: int | None = None  # about so many numbers of each row make a stage
    kilobytes: int = 112  # of shared memory. Up to 113, the next kernel's block fits beside this one


class Tiling(NamedTuple):
    """The first six are the macros of matmul.cu."""

    rows: int
    columns: int
    depth: int
    stages: int
    slots: int
    tiles: int
    passes: int
    stage_bytes: int
    shared_bytes: int


def _divided_up(number: int, divisor: int) -> int:
    return -(-number // divisor)


def suits(n: int, k: int) -> bool:
    """Whether the kernel takes such a weight. It is slow if few blocks have work, or if tiles are tiny."""
    if k % 16 or max(n, k) > _LONGEST_SIDE:
        return False
    is_narrow_and_deep = n < 1024 and k > 16384
    is_wide_and_shallow = n > 8192 and k < 256
    return not (is_narrow_and_deep or is_wide_and_shallow)


def room_for(rows: int) -> int:
    """Returns the power of two that a kernel for so many rows is built for."""
    return 1 << (rows - 1).bit_length()


def scratch_bytes(rows: int) -> int:
    return 4 * rows * _WARPS * 4


def has_room_for_norm(rows: int, k: int, has_skip: bool = False) -> bool:
    """Whether the matmul's own blocks can normalise the input."""
    share = _divided_up(k, 8 * THREADS)
    return room_for(rows) * share * (1 + has_skip) <= _NORM_UNITS and share <= _NORM_UNITS // 2


def _division(widths: tuple[int, ...], widest: int, multiprocessors: int) -> tuple[int, int]:
    """Returns a tile's columns and a block's tiles. HBM needs no more than one block on each multiprocessor."""

    def count(columns: int) -> int:
        return sum(_divided_up(width, columns) for width in widths)

    turns = _divided_up(count(widest), multiprocessors)
    columns = next(columns for columns in range(1, widest + 1) if count(columns) <= turns * multiprocessors)
    return columns, turns


@functools.lru_cache(1024)
def tiling_of(rows: int, widths: tuple[int, ...], k: int, gated: bool, multiprocessors: int, knobs: Knobs) -> Tiling:
    """A gated pair has one width."""
    rows = room_for(rows)
    halves = 1 + gated
    columns, turns = _division(widths, _TILE_HEIGHT // halves, multiprocessors)

    # HBM gives longer runs faster, but the input of many rows leaves too little room for deep stages.
    wanted = knobs.depth or (1024 if rows <= 4 else 512)
    depth = _DEPTH_STEP * _divided_up(k, _divided_up(k, wanted) * _DEPTH_STEP)
    chunks = _divided_up(k, depth)
    pitch = 2 * depth + 16
    holds_input = has_room_for_norm(rows, k) or chunks * rows * pitch <= _INPUT_BYTES
    slots = chunks if holds_input else min(chunks, max(2, _INPUT_BYTES // (rows * pitch)))
    passes = turns if slots == chunks else _divided_up(turns, _MOST_SUMS // _divided_up(rows, 8))
    tiles = _divided_up(turns, passes)

    others = slots * rows * pitch + _WARPS * rows * 20 * 4 + scratch_bytes(rows)
    stage_bytes = halves * columns * pitch + 16  # with its two barriers
    stages = max(2, ((knobs.kilobytes << 10) - others) // stage_bytes)
    stages = min(stages, passes * tiles * chunks)
    shared_bytes = others + stages * stage_bytes
    return Tiling(rows, columns, depth, stages, slots, tiles, passes, stage_bytes, shared_bytes)
