"""A judge's work as calls on plain values, so that a campaign can have it done in another process."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kernelarc.guard.calls import Rejected
from kernelarc.guard.judge.confirmation import confirm
from kernelarc.guard.judge.evaluation import Entrant, Hearing, Incumbent
from kernelarc.guard.judge.judge import PAIR, Judge
from kernelarc.guard.judge.profile import take_counters, take_profile
from kernelarc.guard.timing.lock import Cost
from kernelarc.problem.candidate import Candidate
from kernelarc.store.records import KernelCounters


class Clerk:
    """Hearings go by numbers of the caller's choice. Each step gives the hearing as it then stands."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._open: dict[int, tuple[Hearing, contextlib.ExitStack]] = {}

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        """Each thread has a current GPU of its own."""
        device = self._judge.device
        return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()

    def _step(self, number: int, step: Callable[[Hearing], object]) -> Hearing:
        with self._on_device():
            step(hearing := self._open[number][0])
        return dataclasses.replace(hearing, seat=None)

    def terms(self) -> tuple[str, list[tuple[int, ...]]]:
        """Judges must agree on these: the clock, and which workloads make each shape."""
        return self._judge.clock, [shape.workloads for shape in self._judge.shapes]

    def places(self) -> int:
        return self._judge.pool.size

    def set_margin(self, margin: float) -> None:
        self._judge.margin = margin

    def hear(self, number: int, entrant: Entrant) -> None:
        with self._on_device():
            self._open[number] = (stack := contextlib.ExitStack()).enter_context(self._judge.hear(entrant)), stack

    def screen(self, number: int, standing: Mapping[int, float], focus: int | None, whole: bool) -> Hearing:
        return self._step(number, lambda hearing: self._judge.screen(hearing, standing, focus=focus, whole=whole))

    def confirm(self, number: int, incumbents: Mapping[int, Incumbent], floors: Sequence[float]) -> Hearing:
        return self._step(number, lambda hearing: confirm(self._judge, hearing, incumbents, floors))

    def profile(self, number: int) -> Hearing:
        return self._step(number, lambda hearing: take_profile(self._judge, hearing))

    def adjourn(self, number: int) -> None:
        with self._on_device():
            self._open.pop(number)[1].close()

    def time(self, entrant: Entrant, shape: int) -> float | None:
        """None if it fails here."""
        with self._on_device(), self._judge.seat(entrant, cost := Cost(), shape) as seat, contextlib.suppress(Rejected):
            return self._judge.time([seat], shape, PAIR, cost)[0]
        return None

    def counters(self, candidate: Candidate) -> dict[int, tuple[KernelCounters, ...]]:
        return take_counters(self._judge, candidate)

    def device_seconds(self) -> float:
        return self._judge.lock.total.device_seconds

    def cancel(self) -> None:
        self._judge.pool.cancel()

    def resume(self) -> None:
        self._judge.pool.resume()
