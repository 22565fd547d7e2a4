"""One turn's call, made for all turns of a loop at once, with the turn as a new first axis.

`torch.vmap` would take whole operators such as `matmul` apart, and no pattern would find them afterwards.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from kernelarc.compiler.effects import is_mutation
from kernelarc.compiler.ir import argument, aten, is_tensor, operation, value
from kernelarc.compiler.program import Program

Batches = Sequence[Node | None]  # for each of a call's `operands`, its values in all turns; None if they share it
_Rule = Callable[[Program, Node, Batches], Node]

_RESHAPES = {"reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_ALONG_AN_AXIS = {"slice", "select", "narrow", "unfold", "softmax", "_softmax", "log_softmax", "cumsum"}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "logsumexp", "var", "std", "linalg_vector_norm"}
_OVER_ALL_AXES = {
    aten.sum.default: aten.sum.dim_IntList,
    aten.mean.default: aten.mean.dim,
    aten.max.default: aten.amax.default,
    aten.min.default: aten.amin.default,
}
_ON_THE_LAST_AXES = {"linear", "layer_norm", "rms_norm", "tril", "triu", "pad", "constant_pad_nd"}
_BROADCASTING = {"contiguous", "clone", "where", "masked_fill", "__and__", "__or__", "__lshift__", "__rshift__"}
_FOR_ANY_RANK = (None, torch.contiguous_format, torch.preserve_format)


def operands(node: Node) -> list[Node]:
    """Unlike `all_input_nodes`, it has an operand as often as the call takes it."""
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found


def _count(batches: Batches) -> int:
    return len(value(next(batch for batch in batches if batch)))


def _reshaped(program: Program, node: Node, shape: Sequence[int]) -> Node:
    return node if list(value(node).shape) == list(shape) else program.call(aten.reshape.default, node, list(shape))


def aligned(program: Program, batch: Node, rank: int) -> Node:
    """Returns it so that it broadcasts against a batch of tensors with `rank` axes."""
    count, *shape = value(batch).shape
    return _reshaped(program, batch, [count, *[1] * (rank - len(shape)), *shape])


def _called(program: Program, node: Node, batches: Batches, **changed: Any) -> Node:
    supply = iter(batches)
    arguments: Any = map_arg((node.args, node.kwargs), lambda shared: next(supply) or shared)
    args = list(arguments[0])
    kwargs = dict(arguments[1])
    names = [declared.name for declared in node.target._schema.arguments]  # type: ignore[union-attr]
    for name, setting in changed.items():
        if names.index(name) < len(args):
            args[names.index(name)] = setting
        else:
            kwargs[name] = setting
    return program.call(node.target, *args, **kwargs)


def _shifted(axis: int) -> int:
    return axis + (axis >= 0)


def _reshape(program: Program, node: Node, batches: Batches) -> Node:
    assert batches[0]
    return _reshaped(program, batches[0], [_count(batches), *value(node).shape])


def _expand(program: Program, node: Node, batches: Batches) -> Node:
    assert batches[0]
    shape = value(node).shape
    return program.call(aten.expand.default, aligned(program, batches[0], len(shape)), [_count(batches), *shape])


def _permute(program: Program, node: Node, batches: Batches) -> Node:
    assert batches[0]
    return program.permuted(batches[0], [0, *(axis % value(node).ndim + 1 for axis in argument(node, "dims"))])


def _along_an_axis(program: Program, node: Node, batches: Batches) -> Node:
    name = "dimension" if operation(node) == "unfold" else "dim"
    return _called(program, node, batches, **{name: _shifted(argument(node, name))})


def _join(program: Program, node: Node, batches: Batches) -> Node:
    count = _count(batches)
    pairs = zip(batches, operands(node), strict=True)
    parts = [batch or program.call(aten.expand.default, one, [count, *value(one).shape]) for batch, one in pairs]
    return _along_an_axis(program, node, parts)


def _reduce(program: Program, node: Node, batches: Batches) -> Node:
    every = range(value(operands(node)[0]).ndim)
    axes = [_shifted(axis) for axis in argument(node, "dim") or every]
    if node.target in _OVER_ALL_AXES:
        return program.call(_OVER_ALL_AXES[node.target], batches[0], axes, like=None, **node.kwargs)
    return _called(program, node, batches, dim=axes)


def _broadcast(program: Program, node: Node, batches: Batches) -> Node:
    return _called(program, node, [batch and aligned(program, batch, value(node).ndim) for batch in batches])


def _reinterpret(program: Program, node: Node, batches: Batches) -> Node:
    [batch] = batches
    assert batch
    if value(batch).stride(-1) != 1:  # which elements of another size need
        batch = program.call(aten.contiguous.default, batch)
    return _called(program, node, [batch])


def _multiply(program: Program, node: Node, batches: Batches) -> Node:
    count = _count(batches)
    a, b = (list(value(one).shape) for one in operands(node))
    shapes = [a if len(a) > 1 else [1, *a], b if len(b) > 1 else [*b, 1]]
    rank = max(map(len, shapes))
    factors = []
    for batch, shared, shape in zip(batches, operands(node), shapes, strict=True):
        leading = [count, *[1] * (rank - len(shape))] if batch else []
        factors.append(_reshaped(program, batch or shared, [*leading, *shape]))
    return _reshaped(program, program.call(aten.matmul.default, *factors), [count, *value(node).shape])


def _reduces_axes(node: Node) -> bool:
    if operation(node) not in _REDUCTIONS:
        return node.target in _OVER_ALL_AXES
    names = [declared.name for declared in node.target._schema.arguments]  # type: ignore[union-attr]
    return "dim" in names or node.target in _OVER_ALL_AXES


def _broadcasts(node: Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_listed = operation(node) in _BROADCASTING or node.target is aten.to.dtype
    return (is_pointwise or is_listed) and argument(node, "memory_format") in _FOR_ANY_RANK


def _may_get_an_axis(node: Node, numbers: list[Node]) -> bool:
    """Without one, a tensor has less say in the result's type, and may be on the host."""
    given = operands(node)
    is_beside = all(number.meta.get("device") == node.meta.get("device") for number in numbers)
    return len(given) == 1 or (is_beside and len({value(one).dtype for one in given}) == 1)


def rule_for(node: Node, varies: Sequence[bool]) -> _Rule | None:
    """`varies` says which of its `operands` differ from turn to turn."""
    name = operation(node)
    given = operands(node)
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    if not (name and is_tensor(node) and all(map(is_tensor, given))) or is_random or is_mutation(node):
        return None
    only_the_first = varies[0] and not any(varies[1:])
    if name in _RESHAPES:
        return _reshape
    if name == "expand":
        return _expand
    if numbers := [one for own, one in zip(varies, given, strict=True) if own and not value(one).ndim]:
        return _broadcast if _broadcasts(node) and _may_get_an_axis(node, numbers) else None
    if name == "permute":
        return _permute
    if node.target is aten.view.dtype:
        return _reinterpret
    if name in _ALONG_AN_AXIS and only_the_first:
        return _along_an_axis
    if name in ("cat", "stack") and all(value(one).numel() for one in given):  # an empty part may have any shape
        return _join
    if _reduces_axes(node):
        return _reduce
    if name in _ON_THE_LAST_AXES and only_the_first and argument(node, "mode") in (None, "constant"):
        return _called
    if name == "matmul":  # a shared stack of matrices would be copied for each turn
        return _multiply if all(own or value(one).ndim <= 2 for own, one in zip(varies, given, strict=True)) else None
    return _broadcast if _broadcasts(node) else None


def batched(program: Program, node: Node, batches: Batches) -> Node | None:
    """Returns None if there is no rule for that call."""
    if not (rule := rule_for(node, [batch is not None for batch in batches])):
        return None
    result = rule(program, node, batches)
    result.meta["device"] = node.meta.get("device")
    return result
