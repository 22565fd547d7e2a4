"""Tries the compiler's guesses about a ragged batch, before any is offered as a move.

A guess says which inputs divide the batch, so nothing rests on their names. It and the reference then run on other
lengths, both in float64: a guess is the same mathematics or it is not, and no tolerance has to allow for rounding.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelarc.compiler.program import RaggedGuess
from kernelarc.guard.correctness import compare, distance, ragged, reruns
from kernelarc.guard.correctness.ragged import Lengths
from kernelarc.runtime.torch_compat.core import pytree

_GROWTH = 2  # more than in a hidden round, since running out of memory only drops a trial
_MOST_COPIED_BYTES = 1 << 28  # a larger input, such as a cache, is widened only where it is read


class _Precision(NamedTuple):
    is_float64: bool
    limit: float  # on a row's error, relative to the row
    noise: float  # relative to the largest row of all. A gradient that is zero but for rounding stays below it


_PRECISIONS = (_Precision(True, 0.01, 1e-10), _Precision(False, 0.1, 1e-5))  # not every reference runs in float64


class _Trial(NamedTuple):
    values: dict[str, Tensor]  # of the inputs that differ from the usual ones
    precision: _Precision
    expected: list[Tensor]


def confirm(function: Callable[..., Any], inputs: list[Any], guesses: Sequence[RaggedGuess]) -> list[bool]:
    """Says of each guess whether it holds. One that no other lengths could test does not."""
    try:
        verdicts = list(map(_Trials(function, inputs).holds, guesses))
    except torch.OutOfMemoryError:  # in a comparison
        verdicts = [False] * len(guesses)
    torch.cuda.empty_cache()  # float64 may have taken far more than the judge will need again
    return verdicts


class _Trials:
    """Each input is known by its place among the leaves, as text."""

    def __init__(self, function: Callable[..., Any], inputs: list[Any]) -> None:
        self._function = function
        self._leaves, self._structure = pytree.tree_flatten(inputs)
        self._tensors = {str(place): leaf for place, leaf in enumerate(self._leaves) if isinstance(leaf, Tensor)}
        self._on_tables: dict[frozenset[int], list[_Trial]] = {}

    def holds(self, guess: RaggedGuess) -> bool:
        tables = {str(place): self._leaves[place] for place in sorted(guess.tables)}
        # A grid, such as each image's frames, height and width, gives the products of its rows.
        tables = {place: table.prod(1) if table.ndim == 2 else table for place, table in tables.items()}
        vectors = ragged.integer_vectors(self._tensors | tables)
        if not all(place in vectors and len(table) for place, table in tables.items()):
            return False
        lengths = {place: _lengths_of(table.tolist(), guess.totals) for place, table in tables.items()}
        if guess.tables not in self._on_tables:
            self._on_tables[guess.tables] = self._on_other_lengths(vectors, lengths)
        trials = self._on_tables[guess.tables]
        if not trials or not all(self._passes(guess, trial) for trial in trials):
            return False
        more = [] if guess.page_offsets is None else self._on_all_pages(vectors, lengths, str(guess.page_offsets))
        return all(self._passes(guess, trial) for trial in more)

    def _on_other_lengths(self, vectors: dict[str, Tensor], lengths: Lengths) -> list[_Trial]:
        counts = {len(own) for own in lengths.values()}
        most_rows = 2 * max(size for tensor in self._tensors.values() for size in tensor.shape)
        # A wrong binding may take page numbers for offsets.
        if len(counts) != 1 or any(min(own, default=0) < 0 or sum(own) > most_rows for own in lengths.values()):
            return []
        segments = counts.pop()
        if segments > 1:
            trials = self._on_rounds(vectors, lengths, _GROWTH) or self._on_rounds(vectors, lengths, 1)
        else:  # its rows can be divided in no other way
            trials = self._asked({})
        derived = ragged.values_for(lengths, vectors, lengths)
        # Such as the keys in each request's last page, which a generator may always fill.
        fewer = {
            place: 1 + torch.arange(segments) * 2 % vector.cpu()
            for place, vector in vectors.items()
            if place not in derived and len(vector) == segments and segments and vector.min() > 1
        }
        return trials + self._asked(fewer) if trials and fewer else trials

    def _on_rounds(self, vectors: dict[str, Tensor], lengths: Lengths, growth: float) -> list[_Trial]:
        rounds = ragged.other_lengths(lengths, growth).values()
        return [trial for varied in rounds for trial in self._asked(ragged.values_for(varied, vectors, lengths))]

    def _on_all_pages(self, vectors: dict[str, Tensor], lengths: Lengths, page_offsets: str) -> list[_Trial]:
        """One query sees nearly all listed pages. That takes little memory, and shows a window of any width."""
        if len(lengths[page_offsets]) < 2:
            return []
        varied = {table: _gathered(own)[:: 1 if table == page_offsets else -1] for table, own in lengths.items()}
        return self._asked(ragged.values_for(varied, vectors, lengths))

    def _asked(self, values: dict[str, Tensor]) -> list[_Trial]:
        """Returns no trial if the reference refuses those values, or leaves an output undefined."""
        for precision in _PRECISIONS:
            expected = self._run(self._function, values, precision)
            if expected is not None and not any(output.isnan().all() for output in expected if output.numel()):
                return [_Trial(values, precision, expected)]
        return []

    def _passes(self, guess: RaggedGuess, trial: _Trial) -> bool:
        actual = self._run(guess.function, trial.values, trial.precision)
        if actual is None or [one.shape for one in actual] != [one.shape for one in trial.expected]:
            return False
        rows = [_errors_and_scales(*pair) for pair in zip(actual, trial.expected, strict=True) if pair[0].numel()]
        noise = trial.precision.noise * max((float(scales.max()) for _, scales in rows), default=0.0)
        return all((errors <= trial.precision.limit * scales + noise).all() for errors, scales in rows)

    def _run(self, function: Callable[..., Any], values: dict[str, Tensor], how: _Precision) -> list[Tensor] | None:
        """Returns the outputs, and then the inputs that it has updated. None if it fails."""
        try:
            leaves = list(self._leaves)
            for place, tensor in self._tensors.items():
                if tensor.nbytes <= _MOST_COPIED_BYTES:
                    dtype = reruns.widened(tensor.dtype) if how.is_float64 else tensor.dtype
                    own = _shaped_like(values[place], tensor) if place in values else tensor
                    leaves[int(place)] = own.to(tensor.device, dtype, copy=True)
            versions = [(leaf, leaf._version) for leaf in leaves if isinstance(leaf, Tensor)]
            promoted = reruns.Promoted(0) if how.is_float64 else contextlib.nullcontext()
            with torch.no_grad(), ragged.IndicesInRange(), promoted:
                outputs = pytree.tree_leaves(function(*pytree.tree_unflatten(leaves, self._structure)))
        except Exception:  # under a wrong guess, offsets may be anything
            return None
        updated = [leaf for leaf, version in versions if leaf._version != version]
        return [output.double() for output in outputs + updated if isinstance(output, Tensor)]


def _lengths_of(numbers: list[int], totals: frozenset[int]) -> list[int]:
    """A table may hold offsets, only the ends, or the lengths."""
    steps = [after - before for before, after in itertools.pairwise([0, *numbers])]
    if min(steps) < 0 or (sum(numbers) in totals and numbers[-1] not in totals):
        return numbers
    return steps if numbers[0] else steps[1:]


def _shaped_like(vector: Tensor, table: Tensor) -> Tensor:
    return F.pad(vector[:, None], (table.shape[1] - 1, 0), value=1) if table.ndim == 2 else vector


def _gathered(lengths: list[int]) -> list[int]:
    """The first segment gets all rows but one for each other."""
    others = [1 if place < sum(lengths) else 0 for place in range(1, len(lengths))]
    return [sum(lengths) - sum(others), *others]


def _errors_and_scales(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Of each row. A NaN is a reference's way to leave a number undefined."""
    errors = (actual - expected).masked_fill((actual == expected) | expected.isnan(), 0)
    sizes = expected.masked_fill(~expected.isfinite() | compare.is_fill_value(expected), 0)
    return distance.row_scales(distance.as_rows(errors)), distance.row_scales(distance.as_rows(sizes))
