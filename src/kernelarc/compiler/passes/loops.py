"""Turns a loop over a batch, which a trace has unrolled, back into calls on the whole batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.effects import aliased_operands, is_mutation, is_unknown, written_by
from kernelarc.compiler.ir import (
    RETURNED_VIEW,
    STATE,
    argument,
    aten,
    has_fixed_sizes,
    is_tensor,
    operation,
    pinned,
    sole_user,
    tensor_argument,
    updated,
    value,
)
from kernelarc.compiler.patterns.formula_reader import KEEP_ORDER
from kernelarc.compiler.patterns.products import Product, as_product
from kernelarc.compiler.patterns.steps import shaped
from kernelarc.compiler.program import Program

_BUFFERS = ("empty", "zeros", "full", "new_empty", "empty_like")
_WRITES = ("copy_", "index_put_", "masked_fill_")
_FEWEST_FORWARDED = 8  # rows, which make a loop


def _filled(buffer: Node) -> tuple[Node, int, list[Node]] | None:
    """Returns its last version, an axis and the values, if it is filled a slice at a time before it is read."""
    version = sole_user(buffer)
    if version is None or version.target is not pinned:
        return None
    values: dict[int, Node] = {}
    axis = 0
    while not values or len(values) < value(buffer).shape[axis]:
        later = next((user for user in version.users if user.target is updated), None)
        write = later and tensor_argument(later, 1)
        if not (later and write and write.target is aten.copy_.default and sole_user(write)):
            return None
        row = tensor_argument(write, 0)
        if row.target is not aten.select.int or set(version.users) != {later, row} or not sole_user(row):
            return None
        if values and axis != argument(row, "dim") % value(buffer).ndim:
            return None
        axis = argument(row, "dim") % value(buffer).ndim
        source = tensor_argument(write, 1)
        if value(source).shape != value(row).shape:
            return None
        values[argument(row, "index") % value(buffer).shape[axis]] = source
        version = later
    is_written_again = any(user.target is updated for user in version.users)
    return None if is_written_again else (version, axis, [values[index] for index in sorted(values)])


def _overwritten(program: Program, buffer: Node) -> Node | None:
    """If one copy fills it before it is read, what is copied takes its place, and is returned."""
    pin = sole_user(buffer)
    version = pin and next((user for user in pin.users if user.target is updated), None)
    if not (pin and version and pin.target is pinned and len(pin.users) == 2):
        return None
    write = tensor_argument(version, 1)
    if write.target is not aten.copy_.default or any(user.target is updated for user in version.users):
        return None
    view = tensor_argument(write, 0)
    source = tensor_argument(write, 1)
    if view.target is not aten.permute.default or not sole_user(view) or value(view).shape != value(source).shape:
        return None
    whole = tensor_argument(view, 0)
    while operation(whole) == "slice" and sole_user(whole) and value(whole).shape == value(buffer).shape:
        whole = tensor_argument(whole, 0)
    if whole is not pin:
        return None
    order = argument(view, "dims")
    with program.before(version):
        source = program.cast(source, value(buffer).dtype)
        version.replace_all_uses_with(program.permuted(source, [order.index(axis) for axis in sorted(order)]))
    return source


def stack_buffers(program: Program) -> None:
    """`out[index] = value` for each index becomes `torch.stack`, and a buffer that one copy fills goes."""
    copied = []
    for buffer in [node for node in program.nodes if operation(node) in _BUFFERS and has_fixed_sizes(node)]:
        if found := _filled(buffer):
            version, axis, values = found
            with program.before(version):
                values = [program.cast(one, value(buffer).dtype) for one in values]
                version.replace_all_uses_with(program.call(aten.stack.default, values, axis))
        elif source := _overwritten(program, buffer):
            copied.append(source)
    drop_unread_buffers(program)
    for source in copied:
        _skip_views(program, source)


def _just_written(row: Node) -> Node | None:
    """Returns what was copied to this slice of a buffer, if that was the last write to the buffer."""
    version = tensor_argument(row, 0)
    if version.target is not updated or row.meta.get(RETURNED_VIEW) or not has_fixed_sizes(row):
        return None
    write = tensor_argument(version, 1)
    if write.target is not aten.copy_.default:
        return None
    target = tensor_argument(write, 0)
    source = tensor_argument(write, 1)
    is_same = target.target is aten.select.int and target.args == (version.args[0], *row.args[1:])
    is_local = is_tensor(source) and source.meta.get("device") in (None, row.meta.get("device"))
    return source if is_same and is_local and value(source).shape == value(row).shape else None


def _is_only_read(view: Node) -> bool:
    def only_reads(user: Node) -> bool:
        if user.op == "output" or user.target in (pinned, updated) or user.meta.get(RETURNED_VIEW) or is_unknown(user):
            return False
        if is_mutation(user):
            return view not in written_by(user)
        return not operation(user).startswith("as_strided") and (not aliased_operands(user) or _is_only_read(user))

    return all(map(only_reads, view.users))


def forward_rows(program: Program) -> bool:
    """In a loop such as `h[t] = a[t] * h[t - 1]`, each turn takes its value from the last, and not from the buffer."""
    rows = [node for node in program.nodes if node.target is aten.select.int]
    rows = [row for row in rows if _just_written(row) and _is_only_read(row)]
    if len(rows) < _FEWEST_FORWARDED:
        return False
    for row in rows:
        if source := _just_written(row):
            with program.before(row):
                program.replace(row, program.cast(source, value(row).dtype))
    return True


def drop_unread_buffers(program: Program) -> None:
    """Prunes the program, and erases the writes to temporaries that nothing reads any more."""
    program.prune()
    for version in reversed([node for node in program.nodes if node.target is updated]):
        write = tensor_argument(version, 1)
        if not (version.users or version.meta.get(STATE)) and operation(write) in _WRITES and sole_user(write):
            version.graph.erase_node(version)
            program.erase(write)


def _shared_step(nodes: Sequence[Node]) -> int | None:
    """If they are one pointwise call, with one operand of their own, returns the position of that."""
    first = nodes[0]
    is_pointwise = torch.Tag.pointwise in getattr(first.target, "tags", ()) or first.target is aten.to.dtype
    if not is_pointwise or any((node.target, node.kwargs) != (first.target, first.kwargs) for node in nodes):
        return None
    if any(len(node.args) != len(first.args) for node in nodes):
        return None
    own = [at for at, given in enumerate(first.args) if any(node.args[at] != given for node in nodes)]
    if len(own) != 1 or not all(is_tensor(node.args[own[0]]) for node in nodes):
        return None
    is_alike = all(value(tensor_argument(node, own[0])).shape == value(node).shape for node in nodes)
    return own[0] if is_alike else None


def _looped_products(stack: Node) -> tuple[list[Product], list[tuple[Node, int]]] | None:
    """Returns the products whose results it stacks, and the pointwise steps between, with their operands' positions."""
    nodes = list(argument(stack, "tensors"))
    steps: list[tuple[Node, int]] = []
    while len(set(nodes)) == len(nodes) > 1 and all(map(sole_user, nodes)):
        products = [product for node in nodes if (product := as_product(node)) and product.addend is None]
        if len(products) == len(nodes):
            kinds = {(product.node.target, value(product.a).shape, product.b_value.shape) for product in products}
            return (products, steps[::-1]) if len(kinds) == 1 and value(nodes[0]).ndim == 2 else None
        if (position := _shared_step(nodes)) is None:
            return None
        steps.append((nodes[0], position))
        nodes = [tensor_argument(node, position) for node in nodes]
        if len({value(node).dtype for node in nodes}) > 1:
            return None
    return None


def _batched(program: Program, stack: Node, takes: Callable[[Node], bool]) -> Node | None:
    if not (found := _looped_products(stack)):
        return None
    products, steps = found
    with program.before(stack):
        a = program.call(aten.stack.default, [product.a for product in products])
        b = program.call(aten.stack.default, [product.b(program) for product in products])
        result = program.call(aten.matmul.default, a, b)
        if not takes(result):
            program.erase(result)
            return None
        for step, position in steps:
            args: Any = [result if at == position else given for at, given in enumerate(step.args)]
            result = program.call(step.target, *args, like=None, **step.kwargs)
    return result


def _skip_views(program: Program, start: Node) -> None:
    """Views that follow it, and together leave its elements in their order, become one reshape."""
    layout = torch.empty(value(start).shape, device="meta")
    last = node = start
    while (user := sole_user(node)) and has_fixed_sizes(user) and not user.meta.get(RETURNED_VIEW):
        if operation(user) in ("permute", "select", "slice"):
            layout = user.target(layout, *user.args[1:])  # type: ignore[operator]
        elif operation(user) in KEEP_ORDER and user.args[0] is node and layout.is_contiguous():
            layout = layout.reshape(value(user).shape)
        else:
            break
        node = user
        if layout.is_contiguous() and layout.numel() == value(start).numel():
            last = node
    if last is not start:
        with program.before(last):
            program.replace(last, shaped(program, start, value(last).shape))


def batch_loops(program: Program, takes: Callable[[Node], bool]) -> None:
    """A stack of like products becomes one, if the caller `takes` that. Its operands are then stacks."""
    for stack in [node for node in program.nodes if node.target is aten.stack.default and has_fixed_sizes(node)]:
        parts = argument(stack, "tensors")
        with program.before(stack):
            if len(parts) == 1 and sole_user(parts[0]):
                result = parts[0]
                stacked = shaped(program, result, value(stack).shape)
            elif batched := _batched(program, stack, takes):
                result = batched
                order = [1, 2]
                order.insert(argument(stack, "dim") % 3, 0)
                with program.before(stack):
                    stacked = program.permuted(result, order)
            else:
                continue
        program.replace(stack, stacked)
        _skip_views(program, result)
