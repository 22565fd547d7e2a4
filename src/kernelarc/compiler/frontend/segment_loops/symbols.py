"""The tensors that a recorded reference computes with, and what it does with them that is no operator."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.symbols import READ
from kernelarc.compiler.frontend.segment_loops.tape import Memory, Value
from kernelarc.compiler.ir import aten
from kernelarc.runtime.torch_compat.hollow import HollowTensor


class Symbol(HollowTensor):
    value: Value
    segment: int | None  # None outside the loop's ragged values
    memory: Memory
    version: int  # of that memory, as `value` describes it
    is_surely_a_view: bool  # whether a reshape or a cast makes a copy may depend on the size

    def tolist(self) -> Any:
        return READ(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return numpy.array(self.tolist())

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        """PyTorch would go by the strides, which are made up."""
        result: Tensor = aten.contiguous.default(self, memory_format=memory_format)
        return result

    def __getitem__(self, index: Any) -> Tensor:
        """PyTorch would leave out a slice that ends beyond the tensor, as a made-up one does."""
        parts = _basic_parts(index, self.ndim)
        if parts is None:
            return super().__getitem__(index)
        result: Tensor = self
        axis = 0
        for part in parts:
            if part is None:
                result = result.unsqueeze(axis)
            elif isinstance(part, int):
                result = result.select(axis, part)
            elif part != slice(None):
                result = aten.slice.Tensor(result, axis, part.start, part.stop, part.step or 1)
            axis += not isinstance(part, int)
        return result

    def __setitem__(self, index: Any, values: Any) -> None:
        if _basic_parts(index, self.ndim) is None:
            super().__setitem__(index, values)
            return
        target = self[index]
        if not isinstance(values, Tensor):
            target.fill_(values)
            return
        while values.ndim > target.ndim:
            values = values.squeeze(0) if len(values) == 1 else values.view(target.shape)
        target.copy_(values)


def _basic_parts(index: Any, rank: int) -> list[Any] | None:
    """Returns an index of integers, slices and None, with no ellipsis and no tensor as a bound. None for any other."""
    given = index if isinstance(index, tuple) else (index,)
    if not all(part is None or part is ... or type(part) in (int, slice) for part in given):
        return None
    parts: list[Any] = []
    for part in given:
        if part is ...:
            parts += [slice(None)] * (rank - sum(type(other) in (int, slice) for other in given))
        elif isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            parts.append(slice(*(None if bound is None else operator.index(bound) for bound in bounds)))
        else:
            parts.append(part)
    return parts
