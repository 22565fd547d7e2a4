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
    def of_spans(cls, first: Tensor | None, ends: Tensor, rows: int, identity: Hashable) -> "Selection":
        places = torch.arange(rows, device=ends.device)
        owners = torch.searchsorted(ends, places, right=True)
        is_outside = owners == len(ends) if first is None else (owners == len(ends)) | (places < first)
        return cls(owners.masked_fill(is_outside, -1), len(ends), identity, ends.int() if first is None else None)

    def __len__(self) -> int:
        return len(self.owners)

    @functools.cached_property
    def routing(self) -> tuple[Tensor | None, Tensor]:
        """The order and the offsets of a grouped product."""
        return SORT(self.owners, self.lanes) if self._offsets is None else (None, self._offsets)  # type: ignore[no-any-return]

    def places(self) -> Tensor:
        return torch.arange(len(self), device=self.owners.device)

    def is_owned(self, rank: int = 1, axis: int = 0) -> Tensor:
        return (self.owners >= 0).reshape([-1 if at == axis else 1 for at in range(rank)])

    def limited(self, capacity: int) -> "Selection":
        """Keeps each iteration's first rows."""
        return Selection(plain.limited(self.owners, *self.routing, capacity), self.lanes, (self.identity, capacity))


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


def add_rows(target: Tensor, indices: Sequence[Rows], values: Tensor) -> None:
    """`target[indices] += values`, for every row that has an owner."""
    first = indices[0]
    values = torch.where(first.selection.is_owned(values.ndim), values, 0)
    if len(indices) == 1 and first.digit and first.digit.size == len(target):
        inner, size = first.digit
        target.add_(values.reshape(-1, size, inner, *values.shape[1:]).sum((0, 2)).to(target.dtype))
    elif len(indices) == 1:
        target.index_add_(0, first.as_index(), values.to(target.dtype))
    else:
        target.index_put_([index.as_index() for index in indices], values.to(target.dtype), accumulate=True)


def put_rows(target: Tensor, indices: Sequence[Rows], values: Tensor) -> None:
    """`target[indices] = values`, for every row that has an owner. A later iteration overwrites an earlier one."""
    selection = indices[0].selection
    sizes = target.shape[: len(indices)]
    places = torch.zeros_like(selection.owners, dtype=torch.int64)
    for index, size in zip(indices, sizes, strict=True):
        places = places * size + index.as_index() % size
    claims = selection.owners.long() * len(selection) + selection.places()  # negative without an owner
    spread = torch.where(selection.is_owned(), places, selection.places() % math.prod(sizes))  # or atomics would queue
    winners = claims.new_full((math.prod(sizes),), -1).scatter_reduce(0, spread, claims, "amax").reshape(sizes)
    is_written = (winners >= 0).reshape(*sizes, *[1] * (target.ndim - len(sizes)))
    target.copy_(torch.where(is_written, values[winners % len(selection)].to(target.dtype), target))
