"""The lines of a sweep's Triton kernel that read and compute its tiles.

A tile's rows are the queries or keys that the block keeps. So where it keeps keys, every tile is transposed, and either
kind of matmul takes its tile straight from registers.
"""

import itertools
import math
from typing import Any

import torch

from kernelarc.compiler.codegen.sweep_inputs import Input, inputs_of, parts_of, pieces, read_as
from kernelarc.compiler.patterns.score_bands import Band
from kernelarc.compiler.patterns.score_tiles import NARROW, POINTWISE, STATISTICS, Operand, Tile
from kernelarc.compiler.schedule.score_sweeps import Launch
from kernelarc.kernels.attention.sweeping import Access

Side = int | str  # of a tile: a number, "KEPT" or "SWEPT"


def triton_type(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch.", "tl.")


def rounded(formula: str, dtype: torch.dtype) -> str:
    if dtype not in NARROW:
        return formula
    if dtype == torch.bfloat16:
        return f"as_bf16({formula})"
    formula = formula if formula.isidentifier() else f"({formula})"
    return f"{formula}.to({triton_type(dtype)}).to(tl.float32)"


def _literal(number: Any) -> str:
    return repr(float(number)) if math.isfinite(number) else f'float("{number}")'


class TileWriter:
    """The block's rows begin at `first`, in matrix `member`. The loop's present tile begins at `start`."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.accesses: dict[Access, int] = {}
        self.before: list[str] = []  # the lines before the loop
        self.loop: list[str] = []
        self.known: dict[Tile | str, str] = {}  # the names of tiles and loads that outlast the loop
        self.in_loop: dict[Tile | str, str] = {}
        self.products: list[str] = []  # those of the loop
        self._tensors: list[Input | Tile] = [*inputs_of(launch), *launch.results]
        self._numbers = itertools.count()

    def start_sweep(self) -> None:
        self.before = []
        self.loop = []
        self.in_loop = {}
        self.products = []

    def new(self, stem: str, formula: str, lines: list[str]) -> str:
        name = f"{stem}_{next(self._numbers)}"
        lines.append(f"{name} = {formula}")
        return name

    def tensor(self, item: Input | Tile, height: Side, width: Side) -> str:
        """Returns the kernel's parameters for such tiles of an input or a result."""
        index = self.accesses.setdefault((self._tensors.index(item), height, width), len(self.accesses))
        return f"tensor{index}, LAYOUT{index}"

    def _load(self, item: Input, row: str, column: str, height: Side, width: Side) -> str:
        tensor = self.tensor(item, height, width)
        call = f"load({tensor}, member, {row}, {column})"
        names, lines = (self.in_loop, self.loop) if "start" in (row, column) else (self.known, self.before)
        if call in names:
            return names[call]
        # Triton cannot copy under four bytes at a time in the background. Such a tile waits in registers for a step.
        if (height, width) == ("KEPT", "SWEPT") and self.launch.shape[1] * item.dtype.itemsize % 4:
            ahead = self.new("ahead", f"load({tensor}, member, first, opening)", self.before)
            names[call] = self.new("loaded", ahead, lines)
            lines.append(f"{ahead} = load({tensor}, member, first, following)")
        else:
            names[call] = self.new("loaded", call, lines)
        return names[call]

    def _load_tile(self, tile: Tile, shape: tuple[int, int]) -> str:
        """`shape` is that of its matrices, which broadcast to [queries, keys]."""
        kept, swept = shape[::-1] if self.launch.keeps_keys else shape
        row, height = ("first", "KEPT") if kept > 1 else ("0", 1)
        column, width = ("start", "SWEPT") if swept > 1 else ("0", 1)
        name = self._load(read_as(tile, self.launch), row, column, height, width)
        return f"{name} != 0" if tile.dtype == torch.bool else f"{name}.to(tl.float32)"

    def heads(self, operand: Operand, user: Tile, row: str, height: str) -> list[list[str]]:
        """Returns each piece of each part of an operand."""
        return [
            [self._load(part, row, str(start), height, width) for start, width in pieces(operand.shape[1])]
            for part in parts_of(operand, user, self.launch)
        ]

    def pairs(self, left: list[Any], right: list[Any]) -> list[tuple[Any, Any]]:
        """Returns the parts whose products count. Tensor cores truncate their sums, so the smallest come first."""
        places = sorted(itertools.product(range(len(left)), range(len(right))), key=sum, reverse=True)
        return [(left[one], right[other]) for one, other in places if one + other < self.launch.most_parts]

    def _product(self, tile: Tile) -> str:
        kept, swept = tile.arguments[::-1] if self.launch.keeps_keys else tile.arguments
        pairs = self.pairs(self.heads(kept, tile, "first", "KEPT"), self.heads(swept, tile, "start", "SWEPT"))
        name = self.new("sums", "tl.zeros((KEPT, SWEPT), tl.float32)", self.loop)
        for left, right in pairs:
            self.loop += [f"{name} = tl.dot({a}, {b}.T, {name})" for a, b in zip(left, right, strict=True)]
        self.products.append(name)
        return name

    def _in_band(self, band: Band) -> str:
        """Returns nothing for the whole matrix."""
        whole = Band.whole(self.launch.shape)
        tests = [f"(diagonal >= {band.low})"] if band.low > whole.low else []
        if band.high < whole.high:
            tests.append(f"(diagonal <= {band.high})")
        return " & ".join(tests)

    def _stored(self, tile: Tile) -> str:
        if tile.step in STATISTICS:
            return self._load_tile(tile, (self.launch.shape[0], 1))
        loaded = self._load_tile(tile, self.launch.shape)
        written = self._in_band(self.launch.stored[tile])
        return f"tl.where({written}, {loaded}, 0.0)" if written else loaded

    def _formula(self, tile: Tile) -> str:
        if tile in self.launch.stored:
            return self._stored(tile)
        if tile.step == "load":
            return self._load_tile(tile, tile.arguments[0].shape)
        if tile.step == "band":
            return self._in_band(Band(*tile.arguments))
        if tile.step == "product":
            return rounded(self._product(tile), tile.dtype)
        arguments = [self.tile(one) if isinstance(one, Tile) else _literal(one) for one in tile.arguments]
        if tile.step == "cast" and tile.tiles[0].dtype == torch.bool:
            return f"{arguments[0]}.to(tl.float32)"
        return rounded(POINTWISE[tile.step].triton.format(*arguments), tile.dtype)

    def tile(self, tile: Tile) -> str:
        """Returns its name. It is FP32 or Boolean."""
        if tile in self.known:
            return self.known[tile]
        if tile not in self.in_loop:
            self.in_loop[tile] = self.new(tile.step, self._formula(tile), self.loop)
        return self.in_loop[tile]

    def whole(self, tile: Tile, outside: float) -> str:
        """Returns it at a tile's full size, with `outside` beyond the end of the sweep."""
        return f"tl.where(inside, {self.tile(tile)}, {_literal(outside)})"
