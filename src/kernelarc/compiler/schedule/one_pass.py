"""Fits attention's backward pass to the kernel that reads each [queries, keys] element once."""

import itertools
import math
from typing import NamedTuple

import torch

from kernelarc.compiler.ir import value
from kernelarc.compiler.patterns.score_tiles import (
    MATMULS,
    NARROW,
    STATISTICS,
    Operand,
    Tile,
    exact_dtype,
    steps_of,
    swept_by,
)
from kernelarc.compiler.patterns.softmax_gradient import Backward
from kernelarc.compiler.schedule.score_sweeps import ends_narrow, is_split, results_of
from kernelarc.kernels.attention.one_pass import KEPT, MOST_LOADS, SHARED_BYTES, STEP, tile_bytes

_FACTORS = {"of_keys": "query", "of_queries": "key"}
_LOADED_TYPES = (*NARROW, torch.float32, torch.bool)
_MOST_SUMS = 320  # columns of the keys' gradients, which take half as many of a thread's 232 registers
_MOST_BLOCKS = 128  # for one matrix. They wait for each other, so the device must hold them all at once
_MULTIPROCESSORS = 132
_FIXED_STEPS = 6  # a block's start and end take as long as so many steps
_SMALL_BYTES = 3 << 10  # for parts, sums and barriers
_RINGS = ((4, 3), (3, 3), (3, 2), (2, 2), (3, 1), (2, 1))  # stages and lag, from the best


class Fit(NamedTuple):
    product: Tile
    results: dict[str, Tile]  # by the kernel's names for them
    operands: dict[str, Operand]
    loads: list[Tile]
    held: list[Tile]  # what the steps after the sum need of those before it

    @property
    def dtype(self) -> torch.dtype:
        return self.operands["value"].dtype

    def is_narrow(self, held: Tile) -> bool:
        return exact_dtype(held) in (self.dtype, torch.bool)

    @property
    def stash_bytes(self) -> int:
        return KEPT * STEP * sum(2 if self.is_narrow(tile) else 4 for tile in self.held)

    def ring(self) -> tuple[int, int] | None:
        """Returns the stages and the lag that fit in shared memory, as one_pass_memory.cuh lays that out."""
        row_bytes = {name: math.ceil(operand.shape[1] / 64) * 128 for name, operand in self.operands.items()}
        fixed = _SMALL_BYTES + KEPT * (row_bytes["value"] + row_bytes.get("key", 0))
        fixed += 4 * KEPT * STEP * len(self.results.keys() & {"of_queries", "of_scores"})
        if "key" in self.operands:
            fixed += STEP * math.ceil(self.operands["key"].shape[1] / 32) * 128
        stage = STEP * (row_bytes["gradient"] + row_bytes.get("query", 0))
        stage += sum(tile_bytes(load.arguments[0].shape[1], load.arguments[0].dtype) for load in self.loads)
        fitting = (ring for ring in _RINGS if fixed + ring[0] * stage + ring[1] * self.stash_bytes <= SHARED_BYTES)
        return next(fitting, None)


def _reads(tile: Tile, *steps: str) -> bool:
    return any(step.step in steps for step in steps_of([tile]))


def _name(result: Tile) -> str:
    if result.step == "transposed_matmul":
        return "of_keys" if _reads(swept_by(result), "product", "sum") else "of_values"
    return {"sum": "sums", "matmul": "of_queries"}.get(result.step, "of_scores")


def _held(late: list[Tile]) -> list[Tile]:
    """Returns the last steps that need no sum. Constants and masks that are arithmetic are computed again."""
    waiting = [step for step in steps_of(late) if _reads(step, "sum")]
    read = [*late, *(tile for step in waiting if step.step != "sum" for tile in step.tiles)]
    return [tile for tile in dict.fromkeys(read) if tile not in waiting and _reads(tile, "product", "load")]


def _are_independent(found: Backward, steps: list[Tile]) -> bool:
    """Whether no operand is computed from a result, and there is no statistic but one sum of what needs no other."""
    sources = found.sources()
    if any(sources.get(one.node) for step in steps for one in step.arguments if isinstance(one, Operand)):
        return False
    statistics = {step for step in steps if step.step in STATISTICS}
    return all(one.step == "sum" and not _reads(one.tiles[0], "sum") for one in statistics)


def _suits_the_tensor_cores(fit: Fit, found: Backward) -> bool:
    matmuls = {node: tile for node, tile in found.results.items() if tile.step in MATMULS}
    if any(map(is_split, [fit.product, *matmuls.values()])) or not all(map(ends_narrow, matmuls)):
        return False
    if "of_values" in fit.results and fit.results["of_values"].arguments[1] != fit.operands["gradient"]:
        return False
    widths = {name: operand.shape[1] for name, operand in fit.operands.items()}
    if "query" in widths and widths.get("key", widths["query"]) != widths["query"]:
        return False
    sums = widths["value"] * ("of_values" in fit.results) + widths.get("query", 0)
    return sums <= _MOST_SUMS and all(one.dtype == fit.dtype and one.shape[1] % 8 == 0 for one in fit.operands.values())


def _suits_shared_memory(fit: Fit) -> bool:
    if "of_scores" in fit.results and fit.results["of_scores"].dtype != fit.dtype:
        return False
    are_readable = all(load.arguments[0].dtype in _LOADED_TYPES for load in fit.loads)
    return are_readable and 0 < len(fit.loads) <= MOST_LOADS and bool(fit.held and fit.ring())


def fit_one_pass(found: Backward) -> Fit | None:
    """Returns None unless it has one product, at most one result of each kind, and 16-bit operands that fit."""
    tiles = results_of(found)
    results = {_name(tile): tile for tile in tiles}
    steps = list(dict.fromkeys([*steps_of(map(swept_by, tiles)), *tiles]))
    products = [step for step in steps if step.step == "product"]
    if len(results) < len(tiles) or len(products) != 1 or not _are_independent(found, steps):
        return None
    [product] = products
    operands = dict(zip(("gradient", "value"), product.arguments, strict=True))
    operands |= {name: results[result].arguments[1] for result, name in _FACTORS.items() if result in results}
    loads = [step for step in steps if step.step == "load"]
    late = [swept_by(tile) for name, tile in results.items() if name not in ("sums", "of_values")]
    fit = Fit(product, results, operands, loads, _held(late))
    is_short = found.shape[1] <= _MOST_BLOCKS * KEPT
    return fit if is_short and _suits_the_tensor_cores(fit, found) and _suits_shared_memory(fit) else None


def _repeats(operand: Operand) -> int:
    """Returns how many consecutive matrices are the same one."""
    sizes = (*[1] * len(operand.batch), *value(operand.node).shape[:-2])[::-1]
    repeats = 1
    for wanted, size in zip(operand.batch[::-1], sizes, strict=False):
        repeats *= wanted // size
        if size > 1:
            break
    return repeats


def heads_and_splits(fit: Fit, found: Backward, group: int) -> tuple[int, int]:
    """`group` is the number of matrices over which the reference sums the keys' gradients."""
    queries, keys = found.shape
    steps = math.ceil(queries / STEP)
    resident = _MULTIPROCESSORS // math.ceil(keys / KEPT)
    group = math.gcd(group, *(_repeats(fit.operands[name]) for name in fit.operands.keys() & {"value", "key"}))

    def duration(share: tuple[int, int]) -> float:
        heads, splits = share
        waves = math.ceil(found.count // heads * splits / resident)
        return waves * (heads * math.ceil(steps / splits) + _FIXED_STEPS * (1 + (splits > 1)))

    summed = ((heads, 1) for heads in range(1, group + 1) if group % heads == 0)
    split = ((1, splits) for splits in range(2, min(steps, resident) + 1))
    return min(itertools.chain(summed, split), key=duration)
