"""One graph node as a Python expression, written as people write it where that is certainly the same call."""

import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.effects import is_unknown
from kernelarc.compiler.ir import SCALAR_OPERATORS, Code, Kernel, argument, aten, is_tensor, operation, size_expression


def _overloads(names: str) -> set[Any]:
    """Returns the ATen overloads of those names. A name without an overload stands for the default one."""
    parts = [name.partition(".") for name in names.split()]
    return {getattr(getattr(aten, packet), overload or "default") for packet, _, overload in parts}


_INFIX: dict[Any, str] = SCALAR_OPERATORS | {
    overload: symbol
    for symbol, names in {
        "+": "add.Tensor",
        "-": "sub.Tensor",
        "*": "mul.Tensor",
        "/": "div.Tensor",
        "@": "matmul",
        "&": "__and__.Tensor",
        "|": "__or__.Tensor",
        "==": "eq.Scalar eq.Tensor",
        "!=": "ne.Scalar ne.Tensor",
        "<": "lt.Scalar lt.Tensor",
        "<=": "le.Scalar le.Tensor",
        ">": "gt.Scalar gt.Tensor",
        ">=": "ge.Scalar ge.Tensor",
    }.items()
    for overload in _overloads(names)
}
# The overloads whose Python form takes every argument of the schema, in the same place.
METHODS = _overloads(
    """
    reshape expand narrow unsqueeze squeeze squeeze.dim squeeze.dims flatten.using_ints chunk contiguous clone item
    flip tril triu gather softmax.int sum sum.dim_IntList mean mean.dim amax logical_not
    add.Tensor sub.Tensor mul.Tensor div.Tensor div.Tensor_mode pow.Tensor_Scalar pow.Tensor_Tensor clamp clamp.Tensor
    neg exp log abs tanh sigmoid relu sqrt rsqrt sin cos masked_fill.Scalar masked_fill.Tensor
    add_.Tensor sub_.Tensor mul_.Tensor div_.Tensor div_.Tensor_mode pow_.Scalar clamp_ masked_fill_.Scalar
    neg_ exp_ log_ abs_ tanh_ sigmoid_ relu_ sqrt_ rsqrt_ sin_ cos_ tril_ triu_
    """
)
FUNCTIONS = dict.fromkeys(
    _overloads(
        """
        cat stack addmm bmm baddbmm where.self where.Scalar where.ScalarSelf where.ScalarOther embedding
        layer_norm rms_norm batch_norm convolution conv1d conv2d conv3d max_pool2d
        ones zeros full arange arange.start arange.start_step
        """
    ),
    "torch",
)
FUNCTIONS |= dict.fromkeys(_overloads("linear gelu silu scaled_dot_product_attention"), "F")
_TO_THE_END = 2**63 - 1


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

    def call(self, node: Node) -> str:
        function, arguments = self._parts(node)
        return f"{function}({', '.join(arguments)})" if function else arguments[0]

    def _parts(self, node: Node) -> tuple[str, list[str]]:
        """Returns the function and its arguments; or, with no function, a whole expression."""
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
        if target is torch.tensor:
            return "torch.tensor", args + options
        is_cast = target in (aten.to.dtype, aten.to.device) and argument(node, "memory_format") is None
        if (target in METHODS or is_cast) and is_tensor(node.args[0]):
            return f"{args[0]}.{name}", args[1:] + options
        if target in FUNCTIONS:
            return f"{FUNCTIONS[target]}.{name}", args + options
        if target is aten.einsum.default and not options:  # Python's takes no `path`
            return "torch.einsum", args
        if target in (aten.slice.Tensor, aten.select.int) and (subscript := self._subscript(node)):
            return "", [f"{args[0]}[{subscript}]"]
        return str(target), args + options

    def _subscript(self, node: Node) -> str:
        """Of a slice or a selection at fixed places. It is empty for any other."""
        axis = argument(node, "dim")
        places = [argument(node, name) for name in ("index", "start", "end", "step")]
        if axis < -1 or not all(place is None or type(place) is int for place in places):
            return ""
        index, start, end, step = places
        if index is None:
            index = f"{start or ''}:{'' if end in (None, _TO_THE_END) else end}{'' if step == 1 else f':{step}'}"
        return f"{'..., ' if axis == -1 else ':, ' * axis}{index}"

    def _permute(self, tensor: str, order: list[int]) -> tuple[str, list[str]]:
        moved = [axis for axis, source in enumerate(order) if axis != source]
        if moved == [len(order) - 2, len(order) - 1]:
            return "", [f"{tensor}.mT"]
        method, axes = ("transpose", moved) if len(moved) == 2 else ("permute", order)
        return f"{tensor}.{method}", [str(axis) for axis in axes]
