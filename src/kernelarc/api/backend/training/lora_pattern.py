"""Finds frozen linear layers with LoRA adapters, and gated MLPs of three such, in a graph as Dynamo writes it."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from kernelarc.api.backend.training.loss_pattern import tensor_of
from kernelarc.runtime.torch_compat import dynamo

_COPIES = ("to", "type", "type_as", "float", "half", "bfloat16", "contiguous")
_RESHAPES = ("view", "reshape", "flatten", torch.reshape, torch.flatten)
_SUMS = ("add", "add_", torch.add, operator.add, operator.iadd)
_PRODUCTS = ("mul", torch.mul, operator.mul)
_QUOTIENTS = ("div", torch.div, operator.truediv)
_MATMULS = ("matmul", "mm", torch.matmul, torch.mm, operator.matmul)


class Matrix(NamedTuple):
    source: Node
    is_transposed: bool  # from [outputs, inputs]
    steps: tuple[Node, ...] = ()  # the casts and transposes of the source

    @property
    def shape(self) -> Sequence[Any]:
        shape = tensor_of(self.source).shape
        return shape[::-1] if self.is_transposed else shape


class Settings(NamedTuple):
    dtype: torch.dtype  # of all three products
    scale: float
    rate: float
    rank: int


class Adapted(NamedTuple):
    """`result = linear(x, weight, bias) + scale * linear(linear(dropout(x), down), up)`."""

    result: Node
    x: Node
    weight: Matrix
    bias: Node | None
    down: Matrix
    up: Matrix
    settings: Settings
    steps: list[Node]  # all between those operands and the result


class GatedMlp(NamedTuple):
    layers: tuple[Adapted, Adapted, Adapted]  # the gate, the value, and the one that takes their product
    activation: str
    steps: list[Node]


class _Product(NamedTuple):
    x: Node
    matrix: Matrix
    bias: Node | None


def find_adapted(result: Node) -> Adapted | None:
    if result.target not in _SUMS or result.kwargs or len(result.args) != 2:
        return None
    terms: Any = result.args
    if not all(_is_floats(node) and _are_equal(tensor_of(node).shape, tensor_of(result).shape) for node in terms):
        return None
    return _sum_of(result, *terms) or _sum_of(result, *reversed(terms))


def _sum_of(result: Node, base: Node, thin: Node) -> Adapted | None:
    frozen_steps = _chain(base)
    up_steps = _chain(thin, may_scale=True)
    frozen = _product(frozen_steps[-1])
    up = _product(up_steps[-1])
    if not (frozen and up) or up.bias:
        return None
    down_steps = _chain(up.x, may_scale=True)
    down = _product(down_steps[-1])
    if not down or down.bias:
        return None
    dropped = _chain(down.x)
    rate = _rate_of(dropped[-1])
    dropout_steps = [] if rate is None else dropped
    inputs = (_chain(frozen.x), dropped if rate is None else _chain(dropped[-1].all_input_nodes[0]))
    rows = tensor_of(result).shape[:-1]
    x = next((node for node in inputs[0] if node in inputs[1] and _are_equal(tensor_of(node).shape[:-1], rows)), None)
    inner = [*frozen_steps, *up_steps, *down_steps, *dropout_steps]
    if x is None or any(len(node.users) > 1 for node in inner):
        return None
    shared = [node for chain in inputs for node in chain[: chain.index(x)]]
    shared += [step for product in (frozen, down, up) for step in product.matrix.steps]
    dtype = tensor_of(frozen_steps[-1]).dtype
    rank = down.matrix.shape[0]
    is_one_dtype = all(tensor_of(chain[-1]).dtype == dtype for chain in (up_steps, down_steps))
    if not (is_one_dtype and _keep(dtype, [*inner, *shared]) and type(rank) is int):
        return None
    scale = math.prod(_factor_of(node) or 1.0 for node in (*up_steps, *down_steps))
    settings = Settings(dtype, scale, rate or 0.0, rank)
    found = Adapted(result, x, frozen.matrix, frozen.bias, down.matrix, up.matrix, settings, [*inner, *shared])
    return found if _has_steady_operands(found, shared) else None


def _has_steady_operands(layer: Adapted, shared: Sequence[Node]) -> bool:
    """Whether its products may run anywhere after x is made, and the weight and the bias get no gradient."""
    frozen = [layer.weight.source, *filter(None, [layer.bias])]
    parameters = [*frozen, layer.down.source, layer.up.source]
    are_inputs = all(node.op == "placeholder" and _is_floats(node) for node in parameters)
    is_written = any(map(dynamo.was_updated, [layer.x, *parameters, *shared]))
    return (
        are_inputs
        and _is_floats(layer.x)
        and not is_written
        and not any(tensor_of(one).requires_grad for one in frozen)
    )


def find_mlp(last: Adapted, by_result: Mapping[Node, Adapted]) -> GatedMlp | None:
    """Returns the MLP that this layer ends, if nothing else uses what is made on the way."""
    hidden_steps = _chain(last.x)
    factors: Any = hidden_steps[-1].args
    if hidden_steps[-1].target not in _PRODUCTS or len(factors) != 2 or not all(map(_is_floats, factors)):
        return None
    for activated, other in (factors, reversed(factors)):
        activated_steps = _chain(activated)
        activation = _activation_of(activated_steps[-1])
        if not activation:
            continue
        gate_steps = _chain(activated_steps[-1].all_input_nodes[0])
        value_steps = _chain(other)
        gate = by_result.get(gate_steps[-1])
        value = by_result.get(value_steps[-1])
        if not (gate and value and gate is not value and gate.x is value.x):
            continue
        between = [*hidden_steps, *activated_steps, *gate_steps, *value_steps]
        shape = (*tensor_of(gate.x).shape[:-1], last.weight.shape[1])
        is_private = all(user in between or user in last.steps for node in between for user in node.users)
        is_regular = all(_are_equal(tensor_of(node).shape, shape) for node in between)
        is_alike = gate.settings == value.settings == last.settings and _keep(last.settings.dtype, between)
        if is_private and is_regular and is_alike:
            return GatedMlp((gate, value, last), activation, [*between, *gate.steps, *value.steps, *last.steps])
    return None


def _is_floats(node: Any) -> bool:
    example = dynamo.example_value(node) if isinstance(node, Node) else None
    return (
        isinstance(example, Tensor)
        and dynamo.is_plain_fake(example)
        and example.is_floating_point()
        and example.ndim > 0
    )


def _are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))


def _keep(dtype: torch.dtype, steps: Sequence[Node]) -> bool:
    """Whether none of them rounds more coarsely."""
    return all(tensor_of(node).dtype in (dtype, torch.float32) for node in steps)


def _first_operand(node: Node) -> Node | None:
    """Returns it if it and this call's result are tensors of floats on one device."""
    operand: Any = node.args[0] if node.op.startswith("call_") and node.args else None
    are_floats = _is_floats(operand) and _is_floats(node)
    return operand if are_floats and tensor_of(operand).device == tensor_of(node).device else None


def _chain(node: Node, may_scale: bool = False) -> list[Node]:
    """Returns the node, and each before it as long as they cast, copy or regroup the rows of one tensor."""
    if may_scale and _factor_of(node) is not None:
        return [node, *_chain(node.all_input_nodes[0], may_scale)]
    operand = _first_operand(node)
    if not operand:
        return [node]
    keeps_rows = node.target in _RESHAPES and _are_equal(tensor_of(operand).shape[-1:], tensor_of(node).shape[-1:])
    keeps_rows = keeps_rows and tensor_of(operand).dtype == tensor_of(node).dtype
    return [node, *_chain(operand, may_scale)] if keeps_rows or node.target in _COPIES else [node]


def _factor_of(node: Node) -> float | None:
    numbers: list[Any] = [argument for argument in node.args if type(argument) in (int, float)]
    if len(node.args) != 2 or node.kwargs or len(numbers) != 1 or not numbers[0] or not node.all_input_nodes:
        return None
    if node.target in _QUOTIENTS and isinstance(node.args[0], Node):
        return 1 / float(numbers[0])
    return float(numbers[0]) if node.target in _PRODUCTS else None


def _rate_of(node: Node) -> float | None:
    """Returns None unless it is dropout that keeps something."""
    if node.target not in (functional.dropout, torch.dropout) or not node.args:
        return None
    given: dict[str, Any] = dict(zip(("input", "p", "training", "inplace"), node.args, strict=False)) | node.kwargs
    rate = given.get("p", 0.5) if given.get("training", given.get("train", True)) else 0.0
    return float(rate) if type(rate) in (int, float) and rate < 1 and not given.get("inplace") else None


def _activation_of(node: Node) -> str | None:
    if node.target is functional.silu and node.args:
        return "silu"
    is_tanh = node.target is functional.gelu and node.args and node.kwargs.get("approximate") == "tanh"
    return "gelu_tanh" if is_tanh else None


def _product(node: Node) -> _Product | None:
    args: list[Any] = list(node.args)
    if node.target is functional.linear and len(args) >= 2:
        args.append(node.kwargs.get("bias"))
        x, matrix, bias = args[:3]
    elif node.target in _MATMULS and not node.kwargs:
        x, matrix = args
        bias = None
    elif node.target is torch.addmm and not node.kwargs:
        bias, x, matrix = args
    else:
        return None
    if not _is_floats(node) or tensor_of(matrix).ndim != 2:
        return None
    if bias and not _are_equal(tensor_of(bias).shape, tensor_of(node).shape[-1:]):
        return None
    return _Product(x, _matrix(matrix, node.target is not functional.linear), bias)


def _matrix(node: Node, is_transposed: bool, steps: tuple[Node, ...] = ()) -> Matrix:
    """Looks through transposes and casts."""
    operand = _first_operand(node)
    if operand and (_is_transpose(node) or node.target in _COPIES):
        return _matrix(operand, is_transposed != _is_transpose(node), (*steps, node))
    return Matrix(node, is_transposed, steps)


def _is_transpose(matrix: Node) -> bool:
    if matrix.target in ("transpose", torch.transpose):
        return sorted(axis % 2 for axis in matrix.args[1:] if type(axis) is int) == [0, 1]
    return matrix.target in ("t", torch.t) or (matrix.target is getattr and matrix.args[1] in ("T", "mT"))
