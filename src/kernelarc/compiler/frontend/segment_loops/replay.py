"""Makes a tape's calls again, on tensors that hold the rows of all segments."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.tape import NotALoop, called, mapped
from kernelarc.compiler.frontend.segment_loops.attention import SDPA, Attention
from kernelarc.compiler.frontend.segment_loops.bands import Mask, mask_in
from kernelarc.compiler.frontend.segment_loops.pairs import Pairs
from kernelarc.compiler.frontend.segment_loops.products import Kernels
from kernelarc.compiler.frontend.segment_loops.rows import keeps_its_filling, on_all_rows
from kernelarc.compiler.frontend.segment_loops.tape import (
    JOIN,
    LEADING,
    REREAD,
    SPAN,
    Count,
    Reading,
    Step,
    Table,
    Tape,
    Value,
)
from kernelarc.compiler.ir import aten
from kernelarc.kernels.ragged.segments import is_in_a_segment, positions
from kernelarc.ops.ragged import SAME_SEGMENT
from kernelarc.runtime.torch_compat.core import pytree

_EMPTY = ("empty", "empty_like", "new_empty")
_FILLS = {"zeros_like": 0, "ones_like": 1, "full_like": None, "full": None}


def masks_in(tape: Tape) -> dict[Value, Mask]:
    """It computes with real tensors, so it comes before the trace."""
    operands = {operand for step in tape.steps if not step.is_constant for operand in step.operands}
    return {one: mask_in(one) for one in operands if _is_made_of_lengths(one) and len(one.axes) == 2}


def _is_made_of_lengths(value: Value) -> bool:
    return value.step.is_constant and bool(value.axes)


class Replay:
    def __init__(self, tape: Tape, masks: dict[Value, Mask], inputs: list[Tensor]) -> None:
        self._tape = tape
        self._device = inputs[0].device
        self._values: dict[Value, Any] = {**dict(zip(tape.inputs, inputs, strict=True)), **masks}
        self._fillings: dict[Value, float | None] = {}  # of the rows that have no keys, or are in no segment
        self._offsets: dict[Table, Tensor] = {}
        self._attention = Attention(self._held, Kernels(self._offsets_of))

    def __call__(self) -> Any:
        for step in self._tape.steps:
            if step.target:
                self._write(step)
            elif step.results[0] not in self._values and not _is_made_of_lengths(step.results[0]):
                self._take(step)
        return pytree.tree_map_only(Value, self._held, self._tape.returned)

    def _held(self, value: Value) -> Any:
        """What is made of lengths alone is made only if rows need it, since most of that ends in a mask."""
        if value.step.name == SPAN:  # a write may have given its tensor another place
            return self._held(value.step.operands[0])
        if value not in self._values and _is_made_of_lengths(value):
            self._take(value.step)
        if value not in self._values:
            raise NotALoop("it needs the place of a segment's largest score")
        return self._values[value]

    def _arguments(self, step: Step) -> dict[str, Any]:
        return mapped(lambda item: self._held(item) if isinstance(item, Value) else item, step.arguments)

    def _offsets_of(self, table: Table) -> Tensor:
        if table not in self._offsets:
            given = self._held(table.source)
            given = given if given.device == self._device else given.to(self._device)
            given = given.cumsum(0) if table.reading is Reading.LENGTHS else given
            self._offsets[table] = given if table.reading.has_the_first_offset else F.pad(given, (1, 0))
        return self._offsets[table]

    def _positions(self, value: Value) -> Tensor:
        table = [*value.axes.values()][-1]
        if len(value.axes) > 1 or table.rows is None:
            raise NotALoop("it computes with a length")
        return positions(self._offsets_of(table), table.rows)

    def _take(self, step: Step) -> None:
        result = step.results[0]
        arguments = self._arguments(step)
        has_formulas = any(isinstance(self._held(operand), Pairs | Mask) for operand in step.operands)
        if step.operator is None and not has_formulas:
            results = [self._without_operator(step, arguments)]
        elif not result.axes and not has_formulas:
            results = called(step.operator, arguments)
        elif has_formulas or len(result.axes) > 1 or step.name == SDPA:
            first, self._fillings[result] = self._attention.take(step)
            results = [first]
        elif step.name == "arange":
            results = [self._counted(result, arguments)]
        else:
            results = on_all_rows(step, arguments)
            if step.operands and keeps_its_filling(step):
                self._fillings[result] = self._fillings.get(step.operands[0])
        self._values.update(zip(step.results, results, strict=False))

    def _without_operator(self, step: Step, arguments: dict[str, Any]) -> Any:
        if step.name in (SPAN, REREAD):
            return arguments["self"]
        if step.name == JOIN:
            return arguments["self"].clone(memory_format=torch.contiguous_format)
        if step.name == LEADING:  # the reference would fail beyond the last row
            last = arguments["self"].shape[arguments["dim"]] - 1
            return arguments["self"].index_select(arguments["dim"], self._positions(step.results[0]).clamp(max=last))
        return arguments["constant"]

    def _counted(self, result: Value, arguments: dict[str, Any]) -> Tensor:
        start = arguments.get("start", 0)
        if isinstance(start, Count) or arguments.get("step", 1) != 1:
            raise NotALoop("it computes with a length")
        counted: Tensor = self._positions(result) + start
        return counted.to(arguments["device"] or "cpu", result.like.dtype)

    def _in_segments(self, target: Value) -> Tensor:
        """Returns where a write to each segment's part lands, as a mask that broadcasts to the whole."""
        tables = list(target.axes.values())
        offsets = list(map(self._offsets_of, tables))
        rows = [target.shape[axis] for axis in target.axes]
        mask = SAME_SEGMENT(*offsets, *rows) if len(tables) == 2 else is_in_a_segment(offsets[0], rows[0])
        return mask.reshape([size if axis in target.axes else 1 for axis, size in enumerate(target.shape)])

    def _write(self, step: Step) -> None:
        target = step.operands[0]
        arguments = self._arguments(step)
        if not target.axes:
            called(step.operator, arguments)
            return
        whole = arguments["self"]
        base = target
        while base.step.name == SPAN:
            base = base.step.operands[0]
        is_fresh = step.is_first_use and (base.step.name in _EMPTY or base.step.name in _FILLS)
        is_unwritten = is_fresh and base.step.name in _EMPTY
        filling = self._fillings.get(step.operands[-1]) if step.name == "copy" else None
        if is_unwritten or (is_fresh and filling is not None and filling == _first_fill(base)):
            written = self._written(step, arguments).expand(whole.shape).clone(memory_format=torch.contiguous_format)
        elif len(self._tape.tables) > 1 and len(target.axes) == 1 and (filling is None or filling != _first_fill(base)):
            raise NotALoop("it may or may not write a segment that has no keys")
        else:
            written = torch.where(self._in_segments(target), self._written(step, arguments), whole)
        if is_fresh and whole.is_contiguous():
            self._values[base] = written.contiguous()
        else:
            whole.copy_(written)

    def _written(self, step: Step, arguments: dict[str, Any]) -> Tensor:
        """Returns what a write would leave, if all rows were in segments."""
        whole = arguments["self"]
        if any(isinstance(item, Pairs | Mask | Count) for item in arguments.values()):
            raise NotALoop("it keeps a number for each pair of rows")
        if step.name in ("fill", "zero") and not isinstance(fill := arguments.get("value", 0), Tensor):
            return torch.full((), fill, dtype=whole.dtype, device=whole.device)
        if step.name in ("copy", "fill"):
            written = arguments["src" if step.name == "copy" else "value"]
        elif step.name in ("add", "sub", "mul", "div"):
            written = called(getattr(getattr(aten, step.name), step.operator._overloadname), arguments)[0]
        else:
            raise NotALoop(f"it calls {step.name}_ on a segment")
        result: Tensor = written.to(whole.dtype)
        return result


def _first_fill(view: Value) -> Any:
    """Returns the number that its tensor was made with, if there is one."""
    while view.step.name == SPAN or getattr(view.step.operator, "is_view", False):
        view = view.step.operands[0]
    return view.step.arguments.get("fill_value", _FILLS.get(view.step.name))
