"""Finds a cross-entropy with the projection that makes its logits, in a graph as Dynamo writes it."""

import inspect
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from kernelarc.kernels.loss.row_losses import Criterion
from kernelarc.ops.losses import REDUCTIONS
from kernelarc.runtime.torch_compat import dynamo

_COPIES = ("float", "to", "type", "contiguous", "clone")
_RESHAPES = ("view", "reshape", "flatten", torch.reshape, torch.flatten)
_PRODUCTS = ("mul", torch.mul, operator.mul)
_QUOTIENTS = ("div", torch.div, operator.truediv)
_TANH = ("tanh", torch.tanh, functional.tanh)
_WHOLE = slice(None)


class ProjectedLoss(NamedTuple):
    projection: Node  # its operands are the hidden states, the weight and perhaps the bias
    loss: Node
    labels: Node
    criterion: Criterion
    reduction: str
    slices: list[tuple[Any, ...]]  # the indices that choose its rows, in turn
    steps: list[Node]  # the projection and all that is made of it, but for the loss. Each follows its operand
    returned: list[Node]  # those steps that the graph returns


def find_loss(loss: Node) -> ProjectedLoss | None:
    """Returns None unless the logits go nowhere but into this loss, and out of the graph."""
    given = _plain_arguments(loss)
    chain = _chain_to(given["input"]) if given else []
    scaling = _scaling_of(chain) if chain else None
    if not (given and scaling):
        return None
    projection = chain[0]
    steps = [projection]
    for step in steps:
        steps += [user for user in step.users if user in chain or _is_elementwise(user)]
    others = {user for step in steps for user in step.users}.difference(steps, [loss])
    returned = [step for step in steps if any(user.op == "output" for user in step.users)]
    if any(user.op != "output" for user in others) or not all(
        _can_be_made_later(projection, step) for step in returned
    ):
        return None
    # The projection moves down to the loss, past any write to its operands.
    if any(map(dynamo.was_updated, [*projection.all_input_nodes, *steps])):
        return None
    criterion = Criterion(given["ignore_index"], float(given["label_smoothing"]), *scaling)
    slices: list[Any] = [step.args[1] for step in chain if step.target is operator.getitem]
    return ProjectedLoss(projection, loss, given["target"], criterion, given["reduction"], slices, steps, returned)


def tensor_of(node: Any) -> Tensor:
    example: Tensor = dynamo.example_value(node)
    return example


def path_to(step: Node) -> list[Node]:
    """Returns the steps that lead from the projection to this one."""
    return [] if step.target is functional.linear else [*path_to(step.all_input_nodes[0]), step]


def _plain_arguments(loss: Node) -> dict[str, Any] | None:
    """Returns those of a cross-entropy that trains, on indices of classes that weigh the same."""
    if loss.target is not functional.cross_entropy or not tensor_of(loss).requires_grad:
        return None
    call = inspect.signature(functional.cross_entropy).bind(*loss.args, **loss.kwargs)
    call.apply_defaults()
    given = call.arguments
    is_plain = all(given[name] is None for name in ("weight", "size_average", "reduce"))
    is_constant = type(given["ignore_index"]) is int and _is_number(given["label_smoothing"])
    if not (is_plain and is_constant and 0 <= given["label_smoothing"] <= 1 and given["reduction"] in REDUCTIONS):
        return None
    return given if tensor_of(given["target"]).dtype == torch.int64 else None


def _chain_to(logits: Node) -> list[Node]:
    """Returns the projection, and then each step up to these logits. It is empty if they come about otherwise."""
    chain = [logits]
    if _puts_classes_second(logits):
        chain.insert(0, logits.all_input_nodes[0])
    elif tensor_of(logits).ndim != 2:
        return []
    while _is_elementwise(chain[0]) or _is_reshape(chain[0]) or _is_slice_of_rows(chain[0]):
        chain.insert(0, chain[0].all_input_nodes[0])
    projection = chain[0]
    if projection.target is not functional.linear or projection.kwargs or tensor_of(projection.args[1]).ndim != 2:
        return []
    is_reshaped = False
    for step in chain[1:]:
        if is_reshaped and _is_slice_of_rows(step):  # its index would not suit the hidden states
            return []
        is_reshaped |= _is_reshape(step)
    is_plain = all(dynamo.is_plain_fake(tensor_of(node)) for node in (projection, *projection.all_input_nodes))
    return chain if is_plain and tensor_of(projection).is_floating_point() else []


def _scaling_of(chain: list[Node]) -> tuple[float, float | None] | None:
    """Returns the scale and the cap of a Criterion."""
    factors = [1.0]  # before each tanh, and after the last
    for step in chain:
        if step.target in _TANH:
            factors.append(1.0)
        else:
            factors[-1] *= _factor_of(step) or 1.0
    return None if len(factors) > 2 else (factors[0], factors[1] if factors[1:] else None)


def _can_be_made_later(projection: Node, step: Node) -> bool:
    parameters: Any = projection.args[1:]
    are_inputs = all(parameter is None or parameter.op == "placeholder" for parameter in parameters)
    return are_inputs and all(map(_is_elementwise, path_to(step)))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _factor_of(node: Node) -> float | None:
    numbers: list[Any] = [argument for argument in node.args if _is_number(argument)]
    if len(node.args) != 2 or node.kwargs or len(numbers) != 1 or not numbers[0]:
        return None
    if node.target in _QUOTIENTS and _is_number(node.args[1]):
        return 1 / float(numbers[0])
    return float(numbers[0]) if node.target in _PRODUCTS else None


def _before_and_after(node: Node) -> tuple[Tensor, Tensor] | None:
    """Returns the first operand and the result of a call that passes gradients from one to the other."""
    if not (node.op.startswith("call_") and node.all_input_nodes):
        return None
    pair = (tensor_of(node.all_input_nodes[0]), tensor_of(node))
    return pair if all(isinstance(one, Tensor) and one.requires_grad and one.ndim for one in pair) else None


def _is_elementwise(node: Node) -> bool:
    """Whether it scales, caps or copies one tensor, without narrowing its dtype."""
    pair = _before_and_after(node)
    if not pair or len(node.all_input_nodes) != 1:
        return False
    before, after = pair
    is_kept = after.device == before.device and torch.promote_types(before.dtype, after.dtype) == after.dtype
    is_kept = is_kept and after.dtype in (before.dtype, torch.float32)
    return is_kept and (node.target in (*_COPIES, *_TANH) or _factor_of(node) is not None)


def _is_reshape(node: Node) -> bool:
    """Whether it regroups the rows, and keeps each as it is."""
    pair = _before_and_after(node)
    return bool(pair and node.target in _RESHAPES and statically_known_true(pair[0].shape[-1] == pair[1].shape[-1]))


def _is_slice_of_rows(node: Node) -> bool:
    pair = _before_and_after(node)
    if not pair or node.target is not operator.getitem:
        return False
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    if not all(part is Ellipsis or isinstance(part, slice) for part in index):
        return False
    reaches_classes = Ellipsis in index or len(index) == pair[0].ndim
    return bool(index) and (not reaches_classes or index[-1] == _WHOLE)


def _puts_classes_second(node: Node) -> bool:
    """Whether it turns [batch, length, classes] into the order that `cross_entropy` wants."""
    pair = _before_and_after(node)
    if not pair or pair[0].ndim != 3:
        return False
    axes = [axis % 3 for axis in node.args[1:] if type(axis) is int]
    is_transposed = node.target in ("transpose", torch.transpose) and sorted(axes) == [1, 2]
    return is_transposed or (node.target == "permute" and axes == [0, 2, 1])
