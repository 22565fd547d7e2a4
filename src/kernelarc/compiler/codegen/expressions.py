"""One graph node as a Python expression, written as people write it where that is certainly the same call."""

import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.ir import SCALAR_OPERATORS, Code, Kernel, aten, is_unknown, operation, size_expression

_INFIX: dict[Any, str] = {aten.add.Tensor: "+", aten.sub.Tensor: "-", aten.mul.Tensor: "*", aten.div.Tensor: "/"}
_INFIX |= {aten.matmul.default: "@", aten.eq.Scalar: "=="} | SCALAR_OPERATORS
_METHODS = {"reshape", "expand", "narrow", "unsqueeze", "squeeze", "flatten", "chunk", "contiguous", "clone", "item"}
_METHODS |= {"add", "sub", "mul", "div", "neg", "pow", "exp", "log", "abs", "tanh", "sigmoid", "relu", "sqrt", "rsqrt"}
_METHODS |= {"sin", "cos", "clamp", "masked_fill", "softmax", "sum", "mean", "amax", "tril", "triu", "logical_not"}
_METHODS |= {"flip"}
_FUNCTIONS = dict.fromkeys(
    ("cat", "stack", "addmm", "bmm", "baddbmm", "where", "layer_norm", "rms_norm", "einsum", "convolution"), "torch"
)
_FUNCTIONS |= dict.fromkeys(("ones", "zeros", "full", "arange"), "torch")
_FUNCTIONS |= dict.fromkeys(("linear", "gelu", "silu", "scaled_dot_product_attention"), "F")


class ExpressionWriter:
    def __init__(self, names: Mapping[Node, str], device: torch.device) -> None:
        self._names = names
        self._device = device

    def value(self, item: Any) -> str:
        if isinstance(item, Node) and item.target is size_expression:
            return str(item.args[0]).format(*map(self.value, item.args[1:]))
        if isinstance(item, Node):
            return self._names[item]
        if isinstance(item, Code):
            return item.text
        if isinstance(item, list | tuple):
            inner = ", ".join(map(self.value, item))
            return f"[{inner}]" if isinstance(item, list) else f"({inner}{',' if len(item) == 1 else ''})"
        if isinstance(item, dict):
            return "{" + ", ".join(f"{key!r}: {self.value(entry)}" for key, entry in item.items()) + "}"
        if isinstance(item, torch.device):
            return "device" if item.type == self._device.type else f"torch.device({str(item)!r})"
        if isinstance(item, float) and not math.isfinite(item):
            return repr(item).replace("inf", "torch.inf").replace("nan", "torch.nan")
        return repr(item)

    def call(self, node: Node) -> tuple[str, list[str]]:
        """The function and its arguments; or, with no function, a whole expression."""
        target = node.target
        name = operation(node)
        args = [self.value(item) for item in node.args]
        kwargs = {key: item for key, item in node.kwargs.items() if (key, item) != ("pin_memory", False)}
        options = [f"{key}={self.value(item)}" for key, item in kwargs.items()]
        if target in _INFIX and len(args) == 2 and not options:
            return "", [f"{args[0]} {_INFIX[target]} {args[1]}"]
        if target is operator.getitem:
            return "", [f"{args[0]}[{args[1]}]"]
        if target is aten.permute.default:
            return self._permute(args[0], list(node.args[1]))  # type: ignore[arg-type]
        if isinstance(target, Kernel):
            return f"{target.module.rpartition('.')[2]}.{target.name}", args + options
        if is_unknown(node):
            return f"torch.ops.{target}", args + options
        if "out" in kwargs:  # no method takes that
            return str(target), args + options
        if target is torch.tensor:
            return "torch.tensor", args + options
        if (name.removesuffix("_") in _METHODS or target is aten.to.dtype) and isinstance(node.args[0], Node):
            return f"{args[0]}.{name}", args[1:] + options
        return f"{_FUNCTIONS[name]}.{name}" if name in _FUNCTIONS else str(target), args + options

    def _permute(self, tensor: str, order: list[int]) -> tuple[str, list[str]]:
        moved = [axis for axis, source in enumerate(order) if axis != source]
        if moved == [len(order) - 2, len(order) - 1]:
            return "", [f"{tensor}.mT"]
        method, axes = ("transpose", moved) if len(moved) == 2 else ("permute", order)
        return f"{tensor}.{method}", [str(axis) for axis in axes]
