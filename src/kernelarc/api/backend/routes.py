"""The ways in which a graph can run, and the choice among them on the first call of each kind."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelarc.api.backend import known_plans, planning
from kernelarc.api.backend.check import Check, gpus_of
from kernelarc.api.backend.known_plans import GraphPlan
from kernelarc.api.loading import plans_of
from kernelarc.capture.graph import DynamoGraph, GraphCall
from kernelarc.compiler.ir import Untraceable
from kernelarc.problem.errors import MachineError, one_line
from kernelarc.runtime.inductor.options import safe_options
from kernelarc.runtime.torch_compat.core import current_device
from kernelarc.runtime.torch_compat.inductor import as_a_compiler, compile_lock, inductor
from kernelarc.store.names import OURS

KNOWN = "known plan"
SEARCHED = "searched plan"
DEFAULT = "default plan"
INDUCTOR = "Inductor"
EAGER = "eager"
_LEAST_SECONDS = 5.0  # a campaign takes about as long to start
Code = Callable[..., Any]  # takes a graph's inputs


@dataclass(eq=False)
class Route:
    kind: str
    code: Code
    why: str = ""
    plan: GraphPlan | None = None
    updated: Sequence[int] = ()  # the inputs that it writes to
    failures: list[str] = field(default_factory=list)  # of what was tried before it
    inputs: str = ""  # their sizes, if it serves only these
    calls: int = 0


def eager_route(graph: DynamoGraph, why: str) -> Route:
    return Route(EAGER, graph.run, why)


def inductor_code(graph: DynamoGraph, inputs: Sequence[Any]) -> Code:
    """Compiles a graph of fixed sizes, after Dynamo has finished with it."""
    with compile_lock, as_a_compiler():
        code: Code = inductor.compile(graph.module(), list(inputs), safe_options())
    return code


def inductor_route(graph: DynamoGraph, inputs: Sequence[Any], why: str = "") -> Route:
    """Returns an eager route if Inductor fails."""
    try:
        return Route(INDUCTOR, inductor_code(graph, inputs), why)
    except Exception as error:
        return Route(EAGER, graph.run, failures=[f"Inductor failed ({one_line(error)})"])


def plan_code(call: GraphCall, plan: GraphPlan) -> Code:
    """It goes past the plan's own gate, whose work Dynamo's guards and the plan's key have done."""
    assert plan.source
    plans = plans_of(plan.source)
    if plans.unusable:
        raise MachineError(plans.unusable)
    plans.updates = False  # so no backups: its first call is the check, which is made on copies
    [function] = plans.solution.PLANS.values()
    arrange = call.arrange
    device = call.device

    def run(*inputs: Any) -> Any:
        if device.type == "cuda" and current_device() != device.index:
            with torch.cuda.device(device):
                return run(*inputs)
        with torch.no_grad():
            return function(*arrange(inputs))

    return torch.autocast(device.type, enabled=False)(run) if call.autocast else run  # a plan makes its casts itself


class Choice:
    """Tries a known or searched plan, the default plan, Inductor and eager code, until one is right on a real call."""

    def __init__(self, call: GraphCall, general: Route | None, budget: float, seconds: float) -> None:
        """`general` serves all sizes of a symbolic graph. Of the model's `budget`, a search may take `seconds`."""
        self._call = call
        self._general = general
        self._budget = budget
        self._seconds = seconds
        self._failures: list[str] = []
        self._why = ""
        self._check: Check | None = None
        self._updated = set(call.graph.updated)
        self.searched_seconds = 0.0

    def make(self) -> Route:
        """Raises what the graph itself raises on these inputs."""
        with torch.random.fork_rng(gpus_of(self._call.device)):
            route = self._planned() or self._general or self._unplanned()
        route.failures[:0] = self._failures
        route.updated = sorted(self._updated)
        return route

    @functools.cached_property
    def _default(self) -> GraphPlan | None:
        try:
            return planning.default_plan(self._call)
        except Untraceable as cause:
            self._why = str(cause)
        except Exception as error:
            self._failures.append(f"the default plan could not be made ({one_line(error)})")
        return None

    def _planned(self) -> Route | None:
        known = known_plans.find(self._call)
        may_search = self._seconds >= _LEAST_SECONDS and (known is None or known.budget < self._budget)
        if self._general and not (known or may_search):
            return None
        first = known or self._default
        if first is None:
            return None
        self._updated |= set(first.updated)
        try:
            self._check = Check(self._call, self._updated)
        except torch.OutOfMemoryError:
            self._failures.append("there is no room to check a plan")
            return None
        if self._check.is_random:
            self._why = "it draws random numbers, so no plan can be checked"
            return None
        if may_search and (route := self._searched(first, known)):
            return route
        if known and known.source and (route := self._tried(KNOWN, known)):
            return route
        if self._general or self._default is None:
            return None
        if not self._why:
            self._why = self._why_default(known)
        return self._tried(DEFAULT, self._default, self._why)

    def _why_default(self, known: GraphPlan | None) -> str:
        if known:
            return "" if known.source else "an earlier search found nothing faster than eager code"
        return "too little of the budget was left for it" if self._budget and not self.searched_seconds else ""

    def _searched(self, first: GraphPlan, known: GraphPlan | None) -> Route | None:
        began = time.monotonic()
        try:
            plan = planning.searched_plan(self._call, first, self._seconds, self._budget)
        except Exception as error:
            self._failures.append(f"the search failed ({one_line(error)})")
            return None
        finally:
            self.searched_seconds = time.monotonic() - began
        if known and _seconds_of(known) < _seconds_of(plan):
            plan = known.model_copy(update={"budget": self._budget})
        route = None
        if plan.source is None:
            self._why = "the search found nothing faster than eager code"
        elif (route := self._tried(SEARCHED, plan)) is None:
            return None
        try:
            known_plans.remember(self._call, plan)
        except MachineError as error:
            self._failures.append(f"the plan is not remembered ({error})")
        return route

    def _tried(self, kind: str, plan: GraphPlan, why: str = "") -> Route | None:
        code = self._checked(f"the {kind}", lambda: plan_code(self._call, plan))
        if code is None:
            self._why = ""
            return None
        return Route(kind, code, why, plan)

    def _checked(self, name: str, build: Callable[[], Code]) -> Code | None:
        assert self._check
        try:
            code = build()
            fault = self._check.fault(code)
        except Exception as error:
            self._failures.append(f"{name} failed ({one_line(error)})")
            return None
        if fault:
            self._failures.append(f"{name} is wrong ({fault})")
            return None
        return code

    def _unplanned(self) -> Route:
        """Inductor is checked too, if that is possible: the plan may have been wrong by its fault."""
        graph = self._call.graph
        if self._check is None or self._check.is_random:
            return inductor_route(graph, self._call.inputs, self._why)
        code = self._checked(INDUCTOR, lambda: inductor_code(graph, self._call.inputs))
        return Route(INDUCTOR, code, self._why) if code else eager_route(graph, "")


def _seconds_of(plan: GraphPlan) -> float:
    return plan.times.get(OURS, math.inf)
