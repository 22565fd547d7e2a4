"""Picks each row's token, appends it, and makes it the next step's input, in two launches."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .truncation import CHUNK

# The last number of a report, after each row's token.
RUNNING = tl.constexpr(0)
ENDED = tl.constexpr(1)  # every row has had an end-of-sequence token
INVALID = tl.constexpr(2)  # a row's probabilities were not numbers
_ROWS_AT_ONCE = tl.constexpr(8)


class Progress(NamedTuple):
    """How far a batch has got. All are contiguous, and of int64 but for `has_ended`."""

    sequences: Tensor  # (rows, columns)
    column: Tensor  # (): that of the latest tokens
    tokens: Tensor  # (rows, 1): the latest
    positions: Tensor  # (rows, 1): theirs, not counting padding
    has_ended: Tensor  # (rows,)


@triton.jit
def _best_of_chunks(
    logits: tl.tensor,
    noise: tl.tensor,
    scores: tl.tensor,
    candidates: tl.tensor,
    vocabulary: tl.tensor,
    sharpness: tl.tensor,
    IS_SAMPLED: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    chunk = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    values = tl.load(logits + row * vocabulary + tokens, tokens < vocabulary, float("-inf")).to(tl.float32)
    if IS_SAMPLED:  # in float64, or a low temperature would leave no bits for the noise
        delays = tl.load(noise + row * vocabulary + tokens, tokens < vocabulary, 1.0)
        values = values.to(tl.float64) * sharpness - tl.log(delays).to(tl.float64)
    values = tl.where(values == values, values, float("inf"))  # as for `torch.argmax`, a NaN is the largest
    best = tl.max(values)
    tl.store(scores + row * CHUNKS + chunk, best.to(tl.float64))
    tl.store(candidates + row * CHUNKS + chunk, tl.min(tl.where(values == best, tokens, vocabulary)))


@triton.jit(do_not_specialize=["rows", "columns", "end_count", "padding"])
def _append(
    scores: tl.tensor,
    candidates: tl.tensor,
    sequences: tl.tensor,
    column: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    has_ended: tl.tensor,
    reports: tl.tensor,
    ends: tl.tensor,
    end_count: tl.tensor,
    padding: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    vocabulary: tl.tensor,
    REPORTS: tl.constexpr,
    IS_SAMPLED: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    following = tl.load(column) + 1
    report = reports + following % REPORTS * (rows + 1)
    running = 0
    invalid = 0
    for first in range(0, rows, _ROWS_AT_ONCE):
        row = first + tl.arange(0, _ROWS_AT_ONCE)
        is_row = row < rows
        places = row[:, None] * CHUNKS + tl.arange(0, CHUNKS)[None, :]
        found = tl.load(scores + places, is_row[:, None], 0.0)
        offered = tl.load(candidates + places, is_row[:, None], 0)
        is_over = tl.load(has_ended + row, is_row, 1) != 0
        position = tl.load(positions + row, is_row, 0)
        best = tl.max(found, 1)
        token = tl.min(tl.where(found == best[:, None], offered, vocabulary), 1).to(tl.int64)
        token = tl.where(is_over, padding, token)
        for end in range(end_count):
            is_over |= token == tl.load(ends + end)
        if IS_SAMPLED:
            invalid += tl.sum((tl.abs(best) == float("inf")).to(tl.int32))
        running += tl.sum((is_over == 0).to(tl.int32))
        tl.debug_barrier()  # several threads have read what one now overwrites
        tl.store(has_ended + row, is_over, is_row)
        tl.store(positions + row, position + 1, is_row)
        tl.store(tokens + row, token, is_row)
        tl.store(sequences + row.to(tl.int64) * columns + following, token, is_row)
        tl.store(report + row, token, is_row)
    tl.store(column, following)
    tl.store(report + rows, tl.where(invalid > 0, INVALID, tl.where(running > 0, RUNNING, ENDED)))


class Draw:
    """Takes the largest of its contiguous `logits`, or samples at a `temperature`. After one of the `ends`, it pads.

    It samples as `torch.multinomial` does: each probability is divided by an exponential variate, and the largest
    wins. It draws the same variates, so a seed gives the same tokens and leaves the generator in the same state.
    """

    def __init__(self, logits: Tensor, temperature: float | None, ends: Tensor, padding: int) -> None:
        self._logits = logits
        self._rows, self._vocabulary = logits.shape
        self._is_sampled = temperature is not None
        self._sharpness = 1 / (temperature or 1)
        self._ends = ends
        self._padding = padding
        self._grid = (triton.cdiv(self._vocabulary, CHUNK.value), self._rows)
        self._chunks = triton.next_power_of_2(self._grid[0])
        self._scores = logits.new_full((self._rows, self._chunks), -torch.inf, dtype=torch.float64)
        self._candidates = logits.new_full((self._rows, self._chunks), self._vocabulary, dtype=torch.int32)
        self._noise = logits.new_empty(logits.shape if self._is_sampled else 0, dtype=torch.float32)

    def renew_noise(self) -> None:
        """Comes before each launch."""
        if self._is_sampled:
            self._noise.exponential_()

    def launch(self, progress: Progress, reports: Tensor) -> None:
        """Reports column c in row c of `reports`, which is a ring. As pinned memory of the host, it needs no copy."""
        flags = (self._is_sampled, self._chunks)
        _best_of_chunks[self._grid](
            self._logits, self._noise, self._scores, self._candidates, self._vocabulary, self._sharpness, *flags
        )
        _append[(1,)](
            self._scores,
            self._candidates,
            *progress,
            reports,
            self._ends,
            len(self._ends),
            self._padding,
            self._rows,
            progress.sequences.shape[1],
            self._vocabulary,
            len(reports),
            *flags,
        )
