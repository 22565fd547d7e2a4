"""A graph from Dynamo without the user's names, and one kind of call of it as a function that can be searched."""

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_aggregate

from kernelarc.capture.capture import Capture
from kernelarc.capture.symbolic_graph import GraphSizes, OpenSizes
from kernelarc.compiler.frontend.launches import written_parameters
from kernelarc.ops import flash
from kernelarc.ops.losses import projected_loss
from kernelarc.problem.candidate import content_hash
from kernelarc.problem.examples import first_unusual
from kernelarc.problem.shapes import skeleton
from kernelarc.runtime.dispatch import gate
from kernelarc.runtime.dispatch.tree import picker
from kernelarc.runtime.flags import read_flags
from kernelarc.runtime.inductor.direct import Moving
from kernelarc.runtime.torch_compat import dynamo
from kernelarc.runtime.torch_compat.core import OpOverload, pytree
from kernelarc.runtime.torch_compat.tracing import enter_autocast, exit_autocast, set_grad_enabled

_LIBRARIES = ("torch", "_operator", "math", "builtins")
# Those that the moves before autograd put in.
_OUR_FUNCTIONS = (projected_loss, flash.attended, flash.summarised, flash.random_seed, flash.as_heads)
_DIGEST_LENGTH = 32


class DynamoGraph:
    """A whole graph as the backend gets it. It holds none of the tensors that it was traced on."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        nodes = list(module.graph.nodes)
        placeholders = [node for node in nodes if node.op == "placeholder"]
        self.calls = len(nodes) - len(placeholders) - 1
        self.used = [place for place, node in enumerate(placeholders) if node.users]
        self.weights = [place for place in self.used if dynamo.is_weight(placeholders[place])]
        self.weight_bytes = sum(inputs[place].numel() * inputs[place].itemsize for place in self.weights)
        self.updated = _updated_inputs(nodes)
        self.sizes = GraphSizes(placeholders, nodes[-1])
        self.dense = [place for place, value in enumerate(inputs) if _is_dense(value)]  # others may have no address
        self.has_subclasses = any(isinstance(value, torch.Tensor) and not _is_dense(value) for value in inputs)
        self.trains = _trains(nodes)
        self.obstacle = obstacle_in(nodes, inputs) or self.sizes.obstacle  # to any plan
        self.is_bucket = is_gradient_bucket(inputs)
        self._module = _anonymous(module)  # a compiler may change the one that it gets
        dynamo.make_checkpoints_eager(self._module)
        self.bodies = types.SimpleNamespace(**dynamo.bodies_of(self._module))  # which it checkpoints
        text = _on_any_gpu(self._module) if self.trains else self._module.code
        self.digest = content_hash(text + repr(self.weights), _DIGEST_LENGTH)
        self.can_search_steps = self.trains and not self.sizes.obstacle and _has_plain_steps(self, module, inputs)

    def run(self, *inputs: Any) -> Any:
        """Runs it eagerly."""
        return self._module.forward(*inputs)

    def module(self) -> GraphModule:
        """Returns a copy that a compiler may change."""
        return GraphModule(self._module, _without_names(self._module.graph))

    def function(self) -> Callable[..., Any]:
        """Returns it as a plain function with code of its own, which takes `bodies` first."""
        source = self._module.graph.python_code("self")
        names = dict(source.globals)
        exec(source.src, names)
        function: Callable[..., Any] = names["forward"]
        return function


class Signature:
    """How a plan takes a graph's inputs under the present modes. It holds none of them.

    It takes the activations one by one, then any rulers, and then a dict of the weights if there are any.
    Numbers are baked in, but for the sizes that are `open`.
    """

    def __init__(self, graph: DynamoGraph, inputs: Sequence[Any], open_sizes: OpenSizes | None) -> None:
        self._graph = graph
        self.open = open_sizes
        tensors = [place for place in graph.used if isinstance(inputs[place], torch.Tensor)]
        # A tensor may be there only for its size.
        tensors += [place for place in graph.sizes.layouts if open_sizes and place not in tensors]
        self.device: torch.device = inputs[tensors[0]].device
        kind = self.device.type
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        weights = [place for place in graph.weights if not (open_sizes and place in graph.sizes.layouts)]
        self.weights = {f"weight_{place}": place for place in weights}
        self.activations = {f"input_{place}": place for place in tensors if place not in weights}
        self._rulers = open_sizes.rulers if open_sizes else {}
        self._positional = [*self.activations, *self._rulers]
        self.parameters = [*self._positional, "weights"] if self.weights else self._positional
        # Of each tensor that a plan takes: its place among the graph's inputs, or its name as a ruler.
        self.places: list[int | str] = [*self.activations.values(), *self._rulers, *weights]
        self._activations_in = picker(list(self.activations.values()))
        self._weights_in = picker(weights)
        names = {place: name for name, place in (self.activations | self.weights).items()}
        sources = {place: repr(value) for place, value in enumerate(inputs) if type(value) is int} | names
        if open_sizes:
            sources |= open_sizes.integer_sources(names)
        self._arguments = ", ".join(sources.get(place, "None") for place in range(len(inputs)))

    def arrange(self, inputs: Sequence[Any]) -> list[Any]:
        """Returns a plan's arguments, from the graph's."""
        arguments = list(self._activations_in(inputs))
        if self._rulers:
            values = self._graph.sizes.values_in(inputs)
            arguments += [torch.empty(abs(values[at]), 0, device=self.device) for at in self._rulers.values()]
        if self.weights:
            arguments.append(dict(zip(self.weights, self._weights_in(inputs), strict=True)))
        return arguments

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        autocast = torch.autocast(self.device.type, self.autocast, bool(self.autocast), cache_enabled=False)
        with torch.set_grad_enabled(self._graph.trains), autocast:
            yield

    def closed_over(self, weights: dict[str, Any]) -> Callable[..., Any]:
        """Returns a function of the other arguments, which has the weights as its globals."""
        scope: dict[str, Any] = {"body": self._function, "bodies": self._graph.bodies, **weights}
        if self.open:
            scope["torch"] = torch
        exec(f"def graph({', '.join(self._positional)}):\n    return body(bodies, {self._arguments})", scope)
        function: Callable[..., Any] = scope["graph"]
        return function

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        return self._graph.function()

    def reference(self, *arguments: Any) -> Any:
        """Runs the graph on what a plan takes. It gives None for an open size that the graph returns."""
        weights = arguments[-1] if self.weights else {}
        with self.modes():
            outputs = self.closed_over(weights)(*arguments[: len(self._positional)])
        if not self.open:
            return outputs
        return tuple(None if at in self._graph.sizes.returned else output for at, output in enumerate(outputs))

    @property
    def moving(self) -> Moving | None:
        return self.open.moving(self.places) if self.open else None


class GraphCall:
    """A call of a graph, which stands for others of its sizes or, if `is_open`, of any. It lives only while they do."""

    def __init__(self, graph: DynamoGraph, inputs: Sequence[Any], is_open: bool = False) -> None:
        self.graph = graph
        self.inputs = inputs
        open_sizes = OpenSizes(graph.sizes, graph.sizes.values_in(inputs)) if is_open else None
        self.signature = Signature(graph, inputs, open_sizes)
        self.device = self.signature.device

    @property
    def description(self) -> str:
        """All that a plan takes for granted besides the graph and the software."""
        needs = [getattr(value, "requires_grad", False) for value in self.inputs] if self.graph.trains else []
        with torch.no_grad():
            return repr([gate.describe(list(self.inputs)), self.signature.autocast, read_flags(), *needs])

    def hollow_arguments(self) -> list[Any]:
        """Returns a plan's arguments on the meta device, with symbols for the sizes that are open."""
        arguments = self.signature.arrange(self.inputs)
        if not self.signature.open:
            return list(skeleton(arguments))
        tensors, structure = pytree.tree_flatten(arguments)
        return list(structure.unflatten(map(self.signature.open.fake, self.signature.places, tensors)))

    def capture(self) -> Capture:
        """Returns it as `optimize` would capture a function, with the real inputs as the example."""
        signature = self.signature
        function = signature.closed_over({name: self.inputs[place] for name, place in signature.weights.items()})
        with signature.modes():
            example = tuple(self.inputs[place] for place in signature.activations.values())
            return Capture(function, [example], self.graph.trains)


def _anonymous(module: GraphModule) -> GraphModule:
    copy = GraphModule(module, _without_names(module.graph))
    for name, body in dynamo.bodies_of(module).items():
        setattr(copy, name, _anonymous(body))
    return copy


def _on_any_gpu(module: GraphModule) -> str:
    """Returns its calls and those of its bodies, without the number of a GPU, which differs from rank to rank."""

    def unnumbered(argument: Any) -> Any:
        return argument.type if isinstance(argument, torch.device) else argument

    def described(node: Node) -> Any:
        return getattr(node.target, "__name__", node.target), map_aggregate((node.args, node.kwargs), unnumbered)

    calls = list(map(described, module.graph.nodes))
    return repr([calls, *map(_on_any_gpu, dynamo.bodies_of(module).values())])


def _has_plain_steps(graph: DynamoGraph, module: GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether Dynamo can trace it again, and its two passes may be run more than once."""
    tensors = [value for value in inputs if not isinstance(value, int | torch.SymInt)]
    if not all(map(_is_dense, tensors)) or len({tensor.device for tensor in tensors}) != 1:
        return False
    return not any(inputs[place].requires_grad for place in graph.updated) and _may_be_repeated(module)


def _may_be_repeated(module: GraphModule) -> bool:
    bodies = dynamo.bodies_of(module)
    held = [node for node in module.graph.find_nodes(op="get_attr") if node.target in bodies]
    checkpoints = {user for node in held for user in (node, *node.users)}
    calls = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    others = [node for node in calls if node not in checkpoints]
    return not _obstacle_among(others) and all(map(_may_be_repeated, bodies.values()))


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
    return dynamo.is_plain_fake(value) or (isinstance(value, torch.Tensor) and first_unusual(value) is None)


def is_gradient_bucket(inputs: Sequence[Any]) -> bool:
    """Whether DistributedDataParallel cut this graph out of a larger one. Only then are the example inputs fake."""
    return any(map(dynamo.is_plain_fake, inputs))


def _updated_inputs(nodes: Sequence[Node]) -> list[int]:
    """Returns the places of the inputs that it writes. A Triton launch changes no version, so its source tells."""
    written: list[Node] = []
    for kernel, arguments in filter(None, map(dynamo.launch_of, nodes)):
        torch.fx.map_arg([arguments.get(name) for name in written_parameters(kernel)], written.append)
    tensors = [dynamo.example_value(node) for node in written]
    memories = {dynamo.memory_of(tensor) for tensor in tensors if isinstance(tensor, torch.Tensor)}

    def is_updated(node: Node) -> bool:
        fake = dynamo.example_value(node)
        return dynamo.was_updated(node) or (isinstance(fake, torch.Tensor) and dynamo.memory_of(fake) in memories)

    placeholders = [node for node in nodes if node.op == "placeholder"]
    return [place for place, node in enumerate(placeholders) if is_updated(node)]


def _trains(nodes: Sequence[Node]) -> bool:
    values = pytree.tree_leaves([dynamo.example_value(node) for node in nodes if node.op != "placeholder"])
    return any(isinstance(value, torch.Tensor) and value.grad_fn is not None for value in values)


def obstacle_in(nodes: Sequence[Node], inputs: Sequence[Any]) -> str:
    """Returns why these nodes of a graph can have no plan. It is empty if they can."""
    return _obstacle_in_inputs(inputs) or _obstacle_in_calls(nodes)


def _obstacle_in_inputs(inputs: Sequence[Any]) -> str:
    if is_gradient_bucket(inputs):  # no guard checks the strides that one bucket hands to the next
        return "DistributedDataParallel cut it out of a larger graph"
    others = [value for value in inputs if not isinstance(value, int | torch.SymInt)]
    for value in others:
        if unusual := first_unusual(value) if isinstance(value, torch.Tensor) else f"a {type(value).__name__}":
            return f"it takes {unusual}"
    if not others:
        return "it takes no tensor"
    devices = {tensor.device for tensor in others}
    if len(devices) != 1 or devices.pop().type not in ("cpu", "cuda"):
        return "its inputs are not all on the CPU or on one GPU"
    return ""


def _obstacle_in_calls(nodes: Sequence[Node]) -> str:
    if _trains(nodes):
        return "it needs gradients"
    return _obstacle_among([node for node in nodes if node.op not in ("placeholder", "output")])


def _obstacle_among(calls: Sequence[Node]) -> str:
    values = pytree.tree_leaves([dynamo.example_value(node) for node in calls])
    if any(map(_is_changing_float, calls)):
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


def _is_changing_float(node: Node) -> bool:
    """A float that comes from sizes and only goes into other numbers, as in `math.ceil(length / 4)`, is not."""
    value = dynamo.example_value(node)
    if not (isinstance(value, torch.SymFloat) and (symbols := value.node.expr.free_symbols)):
        return False
    is_for_numbers = all(isinstance(dynamo.example_value(user), torch.SymInt | torch.SymFloat) for user in node.users)
    return not (is_for_numbers and all(symbol.is_integer for symbol in symbols))


def _is_operator(node: Node) -> bool:
    """Whether its name says all that it does, a trace sees all of that, and it may be run more than once."""
    target = node.target
    if node.op != "call_function":
        return node.op == "call_method" and (dynamo.example_value(node) is not None or str(target).endswith("_"))
    if isinstance(target, OpOverload | dynamo.OpOverloadPacket):
        return "c10d" not in str(target) and not str(target).startswith(("profiler.", "streams."))
    if target in (*dynamo.MODE_CHANGES, dynamo.log_api_usage, operator.setitem, *_OUR_FUNCTIONS):
        return True
    library = (getattr(target, "__module__", None) or "").partition(".")[0]
    is_update = getattr(target, "__name__", "").endswith("_")
    return library in _LIBRARIES and (dynamo.example_value(node) is not None or is_update)
