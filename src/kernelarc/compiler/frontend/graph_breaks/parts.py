"""Finds the runs of statements that trace, in a reference that does not trace whole."""

import ast
import collections
import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from kernelarc.compiler.effects import may_alias, owners_of
from kernelarc.compiler.frontend import launches, length, members, scalars, trace
from kernelarc.compiler.frontend.graph_breaks.liveness import Block, blocks_in, loaded, written
from kernelarc.compiler.frontend.graph_breaks.statements import Body, Scope
from kernelarc.compiler.frontend.graph_breaks.variables import (
    Seen,
    Subject,
    is_helper,
    is_plain,
    items_in,
    storages_in,
    tensors_in,
)
from kernelarc.compiler.frontend.segment_loops.tracing import trace_with_segments
from kernelarc.compiler.ir import Kernel, operation, returned_nodes
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.segments import body as calls_of
from kernelarc.device.target import Target
from kernelarc.problem.shapes import Shape
from kernelarc.runtime.dispatch.substitute import settings_of
from kernelarc.runtime.torch_compat.core import pytree
from kernelarc.runtime.torch_compat.tracing import FakeTensorMode, unset_fake_temporarily

MAX_PARTS = 16
_MOST_CALLS = 4000  # of one statement. A longer one is a loop, whose body may be a part
_MOST_LOOP_STATEMENTS = 8  # from a read of offsets to the end of their loop
_FEWEST_CALLS = 3  # with fewer, and none heavy, a gate and a compiled function cost more than they save
_HEAVY = ("matmul", "linear", "addmm", "baddbmm", "einsum", "conv", "scaled_dot_product", "geqrf", "linalg_qr")
_trace = functools.partial(trace.trace, varying=False)


class Part(NamedTuple):
    block: Block
    first: int
    end: int
    inputs: dict[str, Seen]
    weights: dict[str, Any]  # as a gate sees them; they are its last input
    results: dict[str, Any]  # as the statements really leave them; the program returns their tensors
    program: Program


class _Cut(NamedTuple):
    """A place where a part could end."""

    end: int
    inputs: list[str]
    results: list[str]
    updates: bool


class _Unknown(Exception):
    """A variable whose looks may depend on the data."""


def _outline(value: Any) -> list[Any]:
    def shown(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item.shape, item.dtype
        return (type(item), len(item)) if isinstance(item, list | tuple | dict) else repr(settings_of(item))

    return list(map(shown, items_in(value)))


def _stand_alone(results: list[Any], given: list[Any]) -> bool:
    """Whether nothing shows if they are made anew: they share no container, and no element, with anything."""
    containers = [id(item) for item in items_in([results, given]) if isinstance(item, list | dict)]
    by_storage = collections.defaultdict(list)
    for storage, tensor in zip(storages_in(results), tensors_in(results), strict=True):
        by_storage[storage].append(tensor)
    is_a_view = any(storage in by_storage for storage in storages_in(given))
    return len(set(containers)) == len(containers) and not is_a_view and not any(map(_overlap, by_storage.values()))


def _overlap(views: list[torch.Tensor]) -> bool:
    if len(views) == 1 and views[0].permute(sorted(range(views[0].ndim), key=views[0].stride)[::-1]).is_contiguous():
        return False
    if len({view.itemsize for view in views}) > 1:
        return True
    layouts = [(view.shape, view.stride(), view.storage_offset()) for view in views]
    size = views[0].untyped_storage().nbytes() // views[0].itemsize
    with unset_fake_temporarily():
        marks = torch.zeros(size, dtype=torch.bool, device="cpu")
        for layout in layouts:
            marks.as_strided(*layout).fill_(True)
        return int(marks.count_nonzero()) < sum(shape.numel() for shape, *_ in layouts)


def _is_worthwhile(program: Program) -> bool:
    calls = [
        operation(node) for node in calls_of(program) if not may_alias(node) or operation(node) in ("to", "einsum")
    ]
    has_kernels = any(type(node.target) is Kernel for node in program.nodes)
    is_heavy = has_kernels or any(name.startswith(_HEAVY) for name in calls)
    return is_heavy or len(list(filter(None, calls))) >= _FEWEST_CALLS


def _loops(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.For | ast.comprehension) for node in ast.walk(statement))


def _makes_its_results(part: Part) -> bool:
    """Whether they look as in the real runs, and share memory neither with each other nor with an input."""
    returned = returned_nodes(part.program.output)
    owners = owners_of(part.program.nodes)
    memories = [owner for node in returned for owner in owners[node]]
    is_real = _outline([node.meta["val"] for node in returned]) == _outline(list(part.results.values()))
    return is_real and len(set(memories)) == len(memories) and all(node.op != "placeholder" for node in memories)


class _Finder:
    def __init__(self, subject: Subject, body: Body, shape: Shape, target: Target) -> None:
        self._subject = subject
        self._body = body
        self._seen = shape.seen
        self._workload = shape.workloads[0]
        self._target = target
        self._points = subject.watch(body, self._workload, target.device)
        has_weights = subject.weights and subject.weights.slots
        self._weights: dict[str, torch.Tensor] = shape.seen.inputs[-1] if has_weights else {}
        self._tainted: set[str] = set()  # by a statement that does not trace
        self._barriers: set[ast.stmt] = set()
        self._sizes = {1}  # those that no data affects
        self._learn_sizes(shape.seen.inputs)

    def _learn_sizes(self, value: Any) -> None:
        for item in items_in(value):
            self._sizes.update(
                item.shape if isinstance(item, torch.Tensor) else ([item] if isinstance(item, int) else [])
            )

    def _is_settled(self, name: str, value: Any) -> bool:
        """A loop over data may well fill a tensor of a fixed size. Any number that it gives is data."""
        return name not in self._tainted or all(
            self._sizes.issuperset(leaf.shape) if isinstance(leaf, torch.Tensor) else not isinstance(leaf, int | float)
            for leaf in items_in(value)
        )

    def _replacing(self, weights: dict[str, torch.Tensor]) -> AbstractContextManager[Any]:
        return self._subject.weights.replaced(weights) if weights else contextlib.nullcontext()  # type: ignore[union-attr]

    def parts_in(self, block: Block, stop: int) -> Iterator[Part]:
        first = 0
        while first < stop and (id(block), first) in self._points:
            cuts, is_clean = self._dry_run(block, first, stop)
            part = self._over_segments(block, first, cuts[-1].end if cuts else first, stop)
            part = part or self._longest(block, first, cuts)
            statements = block[first : part.end if part else first + 1]
            if part or is_clean:
                self._tainted -= written(statements)
                after = self._points.get((id(block), first + len(statements)), {})
                needed = written(statements) & self._body.needed_after[statements[-1]] & after.keys()
                self._learn_sizes([after[name].value for name in needed])
                yield from [part] if part and _is_worthwhile(part.program) else []
            else:
                yield from self._parts_inside(block[first], self._points[id(block), first])
            first += len(statements)

    def _parts_inside(self, statement: ast.stmt, known: dict[str, Seen]) -> Iterator[Part]:
        grown = {name for name in loaded(statement) & known.keys() if isinstance(known[name].value, list | dict)}
        tainted = self._tainted | written([statement]) | grown
        for block in blocks_in(statement):
            self._tainted = set(tainted)
            yield from self.parts_in(block, len(block))
        self._tainted = tainted

    def _dry_run(self, block: Block, first: int, stop: int) -> tuple[list[_Cut], bool]:
        """On fake tensors, for as long as that goes. Also says whether the first statement gives plain values."""
        known = self._points[id(block), first]
        device = self._target.device
        held: dict[str, tuple[list[Any], list[Any]]] = {}

        def faked(value: Any) -> Any:
            return pytree.tree_map_only(torch.Tensor, lambda tensor: trace.like(tensor, device), value)

        def supply(name: str) -> Any:
            if name not in known or not self._is_settled(name, known[name].value):
                raise _Unknown
            seen = known[name].value
            value = copy.deepcopy(seen) if is_helper(seen, device) else faked(seen)
            held[name] = list(items_in(value)), _outline(value)
            return value

        def is_intact(name: str) -> bool:
            items, outline = held[name]
            return outline == _outline(items[0]) and list(map(id, items)) == list(map(id, items_in(items[0])))

        scope = Scope(self._body, supply)
        cuts = []
        is_clean = False
        mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
        with mode, trace.quiet(), torch.no_grad(), self._replacing(weights := faked(self._weights)):
            for end in range(first + 1, stop + 1):
                if not self._executes(block[end - 1], scope):
                    break
                results, after = scope.results(block[end - 1]), self._points.get((id(block), end), {})
                fixed = [value for value in scope.given.values() if type(value) is not scalars.Varying]
                fixed = [value for value in fixed if not is_helper(value, device)]
                is_known = all(is_plain(value, device) for value in [*results.values(), *fixed])
                is_clean = is_clean or (is_known and end == first + 1)
                given = [*scope.given.values(), *weights.values()]
                updates = any(tensor._version for tensor in tensors_in(given))
                storages = [storage for name in scope.given for storage in known[name].storages]
                if updates and len(set(storages)) < len(storages):  # a trace takes its inputs to be distinct
                    break
                is_real = is_known and all(
                    name in after and _outline(after[name].value) == _outline(value) for name, value in results.items()
                )
                if is_real and all(map(is_intact, held)) and _stand_alone(list(results.values()), given):
                    cuts.append(_Cut(end, list(scope.given), list(results), updates))
        return cuts, is_clean

    def _executes(self, statement: ast.stmt, scope: Scope) -> bool:
        if statement in self._barriers or not self._body.only_computes(statement):
            return False
        try:
            impatience = length.Impatient(min(_MOST_CALLS, trace.MAX_NODES), is_a_trace=False)
            with impatience, launches.refused("a part has no launch"), scalars.OnTheDevice(), members.Loops():
                scope.execute(statement)
        except Exception as error:  # it stays as it is written
            if isinstance(error, length.TooLong):
                self._barriers.add(statement)  # that took seconds to find
            return False
        return True

    def _longest(self, block: Block, first: int, cuts: list[_Cut]) -> Part | None:
        """If one does not trace, no longer one does."""
        found = None
        at = len(cuts) - 1
        while cuts:
            part = self._traced(block, first, cuts[at])
            found, cuts = (part, cuts[at + 1 :]) if part else (found, cuts[:at])
            at = len(cuts) // 2
        return found

    def _over_segments(self, block: Block, first: int, traced: int, stop: int) -> Part | None:
        """Returns statements that go on through a loop over segments. Those before `traced` trace as they are."""
        known = self._points[id(block), first]
        for end in range(traced + 1, min(traced + _MOST_LOOP_STATEMENTS, stop) + 1):
            statements = block[first:end]
            if not (self._target.has_bf16_cores and self._body.only_computes(statements[-1])):
                return None
            needed = self._body.needed_after[statements[-1]] & self._body.variables
            inputs = sorted(set[str]().union(*map(loaded, statements)) & known.keys())
            results = sorted(written(statements) & needed)
            after = self._points.get((id(block), end), {})
            gives_tensors = all(name in after and isinstance(after[name].value, torch.Tensor) for name in results)
            may_fill_a_list = any(isinstance(known[name].value, list | dict) for name in needed.intersection(inputs))
            if gives_tensors and not may_fill_a_list and any(map(_loops, block[traced:end])):
                part = self._traced(block, first, _Cut(end, inputs, results, updates=False), over_segments=True)
                if part and _makes_its_results(part):
                    return part
        return None

    def _traced(self, block: Block, first: int, cut: _Cut, *, over_segments: bool = False) -> Part | None:
        def statements(*values: Any) -> list[torch.Tensor]:
            scope = Scope(self._body, dict(zip(cut.inputs, values, strict=False)).__getitem__)
            with self._replacing(values[-1]):
                for statement in block[first : cut.end]:
                    scope.execute(statement)
            return tensors_in([scope[name] for name in cut.results])

        inputs = {name: self._points[id(block), first][name] for name in cut.inputs}
        values = [seen.value for seen in inputs.values()]
        updates = cut.updates or self._seen.updates_inputs
        confirm = functools.partial(self._subject.confirm, self._workload, (id(block), first), cut.inputs, statements)
        tracer = functools.partial(trace_with_segments, confirm=confirm) if over_segments else _trace
        program = tracer(statements, [*values, self._weights], self._target, updates=updates)
        described = dict(self._seen.described[-1]) if self._weights else {}
        weights = {}
        for node in program.nodes:
            if node.op == "placeholder" and node.meta["path"][0].idx == len(inputs):
                if node.users:
                    name = node.meta["path"][1].key
                    weights[name] = described[name]
                else:
                    node.graph.erase_node(node)
        if program.reshapes or not any(node.op == "placeholder" for node in program.nodes):
            return None
        after = self._points.get((id(block), cut.end), {})
        return Part(block, first, cut.end, inputs, weights, {name: after[name].value for name in cut.results}, program)


def find_parts(subject: Subject, shape: Shape, target: Target) -> list[Part]:
    if not (body := subject.body):
        return []
    # What follows such a statement may read that state, and a trace would bake it in.
    stop = next((at for at, one in enumerate(body.statements) if body.keeps_state(one)), len(body.statements))
    found = _Finder(subject, body, shape, target).parts_in(body.statements, stop) if stop else ()
    return list(itertools.islice(found, MAX_PARTS))
