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
from kernelarc.compiler.schedule.score_sweeps import (
    ends_narrow,
    is_proportional,
    results_of,
    schedule,
    skips_many_tiles,
)
from kernelarc.kernels.attention.one_pass import ADDED, KEPT, MOST_LOADS, SHARED_BYTES, STEP, tile_bytes

_FACTORS = {"of_values": "gradient", "of_keys": "late_query", "of_queries": "key", "of_output": "value"}
_LOADED_TYPES = (*NARROW, torch.float32, torch.bool)
_MOST_SUMS = 320  # columns of the keys' gradients, which take half as many of a thread's 232 registers
MOST_BLOCKS = 128  # for one matrix. They wait for each other, so the device must hold them all at once
_QUICK_KEYS = 8192  # whose parts one warp collects in a step's time
_QUICK_SOFTMAX_KEYS = 4096
_HURRIED_SOFTMAX_KEYS = 1024  # where only one tile can wait
_NARROW_OUTPUT = 64  # which the second warpgroup computes beside the queries' gradient
_MULTIPROCESSORS = 132
_FIXED_STEPS = 6  # a block's start and end take as long as so many steps
_SMALL_BYTES = (3 << 10, 8 << 10)  # for parts, sums and barriers, without a softmax and with one
_RINGS = ((4, 3), (3, 3), (3, 2), (2, 2), (3, 1), (2, 1))  # stages and lag, from the best


class Fit(NamedTuple):
    products: list[Tile]  # the gradient of the weights, and the scores if it computes those
    scores: Tile | None  # of its softmax
    results: dict[str, Tile]  # by the kernel's names for them
    operands: dict[str, Operand]
    loads: list[Tile]
    most_parts: int

    @property
    def late(self) -> dict[str, Tile]:
        """The tiles of the results that wait for the exchange."""
        early = ("sums",) if self.scores else ("sums", "of_values")
        return {name: swept_by(tile) for name, tile in self.results.items() if name not in early}

    @property
    def held(self) -> list[Tile]:
        """The last steps that need no statistic. Constants and masks that are arithmetic are computed again."""
        late = self.late.values()
        waiting = [step for step in steps_of(late) if _reads(step, *STATISTICS)]
        read = [*late, *(tile for step in waiting if step.step not in STATISTICS for tile in step.tiles)]
        return [tile for tile in dict.fromkeys(read) if tile not in waiting and _reads(tile, "product", "load")]

    @property
    def parts(self) -> dict[str, int]:
        """Its FP32 tiles that the tensor cores take, and an FP32 gradient, with the BF16 numbers for one."""
        dtypes = {name: exact_dtype(swept_by(tile)) for name, tile in self.results.items() if tile.step in MATMULS}
        dtypes["gradient"] = self.operands["gradient"].dtype
        split = [name for name, dtype in dtypes.items() if dtype != self.dtype]
        return {"added" if name in ADDED else name: self.most_parts for name in split}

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
        row_bytes["gradient"] *= self.parts.get("gradient", 1)
        added = [row_bytes[_FACTORS[name]] for name in ADDED if name in self.results]
        turned_parts = len(added) * self.parts.get("added", 1)
        turned_parts += "of_scores" in self.results and self.results["of_scores"].dtype in NARROW
        fixed = _SMALL_BYTES[bool(self.scores)] + KEPT * (row_bytes["value"] + row_bytes.get("key", 0))
        fixed += 2 * KEPT * STEP * turned_parts * (1 if turned_parts > 2 else 2)
        fixed += 2 * STEP * min(sum(added), 256)
        staged = ["gradient", "query"][: len(self.products)]
        staged += [_FACTORS[name] for name in self.late.keys() & {"of_values", "of_keys"}]
        stage = STEP * sum(row_bytes[name] for name in staged)
        stage += sum(tile_bytes(load.arguments[0].shape[1], load.arguments[0].dtype) for load in self.loads)
        fitting = (ring for ring in _RINGS if fixed + ring[0] * stage + ring[1] * self.stash_bytes <= SHARED_BYTES)
        return next(fitting, None)


def _reads(tile: Tile, *steps: str) -> bool:
    return any(step.step in steps for step in steps_of([tile]))


def _name(result: Tile, gradient: Tile) -> str:
    is_of_scores = any(step is gradient or step.step == "sum" for step in steps_of([swept_by(result)]))
    if result.step == "transposed_matmul":
        return "of_keys" if is_of_scores else "of_values"
    if result.step == "matmul":
        return "of_queries" if is_of_scores else "of_output"
    return "sums" if result.step == "sum" else "of_scores"


def _products(steps: list[Tile]) -> list[Tile]:
    """Returns the gradient of the weights and then any scores, or nothing if it has other products."""
    products = [step for step in steps if step.step == "product"]
    exponents = steps_of(step.tiles[0] for step in steps if step.step in ("exp", "softmax"))
    gradients = [product for product in products if product not in exponents]
    scores = [product for product in products if product in exponents]
    return gradients + scores if len(gradients) == 1 and len(scores) < 2 else []


def _takes_one_exchange(found: Backward, steps: list[Tile]) -> bool:
    """Whether no operand is computed from a result, and no statistic needs another to be finished."""
    sources = found.sources()
    if any(sources.get(one.node) for step in steps for one in step.arguments if isinstance(one, Operand)):
        return False
    scores = [step.tiles[0] for step in steps if step.step == "peak"]
    terms = [step.tiles[0] for step in steps if step.step == "sum"]
    if len(scores) > 1 or any(_reads(tile, "sum") for tile in scores + terms):
        return False
    return all(is_proportional(term, tile) for term in terms for tile in scores)


def _suits_the_tensor_cores(fit: Fit, found: Backward) -> bool:
    """Only tiles and the gradient may be FP32, whose parts are BF16."""
    summed = [node for node, tile in found.results.items() if tile.step == "transposed_matmul"]
    if (fit.parts and fit.dtype != torch.bfloat16) or not all(map(ends_narrow, summed)):
        return False
    factors = {_FACTORS[name]: tile.arguments[1] for name, tile in fit.results.items() if name in _FACTORS}
    if not factors.items() <= fit.operands.items():
        return False
    widths = {name: operand.shape[1] for name, operand in fit.operands.items()}
    if len({widths[name] for name in widths.keys() & {"key", "late_query"}}) > 1:
        return False
    sums = sum(widths[_FACTORS[name]] for name in fit.results.keys() & {"of_values", "of_keys"})
    dtypes = {one.dtype for name, one in fit.operands.items() if (name, one.dtype) != ("gradient", torch.float32)}
    are_narrow = fit.dtype in NARROW and dtypes == {fit.dtype}
    return sums <= _MOST_SUMS and are_narrow and all(width % 8 == 0 for width in widths.values())


def _suits_shared_memory(fit: Fit) -> bool:
    if "of_scores" in fit.results and fit.results["of_scores"].dtype not in (fit.dtype, torch.float32):
        return False
    are_readable = all(load.arguments[0].dtype in _LOADED_TYPES for load in fit.loads)
    return are_readable and 0 < len(fit.loads) <= MOST_LOADS and bool(fit.held and fit.ring())


def fit_one_pass(found: Backward, most_parts: int) -> Fit | None:
    """Returns None unless it has at most one result of each kind, and 16-bit operands that fit."""
    tiles = results_of(found)
    steps = list(dict.fromkeys([*steps_of(map(swept_by, tiles)), *tiles]))
    products = _products(steps)
    if not products or not _takes_one_exchange(found, steps):
        return None
    tiles = [tile for tile in tiles if tile.step not in ("peak", "share")]
    results = {_name(tile, products[0]): tile for tile in tiles}
    multiplied = [operand for product in products for operand in product.arguments]
    operands = dict(zip(("gradient", "value", "query", "key"), multiplied, strict=False))
    for result, name in _FACTORS.items():
        if result in results:
            operands.setdefault(name, results[result].arguments[1])
    scores = next((step.tiles[0] for step in steps if step.step == "peak"), None)
    fit = Fit(products, scores, results, operands, [step for step in steps if step.step == "load"], most_parts)
    is_plain = len(results) == len(tiles) and found.shape[1] <= MOST_BLOCKS * KEPT
    return fit if is_plain and _suits_the_tensor_cores(fit, found) and _suits_shared_memory(fit) else None


def beats_the_sweeps(fit: Fit, found: Backward) -> bool:
    """It skips no tiles, and gains only where the sweeps would read a [queries, keys] tensor again."""
    keys = found.shape[1]
    if keys <= KEPT // 2 or not found.square_loads():
        return False
    if len(fit.products) > 1:
        has_wide_output = "of_output" in fit.results and fit.operands["value"].shape[1] > _NARROW_OUTPUT
        if has_wide_output or skips_many_tiles(schedule(found, fit.most_parts, keeps_products=False)):
            return False
    if not fit.scores:
        return keys <= _QUICK_KEYS
    _, lag = fit.ring() or (0, 0)
    return keys <= (_QUICK_SOFTMAX_KEYS if lag > 1 else _HURRIED_SOFTMAX_KEYS)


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
