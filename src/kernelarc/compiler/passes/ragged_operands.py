"""Has a ragged kernel read its operands before they are widened, scaled or repeated, and finish its own results."""

import itertools
import math
import operator
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.effects import aliased_operands, is_mutation
from kernelarc.compiler.ir import argument, aten, is_number, operation, sole_user, tensor_argument, updated, value
from kernelarc.compiler.patterns.heads import unrepeated_pair
from kernelarc.compiler.patterns.segments import ATTENTION
from kernelarc.compiler.program import Program

_COPIES = ("clone", "contiguous")
_RESHAPES = ("reshape", "squeeze", "unsqueeze")
_LAYOUTS = (*_RESHAPES, "permute", "expand")
_SELECTIONS = (*_LAYOUTS, "select", "slice", "repeat", "flatten", "unbind", "chunk", "split", "split_with_sizes")


def _again(program: Program, node: Node, source: Node) -> Node:
    options: Any = node.kwargs
    return program.call(node.target, source, *node.args[1:], **options)


def _factor_of(node: Node) -> float | None:
    """Of a multiplication in FP32 by a positive number."""
    if node.target not in (aten.mul.Tensor, aten.div.Tensor) or not is_number(node.args[1]):
        return None
    number = float(node.args[1])  # type: ignore[arg-type]
    if not 0 < number < math.inf or value(tensor_argument(node, 0)).dtype != torch.float32:
        return None
    return number if node.target is aten.mul.Tensor else 1 / number


def narrowed(program: Program, node: Node, may_scale: bool) -> tuple[Node, float] | None:
    """Returns the 16-bit tensor of which it is a multiple, and that factor."""
    if not (node.args and isinstance(source := node.args[0], Node)):
        return None
    if node.target is aten.to.dtype and value(node).dtype == torch.float32:
        if value(source).dtype in (torch.bfloat16, torch.float16):
            return source, 1.0
        return narrowed(program, source, may_scale) if value(source).dtype == torch.float32 else None
    if operation(node) in _COPIES:
        return narrowed(program, source, may_scale)
    if may_scale and (factor := _factor_of(node)):
        found = narrowed(program, source, may_scale)
        return found and (found[0], found[1] * factor)
    if operation(node) in _SELECTIONS or node.target in (operator.getitem, aten.repeat_interleave.self_int):
        found = narrowed(program, source, may_scale)
        return found and (_again(program, node, found[0]), found[1])
    return None


def _long_axes(node: Node) -> list[int]:
    return [axis for axis, size in enumerate(value(node).shape) if size != 1]


def _long_sizes(node: Node) -> list[int]:
    return [size for size in value(node).shape if size != 1]


def unrepeated(program: Program, rows: Node) -> Node:
    """Returns [tokens, heads, size] without the copies of its operand, and with each repeated head once."""
    tokens, heads, size = value(rows).shape
    node = rows
    order = _long_axes(rows)  # the axes of `node` that are those of `rows`
    while True:
        name = operation(node)
        source = tensor_argument(node, 0) if name in (*_COPIES, *_RESHAPES, "permute") else None
        if source and name == "permute":
            order = [argument(node, "dims")[axis] % value(node).ndim for axis in order]
        elif source and _long_sizes(source) == _long_sizes(node):
            order = [_long_axes(source)[_long_axes(node).index(axis)] for axis in order]
        else:
            break
        node = source
    ones = [axis for axis in range(value(node).ndim) if axis not in order]
    order = [*ones[:1], *order, *ones[1:]] if tokens == 1 else [*order, *ones]
    node = program.permuted(node, order)
    if heads > 1 and value(node).shape[:2] == (tokens, heads):
        node = unrepeated_pair(program, node, node)[0]
    is_in_shape = value(node).ndim == 3 and value(node).shape[::2] == (tokens, size)
    return node if is_in_shape else program.call(aten.reshape.default, node, [tokens, -1, size])


def _result(call: Node, index: int) -> Node | None:
    return next((user for user in call.users if user.args[1] == index), None)


def _only_uses(node: Node) -> list[Node]:
    """Returns the chain of views, copies, casts and scalings that alone takes it."""
    chain = []
    while (user := sole_user(node)) and user.args[0] is node:
        is_view = operation(user) in (*_LAYOUTS, *_COPIES) and value(user).numel() == value(node).numel()
        is_written = any(is_mutation(other) or other.target is updated for other in user.users)
        if is_written or not (is_view or user.target is aten.to.dtype or _factor_of(user)):
            break
        chain.append(user)
        node = user
    return chain


def _skip(program: Program, first: Node, chain: list[Node]) -> None:
    """Keeps only the views of a chain that starts from `first`."""
    if chain:
        with program.before(chain[-1]):
            for node in chain:
                is_idle = operation(node) != "permute" and value(node).shape == value(first).shape
                first = first if is_idle else _again(program, node, first)
        program.replace(chain[-1], first)


def _until(chain: list[Node], is_allowed: list[bool]) -> list[Node]:
    return chain[: is_allowed.index(False)] if False in is_allowed else chain


def take_over_factors(program: Program, call: Node, result: Node, keyword: str) -> None:
    """`keyword` is what the kernel multiplies that result by."""
    chain = _only_uses(result)
    chain = _until(chain, [value(node).dtype == torch.float32 for node in chain])
    factor = math.prod(_factor_of(node) or 1 for node in chain)
    call.update_kwarg(keyword, call.kwargs[keyword] * factor)  # type: ignore[operator]
    _skip(program, result, chain)


def _is_private(node: Node) -> bool:
    """Whether nothing writes to its memory, and no caller sees that."""
    is_exposed = any(user.op == "output" or user.target is updated or is_mutation(user) for user in node.users)
    return not is_exposed and all(_is_private(user) for user in node.users if node in aliased_operands(user))


def _drop_copies(program: Program, node: Node) -> None:
    """Of a result that has several uses."""
    for user in list(node.users):
        if operation(user) in (*_COPIES, *_LAYOUTS):
            _drop_copies(program, user)
        if operation(user) in _COPIES and _is_private(user):
            program.replace(user, node)


def finish_results(program: Program, call: Node, may_round: bool) -> None:
    """Attention takes over a cast of its output to its operands' type, and a factor of its log-sum-exp."""
    if lse := _result(call, 1):
        take_over_factors(program, call, lse, "lse_factor")
    if out := _result(call, 0):
        chain = _only_uses(out)
        dtypes = {value(tensor_argument(call, place)).dtype for place in range(3)}
        allowed = {value(out).dtype, *(dtypes if may_round and len(dtypes) == 1 else ())}
        chain = _until(chain, [value(node).dtype in allowed and not _factor_of(node) for node in chain])
        sizes = [value(node).itemsize for node in (out, *chain)]
        chain = _until(chain, [after <= before for before, after in itertools.pairwise(sizes)])
        if chain and value(chain[-1]).dtype != value(out).dtype:
            call.update_kwarg("in_fp32", False)
            out.meta["val"] = value(out).to(value(chain[-1]).dtype)
            call.meta["val"] = [value(out), value(call)[1]]
        _skip(program, out, chain)
        _drop_copies(program, out)


def _hoist(node: Node, before: Node, places: dict[Node, int]) -> bool:
    """Moves a call and what it needs to before another, unless it needs that one or a write."""
    needed = set()
    waiting = [node]
    while waiting:
        one = waiting.pop()
        if one is before or (is_mutation(one) and places[one] > places[before]):
            return False
        if one not in needed and places[one] > places[before]:
            needed.add(one)
            waiting += one.all_input_nodes
    for one in sorted(needed, key=places.__getitem__):
        before.prepend(one)
    return True


def share_log_sum_exps(program: Program) -> None:
    """A call that is made only for its log-sum-exp takes that from one that has the same scores."""

    def scores_of(call: Node) -> tuple[object, ...]:
        return *call.args[:2], *call.args[3:], *(item for item in call.kwargs.items() if item[0] != "in_fp32")

    calls = [node for node in program.nodes if node.target is ATTENTION]
    for call in calls:
        lse = _result(call, 1)
        if lse is None or _result(call, 0):
            continue
        twins = (other for other in calls if _result(other, 0) and scores_of(other) == scores_of(call))
        twin = next(twins, None)
        if twin and _hoist(twin, call, {node: place for place, node in enumerate(program.nodes)}):
            shared = _result(twin, 1)
            if shared is None:
                lse.update_arg(0, twin)
                program.erase(call)
            else:
                twin.append(shared)
                program.replace(lse, shared)
