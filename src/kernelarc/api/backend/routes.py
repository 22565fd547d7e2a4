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
from kernelarc.api.backend.replays import Replays
from kernelarc.api.loading import plans_of
from kernelarc.capture.graph import DynamoGraph, GraphCall, Signature
from kernelarc.compiler.ir import Untraceable
from kernelarc.problem.errors import MachineError, one_line
from kernelarc.runtime.dispatch.tree import picker
from kernelarc.runtime.inductor.jit import compiled
from kernelarc.runtime.inductor.options import safe_options
from kernelarc.runtime.torch_compat.core import current_device
from kernelarc.runtime.torch_compat.inductor import as_a_compiler, compile_lock, inductor
from kernelarc.store.names import OURS

KNOWN = "known plan"
SEARCHED = "searched plan"
DEFAULT = "default plan"
INDUCTOR = "Inductor"
EAGER = "eager"
RANDOM = "it draws random numbers, so no plan can be checked"
LEAST_SECONDS = 5.0  # a campaign takes about as long to start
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
    serves: Callable[[Sequence[int]], bool] | None = None  # by the values of the graph's symbols, if it serves many
    replays: Replays | None = None
    calls: int = 0


def eager_route(graph: DynamoGraph, why: str) -> Route:
    return Route(EAGER, graph.run, why)


def route_without_inductor(graph: DynamoGraph, error: Exception) -> Route:
    return Route(EAGER, graph.run, failures=[f"Inductor failed ({one_line(error)})"])


def inductor_code(call: GraphCall) -> Code:
    """Compiles a graph after Dynamo has finished with it. For open sizes, that is left to the first call."""
    signature = call.signature
    if signature.open:
        return _on_graph_inputs(signature, compiled(direct=True, moving=signature.moving)(signature.reference))
    with compile_lock, as_a_compiler():
        code: Code = inductor.compile(call.graph.module(), list(call.inputs), safe_options())
    return code


def inductor_route(call: GraphCall, why: str = "") -> Route:
    """Returns an eager route if Inductor fails."""
    try:
        return Route(INDUCTOR, inductor_code(call), why)
    except Exception as error:
        return route_without_inductor(call.graph, error)


def plan_code(call: GraphCall, plan: GraphPlan) -> Code:
    """Returns code that skips the plan's own gate, whose work Dynamo's guards and the plan's key have done."""
    assert plan.source
    plans = plans_of(plan.source)
    if plans.unusable:
        raise MachineError(plans.unusable)
    plans.updates = False  # so no backups: its first call is the check, which is made on copies
    [function] = plans.solution.PLANS.values()
    code = _on_graph_inputs(call.signature, function)
    whole = getattr(plans.solution, "plan_0", None)
    owner, ready_for = getattr(whole, "shortcut", (None, None))
    if owner is not whole or ready_for is None:
        return code
    tensors_in = picker(call.signature.places)

    def replay(*inputs: Any) -> Any:
        """Goes straight to the plan's CUDA graph, since making and walking a dict of the weights takes longer."""
        tensors = tensors_in(inputs)
        return capture(tensors) if (capture := ready_for(tensors)) else code(*inputs)

    return _as_plans_run(call.device, replay)


def _on_graph_inputs(signature: Signature, function: Callable[..., Any]) -> Code:
    arrange = signature.arrange
    device = signature.device

    def run(*inputs: Any) -> Any:
        return function(*arrange(inputs))

    code: Code = run
    if signature.autocast:  # a plan makes its casts itself
        code = torch.autocast(device.type, enabled=False)(code)
    if signature.open:
        code = signature.open.with_returned_sizes(code)
    return _as_plans_run(device, code)


def _as_plans_run(device: torch.device, code: Code) -> Code:
    """Runs the code without gradients, and with `device` as the current one."""
    has_a_choice = device.type == "cuda" and torch.cuda.device_count() > 1

    def run(*inputs: Any) -> Any:
        if has_a_choice and current_device() != device.index:
            with torch.cuda.device(device):
                return run(*inputs)
        if not torch.is_grad_enabled():
            return code(*inputs)
        with torch.no_grad():
            return code(*inputs)

    return run


class Choice:
    """Tries a known or searched plan, the default plan, Inductor and eager code, until one is right on a real call.

    Its methods raise what the graph itself raises on these inputs.
    """

    def __init__(self, call: GraphCall, budget: float = 0.0, seconds: float = 0.0) -> None:
        """Of the model's `budget`, a search may take `seconds`."""
        self._call = call
        self._budget = budget
        self._seconds = seconds
        self.failures: list[str] = []
        self._why = ""
        self._known: GraphPlan | None = None
        self._check: Check | None = None
        self._has_no_room = False
        self._updated = set(call.graph.updated)
        self.searched_seconds = 0.0

    def tuned(self) -> Route | None:
        """Returns a route with a known or searched plan for these very sizes, if there is one."""
        with torch.random.fork_rng(gpus_of(self._call.device)):
            route = self._known_or_searched()
        return route and self._finished(route)

    def untuned(self, may_plan: bool = True) -> Route:
        """Returns a route with the default plan, or else the next in line."""
        with torch.random.fork_rng(gpus_of(self._call.device)):
            route = self._default_route() if may_plan else None
            return self._finished(route or self._unplanned())

    def _finished(self, route: Route) -> Route:
        call = self._call
        route.failures[:0] = self.failures
        route.updated = sorted(self._updated)
        if sizes := call.signature.open:
            route.serves = sizes.guard_test() if route.plan else sizes.includes
            if route.plan and call.device.type == "cuda":
                route.replays = Replays(route.code, call.graph, route.updated, call.device.index)
                route.code = _as_plans_run(call.device, route.replays)
        return route

    @functools.cached_property
    def _default(self) -> GraphPlan | None:
        try:
            return planning.default_plan(self._call)
        except Untraceable as cause:
            self._why = str(cause)
        except Exception as error:
            self.failures.append(f"the default plan could not be made ({one_line(error)})")
        return None

    def _can_check(self, plan: GraphPlan) -> bool:
        if not self._has_no_room and (self._check is None or not self._updated.issuperset(plan.updated)):
            self._updated.update(plan.updated)
            try:
                self._check = Check(self._call, self._updated)
            except torch.OutOfMemoryError:
                self._check = None
                self._has_no_room = True
                self.failures.append("there is no room to check a plan")
        if self._check and self._check.is_random:
            self._why = RANDOM
        return self._check is not None and not self._check.is_random

    def _known_or_searched(self) -> Route | None:
        known = self._known = known_plans.find(self._call)
        may_search = self._seconds >= LEAST_SECONDS and (known is None or known.budget < self._budget)
        first = known or (self._default if may_search else None)
        if first is None or not self._can_check(first):
            return None
        if may_search and (route := self._searched(first, known)):
            return route
        return self._tried(KNOWN, known) if known and known.source else None

    def _default_route(self) -> Route | None:
        if self._default is None or not self._can_check(self._default):
            return None
        return self._tried(DEFAULT, self._default, self._why or self._why_default())

    def _why_default(self) -> str:
        if self._known:
            return "" if self._known.source else "an earlier search found nothing faster than eager code"
        return "too little of the budget was left for it" if self._budget and not self.searched_seconds else ""

    def _searched(self, first: GraphPlan, known: GraphPlan | None) -> Route | None:
        began = time.monotonic()
        try:
            plan = planning.searched_plan(self._call, first.updated, self._seconds, self._budget)
        except Exception as error:
            self.failures.append(f"the search failed ({one_line(error)})")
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
            self.failures.append(f"the plan is not remembered ({error})")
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
            self.failures.append(f"{name} failed ({one_line(error)})")
            return None
        if fault:
            self.failures.append(f"{name} is wrong ({fault})")
            return None
        return code

    def _unplanned(self) -> Route:
        """Returns Inductor's route, checked if that is possible: the plan may have been wrong by its fault."""
        if self._check is None or self._check.is_random:
            return inductor_route(self._call, self._why)
        code = self._checked(INDUCTOR, lambda: inductor_code(self._call))
        return Route(INDUCTOR, code, self._why) if code else eager_route(self._call.graph, "")


def _seconds_of(plan: GraphPlan) -> float:
    return plan.times.get(OURS, math.inf)
