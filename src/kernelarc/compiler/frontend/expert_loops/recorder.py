"""Runs a reference without data, and records its calls. It is far quicker than a trace, as a long loop needs."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.answers import Answers
from kernelarc.compiler.frontend.expert_loops.shapes import META, Result, Shapes
from kernelarc.compiler.frontend.expert_loops.symbols import READ, Symbol, is_number
from kernelarc.compiler.frontend.expert_loops.tape import (
    PRODUCTS,
    RAGGED,
    Call,
    Memory,
    NotALoop,
    Value,
    is_ragged,
    items_in,
    mapped,
    ragged_axis,
)
from kernelarc.compiler.ir import aten
from kernelarc.runtime.torch_compat.core import TorchDispatchMode, pytree

_MOST_CALLS = 60_000
_MOST_CALLS_BEFORE_A_LOOP = 2000
_SUMS = ("index_add", "scatter_add", "index_put")
_READS = ("item", "_local_scalar_dense", "is_nonzero")


class Tape(NamedTuple):
    inputs: list[Value]
    calls: list[Call]
    returned: Any  # with a `Value` in the place of each tensor
    answers: Answers


class _Schema(NamedTuple):
    name: str
    defaults: dict[str, Any]
    is_in_place: bool
    returns_a_list: bool
    is_random: bool
    is_query: bool  # it returns something else than tensors, as `result_type` does


@functools.cache
def schema_of(operator: Any) -> _Schema:
    schema = operator._schema
    name = operator.overloadpacket.__name__
    is_in_place = schema.is_mutable and name.endswith("_") and torch.Tag.inplace_view not in operator.tags
    if operator is aten.view.dtype:  # which is no reshape
        name = "view_as_another_type"
    return _Schema(
        name.removesuffix("_") if is_in_place else name,
        {one.name: one.default_value for one in schema.arguments},
        is_in_place,
        len(schema.returns) != 1 or "List" in str(schema.returns[0].type),
        torch.Tag.nondeterministic_seeded in operator.tags,
        any("Tensor" not in str(result.type) for result in schema.returns),
    )


class _Recorder(TorchDispatchMode):
    def __init__(self, answers: Answers) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._answers = answers
        self._numbers: dict[Hashable, int] = {}
        self._shapes = Shapes(answers)

    def _number(self, description: Hashable) -> int:
        return self._numbers.setdefault(description, len(self._numbers))

    def symbol(self, like: Tensor, device: torch.device, constant: Tensor | None = None) -> Symbol:
        """Returns an input or a constant."""
        call = Call(None, "", {"constant": constant})
        hollow = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=META)
        symbol = Symbol(hollow, device)
        symbol.value = Value(call, 0, hollow, self._number(call), self._number(call), Memory(), 0)
        return symbol

    def value_of(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        if not isinstance(item, Symbol) and item.numel() == 1 and is_ragged(int(item.nan_to_num(0, 0, 0))):
            raise NotALoop("it computes with a count")
        symbol = item if isinstance(item, Symbol) else self.symbol(item, item.device, item.clone())
        symbol.is_spare = False
        value = symbol.value
        if value is None:
            raise NotALoop("it keeps the sum of its first iterations")
        memory = value.memory
        if value.version == memory.version:
            return value
        key = self._number((value.key, memory, memory.version))
        return dataclasses.replace(value, key=key, version=memory.version, is_stale=True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(self.calls) > (_MOST_CALLS if self._answers.has_given_any else _MOST_CALLS_BEFORE_A_LOOP):
            raise NotALoop("it makes too many calls")
        return self._call(func, *args, **kwargs or {})

    def _call(self, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        schema = schema_of(operator)
        given = schema.defaults | dict(zip(schema.defaults, args, strict=False)) | kwargs
        tensors = [item for item in items_in(given) if isinstance(item, Tensor)]
        if tensors and not any(isinstance(tensor, Symbol) for tensor in tensors):
            return operator(*args, **kwargs)
        if operator._schema.is_mutable and not schema.is_in_place:
            raise NotALoop(f"it calls {schema.name}, which writes")
        if operator is READ:
            return self._answers.read(self.value_of(args[0]))
        if schema.name in _READS:
            return operator(self._answers.read(self.value_of(args[0])))
        if schema.is_query:
            args = pytree.tree_map_only(Symbol, lambda symbol: self.value_of(symbol).like, args)
            return operator(*args, **kwargs)
        if schema.name in _SUMS and not schema.is_in_place and any(ragged_axis(one) is not None for one in tensors):
            return self._as_write(operator, *args, **kwargs)
        simpler = self._in_simpler_calls(schema.name, given)
        return self._record(operator, schema, given) if simpler is None else simpler

    def _as_write(self, operator: Any, total: Symbol, /, *args: Any, **kwargs: Any) -> Symbol:
        """Turns a loop's `total = total.index_add(...)` into writes to one tensor."""
        own = total if total.is_spare else self._call(aten.clone.default, total)
        in_place = getattr(getattr(aten, f"{schema_of(operator).name}_"), operator._overloadname)
        self._call(in_place, own, *args, **kwargs)
        result = Symbol(own, own.device)
        result.value = own.value
        result.is_spare = True
        own.value = None
        return result

    def _in_simpler_calls(self, name: str, given: dict[str, Any]) -> Any:
        """Leaves `where` and `slice` as the only calls that select rows."""
        x = given.get("self")
        if name in ("nonzero", "argwhere"):
            columns = self._call(aten.where.default, x)
            if len(columns) == 1:
                return self._call(aten.unsqueeze.default, columns[0], 1)
            return self._call(aten.stack.default, columns, 1)
        if name == "nonzero_numpy":
            return self._call(aten.where.default, x)
        if name == "masked_select":
            return self._call(aten.index.Tensor, x, [given["mask"]])
        if name in ("index", "index_put") and not ("values" in given and given["values"].shape == ()):
            given["indices"] = [column for index in given["indices"] for column in self._as_columns(index)]
        if name == "eq" and is_number(given["other"]):
            return self._call(aten.eq.Scalar, x, int(given["other"]))
        if name == "copy" and self.value_of(x).place == self.value_of(given["src"]).place:  # the end of `x[i] += y`
            return x
        if name == "repeat_interleave" and isinstance(counts := given["repeats"], Symbol):
            made = self.value_of(counts)
            if made.is_from("bincount") and given["output_size"] is None:
                given["output_size"] = made.source.like.numel()
        if name == "narrow":
            return self._call(aten.slice.Tensor, x, given["dim"], given["start"], given["start"] + given["length"])
        sizes = given.get("split_sizes") or given.get("split_size")
        if isinstance(sizes, list) and sum(sizes) != given["self"].shape[given["dim"]]:
            starts = [sum(sizes[:at]) for at in range(len(sizes))]
            bounds = zip(starts, sizes, strict=True)
            return [self._call(aten.slice.Tensor, x, given["dim"], start, start + size) for start, size in bounds]
        return None

    def _as_columns(self, index: Tensor | None) -> Any:
        return self._call(aten.where.default, index) if index is not None and index.dtype == torch.bool else [index]

    def _record(self, operator: Any, schema: _Schema, given: dict[str, Any]) -> Any:
        arguments = mapped(self.value_of, given)
        operands = [item for item in items_in(arguments) if isinstance(item, Value)]
        call = Call(operator, schema.name, arguments, operands)
        call.spanned = max((operand.call.spanned for operand in operands if operand.axis is not None), default=0)
        call.is_ragged = any(operand.is_of_rows for operand in operands)
        self.calls.append(call)
        description = (operator, *map(_key, items_in(arguments)), len(self.calls) if schema.is_random else 0)
        if schema.is_in_place:
            return self._write(call, given["self"], self._number(description))
        device = device_of(given)
        symbols = []
        for index, result in enumerate(self._shapes.of(call)):
            symbols.append(Symbol(result.like, device))
            symbols[-1].value = self._result(call, index, result, self._number((description, index)))
        return symbols if schema.returns_a_list else symbols[0]

    def _result(self, call: Call, index: int, result: Result, key: int) -> Value:
        if result.viewed is None:
            value = Value(call, index, result.like, key, self._number((call, index)), Memory(), 0, result.axis)
        else:
            base = call.operands[result.viewed]
            others = [item for item in items_in(call.arguments) if not isinstance(item, Value)]
            place = self._number((call.operator, base.place, index, *others))
            value = Value(call, index, result.like, key, place, base.memory, base.version, result.axis)
            call.is_view = True
        if call.is_ragged or value.axis is not None:
            _require_rows(call, result.like)
            call.is_ragged = True
            value.is_of_rows = not call.is_joining
        return value

    def _write(self, call: Call, symbol: Tensor, key: int) -> Tensor:
        if not isinstance(symbol, Symbol):
            raise NotALoop("it updates a tensor that is no input")
        target = call.target = call.operands[0]
        target.memory.version += 1
        symbol.value = dataclasses.replace(
            target, call=call, index=0, key=key, version=target.memory.version, is_stale=False
        )
        return symbol


def _require_rows(call: Call, result: Tensor) -> None:
    """Most loops of other kinds end here, before they have taken long."""
    axes = sum(size >= RAGGED for size in result.shape)
    is_sum = call.name in (*PRODUCTS, "sum") or all(operand.axis is None for operand in call.operands)
    is_attention = "attention" in call.name or (
        "softmax" in call.name and result.shape[call.arguments["dim"]] >= RAGGED
    )
    if axes > 1 or is_attention or not (axes or is_sum or call.is_joining):
        raise NotALoop(f"its {call.name} mixes the rows of an iteration")


def _key(item: Any) -> tuple[Any, ...]:
    return (item.key,) if isinstance(item, Value) else (type(item), item)


def device_of(given: dict[str, Any]) -> torch.device:
    if named := given.get("device"):
        return torch.device(named.type, named.index or 0) if named.type == "cuda" else named
    devices = [item.device for item in items_in(given) if isinstance(item, Tensor)]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def record(function: Callable[..., Any], inputs: list[Any], device: torch.device, *, trial: bool = False) -> Tape:
    """`inputs` may be meta tensors. A `trial` may fail, and its tape then ends there."""
    answers = Answers([leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, Tensor)], trial)
    recorder = _Recorder(answers)
    returned = None
    # In inference mode, a dispatch mode sees operators such as `linear` whole.
    with torch.inference_mode():
        symbols = pytree.tree_map_only(Tensor, lambda tensor: recorder.symbol(tensor, device), inputs)
        values = [recorder.value_of(leaf) for leaf in pytree.tree_leaves(symbols) if isinstance(leaf, Tensor)]
        try:
            with recorder:
                returned = function(*symbols)
        except Exception:
            if not trial:
                raise
        return Tape(values, recorder.calls, pytree.tree_map(recorder.value_of, returned), answers)
