"""Graph passes that keep Inductor to what eager does: its errors, its aliasing, and what its masks hide."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ..torch_compat.core import OpOverload, detect_fake_mode
from ..torch_compat.inductor import CustomGraphPass, OutputType, TracingContext, get_hash_for_files

aten = torch.ops.aten

_SAME_NUMBERS = (torch.ops.prims.convert_element_type, aten.view, aten.reshape, aten.clone)
_ALONG_AN_AXIS = (aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce)
_ALONG_EACH_AXIS = (aten.index, aten.index_put)
_NEVER_FROM_THE_END = (aten.index_select, aten.index_add, aten.index_copy)  # though what they decompose to wraps around
_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod)


class _Pass(CustomGraphPass):
    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))

    def __eq__(self, other: object) -> bool:
        """Dynamo compiles again for options that are not equal."""
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))


class BeforePatterns(_Pass):
    def __call__(self, graph: Graph) -> None:
        _keep_masks(graph)


class AfterPatterns(_Pass):
    def __call__(self, graph: Graph) -> None:
        _check_operands(graph)
        _keep_results_apart(graph)


def _packet(target: Any) -> Any:
    return getattr(target, "overloadpacket", None)


def _value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else None


def _call(graph: Graph, target: Any, *args: Any) -> Node:
    node = graph.call_function(target, args)
    values = map_arg(args, _value)
    mode: Any = detect_fake_mode(values)
    with mode:
        node.meta["val"] = target(*values)
    return node


def _keep_masks(graph: Graph) -> None:
    """Hides a masked softmax from Inductor's attention patterns.

    They add a mask where the reference fills, which lets a hidden NaN through. On a GPU, their kernels also get a row
    wrong that an added mask hides wholly.
    """
    for peak in graph.find_nodes(op="call_function", target=aten.amax.default):
        scores = peak.args[0]
        while _packet(scores.target) in _SAME_NUMBERS:
            scores = scores.args[0]
        is_added = scores.target is aten.add.Tensor and _value(scores).is_cuda
        if (is_added or scores.target is aten.where.self) and _value(scores).ndim >= 3:
            users = list(scores.users)
            with graph.inserting_after(scores):
                unmatched = _call(graph, aten.maximum.default, scores, scores)  # the same values, in no pattern
            for user in users:
                user.replace_input_with(scores, unmatched)


class _Indexing(NamedTuple):
    indices: Node
    axis: int  # of the call's first argument
    wraps: bool  # a negative index counts from the end


def _indexings(node: Any) -> Iterator[_Indexing]:
    packet = _packet(node.target)
    if packet is aten.embedding:
        yield _Indexing(node.args[1], 0, False)
    elif packet in _ALONG_AN_AXIS:
        yield _Indexing(node.args[2], node.args[1], False)
    elif packet in _ALONG_EACH_AXIS:
        wraps = _packet(node.meta.get("original_aten")) not in _NEVER_FROM_THE_END
        axis = 0
        for index in node.args[1]:
            is_mask = index is not None and _value(index).dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield _Indexing(index, axis, wraps)
            axis += _value(index).ndim if is_mask else 1


def _check_operands(graph: Graph) -> None:
    """Checks indices and integer divisors before a CPU kernel gets them.

    Inductor's own checks throw inside an OpenMP region, which aborts the process.
    """
    varying: set[Node] = set()  # all else was tried when the plan was judged
    for node in list(graph.nodes):
        if node.op == "placeholder" or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
        if node.target is aten._assert_async.msg and _value(node.args[0]).is_cpu:
            _leave_to_eager(node)
        result = _value(node)
        if not (node in varying and isinstance(result, torch.Tensor) and result.is_cpu):
            continue
        with graph.inserting_before(node):
            for indexing in list(_indexings(node)):
                _check_index(node, indexing, varying)
            is_integer = not (result.is_floating_point() or result.is_complex())
            if _packet(node.target) in _DIVISIONS and is_integer and node.args[1] in varying:
                _check_divisor(node)


def _check_index(node: Any, indexing: _Indexing, varying: set[Node]) -> None:
    graph = node.graph
    table = _value(node.args[0])
    size: Any = table.shape[indexing.axis] if table.ndim else 1
    if isinstance(size, torch.SymInt):
        size = _call(graph, aten.sym_size.int, node.args[0], indexing.axis % table.ndim)
    elif indexing.indices not in varying:
        return
    index: Any = indexing.indices
    while index.target is aten.expand.default:
        index = index.args[0]
    if indexing.wraps:  # the complement of -size is size - 1
        index = _call(graph, aten.maximum.default, index, _call(graph, aten.bitwise_not.default, index))
    below = _call(graph, aten.lt.Scalar, index, 0)
    above = _call(graph, aten.ge.Scalar, index, size)
    _refuse(node, indexing.indices, _call(graph, aten.logical_or.default, below, above), "index out of range")


def _check_divisor(node: Any) -> None:
    divisor = node.args[1]
    if isinstance(_value(divisor), torch.Tensor) and _value(divisor).dtype != torch.bool:
        _refuse(node, divisor, _call(node.graph, aten.eq.Scalar, divisor, 0), "ZeroDivisionError")


def _refuse(node: Node, operand: Node, wrong: Node, message: str) -> None:
    """Raises if any of `wrong` is true. The operand waits for that check, so nothing has been written by then."""
    graph = node.graph
    is_right = _call(graph, aten.logical_not.default, _call(graph, aten.any.default, wrong))
    one = _call(graph, torch.ops.prims.convert_element_type.default, is_right, _value(operand).dtype)
    checked_one = _call(graph, aten._functional_assert_async.msg, is_right, message, one)
    checked_one.meta["val"] = _value(one).clone()
    _leave_to_eager(checked_one)
    node.replace_input_with(operand, _call(graph, aten.mul.Tensor, operand, checked_one))


def _leave_to_eager(node: Node) -> None:
    node.meta["should_fallback"] = True


def _is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    return node.target is aten._unsafe_view.default or bool(getattr(node.target, "is_view", False))


def _keep_results_apart(graph: Graph) -> None:
    """Inductor computes a result in an input that it is then copied to, and returns that input. This returns a copy."""
    written = {node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    if not written:
        return
    in_place = set(written)  # what may come to lie in an input's memory
    for node in graph.nodes:
        if _may_overwrite(node, in_place):
            in_place.add(node)
    output = graph.output_node()
    results: Any = output.args[0]
    copies: dict[Node, Node] = {}

    def apart(node: Any) -> Node:
        if node not in copies and _is_view(node):
            source = apart(node.args[0])
            copies[node] = graph.node_copy(node, lambda operand: source if operand is node.args[0] else operand)
        elif node not in copies:
            copies[node] = _call(graph, aten.clone.default, node)
        return copies[node]

    own = _own_results(len(results))
    with graph.inserting_before(output):
        returned = [apart(node) if at in own and node in in_place else node for at, node in enumerate(results)]
    output.args = (type(results)(returned),)


def _may_overwrite(node: Node, in_place: set[Node]) -> bool:
    """Scatters and custom kernels may. They give the shape that they take, and are not pointwise."""
    operands = in_place.intersection(node.all_input_nodes)
    result = _value(node)
    if not operands or node.op != "call_function" or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return False
    if _is_view(node) or node.target is operator.getitem or not isinstance(node.target, OpOverload):
        return True
    first = node.all_input_nodes[0]
    return first in operands and str(getattr(result, "shape", "")) == str(getattr(_value(first), "shape", None))


def _own_results(count: int) -> set[int]:
    """The places of the graph's outputs that the function returns, and not as an input or a view of one."""
    context = TracingContext.try_get()
    facts = context and context.fw_metadata
    if not facts:
        return set(range(count))
    first = len(facts.tokens) + facts.num_mutated_inp_runtime_indices
    of_inputs = (OutputType.is_input, OutputType.alias_of_input)
    return {first + at for at, result in enumerate(facts.output_info) if result.output_type not in of_inputs}
