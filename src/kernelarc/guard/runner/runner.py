"""The process that runs candidates. It gets input bytes and returns output bytes and raw times."""

import contextlib
import functools
import gc
import importlib
import itertools
import re
import select
import socket
import sys
import threading
import traceback
from _thread import _count as count_threads
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from time import monotonic, perf_counter
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelarc.guard.ipc import arena, packing, wire
from kernelarc.guard.ipc.wire import Message
from kernelarc.guard.runner import breakdown, clocks, memory, sharing, sites
from kernelarc.guard.runner.builds import isolate_builds
from kernelarc.guard.runner.output_parts import Part
from kernelarc.guard.runner.phases import Phases
from kernelarc.guard.runner.redzones import POISON, Redzones
from kernelarc.guard.runner.weights import ResidentWeights
from kernelarc.problem.candidate import Candidate
from kernelarc.runtime.torch_compat.core import pytree
from kernelarc.runtime.torch_compat.inductor import dynamo
from kernelarc.runtime.torch_compat.measuring import DisableTorchDispatch, DisableTorchFunction, spin
from kernelarc.runtime.torch_compat.operators import keep_handles_alive

_ADDRESS_SHIFTS = 64
_SPIN_SECONDS = 0.004  # between the calls of a round; a core that has slept launches kernels slowly
_SMALL_BLOCKS = [1 << 20] * 16  # torch keeps a pool apart for allocations up to this size
_ADVICE = re.compile("Search for `cudaError|CUDA kernel errors might|Set TORCHDYNAMO_VERBOSE")  # pages of it
_HELPERS = ("torch.", "tqdm.", "triton.")


class Reused(Exception):
    """A call has returned a buffer that an earlier caller may still hold."""


class _Call(NamedTuple):
    arguments: list[Any]
    destinations: list[torch.Tensor]
    outputs: Any
    outputs_before: Any  # of the call before, held to see whether this one overwrote them
    reshaped: Sequence[tuple[torch.Tensor, Any]] = ()  # in place, as by `unsqueeze_`, each with its layout before

    def rewind(self) -> None:
        """Gives its arguments their shapes back, so that it can be made again."""
        for tensor, layout in self.reshaped:
            tensor.as_strided_(*layout)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    with DisableTorchFunction(), DisableTorchDispatch():
        return tensor.shape, tensor.stride(), tensor.storage_offset()


def _has_threads() -> bool:
    """Other than the helpers of torch's own compilers."""
    if not count_threads():
        return False
    origins = [getattr(thread, "_target", None) or type(thread) for thread in threading.enumerate()]
    return count_threads() > sum(str(getattr(origin, "__module__", "")).startswith(_HELPERS) for origin in origins)


def _finished(function: Callable[..., Any], arguments: list[Any], destinations: list[torch.Tensor]) -> Any:
    """Where a thread could go on writing them, outputs are copied as they are at the return, on the clock."""
    returned = function(*arguments, *destinations)
    outputs = destinations or packing.settled(returned)
    return pytree.tree_map_only(torch.Tensor, torch.clone, outputs) if _has_threads() else outputs


def _warm_up(function: Callable[..., Any], calls: list[_Call]) -> None:
    """The judge has just used the device. Calls on values already seen warm the host again, as a loop would."""
    for old in calls:
        function(*old.arguments, *map(torch.empty_like, old.destinations))


class Runner:
    """Each public method answers the message of its name."""

    def __init__(self, connection: socket.socket, folder: Path) -> None:
        self._connection = connection
        self._folder = folder
        self._functions: dict[str, Callable[..., Any]] = {}
        self._last_calls: dict[str, _Call] = {}
        self._weights: dict[str, ResidentWeights] = {}  # by candidate, for as long as its last call is kept
        self._workload = -1
        self._needs: dict[tuple[str, int], int] = {}  # the bytes that a large call took, by candidate and workload
        self._pooled: dict[tuple[str, int], int] = {}  # likewise, those that its CUDA graphs hold
        self._returned: dict[str, set[StorageWeakRef]] = {}  # by each candidate's last large call
        self._shifts = itertools.cycle(range(_ADDRESS_SHIFTS))
        self._device = torch.device("cpu")
        self._phases = Phases(self._announce)
        sys.path.insert(0, str(folder))
        dynamo.config.fail_on_recompile_limit_hit = True  # or `torch.compile` would quietly mean eager

    def serve(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                self._stay_awake()
                message, self._fds = wire.receive(self._connection, max_fds=1)
                try:
                    reply = getattr(self, message.pop("op"))(**message)
                except Exception as error:
                    reply = self._report(error)
                wire.send(self._connection, reply)

    def _stay_awake(self) -> None:
        until = monotonic() + _SPIN_SECONDS
        while self._device.type == "cuda" and monotonic() < until:
            if select.select([self._connection], [], [], 0)[0]:
                return

    def _announce(self, phase: str) -> None:
        wire.send(self._connection, {"phase": phase})
        wire.receive(self._connection)

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            clocks.synchronize()

    def _report(self, error: Exception) -> Message:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if str(self._folder) in frame.filename]
        place = f" (in {Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        text = str(error).strip()
        if text.startswith("Error building extension"):  # whole command lines come before the compiler's verdict
            text = "\n".join(line for line in text.splitlines() if "error" in line) or text
        return {"error": type(error).__name__, "text": f"{_ADVICE.split(text)[0].strip()[:1500]}{place}"}

    def start(self, device: str, invitation: Message, clock_names: list[str]) -> Message:
        self._device = torch.device(device)
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self._device)
            self._synchronize()
            torch.cuda.current_blas_handle()
        self._arena = arena.join(invitation, self._fds)
        self._clocks = {name: clocks.make_clock(name, on_gpu) for name in clock_names}
        return {}

    def load(self, name: str, candidate: Message) -> Message:
        source = Candidate.model_validate(candidate)
        source.write(self._folder)
        isolate_builds(name)
        # Under a name of its own: Python and Dynamo both cache modules by name.
        entry = Path(source.entry).with_name(f"candidate_{name}.py")
        (self._folder / entry).write_text(source.files[source.entry], encoding="utf-8")
        importlib.invalidate_caches()
        keep_handles_alive()
        module = importlib.import_module(".".join(entry.with_suffix("").parts))
        self._functions[name] = getattr(module, source.function)
        return {}

    def _fresh_copy(self, raw: torch.Tensor) -> torch.Tensor:
        """At an address that the calls before did not have."""
        room = torch.empty(raw.numel() + _ADDRESS_SHIFTS * packing.ALIGNMENT, dtype=torch.uint8, device=self._device)
        shift = next(self._shifts) * packing.ALIGNMENT + -room.data_ptr() % packing.ALIGNMENT
        return room[shift : shift + raw.numel()].copy_(raw)

    def _destination(self, dtype: str, shape: list[int]) -> torch.Tensor:
        destination = torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)
        packing.raw_bytes(destination).fill_(POISON)
        return destination

    def call(
        self,
        name: str,
        workload: int,
        inputs: Any,
        destinations: list[Any],
        clock: str | None,
        warmups: int,
        head_start: float,
        with_redzones: bool,
        weights: Message | None,
    ) -> Message:
        """With no clock this is an untimed call, which may compile.

        `weights` names an input that stays put. Its values are left out if they are the usual ones, until asked for.
        """
        function = self._functions[name]
        redzones = Redzones() if with_redzones else None
        if workload != self._workload:
            self._workload = workload
            self._drop_calls()
        resident = self._weights.setdefault(name, ResidentWeights(self._arena, self._fresh_copy))
        if weights and not weights["values"] and not resident.are_usual:
            return {"needs_weights": True}
        last = self._last_calls.pop(name, None)
        warmup_calls = [last] * warmups if last and clock else []
        if weights and weights["values"]:
            # After the write, a warm-up could be the very call that is to be timed.
            _warm_up(function, warmup_calls)
            warmup_calls = []
            last = last and last._replace(outputs=resident.apart_from(last.outputs))
            resident.write(weights["values"], are_usual=weights["are_usual"])
        copy = functools.partial(redzones.copy, device=self._device) if redzones else self._fresh_copy
        arguments = packing.unpack(inputs, self._arena, copy)
        if weights:
            arguments[weights["position"]] = resident.read()
        pools = None if (name, workload) in self._pooled else memory.graph_pools(self._device)
        made = self._make(function, arguments, destinations, clock, warmup_calls, head_start, redzones)
        if pools is not None:
            now = memory.graph_pools(self._device)
            self._pooled[name, workload] = sum(size for address, size in now.items() if address not in pools)
        self._last_calls[name] = made._replace(outputs_before=last.outputs if last else None)
        return self._hand_over(made, redzones)

    def large_call(
        self,
        name: str,
        workload: int,
        inputs: Any,
        destinations: list[Any],
        clock: str | None,
        head_start: float,
        with_redzones: bool,
        part: list[int],
        outputs_at: int,
        lingers: bool,
    ) -> Message:
        """On inputs where they lie, and with no room to warm up. A part of the outputs goes back; none is kept."""
        if self._last_calls:
            self.vacate()
        self._workload = workload
        redzones = Redzones() if with_redzones else None
        arguments = packing.unpack(inputs, self._arena, packing.in_place)
        with self._reserving((name, workload), is_needed=bool(clock)):
            made = self._make(self._functions[name], arguments, destinations, clock, [], head_start, redzones)
        self._require_new_storage(name, made)
        reply = self._hand_over(made, redzones, Part(*part), outputs_at)
        self._last_calls[name] = made._replace(outputs=None)
        del made
        return reply if lingers else reply | self.vacate()

    def _require_new_storage(self, name: str, made: _Call) -> None:
        """There is no room to hold the last call's outputs, and see whether this one has overwritten them."""
        plain = [tensor for tensor in packing.tensors(made.outputs) if type(tensor) is torch.Tensor and tensor.numel()]
        storages = {StorageWeakRef(tensor.untyped_storage()) for tensor in plain}
        if storages & self._returned.get(name, set()):
            raise Reused("the same buffer as the call before")
        self._returned[name] = storages

    @contextlib.contextmanager
    def _reserving(self, key: tuple[str, int], is_needed: bool) -> Iterator[None]:
        """A timed call must not wait for the driver's allocator, so torch's gets as much as the call took before."""
        if self._device.type != "cuda":
            yield
            return
        before = torch.cuda.memory_reserved()
        if is_needed:
            sizes = [self._needs.get(key, 0), *_SMALL_BLOCKS]
            [torch.empty(size, dtype=torch.uint8, device=self._device) for size in sizes].clear()
        yield
        self._needs.setdefault(key, torch.cuda.memory_reserved() - before)

    def _drop_calls(self) -> None:
        self._last_calls.clear()
        self._weights.clear()

    def vacate(self) -> Message:
        """Gives back all the memory that it can."""
        self._drop_calls()
        return self.trim()

    def trim(self) -> Message:
        gc.collect()  # Dynamo leaves a first call's tensors in cycles
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        return {}

    def _make(
        self,
        function: Callable[..., Any],
        arguments: list[Any],
        destinations: list[Any],
        clock: str | None,
        warmup_calls: list[_Call],
        head_start: float,
        redzones: Redzones | None,
    ) -> _Call:
        with redzones or contextlib.nullcontext():
            targets = [self._destination(*destination) for destination in destinations]
        layouts = [(tensor, _layout(tensor)) for tensor in packing.tensors(arguments) if tensor.layout == torch.strided]
        # Containers of its own, so that it cannot swap what is inspected afterwards.
        work = functools.partial(_finished, function, pytree.tree_map(lambda leaf: leaf, arguments), targets)
        if clock:
            gc.disable()
            _warm_up(function, warmup_calls)
            outputs = self._clocks[clock].time(work, head_start)
            gc.enable()
        else:
            with self._phases.announced(), redzones or contextlib.nullcontext():
                outputs = work()
            self._synchronize()
        reshaped = [(tensor, layout) for tensor, layout in layouts if _layout(tensor) != layout]
        return _Call(arguments, targets, outputs, None, reshaped)

    def _hand_over(self, made: _Call, redzones: Redzones | None, part: Part | None = None, start: int = 0) -> Message:
        reply = self._export(made.outputs, part, start)
        if redzones:
            found = packing.leaves(made.outputs, "the output") | packing.leaves(made.arguments, "the input ")
            redzones.inspect({path: leaf for path, leaf in found.items() if isinstance(leaf, torch.Tensor)})
        return reply

    def reveal(self, name: str) -> Message:
        last = self._last_calls[name]
        return self._export([last.arguments, last.outputs_before])

    def shared_memory(self, name: str, names: list[list[str]]) -> Message:
        last = self._last_calls[name]
        with DisableTorchFunction(), DisableTorchDispatch():
            return {"pairs": sharing.shared_memory(last.outputs, last.arguments, *names)}

    def _export(self, tree: Any, part: Part | None = None, start: int = 0) -> Message:
        with DisableTorchFunction(), DisableTorchDispatch():  # a mode that a candidate left on gets no turn
            packed = packing.pack(part.cut(tree) if part else tree, self._arena, keep_strides=False, start=start)
        self._synchronize()
        return {"values": packed}

    def times(self, clock: str) -> Message:
        return {"seconds": self._clocks[clock].collect()}

    def repeat(self, name: str, calls: int, hold_seconds: float) -> Message:
        """Makes the last call again, back to back. With a hold, the GPU starts on them only as this returns."""
        function = self._functions[name]
        last = self._last_calls[name]
        last.rewind()
        released = None
        if hold_seconds:
            spin(int(hold_seconds * clocks.CYCLES_PER_SECOND))
            (released := torch.cuda.Event()).record()
        for _ in range(calls):
            _finished(function, last.arguments, last.destinations)
        if released:
            released.synchronize()
        else:
            self._synchronize()
        return {}

    def laps(self, name: str, calls: int) -> Message:
        """Makes the last call again, and waits for the device each time."""
        function = self._functions[name]
        last = self._last_calls[name]
        last.rewind()
        marks = [perf_counter()]
        for _ in range(calls):
            _finished(function, last.arguments, last.destinations)
            self._synchronize()
            marks.append(perf_counter())
        return {"seconds": [end - start for start, end in itertools.pairwise(marks)]}

    def profile(self, name: str) -> Message:
        """Makes the last call again."""
        last = self._last_calls[name]
        last.rewind()
        work = functools.partial(_finished, self._functions[name], last.arguments, last.destinations)
        if isinstance(clock := self._clocks.get(clocks.CUPTI), clocks.CuptiClock):
            activities = clock.profile(work)
            busy = clocks.busy_seconds(clocks.marked_calls(activities)[-1])
            return {"profile": breakdown.by_kernel(activities), "busy_seconds": busy}
        return {"profile": breakdown.by_operator(work, self._synchronize)}

    def weigh(self, name: str) -> Message:
        """Makes the last call again."""
        last = self._last_calls[name]
        last.rewind()
        work = functools.partial(self._functions[name], *last.arguments, *last.destinations)
        given = sum(destination.nbytes for destination in last.destinations)
        return {"bytes": memory.peak_bytes(work, self._device) + given + self._pooled.get((name, self._workload), 0)}

    def stream(self, clock: str, moved_bytes: int, calls: int) -> Message:
        source, target = (torch.randn(moved_bytes // 8 + 1, dtype=torch.float32, device=self._device) for _ in range(2))
        for _ in range(calls):
            self._clocks[clock].time(lambda: torch.neg(source, out=target), 0.0)
        return self.times(clock)

    def compare_site(self, name: str, plain: str, operands: list[Any]) -> Message:
        with self._phases.announced():
            return sites.compare(self._functions[name], self._functions[plain], operands, self._device)

    def time_site(self, name: str, operands: list[Any], clock: str, calls: int) -> Message:
        return sites.time(self._functions[name], operands, self._device, self._clocks[clock], calls)

    def drain(self) -> Message:
        self._synchronize()
        return {}

    def forget(self, names: list[str], room: int) -> Message:
        self._drop_calls()
        for name in names:
            del self._functions[name]
            sys.modules.pop(f"candidate_{name}", None)
        if self._device.type != "cuda" or torch.cuda.memory_reserved() <= room:
            return {"fits": True}
        torch.cuda.empty_cache()
        return {"fits": torch.cuda.memory_reserved() <= room}  # a CUDA graph keeps all its temporaries
