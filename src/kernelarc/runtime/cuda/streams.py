"""Streams for capturing CUDA graphs, on which independent calls become branches that run side by side."""

import functools
import threading
from collections.abc import Sequence
from typing import Self

import torch
from cuda.bindings import driver

_MOST_LANES = 6  # cuBLAS keeps a workspace for each stream that it has seen


@functools.cache
def _private_stream(thread: int, device: int, parent: int, lane: int) -> torch.cuda.Stream:
    """Not from torch's pool, where another thread could get the same one."""
    torch.cuda.set_device(device)  # the driver needs a current context
    error, handle = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
    if error:
        raise RuntimeError(f"a stream could not be made: CUDA answered {error.name}")
    return torch.cuda.ExternalStream(int(handle), device)


def stream_beside(parent: torch.cuda.Stream, lane: int = 0) -> torch.cuda.Stream:
    """Graphs that share one share its workspaces, which is sound as they are all replayed on `parent`."""
    return _private_stream(threading.get_ident(), parent.device_index, parent.cuda_stream, lane)


class Branches:
    """While a graph is captured, each branch waits only for those that it names. Otherwise they run in turn.

    The caller holds every tensor that passes between branches until the block ends.
    """

    def __enter__(self) -> Self:
        self._lanes: list[torch.cuda.Stream] = []
        self._lasts: list[int] = []  # the latest branch on each lane
        self._ends: dict[int, torch.cuda.Event] = {}
        self._ancestors: dict[int, set[int]] = {}
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self._lanes.append(torch.cuda.current_stream())
            self._start = self._lanes[0].record_event()
        return self

    def begin(self, number: int, after: Sequence[int] = ()) -> None:
        """Branches are numbered from 0, in order."""
        if not self._lanes:
            return
        if number:
            self._ends[number - 1] = torch.cuda.current_stream().record_event()
        ancestors = self._ancestors[number] = set(after).union(*map(self._ancestors.__getitem__, after))
        lane = self._free_lane(ancestors)
        if lane == len(self._lanes):
            self._lanes.append(stream_beside(self._lanes[0], lane))
            self._lanes[lane].wait_event(self._start)
        self._lasts[lane : lane + 1] = [number]
        for earlier in after:
            self._lanes[lane].wait_event(self._ends[earlier])
        torch.cuda.set_stream(self._lanes[lane])

    def _free_lane(self, ancestors: set[int]) -> int:
        """One whose work must be done first anyway; or a new one; or the one that has rested longest."""
        for lane, last in enumerate(self._lasts):
            if last in ancestors:
                return lane
        return len(self._lasts) if len(self._lasts) < _MOST_LANES else self._lasts.index(min(self._lasts))

    def __exit__(self, *_: object) -> None:
        if self._lanes:
            torch.cuda.set_stream(self._lanes[0])
            for lane in self._lanes[1:]:
                self._lanes[0].wait_stream(lane)
