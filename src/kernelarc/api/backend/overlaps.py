"""Whether an input that a graph updates overlaps another, quickly enough for every call."""

import bisect
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from kernelarc.capture.graph import DynamoGraph
from kernelarc.runtime.dispatch.overlap import touches_another
from kernelarc.runtime.dispatch.tree import picker, reach
from kernelarc.runtime.torch_compat import dynamo

_MOST_PLACEMENTS = 1 << 8


class Overlaps:
    """Comparing all inputs takes longer than a decoding step. Weights and state seldom move, so it remembers those."""

    def __init__(self, graph: DynamoGraph) -> None:
        self._graph = graph
        self._weights_in = picker([place for place in graph.weights if place in graph.dense])
        self._passing = sorted(set(graph.dense).difference(graph.weights))
        self._placements: dict[Hashable, _Placement] = {}

    def __call__(self, updated: Sequence[int], inputs: Sequence[Any]) -> bool:
        written = [inputs[place] for place in updated]
        if self._graph.has_subclasses:
            written = dynamo.plain_tensors(written)
            others = dynamo.plain_tensors([value for place, value in enumerate(inputs) if place not in updated])
            return touches_another(written, written + others)
        addresses = map(torch.Tensor.data_ptr, (*self._weights_in(inputs), *written))
        key = (tuple(updated), self._graph.sizes.values_in(inputs), *addresses)
        placement = self._placements.get(key)
        if placement is None:
            if touches_another(written, [inputs[place] for place in self._graph.dense]):
                return True
            if len(self._placements) >= _MOST_PLACEMENTS:
                self._placements.clear()
            passing = {place: reach(inputs[place]) for place in self._passing if place not in updated}
            placement = self._placements[key] = _Placement(written, passing)
        return placement.is_touched_by(inputs)


class _Placement:
    """Where the updated inputs lie. They overlap neither a weight nor each other."""

    def __init__(self, written: Sequence[torch.Tensor], passing: dict[int, int]) -> None:
        """`passing` has the bytes that each other input spans, by its place."""
        spans = sorted((tensor.data_ptr(), reach(tensor)) for tensor in written if tensor.numel())
        self._starts = [start for start, _ in spans]
        self._ends = [start + size for start, size in spans]
        self._passing = [(place, size) for place, size in passing.items() if size]

    def is_touched_by(self, inputs: Sequence[Any]) -> bool:
        for place, size in self._passing:
            start = inputs[place].data_ptr()
            following = bisect.bisect_right(self._ends, start)  # the first that ends after this one starts
            if following < len(self._starts) and self._starts[following] < start + size:
                return True
        return False
