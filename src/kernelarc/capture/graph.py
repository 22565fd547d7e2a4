"""A graph from Dynamo without the user's names, and one kind of call of it as a function that can be searched."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from kernelarc.capture.capture import Capture
from kernelarc.problem.candidate import content_hash
from kernelarc.problem.examples import first_unusual
from kernelarc.runtime.dispatch import gate
from kernelarc.runtime.flags import read_flags
from kernelarc.runtime.torch_compat import dynamo
from kernelarc.runtime.torch_compat.core import OpOverload, pytree
from kernelarc.runtime.torch_compat.tracing import enter_autocast, exit_autocast, set_grad_enabled

TRAINS = "it needs gradients"
_LIBRARIES = ("torch", "_operator", "math", "builtins")
_DIGEST_LENGTH = 32


class DynamoGraph:
    """It holds none of the tensors that it was traced on."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        nodes = list(module.graph.nodes)
        placeholders = [node for node in nodes if node.op == "placeholder"]
        self.calls = len(nodes) - len(placeholders) - 1
        self.used = [place for place, node in enumerate(placeholders) if node.users]
        self.weights = [place for place in self.used if dynamo.is_weight(placeholders[place])]
        self.weight_bytes = sum(inputs[place].numel() * inputs[place].itemsize for place in self.weights)
        self.updated = [place for place, node in enumerate(placeholders) if dynamo.was_updated(node)]
        self.symbolic = [place for place, node in enumerate(placeholders) if _is_symbolic(dynamo.example_value(node))]
        self.dense = [place for place, value in enumerate(inputs) if _is_dense(value)]  # others may have no address
        self.obstacle = _obstacle_in_inputs(inputs) or _obstacle_in_calls(nodes)  # to any plan
        self._module = GraphModule(module, _without_names(module.graph))  # a compiler may change the one that it gets
        self.digest = content_hash(self._module.code + repr(self.weights), _DIGEST_LENGTH)

    def run(self, *inputs: Any) -> Any:
        """Runs it eagerly."""
        return self._module.forward(*inputs)

    def module(self) -> GraphModule:
        """Returns a copy that a compiler may change."""
        return GraphModule(self._module, _without_names(self._module.graph))

    def function(self) -> Callable[..., Any]:
        """Returns it as a plain function with code of its own, which takes `self` first and does not use it."""
        source = self._module.graph.python_code("self")
        names = dict(source.globals)
        exec(source.src, names)
        function: Callable[..., Any] = names["forward"]
        return function


class GraphCall:
    """A graph at one signature and under the present modes. It lives only while its inputs' call does.

    Its plans take the activations one by one, and then a dict of the weights if there are any. Numbers are baked in.
    """

    def __init__(self, graph: DynamoGraph, inputs: Sequence[Any]) -> None:
        self.graph = graph
        self.inputs = inputs
        tensors = [place for place in graph.used if isinstance(inputs[place], torch.Tensor)]
        self.device: torch.device = inputs[tensors[0]].device
        kind = self.device.type
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self.weights = {f"weight_{place}": place for place in graph.weights}
        self.activations = {f"input_{place}": place for place in tensors if place not in graph.weights}
        self.parameters = [*self.activations, "weights"] if self.weights else list(self.activations)
        self.arrange = _arranger(list(self.activations.values()), self.weights)

    @property
    def description(self) -> str:
        """All that a plan takes for granted besides the graph and the software."""
        with torch.no_grad():
            return repr([gate.describe(list(self.inputs)), self.autocast, read_flags()])

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        with torch.no_grad(), torch.autocast(self.device.type, self.autocast, bool(self.autocast), cache_enabled=False):
            yield

    def _closed_over(self, weights: dict[str, Any]) -> Callable[..., Any]:
        """Returns a function of the activations, which has the weights as its globals."""
        names = {place: name for name, place in (self.activations | self.weights).items()}
        numbers = {place: repr(value) for place, value in enumerate(self.inputs) if type(value) is int}
        arguments = ", ".join((numbers | names).get(place, "None") for place in range(len(self.inputs)))
        scope = {"body": self._function, **weights}
        exec(f"def graph({', '.join(self.activations)}):\n    return body(None, {arguments})", scope)
        function: Callable[..., Any] = scope["graph"]
        return function

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        return self.graph.function()

    def reference(self, *arguments: Any) -> Any:
        """Runs the graph on what a plan takes."""
        weights = arguments[-1] if self.weights else {}
        with self.modes():
            return self._closed_over(weights)(*arguments[: len(self.activations)])

    def capture(self) -> Capture:
        """Returns it as `optimize` would capture a function, with the real inputs as the example."""
        function = self._closed_over({name: self.inputs[place] for name, place in self.weights.items()})
        with self.modes():
            return Capture(function, [tuple(self.inputs[place] for place in self.activations.values())])


def _arranger(activations: Sequence[int], weights: dict[str, int]) -> Callable[[Sequence[Any]], list[Any]]:
    """Returns a function from the graph's inputs to a plan's."""

    def arrange(inputs: Sequence[Any]) -> list[Any]:
        arguments = [inputs[place] for place in activations]
        if weights:
            arguments.append({name: inputs[place] for name, place in weights.items()})
        return arguments

    return arrange


def _without_names(graph: Graph) -> Graph:
    """Returns a copy in which each value is named by its position."""
    renamed = Graph()
    copies: dict[Node, Node] = {}
    for position, node in enumerate(graph.nodes):
        name = f"value_{position}"
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = renamed.create_node(
            node.op, name if node.op == "placeholder" else node.target, args, kwargs, name
        )
    return renamed


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and first_unusual(value) is None


def _is_symbolic(value: Any) -> bool:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        return any(map(_is_symbolic, (*value.shape, *value.stride())))
    return isinstance(value, torch.SymInt) and bool(value.node.expr.free_symbols)


def _obstacle_in_inputs(inputs: Sequence[Any]) -> str:
    others = [value for value in inputs if not isinstance(value, int | torch.SymInt)]
    for value in others:
        if unusual := first_unusual(value) if isinstance(value, torch.Tensor) else f"a {type(value).__name__}":
            return f"it takes {unusual}"
    devices = {tensor.device for tensor in others}
    if len(devices) != 1 or devices.pop().type not in ("cpu", "cuda"):
        return "its inputs are not all on the CPU or on one GPU"
    return ""


def _obstacle_in_calls(nodes: Sequence[Node]) -> str:
    calls = [node for node in nodes if node.op not in ("placeholder", "output")]
    values = pytree.tree_leaves([dynamo.example_value(node) for node in calls])
    if any(isinstance(value, torch.Tensor) and value.grad_fn is not None for value in values):
        return TRAINS
    if any(isinstance(value, torch.SymFloat) for value in values):
        return "it computes with a Python float that changes from call to call"
    if any(free_unbacked_symbols(value) for value in values if isinstance(value, torch.Tensor | torch.SymInt)):
        return "its sizes depend on the data"
    if unknown := next((node for node in calls if not _is_operator(node)), None):
        return f"it uses {getattr(unknown.target, '__name__', unknown.target)}"
    targets = [node.target for node in calls]
    grad_modes = [node.args[0] for node in calls if node.target is set_grad_enabled]
    is_grad_mode_kept = not grad_modes or grad_modes[-1] == torch.is_grad_enabled()
    if not is_grad_mode_kept or targets.count(enter_autocast) != targets.count(exit_autocast):
        return "it leaves a mode changed"
    return ""


def _is_operator(node: Node) -> bool:
    """Whether its name says all that it does, a trace sees all of that, and it may be run more than once."""
    target = node.target
    if node.op != "call_function":
        return node.op == "call_method" and (dynamo.example_value(node) is not None or str(target).endswith("_"))
    if isinstance(target, OpOverload | dynamo.OpOverloadPacket):
        return "c10d" not in str(target) and not str(target).startswith(("profiler.", "streams."))
    if target in (*dynamo.MODE_CHANGES, dynamo.log_api_usage, operator.setitem):
        return True
    library = (getattr(target, "__module__", None) or "").partition(".")[0]
    is_update = getattr(target, "__name__", "").endswith("_")
    return library in _LIBRARIES and (dynamo.example_value(node) is not None or is_update)
