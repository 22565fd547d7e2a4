"""What a run of the reference leaves: its operator calls, and which value each of them reads."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from kernelarc.compiler.ir import Untraceable

# A size that depends on the data is at least this, so that shapes show which axis is ragged.
RAGGED = 1 << 26
OPEN_END = 1 << 62  # as a slice has, which names none


class NotALoop(Untraceable):
    """Why a reference's iterations cannot be joined."""


@dataclass(eq=False, slots=True)
class Memory:
    version: int = 0  # how often it has been written


@dataclass(eq=False, slots=True)
class Call:
    operator: Any  # None for an input or a constant
    name: str  # of the operator, without its overload or the mark of working in place
    arguments: dict[str, Any]  # all of the schema's, with a `Value` in the place of each tensor
    operands: list["Value"] = field(default_factory=list)
    target: "Value | None" = None  # what it overwrites
    is_view: bool = False
    is_ragged: bool = False  # an operand or a result is of an iteration's rows
    spanned: int = 0  # the rows of the tensor, a span of which it works on

    @property
    def is_joining(self) -> bool:
        """Whether it puts the iterations' spans together again."""
        is_of_spans = self.name in ("cat", "concat") and self.spanned > 0
        return is_of_spans and self.arguments["dim"] == self.operands[0].axis == 0


@dataclass(eq=False, slots=True)
class Value:
    """A result of a call, as it was when it was read."""

    call: Call
    index: int
    like: Tensor  # on the meta device
    key: int  # values that were computed alike have the same
    place: int  # so have those that are the same view of the same memory
    memory: Memory
    version: int
    axis: int | None = None  # whose size depends on the data
    is_of_rows: bool = False  # it has a ragged axis, or is a sum over one
    is_stale: bool = False  # its memory was written through another view, so its call does not explain it

    @property
    def source(self) -> "Value":
        """Its call's first operand."""
        return self.call.operands[0]

    def is_from(self, *names: str) -> bool:
        return self.call.name in names and not self.is_stale


def is_ragged(size: Any) -> bool:
    return isinstance(size, int) and RAGGED <= size < OPEN_END


def ragged_axis(like: Tensor) -> int | None:
    return next((axis for axis, size in enumerate(like.shape) if size >= RAGGED), None)


def items_in(arguments: dict[str, Any]) -> Iterator[Any]:
    for item in arguments.values():
        yield from item if isinstance(item, list | tuple) else (item,)


def mapped(function: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        name: list(map(function, item)) if isinstance(item, list | tuple) else function(item)
        for name, item in arguments.items()
    }


def called(operator: Any, arguments: dict[str, Any]) -> list[Any]:
    """Returns the results of an operator, as a list even if it has one."""
    declared = operator._schema.arguments
    by_place = [arguments[one.name] for one in declared if not one.kwarg_only]
    results = operator(*by_place, **{one.name: arguments[one.name] for one in declared if one.kwarg_only})
    return list(results) if isinstance(results, list | tuple) else [results]


RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")
EXPANSIONS = ("expand", "expand_as", "broadcast_to")
COPIES = ("to", "_to_copy", "type_as", "contiguous", "clone", "alias", "detach")
ZEROS = ("zeros", "zeros_like", "new_zeros")
PRODUCTS = ("linear", "matmul", "mm", "addmm", "einsum")
COUNTS = ("any", "sum", "count_nonzero", "amax")


def is_test_for_any(value: Value) -> bool:
    """Whether it says that a count is not zero."""
    other = value.call.arguments.get("other")
    return type(other) in (int, float) and value.is_from("gt", "greater", "ne", "not_equal") and other == 0


def root_of(mask: Value) -> Value:
    """Returns the mask of which this is a view, a copy or a summary. Both are said to select equally many rows."""
    while mask.is_from(*RESHAPES, *COPIES, *COUNTS) or is_test_for_any(mask) or _is_one_choice(mask):
        mask = mask.source
    return mask


def _is_one_choice(mask: Value) -> bool:
    """Whether it is a column of `chosen == expert`."""
    return mask.is_from("select") and mask.source.is_from("eq") and len(mask.source.call.operands) == 1
