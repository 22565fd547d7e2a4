"""Runs the user's own code under Dynamo, and gives each graph the plan that belongs to its digest."""

import collections
import functools
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from types import CodeType
from typing import Any

import torch

from .flags import FlagCheck
from .graphs import Graph, with_graphs_replaced
from .guards import add_missing_guards
from .interface import Entry, Interface, autocast_of, filler, shapes_in
from .plans import NO_PLAN, UNTUNED, PlanFailed, Plans, described
from .retained_gradients import feeders_of, refuse_partial_gradients
from .tally import Compiler, Tally
from .torch_compat import amendments, dynamo, frames
from .torch_compat.checkpoints import is_reentrant_first_pass
from .unused_outputs import minding_unused_outputs

_MOST_RETRACING_CALLS = 16  # that trace one frame anew, beyond one for each graph of the search
_MOST_TRACES = 256  # of one frame
_MOST_KINDS = 1 << 12  # of call that a graph remembers
_Plan = Callable[[Sequence[Any]], list[Any] | None]  # from a graph's inputs to its outputs; None if it declines

amendments.hook_empty_frames(amendments.is_standing_in, add_missing_guards)


class _Call(threading.local):
    """What has become of this thread's present call."""

    is_served = False  # by a plan, or by the compiler
    miss = ""  # why a part of it ran eagerly
    declined = ""  # why a plan left a graph alone


class ByGraph(frames.Tracer):
    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        plans: Plans,
        interface: Interface,
        tally: Tally,
        compiler: Compiler | None,
    ) -> None:
        """The `compiler` takes the calls that have no plan and need no gradients. Without one they run eagerly."""
        super().__init__(interface.symbolic)
        self.plans = plans
        self.interface = interface
        self.tally = tally
        self.compiler = compiler
        self.call = _Call()
        self.graphs: list[PlannedGraph] = []
        self._function = frames.in_a_frame_of_its_own(function, name)
        self.for_other_sizes = Detour(frames.in_a_frame_of_its_own(function, name), self)
        self._examples = [set(map(tuple, shapes)) for shapes in interface.shapes]
        self._compiled: set[CodeType] = set()
        self._traces = collections.defaultdict[CodeType, list[int]](list)  # the number of the call that made each
        self._calls = 0

    def may_trace(self, code: CodeType, has_traces: bool) -> bool:
        traces = self._traces[code]
        if code in self._compiled and not has_traces:  # after `torch.compiler.reset`
            self._compiled.remove(code)
            traces.clear()
        if len(traces) < _MOST_TRACES and len(set(traces)) < _MOST_RETRACING_CALLS + len(self.interface.entries):
            traces.append(self._calls)
            return True
        self.call.miss = f"{code.co_name} has been traced too often ({frames.last_guard_failure(code)})"
        return False

    def failed(self, code: CodeType, error: Exception) -> None:
        self.call.miss = f"Dynamo cannot trace it ({described(error)})"

    def compile(self, module: torch.fx.GraphModule) -> Callable[..., Any]:
        add_missing_guards()
        code = dynamo.traced_code()[0]
        self._compiled.add(code)

        def planned(graph: Graph) -> Callable[..., Any]:
            self.graphs.append(PlannedGraph(graph, code.co_name, self))
            return self.graphs[-1]

        return with_graphs_replaced(module, planned).forward

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._calls += 1
        call = self.call
        call.is_served = False
        call.miss = ""
        call.declined = ""
        if difference := self._other_shapes(args, kwargs):
            returned = self.for_other_sizes.take(difference, args, kwargs)
        else:
            returned = self.run(self._function, args, kwargs)
        if call.miss or not call.is_served:
            self.tally.count(call.miss or call.declined or "Dynamo found no graph that has a plan")
        return returned

    def _other_shapes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Spares a trace for each size that cannot have a plan. An extra or a missing tensor may not matter."""
        if self.interface.symbolic:
            return ""
        shapes = shapes_in(args, kwargs)
        if any(shapes <= example or example <= shapes for example in self._examples):
            return ""
        nearest = min(self._examples, key=lambda example: len(example ^ shapes))
        found = list(min(shapes - nearest))
        return f"an argument has the shape {found}, where an example has {list(min(nearest - shapes))}"


class Detour:
    """Takes the calls of a function that have no plan."""

    def __init__(self, function: Callable[..., Any], owner: ByGraph) -> None:
        self._function = function
        self._owner = owner
        self.compiled: Any = None

    def take(self, why: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        owner = self._owner
        # Compiled code would draw other dropout masks than the eager second pass of a checkpoint.
        if owner.compiler is None or torch.is_grad_enabled() or is_reentrant_first_pass():
            owner.call.miss = why
            return self._function(*args, **kwargs)
        if self.compiled is None:
            self.compiled = owner.compiler(self._function, why)
        returned, is_compiled = self.compiled(*args, **kwargs)
        if is_compiled:
            owner.call.is_served = True
        else:
            owner.call.miss = why
        return returned


class PlannedGraph:
    """Stands in for one graph of one trace. Dynamo's guards hold its inputs fixed, but for symbolic sizes."""

    def __init__(self, graph: Graph, name: str, owner: ByGraph) -> None:
        self.graph = graph
        self.name = name
        self.entries = [entry for entry in owner.interface.entries if graph.digest in entry.digests]
        self.calls = collections.Counter[int]()  # that plans have served, by workload
        self.left_alone = 0  # the calls that ran eagerly, since the search skipped it or found nothing faster
        self.miss = ""  # why a call had no plan
        self._owner = owner
        self._flags = FlagCheck(owner.interface.flags)
        self.detour = Detour(frames.in_a_frame_of_its_own(graph.function, name), owner)
        self._symbolic = [place for place, node in enumerate(graph.inputs) if _is_symbolic(dynamo.example_value(node))]
        self._chosen: dict[Hashable, _Plan | str | None] = {}
        self._updated = [place for place, node in enumerate(graph.inputs) if dynamo.was_updated(node)]
        results = [*graph.outputs, *(graph.inputs[place] for place in self._updated)]  # all outputs to autograd
        self._feeders = feeders_of(list(map(dynamo.example_value, results)))

    def __call__(self, *inputs: Any) -> Any:
        call = self._owner.call
        choice = self._choice(inputs)
        if choice is None:  # the search left it out
            self.left_alone += 1
            return self.graph.function(*inputs)
        if isinstance(choice, str):
            self.miss = choice
            return self.detour.take(choice, inputs, {})
        try:
            outputs = choice(inputs)
        except PlanFailed as failure:
            outputs = self.graph.function(*inputs)  # if the inputs are at fault, this raises what the user expects
            failure.blame_the_plan()
            self.miss = call.miss = f"a plan has failed ({failure})"
            return outputs
        if outputs is None:
            self.miss = call.declined = NO_PLAN
            self.left_alone += 1
            return self.graph.function(*inputs)
        refuse_partial_gradients([*outputs, *(inputs[place] for place in self._updated)], self._feeders)
        call.is_served = True
        return outputs

    def _choice(self, inputs: Sequence[Any]) -> _Plan | str | None:
        """Returns a plan, or why there is none."""
        kind = tuple([_sizes_of(inputs[place]) for place in self._symbolic])
        choice = self._chosen.get(kind, "")
        if choice == "":
            if len(self._chosen) >= _MOST_KINDS:
                self._chosen.clear()
            choice = self._chosen[kind] = self._choose(inputs)
        return choice and (self._flags.difference() or choice)

    def _choose(self, inputs: Sequence[Any]) -> _Plan | str | None:
        autocast = autocast_of(self._owner.interface.device)
        differences = [entry.difference(inputs, autocast) for entry in self.entries]
        if "" in differences:
            entry = self.entries[differences.index("")]
            return entry.arguments and minding_unused_outputs(self._plan(entry), entry.gradients)
        if self.entries and not any(entry.arguments for entry in self.entries):
            return None
        if differences:
            return differences[-1]
        cause = "its code, settings or arguments differ"
        return f"{cause}, or it needs gradients" if self.graph.trains else cause

    def _plan(self, entry: Entry) -> _Plan:
        plans = self._owner.plans
        interface = self._owner.interface
        function = plans.solution.forward if interface.trains else plans.solution.run
        fill = filler(entry.arguments)

        def plan(inputs: Sequence[Any]) -> list[Any] | None:
            returned = plans.call(function, fill(inputs))
            if returned is UNTUNED:
                return None
            self.calls[entry.workload] += 1
            return [functools.reduce(operator.getitem, path, returned) for path in entry.outputs]

        if entry.autocast:  # a plan makes its casts itself
            plan = torch.autocast(interface.device, enabled=False)(plan)
        return torch.no_grad()(plan) if torch.is_grad_enabled() and not self.graph.trains else plan


def _is_symbolic(value: Any) -> bool:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        return any(map(_is_symbolic, (*value.shape, *value.stride())))
    return isinstance(value, torch.SymInt)


def _sizes_of(value: Any) -> Hashable:
    return (value.shape, value.stride()) if isinstance(value, torch.Tensor) else value
