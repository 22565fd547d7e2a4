"""Runs a reference without data, and records its calls. A call that an earlier segment has made is not recorded again.

So the tape is right if all segments do the same, and the recorder checks that wherever they meet: in a `cat`, and in a
tensor that they have written to.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.recorder import device_of, schema_of
from kernelarc.compiler.frontend.expert_loops.shapes import META
from kernelarc.compiler.frontend.expert_loops.symbols import READ
from kernelarc.compiler.frontend.expert_loops.tape import NotALoop, items_in
from kernelarc.compiler.frontend.segment_loops.offsets import Offsets, set_rows
from kernelarc.compiler.frontend.segment_loops.steps import Steps
from kernelarc.compiler.frontend.segment_loops.symbols import Symbol
from kernelarc.compiler.frontend.segment_loops.tape import JOIN, LEADING, NOT_EMPTY, SPAN, Step, Table, Tape, Value
from kernelarc.compiler.ir import aten
from kernelarc.runtime.torch_compat.core import TorchDispatchMode, pytree

_MOST_CALLS = 100_000
_MOST_CALLS_BEFORE_A_LOOP = 5000
_READS = ("item", "_local_scalar_dense", "is_nonzero")
_FILLS = {"zeros": 0, "ones": 1, "full": None, "scalar_tensor": None}


class _Recorder(TorchDispatchMode):
    def __init__(self, offsets: Offsets) -> None:
        super().__init__()
        self.steps = Steps(offsets)
        self._offsets = offsets
        self._calls = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._calls += 1
        if self._calls > (_MOST_CALLS if self._offsets.tables else _MOST_CALLS_BEFORE_A_LOOP):
            raise NotALoop("it makes too many calls")
        return self._call(func, *args, **kwargs or {})

    def _call(self, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        schema = schema_of(operator)
        given = schema.defaults | dict(zip(schema.defaults, args, strict=False)) | kwargs
        items = list(items_in(given))
        is_of_the_data = any(isinstance(item, Symbol) or self._offsets.count(item) for item in items)
        if not is_of_the_data and any(isinstance(item, Tensor) for item in items):
            return operator(*args, **kwargs)
        if operator._schema.is_mutable and not schema.is_in_place:
            raise NotALoop(f"it calls {schema.name}, which writes")
        if operator is READ or schema.name in _READS:
            return operator(self._offsets.read(self.steps.read(args[0])))
        if schema.is_query:
            return operator(*pytree.tree_map_only(Symbol, lambda symbol: symbol.value.like, args), **kwargs)
        if schema.is_in_place:
            return self._write(operator, schema.name, given)
        simpler = self._in_other_steps(schema.name, given)
        if simpler is not None:
            return simpler
        results = self.steps.call(operator, schema.name, given, is_random=schema.is_random)
        return results if schema.returns_a_list else results[0]

    def _in_other_steps(self, name: str, given: dict[str, Any]) -> Any:
        """Leaves one spelling for taking segments apart, for joining them, and for making a constant."""
        x: Any = given.get("self")
        if name == "type_as" and x.device == given["other"].device:
            return self._call(aten.to.dtype, x, given["other"].dtype)
        if name == "narrow":
            start = int(given["start"])
            return self._call(aten.slice.Tensor, x, given["dim"], start, start + given["length"])
        if name == "slice" and given["step"] == 1:
            return self._slice(given["self"], given["dim"], given["start"], given["end"])
        sizes = given.get("split_sizes") or given.get("split_size")
        if isinstance(sizes, list) and (first := self._offsets.whose_length(sizes[0])):
            table = first[0]
            if sizes != [self._offsets.length(table, segment) for segment in range(self._offsets.segments)]:
                raise NotALoop("it splits off only some segments")
            return self._segments(x, given["dim"], table)
        if name == "tensor_split" and (cut := self._offsets.whose_cuts(given.get("indices", [None]))):
            return self._segments(x, given["dim"], cut)
        if name == "index" and self._drops_empty_segments(x, given["indices"]):
            return self.steps.call(None, NOT_EMPTY, {"self": x}, like=x.value.like)[0]
        if name in ("cat", "concat", "concatenate"):
            return self._joined(given["tensors"], given["dim"])
        kind = name.removeprefix("new_").removesuffix("_like")
        if kind in _FILLS and name != "full" and (x is None or "size" in given or x.segment is not None):
            return self._filled(given, given.get("fill_value", given.get("s", _FILLS[kind])))
        return None

    def _segments(self, whole: Symbol, dim: int, table: Table) -> list[Symbol]:
        return [self._rows(SPAN, whole, dim, table, segment) for segment in range(self._offsets.segments)]

    def _drops_empty_segments(self, lengths: Any, indices: list[Any]) -> bool:
        """Whether it is `lengths[lengths > 0]`."""
        if not all(isinstance(one, Symbol) and one.ndim == 1 for one in (lengths, *indices)):
            return False
        test = self.steps.read(indices[0]).step
        is_a_test = test.name in ("gt", "ne") and test.arguments["other"] == 0
        return is_a_test and test.operands[0] is self.steps.read(lengths)

    def _filled(self, given: dict[str, Any], fill: Any) -> Any:
        like = given.get("self")
        size = given.get("size", [] if like is None else list(like.shape))
        dtype = given["dtype"] or (torch.get_default_dtype() if like is None else like.dtype)
        return self._call(aten.full.default, size, fill, dtype=dtype, device=device_of(given))

    def _slice(self, whole: Symbol, dim: int, start: int | None, end: int | None) -> Symbol | None:
        if span := self._offsets.span(start, end):
            return self._rows(SPAN, whole, dim, *span)
        if not start and end == whole.shape[dim] and dim % whole.ndim in whole.value.axes:
            return whole
        if not start and (length := self._offsets.whose_length(end)):
            return self._rows(LEADING, whole, dim, *length)
        return None

    def _rows(self, name: str, whole: Symbol, dim: int, table: Table, segment: int) -> Symbol:
        axis = dim % whole.ndim
        if axis in whole.value.axes:
            raise NotALoop("it slices a segment by a length")
        if name == SPAN:
            set_rows(table, whole.shape[axis])
        shape = list(whole.shape)
        shape[axis] = self._offsets.length(table, segment)
        given = {"self": whole, "dim": axis, "length": shape[axis]}
        return self.steps.call(None, name, given, like=torch.empty(shape, dtype=whole.dtype, device=META))[0]

    def _joined(self, parts: list[Symbol], dim: int) -> Symbol | None:
        first = parts[0]
        if not isinstance(first, Symbol) or dim % first.ndim not in first.value.axes:
            return None
        found = [(self.steps.read(part).key, part.segment) for part in parts]
        if found != [(first.value.key, segment) for segment in range(self._offsets.segments)]:
            raise NotALoop("its segments are treated differently")
        if len(first.value.axes) > 1 or not all(table.rows for table in first.value.axes.values()):
            raise NotALoop("it joins what is not one row for each token")
        like = torch.empty(first.value.shape, dtype=first.dtype, device=META)
        return self.steps.call(None, JOIN, {"self": first}, like=like)[0]

    def _write(self, operator: Any, name: str, given: dict[str, Any]) -> Symbol:
        target = given["self"]
        if not isinstance(target, Symbol):
            raise NotALoop("it updates a tensor that is no input")
        if _is_the_same(given.get("src"), target):  # the end of `x[i] += y`
            return target
        if target.memory.is_whole:
            self.steps.write(operator, name, given)
            return target
        # A segment's own tensor gets a new value. Any other view of it is then out of date, and may not be read.
        result = self._call(getattr(getattr(aten, name), operator._overloadname), **given)
        if result.dtype != target.dtype:
            result = self._call(aten.to.dtype, result, target.dtype)
        target.value = result.value
        target.memory.version += 1
        target.version = target.memory.version
        return target


def _is_the_same(source: Any, target: Symbol) -> bool:
    is_of_its_memory = isinstance(source, Symbol) and source.memory is target.memory
    return is_of_its_memory and source.value is target.value and source.segment == target.segment


def _needed(steps: list[Step], values: list[Value]) -> list[Step]:
    needed = {value.step for value in values}
    for step in reversed(steps):
        if step.target or step in needed:
            needed.update([step, *(operand.step for operand in step.operands)])
    return [step for step in steps if step in needed]


def record(function: Callable[..., Any], inputs: list[Any], device: torch.device, offsets: Offsets) -> Tape:
    """`inputs` may be meta tensors."""
    recorder = _Recorder(offsets)
    steps = recorder.steps
    # In inference mode, a dispatch mode sees operators such as `matmul` whole.
    with torch.inference_mode():
        symbols = pytree.tree_map_only(Tensor, lambda tensor: steps.given(tensor, device), inputs)
        values = [leaf.value for leaf in pytree.tree_leaves(symbols) if isinstance(leaf, Symbol)]
        with recorder:
            returned = function(*symbols)
        returned = pytree.tree_map_only(Tensor, steps.read, returned)
        steps.settle_all()
    results = [leaf for leaf in pytree.tree_leaves(returned) if isinstance(leaf, Value)]
    if any(result.axes for result in results):
        raise NotALoop("it returns a segment")
    sources = [table.source for table in offsets.tables]
    needed = _needed(steps.recorded, results + sources)
    if any(step.name == NOT_EMPTY for step in needed):
        raise NotALoop("it computes with the lengths that are not zero")
    return Tape(values, needed, returned, offsets.tables)
