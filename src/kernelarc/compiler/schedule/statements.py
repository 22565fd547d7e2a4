"""Groups a function's calls into the statements of its source."""

import collections
import enum
import functools
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from kernelarc.compiler.ir import MOVING, aten, is_size, operation, returned_nodes
from kernelarc.compiler.schedule import segments

_VIEWS = ("permute", "narrow", "slice", "select", "expand", "unsqueeze", "squeeze")
_LONGEST_INLINED = 3  # views in a chain


class Kind(enum.Enum):
    CALL = enum.auto()  # with the views that only it uses before it, and the parts of its result after it
    CONSTANTS = enum.auto()  # a run of calls, as a function whose results are kept
    COMPILED = enum.auto()  # as a function that Inductor compiles
    GRAPHED = enum.auto()  # as a CUDA graph


@dataclass(eq=False)
class Statement:
    nodes: list[Node]
    kind: Kind
    call: Node  # the one that it is written for, or a run's first

    @functools.cached_property
    def reads(self) -> list[Node]:
        return segments.reads(self.nodes)

    @functools.cached_property
    def results(self) -> list[Node]:
        return segments.results(self.nodes)

    @functools.cached_property
    def calls(self) -> Hashable:
        """A key that two statements share if they differ only in the values that they read."""
        places = {node: place for place, node in enumerate([*self.reads, *self.nodes])}

        def place(node: Node) -> Any:
            return map_arg(node.args, place) if is_size(node) else {"value": places[node]}

        calls = [(node.target, repr(map_arg((node.args, node.kwargs), place))) for node in self.nodes]
        return tuple(calls), tuple(places[node] for node in self.results)

    def outline(self, device: torch.device) -> Hashable:
        """Returns a key that two statements share if the same source serves both."""
        if self.kind is Kind.CALL:
            return self.calls, tuple(isinstance(node.meta.get("val"), torch.Tensor) for node in self.reads)
        if self.kind is Kind.COMPILED:
            return self.calls, tuple(_type_of(node, device) for node in self.reads)
        return self  # it holds tensors of its own


def _type_of(node: Node, device: torch.device) -> Hashable:
    """What is no tensor is equal only to itself, since a compiler may bake it in."""
    tensor = node.meta.get("val")
    if not isinstance(tensor, torch.Tensor):
        return node
    place = (node.meta.get("device") or device).type
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), place, repr(node.meta.get(MOVING) or None)


def of_runs(runs: Iterable[list[Node]], kind: Kind) -> list[Statement]:
    return [Statement(run, kind, run[0]) for run in runs]


def statements_of(nodes: Sequence[Node], runs: Sequence[Statement], writes: bool) -> list[Statement]:
    """Returns the runs, and a statement for each other call. `writes` is whether the program updates any tensor."""
    starts = {run.call: run for run in runs}
    plain = set(nodes).difference(*(run.nodes for run in runs))
    inlined = _inlined_views(nodes, plain, writes)
    unpacked: set[Node] = set()

    def views_for(call: Node) -> list[Node]:
        return [one for view in call.all_input_nodes if view in inlined for one in (*views_for(view), view)]

    statements = []
    for node in nodes:
        if node in starts:
            statements.append(starts[node])
        elif node in plain and node not in inlined and node not in unpacked:
            parts = _parts_of(node, plain)
            unpacked.update(parts)
            statements.append(Statement([*views_for(node), node, *parts], Kind.CALL, node))
    return statements if writes else _with_shared_views_early(statements)


def _is_always_a_view(node: Node) -> bool:
    return operation(node) in _VIEWS and node.target is not aten.narrow.Tensor  # that reads a tensor's value


def _count_uses(node: Node) -> int:
    """One call may take it several times."""
    operands: list[Node] = []
    map_arg([(user.args, user.kwargs) for user in node.users], operands.append)
    return operands.count(node)


def _inlined_views(nodes: Sequence[Node], plain: set[Node], writes: bool) -> set[Node]:
    """A view that is used once reads better where it is used."""
    returned = collections.Counter(returned_nodes(nodes[-1]) if nodes[-1].op == "output" else [])
    lengths: dict[Node, int] = {}
    for node in nodes:
        # These may be copies, which must not be put off until after a write.
        may_be_put_off = operation(node) in ("reshape", "contiguous") and not writes
        is_view = _is_always_a_view(node) or (may_be_put_off and _count_uses(node) == 1)
        if is_view and len(node.users) == 1 and plain.issuperset([node, *node.users]) and returned[node] < 2:
            length = lengths.get(node.all_input_nodes[0], 0) + 1
            if length <= _LONGEST_INLINED:
                lengths[node] = length
    return set(lengths)


def _parts_of(call: Node, plain: set[Node]) -> list[Node]:
    """Returns the items of its result in order, if it gives several and each is taken out once."""
    result = call.meta.get("val")
    if not isinstance(result, list | tuple) or len(result) < 2 or len(result) != len(call.users):
        return []
    parts = {user.args[1]: user for user in call.users if user.target is operator.getitem and user in plain}
    return [parts[index] for index in range(len(result))] if parts.keys() == set(range(len(result))) else []


def _with_shared_views_early(statements: list[Statement]) -> list[Statement]:
    """A view that several layers use, such as a mask's, would make the first of them unlike the others."""
    views = [one for one in statements if all(map(_is_always_a_view, one.nodes))]
    takers = collections.Counter((view.calls, *view.reads) for view in views)
    shared = {view for view in views if view.kind is Kind.CALL and takers[view.calls, *view.reads] == 1}
    places: dict[Statement, int] = {}
    made_at: dict[Node, int] = {}
    for place, statement in enumerate(statements):
        makers = [made_at[node] for node in statement.reads if node in made_at]
        places[statement] = max(makers) if makers and statement in shared else place
        made_at |= dict.fromkeys(statement.nodes, places[statement])
    return sorted(statements, key=places.__getitem__)
