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
    is_tensor,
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


def _writes_row(version: Node, row: int) -> bool:
    """Whether its write goes to the first `row` entries of that row, and to nothing else."""
    previous = tensor_argument(version, 0)
    write = tensor_argument(version, 1)
    if write.target not in (aten.copy_.default, aten.add_.Tensor) or not is_tensor(write.args[1]):
        return False
    view = _view_of(tensor_argument(write, 0), previous)
    wanted = torch.empty(value(previous).shape, device="meta")[..., row, :row]
    if view is None or not value(tensor_argument(write, 1)).shape == view.shape == wanted.shape:
        return False
    return (view.stride(), view.storage_offset()) == (wanted.stride(), wanted.storage_offset())


def _gains(version: Node, axes: Axes, written: _Region | None) -> list[Factor] | None:
    """Returns what its write adds to the entries that it overwrites. That is nothing if it copies them."""
    previous = tensor_argument(version, 0)
    write = tensor_argument(version, 1)
    total = origin(tensor_argument(write, 1), axes)
    if write.target is aten.add_.Tensor:
        return [total] if argument(write, "alpha") == 1 else None
    if _region(total, previous) == written:
        return []
    call = labelled(total.node)
    if not call or total.node.target is not aten.add.Tensor or argument(total.node, "alpha") != 1:
        return None
    addends = [origin(one.node, one.axes) for one in operand_axes(call, total.axes)[0]]
    gains = [one for one in addends if _region(one, previous) != written]
    return gains if len(addends) == 2 and len(gains) == 1 else None


def _products_added(version: Node, row: int) -> int | None:
    """Returns 1 if it adds the row's product with the rows above, 0 if it changes nothing, and else None."""
    if version.meta.get(STATE) or not _writes_row(version, row):
        return None
    previous = tensor_argument(version, 0)
    target = tensor_argument(tensor_argument(version, 1), 0)
    axes = fresh_axes(target)
    written = _region(Factor(target, axes), previous)
    gains = _gains(version, axes, written)
    if not (gains and written) or value(gains[0].node).dtype != torch.float32:
        return 0 if gains == [] else None
    product = as_contraction(gains[0].node, gains[0].axes, _opens)
    factors = product.factors if product else factors_of(gains[0].node, gains[0].axes, _opens)
    terms = flat(product.summed) if product else []
    if [index.size for index in terms] != [row] * (row > 1):
        return None
    size = value(previous).shape[-1]
    members = {index: written[1][index] for index in flat(axes[:-1]) if index in written[1]}
    own_row = (row * size, members | dict.fromkeys(terms, 1))
    rows_above = (0, written[1] | dict.fromkeys(terms, size))
    regions = [_region(factor, previous) for factor in factors]
    return 1 if regions in ([own_row, rows_above], [rows_above, own_row]) else None


def _next_version(node: Node) -> Node | None:
    return next((user for user in node.users if user.target is updated and user.args[0] is node), None)


def substituted(matrices: Node) -> Node | None:
    """Returns the version of these square matrices that such a loop leaves, if that is their last."""
    version = matrices
    for row in range(1, value(matrices).shape[-1]):
        following = _next_version(version)
        if not following or _products_added(following, row) != 1:
            return None
        version = following
        if (copied := _next_version(version)) and _products_added(copied, row) == 0:  # as `+=` ends
            version = copied
    return None if _next_version(version) else version
