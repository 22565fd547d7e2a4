"""Keeps the steps of a recording: which are the same, what their results look like, and what each memory holds."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.recorder import device_of
from kernelarc.compiler.frontend.expert_loops.shapes import META
from kernelarc.compiler.frontend.expert_loops.tape import OPEN_END, NotALoop, called, items_in, mapped
from kernelarc.compiler.frontend.segment_loops.offsets import SHORTEST, Offsets
from kernelarc.compiler.frontend.segment_loops.symbols import Symbol
from kernelarc.compiler.frontend.segment_loops.tape import (
    JOIN,
    LEADING,
    REREAD,
    SPAN,
    TURNS,
    Memory,
    Step,
    Table,
    Value,
)

_VIEWS = {SPAN, *TURNS, "select", "slice", "squeeze", "unsqueeze", "unbind", "alias", "detach"}
_MAY_RETURN_THEIR_OPERAND = (LEADING, "dropout", "type_as")
_MOST_STRAYS = 32
_MOST_COMPARED = 4096  # elements of a constant


class Steps:
    def __init__(self, offsets: Offsets) -> None:
        self.recorded: list[Step] = []
        self._offsets = offsets
        self._numbers: dict[Hashable, int] = {}
        self._of_segments: dict[Hashable, Step] = {}
        self._written: list[Memory] = []
        self._first_segment: int | None = None
        self._strays = 0

    def _number(self, description: Hashable) -> int:
        return self._numbers.setdefault(description, len(self._numbers) + 1)

    def _add(self, step: Step, likes: list[Tensor]) -> Step:
        for index, like in enumerate(likes):
            step.results.append(Value(step, like, self._number((step.description, index)), self._ragged_axes(like)))
        self.recorded.append(step)
        return step

    def _ragged_axes(self, like: Tensor) -> dict[int, Table]:
        return {axis: found[0] for axis, size in enumerate(like.shape) if (found := self._offsets.whose_length(size))}

    def _symbol(self, value: Value, device: torch.device, segment: int | None, memory: Memory) -> Symbol:
        like = value.like
        if segment is not None:
            sizes = {axis: self._offsets.length(table, segment) for axis, table in value.axes.items()}
            shape = [sizes.get(axis, size) for axis, size in enumerate(like.shape)]
            like = torch.empty(shape, dtype=like.dtype, device=META)
        symbol = Symbol(like, device)
        symbol.value = value
        symbol.segment = segment
        symbol.memory = memory
        symbol.version = memory.version
        symbol.is_surely_a_view = True
        return symbol

    def given(self, like: Tensor, device: torch.device) -> Symbol:
        """Returns an input."""
        hollow = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=META)
        step = self._add(Step(None, "", {}, len(self.recorded)), [hollow])
        return self._symbol(step.results[0], device, None, Memory(is_whole=True))

    def _constant(self, tensor: Tensor) -> Value:
        if tensor.numel() > _MOST_COMPARED:
            raise NotALoop("it holds a large constant")
        numbers = tensor.tolist()
        arguments = {"constant": tensor.clone(), "fill_value": None if tensor.ndim else numbers}
        step = Step(None, "", arguments, (repr(numbers), tensor.dtype, tensor.device), is_constant=True)
        return self._add(step, [tensor.to(META)]).results[0]

    def read(self, tensor: Tensor) -> Value:
        """Returns what a tensor holds now."""
        if not isinstance(tensor, Symbol):
            return self._constant(tensor)
        if tensor.segment is None:
            self._settle(tensor.memory)
        elif tensor.memory.written:
            raise NotALoop("it reads a tensor that its segments write to")
        else:
            tensor.memory.is_read_by_segments = True
        return self._viewed(tensor)

    def _viewed(self, symbol: Symbol) -> Value:
        """As `read`, for a call that only makes a view. A loop may be half way through writing the tensor."""
        if symbol.version != symbol.memory.version:
            if symbol.segment is not None:
                raise NotALoop("it reads a segment through one view, and writes it through another")
            step = Step(None, REREAD, {"self": symbol.value}, (symbol.value.key, symbol.memory.version))
            symbol.value = self._add(step, [symbol.value.like]).results[0]
            symbol.version = symbol.memory.version
        return symbol.value

    def _settle(self, memory: Memory) -> None:
        if memory.written:
            if len(memory.written) < self._offsets.segments or len(set(memory.written.values())) > 1:
                raise NotALoop("its segments are treated differently")
            memory.version = memory.written[0]
            memory.written = {}

    def settle_all(self) -> None:
        for memory in self._written:
            self._settle(memory)

    def _arguments(self, given: dict[str, Any], viewed: Any) -> tuple[dict[str, Any], int | None]:
        """Returns a call's arguments as a step holds them, and the segment that it belongs to."""
        segments = {item.segment for item in items_in(given) if isinstance(item, Symbol)} - {None}

        def held(item: Any) -> Any:
            if isinstance(item, Tensor):
                value = self._viewed(item) if item is viewed else self.read(item)
                if not (segments and item.ndim == 0 and self._offsets.is_read_from_a_table(value)):
                    return value
                item = self._offsets.read(value).item()
            if found := self._offsets.count(item):
                segments.add(found[1])
                return found[0]
            return item

        arguments = mapped(held, given)
        if len(segments) > 1:
            raise NotALoop("it mixes its segments")
        return arguments, segments.pop() if segments else None

    def call(
        self, operator: Any, name: str, given: dict[str, Any], like: Tensor | None = None, is_random: bool = False
    ) -> list[Symbol]:
        """Records a call that writes nothing. One that has no operator says what its result is `like`."""
        source: Any = next(items_in(given), None)
        is_view = name in _VIEWS and isinstance(source, Symbol)
        arguments, segment = self._arguments(given, source if is_view else None)
        description = _described(
            operator or name, arguments, len(self.recorded) if is_random and segment is None else 0
        )
        # Two tensors of zeros are the same to read, but not to write.
        place = (description, source.memory if is_view and source.memory.is_whole else None)
        step = None if segment is None or name == JOIN else self._of_segments.get(place)
        if step is None:
            self._count_strays(segment, arguments, is_view)
            step = Step(operator, name, arguments, description)
            is_fixed = operator is not None and not is_random
            step.is_constant = is_fixed and all(operand.step.is_constant for operand in step.operands)
            self._of_segments[place] = self._add(step, _inferred(operator, given) if like is None else [like])
        if name == JOIN:
            segment = None
        elif segment is not None and not all(map(_has_whole_rows, step.results)):
            raise NotALoop(f"its {name} mixes the rows of a segment")
        symbols = []
        for value in step.results:
            is_alias = is_view or _may_alias(operator, name, source, value)
            memory = source.memory if is_alias else Memory(is_whole=segment is None)
            memory.has_views |= is_alias and name != SPAN
            symbols.append(self._symbol(value, device_of(given), segment, memory))
            symbols[-1].is_surely_a_view = segment is None or (is_view and source.is_surely_a_view)
        return symbols

    def _count_strays(self, segment: int | None, arguments: dict[str, Any], is_view: bool) -> None:
        """Ends a loop of another kind early, since each new step takes long. One over segments has few that stray.

        A step strays if the first segment did not take it, or if it gets a made-up number that is not recognised.
        """
        if self._first_segment is None:
            self._first_segment = segment
        is_new_work = segment not in (None, self._first_segment) and not is_view
        has_a_bound = any(type(item) is int and SHORTEST <= abs(item) < OPEN_END for item in arguments.values())
        self._strays += is_new_work or (has_a_bound and bool(self._offsets.tables))
        if self._strays > _MOST_STRAYS:
            raise NotALoop("its segments are treated differently")

    def write(self, operator: Any, name: str, given: dict[str, Any]) -> None:
        """Records a write to a whole tensor, or to a segment's part of one."""
        target: Symbol = given["self"]
        memory = target.memory
        arguments, segment = self._arguments(given, None if target.segment is None else target)
        if memory.is_read_by_segments or segment != target.segment or not target.is_surely_a_view:
            raise NotALoop("its segments write to a tensor that they share")
        before = memory.version if segment is None else memory.written.get(segment, memory.version)
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        description = _described(operator, arguments, (before, len(self.recorded) if is_random else 0))
        if segment is None or (description, memory) not in self._of_segments:
            step = Step(operator, name, arguments, description, target=memory)
            step.is_first_use = not (memory.writes or memory.has_views)
            self._of_segments[description, memory] = self._add(step, [])
            memory.writes += 1
        if segment is None:
            memory.version = self._number(description)
        else:
            self._written += [] if memory.written else [memory]
            memory.written[segment] = self._number(description)


def _described(operator: Any, arguments: dict[str, Any], more: Hashable) -> Hashable:
    def described(item: Any) -> Hashable:
        if isinstance(item, list):
            return tuple(map(described, item))
        return item.key if isinstance(item, Value) else repr(item)

    return operator, more, *map(described, arguments.values())


def _has_whole_rows(value: Value) -> bool:
    long_axes = [axis for axis, size in enumerate(value.like.shape) if size >= SHORTEST // 2]
    return bool(long_axes) and long_axes == list(value.axes)


def _may_alias(operator: Any, name: str, source: Any, result: Value) -> bool:
    may_be_a_view = name in _MAY_RETURN_THEIR_OPERAND or (operator is not None and operator.is_view)
    is_cast = name in ("to", "type_as") and source.dtype != result.like.dtype
    return may_be_a_view and isinstance(source, Symbol) and not is_cast


def _inferred(operator: Any, given: dict[str, Any]) -> list[Tensor]:
    def hollow(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        return torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device=META)

    arguments = mapped(hollow, given)
    if "device" in arguments:
        arguments["device"] = META
    results = called(operator, arguments)
    if not all(isinstance(result, Tensor) for result in results):
        raise NotALoop(f"it calls {operator}")
    return results
