"""Divides attention's backward pass into sweeps, and those into launches.

In a sweep, each block of a kernel keeps some queries and passes along the keys, or the other way round. On each tile it
computes what its results need, and adds to them. A row's statistics are known from the next sweep on.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.effects import is_mutation, is_unknown
from kernelarc.compiler.ir import is_tensor, value
from kernelarc.compiler.patterns.score_bands import Band, live_band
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

_SPARSE = 0.65  # the share of the scores that the sweeps visit
_MOST_SUMS = 320  # columns of FP32 sums, which take half as many of a thread's 255 registers


class Sweep(NamedTuple):
    results: list[Tile]
    band: Band  # outside which it has nothing to do

    @property
    def scores(self) -> Tile | None:
        """Those of the softmax whose statistics it finds."""
        return next((result.tiles[0] for result in self.results if result.step == "peak"), None)


@dataclass
class Launch:
    count: int  # of its matrices
    shape: tuple[int, int]  # queries and keys
    most_parts: int  # the BF16 numbers that stand for an FP32 one
    stored: dict[Tile, Band]  # what earlier launches have left in memory, and where
    sweeps: list[Sweep] = field(default_factory=list)
    is_one_pass: bool = False  # its one sweep has all results, and goes to the CUDA kernel
    is_joint: bool = False  # each tile passes through all its sweeps at once, and blocks exchange the statistics
    narrowed: frozenset[Tile] = frozenset()  # FP32 results that end in 16 bits, which truncated sums cannot harm

    @property
    def results(self) -> list[Tile]:
        return [result for sweep in self.sweeps for result in sweep.results]

    @property
    def keeps_keys(self) -> bool:
        return self.is_joint or (self.results[0].step == "transposed_matmul" and not self.is_one_pass)

    def steps(self, results: list[Tile]) -> list[Tile]:
        return steps_of(map(swept_by, results), self.stored)


def is_split(tile: Tile) -> bool:
    """Whether a product or a matmul has an operand that the tensor cores cannot take as it is."""
    dtypes = {exact_dtype(one) if isinstance(one, Tile) else one.dtype for one in tile.arguments}
    return dtypes not in ({torch.bfloat16}, {torch.float16})


def ends_narrow(result: Node) -> bool:
    """Whether all that is computed from it is rounded to 16 bits.

    Tensor cores truncate their sums. Over all the queries, that would show in a result that stays FP32.
    """
    waiting = [result]
    seen = {result}
    for node in waiting:  # it grows
        if node.op == "output" or is_mutation(node) or is_unknown(node):
            return False
        if not (is_tensor(node) and value(node).dtype in NARROW):
            waiting += node.users.keys() - seen
            seen.update(node.users)
    return True


def is_costly(tile: Tile) -> bool:
    """Whether it is a product of two FP32 operands, which takes six on the tensor cores."""
    return tile.step == "product" and all(operand.dtype == torch.float32 for operand in tile.arguments)


def is_proportional(tile: Tile, scores: Tile) -> bool:
    """Whether it is that softmax times something else, so that a sweep can sum it now and normalise the sum later."""
    if tile.step == "softmax":
        return tile.tiles[0] is scores
    weighted = [one for one in tile.tiles if _reads_softmax(one, scores)]
    if len(weighted) != 1 or not is_proportional(weighted[0], scores):
        return False
    return tile.step in ("cast", "mul", "neg") or (tile.step == "div" and weighted[0] is tile.arguments[0])


def _reads_softmax(tile: Tile, scores: Tile) -> bool:
    return any(step.step == "peak" and step.tiles[0] is scores for step in steps_of([tile]))


def results_of(found: Backward) -> list[Tile]:
    """Returns them with the statistics that no call stands for."""
    results = list(dict.fromkeys(found.results.values()))
    for result in results:  # it grows
        needed = steps_of([swept_by(result)])
        results += [step for step in needed if step.step in STATISTICS and step not in results]
    return results


def _first_softmax(ready: list[Tile]) -> list[Tile]:
    """Returns its two statistics, or nothing."""
    peaks = [one for one in ready if one.step == "peak"][:1]
    return peaks + [one for peak in peaks for one in ready if one.step == "share" and one.tiles == peak.tiles]


class _Scheduler:
    def __init__(self, found: Backward, most_parts: int, keeps_products: bool) -> None:
        self.found = found
        self.most_parts = most_parts
        self.keeps_products = keeps_products
        self.stored: dict[Tile, Band] = {}
        self.waiting = results_of(found)
        self.sources = found.sources()

    def _has_inputs(self, result: Tile) -> bool:
        steps = [result, *steps_of([swept_by(result)], self.stored)]
        operands = [one for step in steps for one in step.arguments if isinstance(one, Operand)]
        return all(source in self.stored for operand in operands for source in self.sources.get(operand.node, ()))

    def _lacks(self, result: Tile, launch: Launch) -> list[Tile]:
        """Returns the statistics that it waits for."""
        needed = [step for step in launch.steps([result]) if step.step in STATISTICS]
        return [step for step in needed if step not in self.stored and step not in launch.results]

    def _costly_products(self, results: list[Tile], launch: Launch) -> list[Tile]:
        products = [step for step in launch.steps(results) if is_costly(step) and step not in self.stored]
        return products if self.keeps_products else []

    def _has_room(self, results: list[Tile], launch: Launch) -> bool:
        matmuls = [result for result in results if result.step in MATMULS]
        widths = [matmul.arguments[1].shape[1] for matmul in matmuls]
        scratch = max(widths) if any(matmul.dtype == torch.float32 for matmul in matmuls) else 0
        fits = len(matmuls) < 2 or sum(widths) + scratch <= _MOST_SUMS
        return fits and len(self._costly_products(results, launch)) < 2

    def _band(self, results: list[Tile]) -> Band:
        bands = []
        for result in results:
            if result.step in (*STATISTICS, *MATMULS):
                nothing = -math.inf if result.step in ("peak", "share") else 0.0
                bands.append(live_band(result.tiles, nothing, self.found.shape))
            else:
                bands.append(Band.whole(self.found.shape))
        return Band(min(band.low for band in bands), max(band.high for band in bands))

    def _beside(self, softmax: list[Tile], summed: list[Tile], launch: Launch) -> list[Tile]:
        """Returns those of these sums that can be found along with a softmax's statistics."""
        summed = [one for one in summed if set(self._lacks(one, launch)) == set(softmax)]
        return [one for one in summed if is_proportional(one.tiles[0], softmax[0].tiles[0])]

    def _next_sweep(self, launch: Launch, keeps_keys: bool) -> Sweep | None:
        fitting = [one for one in self.waiting if (one.step == "transposed_matmul") == keeps_keys]
        fitting = list(filter(self._has_inputs, fitting))
        ready = [one for one in fitting if not self._lacks(one, launch)]
        results = _first_softmax(ready)
        if results:
            ready = self._beside(results, [one for one in fitting if one.step in ("sum", "matmul")], launch)
        for result in ready:
            if not results or self._has_room([*results, result], launch):
                results.append(result)
        if not results:
            return None
        self.waiting = [one for one in self.waiting if one not in results]
        band = self._band(results)
        for product in self._costly_products(results, launch):
            later = [one for one in self.waiting if product in launch.steps([one])]
            if later and not keeps_keys and band.holds(self._band(later)):
                results.append(self._worth_keeping(product, results, later, launch))
        return Sweep(list(dict.fromkeys(results)), band)

    def _worth_keeping(self, product: Tile, results: list[Tile], later: list[Tile], launch: Launch) -> Tile:
        """Returns the last tile of this sweep that has all that later ones need of a product, and holds no mask."""
        for tile in reversed(launch.steps(results)):
            steps = {step.step for step in launch.steps([tile])}
            is_plain = tile.dtype == torch.float32 and steps.isdisjoint(("band", *STATISTICS))
            if is_plain and product not in steps_of(map(swept_by, later), {tile, *launch.stored}):
                return tile
        return product

    def _next_launch(self) -> Launch:
        launch = Launch(self.found.count, self.found.shape, self.most_parts, dict(self.stored))
        # A sweep that finds statistics alone shares its launch with the next, which then reads its tiles from L2.
        while sweep := self._next_sweep(launch, keeps_keys=False):
            launch.sweeps.append(sweep)
            if any(result.step != "sum" for result in sweep.results):
                break
        if not launch.sweeps:
            sweep = self._next_sweep(launch, keeps_keys=True)
            assert sweep is not None
            launch.sweeps.append(sweep)
        return launch

    def launches(self) -> list[Launch]:
        found = []
        while self.waiting:
            found.append(self._next_launch())
            self.stored |= {result: sweep.band for sweep in found[-1].sweeps for result in sweep.results}
        return found

    def joint_launch(self) -> Launch | None:
        if not all(map(self._has_inputs, self.waiting)):
            return None
        launch = Launch(self.found.count, self.found.shape, self.most_parts, {}, is_joint=True)
        launch.narrowed = frozenset(tile for node, tile in self.found.results.items() if ends_narrow(node))
        while self.waiting:
            results = [one for one in self.waiting if not self._lacks(one, launch)]
            if softmax := _first_softmax(results):
                results = softmax + self._beside(softmax, [one for one in self.waiting if one.step == "sum"], launch)
            self.waiting = [one for one in self.waiting if one not in results]
            launch.sweeps.append(Sweep(results, Band.whole(self.found.shape)))
        return launch


def skips_many_tiles(launches: list[Launch]) -> bool:
    shape = launches[0].shape
    bands = [sweep.band for launch in launches for sweep in launch.sweeps]
    return sum(band.area(shape) for band in bands) <= _SPARSE * math.prod(shape) * len(bands)


def schedule_jointly(found: Backward, most_parts: int) -> Launch | None:
    """Returns one launch that reads each element once, or None if an operand is computed from a result."""
    return _Scheduler(found, most_parts, keeps_products=False).joint_launch()


def schedule(found: Backward, most_parts: int, keeps_products: bool) -> list[Launch]:
    """With `keeps_products`, a product of FP32 operands is computed once, and later sweeps read it from memory."""
    return _Scheduler(found, most_parts, keeps_products).launches()
