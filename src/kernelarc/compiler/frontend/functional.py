"""Turns writes into data flow, so that no move has to look out for them.

    cache[:, 3] = key              row = cache.select(1, 3)
    scores = query @ cache.mT      write = row.copy_(key)
                                   cache_1 = updated(cache, write)
                                   scores = query @ cache_1.mT

Torch's own functionalisation would take whole operators such as `linear` apart, and turn this write into a copy of the
cache that only Inductor removes again. Here the write stays as the reference made it. The trace's fake tensors tell
which results share memory.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from kernelarc.compiler.effects import is_mutation, is_unknown, written_by
from kernelarc.compiler.ir import (
    ALIASES,
    STATE,
    STORAGE,
    Untraceable,
    argument,
    as_operand,
    aten,
    is_size,
    is_tensor,
    memory_order,
    operation,
    pinned,
    sibling,
    sole_user,
    tensor_argument,
    updated,
    value,
)
from kernelarc.compiler.program import Program

_CUTS = ("split", "split_with_sizes", "chunk")


def functionalise(program: Program) -> None:
    nodes = program.nodes
    for node in nodes:
        if torch.Tag.inplace_view in getattr(node.target, "tags", ()):
            _make_view(node)
    if any(is_mutation(node) or _depends_on_strides(node) for node in nodes):
        versions = _Versions(program)
        for node in nodes:
            versions.add(node)
        program.graph = versions.graph


def _make_view(node: Node) -> None:
    """After a call such as `unsqueeze_`, a trace refers to that tensor only by this node."""
    name = operation(node).removesuffix("_")
    view = aten.transpose.int if name == "transpose" else sibling(node, name)
    if not (view and view.is_view):
        raise Untraceable(f"it calls {name}_")
    node.target = view


def _depends_on_strides(node: Node) -> bool:
    return is_unknown(node) or operation(node).startswith("as_strided")


def _layout(node: Node) -> tuple[Any, ...]:
    return value(node).shape, value(node).stride(), value(node).dtype


def _maker(node: Node) -> Node:
    return tensor_argument(node, 0) if node.target is operator.getitem else node


class _Memory:
    """One storage of the trace."""

    def __init__(self, root: Node, version: Node) -> None:
        self.root = root  # the traced node that made it
        self.has_raw_views = False  # which `as_strided` took
        self.move_on(version)

    def move_on(self, version: Node) -> None:
        version.meta[STORAGE] = id(version)
        self.version = version
        self.views = {self.root: version}  # for a traced node, the same view of this version


class _Versions:
    """Copies a traced graph. Each operand becomes a view of the latest version of its memory."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.graph = Graph()
        self._memories: dict[int, _Memory] = {}
        self._others: dict[Node, Node] = {}  # numbers and lists
        self._same: dict[Node, Node] = {}  # a write's result is the tensor that it was given

    def add(self, node: Node) -> None:
        targets = written_by(_maker(node))
        if node.target is operator.getitem or not targets:
            self._add_call(node, targets)
        elif functional := self._out_of_place(node, targets):
            version = self._copy(node)
            version.target = functional
            version.meta[ALIASES] = False
            memory = self._memory(node)
            memory.move_on(version)
            self._same[node] = memory.root
        else:
            self._add_write(node, targets)

    def _add_call(self, node: Node, targets: list[Node]) -> None:
        if _depends_on_strides(node):
            for operand in filter(is_tensor, node.all_input_nodes):
                self._pin(self._memory(operand), at_start=not is_unknown(node))
        self._record(node, self._copy(node), targets)

    def _add_write(self, node: Node, targets: list[Node]) -> None:
        memories = list(dict.fromkeys(map(self._memory, targets)))
        for memory in memories:
            if not self._pin(memory):
                raise Untraceable("it writes to a temporary tensor that has gaps")
        self._add_call(node, targets)
        write = next(iter(reversed(self.graph.nodes)))
        for memory in memories:
            if memory.root.op == "placeholder":
                memory.version.meta[STATE] = True
            version = self.graph.call_function(updated, (memory.version, write))
            version.meta = _described(memory.version) | {STATE: memory.root.op == "placeholder"}
            memory.move_on(version)

    def _record(self, node: Node, copy: Node, targets: list[Node]) -> None:
        storage = node.meta.get(STORAGE)
        if storage is None:
            self._others[node] = copy
        elif given := [target for target in targets if target.meta[STORAGE] == storage]:
            if _layout(given[0]) != _layout(node):
                raise Untraceable("it resizes a tensor that it gives as `out`")
            self._same[node] = self._same.get(given[0], given[0])
        elif storage in self._memories:
            self._note_view(node, copy)
        else:
            self._memories[storage] = _Memory(node, copy)

    def _memory(self, node: Node) -> _Memory:
        return self._memories[node.meta[STORAGE]]

    def _note_view(self, node: Node, copy: Node) -> None:
        memory = self._memory(node)
        copy.meta[STORAGE] = memory.version.meta[STORAGE]
        memory.views[node] = copy

    def _copy(self, node: Node) -> Node:
        return self.graph.node_copy(node, self._latest)

    def _out_of_place(self, node: Node, targets: list[Node]) -> Any:
        """The operator that makes a new tensor instead, if this one overwrites all of a temporary."""
        name = operation(node)
        if not name.endswith("_") or name == "copy_" or not is_tensor(node) or targets != list(node.args[:1]):
            return None
        memory = self._memory(node)
        # An indexed write is much less work than a copy, so a buffer that is read in between stays one.
        is_pointwise = name == "masked_fill_" or torch.Tag.pointwise in getattr(node.target, "tags", ())
        is_cheap = is_pointwise or sole_user(targets[0])
        is_whole = _layout(memory.root) == _layout(node)
        if memory.root.op == "placeholder" or memory.has_raw_views or not (is_whole and is_cheap):
            return None
        functional = sibling(node, name[:-1])
        if not functional or not all(is_tensor(one) or is_size(one) for one in node.all_input_nodes):
            return None
        result = self._program.infer(functional, node.args, node.kwargs)
        is_alike = result.shape == value(node).shape and result.dtype == value(node).dtype
        return functional if is_alike and memory_order(result) == memory_order(value(node)) else None

    def _pin(self, memory: _Memory, at_start: bool = False) -> bool:
        """Keeps the reference's layout, on which it depends what a view reaches. Says whether that is possible."""
        if memory.root.op == "placeholder":  # the gate sees its strides
            return True
        if memory.version.target in (pinned, updated) and not at_start:
            return True
        order = memory_order(value(memory.root))
        if order is None:
            return False
        version = self.graph.call_function(pinned, (memory.version, order, at_start))
        version.meta = _described(memory.root)
        memory.has_raw_views |= at_start
        memory.move_on(version)
        return True

    def _latest(self, node: Node) -> Node:
        if STORAGE not in node.meta:
            return self._others[node]
        views = self._memory(node).views
        wanted = self._same.get(node, node)
        missing = []
        view = wanted
        while view not in views:
            missing.append(view)
            view = self._viewed_by(view)
        for view in reversed(missing):
            self._note_view(view, self._taken_again(view))
        return views[wanted]

    def _viewed_by(self, view: Node) -> Node:
        for operand in _maker(view).all_input_nodes:
            if operand.meta.get(STORAGE) == view.meta[STORAGE]:
                return self._same.get(operand, operand)
        raise Untraceable("it writes to one of a call's results that share memory")

    def _taken_again(self, view: Node) -> Node:
        if view.target is not operator.getitem:
            return self._copy(view)
        cut = _maker(view)
        index: Any = view.args[1]
        # One piece is taken alone, or a loop that writes to each would cut them all each time.
        if operation(cut) == "unbind":
            whole = self._latest(tensor_argument(cut, 0))
            piece = self.graph.call_function(aten.select.int, (whole, argument(cut, "dim"), index))
        elif operation(cut) in _CUTS:
            whole = self._latest(tensor_argument(cut, 0))
            axis = argument(cut, "dim")
            start = sum(earlier.shape[axis] for earlier in value(cut)[:index])
            ends = [as_operand(self.graph, end) for end in (start, start + value(view).shape[axis])]
            piece = self.graph.call_function(aten.slice.Tensor, (whole, axis, *ends))
        else:
            piece = self.graph.call_function(operator.getitem, (self._copy(cut), index))
        piece.meta = dict(view.meta)
        return piece


def _described(node: Node) -> dict[str, Any]:
    return {"val": value(node), "device": node.meta.get("device")}
