"""Constant masks that depend on `key - query` alone, as causal ones and windows do, and the tiles that they empty."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kernelarc.compiler.ir import argument, is_tensor, operation, value
from kernelarc.compiler.patterns import constants
from kernelarc.compiler.patterns.products import DTYPES
from kernelarc.compiler.patterns.score_tiles import POINTWISE, Operand, Tile, steps_of

_MOST_ELEMENTS = 1 << 27  # of a mask that is worth computing on the host
_FOLDED = ("constant", "cast", "add", "sub", "mul", "neg", "exp", "not", "and", "or")


class Band(NamedTuple):
    """The least and the greatest `key - query`."""

    low: int
    high: int

    @classmethod
    def whole(cls, shape: tuple[int, int]) -> "Band":
        return cls(1 - shape[0], shape[1] - 1)

    def area(self, shape: tuple[int, int]) -> int:
        queries, keys = shape
        return sum(min(queries, keys - diagonal) - max(0, -diagonal) for diagonal in range(self.low, self.high + 1))

    def holds(self, other: "Band") -> bool:
        return self.low <= other.low and other.high <= self.high


def as_arithmetic(operand: Operand, shape: tuple[int, int]) -> Tile | None:
    """Returns a constant of one value, or of one on a band and another outside it, as a tile that reads no memory."""
    nodes = constants.ancestors(operand.node)
    if nodes is None or operand.dtype not in (*DTYPES, torch.bool):
        return None
    if value(operand.node).ndim == 0 and operand.dtype != torch.bool:
        return Tile("constant", (constants.evaluate(operand.node, {}).item(),), operand.dtype)
    if operation(operand.node) == "full" and operand.dtype != torch.bool:
        number = torch.full((), argument(operand.node, "fill_value"), dtype=operand.dtype, device="cpu")
        return Tile("constant", (number.item(),), operand.dtype)
    if operand.shape != shape or any(is_tensor(node) and value(node).numel() > _MOST_ELEMENTS for node in nodes):
        return None
    matrices = constants.evaluate(operand.node, {})
    matrices = (matrices.mT if operand.is_transposed else matrices).reshape(-1, *shape)
    first = matrices[0]
    if not (torch.equal(first[1:, 1:], first[:-1, :-1]) and torch.equal(matrices, first.expand_as(matrices))):
        return None
    runs, lengths = torch.cat([first[1:, 0].flip(0), first[0]]).float().unique_consecutive(return_counts=True)
    if len(runs) not in (2, 3) or (len(runs) == 3 and runs[0] != runs[2]):
        return None
    low = Band.whole(shape).low + int(lengths[0])
    band = Tile("band", (low, low + int(lengths[1]) - 1), torch.bool)
    if operand.dtype == torch.bool:
        return band if runs[1] else Tile("not", (band,), torch.bool)
    return Tile("where", (band, runs[1].item(), runs[0].item()), operand.dtype)


def live_band(tiles: Sequence[Tile], nothing: float, shape: tuple[int, int]) -> Band:
    """Outside it, each of these tiles is `nothing`, or else NaN, on any input."""
    whole = Band.whole(shape)
    edges = {whole.low, whole.high + 1}
    for band in (Band(*step.arguments) for step in steps_of(tiles) if step.step == "band"):
        edges |= {band.low, band.high + 1}
    live = []
    for start, stop in itertools.pairwise(sorted(edges)):
        known = on_diagonal(tiles, start)
        if any(known[tile] != nothing for tile in tiles):
            live.append(Band(start, stop - 1))
    return Band(live[0].low, live[-1].high) if live else whole


def on_diagonal(tiles: Sequence[Tile], diagonal: int) -> dict[Tile, float | None]:
    """Returns the one value that each of their steps has there, apart from NaN. None if that depends on the inputs."""
    known: dict[Tile, float | None] = {}
    for step in steps_of(tiles):
        known[step] = _folded(step, diagonal, known)
    return known


def _folded(tile: Tile, diagonal: int, known: dict[Tile, float | None]) -> float | None:
    if tile.step == "band":
        return float(tile.arguments[0] <= diagonal <= tile.arguments[1])
    if tile.step not in POINTWISE:
        return None
    given: list[Any] = [known[one] if isinstance(one, Tile) else float(one) for one in tile.arguments]
    if tile.step == "where":
        if given[0] is None:
            return given[1] if given[1] == given[2] else None
        return given[1] if given[0] else given[2]  # type: ignore[no-any-return]
    if tile.step in _FOLDED and None not in given:
        dtype = torch.bool if tile.dtype == torch.bool else torch.float32
        numbers = (torch.tensor(number, device="cpu").to(dtype) for number in given)
        return float(POINTWISE[tile.step].plain(*numbers).to(tile.dtype))
    if tile.step in ("mul", "and") and 0 in given:
        return 0.0
    if tile.step == "or" and 1 in given:
        return 1.0
    if (tile.step, given[0]) in (("softmax", -math.inf), ("div", 0)):
        return 0.0
    if (tile.step == "add" and -math.inf in given) or (tile.step == "sub" and given[0] == -math.inf):
        return -math.inf
    return None
