"""One shape's computation while moves work on it: a graph of operator calls, and how it is to be run."""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from kernelarc.compiler.effects import is_mutation, is_unknown
from kernelarc.compiler.ir import (
    STATE,
    Kernel,
    argument,
    as_operand,
    aten,
    is_symbolic,
    is_tensor,
    operation,
    tensor_argument,
    updated,
    value,
)
from kernelarc.device.target import Target
from kernelarc.runtime.torch_compat.core import pytree

if TYPE_CHECKING:
    from kernelarc.compiler.symbolic import SymbolicSizes

_WITH_DENSE_ROWS = ("linear", "matmul", "addmm", "layer_norm", "native_layer_norm")  # whatever their operands' strides


class Role(enum.Enum):
    """What an input is to the caller."""

    ACTIVATION = enum.auto()  # usually another tensor in each call
    WEIGHT = enum.auto()  # usually the same tensor in each call, though its values may change. It is read in place
    STATE = enum.auto()  # the reference updates it in place


class OnDevice(pytree.SequenceKey[Any]):
    """Ends the path of a float that a plan gets as a tensor in a list. See frontend/scalars.py."""

    def get(self, sequence: Any) -> torch.Tensor:
        return torch.tensor(sequence, dtype=torch.float64)


class Reshape(NamedTuple):
    """A call such as `unsqueeze_` on an input, which the caller sees afterwards."""

    path: Any  # of the input
    operator: Any
    arguments: tuple[Any, ...]


class RaggedGuess(NamedTuple):
    """What a reference may be computing, in plain PyTorch. It takes the same inputs."""

    function: Callable[..., Any]
    tables: frozenset[int]  # the inputs that divide a batch into segments, by their places among the leaves
    page_offsets: int | None = None  # the one of those that divides a list of pages
    totals: frozenset[int] = frozenset()  # the rows that they divide, which tell a table of lengths from one of ends


Confirm = Callable[[Sequence[RaggedGuess]], list[bool]]  # the guard's word on each


def confirm_none(guesses: Sequence[RaggedGuess]) -> list[bool]:
    return [False] * len(guesses)


@dataclass(frozen=True)
class Interface:
    """The reference from outside, which is known even if it does not trace. Tensors are on the meta device."""

    function: Callable[..., Any]
    inputs: list[Any]
    outputs: Any
    quantises: bool
    seconds: float = 0.0  # of a call
    confirm: Confirm = confirm_none  # its caller holds the device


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
    varying_inputs: tuple[int, ...] = ()  # their places, until it is traced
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
    keeps_roundings: bool = False  # under any of those options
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

    def continue_from(self, rewritten: "Program") -> None:
        """Takes over the graph of a copy that a move has rewritten before."""
        copy = rewritten.copy()
        self.graph = copy.graph
        self.files |= copy.files
        vars(self).pop("_fused_attention", None)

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

    @property
    def floats_on_device(self) -> list[int]:
        """The places of the parameters that are floats to the caller, and tensors here."""
        paths = [node.meta["path"] for node in self.nodes if node.op == "placeholder"]
        return [path[0].idx for path in paths if isinstance(path[-1], OnDevice)]

    @property
    def varies_on_the_host(self) -> bool:
        return self.has_varying_inputs and not self.floats_on_device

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

    def restore_order(self) -> None:
        """Moves each call that reads a later one behind that. All others keep their order."""
        output = self.output
        placed: set[Node] = set()
        waiting: dict[Node, list[Node]] = {}  # for each node, those that cannot come before it
        for node in self.nodes[:-1]:
            ready = [node]
            while ready:
                node = ready.pop()
                if missing := next((operand for operand in node.all_input_nodes if operand not in placed), None):
                    waiting.setdefault(missing, []).append(node)
                    continue
                output.prepend(node)
                placed.add(node)
                ready += reversed(waiting.pop(node, []))
        assert not waiting, "the graph has a cycle"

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


def in_order(program: Program, node: Node, order: Sequence[int]) -> Node:
    """Dense, with that memory order. It is a copy only if it must be."""
    dense = program.call(aten.contiguous.default, program.permuted(node, order))
    return program.permuted(dense, [order.index(axis) for axis in range(len(order))])
