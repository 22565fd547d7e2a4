"""A launch of sweeps as a Triton kernel.

A tile's rows are the queries or keys that the block keeps. So where it keeps keys, every tile is transposed, and either
kind of matmul takes its tile straight from registers.
"""

import itertools
import math
from typing import Any

import torch

from kernelarc.compiler.codegen.bundle import PACKAGE
from kernelarc.compiler.codegen.sweep_inputs import Input, count_parts, definition, inputs_of, parts_of, read_as
from kernelarc.compiler.ir import Code
from kernelarc.compiler.patterns.score_bands import Band
from kernelarc.compiler.patterns.score_tiles import (
    MATMULS,
    NARROW,
    POINTWISE,
    STATISTICS,
    Operand,
    Tile,
    exact_dtype,
)
from kernelarc.compiler.patterns.softmax_gradient import Backward
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.score_sweeps import Launch, Sweep, is_split
from kernelarc.kernels.attention.sweeping import Access
from kernelarc.ops.operators import Generated
from kernelarc.problem.candidate import content_hash

PREFETCH = True
ANCHOR = True
DUMMY = False
_NEIGHBOURS = 32  # matrices whose blocks start together, so that their operands stay in L2


def pieces(width: int) -> list[tuple[int, int]]:
    """Covers a head with powers of two, as starts and widths. 160 is 128 and 32."""
    padded = -(-width // 16) * 16
    widths = [size for size in (256, 128, 64, 32, 16) if padded & size]
    return list(zip(itertools.accumulate(widths, initial=0), widths, strict=False))


def _type(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch.", "tl.")


def _literal(number: Any) -> str:
    return repr(float(number)) if math.isfinite(number) else f'float("{number}")'


def _rounded(formula: str, dtype: torch.dtype) -> str:
    formula = formula if formula.isidentifier() or dtype not in NARROW else f"({formula})"
    return f"{formula}.to({_type(dtype)}).to(tl.float32)" if dtype in NARROW else formula


class _Writer:
    def __init__(self, found: Backward, launch: Launch, most_parts: int, group: int) -> None:
        self.found = found
        self.launch = launch
        self.most_parts = most_parts
        self.tensors: list[Input | Tile] = [*inputs_of(launch, most_parts), *launch.results]
        self.kept, self.swept = found.shape[::-1] if launch.keeps_keys else found.shape
        self.group = group
        self.own = "group" if group > 1 else "member"  # the matrix of its results that a block writes
        self.accesses: dict[Access, int] = {}
        self.totals: list[str] = []  # the lines that start a sweep's sums
        self.lines: list[str] = []  # those before its loop
        self.loop: list[str] = []
        self.names: dict[Any, str] = {}  # of what is known there
        self.in_loop: dict[Any, str] = {}
        self.numbers = itertools.count()

    def _new(self, stem: str, formula: str, lines: list[str]) -> str:
        name = f"{stem}{next(self.numbers)}"
        lines.append(f"{name} = {formula}")
        return name

    def _tensor(self, item: Input | Tile, height: str | int, width: str | int) -> str:
        """Returns the kernel's parameters for such tiles of it."""
        index = self.accesses.setdefault((self.tensors.index(item), height, width), len(self.accesses))
        return f"tensor{index}, LAYOUT{index}"

    def _load(self, item: Input, row: str, column: str, height: str | int, width: str | int) -> str:
        """What does not change along the sweep is loaded before its loop."""
        call = f"load({self._tensor(item, height, width)}, member, {row}, {column})"
        names, lines = (self.in_loop, self.loop) if "start" in (row, column) else (self.names, self.lines)
        if call not in names and names is self.in_loop and self._is_unaligned(item, height, width):
            ahead = self._new("ahead", call.replace("start", "opening"), self.lines)
            names[call] = self._new("loaded", ahead, lines)
            lines.append(f"{ahead} = {call.replace('start', 'following')}")
        if call not in names:
            names[call] = self._new("loaded", call, lines)
        return names[call]

    def _is_unaligned(self, item, height, width):
        return PREFETCH and {height, width} == {"KEPT", "SWEPT"} and self.found.shape[1] * item.dtype.itemsize % 4 != 0

    def _load_tile(self, tile: Tile, shape: tuple[int, int]) -> str:
        """`shape` is that of its matrices, which broadcast to [queries, keys]."""
        kept, swept = shape[::-1] if self.launch.keeps_keys else shape
        row, height = ("first", "KEPT") if kept > 1 else ("0", 1)
        column, width = ("start", "SWEPT") if swept > 1 else ("0", 1)
        name = self._load(read_as(tile, self.launch), row, column, height, width)
        return f"{name} != 0" if tile.dtype == torch.bool else f"{name}.to(tl.float32)"

    def _load_heads(self, operand: Operand, user: Tile, row: str, height: str) -> list[list[str]]:
        """Returns each piece of each part."""
        return [
            [self._load(part, row, str(start), height, width) for start, width in pieces(operand.shape[1])]
            for part in parts_of(operand, user, self.most_parts)
        ]

    def _pairs(self, left: list[Any], right: list[Any]) -> list[tuple[Any, Any]]:
        """Returns the parts whose products count. Tensor cores truncate their sums, so the smallest come first."""
        places = sorted(itertools.product(range(len(left)), range(len(right))), key=sum, reverse=True)
        return [(left[one], right[other]) for one, other in places if one + other < self.most_parts]

    def _product(self, tile: Tile) -> str:
        kept, swept = tile.arguments[::-1] if self.launch.keeps_keys else tile.arguments
        pairs = self._pairs(self._load_heads(kept, tile, "first", "KEPT"), self._load_heads(swept, tile, "start", "SWEPT"))
        name = self._new("product", "tl.zeros((KEPT, SWEPT), tl.float32)", self.loop)
        for left, right in pairs:
            self.loop += [f"{name} = tl.dot({a}, {b}.T, {name})" for a, b in zip(left, right, strict=True)]
        return name

    def _in_band(self, band: Band) -> str:
        whole = Band.whole(self.found.shape)
        tests = [f"(diagonal >= {band.low})"] if band.low > whole.low else []
        if band.high < whole.high:
            tests.append(f"(diagonal <= {band.high})")
        return " & ".join(tests)

    def _stored(self, tile: Tile) -> str:
        if tile.step in STATISTICS:
            return self._load_tile(tile, (self.found.shape[0], 1))
        loaded = self._load_tile(tile, self.found.shape)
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
            return _rounded(self._product(tile), tile.dtype)
        arguments = [self._tile(one) if isinstance(one, Tile) else _literal(one) for one in tile.arguments]
        if tile.step == "cast" and tile.tiles[0].dtype == torch.bool:
            return f"{arguments[0]}.to(tl.float32)"
        return _rounded(POINTWISE[tile.step].triton.format(*arguments), tile.dtype)

    def _tile(self, tile: Tile) -> str:
        if tile in self.names:
            return self.names[tile]
        if tile not in self.in_loop:
            self.in_loop[tile] = self._new(f"{tile.step}_", self._formula(tile), self.loop)
        return self.in_loop[tile]

    def _whole(self, tile: Tile, outside: str) -> str:
        """Returns it at the full size of a tile, with `outside` beyond the end of the sweep."""
        return f"tl.where(inside, {self._tile(tile)}, {outside})"

    def _start_softmax(self, scores: Tile, sweep: Sweep) -> tuple[str, str]:
        """Until the sweep ends, weights are relative to the peak so far. Returns that peak, and their total."""
        peak = self._new("peak", 'tl.full((KEPT, 1), float("-inf"), tl.float32)', self.totals)
        total = self._new("total", "tl.zeros((KEPT, 1), tl.float32)", self.totals)
        visible = self._whole(scores, _literal(-math.inf))
        self.loop += [
            f"scores = {visible}",
            f"higher = tl.maximum({peak}, tl.max(scores, 1, keep_dims=True))",
            'shift = tl.where(higher == float("-inf"), 0.0, higher)',
            "weights = tl.exp(scores - shift)",
            f"decay = tl.exp({peak} - shift)",
            f"{total} = {total} * decay + tl.sum(weights, 1, keep_dims=True)",
            f"{peak} = higher",
        ]
        for step in self.launch.steps(sweep.results):
            if step.step == "softmax" and step.tiles[0] is scores:
                self.in_loop[step] = self._new("softmax", _rounded("weights", step.dtype), self.loop)
        return peak, total

    def _sum(self, result: Tile, sweep: Sweep) -> list[str]:
        decay = " * decay" if sweep.scores else ""
        total = self._new("sum", "tl.zeros((KEPT, 1), tl.float32)", self.totals)
        terms = self._whole(result.tiles[0], "0.0")
        self.loop.append(f"{total} = {total}{decay} + tl.sum({terms}, 1, keep_dims=True)")
        return [total]

    def _is_shared_load(self, tile: Tile, sweep: Sweep) -> bool:
        """Such a tile must reach the tensor cores through registers. See `offline_triton.refills_a_tile_in_use`."""
        is_loaded = all(step.step in ("load", "cast") or step in self.launch.stored for step in self.launch.steps([tile]))
        return is_loaded and len(sweep.results) > 1

    def _matmul(self, result: Tile, sweep: Sweep) -> list[str]:
        tile, factor = result.arguments
        decay = " * decay" if sweep.scores else ""
        whole = self._whole(tile, "0.0")
        if ANCHOR and self._is_shared_load(tile, sweep):
            # The choice is always the first. It gives the tile a product's layout, in which no copy is needed.
            products = [name for step, name in self.in_loop.items() if getattr(step, "step", "") == "product"]
            whole = f"tl.where(start >= 0, {whole}, {products[0] if products else '0.0'})"
        if DUMMY and not any(getattr(step, "step", "") == "product" and step not in self.launch.stored for step in self.in_loop) and (is_split(result) or tile.step != "load"):
            whole = f"tl.where(start >= 0, {whole}, tl.dot(tl.zeros((KEPT, 16), tl.bfloat16), tl.zeros((16, SWEPT), tl.bfloat16)))"
        if is_split(result):
            name = self._new("parts", f"thirds({whole})", self.loop)
            left = [f"{name}[{part}]" for part in range(count_parts(exact_dtype(tile), self.most_parts))]
        else:
            left = [self._new("left", f"{whole}.to({_type(factor.dtype)})", self.loop)]
        pairs = self._pairs(left, self._load_heads(factor, result, "start", "SWEPT"))
        totals = []
        for index, (_, width) in enumerate(pieces(factor.shape[1])):
            zeros = f"tl.zeros((KEPT, {width}), tl.float32)"
            total = self._new("total", zeros, self.totals)
            totals.append(total)
            if result.dtype in NARROW:
                self.loop.append(f"{total} = tl.dot({left[0]}, {pairs[0][1][index]}, {total}{decay})")
                continue
            # The tensor cores add up only one tile. Triton would fold a plain addition into their product.
            step = self._new("step", zeros, self.loop)
            self.loop += [f"{step} = tl.dot({a}, {b[index]}, {step})" for a, b in pairs]
            self.loop.append(f"{total} = tl.fma({total}, {'decay' if decay else '1.0'}, {step})")
        return totals

    def _start_loop(self, band: Band, goes_back: bool) -> list[str]:
        """A second sweep starts where the first has ended, since L2 still holds those tiles."""
        low, high = (-band.high, -band.low) if self.launch.keeps_keys else band
        begin = f"tl.maximum(first + {low}, 0) // SWEPT" if low > 1 - self.kept else "0"
        end = f"tl.minimum(first + KEPT + {high}, {self.swept})" if high < self.swept - 1 else str(self.swept)
        self.lines += [
            f"end = tl.maximum(({end} + SWEPT - 1) // SWEPT, 1)",
            f"begin = tl.minimum({begin}, end - 1)",
            f"opening = {'(end - 1)' if goes_back else 'begin'} * SWEPT",
        ]
        following = "tl.maximum(start - SWEPT, 0)" if goes_back else "tl.minimum(index + 1, end - 1) * SWEPT"
        return [
            f"start = {'(begin + end - 1 - index)' if goes_back else 'index'} * SWEPT",
            f"following = {following}",
            "swept = start + tl.arange(0, SWEPT)[None, :]",
            f"diagonal = {'kept - swept' if self.launch.keeps_keys else 'swept - kept'}",
            f"inside = tl.broadcast_to((swept < {self.swept}) | (SWEPT <= {self.swept & -self.swept}), (KEPT, SWEPT))",
        ]

    def _sweep(self, sweep: Sweep, goes_back: bool) -> list[str]:
        self.in_loop = {}
        self.totals = []
        self.lines = []
        self.loop = self._start_loop(sweep.band, goes_back)
        # The products come first, so that the tensor cores run while the other tiles are read.
        for step in self.launch.steps(sweep.results):
            if step.step == "product":
                self._tile(step)
        softmax = sweep.scores and self._start_softmax(sweep.scores, sweep)
        totals: dict[Tile, list[str]] = {}
        for result in sweep.results:
            if result.step in ("sum", *MATMULS):
                totals[result] = (self._sum if result.step == "sum" else self._matmul)(result, sweep)
            elif result.step not in STATISTICS:
                self.loop.append(f"store({self._tensor(result, 'KEPT', 'SWEPT')}, member, first, start, {self._tile(result)})")
        self.lines += ["for index in tl.range(begin, end, num_stages=STAGES):", *_indented(self.loop)]
        if self.group > 1:
            member = f"member = group * {self.group} + head"
            self.lines = [f"for head in range({self.group}):", *_indented([member, *self.lines])]
        if softmax:
            share = self._new("share", f"1 / {softmax[1]}", self.lines)
            self.lines += [f"{total} *= {share}" for names in totals.values() for total in names]
            totals |= {result: [softmax[0]] for result in sweep.results if result.step == "peak"}
            totals |= {result: [share] for result in sweep.results if result.step == "share"}
        for result, names in totals.items():
            columns = pieces(result.arguments[1].shape[1]) if result.step in MATMULS else [(0, 1)]
            for (start, width), name in zip(columns, names, strict=True):
                self.lines.append(f"store({self._tensor(result, 'KEPT', width)}, {self.own}, first, {start}, {name})")
            if result.step in STATISTICS:
                self.names[result] = self._new("statistic", _rounded(names[0], result.dtype), self.lines)
        return self.totals + self.lines

    def _place(self) -> list[str]:
        """Under a causal mask the blocks with most tiles start first, so that the short ones fill the end."""
        band = self.launch.sweeps[-1].band
        whole = Band.whole(self.found.shape)
        count = self.found.count // self.group
        neighbours = 1 if band == whole else max(n for n in range(1, _NEIGHBOURS + 1) if count % n == 0)
        block = f"tl.program_id(0) // {neighbours} % blocks"
        return [
            f"blocks: tl.constexpr = ({self.kept} + KEPT - 1) // KEPT",
            f"{self.own} = tl.program_id(0) // ({neighbours} * blocks) * {neighbours} + tl.program_id(0) % {neighbours}",
            f"first = ({block if self.launch.keeps_keys else f'blocks - 1 - {block}'}) * KEPT",
            "kept = first + tl.arange(0, KEPT)[:, None]",
        ]

    def function(self) -> str:
        lines = self._place()
        for index, sweep in enumerate(self.launch.sweeps):
            lines += self._sweep(sweep, goes_back=index % 2 == 1)
        parameters = [f"tensor{index}, LAYOUT{index}: tl.constexpr," for index in self.accesses.values()]
        parameters.append("KEPT: tl.constexpr, SWEPT: tl.constexpr, STAGES: tl.constexpr,")
        return "\n".join(["@triton.jit", "def sweep(", *_indented(parameters), "):", *_indented(lines), ""])


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _module(function: str, package: str) -> str:
    imported = f"from {package}.kernels.attention.sweeping import load, store, tanh, thirds"
    return f"import triton\nimport triton.language as tl\n\n{imported}\n\n\n{function}"


def carried(program: Program, found: Backward, launch: Launch, most_parts: int, group: int) -> tuple[Code, list[Access]]:
    """Puts the kernel in a file of its own, because a function's line number is part of Triton's cache key."""
    writer = _Writer(found, launch, most_parts, group)
    function = writer.function()
    source = _module(function, PACKAGE)
    name = f"sweep_{content_hash(source)}"
    program.files[f"{name}.py"] = source
    plain = definition(launch, found.shape, most_parts, group)
    return Code(f"{name}.sweep", Generated(_module(function, "kernelarc"), "sweep", plain)), list(writer.accesses)
