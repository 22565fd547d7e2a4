"""`kernelarc.explain`: what runs each graph of a compiled model, and why."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kernelarc.api.backend import subjects
from kernelarc.api.backend.compiling import CompiledGraph
from kernelarc.api.backend.routes import EAGER, Route
from kernelarc.api.backend.training.passes import Pass
from kernelarc.api.backend.training.step_replays import StepReplays
from kernelarc.campaign.wording import duration
from kernelarc.problem.errors import InputError
from kernelarc.store import names
from kernelarc.store.records import SiteResult

_CONTENDERS = {names.OURS: "ours", names.EAGER: "eager", names.TORCH_COMPILE: "torch.compile"}


@dataclass(frozen=True)
class RouteReport:
    kind: str  # "known plan", "searched plan", "default plan", "Inductor" or "eager"
    calls: int
    inputs: str  # the sizes that it serves, if it does not serve all
    why: str
    failures: tuple[str, ...]  # of what was tried before it
    recipe: str
    times: dict[str, float]  # seconds a call, by contender, if a search measured them
    sites: tuple[SiteResult, ...]
    cuda_graphs: int = 0  # each for one size, if it serves many
    capture_failure: str = ""

    def lines(self) -> Iterator[str]:
        inputs = f" on {self.inputs}" if self.inputs else ""
        why = f": {self.why}" if self.why else ""
        yield f"{self.kind}{inputs}, {_counted(self.calls, 'call')}{why}"
        yield from (f"  {failure}" for failure in self.failures)
        if self.recipe:
            yield f"  recipe: {self.recipe}"
        if self.cuda_graphs:
            yield f"  {_counted(self.cuda_graphs, 'CUDA graph')}, each for one size"
        if self.capture_failure:
            yield f"  a CUDA graph could not be captured ({self.capture_failure})"
        if times := [f"{said} {duration(self.times[key])}" for key, said in _CONTENDERS.items() if key in self.times]:
            yield f"  in the search: {', '.join(times)}"
        for site in self.sites:
            time = f", {duration(site.seconds)} each" if site.seconds else ""
            yield f"  {_counted(site.count, 'site')} of {site.label}: {site.kernel}{time}"


@dataclass(frozen=True)
class PassReport:
    name: str  # "forward" or "backward"
    recipe: str
    why: str  # Inductor has all of it
    kernels: dict[str, int]  # how often it makes each call of a kernel

    def lines(self) -> Iterator[str]:
        yield f"{self.name} pass: {self.recipe or f'Inductor alone, since {self.why}'}"
        yield from (f"  {_counted(count, 'call')} of {label}" for label, count in self.kernels.items())


@dataclass(frozen=True)
class GraphReport:
    function: str
    digest: str
    operators: int
    graph_break: str  # why it ends before its function does
    miss: str  # what differed in the first call that it did not fit
    routes: tuple[RouteReport, ...]
    has_fused_loss: bool = False
    early_moves: tuple[str, ...] = ()  # what was rewritten before autograd
    passes: tuple[PassReport, ...] = ()  # of a graph that trains, as far as they have been compiled
    replays: str = ""  # whether CUDA graphs run those passes, or why not

    def lines(self) -> Iterator[str]:
        yield f"graph {self.digest[:8]} of {self.function}, {_counted(self.operators, 'operator')}"
        yield from (f"  {line}" for route in self.routes for line in route.lines())
        if self.has_fused_loss:
            yield "  its last projection and its cross-entropy are fused"
        yield from (f"  {move}" for move in self.early_moves)
        yield from (f"  {line}" for one in self.passes for line in one.lines())
        if self.replays:
            yield f"  {self.replays}"
        if self.graph_break:
            yield f"  ends at a graph break: {self.graph_break}"
        if self.miss:
            yield f"  a call missed it: {self.miss}"


@dataclass(frozen=True, repr=False)
class Explanation:
    graphs: tuple[GraphReport, ...]
    past_limit: int = 0  # the calls that fitted no graph once Dynamo would make no more
    without_graph: dict[str, int] = field(default_factory=dict)  # the other calls in which no graph ran, by cause
    untraced: tuple[str, ...] = ()  # the cause and place of each graph break, where code runs eagerly

    @property
    def eager_calls(self) -> int:
        routes = [route for graph in self.graphs for route in graph.routes]
        in_graphs = sum(route.calls for route in routes if route.kind == EAGER)
        return in_graphs + self.past_limit + sum(self.without_graph.values())

    def __repr__(self) -> str:
        if not (self.graphs or self.eager_calls):
            return 'No graphs: compile it with backend="kernelarc", and call it.'
        heading = f"{_counted(len(self.graphs), 'graph')}, {_counted(self.eager_calls, 'eager call')}"
        lines = [heading, *(line for graph in self.graphs for line in graph.lines())]
        if self.past_limit:
            lines.append(f"{_counted(self.past_limit, 'call')} ran eagerly, past torch._dynamo.config.recompile_limit")
        for cause, calls in self.without_graph.items():
            lines.append(f"{_counted(calls, 'call')} ran eagerly, with no graph: {cause}")
        lines += [f"runs eagerly, outside the graphs: {one}" for one in self.untraced if one not in self.without_graph]
        return "\n".join(lines)


def explain(model: Any) -> Explanation:
    """Says what runs each graph of a module or function that has been compiled and called. Print the result."""
    if not callable(model):
        raise InputError(f"explain takes a compiled module or function, not a {type(model).__name__}")
    found = subjects.subjects_of(model)
    graphs = tuple(_graph_report(graph) for subject in found for graph in subject.graphs)
    return Explanation(
        graphs=graphs,
        past_limit=sum(subject.past_limit for subject in found),
        without_graph=dict(sum((subject.without_graph for subject in found), Counter[str]())),
        untraced=tuple(dict.fromkeys(cause for subject in found for cause in subject.untraced)),
    )


def _graph_report(compiled: CompiledGraph) -> GraphReport:
    origin = compiled.origin
    return GraphReport(
        function=compiled.name,
        digest=compiled.graph.digest,
        operators=compiled.graph.calls,
        graph_break=origin.graph_break,
        miss=origin.miss(),
        routes=tuple(map(_route_report, compiled.routes)),
        has_fused_loss=compiled.has_fused_loss,
        early_moves=tuple(compiled.early_moves),
        passes=tuple(map(_pass_report, compiled.passes.compiled)),
        replays=_replays_in_words(compiled.passes.replays),
    )


def _pass_report(one: Pass) -> PassReport:
    kernels = Counter(f"{call.label}: {call.failure}" if call.failure else call.label for call in one.calls)
    return PassReport(one.name, one.recipe, one.why, dict(kernels))


def _replays_in_words(replays: StepReplays | None) -> str:
    if replays and replays.why_not:
        return f"no CUDA graphs, since {replays.why_not}"
    return f"CUDA graphs replay its passes, and hold {replays.bytes / 1e6:,.0f} MB" if replays and replays.is_on else ""


def _route_report(route: Route) -> RouteReport:
    plan = route.plan
    return RouteReport(
        kind=route.kind,
        calls=route.calls,
        inputs=route.inputs,
        why=route.why,
        failures=tuple(route.failures),
        recipe=plan.recipe if plan else "",
        times=plan.times if plan else {},
        sites=plan.sites if plan else (),
        cuda_graphs=route.replays.count if route.replays else 0,
        capture_failure=route.replays.failure if route.replays else "",
    )


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
