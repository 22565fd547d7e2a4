"""What the reference is told when it reads a count from the device."""

import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.tape import (
    COPIES,
    COUNTS,
    RAGGED,
    RESHAPES,
    NotALoop,
    Value,
    called,
    mapped,
    root_of,
)
from kernelarc.compiler.ir import aten

UNIQUES = ("unique", "_unique2", "unique_consecutive")
_ARITHMETIC = ("add", "sub", "cumsum", "cat", "pad", "constant_pad_nd", "select", "unbind", "slice", "where", "stack")
_TESTS = ("eq", "ne", "gt", "greater", "ge", "lt", "le", "logical_not", "bitwise_not")
_FACTORIES = ("zeros", "new_zeros", "full", "arange")
_FIRST_IN_A_VECTOR = 2 * RAGGED
_HISTOGRAMS = (*COUNTS, *UNIQUES, "bincount", "histc", "scatter_add", "index_add")


def lists_experts(value: Value) -> bool:
    """Whether the data decide its length, as for the experts that have rows."""
    root = root_of(value)
    return root.call.operator is aten.where.default or root.is_from(*UNIQUES)


def lists_rows(value: Value) -> bool:
    """Whether it is one coordinate of what a mask of several axes selects."""
    root = root_of(value)
    return root.call.operator is aten.where.default and root.source.like.ndim > 1


class Answers:
    """Every expert has a huge number of rows. In a `trial`, they have one and none in turn."""

    def __init__(self, inputs: Sequence[Tensor], trial: bool) -> None:
        self._stacks = collections.Counter(len(tensor) for tensor in inputs if tensor.ndim >= 3)
        self._is_trial = trial
        self._knows_the_empty = False  # from a vector, so the reference selects no rows for them
        # Two sizes, so that a count which enters the arithmetic makes the iterations differ.
        self._next_sizes = itertools.cycle((1, 0) if trial else (RAGGED, RAGGED + 1))
        self._sizes: dict[Hashable, int] = {}
        self._known: dict[int, Tensor] = {}
        self._asked: set[int] = set()
        self._selected: set[int] = set()
        self.vectors: dict[Value, list[int]] = {}  # that were read, each with what it was said to hold

    @property
    def has_given_any(self) -> bool:
        return bool(self._sizes or self.vectors)

    @property
    def experts(self) -> int:
        """How many there are, where the reference leaves that to the data: as many as most stacks of weights have."""
        if not self._stacks:
            raise NotALoop("it takes no stack of weights")
        return self._stacks.most_common(1)[0][0]

    def is_a_size(self, number: int) -> bool:
        """Whether it is the number of an iteration's rows, and not from a vector."""
        return RAGGED <= number < _FIRST_IN_A_VECTOR

    def size_of(self, rows: Hashable) -> int:
        if rows not in self._sizes:
            size = next(self._next_sizes)
            self._sizes[rows] = max(size, 1) if self._knows_the_empty else size
        return self._sizes[rows]

    def selected_by(self, mask: Value) -> int:
        self._selected.add(root_of(mask).key)
        return self.size_of(root_of(mask).key)

    def read(self, value: Value) -> Tensor:
        if value.key not in self._known:
            self._known[value.key] = self._made_up(value)
        return self._known[value.key]

    def require_only_counts(self, spans: Sequence[Value]) -> None:
        """Any other reading, such as a test for NaN, has an answer that only the data can give."""
        others = [vector for vector in self.vectors if vector not in spans and not vector.is_from(*_HISTOGRAMS)]
        if others or not self._asked <= self._selected:
            raise NotALoop("it branches on something other than an expert's rows")

    def _made_up(self, value: Value) -> Tensor:
        like = value.like
        call = value.call
        if like.is_floating_point() and value.is_from("full", "arange"):
            raise NotALoop("it reads a number that is no count")
        self._knows_the_empty |= like.ndim > 0
        if value.is_from(*UNIQUES):
            return self._vector(value, self.experts) if value.index else torch.arange(self.experts)
        if value.is_from(*COUNTS) and like.ndim == 0:
            self._asked.add(root_of(value).key)
            return _typed(torch.tensor(self.size_of(root_of(value).key)), like)
        is_of_vectors = all(one.like.ndim <= 1 or lists_experts(one) for one in call.operands)
        if value.is_from(*COPIES) and is_of_vectors:
            return _typed(self.read(value.source), like)
        if value.is_from(*RESHAPES, *_ARITHMETIC, *_TESTS, *_FACTORIES) and is_of_vectors and not call.target:
            return _typed(called(call.operator, mapped(self._on_the_host, call.arguments))[value.index], like)
        if like.ndim != 1 or value.axis is not None:
            raise NotALoop("it reads numbers that are no counts")
        return _typed(self._vector(value, len(like)), like)

    def _vector(self, value: Value, length: int) -> Tensor:
        """Its numbers rise, so that they serve as offsets too. No two vectors have one in common."""
        places = torch.arange(length)
        if self._is_trial:
            numbers = 1 - places % 2
        else:
            numbers = (places + 1) * _FIRST_IN_A_VECTOR + places * places + (len(self.vectors) << 20)
        self.vectors[value] = numbers.tolist()
        return numbers

    def _on_the_host(self, item: Any) -> Any:
        if isinstance(item, Value):
            return self.read(item)
        if isinstance(item, torch.device):
            return torch.device("cpu")
        return torch.int64 if isinstance(item, torch.dtype) else item


def _typed(numbers: Tensor, like: Tensor) -> Tensor:
    """The made-up counts need 64 bits."""
    return numbers.bool() if like.dtype == torch.bool else numbers.long()
