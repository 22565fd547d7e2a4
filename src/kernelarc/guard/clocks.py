"""How a runner times one call. Functions are bound here, before a candidate can replace them."""

import bisect
import functools
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, Protocol

import torch
from torch.cuda import synchronize

CUPTI, EVENTS, WALL = "CUPTI", "CUDA events", "wall clock"
_RECORD_BUFFER_BYTES = 1 << 20


class Clock(Protocol):
    def time(self, call: Callable[[], Any]) -> Any:
        """Returns the call's result once the device is idle."""

    def collect(self) -> list[float]:
        """The seconds of each call since the last collection."""


def has_cupti() -> bool:
    try:
        from cupti import cupti

        cupti.get_timestamp()
    except Exception:  # not installed, or built for another CUDA
        return False
    return True


@functools.cache
def _eviction_buffer() -> torch.Tensor:
    size = 2 * torch.cuda.get_device_properties().L2_cache_size
    return torch.empty(size, dtype=torch.int8, device="cuda")


def _flush_l2() -> None:
    _eviction_buffer().zero_()


class WallClock:
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._times: list[float] = []

    def time(self, call: Callable[[], Any]) -> Any:
        if self._on_gpu:
            _flush_l2()
            synchronize()
        start = perf_counter_ns()
        result = call()
        if self._on_gpu:
            synchronize()
        self._times.append((perf_counter_ns() - start) / 1e9)
        return result

    def collect(self) -> list[float]:
        times, self._times = self._times, []
        return times


class EventClock:
    """The fallback: it adds about 3 us, and sees only the current stream."""

    def __init__(self) -> None:
        self._times: list[float] = []
        self._elapsed = torch.cuda.Event.elapsed_time

    def time(self, call: Callable[[], Any]) -> Any:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        _flush_l2()
        start.record()
        result = call()
        end.record()
        synchronize()
        self._times.append(self._elapsed(start, end) / 1e3)
        return result

    def collect(self) -> list[float]:
        times, self._times = self._times, []
        return times


class CuptiClock:
    """From the start of a call's first device activity to the end of its last, on any stream."""

    def __init__(self) -> None:
        from cupti import cupti

        kinds = cupti.ActivityKind
        self._cupti, self._now = cupti, cupti.get_timestamp
        self._host_kinds = (kinds.RUNTIME, kinds.DRIVER)
        self._device_kinds = (kinds.CONCURRENT_KERNEL, kinds.MEMCPY, kinds.MEMSET)
        self._windows: list[tuple[int, int]] = []
        self._launched_at: dict[int, int] = {}
        self._activities: list[tuple[int, int, int]] = []
        cupti.activity_register_callbacks(lambda: (_RECORD_BUFFER_BYTES, 0), self._take)

    def _take(self, records: list[Any]) -> None:
        for record in records:
            if record.kind in self._device_kinds:
                self._activities.append((record.correlation_id, record.start, record.end))
            elif record.kind in self._host_kinds:
                self._launched_at[record.correlation_id] = record.start

    def time(self, call: Callable[[], Any]) -> Any:
        if not self._windows:
            for kind in self._host_kinds + self._device_kinds:
                self._cupti.activity_enable(kind)
        _flush_l2()
        start = self._now()
        result = call()
        synchronize()
        self._windows.append((start, self._now()))
        return result

    def collect(self) -> list[float]:
        self._cupti.activity_flush_all(0)
        for kind in self._host_kinds + self._device_kinds:
            self._cupti.activity_disable(kind)
        moments: list[list[int]] = [[] for _ in self._windows]
        for correlation, start, end in self._activities:
            launched = self._launched_at.get(correlation, 0)
            call = bisect.bisect_right(self._windows, launched, key=lambda window: window[0]) - 1
            if call >= 0 and launched <= self._windows[call][1]:
                moments[call] += [start, end]
        self._windows, self._launched_at, self._activities = [], {}, []
        return [(max(found) - min(found)) / 1e9 if found else 0.0 for found in moments]


def make_clock(name: str, on_gpu: bool) -> Clock:
    return CuptiClock() if name == CUPTI else EventClock() if name == EVENTS else WallClock(on_gpu)
