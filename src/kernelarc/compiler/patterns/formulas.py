"""One element of a product's operand, as a formula of other tensors' elements. Each rounding is a step of its own."""

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from kernelarc.compiler.ir import value
from kernelarc.compiler.patterns.places import ROWS, TERMS, Digit, Irregular, Place, require_view

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)  # by their codes


class Load(NamedTuple):
    node: Node
    place: Place


@dataclass(frozen=True, eq=False)
class Formula:
    """Equal formulas are one object, if `formula` has made them. Beside the `OPERATIONS`, a `name` may be:

    "load", "codes"  its detail is a `Load`. The second gives the FP4 codes in the bytes there, the low one first
    "constant"       its detail is the number
    "largest"        of its operand's magnitudes, in blocks. Its detail is their axis and their size along it
    "pick"           its first operand at even terms, and its second at odd ones
    "each"           one operand for each member of the batch
    "variable"       stands for any value of its type
    "cast", "bits"   its operand's number, or its bits, as another type
    """

    name: str
    operands: tuple["Formula", ...]
    dtype: torch.dtype
    detail: Any = None


def _nearest_e2m1(x: Tensor) -> Tensor:
    x = x.clamp(-6, 6)
    unit = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return (x / unit).round() * unit


OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "neg", "abs", "maximum", "minimum")},
    **{name: getattr(torch, name) for name in ("gt", "ge", "lt", "le", "eq", "ne", "where", "floor_divide")},
    **{name: getattr(torch, name) for name in ("floor", "ceil", "round", "sign", "signbit", "log2", "remainder")},
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "left shift": operator.lshift,
    "right shift": operator.rshift,
    "power of two": torch.exp2,  # of a whole number
    "exp2": torch.exp2,
    "copysign": torch.copysign,
    "fp4": lambda number: number,  # says that it is an e2m1 number
    "nearest e2m1": _nearest_e2m1,
    "e2m1": lambda codes: torch.tensor(E2M1, device=codes.device)[codes.long()],
}
_MADE: weakref.WeakValueDictionary[Any, Formula] = weakref.WeakValueDictionary()


def formula(name: str, *operands: Formula, dtype: torch.dtype | None = None, detail: Any = None) -> Formula:
    """Its type is by default that of its last operand."""
    dtype = dtype or operands[-1].dtype
    key = (name, operands, dtype, repr(detail) if name == "constant" else detail)  # -0.0 is not 0.0
    return _MADE.setdefault(key, Formula(name, operands, dtype, detail))


def load(node: Node, place: Place) -> Formula:
    """Raises Irregular if no view gives those elements. Packed FP4 numbers are bytes."""
    require_view(place, value(node).numel())
    dtype = value(node).dtype
    return formula("load", dtype=torch.uint8 if dtype == torch.float4_e2m1fn_x2 else dtype, detail=Load(node, place))


def constant(number: float, dtype: torch.dtype) -> Formula:
    exact = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else torch.int64, device="cpu")
    return formula("constant", dtype=dtype, detail=exact.to(dtype).item())


def cast(x: Formula, dtype: torch.dtype) -> Formula:
    if x.name == "cast" and widens(x):
        x = x.operands[0]
    if x.dtype == dtype:
        return x
    return constant(x.detail, dtype) if x.name == "constant" else formula("cast", x, dtype=dtype)


def widens(x: Formula) -> bool:
    """Whether it is a cast that changes no float."""
    if x.name != "cast" or not (x.dtype.is_floating_point and x.operands[0].dtype.is_floating_point):
        return False
    before = x.operands[0].dtype
    return x.dtype.itemsize > before.itemsize and (before, x.dtype) != (torch.float8_e8m0fnu, torch.float16)


def in_order(*results: Formula, known: Iterable[Formula] = ()) -> list[Formula]:
    """Returns all their steps, each after its operands. Those that are `known` are not looked into."""
    known = set(known)
    done: dict[Formula, None] = {}
    waiting = list(reversed(results))
    while waiting:
        step = waiting[-1]
        missing = [] if step in known else [operand for operand in step.operands if operand not in done]
        if missing:
            waiting += reversed(missing)
        else:
            done[waiting.pop()] = None
    return list(done)


def loads_in(*results: Formula) -> list[Formula]:
    return [step for step in in_order(*results) if isinstance(step.detail, Load)]


def rewritten(result: Formula, replacements: Mapping[Formula, Formula]) -> Formula:
    found = dict(replacements)
    for step in in_order(result, known=replacements):
        if step not in found:
            found[step] = formula(
                step.name, *map(found.__getitem__, step.operands), dtype=step.dtype, detail=step.detail
            )
    return found[result]


def outline(result: Formula) -> Formula:
    """Returns what it has in common with the same formula at other offsets."""
    moved = {
        step: formula(step.name, dtype=step.dtype, detail=Load(step.detail.node, step.detail.place._replace(offset=0)))
        for step in loads_in(result)
    }
    return rewritten(result, moved)


def joined(parts: Sequence[Formula], axis: int) -> Formula:
    """Returns one formula that is each of the parts in turn along an axis. Raises Irregular if there is none."""
    loads = list(map(loads_in, parts))
    if len(set(map(len, loads))) > 1:
        raise Irregular
    for part, own in zip(parts[1:], loads[1:], strict=True):
        if rewritten(parts[0], dict(zip(loads[0], own, strict=True))) is not part:
            raise Irregular
    replacements = {}
    for first, *others in zip(*loads, strict=True):
        node, place = first.detail
        step = others[0].detail.place.offset - place.offset if others else 0
        for index, other in zip(itertools.count(1), others):
            if step < 0 or (other.name, other.detail) != (first.name, Load(node, place.plus((), index * step))):
                raise Irregular
        place = place.plus([Digit(axis, 1, len(parts), step)])
        require_view(place, value(node).numel())
        replacements[first] = formula(first.name, dtype=first.dtype, detail=Load(node, place))
    return rewritten(parts[0], replacements)


def shared_by(result: Formula) -> tuple[int, int]:
    """Returns how many rows and how many terms have one value of it. Zero stands for all."""
    found: dict[Formula, dict[int, int]] = {}
    for step in in_order(result):
        if isinstance(step.detail, Load):
            units = {axis: step.detail.place.unit(axis) for axis in (ROWS, TERMS)}
        else:
            units = {axis: math.gcd(*(found[one][axis] for one in step.operands)) for axis in (ROWS, TERMS)}
        if step.name in ("codes", "pick"):
            units[TERMS] = 1
        elif step.name == "largest":
            axis, size = step.detail
            units[axis] = size
        found[step] = units
    return found[result][ROWS], found[result][TERMS]


def evaluate(results: Sequence[Formula], known: Mapping[Formula, Tensor], is_odd: bool = False) -> list[Tensor]:
    """Computes them by PyTorch's operators, from loads or other steps that are `known`.

    Those have the operand's shape. If they have a "pick", they are all at even terms, or all at odd ones.
    """
    values = dict(known)
    device = next((tensor.device for tensor in known.values()), torch.device("cpu"))
    for step in in_order(*results, known=known):
        if step not in values:
            values[step] = _step(step, [values[operand] for operand in step.operands], device, is_odd)
    return [values[result] for result in results]


def _step(step: Formula, operands: list[Tensor], device: torch.device, is_odd: bool) -> Tensor:
    if step.name == "constant":
        return torch.tensor([step.detail], dtype=step.dtype, device=device)
    if step.name == "cast":
        return operands[0].to(step.dtype)
    if step.name == "bits":
        return operands[0].view(step.dtype)
    if step.name == "pick":
        return operands[is_odd]
    if step.name == "largest":
        axis, size = step.detail
        blocks: Tensor = operands[0].abs().unflatten(axis, (-1, size or operands[0].shape[axis]))
        return blocks.amax(axis + 1, keepdim=True).expand_as(blocks).flatten(axis, axis + 1)
    return OPERATIONS[step.name](*operands)


def product_of(factors: Sequence[Formula]) -> Formula:
    """Returns it in FP32."""
    widened = [cast(factor, torch.float32) for factor in factors] or [constant(1.0, torch.float32)]
    return functools.reduce(functools.partial(formula, "mul"), widened)
