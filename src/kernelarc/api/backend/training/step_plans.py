"""Finds a plan for both passes of a graph: a known one, or one from a search. Without one, the default plan runs.

The graph is searched as `kernelarc.optimize` would search it. So what no plan can hold, such as a checkpoint or a
random draw, runs between the plans, and equal parts share one.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from kernelarc.api.backend import known_plans, planning
from kernelarc.api.backend.known_plans import GraphPlan
from kernelarc.api.backend.routes import KNOWN, LEAST_SECONDS, SEARCHED, Code, Route
from kernelarc.api.backend.training import ranks
from kernelarc.api.backend.training.step_run import StepRun, apart_from_the_step, detached
from kernelarc.api.loading import plans_of
from kernelarc.api.model_check import Checker, confirmed_loss
from kernelarc.api.whole_run import Outcome
from kernelarc.capture.graph import GraphCall
from kernelarc.problem.errors import MachineError, one_line
from kernelarc.problem.model import Tolerance
from kernelarc.runtime.by_graph import ByGraph
from kernelarc.runtime.interface import Interface
from kernelarc.runtime.tally import Tally

_NO_FASTER = "a search found nothing faster"


class _Misses(Tally):
    """Tells `report` of each call in which a part that has a plan ran eagerly. At first, that raises."""

    def __init__(self) -> None:
        super().__init__()
        self.report: Callable[[str], None] = self._refuse

    def count(self, why: str) -> None:
        self.report(why)

    @staticmethod
    def _refuse(why: str) -> None:
        raise RuntimeError(why)


class StepChoice:
    def __init__(self, call: GraphCall, default: Code, count_eager: Callable[[str], None]) -> None:
        """`default` runs the graph as well, and a plan must beat it."""
        self._call = call
        self._default = default
        self._count_eager = count_eager
        self._run = StepRun(call)
        self._codes: dict[str, Code | None] = {}  # of each source that has been checked
        self._searched: GraphPlan | None = None
        self.failures: list[str] = []
        self.why = ""  # it has no plan
        self.searched_seconds = 0.0

    def tuned(self, budget: float, seconds: float) -> Route | None:
        """Of the model's `budget`, a search may take `seconds`. With a budget, all ranks get the same plan."""
        known = known_plans.find(self._call)
        with apart_from_the_step(self._call):
            plan = self._shared(known, budget, seconds) if budget else known
            code = self._checked(plan) if plan and plan.source else None
        if plan and not plan.source:
            self.why = _NO_FASTER
        if not (plan and code):
            return None
        return Route(SEARCHED if plan is self._searched else KNOWN, code, plan=plan, failures=self.failures)

    def _shared(self, known: GraphPlan | None, budget: float, seconds: float) -> GraphPlan | None:
        began = time.monotonic()
        find = functools.partial(self._known_or_searched, known, budget, seconds)
        try:
            plan = ranks.shared(known_plans.name_of(self._call), budget, find)
        except Exception as error:
            self.failures.append(f"the search failed ({one_line(error)})")
            return known
        finally:
            self.searched_seconds = time.monotonic() - began
        if plan and plan != known:
            try:
                known_plans.remember(self._call, plan)
            except MachineError as error:
                self.failures.append(f"the plan is not remembered ({error})")
        return plan

    def _known_or_searched(self, known: GraphPlan | None, budget: float, seconds: float) -> GraphPlan | None:
        if seconds < LEAST_SECONDS or (known and known.budget >= budget):
            return known
        plan = planning.searched_plan(GraphCall(self._call.graph, detached(self._call)), (), seconds, budget)
        code = self._checked(plan) if plan.source else None
        if code and not self._loses_to_the_default(code):
            self._searched = plan
            return plan
        if plan.source and not code:
            return known
        return known.model_copy(update={"budget": budget}) if known else plan.model_copy(update={"source": None})

    def _checked(self, plan: GraphPlan) -> Code | None:
        assert plan.source
        if plan.source.id not in self._codes:
            self._codes[plan.source.id] = self._code_if_right(plan)
        return self._codes[plan.source.id]

    def _code_if_right(self, plan: GraphPlan) -> Code | None:
        misses = _Misses()
        try:
            code = _code_of(self._call, plan, misses)
            fault = self._fault_of(code)
        except Exception as error:
            self.failures.append(f"a plan failed ({one_line(error)})")
            return None
        if fault:
            self.failures.append(f"a plan is wrong ({fault})")
            return None
        misses.report = self._count_eager
        return code

    def _fault_of(self, code: Code) -> str | None:
        found = self._run.outcome_of(code)
        if self._call.graph.is_bucket and _strides(found) != _strides(self._run.outcome_of(self._default)):
            return "its outputs have other strides than the next gradient bucket takes"
        with torch.no_grad(), torch.autocast(self._call.device.type, enabled=False):
            return Checker(self._run, self._run(), Tolerance(source="none"), None).fault(found)

    def _loses_to_the_default(self, code: Code) -> bool:
        """The search has compared only the parts, and on a GPU perhaps only with eager code."""

        def timed_pair() -> tuple[float, float]:
            return self._run.outcome_of(self._default).seconds, self._run.outcome_of(code).seconds

        timed_pair()  # which compiles the default plan's backward pass
        return confirmed_loss(timed_pair) is not None


def _strides(outcome: Outcome) -> list[Any]:
    return [value.stride() for value in outcome.returned if isinstance(value, torch.Tensor)]


def _code_of(call: GraphCall, plan: GraphPlan, misses: Tally) -> Code:
    assert plan.source and plan.interface
    interface = Interface.from_json(plan.interface)
    plans = plans_of(plan.source)
    if plans.unusable:
        raise MachineError(plans.unusable)
    plans.updates = interface.updates
    graph = call.graph
    runner = ByGraph(graph.function(), "graph", plans, interface, misses, None)
    return lambda *inputs: runner.serve((graph.bodies, *inputs), {})
