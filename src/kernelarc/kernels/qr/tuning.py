"""The QR kernels' knobs, their defaults, and the launch sizes that follow from them."""

import dataclasses
import functools
from typing import Any

from .layout import ceil_div
from .table import TABLE

WIDTH = 64  # of a panel: the rows of one warpgroup's product
MOST_SLOTS = 4  # tiles of a strip in one warpgroup's registers
CLUSTERS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
MOST_ROWS = 2 * MOST_SLOTS * WIDTH * CLUSTERS[-1]
PRECISIONS = ("fp32", "fast")
_TABLE_REACH = 1.4  # an entry also serves matrices up to this many times smaller


@dataclasses.dataclass(frozen=True)
class Knobs:
    mapping: str = "by size"  # or a kernel to prefer wherever it fits: "narrow" or "strips"
    spread: int = 1  # a strip's cluster has this many times the blocks that it needs
    lookahead: int = 1  # strips of one matrix in work at once, in a batch that would fill the GPU with fewer
    panel: int = WIDTH  # the most columns that are factored from one Gram matrix
    precision: str = "fp32"
    projection_bits: int = 22  # of the operands of V'A
    update_bits: int = 22  # and of V W


KNOBS: dict[str, list[Any]] = {
    "mapping": ["by size", "narrow", "strips"],
    "spread": [1, 2, 3],
    "lookahead": [1, 2, 4],
    "panel": [WIDTH, WIDTH // 2],
    "precision": list(PRECISIONS),
    "projection_bits": [22, 11],
    "update_bits": [22, 11],
}
LOSSY = ("precision", "projection_bits", "update_bits")  # at any value but the first


@functools.lru_cache(1024)
def knobs_for(shape: tuple[int, ...], **given: Any) -> Knobs:
    """Returns the given knobs, completed from a table entry of about this size and at least this batch."""
    batch, *sides = shape
    for (most, size), tabled in TABLE.items():
        if batch <= most and all(size / _TABLE_REACH < side <= size for side in sides):
            return Knobs(**tabled | given)
    return Knobs(**given)


def tiles_for(length: int) -> int:
    return ceil_div(length, WIDTH)


def narrow_columns(rows: int) -> int:
    """Returns the most columns for which `narrow.cu` is the quickest kernel.

    A strip costs the same however few columns it has, and `tall.py` takes many launches.
    """
    if rows > MOST_ROWS:
        return 48
    return 32 if rows <= 512 else 24


def team_for(rows: int, spread: int) -> tuple[int, int]:
    """Returns the blocks in a cluster, and the tiles that each of their warpgroups holds."""
    tiles = tiles_for(rows)
    wanted = min(ceil_div(tiles, 2 * MOST_SLOTS) * spread, ceil_div(tiles, 2), CLUSTERS[-1])
    cluster = next(size for size in CLUSTERS if size >= wanted)
    return cluster, ceil_div(tiles, 2 * cluster)


def growth_for(rows: int, precision: str) -> float:
    """Returns how far cancellation may magnify a Gram matrix's rounding. Error bounds for QR grow with size."""
    return min(max(rows / 8, 8), 128) * (16 if precision == "fast" else 1)
