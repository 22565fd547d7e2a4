"""Replays both passes of a graph as CUDA graphs, if the host holds them up and their memory is small.

The first step compiles, the second is timed, the third is captured, and the fourth is timed again.
"""

import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kernelarc.api.backend.replays import Pool
from kernelarc.api.backend.training.pass_captures import Boxed, PassCapture, memory_of, obstacle_in, seeds_in
from kernelarc.api.backend.training.pass_graphs import seen_places
from kernelarc.problem.errors import one_line
from kernelarc.runtime.dispatch.tree import reach, tensors_in
from kernelarc.runtime.torch_compat.checkpoints import has_saved_tensor_hooks
from kernelarc.runtime.torch_compat.core import current_device
from kernelarc.runtime.torch_compat.streams import current_raw_stream
from kernelarc.runtime.torch_compat.training import Handover

_MEMORY_SHARE = 1 / 8  # of the device, for all such graphs together
_FEWEST_NODES = 50  # of a forward pass. With fewer, the copies take the host as long as the launches
_HOST_SHARE = 0.5  # of a step's time. With less, the host is ahead of the device
_LEAST_GAIN = 1.02
_MOST_CAPTURES = 16  # of one pass
_all = weakref.WeakSet["StepReplays"]()


def release_all() -> None:
    """A new graph may take over from an old one, as when lengths begin to vary. Those still in use capture again."""
    for replays in list(_all):
        replays.release()


def may_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def _room(device: torch.device) -> float:
    """Returns the bytes that another graph may hold. There are none on a device that is half full."""
    free, total = torch.cuda.mem_get_info(device)
    is_roomy = free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) > total / 2
    held = sum(replays.bytes for replays in list(_all) if replays.device == device)
    return _MEMORY_SHARE * total - held if is_roomy else 0.0


def _wait_for(device: torch.device) -> None:
    torch.cuda.current_stream(device).synchronize()


def _is_elsewhere(device: torch.device) -> bool:
    """Whether another device is current, or the caller captures a graph of its own."""
    return current_device() != device.index or torch.cuda.is_current_stream_capturing()


@dataclass
class _Timing:
    host_seconds: float
    seconds: float
    bytes: int  # of the results


@dataclass
class _Pass:
    code: Boxed
    weights: Sequence[int]  # places among the inputs
    copied: Sequence[int]  # places among the results
    seeds: int
    calls: int = 0
    captured_at: list[int] = field(default_factory=list)  # those calls, whose replays also load a graph
    plain: _Timing | None = None
    replayed: _Timing | None = None
    capture: PassCapture | None = None


class StepReplays:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._passes: list[_Pass] = []  # the forward one, and then the backward one
        self._pool: Pool | None = None
        self._stream = 0
        self._lock = threading.RLock()
        self.why_not = ""
        _all.add(self)

    @property
    def bytes(self) -> int:
        return self._pool.bytes if self._pool else 0

    @property
    def is_on(self) -> bool:
        return any(one.capture for one in self._passes)

    def around(self, given: Handover, code: Boxed, updated: Sequence[int]) -> Boxed:
        """Takes the forward pass first, with the places of the inputs that its `code` updates."""
        module = given.module
        is_backward = given.is_backward
        weights = given.weights
        results: Any = module.graph.output_node().args[0]
        copied = range(len(results)) if is_backward else seen_places(module)
        if len(self._passes) != is_backward:
            self._give_up("its passes do not come in a pair")
        if not set(updated).issubset(weights):
            self._give_up("it updates an input that is no weight")
        if not is_backward and len(module.graph.nodes) < _FEWEST_NODES:
            self._give_up("it has few launches")
        if obstacle := obstacle_in(module, () if is_backward else copied):
            self._give_up(obstacle)
        if self.why_not:
            return code
        one = _Pass(code, weights, copied, seeds_in(module))
        self._passes.append(one)

        def run(inputs: list[Any]) -> Sequence[Any]:
            # Hooks, such as a checkpoint's, are there to save memory. They may also read it on another stream.
            if self.why_not or has_saved_tensor_hooks() or _is_elsewhere(self.device):
                return code(inputs)
            with self._lock:
                return self._run(one, inputs)

        return run

    def _run(self, one: _Pass, inputs: list[Any]) -> Sequence[Any]:
        one.calls += 1
        if one.capture is None and self._is_due(one, inputs):
            self._capture(one, inputs)
        capture = one.capture
        if capture and current_raw_stream(self.device.index) == self._stream and capture.takes(inputs):
            if one.replayed or one.calls in one.captured_at:
                return capture(inputs)
            results, one.replayed = self._timed(capture, inputs)
            self._judge_the_replays()
            return results
        if one.calls != 2:
            return one.code(inputs)
        results, one.plain = self._timed(one.code, inputs)
        self._judge_the_plain_step()
        return results

    def _timed(self, code: Boxed, inputs: list[Any]) -> tuple[Sequence[Any], _Timing]:
        given = set(map(memory_of, inputs))
        _wait_for(self.device)
        began = time.perf_counter()
        results = code(inputs)
        launched = time.perf_counter()
        _wait_for(self.device)
        ended = time.perf_counter()
        sizes = {memory_of(result): reach(result) for result in tensors_in(results)}
        made = sum(size for memory, size in sizes.items() if memory not in given)
        return results, _Timing(launched - began, ended - began, made)

    def _judge_the_plain_step(self) -> None:
        timings = [one.plain for one in self._passes if one.plain]
        if len(timings) < 2:
            return
        if sum(one.host_seconds for one in timings) < _HOST_SHARE * sum(one.seconds for one in timings):
            self._give_up("the host keeps up")
        elif sum(one.bytes for one in timings) > _room(self.device):
            self._give_up("they would hold too much memory")

    def _judge_the_replays(self) -> None:
        pairs = [(one.plain.seconds, one.replayed.seconds) for one in self._passes if one.plain and one.replayed]
        if len(pairs) == 2 and sum(plain for plain, _ in pairs) < _LEAST_GAIN * sum(replayed for _, replayed in pairs):
            self._give_up("they were no faster")

    def _is_due(self, one: _Pass, inputs: Sequence[Tensor]) -> bool:
        """The backward pass is captured on what the forward one has lent."""
        forward = self._passes[0]
        if one is forward:
            return len(self._passes) == 2 and all(each.plain for each in self._passes)
        lent = forward.capture.lent_memory if forward.capture else None
        return lent is not None and (not lent or not lent.isdisjoint(map(memory_of, inputs)))

    def _capture(self, one: _Pass, inputs: Sequence[Tensor]) -> None:
        forward = self._passes[0].capture
        if len(one.captured_at) == _MOST_CAPTURES:
            return self._give_up("they had to be captured too often")
        try:
            if forward:
                staying = forward.lent_memory | forward.fixed_memory
                fixed = [place for place, tensor in enumerate(inputs) if memory_of(tensor) in staying]
            else:
                fixed = list(one.weights)
                self._begin([inputs[place] for place in fixed])
            assert self._pool
            one.capture = PassCapture(one.code, inputs, fixed, one.copied, one.seeds, self._pool)
            one.captured_at.append(one.calls)
        except Exception as error:  # nothing has run
            self._give_up(f"the capture failed ({one_line(error)})")

    def _begin(self, weights: Sequence[Tensor]) -> None:
        torch.cuda.empty_cache()  # the pool takes the place of what earlier steps have cached
        self._pool = Pool(self.device.index)
        self._stream = current_raw_stream(self.device.index)
        if weights:  # Dynamo keeps a graph after its model has gone
            weakref.finalize(weights[0].untyped_storage(), _release, weakref.ref(self)).atexit = False

    def release(self) -> None:
        with self._lock:
            self._pool = None
            for one in self._passes:
                one.capture = None

    def _give_up(self, why: str) -> None:
        self.why_not = self.why_not or why
        self.release()


def _release(reference: weakref.ref[StepReplays]) -> None:
    if replays := reference():
        replays.release()
