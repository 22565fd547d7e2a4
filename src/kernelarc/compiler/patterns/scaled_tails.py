"""What lies around a product of quantised operands: the scales of a call, and the FP32 steps before it is rounded."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.ir import aten, is_number, is_tensor, operation, sole_user, tensor_argument, value
from kernelarc.compiler.patterns.formulas import Formula, constant
from kernelarc.compiler.patterns.places import ROWS, TERMS, Digit, Irregular, Place, whole
from kernelarc.compiler.patterns.products import DTYPES, Product
from kernelarc.compiler.patterns.quantised import reciprocal
from kernelarc.kernels.quantised.quantiser import Spread

_SIDE = 128  # of the library's blocks
Read = Callable[[Node, Place], Formula]


class Tail(NamedTuple):
    """`last` is `(a @ b * row_scales * column_scales + bias).to(dtype) + addend`."""

    last: Node
    row_scales: tuple[Formula, ...] = ()  # at the places of `a`
    column_scales: tuple[Formula, ...] = ()  # and of `b`
    bias: Node | None = None
    addend: Node | None = None  # only if it is the product's own, and no vector


def _vector(node: Node, n: int) -> Node | None:
    """Returns a bias as [N], from before it was widened."""
    while operation(node) in ("unsqueeze", "reshape") or (node.target is aten.to.dtype and _is_widened(node)):
        if value(node).shape[-1:] != (n,):
            return None
        node = tensor_argument(node, 0)
    return node if value(node).shape == (n,) and value(node).dtype in DTYPES else None


def _is_widened(cast: Node) -> bool:
    return value(cast).dtype == torch.float32 and value(tensor_argument(cast, 0)).dtype in DTYPES


def _keeps_columns(node: Node) -> bool:
    return operation(node) == "reshape" and value(node).shape[-1] == value(tensor_argument(node, 0)).shape[-1]


def _with_scale(tail: Tail, step: Node, scale: Node, read: Read, places: Sequence[Place]) -> Tail:
    """Raises Irregular unless it varies only with the row, or only with the column."""
    members, m, _ = places[0].extents
    n = places[1].extents[1]
    shape = value(scale).shape
    if value(scale).dtype not in DTYPES:
        raise Irregular
    in_scale = whole((members, m, n)).in_broadcast(value(step).shape, shape)
    if in_scale.unit(ROWS) and in_scale.unit(TERMS):
        if operation(scale) != "mul" or value(scale).dtype != torch.float32 or not all(map(is_tensor, scale.args)):
            raise Irregular
        for factor in scale.args:
            tail = _with_scale(tail, step, factor, read, places)  # type: ignore[arg-type]
        return tail
    side = int(in_scale.unit(TERMS) > 0)
    digits = [digit._replace(axis=min(digit.axis, ROWS)) for digit in in_scale.digits]
    found = read(scale, Place(places[side].extents).plus(digits))
    found = reciprocal(found) if operation(step) == "div" else found
    if side:
        return tail._replace(column_scales=(*tail.column_scales, found))
    return tail._replace(row_scales=(*tail.row_scales, found))


def _with_step(tail: Tail, step: Node, read: Read, places: Sequence[Place]) -> Tail:
    """Raises Irregular if no kernel does that before it rounds."""
    if _keeps_columns(step) or (step.target is aten.to.dtype and value(step).dtype in DTYPES):
        return tail._replace(last=step)
    name = operation(step)
    if name not in ("add", "mul", "div") or step.kwargs or len(step.args) != 2 or tail.bias is not None:
        raise Irregular
    own, other = step.args if step.args[0] is tail.last or name == "div" else step.args[::-1]
    is_alike = (value(step).shape, value(step).dtype) == (value(tail.last).shape, torch.float32)
    if own is not tail.last or other is own or not is_alike:
        raise Irregular
    if name == "add":
        bias = _vector(other, value(step).shape[-1]) if is_tensor(other) else None  # type: ignore[arg-type]
        if bias is None:
            raise Irregular
        return tail._replace(last=step, bias=bias)
    if isinstance(other, Node) and is_tensor(other):
        return _with_scale(tail, step, other, read, places)._replace(last=step)
    if not is_number(other):
        raise Irregular
    factor = constant(float(other), torch.float32)  # type: ignore[arg-type]
    return tail._replace(last=step, row_scales=(*tail.row_scales, reciprocal(factor) if name == "div" else factor))


def tail_of(product: Product, read: Read, places: Sequence[Place]) -> Tail:
    bias = product.addend and _vector(product.addend, product.sizes[1])
    if product.addend and not bias:
        return Tail(product.node, addend=product.addend)
    tail = Tail(product.node, bias=bias)
    while value(tail.last).dtype == torch.float32 and (step := sole_user(tail.last)) and is_tensor(step):
        try:
            tail = _with_step(tail, step, read, places)
        except Irregular:
            break
    return tail


def factor_after(result: Node) -> tuple[Node, Node] | None:
    """Returns the call that multiplies a 16-bit result by an FP32 tensor that has no axes, and that tensor."""
    while (step := sole_user(result)) and _keeps_columns(step):
        result = step
    if step is None or step.target is not aten.mul.Tensor or value(result).itemsize != 2:
        return None
    others = [operand for operand in step.all_input_nodes if operand is not result and is_tensor(operand)]
    return (
        (step, others[0]) if others and (value(others[0]).ndim, value(others[0]).dtype) == (0, torch.float32) else None
    )


def scales_of_call(product: Product, places: Sequence[Place]) -> list[tuple[Spread, Place]] | None:
    """Returns for each operand of `_scaled_mm` how its FP32 scales are spread, and their place."""
    found = []
    for side, (scales, place) in enumerate(zip(product.scales or (), places, strict=True)):
        _, rows, k = place.extents
        shape = value(scales).shape if value(scales).numel() > 1 else (1, 1)
        if value(scales).dtype != torch.float32 or len(shape) != 2:
            return None
        down, across = shape[::-1] if side else shape
        shared_rows = {-(-rows // _SIDE): _SIDE, rows: 1, 1: 0}.get(down)
        shared_terms = {-(-k // _SIDE): _SIDE, 1: 0}.get(across)
        if shared_rows is None or shared_terms is None:
            return None
        row_step, term_step = (1, down) if side else (across, 1)
        digits = [Digit(ROWS, shared_rows or 1, down, row_step), Digit(TERMS, shared_terms or 1, across, term_step)]
        found.append((Spread(shared_rows, shared_terms), Place(place.extents).plus(digits)))
    return found
