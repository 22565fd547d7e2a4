"""Judges a whole model's run with kernels in it, by the guard's rule and its timing statistics."""

import contextlib
import functools
import statistics
from collections.abc import Callable
from typing import Any, Protocol

import torch

from kernelarc.api.whole_run import Outcome
from kernelarc.guard import verdict
from kernelarc.guard.correctness import accuracy, compare, distance
from kernelarc.guard.correctness.compare import Pair, Results
from kernelarc.guard.correctness.oracle import ATOL_WORTH
from kernelarc.guard.correctness.rerounding import Rerounded
from kernelarc.guard.correctness.reruns import Promoted
from kernelarc.guard.correctness.traits import Watch
from kernelarc.guard.fault import Fault
from kernelarc.problem.errors import InputError, one_line
from kernelarc.problem.model import Tolerance
from kernelarc.problem.shapes import Traits
from kernelarc.runtime.bridge import flattened
from kernelarc.runtime.torch_compat.core import TorchDispatchMode

_TIES = "a near tie can pick another token: return logits, or give `check`"
_PUBLISHED_PAIRS = 5


class Rerunnable(Protocol):
    """A run of the original, which starts from the same state every time."""

    device: torch.device
    weights: list[torch.Tensor]

    def __call__(self, mode: contextlib.AbstractContextManager[Any] | None = None) -> Outcome: ...


class Checker:
    """It runs the model again as it needs to, so the kernels must be out of it."""

    def __init__(
        self, whole: Rerunnable, expected: Outcome, tolerance: Tolerance, check: Callable[[Any, Any], Any] | None
    ) -> None:
        self._expected = expected
        self._tolerance = tolerance
        self._check = check
        self._reruns = _Reruns(whole, expected.is_random)
        if not (check or _tensors(expected)):
            raise InputError("`run` returns no tensor and makes no gradient, so the model could not be checked")

    def fault(self, found: Outcome) -> str | None:
        try:
            pairs = self._pairs(found)
            if self._tolerance.source == "stated":
                for pair in pairs:
                    _require_close(pair, self._tolerance)
            else:
                accuracy.require_accuracy(pairs, self._reruns, {}, thorough=True)
        except Fault as fault:
            return fault.reason
        return None

    def randomness(self, again: Outcome) -> str | None:
        """How a second run of the original differs, if by more than rounding. The rule would take that for noise."""
        try:
            pairs = [pair for pair in self._pairs(again) if pair.expected.numel()]
        except Fault as fault:
            return fault.reason
        largest = max((_rms(pair.expected) for pair in pairs if _is_gradient(pair.path)), default=0.0)
        for pair in pairs:
            if not pair.rounding and not torch.equal(pair.actual, pair.expected):
                return f"{pair.path} has other integers"
            # A small gradient, such as that of a key's bias, is mostly rounding.
            is_small = _is_gradient(pair.path) and _rms(pair.expected) < ATOL_WORTH * largest
            if pair.rounding and not is_small:
                rms, _ = distance.measure(pair.actual, pair.expected).figures()
                if rms > ATOL_WORTH:
                    return f"{pair.path} moves by {rms:.2g} times its scale"
        return None

    def _pairs(self, found: Outcome) -> list[Pair]:
        """All that `check` does not judge. Raises Fault."""
        if self._check and (reason := refusal(self._check, found.returned, self._expected.returned)):
            raise Fault("INCORRECT_NUMERICAL", f"`check` refused it: {reason}")
        mine = _tensors(found)
        theirs = _tensors(self._expected)
        pairs = []
        for path in theirs | mine:
            if self._check and not _is_gradient(path):
                continue
            a = mine.get(path)
            b = theirs.get(path)
            if a is None or b is None or (a.shape, a.dtype) != (b.shape, b.dtype):
                raise Fault("INCORRECT_SHAPE", f"{path} has another shape or dtype")
            pick = functools.partial(_pick, path)
            pairs.append(Pair(path, compare.numbers(a), compare.numbers(b), pick, compare.rounding_of(b.dtype)))
        return pairs


class _Reruns:
    """The original's run in float64, and with other roundings."""

    def __init__(self, whole: Rerunnable, is_random: bool) -> None:
        self._whole = whole
        self._is_random = is_random

    def _under(self, mode: TorchDispatchMode) -> Results | None:
        with contextlib.suppress(Exception):  # the user's code may not take another dtype, or a dispatch mode
            return Results(_tensors(self._whole(mode)), [])
        return None

    @functools.cached_property
    def traits(self) -> Traits:
        watch = Watch(self._whole.weights)
        return watch.traits if self._under(watch) else Traits(fragile=True)

    @functools.cached_property
    def exact(self) -> Results | None:
        # Dropout may draw other masks in float64.
        return None if self._is_random else self._under(Promoted(self.traits.last_quantisation or 0))

    def rerounded(self, least_epsilon: float) -> Results | None:
        return self._under(Rerounded(least_epsilon)) if self.traits.allows_rerounding(self._whole.device) else None


def _tensors(outcome: Outcome) -> dict[str, torch.Tensor]:
    leaves = [leaf for leaf in flattened(outcome.returned) if isinstance(leaf, torch.Tensor | int | float)]
    found = {f"output {number}": torch.as_tensor(leaf) for number, leaf in enumerate(leaves)}
    found |= {f"the gradient of {name}": gradient for name, gradient in outcome.gradients.items()}
    return {path: tensor.detach().to_dense() for path, tensor in found.items()}


def _pick(path: str, run: Results) -> torch.Tensor:
    return compare.numbers(run.outputs[path])


def _is_gradient(path: str) -> bool:
    return path.startswith("the gradient of")


def _rms(tensor: torch.Tensor) -> float:
    return float(tensor.float().square().mean().sqrt())


def refusal(check: Callable[..., Any], *arguments: Any) -> str:
    """Returns why the user's `check` rejects them, if it does."""
    try:
        answer = check(*arguments)
    except AssertionError as error:
        answer = one_line(error)
    if isinstance(answer, str) or not (answer is None or answer):
        return str(answer or "no reason given")
    return ""


def _require_close(pair: Pair, tolerance: Tolerance) -> None:
    if not pair.rounding and not torch.equal(pair.actual, pair.expected):
        raise Fault("INCORRECT_NUMERICAL", f"{pair.path} has other integers ({_TIES})")
    if pair.rounding and not torch.allclose(pair.actual, pair.expected, tolerance.rtol, tolerance.atol, equal_nan=True):
        raise Fault("INCORRECT_NUMERICAL", f"{pair.path} misses the tolerance")


def confirmed_loss(timed_pair: Callable[[], tuple[float, float]]) -> float | None:
    """The speed-up, if the original wins a duel. `timed_pair` gives the run's time without some kernels, and with."""
    pairs: list[tuple[float, float]] = []
    while verdict.settle(pairs, verdict.MIN_MARGIN) == "open":
        pairs.append(timed_pair())
    return _median_ratio(pairs) if verdict.settle(pairs, verdict.MIN_MARGIN) == "faster" else None


def published_speedup(timed_pair: Callable[[], tuple[float, float]]) -> float:
    """From pairs of its own, since those that decided were selected for their outcome."""
    return _median_ratio([timed_pair() for _ in range(_PUBLISHED_PAIRS)])


def _median_ratio(pairs: list[tuple[float, float]]) -> float:
    return statistics.median(without / within for without, within in pairs)
