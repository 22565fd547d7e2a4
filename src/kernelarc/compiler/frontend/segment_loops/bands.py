"""Reads a mask that a segment makes from its lengths alone, by making it at several lengths."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.tape import COPIES, EXPANSIONS, RESHAPES, NotALoop, called, mapped
from kernelarc.compiler.frontend.segment_loops.tape import TURNS, Count, Step, Value
from kernelarc.compiler.patterns.segments import LOWEST_FILL
from kernelarc.kernels.ragged.plain import UNLIMITED, visible

_HOST = torch.device("cpu")
_LONGEST = 4400  # at which a mask is made
_SHORT_LENGTHS = ((1, 1), (2, 2), (1, 4), (3, 8), (8, 3), (7, 7))
# What these make of positions changes only where their own numbers say. So one length beyond those stands for all.
_STEPS = {*COPIES, *EXPANSIONS, *RESHAPES, *TURNS, "", "full", "fill", "arange", "masked_fill", "where", "triu", "tril"}
_STEPS |= {"add", "sub", "rsub", "abs", "neg", "eq", "ne", "lt", "le", "gt", "ge", "__and__", "__or__"}
_STEPS |= {"logical_not", "logical_and", "logical_or", "bitwise_not", "bitwise_and", "bitwise_or"}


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
        return Band(_shorter(self.before, other.before), _shorter(self.after, other.after), self.from_start)


def _shorter(*reaches: int) -> int:
    return min((reach for reach in reaches if reach != UNLIMITED), default=UNLIMITED)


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


def _furthest_edge(value: Value, is_compared: bool = False) -> float:
    """Returns a bound on the distance between a query and a key at which it may change."""
    step = value.step
    is_compared |= value.like.dtype == torch.bool
    if step.name not in _STEPS and (is_compared or step.name != "mul"):
        raise NotALoop(f"it makes a mask with {step.name}")
    numbers: list[float] = [item.constant for item in step.arguments.values() if isinstance(item, Count)]
    if is_compared or step.name in ("triu", "tril"):
        numbers += [item for item in step.arguments.values() if isinstance(item, int | float) and item > LOWEST_FILL]
    return sum(map(abs, numbers)) + sum(_furthest_edge(operand, is_compared) for operand in step.operands)


def _reach(is_inside: Tensor) -> int:
    """How far a run goes on, from a query's own key."""
    return UNLIMITED if is_inside.all() else int(is_inside.byte().argmin()) - 1


def mask_in(value: Value) -> Mask:
    """`value` is a constant with two ragged axes."""
    q_table, k_table = value.axes.values()
    edge = _furthest_edge(value)
    if not 2 * edge < _LONGEST:
        raise NotALoop("its window is too wide to be read")

    def at(queries: int, keys: int) -> Tensor:
        lengths = (queries, keys) if q_table.number == 0 else (keys, queries)
        return _made(value, lengths, {}).movedim(tuple(value.axes), (-2, -1))

    long = int(2 * edge) + 16
    lengths = [(long, long), (3, long), (long, 3), *_SHORT_LENGTHS]
    samples = [at(queries, keys) for queries, keys in lengths if queries == keys or q_table is not k_table]
    own = long // 2
    row = samples[0].reshape(-1, long, long)[0, own]
    inside = row[own]
    outside = row[int((row == inside).byte().argmin())]
    before = _reach(row[: own + 1].flip(0) == inside)
    after = _reach(row[own:] == inside)
    for band in (Band(before, after, from_start=False), Band(before, after, from_start=True)):
        seen = (visible(sample.shape[-2], sample.shape[-1], *band, _HOST) for sample in samples)
        if all((sample == inside.where(is_seen, outside)).all() for sample, is_seen in zip(samples, seen, strict=True)):
            return Mask(band, inside.item(), outside.item())
    raise NotALoop("its mask is neither causal nor a window")
