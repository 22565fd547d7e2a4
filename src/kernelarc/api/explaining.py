"""`kernelarc.explain`, for a compiled model and for what `optimize`, `optimize_model`, `load` and packages give."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelarc.api.backend import explanation
from kernelarc.api.backend.explanation import Explanation, GraphReport, RouteReport
from kernelarc.api.backend.routes import EAGER, SEARCHED
from kernelarc.api.integrations import generation_counts
from kernelarc.api.model import ModelResult
from kernelarc.api.search import Result
from kernelarc.runtime.kernel import is_stand_in

_UNBEATEN = "nothing beat the original"
_LEFT_ALONE = "the search has no plan for it"


@dataclass(frozen=True, repr=False)
class KernelExplanation(Explanation):
    fallbacks: dict[str, int] = field(default_factory=dict)  # the calls that ran eagerly, by cause

    @property
    def eager_calls(self) -> int:
        return sum(self.fallbacks.values())

    def __repr__(self) -> str:
        if not (self.graphs or self.fallbacks):
            return "No graphs: it has not been called."
        lines = [f"graphs: {len(self.graphs)}, eager calls: {self.eager_calls}"]
        lines += [line for graph in self.graphs for line in graph.lines()]
        return "\n".join([*lines, *(f"ran eagerly, {calls}x: {why}" for why, calls in self.fallbacks.items())])


@dataclass(frozen=True, repr=False, kw_only=True)
class GenerationExplanation(Explanation):
    """For a model that has been given `kernelarc.decode`."""

    parts: tuple[Explanation, ...]
    decoded: int  # the calls of `generate()` that it took
    handed_back: dict[str, int]  # and the others, by reason

    @property
    def eager_calls(self) -> int:
        return sum(part.eager_calls for part in self.parts)

    def __repr__(self) -> str:
        lines = [f"calls of generate() in kernelarc.decode: {self.decoded}"]
        lines += [f"handed back to the ordinary loop, {calls}x: {why}" for why, calls in self.handed_back.items()]
        return "\n".join([*lines, *(repr(part) for part in self.parts if part.graphs or part.eager_calls)])


def explain(model: Any) -> Explanation:
    """Says what has run each graph of a compiled or optimised module or function, and why. Print the result."""
    found = _explain_graphs(model)
    counts = generation_counts.counts_of(model)
    if not counts:
        return found
    # An optimised `forward` has the prompts, and the backend has the steps.
    parts = (explanation.explain(model), found) if isinstance(found, KernelExplanation) else (found,)
    graphs = tuple(graph for part in parts for graph in part.graphs)
    decoded = counts.pop(generation_counts.TAKEN, 0)
    return GenerationExplanation(graphs, parts[0].past_limit, parts=parts, decoded=decoded, handed_back=counts)


def _explain_graphs(model: Any) -> Explanation:
    kernels = _kernels_of(model)
    if not (kernels or isinstance(model, ModelResult)):
        return explanation.explain(model)
    fallbacks: dict[str, int] = {}
    for kernel in kernels:
        for why, calls in kernel.tally.causes.items():
            fallbacks[why] = fallbacks.get(why, 0) + calls
        if calls := getattr(kernel, "unbeaten_calls", 0):
            fallbacks[_UNBEATEN] = fallbacks.get(_UNBEATEN, 0) + calls
    return KernelExplanation(tuple(graph for kernel in kernels for graph in _graphs_of(kernel)), fallbacks=fallbacks)


def _kernels_of(model: Any) -> list[Any]:
    """A package's kernels are of its own classes, and may be of an earlier release."""
    if isinstance(model, Result):
        return [model.kernel]
    if isinstance(model, ModelResult):
        return [kernel for spot in model.spots for kernel in spot.kernels]
    found = [vars(part).get("forward") for part in model.modules()] if isinstance(model, torch.nn.Module) else [model]
    return [kernel for kernel in found if is_stand_in(kernel) and hasattr(kernel, "runners")]


def _graphs_of(kernel: Any) -> Iterator[GraphReport]:
    for runner in kernel.runners.values():
        if kernel.interface.whole:
            route = _searched(kernel, 0, runner.planned_calls, "it replaces the whole function")
            yield GraphReport(getattr(kernel, "__name__", "it"), kernel.interface.whole.digest, 0, "", "", (route,))
            continue
        for planned in runner.graphs:
            routes = [_searched(kernel, workload, calls) for workload, calls in planned.calls.items()]
            if calls := getattr(planned, "left_alone", 0):
                routes.append(RouteReport(EAGER, calls, "", _LEFT_ALONE, (), "", {}, ()))
            routes += [route for graph in _compiled(planned.detour) for route in graph.routes]
            yield GraphReport(planned.name, planned.graph.digest, planned.graph.calls, "", planned.miss, tuple(routes))
        for graph in _compiled(runner.for_other_sizes):
            miss = runner.for_other_sizes.compiled.why
            yield GraphReport(graph.function, graph.digest, graph.operators, graph.graph_break, miss, graph.routes)


def _compiled(detour: Any) -> tuple[GraphReport, ...]:
    return explanation.explain(detour.compiled.compiled).graphs if detour.compiled else ()


def _searched(kernel: Any, workload: int, calls: int, why: str = "") -> RouteReport:
    shapes = [shape for shape in kernel.plans.measured if workload in shape.workloads]
    if not shapes or (why and len(kernel.plans.measured) > 1):
        return RouteReport(SEARCHED, calls, "", why, (), "", {}, ())
    return RouteReport(SEARCHED, calls, shapes[0].label, why, (), shapes[0].choice, shapes[0].times, shapes[0].sites)
