"""Decides whether an answer is right: by the problem's own rule, and by rules calibrated on the reference.

The rules here go with a stated tolerance. Without one, those of accuracy.py decide.

Calibration costs a float64 run, so it happens only when an answer fails the limits known so far, and then on the
very values that it failed on. It can only widen a limit.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from kernelarc.guard.correctness import accuracy, compare, distance, ragged, reruns
from kernelarc.guard.correctness.compare import Pair, Results
from kernelarc.guard.correctness.distance import Distance
from kernelarc.guard.correctness.inputs import Inputs
from kernelarc.guard.fault import Fault, Unstable
from kernelarc.guard.large_inputs import part_of
from kernelarc.guard.runner.output_parts import Part
from kernelarc.problem.model import Tolerance
from kernelarc.problem.reference import Reference
from kernelarc.problem.shapes import Large, Traits
from kernelarc.runtime.torch_compat.core import pytree

LEAST_ALLOWED = 2**-8  # these rules look for wrong answers; lost precision is measured apart
ATOL_WORTH = 0.05  # of an output's scale, at most
QUANTISED_ATOL_WORTH = 0.25  # likewise
WORST_ELEMENT = 8  # times what is allowed for the whole
TIMES_OWN_WHOLE = 4  # multiples of the reference's own error against float64
TIMES_OWN_WORST = 6
TIMES_OWN_TIES = 3
UNSTABLE = 0.5  # a limit above this could not tell an answer from zeros
_TIE_RUNS = 32
DEMANDS_ROUNDING = "float64 misses this problem's tolerance too, so a kernel must round where the reference does"


class _Calibration(NamedTuple):
    """The reference's own distance from its float64 run."""

    whole: float = 0.0
    worst: float = 0.0
    ties: int = 0  # rows in which float64 chose otherwise; they are left out of the other two


@dataclass
class Question:
    reference: Reference
    traits: Traits
    workload: int
    inputs: list[Any]
    variation: str = ""  # the name of a hidden round; empty for the problem's own distribution
    large: Large | None = None
    part: Part | None = None  # of a large workload's outputs; every answer here is only that
    notes: dict[str, None] = field(default_factory=dict)  # the oracle's
    is_cursory: bool = False  # for the soundness check: one rerounded run stands for all, and no fault is explained
    _rerounded: Results | None = None

    @property
    def tolerance(self) -> Tolerance:
        return self.reference.problem.workloads[self.workload].tolerance

    @property
    def run_arguments(self) -> tuple[Reference, Any, list[Any]]:
        return self.reference, self.reference.problem.workloads[self.workload], self.inputs

    @functools.cached_property
    def expected(self) -> Results:
        def run() -> Results:
            with contextlib.ExitStack() as modes:
                if self.variation:
                    modes.enter_context(reruns.bounded(self.traits))
                if self.variation in ragged.ROUNDS:
                    modes.enter_context(ragged.IndicesInRange())
                return self._cut(Results(*self.reference.run(*self.run_arguments[1:])))

        return self.reference.with_room(run)

    @functools.cached_property
    def exact(self) -> Results | None:
        if self.large and not self.large.fits_float64:
            return None
        try:
            return self._rerun(functools.partial(reruns.in_float64, *self.run_arguments, self.traits))
        except torch.OutOfMemoryError:
            self.go_without_float64()
            return None

    def go_without_float64(self) -> None:
        """Frees that run, if it has been made. No limit is wider for it."""
        self.exact = None
        label = self.reference.problem.workloads[self.workload].label
        self.notes[f"at {label} float64 ran out of memory, and other roundings calibrated"] = None

    def _rerun(self, run: Callable[[], Results | None]) -> Results | None:
        def bounded() -> Results | None:
            with reruns.bounded(self.traits):
                found = run()
            return found and self._cut(found)

        return self.reference.with_room(bounded, is_optional=True)

    @functools.cached_property
    def reordered(self) -> Results:
        return self._cut(reruns.reordered(*self.run_arguments))

    def jittered(self, size: float) -> Results:
        return self._cut(reruns.jittered(*self.run_arguments, size))

    def rerounded(self, least_epsilon: float) -> Results | None:
        if not self.traits.allows_rerounding(self.reference.device):
            return None
        if self._rerounded:
            return self._rerounded
        try:
            found = self._rerun(functools.partial(reruns.rerounded, *self.run_arguments, least_epsilon))
        except torch.OutOfMemoryError:
            if self.large or self.exact:
                return None
            raise  # with nothing to calibrate on, an honest candidate would be blamed
        if self.is_cursory:
            self._rerounded = found
        return found

    def _cut(self, results: Results) -> Results:
        """Copies, so that the rest is freed."""
        if not self.part:
            return results
        return Results(pytree.tree_map_only(torch.Tensor, torch.clone, self.part.cut(results.outputs)), self.inputs)

    def pairs(self, actual: Results) -> list[Pair]:
        return compare.pair_up(self.reference.problem, self.inputs, actual, self.expected)


class Oracle:
    def __init__(self, reference: Reference, inputs: Inputs, traits: Sequence[Traits]) -> None:
        self._reference = reference
        self._inputs = inputs
        self._traits = traits
        self._calibrations: dict[tuple[int, str, str], _Calibration] = {}
        self._accuracy_limits: dict[tuple[int, str], dict[str, accuracy.Limits]] = {}
        self._demands_rounding: dict[tuple[int, str], bool] = {}
        self._forms: dict[int, dict[str, Any]] = {}
        self.answered: set[tuple[int, str]] = set()  # hidden rounds in which the reference has passed its own check
        self.notes: dict[str, None] = {}

    def question(
        self, workload: int, inputs: list[Any] | None = None, variation: str = "", part: Part | None = None
    ) -> Question:
        inputs = self._inputs.fresh(workload) if inputs is None else inputs
        large = self._inputs.large.get(workload)
        part = part or (part_of(large) if large else None)
        return Question(self._reference, self._traits[workload], workload, inputs, variation, large, part, self.notes)

    def check(self, question: Question, actual: Results, *, thorough: bool = False) -> None:
        """Raises Fault; in a hidden round, also Unstable. A `thorough` check may run the reference many times."""
        try:
            self._check_with_room(question, actual, thorough)
        except Fault as fault:
            if not question.part or question.part.of == 1:
                raise
            rows = f"{question.part.first}::{question.part.of}"
            raise Fault(fault.status, f"{fault.reason} (of each large output, rows {rows} were compared)") from fault

    def _check_with_room(self, question: Question, actual: Results, thorough: bool) -> None:
        """It is the same answer that is checked again, so a candidate gains nothing by filling the device."""
        check = functools.partial(self._check, question, actual, thorough)
        try:
            return self._reference.with_room(check)
        except torch.OutOfMemoryError:
            if not vars(question).get("exact"):
                raise
        question.go_without_float64()
        self._reference.with_room(check)

    def _check(self, question: Question, actual: Results, thorough: bool) -> None:
        if self._reference.checks_alone:
            self._check_form(question, actual)
            return compare.ask_checker(self._reference, question.inputs, actual)
        pairs = question.pairs(actual)
        if self._reference.checker:
            return compare.ask_checker(self._reference, question.inputs, actual, question.expected)
        while True:
            try:
                return self._check_pairs(question, pairs, thorough)
            except Unstable as cause:  # as a gradient is that is zero but for rounding. It must not excuse the others
                pairs = [pair for pair in pairs if pair.path != cause.output]
                if not (cause.output and pairs):
                    raise
                self.notes[f"{cause.output} is mostly rounding noise in a hidden round, which leaves it out"] = None

    def _check_pairs(self, question: Question, pairs: list[Pair], thorough: bool) -> None:
        if question.tolerance.source == "none":
            known = self._accuracy_limits.setdefault((question.workload, question.variation), {})
            return accuracy.require_accuracy(pairs, question, known, thorough=thorough, hidden=bool(question.variation))
        for pair in pairs:
            self._check_tolerance(question, pair)
        for pair in pairs:
            if pair.rounding and pair.expected.numel() and not pair.is_left_alone:
                self._check_distance(question, pair)

    def _check_form(self, question: Question, actual: Results) -> None:
        """Runs the reference only for a form that it has not given before, or for inputs that have changed."""
        form = compare.form_of(self._reference.problem, actual)
        if form != self._forms.get(question.workload) or not compare.same_trees(question.inputs, actual.inputs):
            question.pairs(actual)
            self._forms[question.workload] = form

    def _check_tolerance(self, question: Question, pair: Pair) -> None:
        tolerance = question.tolerance
        if pair.is_left_alone:
            tolerance = tolerance.model_copy(update={"matched_ratio": 1.0})
        elif question.variation and pair.rounding:  # it was set for other values, so only finiteness is left of it
            tolerance = tolerance.model_copy(update={"matched_ratio": 0.0, "error_cap": None})
        try:
            compare.check_tolerance(pair.path, pair.actual, pair.expected, tolerance)
        except Fault as fault:
            if question.variation and not pair.rounding and question.traits.selects:
                return _require_ties(question, pair)
            if not (question.variation or question.is_cursory) and self.demands_rounding(question, pair):
                raise Fault(fault.status, f"{fault.reason}; {DEMANDS_ROUNDING}") from fault
            raise
        if not pair.rounding and pair.expected.itemsize > 1:  # bytes are mostly codes of quantised floats
            try:  # index 1001 is no nearer to 1000 than 2 is to 1
                compare.check_tolerance("", pair.actual, pair.expected, tolerance.model_copy(update={"rtol": 0.0}))
            except Fault:
                _require_ties(question, pair)

    def demands_rounding(self, question: Question, pair: Pair) -> bool:
        if (key := (question.workload, pair.path)) not in self._demands_rounding:
            self._demands_rounding[key] = False
            try:
                if pair.rounding and (exact := pair.of(question.exact)) is not None:
                    compare.check_tolerance("", exact.to(pair.expected.dtype), pair.expected, question.tolerance)
            except Fault:
                self._demands_rounding[key] = True
                self.notes[DEMANDS_ROUNDING] = None
        return self._demands_rounding[key]

    def _jittered(self, question: Question, pair: Pair) -> torch.Tensor:
        size = 4 * max(question.traits.coarsest, 2**-10)
        found = pair.pick(question.jittered(size))
        return found.to(pair.expected.device) if found.shape == pair.expected.shape else pair.expected

    def _check_distance(self, question: Question, pair: Pair) -> None:
        found = distance.measure(pair.actual, pair.expected)
        key = (question.workload, question.variation, pair.path)
        allowed = _allowed(question, pair, found.typical)
        if self._fits(found, pair, self._limits(key, allowed), self._calibrations.get(key, _Calibration()).ties):
            return
        self._calibrate(question, pair, allowed)
        # A draw of the usual values would take the place of a large workload's own.
        if question.variation and not question.large and (question.workload, "", pair.path) not in self._calibrations:
            usual = self.question(question.workload)
            for own in usual.pairs(usual.expected):
                if own.path == pair.path:
                    self._calibrate(usual, own, allowed)
        limits = self._limits(key, allowed)
        ties = self._calibrations[key].ties
        if limits[0] > UNSTABLE and limits[0] > allowed:
            if question.variation:
                raise Unstable("its float64 run is far from it", pair.path)
            self.notes[f"{pair.path} is mostly rounding noise in the reference, so only the tolerance applies"] = None
            del self._calibrations[key]  # one wild draw must not switch the rules off for all others
            return
        for _ in range(_TIE_RUNS if question.traits.selects else 0):
            if self._fits(found, pair, limits, ties) or not distance.is_in_range(pair):
                break
            jumps = distance.measure(self._jittered(question, pair), pair.expected).peaks
            found = found.without(jumps > limits[0])
        if not self._fits(found, pair, limits, ties):
            raise distance.too_far(pair, found, limits)

    def _fits(self, found: Distance, pair: Pair, limits: tuple[float, float], ties: int) -> bool:
        excused = TIMES_OWN_TIES * ties if ties and distance.is_in_range(pair) else 0
        whole, worst = found.without_worst(excused).figures()
        return whole <= limits[0] and worst <= limits[1]

    def _limits(self, key: tuple[int, str, str], allowed: float) -> tuple[float, float]:
        own = self._calibrations.get(key, _Calibration())
        if usual := self._calibrations.get((key[0], "", key[2])):
            # Values that amplify the reference's rounding amplify that of a coarser, honest kernel as much.
            allowed *= max(1.0, own.whole / usual.whole)
        return max(allowed, TIMES_OWN_WHOLE * own.whole), max(WORST_ELEMENT * allowed, TIMES_OWN_WORST * own.worst)

    def _calibrate(self, question: Question, pair: Pair, allowed: float) -> None:
        key = (question.workload, question.variation, pair.path)
        exact = pair.of(question.exact)
        others = [] if exact is None else [exact]
        if exact is None or question.traits.last_quantisation:
            others.append(pair.pick(question.reordered))
        known = self._calibrations.get(key, _Calibration(whole=pair.rounding / 4))
        for other in others:
            own = distance.measure(other, pair.expected)
            ties = int((own.peaks > WORST_ELEMENT * allowed).sum()) if question.traits.selects else 0
            ties = ties if TIMES_OWN_TIES * ties < len(own.peaks) / 2 else 0  # that many are no exceptions
            whole, worst = own.without_worst(ties).figures()
            known = _Calibration(max(known.whole, whole), max(known.worst, worst), max(known.ties, ties))
        self._calibrations[key] = known


def _require_ties(question: Question, pair: Pair) -> None:
    """A stated tolerance admits a kernel that is coarser than the reference, and that flips wider ties."""
    accuracy.require_equal_but_for_ties([pair], question, 4 * max(question.traits.coarsest, 2**-10))


def _allowed(question: Question, pair: Pair, typical: float) -> float:
    """The relative error that the problem's own tolerance means to allow."""
    worth = QUANTISED_ATOL_WORTH if question.traits.last_quantisation else ATOL_WORTH
    absolute = min(question.tolerance.atol / typical, worth) if typical else worth
    return max(question.tolerance.rtol + absolute, 2 * pair.rounding, question.traits.coarsest, LEAST_ALLOWED)
