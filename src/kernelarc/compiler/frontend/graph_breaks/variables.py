"""The function that does a reference's work, and what its variables look like between its statements in real runs."""

import ast
import collections
import contextlib
import copy
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, NamedTuple

import torch

from kernelarc.compiler.frontend.graph_breaks.liveness import Block, blocks_in
from kernelarc.compiler.frontend.graph_breaks.statements import Body, body_of
from kernelarc.compiler.frontend.scalars import Varying
from kernelarc.compiler.program import RaggedGuess, confirm_none
from kernelarc.problem.gathering import parse
from kernelarc.problem.model import Problem
from kernelarc.problem.shapes import skeleton
from kernelarc.runtime.dispatch.gate import describe
from kernelarc.runtime.dispatch.substitute import settings_of, substitute

_DRAWS = 3
_VISITS = 8
_MOST_ITEMS = 256
_SCALARS = (bool, int, float, str, type(None), torch.dtype, torch.device)
Point = tuple[int, int]  # a block's identity, and a position in it


class Sampler(NamedTuple):
    module: ModuleType  # of the reference
    draw: Callable[[int], list[Any]]  # a workload's inputs, which may be written to
    turn: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext  # on the device


class Anatomy(NamedTuple):
    """Expressions that hold both here and in a plan."""

    inner: str  # the user's own function or module
    around: str = "{}"  # makes a `run` of another such function
    weights: str = ""


class Seen(NamedTuple):
    value: Any  # tensors are on the meta device
    described: Hashable
    storages: list[int]  # of its tensors, the first time


def items_in(value: Any) -> Iterator[Any]:
    """Itself, and all that it holds."""
    yield value
    if isinstance(value, list | tuple | dict):
        for item in itertools.chain(*value.items()) if isinstance(value, dict) else value:
            yield from items_in(item)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [item for item in items_in(value) if isinstance(item, torch.Tensor)]


def storages_in(value: Any) -> list[int]:
    return [tensor.untyped_storage()._cdata for tensor in tensors_in(value)]


def is_plain(value: Any, device: torch.device) -> bool:
    """Whether a gate can tell it, and source can make its like."""
    for count, item in enumerate(items_in(value)):
        if isinstance(item, torch.Tensor):
            fits = item.device == device and item.layout == torch.strided and not item.is_nested
            fits = fits and not item.requires_grad and all(isinstance(size, int) for size in item.shape)
        else:
            fits = type(item) in (*_SCALARS, list, tuple, dict, torch.Size)
        if not fits or count > _MOST_ITEMS:
            return False
    return True


def is_helper(value: Any, device: torch.device) -> bool:
    """Whether it is an object that only holds settings, such as a quantiser's sizes. A part may call its methods."""
    settings = settings_of(value)
    return settings is not value and is_plain(settings, device) and not tensors_in(settings)


def _seen(value: Any) -> Seen:
    settings = settings_of(value)
    return Seen(skeleton(value) if settings is value else copy.deepcopy(value), describe(settings), storages_in(value))


class _Reached(BaseException):
    """Ends a run of the reference, whatever that catches."""


class Subject:
    def __init__(self, problem: Problem, sampler: Sampler, confirm: Callable[..., list[bool]]) -> None:
        """`confirm` is the guard's, and takes a function, its inputs and guesses about it."""
        self._sampler = sampler
        self._confirm = confirm
        self.anatomy = Anatomy("reference.run")
        if problem.origin == "function" and hasattr(sampler.module, "SAVED"):
            self.anatomy = Anatomy('reference.SAVED["function"]', "reference._calling({})", "reference._weights")
        elif problem.origin == "kernelbench":
            self.anatomy = Anatomy("reference.MODEL", "reference.calling({}, reference.WEIGHTS)", "reference.WEIGHTS")
        elif hasattr(sampler.module, "task_reference"):
            self.anatomy = Anatomy("reference.task_reference.ref_kernel")
        self.weights = self._evaluate(self.anatomy.weights) if self.anatomy.weights else None
        self.body = body_of(self._evaluate(self.anatomy.inner), _remembered(problem.reference))

    def _evaluate(self, expression: str, **names: Any) -> Any:
        return eval(expression, {"reference": self._sampler.module, **names})

    def watch(self, body: Body, workload: int, device: torch.device) -> dict[Point, dict[str, Seen]]:
        """At each point that every run passes, the plain variables that always look the same there."""
        found: dict[Point, dict[str, Seen]] = {}
        visits: list[collections.Counter[Point]] = []

        def look(point: Point, values: dict[str, Any]) -> None:
            if visits[-1][point] < _VISITS and not torch.is_autocast_enabled(device.type):
                visits[-1][point] += 1
                plain = {
                    name: values[name]
                    for name in body.variables & values.keys()
                    if is_plain(values[name], device) or is_helper(values[name], device)
                }
                if point not in found:
                    found[point] = {name: _seen(value) for name, value in plain.items()}
                for name, seen in list(found[point].items()):
                    if name in plain and describe(settings_of(plain[name])) == seen.described:
                        continue
                    if type(plain.get(name)) is float and isinstance(seen.value, float):
                        found[point][name] = Seen(Varying(), describe(float), [])
                    else:
                        del found[point][name]

        run = self._watched(body, look)
        with self._sampler.turn():
            for _ in range(_DRAWS):
                visits.append(collections.Counter())
                try:
                    run(*self._sampler.draw(workload))
                except Exception:  # the guard tells of a reference that fails
                    return {}
        return {point: seen for point, seen in found.items() if all(point in counts for counts in visits)}

    def _watched(self, body: Body, look: Callable[[Point, dict[str, Any]], None]) -> Any:
        """Returns a `run` that calls `look` at each point, with the local variables."""
        scope: dict[str, Any] = {}
        exec(body.source("watched", ["plan_look", "plan_locals"], _with_looks(body.statements)), scope)
        inner = substitute(self._evaluate(self.anatomy.inner), scope["watched"](look, locals))
        return self._evaluate(self.anatomy.around.format("inner"), inner=inner)

    def confirm(
        self, workload: int, point: Point, names: list[str], part: Callable[..., Any], guesses: Sequence[RaggedGuess]
    ) -> list[bool]:
        """Tries guesses about a part, which takes those variables as a real run has them, and then the weights."""

        def look(here: Point, values: dict[str, Any]) -> None:
            if here == point:
                raise _Reached([values[name] for name in names])

        assert self.body
        with self._sampler.turn():
            inputs = self._sampler.draw(workload)
            try:
                self._watched(self.body, look)(*inputs)
            except _Reached as reached:
                weights = inputs[-1] if self.weights and self.weights.slots else {}
                return self._confirm(part, [*reached.args[0], weights], guesses)
        return confirm_none(guesses)


def with_blocks(statement: ast.stmt, change: Callable[[Block], Block]) -> ast.stmt:
    changed: Any = copy.copy(statement)
    if blocks := blocks_in(statement):
        changed.body, changed.orelse = (block and change(block) for block in blocks)
    return changed  # type: ignore[no-any-return]


def _with_looks(block: Block) -> Block:
    looks = [parse(f"plan_look({(id(block), at)}, plan_locals())").body[0] for at in range(len(block) + 1)]
    inner = [with_blocks(statement, _with_looks) for statement in block]
    return [*itertools.chain(*zip(looks, inner, strict=False)), looks[-1]]


def _remembered(reference: str) -> list[str]:
    """A saved function's source is the second paragraph of its reference's first comment, and a module's the third."""
    comment = itertools.takewhile(lambda line: line.startswith("#"), reference.splitlines())
    text = "\n".join(line[2:] for line in comment)
    return [text.split("\n\n", skipped)[-1] for skipped in (1, 2)]
