"""A pointwise ATen call as steps of a formula, with the roundings that PyTorch's own kernel makes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.ir import argument, aten, is_number, operation, tensor_argument, value
from kernelarc.compiler.patterns.formulas import Formula, cast, constant, formula
from kernelarc.compiler.patterns.places import Irregular

Operand = Formula | float  # a number is one that the host has
_NAMES = {
    **{name: name for name in ("add", "sub", "mul", "div", "neg", "abs", "maximum", "minimum", "floor_divide")},
    **{name: name for name in ("floor", "ceil", "round", "sign", "log2", "remainder", "copysign", "exp2")},
    **{"true_divide": "div", "max": "maximum", "min": "minimum", "sgn": "sign", "__floordiv__": "floor_divide"},
    **{spelling.format(name): name for name in ("and", "or", "xor") for spelling in ("__{}__", "bitwise_{}")},
    **{"bitwise_not": "not", "__lshift__": "left shift", "__rshift__": "right shift"},
    **{"bitwise_left_shift": "left shift", "bitwise_right_shift": "right shift"},
}
_UNARY = {"neg", "abs", "floor", "ceil", "round", "sign", "log2", "exp2", "not"}
_COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
_LOGICAL = {"logical_and": "and", "logical_or": "or", "logical_xor": "xor", "logical_not": "not"}
_USUAL_SETTINGS = (("alpha", 1), ("rounding_mode", None))
_KEEP_WHOLE = {"add", "sub", "mul", "neg", "abs", "maximum", "minimum", "cast"}


def _working(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


def _as(operand: Operand, dtype: torch.dtype) -> Formula:
    """Rounded to that type, and then in the type that arithmetic on it has."""
    rounded = cast(operand, dtype) if isinstance(operand, Formula) else constant(operand, dtype)
    return cast(rounded, _working(dtype))


def _is_whole(x: Formula) -> bool:
    if not x.dtype.is_floating_point or x.name in ("floor", "ceil", "round"):
        return True
    if x.name == "constant":
        return float(x.detail).is_integer()
    return x.name in _KEEP_WHOLE and all(map(_is_whole, x.operands))


def _exp2(exponent: Formula) -> Formula:
    return formula("power of two" if _is_whole(exponent) else "exp2", exponent)


def _arithmetic(name: str, node: Node, operands: list[Operand], on_gpu: bool) -> Formula:
    dtype = value(node).dtype
    working = _working(dtype)
    if len(operands) != (1 if name in _UNARY else 2) or (dtype == torch.bool and name in ("add", "mul")):
        raise Irregular
    divisor = operands[-1]
    if name == "div" and on_gpu and not isinstance(divisor, Formula) and divisor != 0:
        return formula("mul", _as(operands[0], dtype), constant(1 / divisor, working))
    steps = []
    for index, (given, operand) in enumerate(zip(node.args, operands, strict=True)):
        # A host's number is not rounded to 16 bits first. Nor, on a CPU, is a second factor that has no axes.
        is_second_scalar = index == 1 and isinstance(given, Node) and value(given).ndim == 0
        is_factor = not on_gpu and name in ("mul", "div") and is_second_scalar
        steps.append(_as(operand, working if is_factor or not isinstance(operand, Formula) else dtype))
    return _exp2(steps[0]) if name == "exp2" else formula(name, *steps)


def _clamped(node: Node, read: Callable[[Any], Operand]) -> Formula:
    dtype = value(node).dtype
    result = _as(read(node.args[0]), dtype)
    for side, name in (("min", "maximum"), ("max", "minimum")):
        if (bound := argument(node, side)) is not None:
            result = formula(name, result, _as(read(bound), dtype))
    return result


def _choice(node: Node) -> tuple[Any, Any, Any] | None:
    """Returns the condition, the value where it holds and the value elsewhere."""
    name = operation(node).removesuffix("_")
    if name == "where" and len(node.args) == 3:
        return node.args[0], node.args[1], node.args[2]
    if name == "masked_fill":
        return node.args[1], node.args[2], node.args[0]
    if name != "index_put" or argument(node, "accumulate") or len(argument(node, "indices")) != 1:
        return None
    [mask] = argument(node, "indices")
    values = argument(node, "values")
    is_mask = value(mask).dtype == torch.bool and value(mask).shape == value(node).shape
    return (mask, values, node.args[0]) if is_mask and value(values).numel() == 1 else None


def _unrounded(node: Node, read: Callable[[Any], Operand], on_gpu: bool) -> Formula:
    name = operation(node)
    dtype = value(node).dtype
    if choice := _choice(node):
        condition, *sides = map(read, choice)
        return formula("where", _as(condition, torch.bool), *(_as(side, dtype) for side in sides))
    if name in ("clamp", "clip", "clamp_min", "clamp_max"):
        return _clamped(node, read)
    if name in _COMPARISONS:
        common = torch.result_type(*(value(one) if isinstance(one, Node) else one for one in node.args))  # type: ignore[arg-type]
        return formula(name, *(_as(read(one), common) for one in node.args), dtype=torch.bool)
    if name in _LOGICAL:
        return formula(_LOGICAL[name], *(_as(read(one), torch.bool) for one in node.args))
    if name in ("isnan", "signbit"):
        x = _as(read(node.args[0]), value(tensor_argument(node, 0)).dtype)
        return formula("ne", x, x, dtype=torch.bool) if name == "isnan" else formula(name, x, dtype=torch.bool)
    if name == "reciprocal":
        return formula("div", constant(1.0, torch.float32), _as(read(node.args[0]), dtype))
    if name == "pow" and dtype.is_floating_point and _is_two(read(node.args[0])):
        return _exp2(_as(read(node.args[1]), dtype))
    if any(setting not in _USUAL_SETTINGS for setting in node.kwargs.items()):
        raise Irregular
    if name == "rsub" and len(node.args) == 2:
        minuend = read(node.args[1])
        minuend = _as(minuend, dtype if isinstance(minuend, Formula) else _working(dtype))
        return formula("sub", minuend, _as(read(node.args[0]), dtype))
    is_reduction = node.target in (aten.max.dim, aten.min.dim, aten.max.default, aten.min.default)
    if name not in _NAMES or is_reduction:
        raise Irregular
    return _arithmetic(_NAMES[name], node, list(map(read, node.args)), on_gpu)


def _is_two(operand: Operand) -> bool:
    return (operand.name, operand.detail) == ("constant", 2) if isinstance(operand, Formula) else operand == 2


def pointwise(node: Node, read: Callable[[Node], Operand], on_gpu: bool) -> Formula:
    """`read` gives an operand's element. Raises Irregular if it is no such call."""

    def operand(item: Any) -> Operand:
        if not (is_number(item) or isinstance(item, Node)):
            raise Irregular
        return read(item) if isinstance(item, Node) else item

    return cast(_unrounded(node, operand, on_gpu), value(node).dtype)


def count_below(x: Formula, bounds: list[float], bounds_dtype: torch.dtype, or_equal: bool) -> Formula:
    """Returns what `bucketize` does, where NaN lies above all bounds."""
    common = torch.promote_types(x.dtype, bounds_dtype)
    name = "lt" if or_equal else "le"
    above = [formula("not", formula(name, _as(x, common), _as(bound, common), dtype=torch.bool)) for bound in bounds]
    return functools.reduce(functools.partial(formula, "add"), [cast(one, torch.int32) for one in above])


def looked_up(index: Formula, table: list[float], dtype: torch.dtype) -> Formula:
    """Returns `table[index]`, where a negative index counts from the end."""
    index = cast(index, torch.int32)
    is_negative = formula("lt", index, constant(0, torch.int32), dtype=torch.bool)
    index = formula("where", is_negative, formula("add", index, constant(len(table), torch.int32)), index)
    result = _as(table[0], dtype)
    for at, entry in enumerate(table[1:], 1):
        is_there = formula("eq", index, constant(at, torch.int32), dtype=torch.bool)
        result = formula("where", is_there, _as(entry, dtype), result)
    return cast(result, dtype)


def first_least(choices: list[Formula]) -> Formula:
    """Returns what `argmin` does, where NaN lies below all numbers."""
    least, *others = (_as(choice, choice.dtype) for choice in choices)
    index = constant(0, torch.int32)
    for at, choice in enumerate(others, 1):
        is_nan = formula("ne", least, least, dtype=torch.bool)
        stays = formula("or", is_nan, formula("le", least, choice, dtype=torch.bool))
        index = formula("where", stays, index, constant(at, torch.int32))
        least = formula("where", stays, least, choice)
    return index
