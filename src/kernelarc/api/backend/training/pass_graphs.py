"""One pass as Inductor gets it from AOTAutograd, turned into a program for the moves, and back."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from kernelarc.api.backend.training.kernel_calls import has_strides
from kernelarc.compiler.effects import is_mutation
from kernelarc.compiler.frontend.normalize import normalize
from kernelarc.compiler.frontend.trace import like
from kernelarc.compiler.ir import Kernel, Untraceable, aten, is_symbolic, is_tensor, returned_nodes, value
from kernelarc.compiler.program import Program
from kernelarc.device.target import Target
from kernelarc.runtime.torch_compat import dynamo
from kernelarc.runtime.torch_compat.core import OpOverload, detect_fake_mode, pytree
from kernelarc.runtime.torch_compat.training import is_lowered, select_decomp_table

_CAST = torch.ops.prims.convert_element_type.default
_ORIGIN = "origin"  # in a node's `meta`: the node of Inductor's graph that it was copied from
AsOperator = Callable[[Node, list[Tensor]], OpOverload]  # from a kernel's call and its fake operands


def program_of(module: GraphModule, inputs: Sequence[Any], target: Target, is_backward: bool) -> Program:
    """Leaves `module` as it is. Raises Untraceable if no move may touch it."""
    _require_plain(module, inputs)
    graph = Graph()
    copies: dict[Node, Node] = {}
    places = {node: place for place, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    for node in module.graph.nodes:
        fake = inputs[places[node]] if node in places else node.meta.get("val")
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        copy.meta = {"val": pytree.tree_map_only(Tensor, lambda tensor: like(tensor, "meta"), fake), _ORIGIN: node}
        copy.meta["device"] = getattr(fake, "device", None)
        if node in places:
            copy.meta["path"] = (pytree.SequenceKey(places[node]),)
        elif node.target is _CAST:
            copy.target = aten.to.dtype
    program = Program(target, graph, is_backward=is_backward, fills_the_device=True)
    program.saved_outputs = len(returned_nodes(program.output)) - len(_seen_places(module))
    normalize(program)
    return program


def _require_plain(module: GraphModule, inputs: Sequence[Any]) -> None:
    values = pytree.tree_leaves([inputs, [node.meta.get("val") for node in module.graph.nodes]])
    if any(is_symbolic(one) or isinstance(one, torch.SymFloat) for one in values):
        raise Untraceable("its sizes vary")
    # Moves take it that no value changes. A pass updates its inputs by copies, after it has read them.
    if any(is_mutation(node) and node.target is not aten.copy_.default for node in module.graph.nodes):
        raise Untraceable("it resizes or replaces an input")


def _seen_places(module: GraphModule) -> list[int]:
    """Returns the places of the results that are not merely saved for the backward pass."""
    places: list[int] = module.graph.output_node().meta.get("user_visible_output_idxs", [])
    return places


def graph_of(program: Program, module: GraphModule, inputs: Sequence[Any], as_operator: AsOperator) -> Graph:
    """Returns a graph for the `module` that the program was made from, in calls that Inductor takes."""
    writer = _Writer(as_operator)
    remaining = iter(inputs)
    mode: Any = detect_fake_mode(inputs)
    with mode, torch.no_grad():
        for node in program.nodes[:-1]:
            if node.op == "placeholder":
                writer.copy(node, next(remaining))
            elif node.op == "get_attr":
                writer.copy(node, node.meta[_ORIGIN].meta.get("val"))
            else:
                writer.write(node)
        writer.finish(program.output, _seen_places(module))
    return writer.graph


def _start(node: Node) -> Hashable:
    """Returns where its fake tensor begins in memory."""
    return dynamo.memory_of(value(node)), value(node).storage_offset()


def _operands(args: Any, kwargs: Any) -> list[Node]:
    found: list[Node] = []
    map_arg((args, kwargs), found.append)
    return found


class _Writer:
    """Each node that it writes has a fake tensor with the strides that eager code would give."""

    def __init__(self, as_operator: AsOperator) -> None:
        self.graph = Graph()
        self._as_operator = as_operator
        self._written: dict[Node, Node] = {}

    def copy(self, node: Node, fake: Any) -> None:
        copy = self._written[node] = self.graph.node_copy(node.meta[_ORIGIN])
        copy.meta["val"] = fake

    def write(self, node: Node) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), self._written.__getitem__)
        origin = node.meta.get(_ORIGIN)
        if isinstance(node.target, Kernel):
            operands = _operands(args, kwargs)
            self._written[node] = self._call(self._as_operator(node, list(map(value, operands))), operands, {})
        elif origin and (node.target is origin.target or node.target is aten.to.dtype):
            self._written[node] = self._as_before(origin, args, kwargs)
        else:
            self._written[node] = self._decomposed(node.target, args, kwargs)

    def _call(self, target: Any, args: Any, kwargs: Any) -> Node:
        node = self.graph.call_function(target, tuple(args), dict(kwargs))
        fake_args, fake_kwargs = map_arg((node.args, node.kwargs), value)
        node.meta["val"] = target(*fake_args, **fake_kwargs)
        return node

    def _as_before(self, origin: Node, args: Any, kwargs: Any) -> Node:
        """Inductor reads more than the value from a node's `meta`, such as the strides that an operator was given."""
        if isinstance(origin.target, OpOverload) or origin.target is operator.getitem:
            node = self._call(origin.target, args, kwargs)
        else:
            node = self.graph.call_function(origin.target, args, kwargs)  # type: ignore[arg-type]
        node.meta = origin.meta | node.meta
        return node

    def _decomposed(self, target: Any, args: Any, kwargs: Any) -> Node:
        if target is aten.to.dtype and len(args) == 2 and not kwargs:
            return self._call(_CAST, args, {})
        if target is aten.matmul.default and all(value(operand).ndim == 2 for operand in args):
            return self._call(aten.mm.default, args, {})
        if not isinstance(target, OpOverload) or is_lowered(target):
            return self._call(target, args, kwargs)
        operands = _operands(args, kwargs)

        def call(*tensors: Tensor) -> Any:
            supply = iter(tensors)
            given, named = map_arg((args, kwargs), lambda _: next(supply))
            return target(*given, **named)

        traced = make_fx(call, select_decomp_table())(*(value(operand).detach() for operand in operands)).graph
        result: Any = self.graph.graph_copy(traced, dict(zip(traced.nodes, operands, strict=False)))
        return result

    def finish(self, output: Node, seen: Sequence[int]) -> None:
        """The caller gets results with the strides that it expects, and none that has come to share its memory."""
        origin = output.meta[_ORIGIN]
        results: Any = list(map_arg(output.args[0], self._written.__getitem__))  # type: ignore[arg-type]
        inputs = [(self._written[node], node.meta[_ORIGIN]) for node in output.graph.find_nodes(op="placeholder")]
        earlier = {_start(new): _start(old) for new, old in inputs if is_tensor(new)}
        for place, (new, old) in enumerate(zip(results, origin.args[0], strict=True)):
            if not is_tensor(old):
                continue
            is_shared = earlier.setdefault(_start(new), _start(old)) != _start(old)
            if is_shared or (place in seen and not has_strides(value(new), value(old).stride())):
                results[place] = self._copy_like(value(old), new)
        self.graph.output(tuple(results)).meta = dict(origin.meta)

    def _copy_like(self, model: Tensor, node: Node) -> Node:
        options = {"dtype": model.dtype, "device": model.device}
        room = self._call(aten.empty_strided.default, (list(model.shape), list(model.stride())), options)
        return self._call(aten.copy.default, (room, node), {})
