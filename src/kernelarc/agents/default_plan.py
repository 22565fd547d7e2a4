"""The default plan, which is a campaign's first candidate, and the agent that proposes it."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence

from kernelarc.agents.builtin import BuiltInAgent, Idea, joined_at_first_priors
from kernelarc.agents.pipeline import MOVES
from kernelarc.agents.protocol import Proposal, View
from kernelarc.agents.site_search import ProblemSites
from kernelarc.agents.space import Space, describe, recipe_key
from kernelarc.agents.strategy import Strategy
from kernelarc.compiler.effects import may_alias
from kernelarc.compiler.ir import is_tensor, operation, value
from kernelarc.compiler.move import Phase
from kernelarc.compiler.passes.host_overhead import BRANCHES, CUDA_GRAPH
from kernelarc.compiler.passes.recompute import RECOMPUTE
from kernelarc.compiler.program import Program, Role
from kernelarc.compiler.schedule.segments import body, compilable_runs
from kernelarc.compiler.schedule.statements import Kind, of_runs
from kernelarc.compiler.sites import SITES
from kernelarc.problem.recipe import Recipe
from kernelarc.store.kernel_table import KernelTable
from kernelarc.store.records import Line

_INDUCTOR = "inductor"
_EXACT_FUSION = "exact_fusion"
_ROW_KERNELS = "row_kernels"
# For the convolutions that the default plan leaves. They may lose to Inductor, so they need a judge.
_FOR_CONVOLUTIONS = ("triton_convolution", "direct_convolution", "channels_last")
# No kernel of ours that sums. Inductor comes in only where `exact_fusion` does not, as when `torch.compile` is right.
_CAUTIOUS = ("no_host_sync", "hoist_constants", _EXACT_FUSION, _INDUCTOR, CUDA_GRAPH.name, BRANCHES.name)
_FEW_LAUNCHES = 3  # in device time, a CUDA graph's copy of the outputs costs more than the gaps between so few
_ATOMIC = ("index_add", "index_add_", "scatter_add", "scatter_add_")
_MOST_COPIED_BYTES = 1 << 29  # which take longer than the host needs for a plan's launches
_MOST_BRANCHED_NODES = 100  # a plan with branches keeps all its temporaries, and writes out every layer
_MOST_COMPILED_NODES = 600  # Inductor takes about half a minute for so many


def _compiles_quickly(program: Program) -> bool:
    """Dynamo unrolls a reference that does not trace, and the `torch.compile` baseline tries that already."""
    if program.graph is None:
        return program.has_parts
    if len(program.nodes) <= _MOST_COMPILED_NODES or program.is_bucketed:
        return len(program.nodes) <= _MOST_COMPILED_NODES
    # Kernels cut a model's layers into equal runs, and each of those is compiled once.
    runs = of_runs(compilable_runs(program), Kind.COMPILED)
    distinct = {run.outline(program.target.device): len(run.nodes) for run in runs}
    return sum(distinct.values()) <= _MOST_COMPILED_NODES


def _has_few_launches(program: Program) -> bool:
    calls = [node for node in body(program) if node.target is not operator.getitem and not may_alias(node)]
    return program.graph is not None and len(calls) <= _FEW_LAUNCHES


def _would_copy_much(program: Program) -> bool:
    """A CUDA graph copies an input unless a trial with NaN agrees. FP8 has no such trial, and atomics may fail it."""
    has_atomics = any(operation(node) in _ATOMIC and value(node).is_floating_point() for node in program.nodes)
    inputs = [node for node in program.nodes if node.op == "placeholder" and is_tensor(node)]
    tensors = [value(node) for node in inputs if program.role(node) is not Role.WEIGHT]
    return sum(tensor.nbytes for tensor in tensors if has_atomics or tensor.itemsize == 1) > _MOST_COPIED_BYTES


def _without(recipe: Recipe, *moves: str) -> Recipe:
    return {move: knobs for move, knobs in recipe.items() if move not in moves}


def untuned_recipe(strategy: Strategy, space: Space) -> Recipe:
    """Returns a family that binds the whole reference, or else the strategy's moves as their cost models set them."""
    bound = [name for name, move in MOVES.items() if move.phase is Phase.WHOLE]
    return joined_at_first_priors(bound, space) or _worthwhile(strategy.together, space)


def _worthwhile(moves: Sequence[str], space: Space) -> Recipe:
    """Returns a recipe of those that apply, but for any that would cost more than it gains."""
    is_short = all(len(program.nodes) <= _MOST_BRANCHED_NODES for program in space.programs)
    recipe = joined_at_first_priors([move for move in moves if is_short or move != BRANCHES.name], space)
    kernels = space.rewritten(_without(recipe, _INDUCTOR))
    has_few_launches = not space.counts_the_host and all(map(_has_few_launches, kernels))
    if has_few_launches or any(map(_would_copy_much, space.programs)):
        recipe = _without(recipe, CUDA_GRAPH.name, BRANCHES.name)
    is_quick = all(map(_compiles_quickly, space.programs)) or all(map(_compiles_quickly, kernels))
    return recipe if is_quick else _without(recipe, _INDUCTOR)


def _cautious_recipe(space: Space) -> Recipe:
    recipe = _worthwhile(_CAUTIOUS, space)
    priors = space.priors.get(_EXACT_FUSION) if _EXACT_FUSION in recipe else None
    return recipe | {_EXACT_FUSION: priors[-1]} if priors else recipe  # with channels last, where that keeps the bits


class DefaultAgent(BuiltInAgent):
    """Proposes the default plan alone. On a GPU it then leaves out each of its moves in turn, and tunes them."""

    def __init__(self, strategy: Strategy, space: Space, seed: int, table: KernelTable) -> None:
        super().__init__(strategy, space, seed)
        self._untuned = functools.cache(lambda: untuned_recipe(strategy, space))
        self.sites = ProblemSites(space, self._untuned, table)

    def first_line(self) -> Line | None:
        base = self._untuned()
        with contextlib.suppress(Exception):  # the site tuner meets the same fault, and reports it
            base = self.sites.on_top_of(base)
        # On a CPU each compilation holds up all timing, and the other agents cover these moves.
        moves = tuple(move for move in base if move != SITES and self._space.target.is_gpu)
        return Line(agent=self.name, number=0, label=self._strategy.label, role="structural", base=base, moves=moves)

    def draft(self, view: View) -> Line | None:
        return None

    def propose(self, line: Line, view: View) -> list[Proposal]:
        """If the default plan is rejected, the next keeps the reference's own sums, and so should pass."""
        is_rejected = view.attempts == 1 and view.history[0].evidence.failure is not None
        if is_rejected and self._space.target.is_gpu:
            recipe = _cautious_recipe(self._space)
            if recipe and recipe_key(recipe) not in view.tried:
                return [Proposal(recipe, self._space.render(recipe), f"cautious plan: {describe(recipe)}")]
        return super().propose(line, view)

    def _batch(self, view: View) -> int:
        return super()._batch(view) if view.attempts else 1

    def _openings(self, line: Line, rank: int) -> Iterator[Idea]:
        if not line.base:
            return
        yield Idea(line.base, "default plan")
        for prior in self._space.priors.get(RECOMPUTE.name, ()):  # a CUDA graph's pool counts against the limit too
            yield Idea(_without(line.base, CUDA_GRAPH.name, BRANCHES.name) | {RECOMPUTE.name: prior}, "try")
        if any(move in self._space.priors for move in _FOR_CONVOLUTIONS):
            yield Idea(joined_at_first_priors([*self._untuned(), *_FOR_CONVOLUTIONS], self._space), "try")
        if not self._space.target.is_gpu:
            return
        # Inductor was too slow to come first, or the verdict on `torch.compile` has changed its first prior since.
        if _INDUCTOR in self._strategy.together:
            for prior in self._space.priors.get(_INDUCTOR, [])[:1]:
                yield Idea(line.base | {_INDUCTOR: prior}, "try")
                if _ROW_KERNELS in line.base:  # they may have left it nothing to compile
                    yield Idea(_without(line.base, _ROW_KERNELS) | {_INDUCTOR: prior}, "try")
        if SITES in line.base:  # a tolerance may rule out a kernel that won in another campaign
            yield Idea(self._untuned(), "try")
        yield from super()._openings(line, rank)
