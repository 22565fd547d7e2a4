"""The calls that a graph holds, and what a move can ask of a node.

No value in the graph ever changes: a write gives a new version of its tensor, which later calls take instead.
So a move may read any operand at any later place. See frontend/functional.py and schedule/write_back.py.
"""

import importlib
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from kernelarc.runtime.torch_compat.core import OpOverload

if TYPE_CHECKING:
    from kernelarc.ops.operators import Operator

aten = torch.ops.aten
SCALAR_OPERATORS = {operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/"}

# Keys in a node's `meta`.
STORAGE = "storage"  # which memory its result had in the trace
ALIASES = "aliases"  # that memory was an operand's, whatever the operator's schema says
RETURNED_VIEW = "returned view"  # see returns.py
STATE = "state"  # an input that the reference updates in place, or a later version of one
FROM_INPUTS = "from inputs"  # an input affects it. Nodes that moves add do not say
MOVING = "moving"  # its axes whose sizes vary, each with a name for that size. See symbolic.py
VARIES = "varies"  # its shape or its strides do


class Untraceable(Exception):
    """Why a reference has no graph."""


@dataclass(frozen=True)
class Kernel:
    """A function in a file that exports carry. A plan calls it directly, and a graph through its operator."""

    module: str  # below `kernelarc`
    name: str
    operator: "Operator" = field(repr=False)
    needs_gpu: bool = field(default=True, repr=False)  # elsewhere, a graph runs the operator's definition
    overwrites: bool = field(default=False, repr=False)  # its first argument, which nothing else may read
    preloads: tuple[int, ...] = field(default=(), repr=False)  # the arguments that it reads while earlier kernels run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _evaluated((args, kwargs))
        return self.operator.through(self.function, args, kwargs, needs_gpu=self.needs_gpu, overwrites=self.overwrites)

    @property
    def __name__(self) -> str:
        """By which FX prints a graph."""
        return self.name

    @property
    def function(self) -> Any:
        return getattr(importlib.import_module(f"kernelarc.{self.module}"), self.name)

    def spelled(self, item: Any) -> Any:
        """A named tuple, such as a tiling, becomes `Code` that makes it. The kernel's module must have its class."""
        if hasattr(item, "_fields"):
            fields = ", ".join(f"{name}={_literal(field)}" for name, field in item._asdict().items())
            return Code(f"{self.module.rpartition('.')[2]}.{type(item).__name__}({fields})", item)
        return type(item)(map(self.spelled, item)) if type(item) in (list, tuple) else item


@dataclass(frozen=True)
class Code:
    """An argument that is no literal: how a plan writes it, and what a running graph takes for it."""

    text: str
    value: Any = field(default=None, repr=False, compare=False)


def _literal(item: Any) -> str:
    """Python has no literal for an infinity or a NaN."""
    return f"float('{item}')" if isinstance(item, float) and not math.isfinite(item) else repr(item)


def _evaluated(arguments: Any) -> Any:
    return map_aggregate(arguments, lambda item: item.value if isinstance(item, Code) else item)


@dataclass(frozen=True)
class Foreign(Kernel):
    """A call of the reference that is no operator, as a function of kernels/foreign.py. It passes through."""

    writes: tuple[str, ...] = ()  # the keyword arguments that it may overwrite
    waits: bool = False  # for the device, as a branch on a tensor does

    @classmethod
    def named(cls, name: str, **effects: Any) -> "Foreign":
        return cls("kernels.foreign", name, None, **effects)  # type: ignore[arg-type]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _evaluated((args, kwargs))
        return self.function(*args, **kwargs)


def size_expression(text: str, *tensors: Any) -> int:
    """A symbolic size. Once sizes are fixed, it is read from these tensors, whose names go into `text`."""
    raise TypeError("a size is only ever written out as source")


def pinned(tensor: Any, order: Sequence[int], at_start: bool) -> Any:
    """The tensor as the reference lays it out, and perhaps at the start of its storage. It may be written to."""
    raise TypeError("a pin is replaced before a plan is written")


def updated(previous: Any, write: Any) -> Any:
    """The version of a whole tensor that follows a write to it, or to a view of it."""
    raise TypeError("a version is replaced before a plan is written")


def value(node: Node) -> torch.Tensor:
    """Shape and dtype are exact. Strides are a guess once a move has been applied."""
    found: torch.Tensor = node.meta["val"]
    return found


def memory_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Its axes from the outermost to the innermost. None if it has gaps or overlaps itself."""
    if tensor.is_contiguous():
        return tuple(range(tensor.ndim))
    strides = tensor.stride()
    order = tuple(sorted(range(tensor.ndim), key=lambda axis: -strides[axis]))
    return order if tensor.permute(order).is_contiguous() else None


def is_tensor(candidate: Any) -> bool:
    return isinstance(candidate, Node) and isinstance(candidate.meta.get("val"), torch.Tensor)


def is_number(candidate: Any) -> bool:
    return isinstance(candidate, int | float)


def is_size(candidate: Any) -> bool:
    return isinstance(candidate, Node) and candidate.target is size_expression


def is_symbolic(item: Any) -> bool:
    """Whether a size, a tensor's shape or strides, or anything in a list of those varies within a bucket."""
    if isinstance(item, torch.Tensor):
        return is_symbolic(item.shape) or is_symbolic(item.stride())
    if isinstance(item, list | tuple):
        return any(map(is_symbolic, item))
    return isinstance(item, torch.SymInt) and bool(item.node.expr.free_symbols)


def has_fixed_sizes(node: Node) -> bool:
    """Whether a call looks the same throughout its bucket, as it must for a kernel that is built for one size."""
    return not any(
        is_symbolic(one.meta.get("val")) or one.meta.get(VARIES) or is_size(one)
        for one in (node, *node.all_input_nodes)
    )


def as_operand(graph: Graph, item: Any) -> Any:
    """A symbolic size becomes a new node."""
    if not isinstance(item, torch.SymInt):
        return item
    if not is_symbolic(item):
        return int(item)
    node = graph.call_function(size_expression, ("",))
    node.meta["val"] = item
    return node


def argument(node: Node, name: str) -> Any:
    """By its name in the operator's schema, however it was passed. None if the operator has no such argument."""
    for index, declared in enumerate(node.target._schema.arguments):  # type: ignore[union-attr]
        if declared.name == name:
            return node.args[index] if index < len(node.args) else node.kwargs.get(name, declared.default_value)
    return None


def set_knob(call: Node, keyword: str, setting: Any) -> None:
    """Changes a keyword argument of a kernel's call."""
    assert isinstance(call.target, Kernel)
    call.update_kwarg(keyword, call.target.spelled(setting))


def tensor_argument(node: Node, index: int) -> Node:
    found = node.args[index]
    assert isinstance(found, Node)
    return found


def operation(node: Any) -> str:
    """An ATen call's name without its overload; empty for anything else."""
    is_aten = isinstance(node, Node) and isinstance(node.target, OpOverload) and node.target.namespace == "aten"
    return str(node.target.overloadpacket.__name__) if is_aten else ""


def returned_nodes(output: Node) -> list[Node]:
    found: list[Node] = []
    map_arg(output.args, found.append)
    return found


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def sibling(node: Node, name: str) -> Any:
    """The overload of operator `name` that takes the same arguments as this node's, if there is one."""
    target: Any = node.target
    other = getattr(getattr(aten, name, None), target._overloadname, None)
    same = other and [a.name for a in other._schema.arguments] == [a.name for a in target._schema.arguments]
    return other if same else None
