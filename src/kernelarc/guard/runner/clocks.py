"""How a runner times one call. Functions are bound here, before a candidate can replace them."""

import functools
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, NamedTuple, Protocol

import torch
from cuda.bindings.driver import cuCtxResetPersistingL2Cache, cuMemsetD8Async
from torch.cuda import synchronize

from kernelarc.guard.runner import cupti
from kernelarc.runtime.torch_compat.measuring import spin

CUPTI = "CUPTI"
EVENTS = "CUDA events"
WALL = "wall clock"
_TRACED = (cupti.CONCURRENT_KERNEL, cupti.MEMCPY, cupti.MEMSET)
CYCLES_PER_SECOND = 2e9
HEAD_START = 170e-6
# Markers are memsets, known by their sizes. Tracing API calls instead would slow every launch.
_BEGUN = 1021
_RETURNED = 1031
_IDLE = 1033
_JOIN_SLACK_NS = 2000


class Unjoined(Exception):
    pass


class Clock(Protocol):
    def time(self, call: Callable[[], Any], head_start: float) -> Any:
        """Returns the call's result once the device is idle."""

    def collect(self) -> list[float]:
        """The seconds of each call since the last collection."""


def has_cupti() -> bool:
    try:
        cupti.timestamp()
    except (OSError, RuntimeError):  # no library, or no driver for it
        return False
    return True


@functools.cache
def _eviction_buffer() -> torch.Tensor:
    size = 2 * torch.cuda.get_device_properties().L2_cache_size
    return torch.empty(size, dtype=torch.int8, device="cuda")


def _empty_l2() -> None:
    synchronize()
    cuCtxResetPersistingL2Cache()  # a flush does not evict persisting lines
    _eviction_buffer().zero_()
    synchronize()


def _lead_in(seconds: float) -> None:
    """Two kernels. A flush comes right before the call, as in SOL-ExecBench; `_empty_l2` is for other streams."""
    spin(int(seconds * CYCLES_PER_SECOND))
    _eviction_buffer().zero_()


class WallClock:
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._times: list[float] = []

    def time(self, call: Callable[[], Any], head_start: float) -> Any:
        if self._on_gpu:
            _empty_l2()
        start = perf_counter_ns()
        result = call()
        if self._on_gpu:
            synchronize()
        self._times.append((perf_counter_ns() - start) / 1e9)
        return result

    def collect(self) -> list[float]:
        times = self._times
        self._times = []
        return times


class EventClock:
    """The fallback: it adds about 3 us, and sees only the current stream."""

    def __init__(self) -> None:
        self._times: list[float] = []
        self._elapsed = torch.cuda.Event.elapsed_time

    def time(self, call: Callable[[], Any], head_start: float) -> Any:
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        _empty_l2()
        _lead_in(head_start)
        start.record()
        result = call()
        end.record()
        synchronize()
        self._times.append(self._elapsed(start, end) / 1e3)
        return result

    def collect(self) -> list[float]:
        times = self._times
        self._times = []
        return times


class Launch(NamedTuple):
    name: str
    blocks: int
    threads: int
    registers: int
    shared_bytes: int
    local_total: int  # for all the threads that the card can hold, with the driver's own share


class Activity(NamedTuple):
    start: int
    end: int
    stream: int
    memset_bytes: int = 0
    launch: Launch | None = None  # only while profiling


def spans(activities: list[Activity]) -> list[float]:
    """The seconds of each marked call."""
    calls = marked_calls(activities)
    return [(max(found.end for found in inside) - inside[0].start) / 1e9 if inside else 0.0 for inside in calls]


def busy_seconds(activities: list[Activity]) -> float:
    """The time in which at least one of them ran. They are in the order of their starts."""
    busy = 0
    reached = 0
    for activity in activities:
        busy += max(activity.end - max(activity.start, reached), 0)
        reached = max(reached, activity.end)
    return busy / 1e9


def marked_calls(activities: list[Activity]) -> list[list[Activity]]:
    """What each call did. Raises Unjoined if most left work running behind their caller's back."""
    calls = []
    unjoined = 0
    inside: list[Activity] = []
    stream = None
    leading = 0
    returned = 0
    for activity in sorted(activities, key=lambda activity: activity[:3]):
        if activity.memset_bytes == _BEGUN:
            inside = []
            stream = activity.stream
            leading = 2  # the kernels of `_lead_in`
        elif stream is None:
            continue
        elif leading and activity.stream == stream:
            leading -= 1
        elif activity.memset_bytes == _RETURNED:
            returned = activity.end
        elif activity.memset_bytes == _IDLE:
            calls.append(inside)
            unjoined += any(found.end > returned + _JOIN_SLACK_NS for found in inside)
            stream = None
        else:
            inside.append(activity)
    if 2 * unjoined > len(calls):
        raise Unjoined("while work was still running on another stream; make the current stream wait for that one")
    return calls


class CuptiClock:
    """From the start of a call's first device activity to the end of its last, on any stream."""

    def __init__(self) -> None:
        self._activities: list[Activity] = []
        self._tracing = self._profiling = False
        self._marked = torch.empty(_IDLE, dtype=torch.uint8, device="cuda")
        self._mark = functools.partial(cuMemsetD8Async, self._marked.data_ptr(), 0)
        cupti.deliver_to(self._take)
        self._trace()  # its first use is slow, and a runner starts away from the device lock
        self.collect()

    def _trace(self) -> None:
        if not self._tracing:
            self._tracing = True
            for kind in _TRACED:
                cupti.enable(kind)

    def _take(self, record: cupti.Record) -> None:
        size = record.bytes if record.kind == cupti.MEMSET else 0
        launch = _launch(record) if self._profiling and record.kind == cupti.CONCURRENT_KERNEL else None
        self._activities.append(Activity(record.start, record.end, record.streamId, size, launch))

    def time(self, call: Callable[[], Any], head_start: float) -> Any:
        self._trace()
        stream = torch.cuda.current_stream().cuda_stream
        _empty_l2()
        self._mark(_BEGUN, stream)
        _lead_in(head_start)
        result = call()
        self._mark(_RETURNED, stream)
        synchronize()
        self._mark(_IDLE, stream)
        return result

    def collect(self) -> list[float]:
        return spans(self._stop())

    def profile(self, call: Callable[[], Any]) -> list[Activity]:
        """All activities around one call, with their launches."""
        self._profiling = True
        try:
            self.time(call, HEAD_START)
        finally:
            activities = self._stop()
            self._profiling = False
        return activities

    def _stop(self) -> list[Activity]:
        synchronize()
        cupti.flush()
        for kind in _TRACED:
            cupti.disable(kind)
        activities = self._activities
        self._activities = []
        self._tracing = False
        return activities


def _launch(record: cupti.Record) -> Launch:
    return Launch(
        name=(record.name or b"").decode(errors="replace"),
        blocks=record.gridX * record.gridY * record.gridZ,
        threads=record.blockX * record.blockY * record.blockZ,
        registers=record.registersPerThread,
        shared_bytes=record.staticSharedMemory + record.dynamicSharedMemory,
        local_total=record.localMemoryTotal_v2,  # `localMemoryPerThread` is always 0
    )


def make_clock(name: str, on_gpu: bool) -> Clock:
    if on_gpu:
        _eviction_buffer()  # later, it could be cut out of a huge block that was meant to be given back
    return CuptiClock() if name == CUPTI else EventClock() if name == EVENTS else WallClock(on_gpu)
