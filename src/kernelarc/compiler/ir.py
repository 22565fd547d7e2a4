"""One shape's computation while moves work on it: a graph of ATen calls, and how it is to be run."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from kernelarc.device.target import Target
from kernelarc.runtime.torch_compat.core import OpOverload

aten = torch.ops.aten

# Keys in a node's `meta`.
STORAGE = "storage"  # which memory its result had in the trace
ALIASES = "aliases"  # that memory was an operand's, whatever the operator's schema says
RETURNED_VIEW = "returned view"  # see returns.py


@dataclass(frozen=True)
class Kernel:
    """A function in a file that exports bundle. The compiler cannot see into it."""

    module: str  # below `kernelarc`
    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a kernel is only ever written out as source")


@dataclass(frozen=True)
class Code:
    """An argument that is written out as it stands."""

    text: str


def size_expression(text: str, *tensors: Any) -> int:
    """A number that follows the sizes of tensors, whose names go into `text`."""
    raise TypeError("a size is only ever written out as source")


@dataclass(frozen=True)
class Interface:
    """The reference from outside, which is known even if it does not trace. Tensors are on the meta device."""

    function: Callable[..., Any]
    inputs: list[Any]
    outputs: Any
    quantises: bool


@dataclass
class Program:
    target: Target
    graph: Graph | None  # None if the reference does not trace
    untraced_because: str = ""
    depends_on_data: bool = False  # in its sizes or control flow, and does not trace for that
    updates_inputs: bool = False
    has_varying_inputs: bool = False
    fills_the_device: bool = False
    is_bucketed: bool = False
    has_parts: bool = False  # that trace, though it does not
    entry: str = "run"  # the function of the reference that it stands for
    contiguous_outputs: tuple[bool, ...] = ()  # as the reference returns them
    permuted_outputs: dict[int, tuple[int, ...]] = field(default_factory=dict)  # memory orders of other dense ones
    saved_outputs: int = 0  # how many of the last no caller sees, such as those for a backward pass
    compile_options: dict[str, Any] | None = None  # Inductor's, if it compiles the ATen calls
    is_stock: bool = False  # compiled as a user would, without the safe options: the baseline
    is_direct: bool = False  # Inductor's code is called without Dynamo
    is_ahead: bool = False  # or is built as a library
    captured: bool = False  # replayed as a CUDA graph
    is_branched: bool = False  # in which independent calls run side by side
    files: dict[str, str] = field(default_factory=dict)  # generated modules that it calls
    definitions: dict[str, str] = field(default_factory=dict)  # module-level names that it reads
    findings: dict[Any, Any] = field(default_factory=dict)  # slow analyses, shared by all copies
    interface: Interface | None = None

    def copy(self) -> "Program":
        graph = None
        if self.graph is not None:
            graph = Graph()
            graph.output(graph.graph_copy(self.graph, {}))
        return dataclasses.replace(self, graph=graph, files=dict(self.files), definitions=dict(self.definitions))

    @property
    def nodes(self) -> list[Node]:
        return [] if self.graph is None else list(self.graph.nodes)

    @property
    def mutates(self) -> bool:
        return any(map(is_mutation, self.nodes))

    @property
    def rests_on_strides(self) -> bool:
        """Whether other strides could change a result: by what a write through a view reaches, or by a raw offset."""
        return any(is_mutation(node) or operation(node).startswith("as_strided") for node in self.nodes)

    @property
    def capturer(self) -> str:
        return "graphed_with_updates" if self.updates_inputs else "graphed"

    @contextlib.contextmanager
    def before(self, node: Node) -> Iterator[None]:
        with node.graph.inserting_before(node):
            yield

    def call(self, target: Any, *args: Any, like: torch.Tensor | None = None, **kwargs: Any) -> Node:
        """Adds a node. Its shape and dtype are those of `like`, or else inferred."""
        assert self.graph is not None
        name = target.name if isinstance(target, Kernel) else target.__name__.split(".")[0]
        node = self.graph.create_node("call_function", target, args, kwargs, name=name)
        node.meta["val"] = infer(target, args, kwargs) if like is None else like
        return node

    def transposed(self, node: Node) -> Node:
        rank = value(node).ndim
        return self.permuted(node, [*range(rank - 2), rank - 1, rank - 2])

    def permuted(self, node: Node, order: Sequence[int]) -> Node:
        if node.target is aten.permute.default:
            node, order = tensor_argument(node, 0), [argument(node, "dims")[axis] for axis in order]
        return node if list(order) == sorted(order) else self.call(aten.permute.default, node, list(order))

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value(node).dtype == dtype else self.call(aten.to.dtype, node, dtype)

    def replace(self, old: Node, new: Node) -> None:
        """Strides may change, unless something depends on them."""
        # The fused kernels of attention need a unit stride.
        is_turned = is_tensor(old) and value(new).stride()[-1:] != value(old).stride()[-1:]
        attends = is_turned and any("scaled_dot_product" in operation(node) for node in self.nodes)
        if self.rests_on_strides or (attends and value(old).is_contiguous()):
            order = memory_order(value(old))
            with self.before(old):
                new = new if order is None else in_order(self, new, order)
                if any(operation(node).startswith("as_strided") for node in self.nodes):
                    new = self.call(aten.clone.default, new)  # at the start of its storage
        old.replace_all_uses_with(new)
        old.graph.erase_node(old)

    def prune(self) -> None:
        for node in reversed(self.nodes):
            has_effect = is_mutation(node) or operation(node) == "_assert_async"
            if node.op == "call_function" and not node.users and not has_effect:
                node.graph.erase_node(node)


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


def in_order(program: Program, node: Node, order: Sequence[int]) -> Node:
    """Dense, with that memory order. It is a copy only if it must be."""
    dense = program.call(aten.contiguous.default, program.permuted(node, order))
    return program.permuted(dense, [order.index(axis) for axis in range(len(order))])


def is_tensor(candidate: Any) -> bool:
    return isinstance(candidate, Node) and isinstance(candidate.meta.get("val"), torch.Tensor)


def is_number(candidate: Any) -> bool:
    return isinstance(candidate, int | float)


def infer(target: Any, args: Any, kwargs: Any) -> Any:
    return target(*map_arg(args, value), **map_arg(kwargs, value))


def argument(node: Node, name: str) -> Any:
    """By its name in the operator's schema, however it was passed. None if the operator has no such argument."""
    for index, declared in enumerate(node.target._schema.arguments):  # type: ignore[union-attr]
        if declared.name == name:
            return node.args[index] if index < len(node.args) else node.kwargs.get(name, declared.default_value)
    return None


def set_code(node: Node, keyword: str, text: str) -> None:
    node.update_kwarg(keyword, Code(text))  # type: ignore[arg-type]


def tensor_argument(node: Node, index: int) -> Node:
    found = node.args[index]
    assert isinstance(found, Node)
    return found


def operation(node: Any) -> str:
    """An ATen call's name without its overload; empty for anything else."""
    is_aten = isinstance(node, Node) and isinstance(node.target, OpOverload)
    return str(node.target.overloadpacket.__name__) if is_aten else ""


def is_mutation(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and bool(node.target._schema.is_mutable)


def written_by(node: Node) -> list[Node]:
    """The operands that its schema says it overwrites."""
    found: list[Node] = []
    if is_mutation(node):
        for declared in node.target._schema.arguments:  # type: ignore[union-attr]
            if declared.is_write:
                map_arg(argument(node, declared.name), found.append)
    return found


def may_alias(node: Node) -> bool:
    """Whether its result can share memory with something else."""
    if isinstance(node.target, Kernel):
        return False
    if node.target is operator.getitem:
        return may_alias(tensor_argument(node, 0))
    if not isinstance(node.target, OpOverload) or node.meta.get(ALIASES):
        return True
    # These return their input when they have nothing to do, though their schemas do not say so.
    if operation(node) in ("type_as", "dropout", "einsum", "broadcast_tensors", "meshgrid", "sum_to_size"):
        return True
    return any(result.alias_info for result in node.target._schema.returns) or operation(node).startswith("atleast_")


def owners_of(nodes: Iterable[Node]) -> dict[Node, set[Node]]:
    """For each, the nodes that made the memory which its result may share."""
    owners: dict[Node, set[Node]] = {}
    for node in nodes:
        shared = node.all_input_nodes if node.op == "call_function" and may_alias(node) else []
        is_cast = operation(node) in ("to", "type_as")
        if is_cast and value(node).dtype != value(shared[0]).dtype:
            shared = []
        elif is_cast or node.meta.get("reuses") or getattr(node.target, "is_view", False):
            shared = shared[:1]
        owners[node] = set[Node]().union(*map(owners.__getitem__, shared)) or {node}
    return owners


def nothing_mutates_between(first: Node, last: Node) -> bool:
    """If so, what `first` reads may be read at `last` instead."""
    while first is not last and first.op != "output":
        if is_mutation(first := first.next):
            return False
    return True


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
