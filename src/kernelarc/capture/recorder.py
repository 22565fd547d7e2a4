"""Runs the user's function under Dynamo, and records the calls of its graphs. It leaves the weights as they were."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch

from kernelarc.capture.arguments import Call, copied, fresh
from kernelarc.capture.serialize import words_in
from kernelarc.capture.user_function import UserFunction
from kernelarc.guard.correctness.compare import same_bits
from kernelarc.problem.errors import InputError, one_line
from kernelarc.problem.examples import distinct_part, first_unusual
from kernelarc.runtime.bridge import Weights, flattened, places_in
from kernelarc.runtime.flags import read_flags
from kernelarc.runtime.graphs import Graph, with_graphs_replaced
from kernelarc.runtime.interface import autocast_of, layout_of
from kernelarc.runtime.torch_compat import dynamo, frames

_MOST_RUNS = 4  # of one call, until it needs no further trace
_MOST_TRACES = 256  # of one frame
_FAR = 0.1  # of the mean magnitude, for most elements


class Step(NamedTuple):
    """One call of a graph."""

    graph: Graph
    size_guards: list[frames.SizeGuard]
    values: list[Any]  # copies of its inputs on the host, from before the call
    layouts: list[Any]
    weights: dict[int, str]  # the names of the inputs that outlive a call, by position
    needs: list[int]  # the inputs that need a gradient
    gradients: list[list[int]]  # for each output, the inputs that its gradient reaches
    autocast: str
    flags: dict[str, Any]
    updates: bool
    obstacle: str  # to searching it


class Run(NamedTuple):
    """One call of the function. It holds tensors on the device, so it is not kept."""

    call: Call  # with its objects as they were before
    after: Call  # and as the function left them
    returned: Any
    steps: list[Step]
    inputs: list[Sequence[Any]]  # of each step
    outputs: list[Sequence[Any]]
    is_one_graph: bool  # which is all that the function does
    guarded: set[str]  # the arguments whose values the graphs depend on
    words: set[str]  # the strings in the traced code and in its graphs
    is_random: bool


class Recorder(frames.Tracer):
    def __init__(self, user: UserFunction, symbolic: bool, stops_at_a_break: bool) -> None:
        """A function that `stops_at_a_break` runs eagerly from there, which spares the traces of a long loop."""
        super().__init__(symbolic)
        self.why_broken = ""
        self._stops_at_a_break = stops_at_a_break
        self._function = frames.in_a_frame_of_its_own(user.function, user.name)
        self._holdings = user.holdings
        self._device = user.device
        self._gpus = [user.device] if user.device.type == "cuda" else []
        places = [place for _, place in places_in(torch.nn.ModuleList(user.holdings.modules.values()))]
        self._attributes = Weights((str(number), place) for number, place in enumerate(places))
        self._assigned: list[str] = []  # those that even the last run replaced: a recurrent state, and no cache
        self._whole_graphs: set[Graph] = set()
        self._guarded: set[str] = set()
        self._words: set[str] = set()
        self._traced: list[CodeType] = []
        self._backups: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._earlier: dict[int, Any] = {}  # the inputs of the run before, which are kept so that no id is reused
        self._seen: list[tuple[Step, Sequence[Any], Sequence[Any]]] = []

    def may_trace(self, code: CodeType, has_traces: bool) -> bool:
        if self._stops_at_a_break and code is not self._function.__code__:
            return False
        self._traced.append(code)
        return self._traced.count(code) <= _MOST_TRACES

    def failed(self, code: CodeType, error: Exception) -> None:
        self.why_broken = f"Dynamo cannot trace it ({one_line(error)})"

    def compile(self, module: torch.fx.GraphModule) -> Callable[..., Any]:
        graphs: list[Graph] = []
        size_guards = frames.size_guards()

        def recorded(graph: Graph) -> Callable[..., Any]:
            graphs.append(graph)
            return lambda *inputs: self._record(graph, size_guards, inputs)

        origin = dynamo.origin_of(module)
        replaced = with_graphs_replaced(module, recorded)
        planned = {node for graph in graphs for node in graph.nodes}
        calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
        outside = [node for node in calls if node not in planned and node.target is not dynamo.log_api_usage]
        if origin.graph_break or outside:
            name = "" if origin.graph_break else getattr(outside[0].target, "__name__", outside[0].target)
            self.why_broken = self.why_broken or origin.graph_break or f"it calls {name}"
        elif origin.code is self._function.__code__:
            self._whole_graphs.update(graphs)
            self._guarded |= frames.guarded_sources()
            self._words.update(
                words_in([dynamo.traced_code(), *([node.args, *node.kwargs.values()] for node in calls)])
            )
        return replaced.forward

    def record(self, call: Call) -> Run | None:
        """Runs copies of the call until one needs no new trace, since a first call may fill a cache.

        Returns None if it stops at a graph break.
        """
        for attempt in range(_MOST_RUNS):
            traces = len(self._traced)
            run = self._run(copied(call, fresh))
            if self._stops_at_a_break and not run.is_one_graph:
                return None
            if len(self._traced) > traces:
                self._holdings.update()
            elif attempt:
                return run
        cause = frames.last_guard_failure(self._traced[-1])
        if cause:
            raise InputError(f"the function changes its own state on every call, so no plan would fit twice ({cause})")
        return run

    def require_faithful(self, call: Call) -> None:
        """Dynamo has its own reading of some Python: `torch.compiler.is_compiling()` is true, say."""
        state = random.getstate()
        results: list[list[torch.Tensor]] = []

        def keep(returned: Any) -> None:
            results.append([leaf.detach().clone() for leaf in flattened(returned) if isinstance(leaf, torch.Tensor)])

        for is_traced in (True, False):
            random.setstate(state)
            for tensor in self._earlier.values():
                if isinstance(tensor, torch.Tensor):
                    self._backup(tensor)
            with torch.random.fork_rng(self._gpus):
                run = self._run(copied(call, fresh), is_traced, keep)
            if run.is_random and not is_traced:  # the two may draw in another order
                return
        for found, expected in zip(*results, strict=False):
            if found.shape != expected.shape or _is_far(found, expected):
                raise InputError("the function gives another answer under Dynamo than it does eagerly")

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Parameters seldom change, and are large, so they are compared only at the end."""
        at_first = self._attributes.read()
        try:
            with torch.random.fork_rng(self._gpus):
                yield
        finally:
            now = self._attributes.read()
            self._attributes.write(now | {name: at_first[name] for name in self._assigned})
            self._restore(list(self._backups))

    def _run(self, call: Call, is_traced: bool = True, look: Callable[[Any], None] | None = None) -> Run:
        """`look` sees the result before updates are undone, which may change it."""
        self._seen = []
        for tensor in self._holdings.tensors.values():  # code between the graphs may update them too
            if not isinstance(tensor, torch.nn.Parameter):
                self._backup(tensor)
        attributes = self._attributes.read()
        before = self._random_states()
        args, kwargs = copied(call, lambda tensor: tensor)
        returned = self.run(self._function, args, kwargs) if is_traced else self._function(*args, **kwargs)
        if look:
            look(returned)
        is_random = not all(map(torch.equal, before, self._random_states()))
        self._assigned = [name for name, value in self._attributes.read().items() if value is not attributes[name]]
        steps, inputs, outputs = map(list, zip(*self._seen, strict=True)) if self._seen else ([], [], [])
        self._earlier = {id(value): value for values in inputs for value in values}
        passing = [key for key, (tensor, _) in self._backups.items() if not isinstance(tensor, torch.nn.Parameter)]
        if self._restore(passing):
            steps = [step._replace(updates=True) for step in steps]
        is_one_graph = len(steps) == 1 and steps[0].graph in self._whole_graphs
        return Run(
            call,
            Call(args, kwargs),
            returned,
            steps,
            inputs,
            outputs,
            is_one_graph,
            self._guarded,
            self._words,
            is_random,
        )

    def _record(self, graph: Graph, size_guards: list[frames.SizeGuard], inputs: Sequence[Any]) -> Any:
        tensors = {position: value for position, value in enumerate(inputs) if isinstance(value, torch.Tensor)}
        values = [self._backup(value) if position in tensors else value for position, value in enumerate(inputs)]
        layouts = list(map(layout_of, inputs))
        needs = [position for position, tensor in tensors.items() if tensor.requires_grad and graph.trains]
        before = self._random_states()
        outputs = graph.function(*inputs)
        obstacle = self._obstacle(inputs, outputs)
        if not all(map(torch.equal, before, self._random_states())):
            obstacle = "its answer is random"
        step = Step(
            graph=graph,
            size_guards=size_guards,
            values=values,
            layouts=layouts,
            weights={at: self._holdings.name(tensor) for at, tensor in tensors.items() if id(tensor) in self._earlier},
            needs=needs,
            gradients=[_reached(output, inputs, needs) for output in outputs],
            autocast=autocast_of(self._device.type),
            flags=read_flags(),
            updates=any(map(dynamo.was_updated, graph.inputs)),
            obstacle=obstacle,
        )
        self._seen.append((step, inputs, outputs))
        return outputs

    def _obstacle(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> str:
        if unusual := first_unusual(list(inputs)):
            return f"it takes {unusual}"
        if unusual := first_unusual(outputs):
            return f"it returns {unusual}"
        devices = {value.device for value in inputs if isinstance(value, torch.Tensor)}
        return "" if devices == {self._device} else f"its inputs are not all on {self._device}"

    def _random_states(self) -> list[torch.Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._gpus)]

    def _backup(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if first_unusual(tensor):
            return None
        if id(tensor) not in self._backups:
            self._backups[id(tensor)] = (tensor, _on_the_host(tensor))
        return self._backups[id(tensor)][1]

    def _restore(self, keys: Sequence[int]) -> bool:
        """Returns whether any had changed. A version counter misses a batch norm's updates."""
        has_changed = False
        for tensor, backup in map(self._backups.pop, keys):
            now = _on_the_host(tensor)
            if now.shape == backup.shape and not same_bits(now, backup):
                has_changed = True
                with torch.inference_mode(tensor.is_inference()):
                    distinct_part(tensor.data).copy_(distinct_part(backup))
        return has_changed


def _on_the_host(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):
        copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
        distinct_part(copy).copy_(distinct_part(tensor.detach()))
    return copy


def _is_far(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """A library may take another path when it is traced, so rounding may differ, and with it a choice of indices."""
    if not expected.is_floating_point() or first_unusual([found, expected]):
        return False
    found, expected = (tensor.double().nan_to_num(0, 0, 0) for tensor in (found, expected))
    return bool(((found - expected).abs() > _FAR * expected.abs().mean()).double().mean() > 0.5)


def _reached(output: Any, inputs: Sequence[Any], needs: Sequence[int]) -> list[int]:
    if not (needs and isinstance(output, torch.Tensor) and output.requires_grad):
        return []
    edges = [(torch.autograd.graph.get_gradient_edge(inputs[position]), position) for position in needs]
    ends = {(edge.node, edge.output_nr): position for edge, position in edges}
    start = torch.autograd.graph.get_gradient_edge(output)
    waiting: list[Any] = [(start.node, start.output_nr)]
    seen = set(waiting)
    for edge in waiting:
        if edge not in ends:
            following = [one for one in edge[0].next_functions if one[0] is not None and one not in seen]
            seen.update(following)
            waiting += following
    return sorted(ends[edge] for edge in seen if edge in ends)
