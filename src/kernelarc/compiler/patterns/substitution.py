"""Finds forward substitution, written as a loop over the rows of a batch of matrices.

for i in range(1, size):
    a[..., i, :i] = a[..., i, :i] + (a[..., i, :i, None] * a[..., :i, :i]).sum(-2)
"""

import torch
from torch.fx import Node

from kernelarc.compiler.ir import (
    STATE,
    argument,
    aten,
    has_fixed_sizes,
    operation,
    pinned,
    tensor_argument,
    updated,
    value,
)
from kernelarc.compiler.patterns.contractions import (
    Axes,
    Factor,
    Index,
    as_contraction,
    factors_of,
    flat,
    fresh_axes,
    multiplied,
    operand_axes,
    origin,
)
from kernelarc.compiler.patterns.labels import labelled

_Region = tuple[int, dict[Index, int]]  # its offset in a dense tensor, and the stride of each index
_VIEWS = ("select", "slice", "unsqueeze", "squeeze", "permute")


def _opens(node: Node, axes: Axes) -> list[Factor] | None:
    return multiplied(node, axes, _opens) if value(node).dtype == torch.float32 else None


def _view_of(node: Node, whole: Node) -> torch.Tensor | None:
    """Returns the same view of a dense tensor, if it is a view of `whole` or a copy of one."""
    if node is whole or (whole.target is pinned and node is whole.args[0]):
        return torch.empty(value(whole).shape, device="meta")
    if operation(node) not in (*_VIEWS, "clone", "contiguous") or not has_fixed_sizes(node):
        return None
    source = _view_of(tensor_argument(node, 0), whole)
    if source is None or operation(node) not in _VIEWS:
        return source
    view: torch.Tensor = node.target(source, *node.args[1:], **node.kwargs)  # type: ignore[operator]
    return view


def _region(part: Factor, whole: Node) -> _Region | None:
    view = _view_of(part.node, whole)
    if view is None or part.pads:
        return None
    strides = {}
    for axis, stride in zip(part.axes, view.stride(), strict=True):
        for index in reversed(flat([axis])):
            strides[index] = stride
            stride *= index.size
    return int(view.storage_offset()), strides


def _is_row_update(version: Node, row: int) -> bool:
    previous = tensor_argument(version, 0)
    write = tensor_argument(version, 1)
    if write.target is not aten.copy_.default:
        return False
    target = tensor_argument(write, 0)
    axes = fresh_axes(target)
    *batch, size, _ = value(previous).shape
    wanted = torch.empty(value(previous).shape, device="meta")[..., row, :row]
    view = _view_of(target, previous)
    if view is None or not value(write.args[1]).shape == view.shape == wanted.shape:  # type: ignore[arg-type]
        return False
    written = _region(Factor(target, axes), previous)
    total = origin(tensor_argument(write, 1), axes)
    call = labelled(total.node)
    if (view.stride(), view.storage_offset()) != (wanted.stride(), wanted.storage_offset()) or not (call and written):
        return False
    if total.node.target is not aten.add.Tensor or argument(total.node, "alpha") != 1 or len(call.operands) != 2:
        return False
    addends = [origin(one.node, one.axes) for one in operand_axes(call, total.axes)[0]]
    gains = [one for one in addends if _region(one, previous) != written]
    if len(gains) != 1 or value(gains[0].node).dtype != torch.float32:
        return False
    product = as_contraction(gains[0].node, gains[0].axes, _opens)
    factors = product.factors if product else factors_of(gains[0].node, gains[0].axes, _opens)
    terms = flat(product.summed) if product else []
    if [index.size for index in terms] != [row] * (row > 1):
        return False
    members = {index: written[1][index] for index in flat(axes[: len(batch)]) if index in written[1]}
    own_row = (row * size, members | dict.fromkeys(terms, 1))
    earlier_rows = (0, written[1] | dict.fromkeys(terms, size))
    return [_region(factor, previous) for factor in factors] in ([own_row, earlier_rows], [earlier_rows, own_row])


def _next_version(node: Node) -> Node | None:
    return next((user for user in node.users if user.target is updated and user.args[0] is node), None)


def substituted(matrices: Node) -> Node | None:
    """Returns the version of these square matrices that such a loop leaves, if that is their last."""
    version: Node | None = matrices
    for row in range(1, value(matrices).shape[-1]):
        version = version and _next_version(version)
        if not version or version.meta.get(STATE) or not _is_row_update(version, row):
            return None
    return None if version is None or _next_version(version) else version
