"""A launch of sweeps as a Triton kernel: its loops, and the sums that they carry."""

import math

from kernelarc.compiler.codegen.bundle import PACKAGE
from kernelarc.compiler.codegen.sweep_inputs import count_parts, definition, pieces
from kernelarc.compiler.codegen.sweep_tiles import TileWriter, rounded, triton_type
from kernelarc.compiler.codegen.sweep_tilings import Share
from kernelarc.compiler.ir import Code
from kernelarc.compiler.patterns.score_bands import Band
from kernelarc.compiler.patterns.score_tiles import MATMULS, NARROW, STATISTICS, Tile, exact_dtype
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.score_sweeps import Launch, Sweep, is_split
from kernelarc.kernels.attention.sweeping import Access
from kernelarc.ops.operators import Generated
from kernelarc.problem.candidate import content_hash

_NEIGHBOURS = 32  # matrices whose blocks start together, so that their operands stay in L2
_COLUMN = "tl.zeros((KEPT, 1), tl.float32)"
_IDLE_PRODUCT = "tl.dot(tl.zeros((KEPT, 16), tl.bfloat16), tl.zeros((16, SWEPT), tl.bfloat16))"


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class KernelWriter(TileWriter):
    imports: tuple[tuple[str, str], ...] = (("sweeping", "as_bf16, load, store, tanh, thirds"),)
    parameters: tuple[str, ...] = ("KEPT: tl.constexpr, SWEPT: tl.constexpr, STAGES: tl.constexpr,",)

    def __init__(self, launch: Launch, share: Share) -> None:
        super().__init__(launch)
        self.heads_summed, self.splits = share
        self.own = "member" if share == Share() else "own"  # the matrix of its results that a block writes
        self.kept, self.swept = launch.shape[::-1] if launch.keeps_keys else launch.shape
        self.totals: list[str] = []  # the lines that start a sweep's sums

    def _softmax(self, scores: Tile, sweep: Sweep) -> tuple[str, str]:
        """Until the sweep ends, weights are relative to the peak so far. Returns that peak, and their total."""
        peak = self.new("peak", 'tl.full((KEPT, 1), float("-inf"), tl.float32)', self.totals)
        total = self.new("total", _COLUMN, self.totals)
        visible = self.whole(scores, -math.inf)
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
                self.in_loop[step] = self.new("softmax", rounded("weights", step.dtype), self.loop)
        return peak, total

    def _sum(self, result: Tile, sweep: Sweep) -> list[str]:
        total = self.new("total", _COLUMN, self.totals)
        decayed = f"{total} * decay" if sweep.scores else total
        terms = self.whole(result.tiles[0], 0.0)
        self.loop.append(f"{total} = {decayed} + tl.sum({terms}, 1, keep_dims=True)")
        return [total]

    def _left_parts(self, result: Tile, sweep: Sweep) -> list[str]:
        tile, factor = result.arguments
        whole = self.whole(tile, 0.0)
        steps = self.launch.steps([tile])
        is_loaded = all(step.step in ("load", "cast") or step in self.launch.stored for step in steps)
        is_copied = is_loaded and len(sweep.results) == 1 and not is_split(result) and not self.launch.is_joint
        # This choice is always the first, but it gives the tile a product's layout. Triton would otherwise pass it
        # through shared memory, and might refill that too early: see `offline_triton.refills_a_tile_in_use`.
        if not is_copied and (is_loaded or not self.products):
            other = self.products[0] if self.products else _IDLE_PRODUCT
            whole = f"tl.where(start >= 0, {whole}, {other})"
        if not is_split(result):
            return [self.new("left", f"{whole}.to({triton_type(factor.dtype)})", self.loop)]
        parts = self.new("parts", f"thirds({whole})", self.loop)
        return [f"{parts}[{part}]" for part in range(count_parts(exact_dtype(tile), self.launch))]

    def _matmul(self, result: Tile, sweep: Sweep) -> list[str]:
        factor = result.arguments[1]
        pairs = self.pairs(self._left_parts(result, sweep), self.heads(factor, result, "start", "SWEPT"))
        totals = []
        for index, (_, width) in enumerate(pieces(factor.shape[1])):
            zeros = f"tl.zeros((KEPT, {width}), tl.float32)"
            total = self.new("total", zeros, self.totals)
            totals.append(total)
            if result.dtype in NARROW or result in self.launch.narrowed:
                decayed = f"{total} * decay" if sweep.scores else total
                self.loop += [f"{total} = tl.dot({left}, {right[index]}, {decayed})" for left, right in pairs]
                continue
            # The tensor cores add up only one tile. Triton would fold a plain addition into their product.
            step = self.new("step", zeros, self.loop)
            self.loop += [f"{step} = tl.dot({left}, {right[index]}, {step})" for left, right in pairs]
            self.loop.append(f"{total} = tl.fma({total}, {'decay' if sweep.scores else '1.0'}, {step})")
        return totals

    def _start_loop(self, band: Band, goes_back: bool) -> None:
        """A second sweep starts where the first has ended, since L2 still holds those tiles."""
        low, high = (-band.high, -band.low) if self.launch.keeps_keys else band
        begin = f"tl.maximum(first + {low}, 0) // SWEPT" if low > 1 - self.kept else "0"
        end = f"tl.minimum(first + KEPT + {high}, {self.swept})" if high < self.swept - 1 else str(self.swept)
        self.before += [
            f"end = tl.maximum(({end} + SWEPT - 1) // SWEPT, 1)",
            f"begin = tl.minimum({begin}, end - 1)",
        ]
        if self.splits > 1:
            self.before += [
                f"run = (end - begin + {self.splits - 1}) // {self.splits}",
                f"begin += own % {self.splits} * run",
                "end = tl.minimum(begin + run, end)",
            ]
        self.before.append(f"opening = {'(end - 1)' if goes_back else 'tl.minimum(begin, end - 1)'} * SWEPT")
        following = "tl.maximum(start - SWEPT, 0)" if goes_back else "tl.minimum(index + 1, end - 1) * SWEPT"
        dividing = self.swept & -self.swept  # the largest tile that leaves no remainder
        self.loop += [
            f"start = {'(begin + end - 1 - index)' if goes_back else 'index'} * SWEPT",
            f"following = {following}",
            "swept = start + tl.arange(0, SWEPT)[None, :]",
            f"diagonal = {'kept - swept' if self.launch.keeps_keys else 'swept - kept'}",
            f"inside = tl.broadcast_to((swept < {self.swept}) | (SWEPT <= {dividing}), (KEPT, SWEPT))",
        ]

    def _ending(self, totals: dict[Tile, list[str]], softmax: tuple[str, str] | None, sweep: Sweep) -> list[str]:
        lines: list[str] = []
        if softmax:
            share = self.new("share", f"1 / {softmax[1]}", lines)
            lines += [f"{total} *= {share}" for names in totals.values() for total in names]
            totals = totals | {result: [softmax[0]] for result in sweep.results if result.step == "peak"}
            totals |= {result: [share] for result in sweep.results if result.step == "share"}
        for result, names in totals.items():
            columns = pieces(result.arguments[1].shape[1]) if result.step in MATMULS else [(0, 1)]
            for (start, width), name in zip(columns, names, strict=True):
                lines.append(f"store({self.tensor(result, 'KEPT', width)}, {self.own}, first, {start}, {name})")
            if result.step in STATISTICS:
                self.known[result] = self.new("statistic", rounded(names[0], result.dtype), lines)
        return lines

    def _write_products(self, results: list[Tile]) -> None:
        for step in self.launch.steps(results):
            if step.step == "product":
                self.tile(step)

    def _sweep(self, sweep: Sweep, goes_back: bool) -> list[str]:
        self.start_sweep()
        self.totals = []
        self._start_loop(sweep.band, goes_back)
        self._write_products(sweep.results)
        softmax = self._softmax(sweep.scores, sweep) if sweep.scores else None
        totals: dict[Tile, list[str]] = {}
        for result in sweep.results:
            if result.step == "sum":
                totals[result] = self._sum(result, sweep)
            elif result.step in MATMULS:
                totals[result] = self._matmul(result, sweep)
            elif result.step not in STATISTICS:
                tile = self.tile(result)
                self.loop.append(f"store({self.tensor(result, 'KEPT', 'SWEPT')}, member, first, start, {tile})")
        return self.totals + self._loops() + self._ending(totals, softmax, sweep)

    def _loops(self) -> list[str]:
        lines = [*self.before, "for index in tl.range(begin, end, num_stages=STAGES):", *_indented(self.loop)]
        if self.heads_summed > 1:
            member = f"member = own * {self.heads_summed} + head"
            lines = [f"for head in range({self.heads_summed}):", *_indented([member, *lines])]
        elif self.splits > 1:
            lines.insert(0, f"member = own // {self.splits}")
        return lines

    def _sweeps(self) -> list[str]:
        sweeps = enumerate(self.launch.sweeps)
        return [line for index, sweep in sweeps for line in self._sweep(sweep, goes_back=index % 2 == 1)]

    def _place(self) -> list[str]:
        """Under a causal mask the blocks with most tiles start first, so that the short ones fill the end."""
        count = self.launch.count // self.heads_summed * self.splits
        is_even = self.launch.sweeps[-1].band == Band.whole(self.launch.shape)
        neighbours = 1 if is_even else max(size for size in range(1, _NEIGHBOURS + 1) if count % size == 0)
        block = f"tl.program_id(0) // {neighbours} % blocks"
        earlier = f"tl.program_id(0) // (blocks * {neighbours}) * {neighbours}"
        return [
            f"blocks: tl.constexpr = ({self.kept} + KEPT - 1) // KEPT",
            f"{self.own} = {earlier} + tl.program_id(0) % {neighbours}",
            f"first = ({block if self.launch.keeps_keys else f'blocks - 1 - {block}'}) * KEPT",
            "kept = first + tl.arange(0, KEPT)[:, None]",
        ]

    def function(self) -> str:
        lines = self._place() + self._sweeps()
        parameters = [f"tensor{index}, LAYOUT{index}: tl.constexpr," for index in self.accesses.values()]
        parameters += self.parameters
        return "\n".join(["@triton.jit", "def sweep(", *_indented(parameters), "):", *_indented(lines), ""])


def _module(writer: KernelWriter, function: str, package: str) -> str:
    imported = "\n".join(f"from {package}.kernels.attention.{name} import {names}" for name, names in writer.imports)
    return f"import triton\nimport triton.language as tl\n\n{imported}\n\n\n{function}"


def carried(program: Program, writer: KernelWriter) -> tuple[Code, list[Access]]:
    """Returns the kernel, in a file of its own, and the tiles that it takes."""
    function = writer.function()
    source = _module(writer, function, PACKAGE)
    name = f"sweep_{content_hash(source)}"
    program.files[f"{name}.py"] = source
    plain = definition(writer.launch, writer.heads_summed, writer.splits)
    generated = Generated(_module(writer, function, "kernelarc"), "sweep", plain)
    return Code(f"{name}.sweep", generated), list(writer.accesses)
