"""One normal form for a sum of products: its factors, each with an index for each of its axes.

    (C[:, :, None] * B.repeat_interleave(4, 2)[:, None].float()).sum(-1)      is      sum over n of C[b, i, (g, r), n]
    einsum("bihn,bjhn->bijh", C, B.repeat_interleave(4, 2).float())                          times B[b, j, g, n]

Views, repeats, padding with zeros and widening casts are read through, so a factor is as small as it ever was.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.ir import argument, aten, has_fixed_sizes, is_tensor, operation, tensor_argument, value
from kernelarc.compiler.patterns.labels import Labelled, is_cast, is_contraction, is_view, keeps_order, labelled
from kernelarc.compiler.patterns.products import DTYPES
from kernelarc.compiler.patterns.steps import shaped
from kernelarc.compiler.program import Program


@dataclass(eq=False)
class Index:
    size: int
    parts: tuple["Index", ...] = ()  # from the outer one, once a reshape or a repeat has split it


Axes = tuple[tuple[Index, ...], ...]  # for each axis of a tensor, its indices from the outermost. None if its size is 1


class Factor(NamedTuple):
    node: Node
    axes: Axes
    pads: tuple[tuple[int, int, int], ...] = ()  # axes of the node, with the zeros that go before and after

    @property
    def indices(self) -> list[Index]:
        return flat(self.axes)


class Contraction(NamedTuple):
    factors: list[Factor]
    summed: Axes


Opens = Callable[[Node, Axes], list[Factor] | None]  # reads further calls as products


def flat(axes: Iterable[Iterable[Index]]) -> list[Index]:
    """Returns the indices that have not been split."""
    return [part for axis in axes for index in axis for part in (flat([index.parts]) if index.parts else [index])]


def size_of(indices: Iterable[Index]) -> int:
    return math.prod(index.size for index in indices)


def fresh_axes(node: Node) -> Axes:
    return tuple((Index(size),) if size > 1 else () for size in value(node).shape)


def _regrouped(axes: Axes, shape: Sequence[int]) -> Axes | None:
    """Returns the same indices in the same order, as the axes of another shape."""
    waiting = flat(axes)[::-1]
    found = []
    for size in shape:
        axis: list[Index] = []
        while (room := size // size_of(axis)) > 1:
            index = waiting.pop()
            if room % index.size == 0:
                axis.append(index)
            elif index.size % room == 0:
                index.parts = (Index(room), Index(index.size // room))
                waiting += index.parts[::-1]
            else:
                return None
        found.append(tuple(axis))
    return tuple(found)


def operand_axes(call: Labelled, axes: Axes) -> tuple[list[Factor], Axes]:
    """From the axes of a call's result, returns its operands and the axes that it sums."""
    summed = {label: (Index(size),) for label, size in call.summed.items()}
    known = dict(zip(call.result, axes, strict=True)) | summed
    found = []
    for operand, labels in call.operands:
        pairs = zip(labels, value(operand).shape, strict=True)
        found.append(Factor(operand, tuple(known[label] if size > 1 else () for label, size in pairs)))
    return found, tuple(summed.values())


def _before_repeats(node: Node, axes: Axes) -> Axes | None:
    source = value(tensor_argument(node, 0)).shape
    added = len(axes) - len(source)
    if added < 0 or (operation(node) == "repeat_interleave" and argument(node, "dim") is None):
        return None
    is_inner = operation(node) != "repeat_interleave"
    found = []
    for axis, size in zip(axes[added:], source, strict=True):
        repeats = size_of(axis) // size
        if not (halves := _regrouped((axis,), (repeats, size) if is_inner else (size, repeats))):
            return None
        found.append(halves[is_inner])
    return tuple(found)


def _widens(node: Node) -> bool:
    return is_cast(node) and value(node).dtype == torch.float32 and value(tensor_argument(node, 0)).dtype in DTYPES


def origin(node: Node, axes: Axes) -> Factor:
    """Returns what it is a view, a repetition or a wider copy of."""
    while is_tensor(node) and has_fixed_sizes(node) and value(node).numel():
        before: Axes | None = None
        if keeps_order(node):
            before = _regrouped(axes, value(tensor_argument(node, 0)).shape)
        elif (is_view(node) or _widens(node)) and (call := labelled(node)):
            before = operand_axes(call, axes)[0][0].axes
        elif node.target in (aten.repeat.default, aten.tile.default, aten.repeat_interleave.self_int):
            before = _before_repeats(node, axes)
        if before is None:
            break
        node = tensor_argument(node, 0)
        axes = before
    return Factor(node, axes)


def _unpadded(node: Node, axes: Axes, opens: Opens) -> list[Factor] | None:
    """Zeros along one axis of a product are zeros along that axis of each factor."""
    widths = argument(node, "pad")
    places = {place // 2 for place, width in enumerate(widths) if width}
    if (
        len(places) != 1
        or min(widths) < 0
        or argument(node, "value")
        or argument(node, "mode") not in (None, "constant")
    ):
        return None
    [place] = places
    axis = len(axes) - 1 - place
    source = tensor_argument(node, 0)
    own = Index(value(source).shape[axis])
    found = []
    for factor in factors_of(source, (*axes[:axis], (own,), *axes[axis + 1 :]), opens) if own.size > 1 else ():
        if type(factor) is not Factor or own.parts or (own in factor.indices and (own,) not in factor.axes):
            return None
        if (own,) in factor.axes:
            at = factor.axes.index((own,))
            pads = (*factor.pads, (at, widths[2 * place], widths[2 * place + 1]))
            found.append(Factor(factor.node, (*factor.axes[:at], axes[axis], *factor.axes[at + 1 :]), pads))
        else:
            found.append(factor)
    is_padded = any(set(flat([axes[axis]])) <= set(factor.indices) for factor in found)
    return found if is_padded else None


def multiplied(node: Node, axes: Axes, opens: Opens) -> list[Factor] | None:
    """Returns the factors of a call that only multiplies tensors of floats."""
    is_product = node.target is aten.mul.Tensor or is_contraction(node)
    if not (is_product and (call := labelled(node))) or call.summed:
        return None
    if node.target is aten.mul.Tensor and len(call.operands) < 2:
        return None
    if not all(value(operand).ndim for operand, _ in call.operands):  # a number may be on the host
        return None
    return [found for one in operand_axes(call, axes)[0] for found in factors_of(one.node, one.axes, opens)]


def broadcasts(factors: Sequence[Factor], axes: Axes) -> bool:
    """Whether at most one of them has all those indices, so that their product is better left unformed."""
    return sum(set(factor.indices) >= set(flat(axes)) for factor in factors) <= 1


def broadcast_products(dtype: torch.dtype) -> Opens:
    """Reads products that were rounded to that type, and to no narrower one."""

    def opens(node: Node, axes: Axes) -> list[Factor] | None:
        found = multiplied(node, axes, opens) if value(node).dtype == dtype else None
        return found if found and broadcasts(found, axes) and are_floats(found) else None

    return opens


def are_floats(factors: Iterable[Factor]) -> bool:
    return all(value(factor.node).dtype in DTYPES for factor in factors)


def factors_of(node: Node, axes: Axes, opens: Opens) -> list[Factor]:
    whole = origin(node, axes)
    if not has_fixed_sizes(whole.node):
        return [whole]
    is_padded = operation(whole.node) in ("pad", "constant_pad_nd")
    found = _unpadded(whole.node, whole.axes, opens) if is_padded else opens(whole.node, whole.axes)
    return found or [whole]


def as_contraction(node: Node, axes: Axes, opens: Opens) -> Contraction | None:
    if not (is_contraction(node) and (call := labelled(node))):
        return None
    given, summed = operand_axes(call, axes)
    if any(value(one.node).dtype != value(node).dtype for one in given):
        return None
    return Contraction([found for one in given for found in factors_of(one.node, one.axes, opens)], summed)


def arranged(program: Program, factor: Factor, axes: Sequence[Sequence[Index]]) -> Node:
    """Returns it with those axes, of size 1 where it lacks the indices. It is a copy only if it must be."""
    node = factor.node
    for axis, before, after in factor.pads:
        widths = [0, 0] * (value(node).ndim - 1 - axis) + [before, after]
        node = program.call(aten.constant_pad_nd.default, node, widths)
    own = factor.indices
    order = [own.index(index) for index in flat(axes) if index in own]
    shape = [size_of(index for index in flat([axis]) if index in own) for axis in axes]
    if order != sorted(order):
        node = program.permuted(shaped(program, node, [index.size for index in own]), order)
    return shaped(program, node, shape)


def expanded(program: Program, factor: Factor, axes: Axes) -> Node:
    """Returns it with those axes, repeated along the indices that it lacks."""
    if len(factor.indices) == len(every := flat(axes)):
        return arranged(program, factor, axes)
    node = arranged(program, factor, [[index] for index in every])
    node = program.call(aten.expand.default, node, [index.size for index in every])
    return shaped(program, node, [size_of(axis) for axis in axes])
