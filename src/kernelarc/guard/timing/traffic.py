"""The bytes of its inputs that a call reads, for its roofline."""

import collections
from typing import Any

import torch

from kernelarc.guard.correctness.operands import operator_name, tensors_in
from kernelarc.guard.ipc import packing

_GATHERS = {"embedding", "index", "index_select", "gather"}


def stored_bytes(tensor: torch.Tensor) -> int:
    return min(tensor.nbytes, packing.raw_bytes(tensor).numel())


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else id(tensor)


class ReadTally:
    """A call may read only a few rows of a table, or the weights of a few experts."""

    def __init__(self) -> None:
        self._read = collections.Counter[int]()
        self._inputs: list[tuple[int, int]] = []  # each one's storage and bytes

    def watch(self, inputs: list[Any]) -> None:
        self._inputs = [(_storage(tensor), stored_bytes(tensor)) for tensor in packing.tensors(inputs)]

    def add(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        if getattr(func, "is_view", False):
            return
        is_gather = operator_name(func) in _GATHERS
        for position, operand in enumerate(tensors_in((args, kwargs))):
            if operand.layout == torch.strided:
                self._read[_storage(operand)] += (result if is_gather and position == 0 else operand).nbytes

    @property
    def bytes(self) -> int:
        """An input that no operator read counts whole, since a Triton launch is not seen."""
        return sum(min(size, self._read.get(storage, size)) for storage, size in self._inputs)
