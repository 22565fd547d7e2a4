"""One call of every iteration as one call for all. Each rule holds for an operator, whatever surrounds it."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.rows import Digit, FirstRows, OwnPlaces, Rows, Stacked, flat_index
from kernelarc.compiler.frontend.expert_loops.tape import (
    COPIES,
    EXPANSIONS,
    PRODUCTS,
    RESHAPES,
    NotALoop,
    Value,
    called,
    is_ragged,
    items_in,
    mapped,
)
from kernelarc.compiler.ir import aten
from kernelarc.compiler.patterns.grouped_products import LINEAR, OUTER

# Pointwise calls that PyTorch does not tag so.
POINTWISE = {*COPIES, "where", "masked_fill", "clip", "relu6", "hardswish", "mish", "softplus", "leaky_relu", "elu"}
POINTWISE |= {"gelu", "silu", "__and__", "__or__", "floor_divide", "zeros_like", "ones_like", "full_like", "greater"}
POINTWISE |= {"multiply", "divide", "true_divide", "subtract", "square", "rsub"}
# These work along the axes that they name, and treat all others alike.
ALONG_AXES = {"select", "slice", "chunk", "split", "split_with_sizes", "unbind", "cat", "stack", "repeat_interleave"}
ALONG_AXES |= {"sum", "mean", "amax", "amin", "any", "all", "max", "min", "argmax", "var", "linalg_vector_norm"}
ALONG_AXES |= {"softmax", "log_softmax", "cumsum", "gather", "topk", "glu"}
ON_LAST_AXES = {"layer_norm", "rms_norm"}
_TURNS = {"t", "numpy_T", "mT", "transpose", "permute"}
_KEEP_ZEROS = {*COPIES, *RESHAPES, *_TURNS, "mul", "neg"}
_MOST_GATHERED = 1 << 16  # elements of an expert's own operand, such as a bias, of which each row gets a copy


@dataclasses.dataclass(frozen=True)
class Numbers:
    """A number that differs from iteration to iteration."""

    each: tuple[Any, ...]

    def on(self, device: torch.device) -> Tensor:
        if any(map(is_ragged, self.each)):
            raise NotALoop("it computes with a count")
        return torch.tensor(self.each, device=device)


def joined_call(value: Value, arguments: dict[str, Any], lanes: int) -> Rows | Stacked:
    """`value` is the first iteration's, and `arguments` are those of its call for all iterations."""
    name = value.call.name
    if value.axis is None and all(operand.axis is None for operand in value.call.operands):
        if value.is_of_rows and name not in _KEEP_ZEROS:  # an empty expert may have been skipped
            raise NotALoop(f"it calls {name} on a sum over an iteration's rows")
        return Stacked(_stacked(value, arguments, lanes))
    if name == "stack" and isinstance(arguments["tensors"][0], OwnPlaces):  # of a `nonzero`, whose columns are read
        column: Rows = arguments["tensors"][1]
        return dataclasses.replace(column, tensor=column.tensor[:, None][:, :0], columns=arguments["tensors"])
    ragged = [item for item in items_in(arguments) if isinstance(item, Rows)]
    if not ragged or any(rows.selection.identity != ragged[0].selection.identity for rows in ragged):
        raise NotALoop(f"its {value.call.name} does not work on one selection of rows")
    first = ragged[0]
    arguments = mapped(lambda item: _as_rows(item, first), arguments)
    if value.axis is None:
        return Stacked(_sum_over_rows(value, arguments, first).to(value.like.dtype))
    if name in ("select", "unbind") and first.columns and arguments["dim"] in (1, -1):
        return first.columns[int(arguments.get("index", value.index))]
    shape = [len(first.selection) if is_ragged(size) else size for size in value.like.shape]
    tensor = _ragged(value, arguments, first, shape)
    if list(tensor.shape) != shape:
        raise NotALoop(f"its {name} does not work row by row")
    columns = ragged if name == "stack" and value.like.ndim == 2 and value.axis == 0 else ()
    return Rows(tensor.to(value.like.dtype), first.selection, value.axis, _digit(value, arguments, first), columns)


def _as_rows(item: Any, rows: Rows) -> Any:
    if not isinstance(item, FirstRows):
        return item
    selection = rows.selection
    ranks = selection.ranks.clamp(0, item.tensor.shape[1] - 1)
    return Rows(item.tensor[selection.owners.clamp(min=0), ranks], selection)


def _sum_over_rows(value: Value, arguments: dict[str, Any], rows: Rows) -> Any:
    """A weight's gradient, or a bias's."""
    order, offsets = rows.selection.routing
    if value.is_from("sum") and _named_axes(value) == [-2] and (rows.tensor.ndim, rows.axis) == (2, 0):
        sums = OUTER(torch.ones_like(rows.tensor[:, :1]), rows.tensor, offsets, order)
        return sums.reshape(-1, *value.like.shape)
    a, b, addend = _operands_of(value.call.name, arguments)
    if addend is not None or not all(isinstance(one, Rows) and one.tensor.ndim == 2 for one in (a, b)):
        raise NotALoop(f"its {value.call.name} mixes the rows of an iteration")
    return OUTER(a.tensor.T, b.tensor, offsets, order)


def _digit(value: Value, arguments: dict[str, Any], rows: Rows) -> Digit | None:
    if not rows.digit or value.like.dtype not in (torch.int32, torch.int64):
        return None
    if value.is_from(*RESHAPES, *EXPANSIONS, *COPIES):
        return rows.digit if arguments["self"] is rows else None
    other = arguments.get("other")
    if type(other) is not int or other <= 0 or rows.digit.size % other:
        return None
    if value.is_from("floor_divide") or (value.is_from("div") and arguments.get("rounding_mode")):
        return Digit(rows.digit.inner * other, rows.digit.size // other)
    return Digit(rows.digit.inner, other) if value.is_from("remainder") else None


def _is_pointwise(value: Value) -> bool:
    return value.call.name in POINTWISE or torch.Tag.pointwise in value.call.operator.tags


def _again(value: Value, arguments: dict[str, Any]) -> Tensor:
    """Makes its call, though never in place."""
    if any(isinstance(item, Numbers | OwnPlaces | FirstRows) or is_ragged(item) for item in items_in(arguments)):
        raise NotALoop(f"its {value.call.name} takes a number that changes from iteration to iteration")
    operator = value.call.operator
    if value.call.target:
        operator = getattr(getattr(aten, value.call.name), operator._overloadname)
    result: Tensor = called(operator, arguments)[value.index]
    return result


def _named_axes(value: Value) -> list[int]:
    """Counted from the end, so that an axis in front changes none. An empty list stands for all."""
    named = value.call.arguments.get("dim")
    rank = value.like.ndim if value.call.name == "stack" else value.source.like.ndim
    return [axis % rank - rank for axis in (named if isinstance(named, list) else [named]) if axis is not None]


def _turned(value: Value, tensor: Tensor, ahead: int) -> Tensor:
    """Transposes as its call does, behind so many axes."""
    arguments = value.call.arguments | {"self": torch.empty(list(range(2, value.like.ndim + 2)), device="meta")}
    order = [ahead + size - 2 for size in called(value.call.operator, arguments)[0].shape]
    return tensor.permute(*range(ahead), *order)


def _stacked(value: Value, arguments: dict[str, Any], lanes: int) -> Any:
    name = value.call.name
    shape = (lanes, *value.like.shape)
    source: Any = arguments.get("self")
    if name in ("eq", "ne") and isinstance(numbers := arguments["other"], Numbers):
        whole = source.tensor if isinstance(source, Stacked) else source
        each = Stacked(numbers.on(whole.device)).of_rank(value.like.ndim)
        return whole == each if name == "eq" else whole != each
    if isinstance(source, Stacked) and name in RESHAPES:
        return source.tensor.reshape(shape)
    if isinstance(source, Stacked) and name in EXPANSIONS:
        return source.of_rank(value.like.ndim).expand(shape)
    if isinstance(source, Stacked) and name in _TURNS:
        return _turned(value, source.tensor, 1)
    if _is_pointwise(value):
        rank = value.like.ndim
        result = _again(value, mapped(lambda one: one.of_rank(rank) if isinstance(one, Stacked) else one, arguments))
    elif name in ("max", "amax", "sum") and not _named_axes(value) and value.like.ndim == 0:
        flat = arguments["self"].tensor.reshape(lanes, -1)
        result = flat.sum(1) if name == "sum" else flat.amax(1)
    elif name in ALONG_AXES and (axes := _named_axes(value)) and not any(map(torch.is_tensor, items_in(arguments))):
        plain = mapped(lambda item: item.tensor if isinstance(item, Stacked) else item, arguments)
        result = _again(value, plain | {"dim": axes if isinstance(arguments["dim"], list) else axes[0]})
    else:
        raise NotALoop(f"each iteration calls {name} on its own weights")
    if result.shape != shape:
        raise NotALoop(f"the iterations' calls of {name} cannot be made at once")
    return result.to(value.like.dtype)


def _by_row(operand: Any, rows: Rows, rank: int, axis: int) -> Any:
    """Returns an operand of a pointwise call, whose result has that rank and has its rows along that axis."""
    if isinstance(operand, Rows):
        return operand.tensor
    if not isinstance(operand, Stacked):
        return operand
    if math.prod(operand.tensor.shape[1:]) > _MOST_GATHERED:
        raise NotALoop("each row would need a copy of its expert's weights")
    gathered = operand.of_rank(rank)[rows.selection.owners.clamp(min=0)]
    return gathered.squeeze(axis + 1).movedim(0, axis)


def _ragged(value: Value, arguments: dict[str, Any], rows: Rows, shape: list[int]) -> Any:
    name = value.call.name
    axis = value.axis or 0
    source = arguments.get("self")
    if name in PRODUCTS:
        return _product(value, arguments, rows)
    number = arguments.get("other", arguments.get("index"))
    if name in ("eq", "select") and source is rows and isinstance(number, Numbers):
        return _by_own_number(value, rows, number)
    if name == "repeat" and source is rows and arguments["repeats"][rows.axis] == 1 and len(shape) == rows.tensor.ndim:
        return rows.tensor.repeat(arguments["repeats"])
    if name in ("index", "index_select", "embedding"):
        return _gathered(name, arguments, rows)
    if source is rows and name in RESHAPES:
        before = value.source.like
        is_kept = before.shape[rows.axis] == value.like.shape[axis]
        if is_kept and math.prod(before.shape[: rows.axis]) == math.prod(shape[:axis]):
            return rows.tensor.reshape(shape)
    elif name in EXPANSIONS:
        return _by_row(source, rows, len(shape), axis).expand(shape)
    elif name in _TURNS:
        return _turned(value, rows.tensor, 0)
    elif _is_pointwise(value):
        return _again(value, mapped(lambda item: _by_row(item, rows, len(shape), axis), arguments))
    elif not any(isinstance(item, Stacked) for item in items_in(arguments)):
        axes = _named_axes(value) if name in ALONG_AXES else []
        own = axis - len(shape) if name == "stack" else rows.axis - rows.tensor.ndim
        is_row_wise = name in ON_LAST_AXES or (axes and own not in axes)
        if is_row_wise and not (name == "gather" and not isinstance(source, Rows)):
            indexed = {"index": arguments["index"].as_index()} if name == "gather" else {}
            return _again(value, mapped(lambda item: _by_row(item, rows, 0, 0), arguments) | indexed)
    raise NotALoop(f"its {name} does not work row by row")


def _by_own_number(value: Value, rows: Rows, numbers: Numbers) -> Any:
    """`rows == expert`, or `rows[:, expert]`."""
    if rows.tensor.ndim != 2 or rows.axis != 0:
        raise NotALoop(f"its {value.call.name} takes a number that changes from iteration to iteration")
    own = numbers.on(rows.tensor.device)[rows.selection.owners.clamp(min=0)].unsqueeze(1)
    return rows.tensor == own if value.is_from("eq") else rows.tensor.gather(1, own % rows.tensor.shape[1]).squeeze(1)


def _gathered(name: str, arguments: dict[str, Any], rows: Rows) -> Any:
    source = arguments["weight" if name == "embedding" else "self"]
    indices: list[Any]
    if name == "index_select":
        rank = source.tensor.ndim - 1 if isinstance(source, Stacked) else source.ndim
        indices = [None] * (arguments["dim"] % rank) + [arguments["index"]]
    else:
        indices = [arguments["indices"]] if name == "embedding" else arguments["indices"]
    if isinstance(source, Rows) and source.axis == 0 and list(map(type, indices)) == [OwnPlaces, Rows]:
        return source.tensor[rows.selection.places(), indices[1].as_index()]
    if isinstance(source, Rows) or any(isinstance(index, Stacked | OwnPlaces) for index in indices):
        raise NotALoop("it selects among the rows that it has selected")
    if isinstance(source, Tensor) and len(indices) > 1 and all(isinstance(one, Rows) and one.digit for one in indices):
        # One index of rows, which a grouped product can gather by.
        flat = flat_index(indices, source.shape[: len(indices)])
        return source.flatten(0, len(indices) - 1)[flat.as_index()]
    plain = [index.as_index() if isinstance(index, Rows) else index for index in indices]
    if isinstance(source, Stacked):
        if plain[0] is None or rows.tensor.ndim > 1:
            raise NotALoop("it gathers columns of an expert's own tensor")
        return aten.index.Tensor(source.tensor, [rows.selection.owners.clamp(min=0), *plain])
    return aten.index.Tensor(source, plain)


def _operands_of(name: str, arguments: dict[str, Any]) -> tuple[Any, Any, Any]:
    """Returns `a`, `b` and the addend of `a @ b + addend`."""

    def transposed(item: Any) -> Any:
        if isinstance(item, Rows):
            return dataclasses.replace(item, tensor=item.tensor.mT, axis=1 - item.axis)
        return Stacked(item.tensor.mT) if isinstance(item, Stacked) else item.mT

    if name == "linear":
        return arguments["input"], transposed(arguments["weight"]), arguments["bias"]
    if name == "addmm" and arguments["alpha"] == arguments["beta"] == 1:
        return arguments["mat1"], arguments["mat2"], arguments["self"]
    if name in ("mm", "matmul"):
        return arguments["self"], arguments.get("mat2", arguments.get("other")), None
    axes = arguments.get("equation", "").replace(" ", "").replace("->", ",").split(",")
    if [len(set(one)) for one in axes] == [len(one) for one in axes] == [2, 2, 2]:
        left, right, result = axes
        if left[0] == result[0] and left[0] not in right and set(right) == {left[1], result[1]}:
            a, b = arguments["tensors"]
            return a, b if right[0] == left[1] else transposed(b), None
    raise NotALoop(f"its {name} is no plain product")


def _product(value: Value, arguments: dict[str, Any], rows: Rows) -> Any:
    a, b, addend = _operands_of(value.call.name, arguments)
    order, offsets = rows.selection.routing
    if isinstance(a, Rows) and isinstance(b, Tensor) and a.axis < a.tensor.ndim - 1 and b.ndim <= 2:
        result = a.tensor @ b
    elif isinstance(a, Rows) and isinstance(b, Stacked) and (a.tensor.ndim, a.axis, b.tensor.ndim) == (2, 0, 3):
        result = LINEAR(a.tensor, b.tensor.mT, offsets, order)
    elif isinstance(a, Stacked) and isinstance(b, Rows) and (b.tensor.ndim, b.axis, a.tensor.ndim) == (2, 1, 3):
        result = LINEAR(b.tensor.T, a.tensor, offsets, order).T
    else:
        raise NotALoop(f"its {value.call.name} is no product of rows and their expert's weights")
    return result if addend is None else result + _by_row(addend, rows, result.ndim, value.axis or 0)
