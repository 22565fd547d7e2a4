"""One pass as Inductor gets it from AOTAutograd, turned into a program for the moves, and back."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from kernelarc.api.backend.training.kernel_calls import has_strides, operands_of
from kernelarc.api.backend.training.pass_sizes import PassSizes
from kernelarc.compiler.effects import is_mutation
from kernelarc.compiler.frontend.normalize import normalize
from kernelarc.compiler.ir import Kernel, Untraceable, aten, is_size, is_tensor, returned_nodes, value
from kernelarc.compiler.program import Program
from kernelarc.compiler.symbolic import DependsOnSize
from kernelarc.device.target import Target
from kernelarc.runtime.torch_compat import dynamo
from kernelarc.runtime.torch_compat.core import OpOverload, detect_fake_mode, pytree
from kernelarc.runtime.torch_compat.inductor import enable_python_dispatcher
from kernelarc.runtime.torch_compat.training import is_lowered, select_decomp_table

_CAST = torch.ops.prims.convert_element_type.default
_ORIGIN = "origin"  # in a node's `meta`: the node of Inductor's graph that it was copied from
AsOperator = Callable[[Node], OpOverload]  # for a kernel's call


def program_of(module: GraphModule, inputs: Sequence[Any], target: Target, is_backward: bool) -> Program:
    """Leaves `module` as it is. Raises Untraceable if no move may touch it."""
    nodes = list(module.graph.nodes)
    # Moves take it that no value changes. A pass updates its inputs by copies, after it has read them.
    if any(is_mutation(node) and node.target is not aten.copy_.default for node in nodes):
        raise Untraceable("it resizes or replaces an input")
    # A saved tensor has the strides that Inductor gave it, and not those of the trace.
    fakes = [*inputs, *(node.meta.get("val") for node in nodes[len(inputs) :])]
    sizes = PassSizes(fakes)
    graph = Graph()
    copies: dict[Node, Node] = {}
    for place, (node, fake) in enumerate(zip(nodes, fakes, strict=True)):
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        copy.meta = {"val": sizes.hollow(fake), "device": getattr(fake, "device", None), _ORIGIN: node}
        if node.op == "placeholder":
            copy.meta["path"] = (pytree.SequenceKey(place),)
        elif node.target is _CAST:
            copy.target = aten.to.dtype
    program = Program(target, graph, is_backward=is_backward, sizes=sizes.own)
    program.is_bucketed = program.has_guards = sizes.own is not None
    program.saved_outputs = len(returned_nodes(program.output)) - len(seen_places(module))
    program.findings[PassSizes] = sizes
    normalize(program)
    return program


def seen_places(module: GraphModule) -> list[int]:
    """Returns the places of the results that are not merely saved for the backward pass."""
    places: list[int] = module.graph.output_node().meta.get("user_visible_output_idxs", [])
    return places


def graph_of(program: Program, module: GraphModule, inputs: Sequence[Any], as_operator: AsOperator) -> Graph:
    """Returns a graph for the `module` that the program was made from, in calls that Inductor takes."""
    writer = _Writer(program.findings[PassSizes], as_operator)
    nodes = program.nodes
    mode: Any = detect_fake_mode(inputs)
    with mode, enable_python_dispatcher():
        for node, fake in zip(nodes, inputs, strict=False):
            writer.copy(node, fake)
        for node in nodes[len(inputs) : -1]:
            writer.write(node)
        writer.finish(program.output, module.graph.output_node(), seen_places(module))
    return writer.graph


def _start(node: Node) -> Hashable:
    """Returns where its fake tensor begins in memory."""
    return dynamo.memory_of(value(node)), str(value(node).storage_offset())


class _Writer:
    """Each node that it writes has a fake tensor with the strides that eager code would give."""

    def __init__(self, sizes: PassSizes, as_operator: AsOperator) -> None:
        self.graph = Graph()
        self._sizes = sizes
        self._as_operator = as_operator
        self._written: dict[Node, Node] = {}

    def copy(self, node: Node, fake: Any) -> None:
        copy = self._written[node] = self.graph.node_copy(node.meta[_ORIGIN])
        copy.meta["val"] = fake

    def write(self, node: Node) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), self._written.__getitem__)
        origin = node.meta.get(_ORIGIN)
        if origin and node.op == "get_attr":
            self.copy(node, origin.meta.get("val"))
        elif is_size(node):
            self._written[node] = self._size(self._sizes.expression_of(node.meta["val"]))
        elif isinstance(node.target, Kernel):
            self._written[node] = self._call(self._as_operator(node), *operands_of(args, kwargs))
        elif origin and node.target is origin.target:
            self._written[node] = self._as_before(origin, args, kwargs)
        else:
            self._written[node] = self._decomposed(node.target, args, kwargs)

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        fake_args, fake_kwargs = map_arg((node.args, node.kwargs), value)
        node.meta["val"] = target(*fake_args, **fake_kwargs)
        return node

    def _size(self, expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        for node in self.graph.find_nodes(op="placeholder"):
            fake = value(node)
            for axis, size in enumerate(fake.shape if is_tensor(node) else [fake]):
                if isinstance(size, torch.SymInt) and size.node.expr == expression:
                    return self._call(aten.sym_size.int, node, axis) if is_tensor(node) else node
        if not (expression.is_Add or expression.is_Mul):
            raise DependsOnSize
        combine = functools.partial(self._call, operator.add if expression.is_Add else operator.mul)
        return functools.reduce(combine, map(self._size, expression.args))

    def _as_before(self, origin: Any, args: Any, kwargs: Any) -> Node:
        """Inductor reads more than the value from a node's `meta`, such as the strides that an operator was given."""
        if isinstance(origin.target, OpOverload) or origin.target is operator.getitem:
            node = self._call(origin.target, *args, **kwargs)
        else:
            node = self.graph.call_function(origin.target, args, kwargs)
        node.meta = origin.meta | node.meta
        return node

    def _decomposed(self, target: Any, args: Any, kwargs: Any) -> Node:
        if target is aten.to.dtype and len(args) == 2 and not kwargs:
            return self._call(_CAST, *args)
        if target is aten.matmul.default and all(value(operand).ndim == 2 for operand in args):
            return self._call(aten.mm.default, *args)
        if not isinstance(target, OpOverload) or is_lowered(target):
            return self._call(target, *args, **kwargs)
        operands = list(dict.fromkeys(operands_of(args, kwargs)))

        def call(*given: Any) -> Any:
            own_args, own_kwargs = map_arg((args, kwargs), dict(zip(operands, given, strict=True)).__getitem__)
            return target(*own_args, **own_kwargs)

        traced = make_fx(call, select_decomp_table())(*map(value, operands)).graph
        result = self.graph.graph_copy(traced, dict(zip(traced.nodes, operands, strict=False)))
        if not isinstance(result, Node):
            raise Untraceable(f"Inductor cannot take {target}")
        return result

    def finish(self, output: Node, origin: Any, seen: Sequence[int]) -> None:
        """The caller gets results with the strides that it expects, and none that has come to share its memory."""
        results: Any = map_arg(output.args[0], self._written.__getitem__)
        inputs = zip(self.graph.find_nodes(op="placeholder"), origin.graph.nodes, strict=False)
        earlier = {_start(new): _start(old) for new, old in inputs if is_tensor(new)}
        kept = []
        for place, (new, old) in enumerate(zip(results, origin.args[0], strict=True)):
            is_shared = is_tensor(old) and earlier.setdefault(_start(new), _start(old)) != _start(old)
            is_turned = is_tensor(old) and place in seen and not has_strides(value(new), value(old).stride())
            kept.append(self._copy_like(value(old), new) if is_shared or is_turned else new)
        self.graph.output(tuple(kept)).meta = dict(origin.meta)

    def _copy_like(self, model: Tensor, node: Node) -> Node:
        shape, strides = pytree.tree_map_only(
            torch.SymInt, lambda size: self._size(size.node.expr), (list(model.shape), list(model.stride()))
        )
        room = self._call(aten.empty_strided.default, shape, strides, dtype=model.dtype, device=model.device)
        return self._call(aten.copy.default, room, node)
