"""A whole backward pass as one Triton loop, in which the blocks of a matrix exchange its rows' statistics.

A tile is [keys, queries]. It passes through all of the launch's sweeps, with an exchange after each.
"""

import math

from kernelarc.compiler.codegen.sweep_inputs import pieces
from kernelarc.compiler.codegen.sweep_kernel import KernelWriter
from kernelarc.compiler.codegen.sweep_tiles import rounded
from kernelarc.compiler.patterns.score_tiles import STATISTICS, Tile, steps_of
from kernelarc.compiler.schedule.score_sweeps import Sweep


class JointWriter(KernelWriter):
    imports = (*KernelWriter.imports, ("joint_sweep", "exchange"), ("sweeping", "add"))
    parameters = (*KernelWriter.parameters, "mail, THREADS: tl.constexpr,")

    def _part(self, tile: str) -> str:
        return self.new("part", f"tl.sum({tile}, 0, keep_dims=True)", self.loop)

    def _own_softmax(self, sweep: Sweep, scores: Tile) -> tuple[str, list[str]]:
        """Returns the weights relative to this block's own peak, and its parts of the sweep's statistics."""
        visible = self.new("scores", self.whole(scores, -math.inf), self.loop)
        peak = self.new("peak", f"tl.max({visible}, 0, keep_dims=True)", self.loop)
        weights = self.new("weights", f'tl.exp({visible} - tl.where({peak} == float("-inf"), 0.0, {peak}))', self.loop)
        for step in self.launch.steps(sweep.results):
            if step.step == "softmax" and step.tiles[0] is scores:
                self.in_loop[step] = self.new("softmax", rounded(weights, step.dtype), self.loop)
        return weights, [peak, self._part(weights)]

    def _normalise(self, sweep: Sweep, weights: str, own_peak: str, totals: list[str]) -> dict[Tile, str]:
        """Replaces all that `_own_softmax` has left, and returns the statistics."""
        peak, total, *sums = totals
        share = self.new("share", f"1 / {total}", self.loop)
        factor = self.new("factor", f"tl.exp({own_peak} - {peak}) * {share}", self.loop)
        steps = self.launch.steps(self.launch.results)
        softmaxes = {step for step in steps if step.step == "softmax" and step.tiles[0] is sweep.scores}
        for step in steps:
            if step in softmaxes:
                self.in_loop[step] = self.new("softmax", rounded(f"{weights} * {factor}", step.dtype), self.loop)
            elif softmaxes.intersection(steps_of([step])):
                self.in_loop.pop(step, None)
        named = {"peak": [peak], "share": [share], "sum": [f"{one} * {share}" for one in sums]}
        return {result: named[result.step].pop(0) for result in sweep.results if result.step in STATISTICS}

    def _add_to_queries(self, result: Tile, sweep: Sweep) -> None:
        factor = result.arguments[1]
        pairs = self.pairs(self._left_parts(result, sweep), self.heads(factor, result, "first", "KEPT"))
        for index, (column, width) in enumerate(pieces(factor.shape[1])):
            step = self.new("step", f"tl.zeros((SWEPT, {width}), tl.float32)", self.loop)
            self.loop += [f"{step} = tl.dot({left}.T, {right[index]}, {step})" for left, right in pairs]
            self.loop.append(f"add({self.tensor(result, 'SWEPT', width)}, member, start, {column}, {step}, blocks)")

    def _write(self, result: Tile, sweep: Sweep, totals: dict[Tile, list[str]]) -> None:
        if result.step == "transposed_matmul":
            totals[result] = self._matmul(result, sweep)
        elif result.step == "matmul":
            self._add_to_queries(result, sweep)
        elif result.step not in STATISTICS:
            tile = f"tl.broadcast_to({self.tile(result)}, (KEPT, SWEPT)).T"
            self.loop.append(f"store({self.tensor(result, 'SWEPT', 'KEPT')}, member, start, first, {tile})")

    def _exchange(self, sweep: Sweep) -> None:
        sums = [result for result in sweep.results if result.step == "sum"]
        weights, parts = self._own_softmax(sweep, sweep.scores) if sweep.scores else ("", [])
        parts += [self._part(self.whole(result.tiles[0], 0.0)) for result in sums]
        call = f"exchange(box, ({', '.join(parts)},), first // KEPT, blocks, THREADS, {bool(weights)})"
        gathered = self.new("gathered", call, self.loop)
        self.loop.append(f"box += {len(parts)} * blocks * SWEPT")
        names = [f"{gathered}[{index}]" for index in range(len(parts))]
        found = self._normalise(sweep, weights, parts[0], names) if weights else dict(zip(sums, names, strict=True))
        for result, formula in found.items():
            name = self.in_loop[result] = self.new("statistic", rounded(formula, result.dtype), self.loop)
            if result.step == "sum":
                self.loop.append(f"store({self.tensor(result, 'SWEPT', 1)}, member, start, 0, {name}.T)")

    def _sweeps(self) -> list[str]:
        launch = self.launch
        self._start_loop(launch.sweeps[0].band, goes_back=False)
        statistics = sum(result.step in STATISTICS for result in launch.results)
        self.loop += [
            f"inside &= (kept < {self.kept}) | ({self.kept} % KEPT == 0)",
            f"number = member.to(tl.int64) * (({self.swept} + SWEPT - 1) // SWEPT) + index",
            f"box = mail + number * ({statistics} * blocks * SWEPT)",
        ]
        self._write_products(launch.results)
        totals: dict[Tile, list[str]] = {}
        for sweep in launch.sweeps:
            for result in sweep.results:
                self._write(result, sweep, totals)
            if any(result.step in STATISTICS for result in sweep.results):
                self._exchange(sweep)
        return self.totals + self._loops() + self._ending(totals, None, launch.sweeps[-1])
