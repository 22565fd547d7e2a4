"""The rows that all iterations of a loop select, as one tensor of a fixed size."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kernelarc.compiler.patterns.grouped_products import SORT
from kernelarc.kernels.moe import plain


class Selection:
    """A fixed number of rows, each of which belongs to one iteration or to none."""

    def __init__(self, owners: Tensor, lanes: int, identity: Hashable, offsets: Tensor | None = None) -> None:
        """`owners` has each row's iteration, or -1. `offsets` end the iterations' rows, if those lie in order."""
        self.owners = owners
        self.lanes = lanes
        self.identity = identity  # selections with the same have the same rows, in the same places
        self._offsets = offsets

    @classmethod
    def of_spans(cls, starts: Tensor | None, ends: Tensor, rows: int, identity: Hashable) -> "Selection":
        """Without `starts`, the first span starts at 0, and each other where the one before ends."""
        places = torch.arange(rows, device=ends.device)
        owners = torch.searchsorted(ends, places, right=True)
        is_outside = owners == len(ends)
        if starts is not None:
            is_outside = is_outside | (places < starts[owners.clamp(max=len(ends) - 1)])
        return cls(owners.masked_fill(is_outside, -1), len(ends), identity, ends.int() if starts is None else None)

    def __len__(self) -> int:
        return len(self.owners)

    @functools.cached_property
    def routing(self) -> tuple[Tensor | None, Tensor]:
        """The order and the offsets of a grouped product."""
        return SORT(self.owners, self.lanes) if self._offsets is None else (None, self._offsets)

    def places(self) -> Tensor:
        return torch.arange(len(self), device=self.owners.device)

    def is_owned(self, rank: int = 1, axis: int = 0) -> Tensor:
        return (self.owners >= 0).reshape([-1 if at == axis else 1 for at in range(rank)])

    @functools.cached_property
    def ranks(self) -> Tensor:
        """Each row's place among its iteration's."""
        return plain.ranks(self.owners, *self.routing)

    def limited(self, capacity: int) -> "Selection":
        """Keeps each iteration's first rows."""
        return Selection(self.owners.masked_fill(self.ranks >= capacity, -1), self.lanes, (self.identity, capacity))


class Digit(NamedTuple):
    """An index that is `row // inner % size`. It is in range for every row, and a sum by it needs no atomics."""

    inner: int
    size: int


@dataclass(frozen=True)
class Rows:
    """A ragged value of all iterations. Its rows without an owner may hold anything."""

    tensor: Tensor
    selection: Selection
    axis: int = 0
    digit: Digit | None = None
    columns: Sequence["Rows"] = ()  # of which it is a stack

    def as_index(self) -> Tensor:
        if self.digit:
            return self.tensor
        return torch.where(self.selection.is_owned(self.tensor.ndim, self.axis), self.tensor, 0)


@dataclass(frozen=True)
class OwnPlaces:
    """`arange` over an iteration's rows. Beside an index of columns, it takes one element of each row."""


@dataclass(frozen=True)
class FirstRows:
    """The first rows of each iteration's own tensor, as many as the rows that they will be used with."""

    tensor: Tensor


@dataclass(frozen=True)
class Stacked:
    """A value of a fixed size that each iteration has its own of. They lie along the first axis."""

    tensor: Tensor

    def of_rank(self, rank: int) -> Tensor:
        """Returns it so that it broadcasts as one iteration's value does in a result of that rank."""
        lanes, *shape = self.tensor.shape
        return self.tensor if len(shape) == rank else self.tensor.reshape(lanes, *[1] * (rank - len(shape)), *shape)


def coordinates(selection: Selection, shape: Sequence[int]) -> list[Rows]:
    """Returns where in a mask of that shape each row lies. Each place has equally many rows."""
    found = []
    for axis, size in enumerate(shape):
        inner = len(selection) // math.prod(shape[: axis + 1])
        found.append(Rows(selection.places() // inner % size, selection, digit=Digit(inner, size)))
    return found


def flat_index(indices: Sequence[Rows], sizes: Sequence[int]) -> Rows:
    """Returns one index for several leading axes of these sizes, as if they were flattened."""
    if len(indices) == 1:
        return indices[0]
    selection = indices[0].selection
    flat = torch.zeros_like(selection.owners, dtype=torch.int64)
    for index, size in zip(indices, sizes, strict=True):
        flat = flat * size + index.as_index() % size
    last = indices[-1].digit
    inners = [math.prod(sizes[axis + 1 :]) * (last.inner if last else 0) for axis in range(len(sizes))]
    is_digit = last and [index.digit for index in indices] == list(map(Digit, inners, sizes))
    return Rows(flat, selection, digit=Digit(inners[-1], math.prod(sizes)) if is_digit else None)


def histogram(numbers: Tensor, bins: int) -> Tensor:
    """`bincount`, at a size that the host knows."""
    numbers = numbers.flatten().long()
    is_counted = (numbers >= 0) & (numbers < bins)
    return numbers.new_zeros(bins).index_add(0, numbers.clamp(0, bins - 1), is_counted.long())
