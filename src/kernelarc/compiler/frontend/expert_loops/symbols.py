"""The tensors that a recorded reference computes with, and what it does with them that is no operator."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.answers import lists_experts, lists_rows
from kernelarc.compiler.frontend.expert_loops.tape import Value, is_ragged
from kernelarc.compiler.ir import aten
from kernelarc.runtime.torch_compat.hollow import HollowTensor

READ = aten.lift.default  # the recorder answers it with made-up numbers


class Symbol(HollowTensor):
    value: Value | None  # None once its memory has gone to the next in a chain of sums
    is_spare = False  # it ends such a chain, and nothing has read it

    def tolist(self) -> Any:
        has_rows = self.ndim == 1 and self.value and lists_rows(self.value)
        return _Listed(self) if has_rows else READ(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return numpy.array(READ(self).tolist())

    def __iter__(self) -> Iterator[Tensor]:
        return iter(READ(self) if self.value and lists_experts(self.value) else self.unbind())

    def __getitem__(self, index: Any) -> Tensor:
        index = tuple(map(_plain, index)) if isinstance(index, tuple) else _plain(index)
        at = _place_of_span(index)
        if at is None:
            return super().__getitem__(index)
        axis = sum(isinstance(part, slice) for part in index[:at])
        rows: Tensor = aten.slice.Tensor(self[index[:at]] if at > axis else self, axis, 0, index[at].stop)
        rest = index[at + 1 :]
        return rows if all(part == _ALL for part in rest) else rows[(*[_ALL] * (axis + 1), *rest)]

    def __setitem__(self, index: Any, values: Any) -> None:
        if _place_of_span(index) is None or not isinstance(values, Tensor):
            super().__setitem__(index, values)
        else:
            self[index].copy_(values)


@dataclass(frozen=True)
class _Listed:
    """An iteration's rows as a list, which may only serve as an index."""

    tensor: Symbol

    def __len__(self) -> int:
        return len(self.tensor)


_ALL = slice(None)


def is_number(item: Any) -> bool:
    """Whether it is an expert's number that the reference got by iterating over a tensor."""
    return type(item) is Tensor and item.ndim == 0 and item.dtype == torch.int64


def _plain(index: Any) -> Any:
    if isinstance(index, _Listed):
        return index.tensor
    return int(index) if is_number(index) else index


def _place_of_span(index: Any) -> int | None:
    """Of `:count` in an index of several parts. PyTorch would leave it out, since a made-up count exceeds the size."""
    if not isinstance(index, tuple) or not all(isinstance(part, int | slice) for part in index):
        return None
    for at, part in enumerate(index):
        if isinstance(part, slice) and part != _ALL:
            is_span = part.start in (None, 0) and part.step is None and is_ragged(part.stop)
            return at if is_span else None
    return None
