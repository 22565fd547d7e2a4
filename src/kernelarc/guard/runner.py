"""The process that runs candidates. It gets input bytes and returns output bytes and raw times."""

import contextlib
import functools
import gc
import importlib
import itertools
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from kernelarc.guard import arena, clocks, packing, wire
from kernelarc.guard.phases import Phases
from kernelarc.guard.wire import Message
from kernelarc.problem.candidate import Candidate

_ADDRESS_SHIFTS = 64


class _Call(NamedTuple):
    arguments: list[Any]
    destinations: list[torch.Tensor]
    outputs: Any
    outputs_before: Any  # of the call before, held to see whether this one overwrote them


class Runner:
    """Each public method answers the message of its name."""

    def __init__(self, connection: socket.socket, folder: Path) -> None:
        self._connection, self._folder = connection, folder
        self._functions: dict[str, Callable[..., Any]] = {}
        self._last_calls: dict[str, _Call] = {}
        self._workload = -1
        self._shifts = itertools.cycle(range(_ADDRESS_SHIFTS))
        self._device = torch.device("cpu")
        self._phases = Phases(self._announce)
        sys.path.insert(0, str(folder))
        torch._dynamo.config.fail_on_recompile_limit_hit = True  # or `torch.compile` would quietly mean eager

    def serve(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                message, self._fds = wire.receive(self._connection, max_fds=1)
                try:
                    reply = getattr(self, message.pop("op"))(**message)
                except Exception as error:
                    reply = self._report(error)
                wire.send(self._connection, reply)

    def _announce(self, phase: str) -> None:
        wire.send(self._connection, {"phase": phase})
        wire.receive(self._connection)

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            clocks.synchronize()

    def _report(self, error: Exception) -> Message:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if str(self._folder) in frame.filename]
        place = f" (in {Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        return {"error": type(error).__name__, "text": f"{str(error).strip()[:1500]}{place}"}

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
        # Under a name of its own: Python and Dynamo both cache modules by name.
        entry = Path(source.entry).with_name(f"candidate_{name}.py")
        (self._folder / entry).write_text(source.files[source.entry], encoding="utf-8")
        importlib.invalidate_caches()
        module = importlib.import_module(".".join(entry.with_suffix("").parts))
        self._functions[name] = getattr(module, source.function)
        return {}

    def _fresh_copy(self, raw: torch.Tensor) -> torch.Tensor:
        """At an address that the calls before did not have."""
        shift = next(self._shifts) * packing.ALIGNMENT
        room = torch.empty(raw.numel() + _ADDRESS_SHIFTS * packing.ALIGNMENT, dtype=torch.uint8, device=self._device)
        return room[shift : shift + raw.numel()].copy_(raw)

    def _poisoned(self, dtype: str, shape: list[int]) -> torch.Tensor:
        destination = torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)
        packing.raw_bytes(destination).fill_(255)  # NaN in every float format that has one
        return destination

    def call(
        self, name: str, workload: int, inputs: Any, destinations: list[Any], clock: str | None, rehearse: bool
    ) -> Message:
        """With no clock this is a first call, which may compile."""
        function = self._functions[name]
        if workload != self._workload:
            self._workload, self._last_calls = workload, {}
        last = self._last_calls.pop(name, None)
        if last and rehearse:
            # The judge has just used the device. An untimed call on values already seen warms the
            # instruction caches and threads again, as they are in a loop of calls.
            function(*last.arguments, *map(torch.empty_like, last.destinations))
            self._synchronize()
        arguments = packing.unpack(inputs, self._arena, self._fresh_copy)
        targets = [self._poisoned(*destination) for destination in destinations]
        # Containers of its own, so that it cannot swap what is inspected afterwards.
        work = functools.partial(function, *pytree.tree_map(lambda leaf: leaf, arguments), *targets)
        if clock:
            gc.disable()
            outputs = self._clocks[clock].time(work)
            gc.enable()
        else:
            with self._phases.announced():
                outputs = work()
            self._synchronize()
        outputs = targets or outputs
        self._last_calls[name] = _Call(arguments, targets, outputs, last.outputs if last else None)
        return self._export(outputs)

    def reveal(self, name: str) -> Message:
        last = self._last_calls[name]
        return self._export([last.arguments, last.outputs_before])

    def _export(self, tree: Any) -> Message:
        packed = packing.pack(tree, self._arena, keep_strides=False)
        self._synchronize()
        return {"values": packed}

    def times(self, clock: str) -> Message:
        return {"seconds": self._clocks[clock].collect()}

    def forget(self, names: list[str]) -> Message:
        self._last_calls.clear()
        for name in names:
            del self._functions[name]
            sys.modules.pop(f"candidate_{name}", None)
        return {}
