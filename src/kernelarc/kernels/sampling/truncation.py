"""Top-k and top-p without a sort. Each finds the least logit that it keeps by a search over that number's bits.

A round of the search decides four bits. For each of 16 thresholds, it adds up the count or the probability of the
logits that reach it. Those sums are integers, so the order in which blocks add to them does not matter.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK = tl.constexpr(1024)  # logits of one block
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_BITS = tl.constexpr(4)  # that a round decides
_DIGITS = tl.constexpr(16)
_UNIT = tl.constexpr(2.0**36)  # the weight of the likeliest token. 2**27 such tokens fit an int64


@triton.jit
def _chunk_of(logits: tl.tensor, vocabulary: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns this block's logits, and their addresses. Those beyond the vocabulary are minus infinity."""
    tokens = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    addresses = logits + tl.program_id(1).to(tl.int64) * vocabulary + tokens
    return tl.load(addresses, tokens < vocabulary, float("-inf")), addresses


@triton.jit
def _keys_of(values: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    """Returns integers that are ordered as the values are."""
    if ROUNDS == 4:
        bits = values.to(tl.int16, bitcast=True).to(tl.int32)
        magnitude = bits & 0x7FFF
    else:
        bits = values.to(tl.int32, bitcast=True)
        magnitude = bits & 0x7FFFFFFF
    return tl.where(bits < 0, -magnitude, magnitude)


@triton.jit
def _weights_of(values: tl.tensor, peaks: tl.tensor, temperature: tl.tensor, CHUNKS: tl.constexpr) -> tl.tensor:
    peak = tl.max(tl.load(peaks + tl.program_id(1) * CHUNKS + tl.arange(0, CHUNKS)).to(tl.float32))
    return tl.exp((values.to(tl.float32) - peak) / temperature) * _UNIT


@triton.jit
def _sums_of(tables: tl.tensor, ROUNDS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the addresses of this row's counts and of its weights. Each has a sum for every round and digit."""
    counts = tables + tl.program_id(1) * 2 * ROUNDS * _DIGITS
    return counts, counts + ROUNDS * _DIGITS


@triton.jit
def _limit(sums: tl.tensor, goal: tl.tensor, rounds_done: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    """Returns the highest key at which the sum still reaches the goal, to as many bits as are decided."""
    rounds = tl.arange(0, ROUNDS)
    addresses = sums + rounds[:, None] * _DIGITS + tl.arange(0, _DIGITS)[None, :]
    reaches = tl.load(addresses, rounds[:, None] < rounds_done, 0) >= tl.maximum(goal, 1)
    digits = tl.maximum(tl.sum(reaches.to(tl.int32), 1) - 1, 0).to(tl.int64)
    lowest = -(2**15) if ROUNDS == 4 else -(2**31)
    return tl.sum(digits << ((ROUNDS - 1 - rounds) * _BITS)) + lowest


@triton.jit
def _top_k_limit(counts: tl.tensor, top_k: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    """Without top-k the counts stay zero, which gives the lowest key."""
    return _limit(counts, top_k, ROUNDS, ROUNDS).to(tl.int32)


@triton.jit
def _top_p_goal(weights: tl.tensor, top_p: tl.tensor) -> tl.tensor:
    return (tl.load(weights).to(tl.float64) * top_p).to(tl.int64)


@triton.jit
def _begin(
    logits: tl.tensor,
    peaks: tl.tensor,
    tables: tl.tensor,
    vocabulary: tl.tensor,
    ROUNDS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    values, _addresses = _chunk_of(logits, vocabulary)
    tl.store(peaks + tl.program_id(1) * CHUNKS + tl.program_id(0), tl.max(values.to(tl.float32)))
    if tl.program_id(0) == 0:
        counts, _weights = _sums_of(tables, ROUNDS)
        tl.store(counts + tl.arange(0, 2 * ROUNDS * _DIGITS), 0)


@triton.jit
def _peak_key(peaks: tl.tensor, ROUNDS: tl.constexpr, CHUNKS: tl.constexpr) -> tl.tensor:
    """A block whose largest key is below the limit so far has nothing to add to a round."""
    return _keys_of(tl.load(peaks + tl.program_id(1) * CHUNKS + tl.program_id(0)), ROUNDS)


@triton.jit
def _add_round(
    sums: tl.tensor, limit: tl.tensor, keys: tl.tensor, amounts: tl.tensor, number: tl.tensor, ROUNDS: tl.constexpr
) -> None:
    digits = tl.arange(0, _DIGITS)
    thresholds = limit + (digits.to(tl.int64) << ((ROUNDS - 1 - number) * _BITS))
    reached = tl.sum(tl.where(keys[None, :] >= thresholds.to(tl.int32)[:, None], amounts[None, :], 0), 1)
    tl.atomic_add(sums + number * _DIGITS + digits, reached.to(tl.int64), reached > 0, sem="relaxed")


@triton.jit(do_not_specialize=["top_k", "number"])
def _top_k_round(
    logits: tl.tensor,
    peaks: tl.tensor,
    tables: tl.tensor,
    vocabulary: tl.tensor,
    top_k: tl.tensor,
    number: tl.tensor,
    ROUNDS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    values, _addresses = _chunk_of(logits, vocabulary)
    counts, _weights = _sums_of(tables, ROUNDS)
    limit = _limit(counts, top_k, number, ROUNDS)
    if _peak_key(peaks, ROUNDS, CHUNKS) >= limit:
        _add_round(counts, limit, _keys_of(values, ROUNDS), tl.full((CHUNK,), 1, tl.int32), number, ROUNDS)


@triton.jit(do_not_specialize=["top_k", "number"])
def _top_p_round(
    logits: tl.tensor,
    peaks: tl.tensor,
    tables: tl.tensor,
    vocabulary: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    number: tl.tensor,
    ROUNDS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    values, _ = _chunk_of(logits, vocabulary)
    counts, weights = _sums_of(tables, ROUNDS)
    least = _top_k_limit(counts, top_k, ROUNDS)
    limit = _limit(weights, _top_p_goal(weights, top_p), number, ROUNDS)
    if _peak_key(peaks, ROUNDS, CHUNKS) >= tl.maximum(least, limit):
        keys = _keys_of(values, ROUNDS)
        amounts = tl.where(keys >= least, _weights_of(values, peaks, temperature, CHUNKS), 0.0)
        _add_round(weights, limit, keys, amounts, number, ROUNDS)


@triton.jit
def _count_ties(
    logits: tl.tensor,
    tables: tl.tensor,
    ties: tl.tensor,
    vocabulary: tl.tensor,
    top_p: tl.tensor,
    ROUNDS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    values, _addresses = _chunk_of(logits, vocabulary)
    _counts, weights = _sums_of(tables, ROUNDS)
    is_tied = _keys_of(values, ROUNDS) == _limit(weights, _top_p_goal(weights, top_p), ROUNDS, ROUNDS)
    tl.store(ties + tl.program_id(1) * CHUNKS + tl.program_id(0), tl.sum(is_tied.to(tl.int32)))


@triton.jit(do_not_specialize=["top_k"])
def _remove(
    logits: tl.tensor,
    peaks: tl.tensor,
    tables: tl.tensor,
    ties: tl.tensor,
    vocabulary: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    HAS_TOP_P: tl.constexpr,
    ROUNDS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    values, addresses = _chunk_of(logits, vocabulary)
    keys = _keys_of(values, ROUNDS)
    counts, weights = _sums_of(tables, ROUNDS)
    is_removed = keys < _top_k_limit(counts, top_k, ROUNDS)
    if HAS_TOP_P:
        goal = _top_p_goal(weights, top_p)
        limit = _limit(weights, goal, ROUNDS, ROUNDS)
        surplus = tl.load(weights + (ROUNDS - 1) * _DIGITS + (limit & (_DIGITS - 1))) - goal
        # Of the tokens at the limit, the first go for as long as the surplus allows, as after a stable sort.
        chunks = tl.arange(0, CHUNKS)
        tied = tl.load(ties + tl.program_id(1) * CHUNKS + chunks)
        is_tied = keys == limit
        ranks = tl.sum(tl.where(chunks < tl.program_id(0), tied, 0)) + tl.cumsum(is_tied.to(tl.int32))
        is_spare = ranks * _weights_of(values, peaks, temperature, CHUNKS) <= surplus.to(tl.float32)
        is_removed |= (keys < limit) | (is_tied & is_spare & (ranks < tl.sum(tied)))
    is_token = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK) < vocabulary
    is_number = values.to(tl.float32) == values.to(tl.float32)  # a NaN stays, so that the draw reports it
    tl.store(addresses, tl.full((CHUNK,), float("-inf"), tl.float32), is_token & is_removed & is_number)


class Truncation:
    """Sets those of its contiguous `logits` that top-k and then top-p remove to minus infinity.

    Top-k keeps every token that ties with the k-th. A `top_k` of 0 or a `top_p` of 1 keeps all.
    """

    def __init__(self, logits: Tensor, temperature: float, top_k: int, top_p: float) -> None:
        self._logits = logits
        rows, self._vocabulary = logits.shape
        self._temperature = float(temperature)
        self._top_k = top_k if top_k < self._vocabulary else 0
        self._top_p = float(top_p)
        self._rounds = 8 * logits.itemsize // _BITS.value
        self._grid = (triton.cdiv(self._vocabulary, CHUNK.value), rows)
        self._chunks = triton.next_power_of_2(self._grid[0])
        self._peaks = logits.new_full((rows, self._chunks), -torch.inf)
        self._ties = logits.new_zeros((rows, self._chunks), dtype=torch.int32)
        self._tables = logits.new_empty((rows, 2, self._rounds, _DIGITS.value), dtype=torch.int64)

    def launch(self) -> None:
        """Makes the same launches every time and allocates nothing, so a CUDA graph can stand in for it."""
        logits = self._logits
        peaks = self._peaks
        tables = self._tables
        vocabulary = self._vocabulary
        rule = (self._temperature, self._top_k, self._top_p)
        sizes = (self._rounds, self._chunks)
        has_top_p = self._top_p < 1
        _begin[self._grid](logits, peaks, tables, vocabulary, *sizes)
        if self._top_k:
            for number in range(self._rounds):
                _top_k_round[self._grid](logits, peaks, tables, vocabulary, self._top_k, number, *sizes)
        if has_top_p:
            for number in range(self._rounds):
                _top_p_round[self._grid](logits, peaks, tables, vocabulary, *rule, number, *sizes)
            _count_ties[self._grid](logits, tables, self._ties, vocabulary, self._top_p, *sizes)
        _remove[self._grid](logits, peaks, tables, self._ties, vocabulary, *rule, has_top_p, *sizes)
