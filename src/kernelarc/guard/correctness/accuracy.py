"""The rule where nobody has stated a tolerance: a candidate is as accurate as the reference, on every element.

Two tests make it up. The first holds an output's RMS error and its worst element to a multiple of the reference's own.
It measures at the scale of a row, and so cannot see a wrong element that is small. The second holds each element to how
far other roundings move it in the reference. Both run the reference again only while something is unexplained.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from kernelarc.guard.correctness import compare, distance
from kernelarc.guard.correctness.compare import Pair, Results
from kernelarc.guard.correctness.distance import Distance
from kernelarc.guard.fault import Fault, Unstable
from kernelarc.problem.shapes import Traits

_TIMES_OWN_RMS = 4
_TIMES_OWN_WORST = 6
_TIMES_OWN_TIES = 3
# In FP32 the order of a sum can cost ten times the error, while the next format down costs a thousand times.
_TIMES_FINE = 8
_FINE_ERROR = 1e-5
_TIMES_REROUNDED = 3  # an element's error, over the most that other roundings move it
_JUMP = 8  # a row whose error is this many times the median row's has chosen otherwise
_UNSTABLE = 0.5  # the reference's own RMS error, at which its answer is mostly noise
_MOST_RUNS = 32
_RUNS_IF_HOPELESS = 6
_MOST_FAILED_RUNS = 4
# What an output's own rounding allows, in its epsilons. Libraries' FP32 exponentials and the like are right to a few
# units, and less so on a hidden round's extreme values.
_NARROW_RMS_UNITS = 0.5
_NARROW_WORST_UNITS = 4
_FINE_UNITS = 16
_FINE_UNITS_IF_HIDDEN = 1024
_ROW_SHARE = 2**-12
_ENOUGH_ELEMENTS = 256  # for an error measured on one draw to hold for the next


class Reruns(Protocol):
    """Other runs of the reference on the same inputs."""

    @property
    def traits(self) -> Traits: ...

    @property
    def exact(self) -> Results | None: ...

    def rerounded(self, least_epsilon: float) -> Results | None: ...


class Limits(NamedTuple):
    """In units of an output's scale: see `Distance`."""

    rms: float = 0.0
    worst: float = 0.0
    ties: int = 0  # rows that may have chosen otherwise, and are left out of the other two

    def widened(self, other: "Limits") -> "Limits":
        return Limits(max(self.rms, other.rms), max(self.worst, other.worst), max(self.ties, other.ties))


def require_accuracy(
    pairs: Sequence[Pair], reruns: Reruns, known: dict[str, Limits], *, thorough: bool, hidden: bool = False
) -> None:
    """Raises Fault; in a hidden round, also Unstable.

    `known` keeps each output's limits for later draws. Floats get the second test only if it is `thorough`.
    """
    differing = [pair for pair in pairs if not compare.same_bits(pair.actual, pair.expected)]
    floats = [_FloatOutput(pair, reruns, known, hidden) for pair in differing if pair.rounding]
    integers = [pair for pair in differing if not pair.rounding]
    require_equal_but_for_ties(integers, reruns)
    _explain(floats, reruns, 0.0)
    suspects = [_suspects_of(output) for output in floats if thorough or not output.distance.typical]
    # A kernel may round to the output's format wherever it sums, even if the reference sums in a finer one.
    for epsilon in {each.pair.rounding for each in suspects}:
        group = [each for each in suspects if each.pair.rounding == epsilon]
        _explain(group, reruns, epsilon, needs_reruns=all(output.distance.typical for output in floats))


def require_equal_but_for_ties(pairs: Sequence[Pair], reruns: Reruns, least_epsilon: float = 0.0) -> None:
    """For integers and booleans. Raises Fault."""
    suspects = [_Suspects(pair, (pair.actual != pair.expected).flatten().nonzero()[:, 0]) for pair in pairs]
    _explain(suspects, reruns, least_epsilon)


class _Doubt(Protocol):
    """A difference that the reference's own rounding may yet explain."""

    def is_explained(self) -> bool: ...

    def is_hopeless(self) -> bool: ...

    def learn_exact(self, run: Results) -> None: ...

    def learn_rerounded(self, run: Results) -> None: ...

    def fault(self) -> Exception: ...


def _explain(doubts: Sequence[_Doubt], reruns: Reruns, least_epsilon: float, *, needs_reruns: bool = False) -> None:
    """With `needs_reruns`, nothing is held against a candidate if the reference cannot be rerounded."""
    doubts = [doubt for doubt in doubts if not doubt.is_explained()]
    if doubts and reruns.exact:
        for doubt in doubts:
            doubt.learn_exact(reruns.exact)
    runs = 0
    failed_runs = 0
    while doubts := [doubt for doubt in doubts if not doubt.is_explained()]:
        # A rare choice may take many runs to fall the other way.
        if runs >= _RUNS_IF_HOPELESS and not reruns.traits.selects:
            for doubt in doubts:
                if doubt.is_hopeless():
                    raise doubt.fault()
        if failed_runs == _MOST_FAILED_RUNS and needs_reruns:
            return
        if failed_runs == _MOST_FAILED_RUNS or runs == _MOST_RUNS:
            raise doubts[0].fault()
        if (run := reruns.rerounded(least_epsilon)) is None:
            failed_runs += 1
            continue
        runs += 1
        for doubt in doubts:
            doubt.learn_rerounded(run)


class _FloatOutput:
    """The first test."""

    def __init__(self, pair: Pair, reruns: Reruns, known: dict[str, Limits], hidden: bool) -> None:
        self.pair = _comparable(pair, reruns, hidden)
        self.distance = distance.measure(self.pair.actual, self.pair.expected)
        self.floor = _floor(pair, hidden)
        self._limits = self.floor.widened(known.get(pair.path, Limits()))
        self._known = known
        self._selects = reruns.traits.selects
        self._hidden = hidden
        self._is_unstable = False
        self._first_not_finite = compare.first_true(compare.in_chunks(_is_not_finite, self.pair.actual))

    def _excused(self) -> Distance:
        ties = self._limits.ties if self._limits.ties and distance.is_in_range(self.pair) else 0
        return self.distance.without_worst(ties)

    def is_explained(self) -> bool:
        rms, worst = self._excused().figures()
        return self._first_not_finite is None and rms <= self._limits.rms and worst <= self._limits.worst

    def is_hopeless(self) -> bool:
        is_far = self._excused().figures()[0] > 4 * self._limits.rms
        return self._first_not_finite is not None or (is_far and self.pair.expected.numel() >= _ENOUGH_ELEMENTS)

    def _own(self, run: Results, most_ties: float) -> Limits:
        """The reference's distance from another run of itself."""
        other = self.pair.of(run)
        if other is None:
            return Limits()
        own = distance.measure(other, self.pair.expected, only_finite=True)
        jumps = own.peaks > max(_JUMP * own.peaks.median().item(), self.floor.worst)
        ties = int(jumps.sum()) if self._selects else 0
        if ties > most_ties * len(own.peaks):  # that many are no exceptions
            ties = 0
        return Limits(*own.without_worst(ties).figures(), ties)

    def learn_exact(self, run: Results) -> None:
        own = self._own(run, most_ties=0.5 / _TIMES_OWN_TIES)
        self._is_unstable = own.rms > _UNSTABLE
        fine = max(1.0, min(_TIMES_FINE, _FINE_ERROR / (_TIMES_OWN_RMS * own.rms))) if own.rms else 1.0
        limits = Limits(
            fine * _TIMES_OWN_RMS * own.rms, fine * _TIMES_OWN_WORST * own.worst, _TIMES_OWN_TIES * own.ties
        )
        self._limits = self._limits.widened(limits)
        if self.pair.expected.numel() >= _ENOUGH_ELEMENTS and not self._is_unstable:
            self._known[self.pair.path] = self._limits

    def learn_rerounded(self, run: Results) -> None:
        own = self._own(run, most_ties=0.5)  # its roundings are several times the reference's already
        self._limits = self._limits.widened(own._replace(worst=2 * own.worst))

    def fault(self) -> Exception:
        if self._hidden and self._is_unstable:
            return Unstable("its float64 run is far from it", self.pair.path)
        pair = self.pair
        if self._first_not_finite is not None:
            return _not_finite(pair, self._first_not_finite)
        fault = distance.too_far(pair, self._excused(), (self._limits.rms, self._limits.worst))
        return Fault(fault.status, f"{fault.reason}; it must be as accurate as the reference")


def _floor(pair: Pair, hidden: bool) -> Limits:
    """What the output's own rounding allows."""
    if _is_narrow(pair):
        units = _NARROW_RMS_UNITS + 2 / math.sqrt(pair.expected.numel())
        return Limits(units * pair.rounding, _NARROW_WORST_UNITS * pair.rounding)
    units = _FINE_UNITS_IF_HIDDEN if hidden else _FINE_UNITS
    return Limits(units * pair.rounding, 8 * units * pair.rounding)


def _is_not_finite(tensor: torch.Tensor) -> torch.Tensor:
    return ~tensor.isfinite()


def _is_narrow(pair: Pair) -> bool:
    return pair.rounding > torch.finfo(torch.float32).eps


def _comparable(pair: Pair, reruns: Reruns, hidden: bool) -> Pair:
    """With zeros for agreed infinities, NaNs and masks' fill values, which would set the scale of their rows."""
    actual = pair.actual
    expected = pair.expected
    settled = compare.is_fill_value(expected) & (actual == expected)
    not_finite = compare.in_chunks(_is_not_finite, expected)
    if not_finite.any():
        agreed = not_finite & ((actual == expected) | (actual.isnan() & expected.isnan()))
        overflows = (not_finite & ~expected.isneginf()).any()
        if hidden and overflows and (~not_finite & ~actual.isfinite()).any():
            raise Unstable("it overflows on those values")
        settled |= not_finite if hidden else agreed
        if (disputed := not_finite & ~settled).any():
            expected = torch.where(disputed, _finite_answer(pair, reruns, disputed), expected)
    elif not settled.any():
        return pair

    def pick(run: Results) -> torch.Tensor:
        return pair.pick(run).to(settled.device).masked_fill(settled, 0)

    return pair._replace(actual=actual.masked_fill(settled, 0), expected=expected.masked_fill(settled, 0), pick=pick)


def _finite_answer(pair: Pair, reruns: Reruns, disputed: torch.Tensor) -> torch.Tensor:
    """Where the reference overflows and float64 does not, a candidate may follow either."""
    exact = pair.of(reruns.exact)
    index = compare.first_true(disputed if exact is None else disputed & ~exact.isfinite())
    if exact is None or index is not None:
        raise _not_finite(pair, index or 0)
    return exact


def _not_finite(pair: Pair, index: int) -> Fault:
    place = compare.describe(pair.actual, pair.expected, index)
    return Fault("INCORRECT_NUMERICAL", f"{pair.path} is not finite where the reference is, or the reverse: {place}")


class _Suspects:
    """The second test, on the elements at some flat indices."""

    def __init__(self, pair: Pair, indices: torch.Tensor, slack: Callable[[torch.Tensor], torch.Tensor] | None = None):
        """`slack` gives the error that needs no explanation, at some indices."""
        self.pair = pair
        self._indices = indices
        self._slack = slack

    def _keep(self, other: torch.Tensor, is_suspect: Callable[..., torch.Tensor]) -> None:
        """`is_suspect` gets some indices, and the candidate's, the reference's and the other run's values there."""
        kept = []
        for indices in self._indices.split(compare.CHUNK):
            values = [tensor.take(indices).double() for tensor in (self.pair.actual, self.pair.expected, other)]
            kept.append(indices[is_suspect(indices, *values)])
        self._indices = torch.cat(kept)

    def is_explained(self) -> bool:
        return not len(self._indices)

    def is_hopeless(self) -> bool:
        return len(self._indices) > max(_ENOUGH_ELEMENTS, self.pair.expected.numel() // 100)

    def learn_exact(self, run: Results) -> None:
        exact = self.pair.of(run)
        if exact is None:
            return
        if slack := self._slack:
            self._keep(exact, lambda indices, actual, _, exact: ~((actual - exact).abs() <= slack(indices)))
        self.learn_rerounded(run)

    def learn_rerounded(self, run: Results) -> None:
        other = self.pair.of(run)
        if other is None:
            return

        def is_suspect(_: object, actual: torch.Tensor, expected: torch.Tensor, moved: torch.Tensor) -> torch.Tensor:
            return (actual - expected).abs() >= _TIMES_REROUNDED * (moved - expected).abs()  # a NaN explains any error

        self._keep(other, is_suspect)

    def fault(self) -> Exception:
        pair = self.pair
        place = compare.describe(pair.actual, pair.expected, int(self._indices[0]))
        count = f"{len(self._indices)} of {pair.expected.numel()} elements"
        cause = "by more than rounding explains" if pair.rounding else "that are no ties"
        return Fault("INCORRECT_NUMERICAL", f"{pair.path} differs on {count} {cause}: {place}")


def _suspects_of(output: _FloatOutput) -> _Suspects:
    """The elements that are off by more than their own rounding."""
    pair = output.pair
    width = pair.expected.shape[-1] if pair.expected.ndim else 1
    wide = compare.wide_dtype(pair.expected)
    rows = pair.expected.reshape(-1, width)
    # Functions such as GELU cancel inside, in FP32, so their tails are right only at the scale of the row.
    share = min(8 * pair.rounding, _ROW_SHARE)
    smallest = torch.finfo(pair.expected.dtype).smallest_normal  # a GPU may flush what is smaller to zero
    least = (distance.row_scales(rows) * share).to(wide).clamp(min=smallest)

    def slack(indices: torch.Tensor) -> torch.Tensor:
        return torch.maximum(pair.expected.take(indices).to(wide).abs() * output.floor.worst, least[indices // width])

    found = []
    for start in range(0, rows.numel(), compare.CHUNK):
        indices = torch.arange(start, min(start + compare.CHUNK, rows.numel()), device=rows.device)
        error = (pair.actual.take(indices).to(wide) - pair.expected.take(indices)).abs()
        found.append(indices[error > slack(indices)])
    return _Suspects(pair, torch.cat(found), slack)
