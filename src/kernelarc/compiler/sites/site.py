"""What all kinds of sites share: their key, their operands, and the program that runs one alone."""

import abc
import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from kernelarc.compiler.ir import FROM_INPUTS, is_tensor, operation, value
from kernelarc.compiler.move import Phase
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.segments import AS_IT_IS
from kernelarc.compiler.symbolic import tuned
from kernelarc.problem.candidate import content_hash
from kernelarc.runtime.torch_compat.core import pytree

_KEPT_META = ("val", "device", FROM_INPUTS, AS_IT_IS)  # what families read of a call
_UNNAMED = ("to", "reshape", "flatten", "contiguous", "permute", "slice", "chunk", "split", "split_with_sizes", "")


class Operand(NamedTuple):
    """Enough to draw an input of a site from a normal distribution. A boolean one is true where that is not zero."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    deviation: float
    mean: float


@dataclass(frozen=True, eq=False)
class Site(abc.ABC):
    """Calls at one place in a graph. Each kind of site is a subclass."""

    phases: ClassVar[tuple[Phase, ...]]  # a move takes the sites that list its phase
    takes_any_size: ClassVar[bool] = False  # it is also found among guarded sizes, and is then known by the tuned ones

    calls: Sequence[Node]  # each after those that it reads
    results: Sequence[Node]

    @classmethod
    @abc.abstractmethod
    def find(cls, program: Program) -> Sequence["Site"]:
        """Returns the sites of this kind. No call that one of them replaces belongs to another."""

    @property
    @abc.abstractmethod
    def roots(self) -> list[Node]:
        """The calls by which families find it."""

    @property
    @abc.abstractmethod
    def label(self) -> str: ...

    @property
    @abc.abstractmethod
    def flop(self) -> int: ...

    @abc.abstractmethod
    def distribution(self, node: Node) -> tuple[float, float]:
        """Returns an input's deviation and mean, such that the sums are near 1, where every step of the site shows."""

    def layout(self, node: Node) -> Tensor:
        """Returns an input as a plan would hand it over."""
        return value(node)

    def lay_out_results(self, alone: Program) -> None:
        """Says in which memory order the site's program must return its results."""
        alone.contiguous_outputs = (True,) * len(self.results)

    @property
    def is_tuned(self) -> bool:
        """Whether drawn operands rank its kernels as real ones would."""
        return True

    @property
    def dtype(self) -> str:
        """The type of its products, or `tfloat32` where PyTorch rounds FP32 ones."""
        return dtype_name(self.roots[0])

    @functools.cached_property
    def inputs(self) -> list[Node]:
        read = (operand for call in self.calls for operand in call.all_input_nodes)
        return [operand for operand in dict.fromkeys(read) if operand not in self.calls]

    @functools.cached_property
    def operands(self) -> list[Operand]:
        found = []
        for node in self.inputs:
            tensor = self.layout(node)
            deviation, mean = self.distribution(node)
            shape = tuple(map(tuned, tensor.shape))
            found.append(Operand(dtype_name(node), shape, tuple(map(tuned, tensor.stride())), deviation, mean))
        return found

    @functools.cached_property
    def key(self) -> str:
        """The same for equal sites, in any graph: it is of calls, sizes, strides and dtypes, and of no name."""
        numbers: dict[Node, Any] = {node: f"%{number}" for number, node in enumerate([*self.inputs, *self.calls])}
        calls = [(str(call.target), map_arg((call.args, call.kwargs), numbers.__getitem__)) for call in self.calls]
        layouts = [operand[:3] for operand in self.operands]
        return content_hash(json.dumps([layouts, calls, [numbers[node] for node in self.results]], default=str), 12)

    @property
    def moved_bytes(self) -> int:
        return sum(value(node).nbytes for node in (*self.inputs, *self.results))

    @property
    def can_run_alone(self) -> bool:
        return all(is_tensor(node) and self.can_draw(node) for node in self.inputs)

    def can_draw(self, node: Node) -> bool:
        return value(node).is_floating_point()

    def alone(self, within: Program) -> Program:
        """Returns the site as a program that takes its inputs, and returns a tuple of its results."""
        graph = Graph()
        copies: dict[Node, Node] = {}
        for position, node in enumerate(self.inputs):
            copies[node] = graph.placeholder(f"input_{position}")
            copies[node].meta = {"val": self.layout(node), "path": (pytree.SequenceKey(position),), FROM_INPUTS: True}
        for call in self.calls:
            copies[call] = graph.node_copy(call, copies.__getitem__)
            copies[call].meta = {key: call.meta[key] for key in _KEPT_META if key in call.meta}
        graph.output(tuple(copies[node] for node in self.results))
        program = Program(within.target, graph, sizes=within.sizes)
        self.lay_out_results(program)
        return program


def dtype_name(node: Node) -> str:
    return str(value(node).dtype).removeprefix("torch.")


def step_names(calls: Iterable[Node]) -> list[str]:
    """Returns the names of the calls that compute something, for a label."""
    return [name for name in map(operation, calls) if name not in _UNNAMED]
