"""A judge's work as calls on plain values, so that a campaign can have it done in another process."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kernelarc.guard.calls import Rejected
from kernelarc.guard.judge.confirmation import confirm
from kernelarc.guard.judge.evaluation import Evaluation, Incumbent, Submission
from kernelarc.guard.judge.judge import PAIR, Judge
from kernelarc.guard.judge.profile import take_counters, take_profile
from kernelarc.guard.timing.lock import Cost
from kernelarc.problem.candidate import Candidate
from kernelarc.store.records import KernelCounters


class JudgeService:
    """Evaluations go by numbers of the caller's choice. Each step gives the evaluation as it then stands."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._open: dict[int, tuple[Evaluation, contextlib.ExitStack]] = {}

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        """Each thread has a current GPU of its own."""
        device = self._judge.device
        return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()

    def _step(self, number: int, step: Callable[[Evaluation], object]) -> Evaluation:
        with self._on_device():
            step(evaluation := self._open[number][0])
        return dataclasses.replace(evaluation, lease=None)

    def terms(self) -> tuple[str, list[tuple[int, ...]]]:
        """Judges must agree on these: the clock, and which workloads make each shape."""
        return self._judge.clock, [shape.workloads for shape in self._judge.shapes]

    def capacity(self) -> int:
        return self._judge.pool.size

    def set_margin(self, margin: float) -> None:
        self._judge.margin = margin

    def begin_evaluation(self, number: int, submission: Submission) -> None:
        with self._on_device():
            self._open[number] = (
                (stack := contextlib.ExitStack()).enter_context(self._judge.begin_evaluation(submission)),
                stack,
            )

    def screen(self, number: int, standing: Mapping[int, float], focus: int | None, whole: bool) -> Evaluation:
        return self._step(number, lambda evaluation: self._judge.screen(evaluation, standing, focus=focus, whole=whole))

    def confirm(self, number: int, incumbents: Mapping[int, Incumbent], floors: Sequence[float]) -> Evaluation:
        return self._step(number, lambda evaluation: confirm(self._judge, evaluation, incumbents, floors))

    def profile(self, number: int) -> Evaluation:
        return self._step(number, lambda evaluation: take_profile(self._judge, evaluation))

    def end_evaluation(self, number: int) -> None:
        with self._on_device():
            self._open.pop(number)[1].close()

    def time(self, submission: Submission, shape: int) -> float | None:
        """None if it fails here."""
        with (
            self._on_device(),
            self._judge.lease(submission, cost := Cost(), shape) as lease,
            contextlib.suppress(Rejected),
        ):
            return self._judge.time([lease], shape, PAIR, cost)[0]
        return None

    def counters(self, candidate: Candidate) -> dict[int, tuple[KernelCounters, ...]]:
        return take_counters(self._judge, candidate)

    def device_seconds(self) -> float:
        return self._judge.lock.total.device_seconds

    def cancel(self) -> None:
        self._judge.pool.cancel()

    def resume(self) -> None:
        self._judge.pool.resume()
