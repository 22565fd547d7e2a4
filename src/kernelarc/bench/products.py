"""What the benchmarks of matrix products share.

Calls are timed as the guard times them, with a cold L2, in turns and in a random order. Whatever is tuned is chosen in
rounds of its own, so that no lucky time is reported.
"""

import functools
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import geometric_mean, median
from typing import TypeVar

import torch
from torch import Tensor

from kernelarc.device.target import present_target
from kernelarc.guard.runner import clocks
from kernelarc.kernels.gemm import hopper, launch
from kernelarc.kernels.gemm.ranking import ranked
from kernelarc.kernels.gemm.tilings import Form, Tiling
from kernelarc.problem.errors import MachineError
from kernelarc.problem.model import Record

OURS = "ours"
UNTUNED = "ops.matmul"
GATED = "gated"
Call = Callable[[], Tensor]
_Key = TypeVar("_Key", bound=Hashable)
_HEAD_START = 170e-6
_SCREENING = 3
_FINALISTS = 5
_FINAL_ROUNDS = 21
_REPORTED_ROUNDS = 101
_TILINGS = 12
_ORDERS = [(band, streamed) for band in (1, 2, 4, 8, 16) for streamed in ("a", "ab")]


class ProductCase(Record):
    case: str
    seconds: dict[str, float]
    chosen: dict[str, str] = {}
    error: dict[str, float] = {}

    def speedup(self, baseline: str, name: str = OURS) -> float:
        return self.seconds[baseline] / self.seconds[name]


class ProductReport(Record):
    device: str
    clock: str
    baseline: str
    cases: list[ProductCase]
    speedup: dict[str, float]  # over the baseline, in geometric mean
    fp32: list[ProductCase] = []


def require_hopper(device: torch.device) -> None:
    if not (target := present_target(device)).is_hopper:
        raise MachineError(f"this benchmark needs a Hopper GPU, and this device is {target.name}")


class Timer:
    def __init__(self, on_gpu: bool = True, traces: bool = True, head_start: float = _HEAD_START) -> None:
        self._head_start = head_start
        self.name = (clocks.CUPTI if traces and clocks.has_cupti() else clocks.EVENTS) if on_gpu else clocks.WALL
        self._clock = clocks.make_clock(self.name, on_gpu)
        self._random = random.Random(0)

    def medians(self, calls: Mapping[_Key, Call], rounds: int = _REPORTED_ROUNDS) -> dict[_Key, float]:
        for call in calls.values():
            call()
        order = [key for _ in range(rounds) for key in self._random.sample(list(calls), len(calls))]
        for key in order:
            self._clock.time(calls[key], self._head_start)
        times: dict[_Key, list[float]] = {key: [] for key in calls}
        for key, seconds in zip(order, self._clock.collect(), strict=True):
            times[key].append(seconds)
        return {key: median(listed) for key, listed in times.items()}

    def busy_seconds(self, call: Call) -> float:
        """Of its kernels alone, with no gap between them. Only CUPTI can tell those apart."""
        if not isinstance(self._clock, clocks.CuptiClock):
            return self.medians({0: call}, 1)[0]
        return clocks.busy_seconds(clocks.marked_calls(self._clock.profile(call))[-1])

    def fastest(self, options: Sequence[_Key], run: Callable[[_Key], Tensor]) -> _Key:
        for rounds in (_SCREENING, _FINAL_ROUNDS):
            times = self.medians({option: functools.partial(run, option) for option in options}, rounds)
            options = sorted(times, key=times.__getitem__)[:_FINALISTS]
        return options[0]

    def tuned(self, a: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tiling:
        """The knobs that the agents search: the tile, and then the order of tiles."""
        form = Form(a.dtype, residual=residual is not None)
        n, k = weight.shape
        tilings = ranked(form, a.numel() // k, (n,), k)[:_TILINGS]
        with ThreadPoolExecutor() as threads:
            list(threads.map(functools.partial(launch.kernel, form), tilings))

        def run(tiling: Tiling) -> Tensor:
            return hopper.matmul(a, weight.T, residual=residual, tiling=tiling)

        best = self.fastest(tilings, run)
        return self.fastest([best, *(best._replace(band=band, streamed=streamed) for band, streamed in _ORDERS)], run)

    def case(self, label: str, calls: dict[str, Call], expected: Tensor, chosen: Mapping[str, object]) -> ProductCase:
        """`GATED` is whichever call a shape gate would take."""
        for name, call in calls.items():
            if not torch.allclose(call().float(), expected, atol=2e-2, rtol=2e-2):
                raise RuntimeError(f"{name} is wrong on {label}")
        gated = self.fastest(list(calls), lambda name: calls[name]())
        seconds = self.medians(calls)
        described = {name: str(choice) for name, choice in chosen.items()} | {GATED: gated}
        return ProductCase(case=label, seconds=seconds | {GATED: seconds[gated]}, chosen=described)

    def report(self, baseline: str, cases: list[ProductCase], fp32: list[ProductCase]) -> ProductReport:
        speedup = {name: geometric_mean(case.speedup(baseline, name) for case in cases) for name in cases[0].seconds}
        card = torch.cuda.get_device_name()
        return ProductReport(device=card, clock=self.name, baseline=baseline, cases=cases, speedup=speedup, fp32=fp32)
