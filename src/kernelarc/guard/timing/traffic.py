"""The bytes of its inputs that a call reads, for its roofline."""

import collections
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelarc.guard.correctness.operands import operator_name, tensors_in
from kernelarc.guard.ipc import packing

_GATHERS = {"embedding", "index", "index_select", "gather"}
_CASTS = {"to", "_to_copy"}


def stored_bytes(tensor: torch.Tensor) -> int:
    return min(tensor.nbytes, packing.raw_bytes(tensor).numel())


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else id(tensor)


class ReadTally:
    """A call may read only a few rows of a table, or the weights of a few experts, also after casting them all."""

    def __init__(self) -> None:
        self._read = collections.Counter[int]()
        self._inputs: list[tuple[int, int]] = []  # each one's storage and bytes
        self._casts: dict[StorageWeakRef, tuple[int, int]] = {}  # each with its input's storage and element size

    def watch(self, inputs: list[Any]) -> None:
        self._inputs = [(_storage(tensor), stored_bytes(tensor)) for tensor in packing.tensors(inputs)]

    def add(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = operator_name(func)
        if name in _CASTS and self._is_a_whole_input(args[0]) and result.layout == torch.strided:
            self._casts[StorageWeakRef(result.untyped_storage())] = (_storage(args[0]), args[0].itemsize)
            return
        if getattr(func, "is_view", False):
            return
        for position, operand in enumerate(tensors_in((args, kwargs))):
            if operand.layout == torch.strided:
                storage, itemsize = self._source(operand)
                self._read[storage] += itemsize * (result if name in _GATHERS and position == 0 else operand).numel()

    def _is_a_whole_input(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and (_storage(tensor), tensor.nbytes) in self._inputs

    def _source(self, operand: torch.Tensor) -> tuple[int, int]:
        cast = self._casts.get(StorageWeakRef(operand.untyped_storage())) if self._casts else None
        return cast or (_storage(operand), operand.itemsize)

    @property
    def bytes(self) -> int:
        """An input that no operator reads counts whole, since a Triton launch is not seen."""
        return sum(min(size, self._read.get(storage, size)) for storage, size in self._inputs)
