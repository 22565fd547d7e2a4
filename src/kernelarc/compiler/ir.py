"""One shape's computation while moves work on it: a graph of operator calls, and how it is to be run.

No value in the graph ever changes: a write gives a new version of its tensor, which later calls take instead.
So a move may read any operand at any later place. See frontend/functional.py and schedule/write_back.py.
"""

import contextlib
import dataclasses
import enum
import functools
import importlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from kernelarc.device.target import Target
from kernelarc.runtime.torch_compat.core import OpOverload

if TYPE_CHECKING:
    from kernelarc.compiler.symbolic import SymbolicSizes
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

_STATISTICS = ("running_mean", "running_var")
_WITH_DENSE_ROWS = ("linear", "matmul", "addmm", "layer_norm", "native_layer_norm")  # whatever their operands' strides


class Untraceable(Exception):
    """Why a reference has no graph."""


class Role(enum.Enum):
    """What an input is to the caller."""

    ACTIVATION = enum.auto()  # usually another tensor in each call
    WEIGHT = enum.auto()  # usually the same tensor in each call, though its values may change. It is read in place
    STATE = enum.auto()  # the reference updates it in place


@dataclass(frozen=True)
class Kernel:
    """A function in a file that exports carry. A plan calls it directly, and a graph through its operator."""

    module: str  # below `kernelarc`
    name: str
    operator: "Operator" = field(repr=False)
    needs_gpu: bool = field(default=True, repr=False)  # elsewhere, a graph runs the operator's definition
    overwrites: bool = field(default=False, repr=False)  # its first argument, which nothing else may read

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
            return Code(f"{self.module.rpartition('.')[2]}.{item!r}", item)
        return type(item)(map(self.spelled, item)) if type(item) in (list, tuple) else item


@dataclass(frozen=True)
class Code:
    """An argument that is no literal: how a plan writes it, and what a running graph takes for it."""

    text: str
    value: Any = field(default=None, repr=False, compare=False)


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


class Reshape(NamedTuple):
    """A call such as `unsqueeze_` on an input, which the caller sees afterwards."""

    path: Any  # of the input
    operator: Any
    arguments: tuple[Any, ...]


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
    has_a_long_loop: bool = False  # over slices, and does not trace for that
    updates_inputs: bool = False
    reshapes: Sequence[Reshape] = ()  # of its inputs, which come after all else
    has_varying_inputs: bool = False
    fills_the_device: bool = False
    is_bucketed: bool = False
    sizes: "SymbolicSizes | None" = None  # of its bucket, for as long as its tensors have symbolic shapes
    has_guards: bool = False  # its sizes are not a bucket's, but all that its guards allow. See symbolic.py
    has_parts: bool = False  # that trace, though it does not
    weight_parameters: tuple[int, ...] = ()  # the places of the reference's parameters that hold its weights
    entry: str = "run"  # the function of the reference that it stands for
    is_backward: bool = False  # the backward pass of that function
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
    def output(self) -> Node:
        assert self.graph is not None
        output: Node = next(iter(reversed(self.graph.nodes)))
        return output

    @property
    def state(self) -> list[Node]:
        """The inputs that it updates in place."""
        return [node for node in self.nodes if node.op == "placeholder" and self.role(node) is Role.STATE]

    def role(self, placeholder: Node) -> Role:
        """A weight that the reference updates, such as a running mean, is state."""
        if placeholder.meta.get(STATE):
            return Role.STATE
        return Role.WEIGHT if placeholder.meta["path"][0].idx in self.weight_parameters else Role.ACTIVATION

    @functools.cached_property
    def _fused_attention(self) -> set[Node]:
        """`call` and `replace` keep it up to date."""
        return set(filter(_is_fused_attention, self.nodes))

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
        name = target.__name__.split(".")[0]
        if isinstance(target, Kernel):
            args = target.spelled(args)
            kwargs = {keyword: target.spelled(item) for keyword, item in kwargs.items()}
        if self.sizes:
            args, kwargs = map_aggregate((args, kwargs), functools.partial(as_operand, self.graph))
        node = self.graph.create_node("call_function", target, args, kwargs, name=name)
        node.meta["val"] = self.infer(target, args, kwargs) if like is None else like
        if _is_fused_attention(node):
            self._fused_attention.add(node)
        return node

    def infer(self, target: Any, args: Any, kwargs: Any) -> Any:
        """What a call would give, on the meta device."""
        args, kwargs = map_arg((args, kwargs), value)
        if self.sizes and is_symbolic([args, list(kwargs.values())]):
            with self.sizes.fake_mode:
                return target(*args, **kwargs)
        return target(*args, **kwargs)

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
        """Also erases `old`. Strides may change."""
        # The fused kernels of attention need a unit stride.
        is_turned = is_tensor(old) and value(new).stride()[-1:] != value(old).stride()[-1:]
        if is_turned and self._fused_attention and value(old).is_contiguous() and _lays_out_attention(old):
            with self.before(old):
                new = self.call(aten.contiguous.default, new)
        old.replace_all_uses_with(new)
        self.erase(old)

    def erase(self, node: Node) -> None:
        """Erases a call that nothing uses, and the calls that only it needed."""
        unused = [node]
        while unused:
            node = unused.pop()
            operands = node.all_input_nodes
            self._fused_attention.discard(node)
            node.graph.erase_node(node)
            unused += filter(_is_dead, operands)

    def prune(self) -> None:
        """Erases every call that nothing needs. It looks at the whole graph, so a move calls it once."""
        for node in reversed(self.nodes):
            if _is_dead(node):
                node.graph.erase_node(node)


def _is_fused_attention(node: Node) -> bool:
    return "scaled_dot_product" in operation(node)


def _lays_out_attention(node: Node) -> bool:
    """Whether its strides may pass from call to call, as far as an operand of fused attention."""
    seen = set(node.users)
    waiting = list(seen)
    while waiting:
        user = waiting.pop()
        if _is_fused_attention(user):
            return True
        if operation(user) not in _WITH_DENSE_ROWS:
            waiting += user.users.keys() - seen
            seen.update(user.users)
    return False


def _is_dead(node: Node) -> bool:
    if node.op != "call_function" or node.users:
        return False
    return not (node.target is updated or is_mutation(node) or is_unknown(node) or operation(node) == "_assert_async")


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


def is_unknown(node: Node) -> bool:
    """Whether it calls something from outside ATen. Moves know only what it writes, and a plan calls it as it is."""
    return isinstance(node.target, Foreign) or (isinstance(node.target, OpOverload) and node.target.namespace != "aten")


def waits_for_others(node: Node) -> bool:
    """Whether the host waits in it, for the device or for other processes. No CUDA graph can hold such a call."""
    if isinstance(node.target, Foreign):
        return node.target.waits
    return "c10d" in getattr(node.target, "namespace", "") or operation(node) in ("item", "_local_scalar_dense")


def is_mutation(node: Node) -> bool:
    if isinstance(node.target, Foreign):
        return bool(written_by(node))
    if not isinstance(node.target, OpOverload):
        return False
    return bool(node.target._schema.is_mutable or _updated_statistics(node))


def _updated_statistics(node: Node) -> list[Node]:
    """A norm that trains updates these, though its schema does not say so."""
    if "_norm" not in operation(node) or not (argument(node, "training") or argument(node, "use_input_stats")):
        return []
    return [found for name in _STATISTICS if (found := argument(node, name))]


def written_by(node: Node) -> list[Node]:
    """The operands that it overwrites."""
    found: list[Node] = []
    if isinstance(node.target, Foreign):
        map_arg([node.kwargs[name] for name in node.target.writes], found.append)
        return list(filter(is_tensor, found))
    if is_mutation(node):
        for declared in node.target._schema.arguments:  # type: ignore[union-attr]
            if declared.is_write:
                map_arg(argument(node, declared.name), found.append)
    return found or _updated_statistics(node)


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


def aliased_operands(node: Node) -> list[Node]:
    """The operands whose memory its result may share, under any strides."""
    if node.op != "call_function" or node.meta.get("val") is None or is_size(node) or not may_alias(node):
        return []
    operands = node.all_input_nodes
    name = operation(node)
    if name in ("to", "type_as"):
        return operands[:1] if value(node).dtype == value(operands[0]).dtype else []
    if name == "einsum" and len(operands) > 1:
        return []
    if node.target in (pinned, updated) or getattr(node.target, "is_view", False):
        return operands[:1]
    return written_by(node) or operands


def owners_of(nodes: Iterable[Node]) -> dict[Node, set[Node]]:
    """For each, the nodes that made the memory which its result may share."""
    owners: dict[Node, set[Node]] = {}
    for node in nodes:
        owners[node] = set[Node]().union(*map(owners.__getitem__, aliased_operands(node))) or {node}
    return owners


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
