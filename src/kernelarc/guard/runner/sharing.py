"""Which of a call's outputs share memory with its inputs, or with each other."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from kernelarc.guard.ipc import packing
from kernelarc.guard.ipc.packing import by_name

Sharing = list[tuple[str, str]]  # pairs of paths, such as ("output y", "input cache['keys']")


def shared_memory(outputs: Any, inputs: list[Any], output_names: list[str], input_names: list[str]) -> Sharing:
    returned = _extents(by_name(outputs, output_names), "output")
    given = _extents(dict(zip(input_names, inputs, strict=True)), "input")
    pairs = [*itertools.product(returned, given), *itertools.combinations(sorted(returned), 2)]
    extents = returned | given
    return [(one, other) for one, other in pairs if _overlap(extents[one], extents[other])]


def _extents(named: Mapping[Any, Any], kind: str) -> dict[str, "_Extent"]:
    found = {
        path: leaf for name, value in named.items() for path, leaf in packing.leaves(value, f"{kind} {name}").items()
    }
    return {path: _Extent(leaf) for path, leaf in found.items() if isinstance(leaf, torch.Tensor) and leaf.numel()}


class _Extent:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.start = tensor.data_ptr()
        self.end = self.start + packing.span(tensor.shape, tensor.stride()) * tensor.itemsize

    def within(self, marks: torch.Tensor, origin: int) -> torch.Tensor:
        """Its own bytes, of marks that stand for the bytes from the address `origin` on."""
        size = self.tensor.itemsize
        strides = [stride * size for stride in self.tensor.stride()]
        return marks.as_strided([*self.tensor.shape, size], [*strides, 1], self.start - origin)


def _overlap(a: _Extent, b: _Extent) -> bool:
    """Columns of one buffer lie between each other, and still share no byte."""
    if a.end <= b.start or b.end <= a.start or a.tensor.device != b.tensor.device:
        return False
    if a.start == b.start:
        return True
    origin = min(a.start, b.start)
    marks = torch.zeros(max(a.end, b.end) - origin, dtype=torch.bool, device=a.tensor.device)
    a.within(marks, origin).fill_(True)
    return bool(b.within(marks, origin).any())
