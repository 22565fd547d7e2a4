"""What a run of the reference leaves: its operator calls, with each loop's body once."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.tape import items_in

SPAN = "span"  # a step that slices out a segment's rows
LEADING = "leading"  # one that takes as many rows from the start, as from a table of positions
JOIN = "join"  # one that puts the segments end to end again
NOT_EMPTY = "not empty"  # one that drops the empty segments from a table. Made-up offsets have none
REREAD = "reread"  # one that stands for a tensor after a write to its memory
TURNS = ("t", "numpy_T", "mT", "transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis")


class Reading(enum.Enum):
    """What a table of integers is taken for. Made-up offsets cannot both start at zero and end at a tensor's size."""

    OFFSETS = enum.auto()
    OFFSETS_TO_THE_END = enum.auto()  # for a reference that compares them with that size
    OFFSETS_FROM_ZERO = enum.auto()  # for one that asserts it, or that adds up the lengths itself
    ENDS = enum.auto()  # offsets without the first
    LENGTHS = enum.auto()

    @property
    def has_the_first_offset(self) -> bool:
        return self not in (Reading.ENDS, Reading.LENGTHS)


@dataclass(eq=False)
class Table:
    """A tensor of integers that divides an axis into segments."""

    number: int
    source: "Value"
    reading: Reading
    rows: int | None = None  # of that axis, once something shows them


@dataclass(frozen=True)
class Count:
    """A number that differs from segment to segment: a sum of its lengths, and a constant."""

    factors: tuple[int, ...]  # of its length in each table
    constant: int = 0

    def at(self, lengths: tuple[int, ...]) -> int:
        return sum(factor * length for factor, length in zip(self.factors, lengths, strict=False)) + self.constant


@dataclass(eq=False)
class Memory:
    """What a tensor and its views share."""

    is_whole: bool  # or else it belongs to one iteration
    version: int = 0  # equal writes give equal versions
    written: dict[int, int] = field(default_factory=dict)  # each segment's version, while a loop writes to it
    writes: int = 0  # the steps that do
    has_views: bool = False  # other than spans
    is_read_by_segments: bool = False


@dataclass(eq=False)
class Step:
    operator: Any  # None for an input or a constant, and for the steps that are named above
    name: str  # of the operator, without its overload or the mark of working in place
    arguments: dict[str, Any]  # all of the schema's, with a `Value` for each tensor and a `Count` for each length
    description: Hashable  # the same for steps that compute the same
    is_constant: bool = False  # no input affects it, other than through lengths
    target: Memory | None = None  # which it overwrites
    is_first_use: bool = False  # of that memory, which nothing else views
    results: list["Value"] = field(default_factory=list)

    @property
    def operands(self) -> list["Value"]:
        return [item for item in items_in(self.arguments) if isinstance(item, Value)]


@dataclass(eq=False)
class Value:
    step: Step
    like: Tensor  # on the meta device, with the lengths of the first segment that made it
    key: int  # values that were computed alike have the same
    axes: dict[int, Table]  # the ragged ones, in their order

    @property
    def shape(self) -> list[int]:
        """With all segments' rows along each ragged axis."""
        return [self.axes[at].rows or 0 if at in self.axes else size for at, size in enumerate(self.like.shape)]


class Tape(NamedTuple):
    inputs: list[Value]
    steps: list[Step]  # only those that are needed
    returned: Any  # with a `Value` in the place of each tensor
    tables: list[Table]


def number_in(item: Any) -> float | None:
    """Returns a number as it is, and the one that a constant is filled with."""
    if isinstance(item, Value):
        item = item.step.arguments.get("fill_value")
    return item if isinstance(item, int | float) else None
