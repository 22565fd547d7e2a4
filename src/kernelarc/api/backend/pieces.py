"""Splits a graph at its Triton launches, branches, FlexAttention and collectives, so that the rest gets plans.

A plan is checked by running it again, which a collective does not allow, and is known by a digest, which a Triton
kernel lacks. So those calls run once and as they are, and each run of calls between them is a graph of its own.
"""

import itertools
import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from kernelarc.capture.graph import obstacle_in
from kernelarc.compiler.ir import is_symbolic
from kernelarc.compiler.symbolic import tuned
from kernelarc.kernels import foreign
from kernelarc.runtime.torch_compat import dynamo
from kernelarc.runtime.torch_compat.core import OpOverload

Backend = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]
_PASSING = ("triton_kernel_wrapper_mutation", "cond", "while_loop", "flex_attention")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cond": foreign.cond,
    "while_loop": foreign.while_loop,
    "flex_attention": foreign.flex_attention,
}
_HEAVY = re.compile(r"linear|matmul|mm$|conv(\dd|_|olution)|einsum|attention")
_FEW_PLACES = 4  # at which calls pass through: a graph with no more is split however light it is
_HOST_SECONDS = 5e-4  # over twice what the host needs for a launch and a piece
_FLOP_A_SECOND = {"cpu": 1e11, "cuda": 4e14}  # roughly, with 16 bits on a GPU
_numbers = itertools.count()


def _passing_name(node: Node) -> str:
    """Returns the name of a call that passes through. It is empty for any other."""
    if node.op != "call_function":
        return ""
    if getattr(node.target, "namespace", "") == "higher_order":
        name: str = node.target.name()  # type: ignore[union-attr]
        return name if name in _PASSING else ""
    is_operator = isinstance(node.target, OpOverload | dynamo.OpOverloadPacket)
    return str(node.target) if is_operator and str(node.target).startswith("_c10d_functional.") else ""


def split_because(module: GraphModule, inputs: Sequence[Any]) -> str:
    """Returns the first call that passes through, if nothing else keeps the graph from having plans.

    A graph of many light pieces is left whole: the device would wait for the host, which Inductor's code spares.
    """
    nodes = list(module.graph.nodes)
    passing = {node for node in nodes if _passing_name(node)}
    graphs = {node for node in nodes if node.op == "get_attr" and passing.issuperset(node.users)}
    others = [node for node in nodes if not (node in passing or node in graphs or _is_of_vmap(node))]
    if not passing or obstacle_in(others, inputs):
        return ""
    places = sum(not passing.intersection(node.all_input_nodes) for node in passing)
    if places > _FEW_PLACES and sum(map(_seconds_of, others)) < places * _HOST_SECONDS:
        return ""
    return f"it calls {_passing_name(min(passing))}, which runs as it is"


def _seconds_of(node: Node) -> float:
    """Estimates the time of a matmul or a convolution. Any other call counts as none."""
    result = dynamo.example_value(node)
    operands = [dynamo.example_value(operand) for operand in node.all_input_nodes]
    matrices = [operand for operand in operands if isinstance(operand, torch.Tensor) and operand.ndim > 1]
    if not (_HEAVY.search(_name_of(node)) and isinstance(result, torch.Tensor) and len(matrices) > 1):
        return 0.0
    summed = matrices[1].shape[1:] if "conv" in _name_of(node) else matrices[0].shape[-1:]
    flop = 2 * math.prod(map(tuned, (*result.shape, *summed)))
    slowdown = 8 if result.is_cuda and result.itemsize > 2 else 1
    return flop * slowdown / _FLOP_A_SECOND[result.device.type]


def in_pieces(module: GraphModule, backend: Backend) -> Callable[..., Any]:
    """Returns the graph as a function whose pieces are compiled as they first run, so `backend` sees real inputs."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    held: dict[str, Any] = {}
    for run in _runs(list(module.graph.nodes)):
        if not _stays_outside(run[0]) and _is_worth_a_plan(run):
            reads, results = _edges(run)
            name = f"piece_{len(held)}"
            held[name] = _compiled(run, reads, results, backend)
            call = graph.call_function(operator.call, (graph.get_attr(name), *map(copies.__getitem__, reads)))
            for index, node in enumerate(results):
                copies[node] = graph.call_function(operator.getitem, (call, index))
            continue
        for node in run:
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            copy.target = _FUNCTIONS.get(_passing_name(node), node.target)
            if node.op == "get_attr":
                inner = getattr(module, str(node.target))
                is_branch = not any(_passing_name(user) == "flex_attention" for user in node.users)
                held[str(node.target)] = in_pieces(inner, backend) if is_branch else inner.forward
    return GraphModule(held, graph).forward


def _runs(nodes: list[Node]) -> Iterator[list[Node]]:
    """Yields runs of nodes. FlexAttention's `vmap` over its masks gets no plan, so it is a run of its own."""
    for _, group in itertools.groupby(nodes, _stays_outside):
        run = list(group)
        mapping = [place for place, node in enumerate(run) if _is_of_vmap(node)]
        cuts = [0, mapping[0], mapping[-1] + 1, len(run)] if mapping else [0, len(run)]
        yield from (run[start:end] for start, end in itertools.pairwise(cuts) if start < end)


def _is_of_vmap(node: Node) -> bool:
    return "functorch" in (getattr(node.target, "__module__", None) or "")


def _name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _stays_outside(node: Node) -> bool:
    """Whether a node belongs to no piece. That includes unwritten memory, which no check could compare."""
    if node.op not in ("call_function", "call_method") or _passing_name(node) or node.target in dynamo.MODE_CHANGES:
        return True
    if node.target is operator.getitem and isinstance(node.args[0], Node) and _passing_name(node.args[0]):
        return True
    is_unwritten = "empty" in _name_of(node)
    return is_unwritten or getattr(node.target, "namespace", "") == "higher_order"


def _is_worth_a_plan(run: list[Node]) -> bool:
    """Whether it has a heavy call or several light ones. One light call is quicker by itself."""
    values = [(node, dynamo.example_value(node)) for node in run]
    making = [node for node, value in values if isinstance(value, torch.Tensor) and value._base is None]
    return len(making) > 1 or any(_HEAVY.search(_name_of(node)) for node in making)


def _edges(run: list[Node]) -> tuple[list[Node], list[Node]]:
    """Returns what it reads, and those of its values that are used after it."""
    inside = set(run)
    reads = list(dict.fromkeys(operand for node in run for operand in node.all_input_nodes if operand not in inside))
    return reads, [node for node in run if not inside.issuperset(node.users)]


def _compiled(run: list[Node], reads: list[Node], results: list[Node], backend: Backend) -> Callable[..., Any]:
    piece = Graph()
    own = {read: piece.placeholder(f"input_{position}") for position, read in enumerate(reads)}
    for node in run:
        own[node] = piece.node_copy(node, own.__getitem__)
    piece.output(tuple(own[node] for node in results))
    varies = any(map(is_symbolic, map(dynamo.example_value, reads)))
    module = GraphModule({}, piece)

    def function(*inputs: Any) -> Any:
        return module.forward(*inputs)

    # Dynamo keeps only a few variants of one code object.
    function.__code__ = function.__code__.replace(co_name=f"piece_{next(_numbers)}")
    return torch.compile(function, backend=backend, dynamic=varies)
