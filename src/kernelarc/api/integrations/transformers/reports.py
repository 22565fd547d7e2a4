"""The tokens that the host has asked for and not yet seen. It reads them some steps late, so the device stays busy."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelarc.kernels.sampling import draw

STEPS_AHEAD = {"cuda": 2, "cpu": 0}  # by device: so many may run in vain after the last token


class _Report(NamedTuple):
    numbers: Tensor  # on the host: each row's token, and then the status
    done: Any  # an event, on a GPU
    random_before: Tensor
    random_after: Tensor


class Reports:
    def __init__(self, rows: int, device: torch.device, streamer: Any) -> None:
        self.count = 0  # of the tokens that have been read
        self.has_ended = False
        self._streamer = streamer
        is_cuda = device.type == "cuda"
        self._generator = torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
        self._ahead = STEPS_AHEAD[device.type]
        self._stream = torch.cuda.current_stream() if is_cuda else None
        self.ring = torch.empty(self._ahead + 1, rows + 1, dtype=torch.int64, device="cpu", pin_memory=is_cuda)
        self._rows = self.ring.unbind()
        self._unread = collections.deque[_Report]()

    @contextlib.contextmanager
    def step(self, column: int) -> Iterator[None]:
        """For launching the step that fills this column of the sequences, and writes its report to the `ring`."""
        before = self._generator.get_state()
        yield
        done = self._stream.record_event() if self._stream is not None else None
        numbers = self._rows[column % len(self._rows)]
        self._unread.append(_Report(numbers, done, before, self._generator.get_state()))
        self.read(but=self._ahead)

    def read(self, but: int = 0) -> None:
        """Waits for all reports but so many, unless one says that every sequence has ended."""
        while len(self._unread) > but and not self.has_ended:
            report = self._unread.popleft()
            if report.done:
                report.done.synchronize()
            status = report.numbers.tolist()[-1]
            if status == draw.INVALID.value:
                raise RuntimeError("no token can be sampled: the logits hold NaN or inf, or are all -inf")
            self.count += 1
            self.has_ended = status == draw.ENDED.value
            if self._streamer is not None:
                self._streamer.put(report.numbers[:-1].clone())

    def close(self) -> None:
        """Gives back the random numbers of the steps that ran in vain, unless another thread has drawn some since."""
        if self._stream is not None:  # the device must not write to a ring that has been freed
            self._stream.synchronize()
        for report in reversed(self._unread):
            if torch.equal(self._generator.get_state(), report.random_after):
                self._generator.set_state(report.random_before)
