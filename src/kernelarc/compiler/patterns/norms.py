"""Finds an RMS norm or a layer norm of a 16-bit tensor's last axis, however it is spelt.

Its statistics must be in FP32. Where it rounds is part of what is found, so a kernel can round there too.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.ir import argument, aten, is_number, is_symbolic, is_tensor, operation, tensor_argument, value
from kernelarc.kernels.norms import Norm

_HALVES = (torch.bfloat16, torch.float16)
_LAYER_NORMS = ("layer_norm", "native_layer_norm")
_RMS_NORMS = ("rms_norm", "_fused_rms_norm")


@dataclass(frozen=True)
class RowNorm:
    """`kernels.norms.normalised(source, norm, weight, bias)`. All have one dtype, and the vectors have one axis."""

    source: Node
    norm: Norm
    weight: Node | None = None
    bias: Node | None = None

    @property
    def vectors(self) -> list[Node | None]:
        return [self.weight, self.bias]


def norm_ending_at(node: Node) -> RowNorm | None:
    """Returns the norm whose result is `node`, which has the dtype of its source."""
    if not (is_tensor(node) and value(node).dtype in _HALVES):
        return None
    found = _norm_at(node)
    return found if found and value(found.source).dtype == value(node).dtype else None


def _norm_at(node: Any, steps_left: int = 5) -> RowNorm | None:
    """Reads the norm so far, whose value is in FP32 or has been rounded."""
    if not (steps_left and is_tensor(node) and value(node).dtype in (*_HALVES, torch.float32)):
        return None
    if found := _library_norm(node) or _written_out(node):
        return found
    if node.target is aten.to.dtype and value(node.args[0]).dtype == torch.float32:
        return _norm_at(node.args[0], steps_left - 1)
    for before, operand in (*_either_way(node, "mul"), *_either_way(node, "add")):
        if is_tensor(operand) and value(operand).ndim == 1 and (found := _norm_at(before, steps_left - 1)):
            return _with_vector(found, node, before, operand)
    return None


def _with_vector(found: RowNorm, step: Node, before: Node, operand: Node) -> RowNorm | None:
    """The weight comes before the bias, and both on the same side of the rounding."""
    is_rounded = value(before).dtype != torch.float32
    dtype = value(found.source).dtype if is_rounded else torch.float32
    if found.bias or (found.weight and found.norm.rounds_first != is_rounded):
        return None
    if not value(step).dtype == value(before).dtype == dtype:
        return None
    norm = found.norm._replace(rounds_first=is_rounded)
    if operation(step) == "add":
        bias = _vector(operand, found.source)
        return replace(found, norm=norm, bias=bias) if bias else None
    if value(operand).dtype == torch.float32 and (offset := _plus_number(operand)):
        operand = offset[0]
        norm = norm._replace(offset=offset[1])
    weight = _vector(operand, found.source)
    return replace(found, norm=norm, weight=weight) if weight and not found.weight else None


def _either_way(node: Any, name: str) -> Iterator[tuple[Any, Any]]:
    if operation(node) == name and len(node.args) == 2 and not node.kwargs:
        yield node.args
        yield node.args[::-1]


def _plus_number(node: Any) -> tuple[Node, float] | None:
    return next(((one, float(other)) for one, other in _either_way(node, "add") if is_number(other)), None)


def _narrow(node: Any) -> Any:
    """Returns a tensor from before it was widened to FP32."""
    while is_tensor(node) and node.target is aten.to.dtype and value(node).dtype == torch.float32:
        node = node.args[0]
    return node


def _vector(node: Node, source: Node) -> Node | None:
    narrow: Node = _narrow(node)
    fits = value(narrow).dtype == value(source).dtype and value(narrow).shape == value(source).shape[-1:]
    return narrow if fits else None


def _source(node: Any) -> Node | None:
    narrow = _narrow(node)
    fits = is_tensor(narrow) and value(narrow).dtype in _HALVES and value(narrow).ndim >= 1
    return narrow if fits and not is_symbolic(value(narrow).shape[-1]) else None


def _library_norm(node: Node) -> RowNorm | None:
    call = tensor_argument(node, 0) if node.target is operator.getitem and node.args[1] == 0 else node
    if operation(call) not in (*_LAYER_NORMS, *_RMS_NORMS) or len(argument(call, "normalized_shape")) != 1:
        return None
    source = _source(argument(call, "input"))
    epsilon = argument(call, "eps")  # the default of an RMS norm differs between versions
    if not (source and is_number(epsilon)):
        return None
    given = [argument(call, "weight"), argument(call, "bias")]
    weight, bias = (vector and _vector(vector, source) for vector in given)
    if [weight, bias].count(None) != given.count(None):
        return None
    return RowNorm(source, Norm(float(epsilon), is_centred=operation(call) in _LAYER_NORMS), weight, bias)


def _written_out(node: Node) -> RowNorm | None:
    """Reads `x * rsqrt(variance + epsilon)` and `x / sqrt(variance + epsilon)`."""
    readings = [pair for pair in _either_way(node, "mul") if operation(pair[1]) == "rsqrt"]
    readings += [pair for pair in _either_way(node, "div") if pair[1] is node.args[1] and operation(pair[1]) == "sqrt"]
    for x, root in readings:
        if not (total := _plus_number(root.args[0])):
            continue
        variance, epsilon = total
        uncentred = _before_centring(x)
        source = _source(uncentred or x)
        if source and (_is_mean_square(variance, x) or (uncentred and _is_variance(variance, source))):
            return RowNorm(source, Norm(epsilon, is_centred=uncentred is not None))
    return None


def _reduced(node: Any, name: str) -> Node | None:
    """Returns the FP32 tensor along whose last axis `node` is that reduction."""
    if operation(node) != name or not argument(node, "keepdim"):
        return None
    operand = tensor_argument(node, 0)
    is_last = list(argument(node, "dim") or ()) in ([-1], [value(operand).ndim - 1])
    return operand if is_last and value(operand).dtype == value(node).dtype == torch.float32 else None


def _before_centring(node: Any) -> Node | None:
    for x, mean in _either_way(node, "sub"):
        if x is node.args[0] and is_tensor(x) and _narrow(_reduced(mean, "mean")) is _narrow(x):
            return x  # type: ignore[no-any-return]
    return None


def _is_same(one: Any, other: Node) -> bool:
    """People write `x.float()` and `x - mean` anew each time that they need them."""
    if (uncentred := _before_centring(one)) and (again := _before_centring(other)):
        return _narrow(uncentred) is _narrow(again)
    return _narrow(one) is _narrow(other)


def _is_mean_square(node: Node, x: Node) -> bool:
    square = _reduced(node, "mean")
    if square is None:
        return False
    if operation(square) == "square" or (operation(square) == "pow" and square.args[1] == 2):
        return _is_same(square.args[0], x)
    return any(_is_same(one, x) and _is_same(other, x) for one, other in _either_way(square, "mul"))


def _is_variance(node: Node, source: Node) -> bool:
    if _narrow(_reduced(node, "var")) is not source:
        return False
    return argument(node, "unbiased") is False or argument(node, "correction") == 0
