"""Turns the versions of a tensor back into one tensor that is written in place. See frontend/functional.py.

A move may have put the reader of a version after the write that ends it. The write then waits for that reader. Only
if the reader needs the write's result too does it get a copy, and only of the view that it reads.
"""

import collections
import heapq

import torch
from torch.fx import Node

from kernelarc.compiler.effects import aliased_operands
from kernelarc.compiler.ir import RETURNED_VIEW, aten, pinned, size_expression, sole_user, tensor_argument, updated
from kernelarc.compiler.program import Program, in_order

_Reads = dict[Node, list[Node]]  # for each reader, its operands that may share the memory in question


def written_back(program: Program) -> Program:
    """Itself, or a copy without pins and versions, whose order of calls must be kept."""
    if not any(node.target in (pinned, updated) for node in program.nodes):
        return program
    program = program.copy()
    copied = _pins_that_copy(program)
    reads: dict[Node, _Reads] = collections.defaultdict(dict)
    for node in program.nodes:
        if node.target is updated:
            _add_reads(reads[tensor_argument(node, 1)], node, copied)
    _Scheduler(program, reads).reorder()
    for node in program.nodes:
        if node.target in (pinned, updated):
            with program.before(node):
                tensor = _laid_out(program, node, node in copied) if node.target is pinned else tensor_argument(node, 0)
            node.replace_all_uses_with(tensor)
            node.graph.erase_node(node)
    return program


def _pins_that_copy(program: Program) -> set[Node]:
    """A write must show in nothing but its own tensor, though a move may have made that a view of another."""
    copied = set()
    claimed = set()
    for pin in program.nodes:
        if pin.target is not pinned:
            continue
        tensor = tensor_argument(pin, 0)
        if pin.args[2]:
            copied.add(pin)
        elif any(user.target is updated for user in pin.users):
            if tensor in claimed or not _has_own_memory(tensor):
                copied.add(pin)
            claimed.add(tensor)
    return copied


def _has_own_memory(node: Node) -> bool:
    while operands := aliased_operands(node):
        if node.target is updated or len(operands) > 1 or not sole_user(operands[0]):
            return False
        node = operands[0]
    return node.op != "placeholder" and not node.meta.get("hoisted")


def _laid_out(program: Program, pin: Node, is_copied: bool) -> Node:
    tensor = tensor_argument(pin, 0)
    order: list[int] = list(pin.args[1])  # type: ignore[arg-type]
    if is_copied:
        dense = program.call(aten.clone.default, program.permuted(tensor, order), memory_format=torch.contiguous_format)
        return program.permuted(dense, [order.index(axis) for axis in range(len(order))])
    is_factory = all(operand.target is size_expression for operand in tensor.all_input_nodes)
    return tensor if is_factory else in_order(program, tensor, order)


def _add_reads(reads: _Reads, version: Node, copied: set[Node]) -> None:
    """Adds the calls that read the version before this one."""
    previous = tensor_argument(version, 0)
    write = tensor_argument(version, 1)
    if previous.target is pinned and previous not in copied:
        previous = tensor_argument(previous, 0)
    aliases = {previous}
    waiting = [previous]
    while waiting:
        alias = waiting.pop()
        for user in alias.users:
            if user is write or user.target in (updated, size_expression):
                continue
            reads.setdefault(user, []).append(alias)
            if user not in aliases and user not in copied and alias in aliased_operands(user):
                aliases.add(user)
                waiting.append(user)


class _Scheduler:
    """Keeps the order of the calls, but for the writes that must wait and what depends on them."""

    def __init__(self, program: Program, reads: dict[Node, _Reads]) -> None:
        self._program = program
        self._reads = reads  # for each write, those that it still waits for
        self._waiting_writes: dict[Node, list[Node]] = collections.defaultdict(list)
        for write, readers in reads.items():
            for reader in readers:
                self._waiting_writes[reader].append(write)
        *nodes, self._output = program.nodes
        self._last = [node for node in nodes if node.meta.get(RETURNED_VIEW)]
        self._missing = {node: len(node.all_input_nodes) for node in nodes if not node.meta.get(RETURNED_VIEW)}
        self._ready = [node for node, count in self._missing.items() if not count]  # a heap: nodes compare by place
        self._blocked: list[Node] = []  # a heap of the writes that have had their operands
        self._done: dict[Node, None] = {}  # in the new order

    def reorder(self) -> None:
        while self._ready or self._blocked:
            if self._ready:
                self._emit(heapq.heappop(self._ready))
            elif (write := heapq.heappop(self._blocked)) not in self._done:
                self._copy_for_readers(write)
                self._emit(write)
        for node in [*self._done, *self._last]:
            self._output.prepend(node)

    def _emit(self, node: Node) -> None:
        self._done[node] = None
        for user in node.users:
            if user in self._missing:
                self._missing[user] -= 1
                if not self._missing[user]:
                    heapq.heappush(self._blocked if self._reads.get(user) else self._ready, user)
        for write in self._waiting_writes[node]:
            del self._reads[write][node]
            if not (self._reads[write] or self._missing[write] or write in self._done):
                heapq.heappush(self._ready, write)

    def _copy_for_readers(self, write: Node) -> None:
        copies: dict[Node, Node] = {}
        for reader, aliases in self._reads[write].items():
            for alias in filter(self._done.__contains__, aliases):
                if alias not in copies:
                    with self._program.before(write):
                        copies[alias] = self._program.call(aten.clone.default, alias)
                    self._done[copies[alias]] = None
                reader.replace_input_with(alias, copies[alias])
