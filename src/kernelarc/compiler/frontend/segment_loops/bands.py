"""Reads a mask that a segment makes from its lengths alone, by making it at several lengths."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.tape import COPIES, EXPANSIONS, RESHAPES, NotALoop, called, mapped
from kernelarc.compiler.frontend.segment_loops.tape import TURNS, Count, Step, Value
from kernelarc.kernels.ragged.plain import UNLIMITED, visible

_HOST = torch.device("cpu")
_LONGEST = 4400  # at which a mask is made
_SHORT_LENGTHS = ((1, 1), (2, 2), (1, 4), (3, 8), (8, 3), (7, 7))
# What these make of positions changes only where their own numbers say. So one length beyond those stands for all.
_MOVES_THE_EDGE = {"arange", "add", "sub", "rsub", "triu", "tril", "eq", "ne", "lt", "le", "gt", "ge"}
_KEEPS_THE_EDGE = {*COPIES, *EXPANSIONS, *RESHAPES, *TURNS, "", "full", "fill", "masked_fill", "where", "abs", "neg"}
_KEEPS_THE_EDGE |= {"logical_not", "logical_and", "logical_or", "bitwise_not", "bitwise_and", "bitwise_or"}
_KEEPS_THE_EDGE |= {"__and__", "__or__"}


class Band(NamedTuple):
    """The keys that a query sees, as the kernels take them."""

    before: int = UNLIMITED
    after: int = UNLIMITED
    from_start: bool = False

    def within(self, other: "Band") -> "Band":
        if ALL_KEYS in (self, other):
            return other if self == ALL_KEYS else self
        if self.from_start != other.from_start:
            raise NotALoop("its masks are aligned differently")
        before, after = (
            min({*reaches} - {UNLIMITED}, default=UNLIMITED) for reaches in zip(self[:2], other[:2], strict=True)
        )
        return Band(before, after, self.from_start)


ALL_KEYS = Band()


class Mask(NamedTuple):
    """A tensor whose first ragged axis is of queries, and which has one number inside a band and one outside it."""

    band: Band
    inside: float
    outside: float


def _made(value: Value, lengths: tuple[int, ...], made: dict[Step, list[Tensor]]) -> Tensor:
    def concrete(item: Any) -> Any:
        if isinstance(item, Value):
            return _made(item, lengths, made)
        return item.at(lengths) if isinstance(item, Count) else item

    step = value.step
    if step not in made:
        arguments = mapped(concrete, step.arguments)
        if "device" in arguments:
            arguments["device"] = _HOST
        made[step] = called(step.operator, arguments) if step.operator else [arguments["constant"].to(_HOST)]
    return made[step][step.results.index(value)]


def _furthest_edge(value: Value) -> float:
    step = value.step
    numbers = [item.constant for item in step.arguments.values() if isinstance(item, Count)]
    if step.name in _MOVES_THE_EDGE:
        numbers += [item for item in step.arguments.values() if isinstance(item, int | float)]
        numbers += [one.step.arguments.get("fill_value") or 0 for one in step.operands if not one.axes]
    elif step.name not in _KEEPS_THE_EDGE and not (
        step.name == "mul" and len(value.axes) == 2 and value.like.is_floating_point()
    ):
        raise NotALoop(f"it makes a mask with {step.name}")
    return sum(map(abs, numbers)) + sum(map(_furthest_edge, step.operands))


def _reach(is_inside: Tensor) -> int:
    """How far a run goes on, from a query's own key."""
    return UNLIMITED if is_inside.all() else int(is_inside.byte().argmin()) - 1


def mask_in(value: Value) -> Mask:
    """`value` is a constant with two ragged axes."""
    q_table, k_table = value.axes.values()
    long = 2 * _furthest_edge(value) + 16
    if long > _LONGEST:
        raise NotALoop("its window is too wide to be read")

    def at(queries: int, keys: int) -> Tensor:
        lengths = (queries, keys) if q_table.number == 0 else (keys, queries)
        return _made(value, lengths, {}).movedim(tuple(value.axes), (-2, -1))

    long = int(long)
    samples = [
        at(long, long),
        *(at(*sizes) for sizes in _SHORT_LENGTHS if q_table is not k_table or sizes[0] == sizes[1]),
    ]
    if q_table is not k_table:
        samples += [at(3, long), at(long, 3)]
    own = long // 2
    row = samples[0].reshape(-1, long, long)[0, own]
    inside = row[own]
    outside = row[int((row == inside).byte().argmin())]
    before = _reach(row[: own + 1].flip(0) == inside)
    after = _reach(row[own:] == inside)
    for band in (Band(before, after, from_start=False), Band(before, after, from_start=True)):
        expected = (torch.where(visible(*sample.shape[-2:], *band, _HOST), inside, outside) for sample in samples)
        if all((sample == wanted).all() for sample, wanted in zip(samples, expected, strict=True)):
            return Mask(band, inside.item(), outside.item())
    raise NotALoop("its mask is neither causal nor a window")
