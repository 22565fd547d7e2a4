"""Makes a plan for one kind of call of a graph: the default one at once, or the best that a search finds."""

import math
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from kernelarc.agents.builtin import joined_at_first_priors
from kernelarc.agents.site_search import ProblemSites, family_of
from kernelarc.agents.space import MOVES, Space, Start, compatible, describe, recipe_key
from kernelarc.agents.strategy import built_in_strategies
from kernelarc.api.backend.known_plans import GraphPlan
from kernelarc.api.backend.library_kernels import library_recipe
from kernelarc.api.loading import is_reference
from kernelarc.api.search import run_search
from kernelarc.campaign.breakdown import LIBRARY
from kernelarc.campaign.settings import Settings
from kernelarc.campaign.site_tuning import table_for
from kernelarc.capture.graph import GraphCall
from kernelarc.compiler.ir import Untraceable
from kernelarc.compiler.passes.host_overhead import BRANCHES, CUDA_GRAPH
from kernelarc.compiler.program import Program
from kernelarc.compiler.sites import Site
from kernelarc.device.target import Target, present_target
from kernelarc.families import builds, hopper_gemm, split_fp32, thin_matmul
from kernelarc.guard.devices import versions
from kernelarc.guard.runner.clocks import WALL
from kernelarc.kernels.cuda.hopper import multiprocessors
from kernelarc.problem.cache import private_cache
from kernelarc.problem.errors import InputError
from kernelarc.problem.model import Input, Problem, Tolerance, Workload
from kernelarc.problem.recipe import Recipe
from kernelarc.problem.shapes import Observation, Shape, Traits
from kernelarc.runtime.dispatch import gate
from kernelarc.runtime.flags import read_flags
from kernelarc.runtime.torch_compat.inductor import as_a_compiler
from kernelarc.store.names import DEFAULT
from kernelarc.store.records import SiteResult

_TOGETHER = next(strategy.together for strategy in built_in_strategies() if strategy.name == DEFAULT)
DEFAULT_MOVES = tuple(move for move in _TOGETHER if move != BRANCHES.name)  # only a judge can tell if those pay
# The library, and these families.
_FOR_ANY_SIZE = ("", hopper_gemm.HOPPER_GEMM.name, split_fp32.SPLIT_FP32.name, thin_matmul.THIN_MATMUL.name)


class _DefaultSpace(Space):
    """Has only the default plan's moves, and rewrites the graph as seldom as it can: a first call waits for that."""

    _latest: tuple[str, Any] = ("", None)  # the moves that applied last time, and the programs that they gave

    def is_for_this_device(self, move: str) -> bool:
        return move in DEFAULT_MOVES and super().is_for_this_device(move)

    def _offer(self, name: str, start: Start, strict: bool) -> bool:
        """Whether it applies shows when it is joined to the others."""
        self.knobs[name], self.priors[name] = MOVES[name].options(start.programs, strict)
        return False

    def _apply(self, recipe: Recipe, shape: int, until: type[Site] | None = None) -> tuple[list[Program], set[str]]:
        if until is None and self._latest[0] == recipe_key(recipe):
            return self._latest[1], set(recipe)
        programs, applied = super()._apply(recipe, shape, until)
        if until is None and applied:
            self._latest = (recipe_key({name: recipe[name] for name in applied}), programs)
        return programs, applied

    def default_recipe(self) -> Recipe:
        """Joins all moves at once, and then those that had to wait for a slot. Each try rewrites the whole graph."""
        waiting = [move for move in DEFAULT_MOVES if self.priors.get(move)]
        recipe: Recipe = {}
        while True:
            joined = dict(recipe)
            for move in waiting:
                if compatible([*joined, move]):
                    joined[move] = self.priors[move][0]
            if joined == recipe:
                return recipe
            waiting = [move for move in waiting if move not in joined]
            recipe = self.without_idle_moves(joined)
            if not recipe:  # a move that cannot take sizes that vary undoes all
                return joined_at_first_priors(DEFAULT_MOVES, self)

    def start_builds(self, recipe: Recipe) -> None:
        """Our kernels are then built while Inductor compiles the rest."""
        for program in self._apply(recipe, 0)[0]:
            builds.start(program, multiprocessors(self.target.device.index))


def _keep_kernels_for_any_size(sites: ProblemSites) -> None:
    """The table has times at the first call's sizes. Of those kernels, the best that takes any size serves all."""
    for search in sites.searches():
        search.times = {choice: time for choice, time in search.times.items() if family_of(choice) in _FOR_ANY_SIZE}
        search.is_compared = bool(search.times)


def _space_of(call: GraphCall, target: Target) -> _DefaultSpace:
    """Nothing runs. With no outputs to go by, no family binds the graph by signature: only a judge may trust that."""
    arguments = call.signature.arrange(call.inputs)
    described = tuple(map(gate.describe, arguments))
    seen = Observation(
        inputs=call.hollow_arguments(),
        outputs=(),
        described=described,
        varying=frozenset(),
        destinations=[],
        updates_inputs=False,  # the trace finds out
        traits=Traits(),
        seconds=0.0,
        head_start=0.0,
        moved_bytes=0,
        arena_bytes=0,
        peak_bytes=0,
        large=None,
        flop=0,
        dtype=torch.float32,
    )
    names = call.signature.parameters
    inputs = tuple(Input(name=name, kind="weights" if name == "weights" else "example") for name in names)
    workload = Workload(id="0", label="the call", axes={}, inputs=inputs)
    problem = Problem(name="graph", reference="", outputs={}, workloads=(workload,), origin="function")
    shape = Shape(workload.label, (0,), described, seen, {}, (), [])
    with as_a_compiler():
        space = _DefaultSpace(problem, call.signature.reference, [shape], range(len(inputs)), target)
    if call.signature.open:
        space.withdraw(CUDA_GRAPH.name)  # each size gets its own. See replays.py
    return space


def default_plan(call: GraphCall, target: Target | None = None) -> GraphPlan:
    """Returns the default recipe, with the kernel table's best on each site. Raises Untraceable if there is none."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(call.device.type, enabled=False):
        space = _space_of(call, target or present_target(call.device))
        [program] = space.programs
        if program.graph is None:
            raise Untraceable(program.untraced_because)
        untuned = space.default_recipe()
        table = table_for(space.target.name, versions(call.device), WALL, read_flags())
        if kernels := library_recipe(call, program, table):
            untuned = space.without_idle_moves(untuned | kernels)
        sites = ProblemSites(space, lambda: untuned, table)
        if call.signature.open:
            _keep_kernels_for_any_size(sites)
        recipe = sites.on_top_of(untuned)
        if space.target.is_present and space.target.is_hopper:
            space.start_builds(recipe)
        source = space.render(recipe)
        if is_reference(source):
            raise Untraceable("no move applies to it")
        places: list[Any] = call.signature.places  # no ruler is updated
        placeholders = [node for node in program.nodes if node.op == "placeholder"]
        state = set(program.state)
        updated = tuple(place for place, node in zip(places, placeholders, strict=True) if node in state)
        return GraphPlan(source=source, recipe=describe(recipe), updated=updated, sites=_listed(sites, recipe))


def _listed(sites: ProblemSites, recipe: Recipe) -> tuple[SiteResult, ...]:
    found = []
    for search in sites.searches():
        choice = search.choice_under(recipe)
        seconds = search.times.get(choice, math.inf)
        site = SiteResult(
            label=search.site.label,
            count=search.counts.total(),
            kernel=family_of(choice) or LIBRARY,
            seconds=seconds if math.isfinite(seconds) else None,
            floor=0.0,  # only a campaign measures the roofline
        )
        found.append(site)
    return tuple(found)


def searched_plan(call: GraphCall, updated: tuple[int, ...], seconds: float, budget: float) -> GraphPlan:
    """The campaign holds a copy of the inputs and weights, and is deleted at its end."""
    began = time.monotonic()
    capture = call.capture()
    trains = call.graph.trains
    with tempfile.TemporaryDirectory(dir=private_cache("searches")) as scratch:
        problem = capture.problem(Path(scratch), Tolerance(source="none"))
        if not (trains or capture.has_the_functions_signature):
            raise InputError(f"a search cannot take it whole ({capture.why_broken})")
        left = max(seconds - (time.monotonic() - began), seconds / 2)  # saving a large model's weights takes a while
        # Libraries would keep the first call waiting long past its budget, and Dynamo has loaded the compiler anyway.
        is_cpu = call.device.type == "cpu"
        settings = Settings(budget=left, objective="wall", builds_libraries=False, waits_for_baseline=is_cpu)
        source, summary = run_search(capture, problem, settings, Path(scratch, "campaign"))
    # Without that verdict, the result could be slower than the default plan.
    if not any(agent.name == DEFAULT and agent.candidates for agent in summary.agents):
        raise InputError(f"{seconds:.0f} s were too few to judge the default plan")
    return GraphPlan(
        source=None if is_reference(source) else source,
        recipe="; ".join(dict.fromkeys(shape.choice for shape in summary.shapes)),
        updated=updated,
        sites=tuple(site for shape in summary.shapes for site in shape.sites),
        times=summary.shapes[0].times if len(summary.shapes) == 1 else {},
        budget=budget,
        interface=capture.interface.as_json() if trains else None,
    )
