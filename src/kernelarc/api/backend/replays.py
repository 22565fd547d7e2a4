"""CUDA graphs for the sizes that a plan for all sizes meets. All graphs of a stream share their memory."""

import collections
import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from kernelarc.capture.graph import DynamoGraph
from kernelarc.problem.errors import one_line
from kernelarc.runtime.cuda.streams import stream_beside
from kernelarc.runtime.dispatch.copies import Results
from kernelarc.runtime.dispatch.tree import addresses_of, distinct_elements, picker, reach
from kernelarc.runtime.torch_compat import pools
from kernelarc.runtime.torch_compat.core import compiling_forbidden
from kernelarc.runtime.torch_compat.streams import current_raw_stream

MOST_GRAPHS = 512  # of one plan
_MOST_SEEN = 1 << 13  # kinds of call that have no graph
_IDLE_CALLS = 16 * MOST_GRAPHS  # after which a graph gives way to a new one
_MEMORY_SHARE = 1 / 16  # of the device. A pool that has grown to this takes no new graph
_LANE = -1  # a stream that no other capture uses, since cuBLAS keeps that stream's workspace in the pool
_DEVICE_BOUND = 1.25  # the device's time over the host's, beyond which a graph gains nothing


def _checked(reply: tuple[Any, ...]) -> Any:
    if reply[0]:
        raise RuntimeError(f"CUDA answered {reply[0].name}")
    return reply[-1]


class Pool:
    """The memory that some graphs share. If none keeps anything between replays, it is as large as one call needs."""

    def __init__(self, device: int) -> None:
        self.lock = threading.Lock()  # from copying a call's inputs in to copying its outputs out
        self._device = device
        self._handle = torch.cuda.graph_pool_handle()
        self._room = _MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory
        self.bytes = 0
        pools.hold(device, self._handle)
        weakref.finalize(self, pools.release, device, self._handle).atexit = False

    @property
    def is_full(self) -> bool:
        return self.bytes >= self._room

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        before = torch.cuda.memory_reserved(self._device)
        try:
            with pools.allocating_in(self._device, self._handle):
                yield
        finally:
            self.bytes += max(0, torch.cuda.memory_reserved(self._device) - before)


_pools = weakref.WeakValueDictionary[tuple[int, int], Pool]()  # by device and stream


def record(run: Callable[[], Any]) -> tuple[Any, Any]:
    """Returns an executable graph of what `run` launches, and what `run` returned.

    Torch's own capture would keep other threads from drawing random numbers, and leaves that so if it fails.
    """
    stream = stream_beside(torch.cuda.current_stream(), _LANE)
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    with torch.cuda.stream(stream):
        _checked(driver.cuStreamBeginCapture(stream.cuda_stream, mode))
        try:
            result = run()
        finally:
            ended = driver.cuStreamEndCapture(stream.cuda_stream)
    graph = _checked(ended)
    try:
        return _checked(driver.cuGraphInstantiate(graph, 0)), result
    finally:
        driver.cuGraphDestroy(graph)


class Recording:
    """A CUDA graph, which keeps its pool."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def of(self, run: Callable[..., Any], *inputs: Any) -> Any:
        """Records what `run` launches, and returns what it returned."""
        with self._pool.lock, self._pool.in_use(), compiling_forbidden():
            self._graph, results = record(lambda: run(*inputs))
        weakref.finalize(self, driver.cuGraphExecDestroy, self._graph).atexit = False
        return results

    def launch(self, stream: int) -> None:
        if driver.cuGraphLaunch(self._graph, stream)[0]:
            torch.cuda.current_stream().query()  # gives a new thread its context
            _checked(driver.cuGraphLaunch(self._graph, stream))


class _Replay:
    """One captured call. The inputs at the `copied` places are copied in, and all others must stay where they lie."""

    def __init__(self, code: Callable[..., Any], inputs: Sequence[Any], copied: Sequence[int], pool: Pool) -> None:
        self._pool = pool
        self.last_call = 0
        own = list(inputs)

        def run() -> Any:
            for place in copied:  # a new tensor could be filled, and the graph would fill it again
                like = inputs[place]
                storage = torch.UntypedStorage(reach(like), device=like.device)
                own[place] = like.new_empty(0).set_(storage, 0, like.shape, like.stride())
            return code(*own)

        self._recording = Recording(pool)
        outputs = self._recording.of(run)
        with torch.inference_mode(False):  # so that they serve calls in any mode
            values = pools.borrowed_tensors([*outputs, *own])
        outputs = values[: len(outputs)]
        own = values[len(outputs) :]
        self._copies = [(place, distinct_elements(own[place])) for place in copied]
        places = [place for place, value in enumerate(own) if isinstance(value, Tensor) and value.numel()]
        self._tensors_in = picker(places)
        self._results = Results(outputs, self._tensors_in(own))

    def __call__(self, inputs: Sequence[Any], stream: int) -> list[Any]:
        with self._pool.lock:
            for place, copy in self._copies:
                copy.copy_(distinct_elements(inputs[place]))
            self._recording.launch(stream)
            return self._results.for_the_caller(self._tensors_in(inputs))


class _Timing:
    """Shows whether the host held a call up, without waiting for the device."""

    def __init__(self, volume: int) -> None:
        self.volume = volume
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        self._host_seconds = 0.0

    def run(self, code: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        self._start.record()
        began = time.perf_counter()
        outputs = code(*inputs)
        self._host_seconds = time.perf_counter() - began
        self._end.record()
        return outputs

    @property
    def has_ended(self) -> bool:
        return bool(self._end.query())

    @property
    def shows_a_slow_host(self) -> bool:
        return bool(self._start.elapsed_time(self._end) / 1e3 < _DEVICE_BOUND * self._host_seconds)


class Replays:
    """Captures the calls that are no larger than one which the host held up.

    Capturing a call and launching its graph takes little longer than making the call. So a size gets its graph at
    once while half the room is free, and after that only if it comes again.
    """

    def __init__(self, code: Callable[..., Any], graph: DynamoGraph, updated: Sequence[int], device: int) -> None:
        """`code` takes the graph's inputs, on the current device and without gradients, and draws no random numbers."""
        self.failure = ""  # why it captures no more
        self._code = code
        self._device = device
        self._sizes_in = graph.sizes.values_in
        resident = sorted({*graph.weights, *updated})
        self._resident_in = picker(resident)
        self._updated_in = picker(updated)
        self._copied = sorted(set(graph.dense).intersection(graph.used).difference(resident))
        self._addresses: tuple[int, ...] = ()
        self._calls = 0
        self._replays = collections.OrderedDict[Hashable, _Replay]()  # the least recently used first
        self._seen: set[Hashable] = set()
        self._timing: _Timing | None = None  # of a call that may not have ended
        self._largest_volume = 0  # of a call that the host held up: the product of its sizes
        self._thread = threading.local()  # whether it has made a call, which sets libraries up as no capture can
        self._lock = threading.Lock()

    @property
    def count(self) -> int:
        return len(self._replays)

    def __call__(self, *inputs: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():
            with compiling_forbidden():
                return self._code(*inputs)
        addresses = addresses_of(self._resident_in(inputs))
        if addresses != self._addresses:  # so that keys share one tuple
            self._addresses = addresses
        else:
            addresses = self._addresses
        stream = current_raw_stream(self._device)
        sizes = self._sizes_in(inputs)
        key = (sizes, stream, addresses)
        with self._lock:
            self._calls += 1
            if replay := self._replays.get(key):
                replay.last_call = self._calls
                self._replays.move_to_end(key)
        if not replay:
            volume = math.prod(max(1, abs(size)) for size in sizes)
            replay = self._captured(key, inputs, stream) if self._is_worth_a_graph(key, volume) else None
            if not replay:
                return self._run(key, volume, inputs)
        outputs = replay(inputs, stream)
        if updated := self._updated_in(inputs):
            torch.autograd.graph.increment_version(updated)
        return outputs

    def _is_worth_a_graph(self, key: Hashable, volume: int) -> bool:
        if (timing := self._timing) and timing.has_ended:
            self._timing = None
            if timing.shows_a_slow_host:
                self._largest_volume = max(self._largest_volume, timing.volume)
        if self.failure or volume > self._largest_volume or not hasattr(self._thread, "has_called"):
            return False
        return key in self._seen or len(self._replays) < MOST_GRAPHS // 2

    def _run(self, key: Hashable, volume: int, inputs: Sequence[Any]) -> Any:
        if len(self._seen) >= _MOST_SEEN:
            self._seen.clear()
        if self._timing or volume <= self._largest_volume:
            outputs = self._code(*inputs)
        else:
            timing = _Timing(volume)
            outputs = timing.run(self._code, inputs)
            self._timing = timing
        self._seen.add(key)
        self._thread.has_called = True
        return outputs

    def _captured(self, key: Hashable, inputs: Sequence[Any], stream: int) -> _Replay | None:
        with self._lock:
            if len(self._replays) >= MOST_GRAPHS:
                if self._calls - next(iter(self._replays.values())).last_call < _IDLE_CALLS:
                    return None
                self._replays.popitem(last=False)
            pool = _pools.get((self._device, stream))
            if pool is None:
                pool = _pools[self._device, stream] = Pool(self._device)
        if pool.is_full:
            return None
        try:
            replay = _Replay(self._code, inputs, self._copied, pool)
        except Exception as error:  # nothing has run
            if key in self._seen:  # a first call may have had something to build
                self.failure = one_line(error)
            return None
        with self._lock:
            replay.last_call = self._calls
            self._replays[key] = replay
        return replay
