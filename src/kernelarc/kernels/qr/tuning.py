"""The family's knobs, and what they are set to when nobody searches."""

import dataclasses
import functools
from typing import Any

from .table import TABLE

WIDTH = 64  # of a panel: the rows of one warpgroup's product
MOST_SLOTS = 4  # tiles of a strip in one warpgroup's registers
CLUSTERS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
MOST_ROWS = 2 * MOST_SLOTS * WIDTH * CLUSTERS[-1]
PRECISIONS = ("fp32", "fast")
_NEARLY = 1.4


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
    """The table speaks for matrices of an entry's size or a little under, in batches that are no larger."""
    batch, *sides = shape
    for (most, size), tabled in TABLE.items():
        if batch <= most and all(size / _NEARLY < side <= size for side in sides):
            return Knobs(**tabled | given)
    return Knobs(**given)


def tiles_for(length: int) -> int:
    return -(-length // WIDTH)


def narrow_columns(rows: int) -> int:
    """Up to these, `narrow.cu` is quicker. A strip costs the same with few columns, and `tall.py` has many launches."""
    return 48 if rows > MOST_ROWS else 32 if rows <= 512 else 24


def team_for(rows: int, spread: int) -> tuple[int, int]:
    """The blocks in a cluster, and the tiles that each of their warpgroups holds."""
    tiles = tiles_for(rows)
    wanted = min(-(-tiles // (2 * MOST_SLOTS)) * spread, -(-tiles // 2), CLUSTERS[-1])
    cluster = next(size for size in CLUSTERS if size >= wanted)
    return cluster, -(-tiles // (2 * cluster))


def growth_for(rows: int, precision: str) -> float:
    """How far cancellation may magnify the rounding of a panel's Gram matrix. Error bounds for QR grow with size."""
    return min(max(rows / 8, 8), 128) * (16 if precision == "fast" else 1)
