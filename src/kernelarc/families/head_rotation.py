"""The rotation of queries and keys, with the RMS norm before it, as one launch."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.effects import is_mutation, may_alias
from kernelarc.compiler.ir import (
    Kernel,
    argument,
    aten,
    has_fixed_sizes,
    is_tensor,
    memory_order,
    operation,
    tensor_argument,
    value,
)
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.patterns.norms import RowNorm, norm_ending_at
from kernelarc.compiler.patterns.products import DTYPES, as_product
from kernelarc.compiler.patterns.rotary import rotation_at, rotation_back_at, rotation_of_halves_at
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.arrangement import is_view
from kernelarc.ops.softmax_attention import ROTATED_HEADS
from kernelarc.problem.recipe import Knobs

_ROTATE = Kernel("kernels.attention.rotation", "rotate", ROTATED_HEADS)
_LARGEST_SIZE = 1024
_MOST_ROWS = 1 << 30
_MOST_PUT_OFF = 8


class _Rotated(NamedTuple):
    result: Node
    source: Node  # from before its norm, if it has one
    order: list[int]  # in which the result has the source's axes
    norm: RowNorm | None
    tables: tuple[Node, Node]
    turned: int

    @property
    def kind(self) -> tuple[object, ...]:
        """What two must share to have one launch."""
        result = value(self.result)
        return (
            result.dtype,
            result.shape[-1],
            self.turned,
            value(self.tables[0]).shape[-1],
            value(self.tables[0]).dtype,
            self.norm and self.norm.norm,
        )


def _before_permute(node: Node, order: Sequence[int]) -> tuple[Node, list[int]]:
    if node.target is not aten.permute.default or argument(node, "dims")[-1] != 3:
        return node, list(order)
    return tensor_argument(node, 0), [argument(node, "dims")[axis] for axis in order]


def _before_cast(node: Node, dtype: torch.dtype) -> Node:
    """Returns the tensor of that dtype that `node` is a cast of, if there is one."""
    is_cast = node.target is aten.to.dtype and value(tensor_argument(node, 0)).dtype == dtype
    return tensor_argument(node, 0) if is_cast else node


def _rotated_at(node: Node) -> _Rotated | None:
    if not (is_tensor(node) and value(node).ndim == 4 and value(node).dtype in DTYPES and has_fixed_sizes(node)):
        return None
    wide = _before_cast(node, torch.float32)  # FP32 tables widen 16-bit heads
    is_by_halves = (rotation := rotation_at(wide, may_widen=True)) is None
    rotation = rotation or rotation_of_halves_at(wide)
    if rotation is None or value(rotation.source).shape != value(node).shape:
        return None
    turned = value(rotation.cos).shape[-1] * (2 if is_by_halves else 1)
    if turned % 2 or value(node).shape[3] > _LARGEST_SIZE or not 0 < value(node).shape[:3].numel() < _MOST_ROWS:
        return None
    source = _before_cast(rotation.source, value(node).dtype)
    if value(source).dtype != value(node).dtype or (wide is not node and len(wide.users) > 1):
        return None
    source, order = _before_permute(source, range(4))
    norm = norm_ending_at(source)
    if norm and not norm.norm.is_centred and norm.bias is None and value(norm.source).shape == value(source).shape:
        source, order = _before_permute(norm.source, order)
    else:
        norm = None
    return _Rotated(node, source, order, norm, (rotation.cos, rotation.sin), turned)


def _is_inside_another(found: _Rotated) -> bool:
    """As the turned part of a head is, until the rest has been joined to it."""
    return any(rotation_at(user) for user in found.result.users if user.target is aten.cat.default)


def _leads_only_to(source: Node, result: Node) -> bool:
    reached = {source}
    while reached := {user for node in reached for user in node.users if user is not result}:
        if any(node > result or not node.users for node in reached):
            return False
    return True


def _spares_a_pass(found: _Rotated) -> bool:
    """Not if Inductor would fuse it with other work, or must still compute the norm, as for a backward pass."""
    source = found.source
    while is_view(source) and source.all_input_nodes:
        source = source.all_input_nodes[0]
    if found.norm is not None:
        return _leads_only_to(found.norm.source, found.result)
    return not operation(source) or as_product(source) is not None


def _tables(program: Program, found: _Rotated) -> list[Node]:
    """Returns them with their axes in the source's order."""
    tables = []
    for table in found.tables:
        shape = [1] * (4 - value(table).ndim) + list(value(table).shape)
        spread = table if value(table).ndim == 4 else program.call(aten.reshape.default, table, shape)
        tables.append(program.permuted(spread, [found.order.index(axis) for axis in range(4)]))
    return tables


def _put_off_uses(first: Node, second: Node) -> bool:
    """Moves the few calls that read the first result until after the second, if the second does not need them."""
    uses: set[Node] = set()
    reached = [first]
    while reached and len(uses) <= _MOST_PUT_OFF:
        reached = [user for node in reached for user in node.users if user < second]
        uses.update(reached)
    if reached or not {first, *uses}.isdisjoint(second.all_input_nodes):
        return False
    if not all(may_alias(use) or torch.Tag.pointwise in getattr(use.target, "tags", ()) for use in uses):
        return False
    if any(is_mutation(use) or not operation(use) for use in uses):
        return False
    for use in sorted(uses, reverse=True):
        second.append(use)
    return True


def _join(program: Program, query: _Rotated, key: _Rotated) -> None:
    pair = (query, key)
    options = {}
    if query.norm and key.norm:
        options = {"norm": query.norm.norm, "query_weight": query.norm.weight, "key_weight": key.norm.weight}
    like = [value(one.source).new_empty(value(one.source).shape) for one in pair]
    with program.before(key.result):
        tables = _tables(program, query) + _tables(program, key)
        call = program.call(_ROTATE, query.source, key.source, tables, query.turned, like=like, **options)  # type: ignore[arg-type]
        parts = [program.call(operator.getitem, call, index, like=like[index]) for index in range(2)]
        results = [program.permuted(part, one.order) for part, one in zip(parts, pair, strict=True)]
    for one, result in zip(pair, results, strict=True):
        program.replace(one.result, result)


def _halves(program: Program, node: Node) -> list[Node]:
    size = value(node).shape[-1]
    return [program.call(aten.slice.Tensor, node, -1, start, start + size // 2) for start in (0, size // 2)]


def _in_memory_order(program: Program, node: Node) -> Node:
    """Returns it as a permutation of a contiguous tensor, if it is one, so that the result is laid out alike."""
    order = memory_order(value(node))
    if node.target is aten.permute.default or not order or order[-1] != len(order) - 1:
        return node
    inverse = [order.index(axis) for axis in range(len(order))]
    return program.call(aten.permute.default, program.permuted(node, order), inverse)


def _write_gradients_as_rotations(program: Program) -> bool:
    """A rotation's gradient is a rotation too, by sines that have their halves swapped and their signs turned."""
    sines: dict[Node, Node] = {}
    for node in program.nodes:
        if not (operation(node) == "add" and has_fixed_sizes(node) and (found := rotation_back_at(node))):
            continue
        with program.before(node):
            if found.sin not in sines:
                swapped = program.call(aten.cat.default, _halves(program, found.sin)[::-1], -1)
                sines[found.sin] = program.call(aten.neg.default, swapped)
            source = _in_memory_order(program, found.source)
            first, second = _halves(program, source)
            turned = program.call(aten.cat.default, [program.call(aten.neg.default, second), first], -1)
            products = [
                program.call(aten.mul.Tensor, *pair) for pair in ((source, found.cos), (turned, sines[found.sin]))
            ]
            result = program.cast(program.call(aten.add.Tensor, *products), value(node).dtype)
        program.replace(node, result)
    return bool(sines)


def _use_kernel(program: Program, _: Knobs) -> bool:
    changed = _write_gradients_as_rotations(program)
    waiting = None
    for node in program.nodes:
        found = _rotated_at(node)
        if found is None or _is_inside_another(found) or not _spares_a_pass(found):
            continue
        if waiting and waiting.kind == found.kind and _put_off_uses(waiting.result, node):
            _join(program, waiting, found)
            changed = True
            waiting = None
        else:
            waiting = found
    program.prune()
    return changed


ROTATE_HEADS = Move(
    "rotate_heads",
    "the RMS norm and the rotation of queries and keys as one launch",
    _use_kernel,
    runs_on=lambda target: target.has_bf16_cores,
    phase=Phase.PREPARATION,
    strategy="fusion",
)
