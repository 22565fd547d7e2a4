"""Shape gating: each shape's best behind one gate, judged again as a whole and measured for publication."""

import collections
import contextlib
import dataclasses
import math
from typing import NamedTuple

from kernelarc.agents.space import COMPILERS, Space, recipe_key
from kernelarc.campaign.breakdown import with_sites
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.libraries import with_libraries
from kernelarc.campaign.settings import Settings
from kernelarc.guard.calls import Rejected
from kernelarc.guard.check import unusable_reference
from kernelarc.guard.judge.evaluation import Submission
from kernelarc.guard.judge.judge import Judge, Measurement
from kernelarc.guard.judge.profile import busy_times
from kernelarc.guard.runner.clocks import CUPTI
from kernelarc.guard.timing.lock import Cost
from kernelarc.guard.tools import sanitizer
from kernelarc.guard.verdict import passed_times
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.recipe import Recipe
from kernelarc.store.names import BASELINE, EAGER, OURS, START, TORCH_COMPILE, holds_a_source
from kernelarc.store.records import Failure, Precision, Result, ShapeResult

FIRST_HEURISTIC = "cublaslt_heuristic"
_FIRST_HEURISTIC_RECIPE: Recipe = {"cublaslt": {"algorithm": 0}}
_COMPILED: Recipe = {TORCH_COMPILE: {}}
_LOSSY = (
    "the knobs of {count} shapes trade precision within what the problem's inputs allow: --precision strict forbids it"
)
_SECOND_CHANCE = 0.2  # the lead that gives a baseline back a shape which one disturbed pass took from it
_HOST_BOUND = 2  # times the result's wall time: a baseline that slow wins only while the host's gaps are hidden
_START_UP_SECONDS = 3.5  # new runners, and the first use of each library in them
_INDUCTOR_SECONDS = 2.0  # for its first use
_RELOAD_SECONDS = 0.5  # to fetch one shape from Inductor's cache


class _Usage(NamedTuple):
    peak_bytes: dict[str, int]
    busy_times: dict[str, float]


class _Refused(Exception):
    def __init__(self, contender: str, failure: Failure) -> None:
        self.contender = contender
        self.failure = failure


def closing_seconds(judge: Judge, ledger: Ledger) -> float:
    """An estimate, with room for measuring a second time. A likely winner may use that room to finish its duels."""
    recipes = [holder.recipe for holder in ledger.standings.holders.values()]
    compiled = sum(not recipe.keys().isdisjoint({*COMPILERS, TORCH_COMPILE}) for recipe in recipes)
    reloading = _INDUCTOR_SECONDS + _RELOAD_SECONDS * compiled if compiled else 0.0
    once = _START_UP_SECONDS + reloading + judge.measuring_seconds(len(ledger.standings.baselines) + 2)
    return once if ledger.duel_order.has_a_likely_winner else max(once, min(2 * once, ledger.budget.seconds / 5))


def _is_host_bound(baseline: str, wall_times: dict[str, float]) -> bool:
    return wall_times[baseline] > _HOST_BOUND * wall_times[OURS]


class Closing:
    def __init__(self, judge: Judge, ledger: Ledger, space: Space, settings: Settings) -> None:
        self._judge = judge
        self._ledger = ledger
        self._space = space
        self._settings = settings
        standings = ledger.standings
        self._baselines = {name: standings.baselines[name].recipe for name in standings.baseline_times}
        self._rivals = {name: ledger.submission(standings.baselines[name]) for name in self._baselines}
        if ledger.tried.get(recipe_key(_FIRST_HEURISTIC_RECIPE)):
            self._rivals[FIRST_HEURISTIC] = Submission(space.render(_FIRST_HEURISTIC_RECIPE), trusted=True)
        self._choices = [standings.holders[shape].recipe for shape in range(len(judge.shapes))]
        self._libraries: list[Recipe] = []
        self._yielded = collections.Counter[tuple[int, str]]()
        self._notes: list[str] = []

    def run(self, stopped: str) -> tuple[Result, Candidate]:
        if TORCH_COMPILE in self._rivals:
            with self._ledger.budget.aside():
                self._judge.compile(self._rivals[TORCH_COMPILE])
        is_for_a_program = self._judge.reference.problem.origin == "function" and self._judge.rules.objective == "wall"
        if is_for_a_program and self._settings.builds_libraries:
            found = with_libraries(self._judge, self._ledger, self._space, self._choices)
            self._libraries = [recipe for recipe in found if recipe not in self._choices]
            self._choices = found
        while True:  # every pass that does not end it gives up a recipe, a rival or one of its two chances
            candidate = self._space.gate(self._choices)
            if _COMPILED in self._choices:  # with the safe options, it is other code than the baseline's
                with self._ledger.budget.aside():
                    self._judge.compile(Submission(candidate, trusted=True))
            try:
                measured, usages, precision = self._measure(candidate)
                if not self._yield_to_baselines(measured):
                    sanitized = self._settings.sanitize and self._run_sanitizer(candidate)
                    break
            except _Refused as refusal:
                self._withdraw(refusal.contender, refusal.failure)
        if lossy := sum(map(self._space.loses_precision, self._choices)):
            self._notes.append(_LOSSY.format(count=lossy))
        shapes = [
            ShapeResult(choice=self._ledger.describe(choice), **times._asdict(), **usage._asdict())
            for choice, times, usage in zip(self._choices, measured, usages, strict=True)
        ]
        result = Result(
            candidate=candidate.id,
            attempts=self._ledger.attempts,
            stopped=stopped,
            shapes=tuple(with_sites(self._judge, self._ledger, self._space, self._choices, shapes)),
            is_reference=not any(self._choices),
            precision=precision,
            sanitized=sanitized,
            notes=(*self._notes, *self._judge.notes),
        )
        return result, candidate

    def _run_sanitizer(self, candidate: Candidate) -> bool:
        judge = self._judge
        try:
            with self._ledger.budget.aside(), judge.lock.turn(Cost()):
                failure = sanitizer.sanitize(judge.reference.problem, candidate, judge.device)
        except sanitizer.Unavailable as cause:
            self._notes.append(f"compute-sanitizer did not check the result: {cause}")
            return False
        if failure:
            raise _Refused(OURS, failure)
        return True

    def _measure(self, candidate: Candidate) -> tuple[list[Measurement], list[_Usage], Precision]:
        """The result runs in a process of its own, as it will for the user. The same code is timed once."""
        judge = self._judge
        cost = Cost()
        measured = []
        usages = []
        with contextlib.ExitStack() as stack:
            alone = stack.enter_context(judge.lease(Submission(candidate, trusted=False), cost))
            # Made of recipes, it may leave a round of long calls as early as its rivals do.
            leases = {OURS: dataclasses.replace(alone, trusted=not any(map(holds_a_source, self._choices)))}
            if START in self._rivals:
                leases[START] = stack.enter_context(judge.lease(self._rivals[START], cost))
            try:
                precisions = judge.examine(leases[OURS], range(len(judge.survey.observations)), cost, precise=True)
                for shape in range(len(judge.shapes)):
                    twins = [name for name in self._rivals if self._is_twin(name, candidate, shape)]
                    shared = {name: rival for name, rival in self._rivals.items() if name not in (START, *twins)}
                    with judge.lease_together(shared, TORCH_COMPILE, cost, shape) as together:
                        leases |= together
                        found = judge.measure({name: leases[name] for name in leases if name not in twins}, shape, cost)
                        weighed = [name for name in (OURS, EAGER, TORCH_COMPILE) if name in found.times]
                        peak = {name: judge.weigh(leases[name], shape, cost) for name in weighed}
                        busy = busy_times(judge, {name: leases[name] for name in weighed if name != OURS}, shape, cost)
                    usages.append(_Usage(peak | dict.fromkeys(twins, peak[OURS]), busy))
                    judge.audit(leases[OURS], shape, found.times[OURS], cost)
                    measured.append(Measurement(*(self._published(times, twins, shape) for times in found)))
            except Rejected as rejection:
                contender = next(name for name, lease in leases.items() if lease is rejection.lease)
                raise _Refused(contender, rejection.failure) from rejection
        return measured, usages, Precision.worst(precisions)

    def _published(self, times: dict[str, float], twins: list[str], shape: int) -> dict[str, float]:
        """A baseline's own code cannot gain on it, so the slower of two times counts."""
        same = [times[name] for name in times if self._baselines.get(name) == self._choices[shape]]
        return times | dict.fromkeys([OURS, *twins], max([times[OURS], *same]))

    def _is_twin(self, name: str, candidate: Candidate, shape: int) -> bool:
        """A gate runs before the first launch, so it adds nothing to device time."""
        same_plan = self._judge.clock == CUPTI and self._baselines.get(name) == self._choices[shape] != _COMPILED
        return same_plan or self._rivals[name].candidate.id == candidate.id

    def _withdraw(self, contender: str, failure: Failure) -> None:
        if contender == EAGER or (contender == OURS and not any(self._choices)):
            raise unusable_reference(failure)
        self._notes.append(f"{contender} failed the closing check ({failure.reason})")
        if contender != OURS:
            del self._rivals[contender]
            failed = self._baselines.pop(contender, None)
        else:
            shapes = enumerate(self._judge.shapes)
            failed = next(
                (
                    self._choices[index]
                    for index, shape in shapes
                    if failure.workload in shape.workloads + shape.checked
                ),
                None,
            )
        if contender == OURS and not failed:  # no one plan is to blame
            self._choices = [{} for _ in self._choices]
            self._baselines = {EAGER: {}}
        self._baselines = {name: recipe for name, recipe in self._baselines.items() if recipe != failed or not recipe}
        self._choices = [{} if recipe == failed else recipe for recipe in self._choices]

    def _runner_up(self, shape: int, times: dict[str, float]) -> Recipe | None:
        """A candidate that lost to `torch.compile`, and beats what the safe options leave of that."""
        if self._choices[shape] != _COMPILED or times[OURS] <= times[TORCH_COMPILE] * (1 + self._judge.margin):
            return None
        attempts = self._ledger.store.attempts(self._ledger.setup_id)
        passed = [one for one in attempts if one.agent != BASELINE and one.evidence.complete]
        quicker = [one for one in passed if passed_times(one.evidence).get(shape, math.inf) < times[OURS]]
        return min(quicker, key=lambda one: passed_times(one.evidence)[shape]).recipe if quicker else None

    def _yield_to_baselines(self, measured: list[Measurement]) -> bool:
        """Gives each shape that a baseline ran faster to that baseline. Says whether anything changed."""
        before = list(self._choices)
        for shape, (times, wall_times) in enumerate(measured):
            if runner_up := self._runner_up(shape, times):
                self._choices[shape] = runner_up
                self._yielded[shape, TORCH_COMPILE] = 2  # for good
                continue
            usable = [name for name in self._baselines if not _is_host_bound(name, wall_times)]
            if not usable:
                continue
            best = min(usable, key=times.__getitem__)
            recipe = self._baselines[best]
            # Noise alone must not swap one baseline for another, nor may anything swap two of them for ever.
            margin = self._judge.margin if self._choices[shape] in self._baselines.values() else 0.0
            margin = self._judge.margin / 2 if self._choices[shape] in self._libraries else margin
            needed = {0: margin, 1: _SECOND_CHANCE}.get(self._yielded[shape, best], 1.0)
            if times[best] < times[OURS] * (1 - needed) and recipe != self._choices[shape]:
                self._choices[shape] = recipe
                self._yielded[shape, best] += 1
        is_eager_usable = not any(_is_host_bound(EAGER, found.wall_times) for found in measured)
        if self._choices == before and any(before) and is_eager_usable:
            overall = self._ledger.standings.overall
            if overall({shape: found.times[EAGER] / found.times[OURS] for shape, found in enumerate(measured)}) < 1:
                self._choices = [{} for _ in before]  # the gate itself costs more than the plans gain
        return self._choices != before
