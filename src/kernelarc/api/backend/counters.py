"""Takes the arithmetic on Python counters out of a graph, where no tensor depends on them.

A cache that counts its tokens gives Dynamo an integer with a new value in every call. Left in, that would be a new
size each time, with a CUDA graph of its own.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from kernelarc.api.backend.pieces import Backend
from kernelarc.capture.graph import obstacle_in
from kernelarc.runtime.torch_compat import dynamo


def with_counters_outside(module: GraphModule, inputs: Sequence[Any], backend: Backend) -> Callable[..., Any]:
    """Returns the graph as a function, of which `backend` has compiled all but the counting."""
    nodes = list(module.graph.nodes)
    has_integers = any(isinstance(value, torch.SymInt) for value in inputs)
    counting = _counting_nodes(nodes) if has_integers and not obstacle_in(nodes, inputs) else set()
    if not counting:
        return backend(module, inputs)
    placeholders = [node for node in nodes if node.op == "placeholder"]
    kept = [place for place, node in enumerate(placeholders) if node not in counting]
    outputs: Any = nodes[-1].args[0]
    computed = [node for node in outputs if node not in counting]

    inner = Graph()
    copies: dict[Node, Node] = {}
    for node in nodes[:-1]:
        if node not in counting:
            copies[node] = inner.node_copy(node, copies.__getitem__)
    inner.output(tuple(copies[node] for node in computed))
    code = backend(GraphModule(module, inner), [inputs[place] for place in kept])

    outer = Graph()
    copies = {}
    for node in nodes:
        if node in counting or node.op == "placeholder":
            copies[node] = outer.node_copy(node, copies.__getitem__)
    arguments = [copies[placeholders[place]] for place in kept]
    call = outer.call_function(operator.call, (outer.get_attr("inner"), *arguments))
    for index, node in enumerate(computed):
        copies[node] = outer.call_function(operator.getitem, (call, index))
    outer.output(tuple(copies[node] for node in outputs))
    return GraphModule({"inner": code}, outer).forward


def _counting_nodes(nodes: list[Node]) -> set[Node]:
    """Returns the integers that follow from one another alone, and whose symbols nothing else has."""
    symbols = {node: set(free_symbols(value)) for node in nodes if _has_sizes(value := dynamo.example_value(node))}
    counting = {node for node in symbols if _is_arithmetic(node)}
    while True:
        others = [node for node in nodes[:-1] if node not in counting]
        read = {operand for node in others for operand in node.all_input_nodes}
        needed = set().union(*(symbols.get(node, ()) for node in others))
        still = {node for node in counting - read if not symbols[node] & needed}
        still = {node for node in still if still.issuperset(node.all_input_nodes)}
        if still == counting:
            return counting
        counting = still


def _has_sizes(value: Any) -> bool:
    return isinstance(value, torch.SymInt) or (isinstance(value, torch.Tensor) and value.layout == torch.strided)


def _is_arithmetic(node: Node) -> bool:
    is_plain = node.op == "placeholder" or getattr(node.target, "__module__", None) == "_operator"
    return is_plain and isinstance(dynamo.example_value(node), torch.SymInt)
