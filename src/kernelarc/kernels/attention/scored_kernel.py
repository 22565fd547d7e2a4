"""The Triton kernels of scored.py.

A program's rows are the heads of a group, query after query, so that they share their keys and their mask.
"""

import triton
import triton.language as tl

from .nvfp4_format import as_bf16 as as_bf16  # for score functions
from .scored_operands import magnitudes, room_for
from .scored_products import EXACT, HALVES, as_numbers, as_queries, is_split, scores_of, with_values
from .scored_spans import spans_of

_LOG2_E = tl.constexpr(1.4426950408889634)
_SPARE = tl.constexpr(2.0**16)  # halves keep FP32's accuracy for results that are no further under their operands
_EXACT_BLOCK = tl.constexpr(16)
_PEAKS = tl.constexpr(64)  # that are read at once


@triton.jit
def as_fp16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float16).to(tl.float32)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """For score functions. Near zero it is a series, since a soft cap multiplies the other formula's error."""
    square = x * x
    series = tl.fma(square, 0.01564026, -0.05223098)
    series = tl.fma(square, series, 0.13313518)
    series = tl.fma(square, series, -0.33332621)
    series = tl.fma(x * square, series, x)
    return tl.where(square < 0.36, series, 1 - 2 / (tl.exp2(x * (2 * _LOG2_E)) + 1))


@triton.jit
def _largest(peaks: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    found = tl.zeros((_PEAKS,), tl.float32)
    for first in tl.range(0, blocks, _PEAKS, num_stages=1):
        places = first + tl.arange(0, _PEAKS)
        found = tl.maximum(found, tl.load(peaks + places, places < blocks, 0.0))
    return tl.max(found)


@triton.jit
def _scores(
    operands: tl.tuple,
    first: tl.tensor,
    span: tl.tuple,
    SCORE: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    METHOD: tl.constexpr,
) -> tl.tensor:
    """Without a `span`, the block is clear: all its keys exist, and the mask that gave the spans hides none."""
    queries, keys, plane, place, tensors = operands
    columns = first + tl.arange(0, BLOCK)[None, :]
    if SCORE is not None:
        # After the product, a load would pass its layout on to the softmax, which Triton would then work out twice.
        exists = tl.full(columns.shape, True, tl.int1) if span is None else columns < plane[2]
        fetched = SCORE(None, tensors, place[0], place[1], place[2], columns, exists, span is None)
    scores = scores_of(queries, keys, plane, first, BLOCK, SIZE, METHOD)
    if SCORE is not None:
        scores = SCORE(scores, fetched, place[0], place[1], place[2], columns, exists, span is None)
    if span is not None:
        scores = tl.where((columns >= span[0]) & (columns < span[1]), scores, float("-inf"))
    return scores


@triton.jit
def _add_block(
    state: tl.tuple,
    scores: tl.tensor,
    operands: tl.tuple,
    first: tl.tensor,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    METHOD: tl.constexpr,
) -> tl.tuple:
    """Returns each row's largest score, its sum of weights and its weighted values, with these keys too."""
    last_peak, total, result = state
    values, largest, plane = operands
    peak = tl.maximum(last_peak, tl.max(scores, 1))
    level = tl.where(peak == float("-inf"), 0.0, peak)
    weights = tl.exp2((scores - level[:, None]) * _LOG2_E)
    kept = tl.exp2((last_peak - level) * _LOG2_E)
    result = with_values(result, kept, weights, values, largest, plane, first, BLOCK, SIZE, METHOD)
    return peak, total * kept + tl.sum(weights, 1), result


@triton.jit
def _attend_rows(
    given: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    first_row: tl.tensor,
    SCORE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SCORING: tl.constexpr,
    WEIGHING: tl.constexpr,
) -> tl.tensor:
    """Returns whether it stored these rows. It does not if the tensor cores may have got one wrong."""
    q, out, weights, levels, tensors, band, spans, sinks, plane, largest, numbers, sizes, share = given
    heads_in_all, group, length = sizes
    scale, slope, freedom, hidden_row = numbers
    batch = plane[0].to(tl.int64)
    wanted = first_row + tl.arange(0, ROWS)
    rows = tl.minimum(wanted, length * group - 1)
    heads = (plane[1] * group + rows % group).to(tl.int64)
    positions = rows // group
    columns = tl.arange(0, room_for(KEY_SIZE))[None, :]
    starts = q[0] + batch * q[1] + heads * q[2] + positions.to(tl.int64) * q[3]
    query = tl.load(starts[:, None] + columns * q[4], columns < KEY_SIZE, 0.0)
    query_peaks = tl.max(magnitudes(query), 1)
    reach = tl.sum(magnitudes(query), 1) * largest[0] * slope + freedom
    first, stop, clear = spans_of((batch, heads, positions), band, spans, plane[2], reach)

    # This program's blocks of keys, and the clear ones among them.
    start = tl.maximum(tl.min(first), share[0]) // BLOCK
    end = tl.maximum(start, tl.cdiv(tl.minimum(tl.max(stop), share[1]), BLOCK))
    clear_start = tl.minimum(tl.maximum(tl.cdiv(clear[0], BLOCK), start), end)
    clear_end = tl.maximum(tl.minimum(tl.maximum(clear[1], 0) // BLOCK, end), clear_start)
    if SCORING == EXACT:
        clear_end = clear_start

    peak = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks[0] + batch * sinks[1] + heads * sinks[2] + positions * sinks[3])
        peak = tl.where(share[0] == 0, sink.to(tl.float32), peak)
        total = tl.where(peak == float("-inf"), 0.0, 1.0)
    state = (peak, total, tl.zeros((ROWS, room_for(VALUE_SIZE)), tl.float32))
    queries = as_queries(query, query_peaks, scale, SCORING)
    for_scores = (queries, keys, plane, (batch, heads[:, None], positions[:, None]), tensors)
    for_sums = (values, largest[1], plane)
    if SCORING != EXACT:
        for block in range(clear_start, clear_end):
            scores = _scores(for_scores, block * BLOCK, None, SCORE, BLOCK, KEY_SIZE, SCORING)
            state = _add_block(state, scores, for_sums, block * BLOCK, BLOCK, VALUE_SIZE, WEIGHING)
    span = (first[:, None], stop[:, None])
    for index in tl.range(start, end - (clear_end - clear_start), num_stages=1 if SCORING == EXACT else None):
        edge = tl.where(index < clear_start, index, index + clear_end - clear_start) * BLOCK
        scores = _scores(for_scores, edge, span, SCORE, BLOCK, KEY_SIZE, SCORING)
        state = _add_block(state, scores, for_sums, edge, BLOCK, VALUE_SIZE, WEIGHING)
    peak, total, result = state
    means = as_numbers(result, total, largest[1], WEIGHING)

    is_sure = tl.full((ROWS,), True, tl.int1)
    if is_split(SCORING, WEIGHING):
        is_sure = tl.sum(tl.abs(means), 1) < float("inf")  # an infinity has no halves
    if SCORING == HALVES:
        level = tl.where(peak == float("-inf"), 1.0, tl.maximum(tl.abs(peak), 1.0))
        is_sure &= query_peaks * largest[0] * (slope * KEY_SIZE**0.5) < level * _SPARE
    if WEIGHING == HALVES:
        is_sure &= (tl.max(tl.abs(means), 1) * _SPARE >= largest[1]) | (total == 0)
    are_sure = tl.min(is_sure.to(tl.int32)) > 0

    places = (batch * length + positions) * heads_in_all + heads
    is_stored = (wanted < length * group) & are_sure
    if levels is None:
        means = tl.where((total == 0)[:, None], hidden_row, means)
    else:
        places = places * tl.num_programs(1) + tl.program_id(1)
        tl.store(levels + 2 * places, peak, is_stored)
        tl.store(levels + 2 * places + 1, total, is_stored)
    across = tl.arange(0, room_for(VALUE_SIZE))[None, :]
    tl.store(out + places[:, None] * VALUE_SIZE + across, means, is_stored[:, None] & (across < VALUE_SIZE))
    if weights is not None:  # only now is it known what each row adds up to, so the scores are worked out again
        weight_rows = weights + ((batch * heads_in_all + heads) * length + positions)[:, None] * plane[2]
        for key in tl.range(0, plane[2], BLOCK, num_stages=1 if SCORING == EXACT else None):
            scores = _scores(for_scores, key, span, SCORE, BLOCK, KEY_SIZE, SCORING)
            shares = tl.exp2((scores - peak[:, None]) * _LOG2_E) * (1 / total)[:, None]
            own = key + tl.arange(0, BLOCK)[None, :]
            tl.store(weight_rows + own, shares, is_stored[:, None] & (own < plane[2]))
    return are_sure


@triton.jit
def attend(
    q: tl.tuple,
    k: tl.tuple,
    described_keys: tl.tensor_descriptor,
    key_peaks: tl.tensor,
    v: tl.tuple,
    described_values: tl.tensor_descriptor,
    value_peaks: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    levels: tl.tensor,
    tensors: tl.tuple,
    band: tl.tuple,
    spans: tl.tuple,
    sinks: tl.tuple,
    numbers: tl.tuple,
    key_heads: tl.tensor,
    queries: tl.tensor,
    length: tl.tensor,
    shared_keys: tl.tensor,
    GROUP: tl.constexpr,
    SCORE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SCORING: tl.constexpr,
    WEIGHING: tl.constexpr,
) -> None:
    """Each program along the second axis takes `shared_keys` of the keys. With several, `levels` says how to merge."""
    # Under a causal mask the last queries have the most work, so they start first.
    down = tl.cdiv(queries * GROUP, ROWS)
    head = tl.program_id(0) % key_heads
    first_row = (down - 1 - tl.program_id(0) // key_heads % down) * ROWS
    batch = tl.program_id(0) // key_heads // down
    blocks = tl.cdiv(length, BLOCK)
    largest_key = float("inf")
    largest_value = 0.0
    if key_peaks is not None:
        key_peaks += (batch * key_heads + head) * blocks
        largest_key = _largest(key_peaks, blocks)
    if value_peaks is not None:
        value_peaks += (batch * key_heads + head) * blocks
        largest_value = _largest(value_peaks, blocks)
    given = (
        q,
        out,
        weights,
        levels,
        tensors,
        band,
        spans,
        sinks,
        (batch, head, length),
        (largest_key, largest_value),
        numbers,
        (key_heads * GROUP, GROUP, queries),
        (tl.program_id(1) * shared_keys, (tl.program_id(1) + 1) * shared_keys),
    )
    keys = (k, described_keys, key_peaks)
    values = (v, described_values, value_peaks)
    is_done = _attend_rows(given, keys, values, first_row, SCORE, ROWS, BLOCK, KEY_SIZE, VALUE_SIZE, SCORING, WEIGHING)
    if is_split(SCORING, WEIGHING) and not is_done:
        for row in tl.range(first_row, tl.minimum(first_row + ROWS, queries * GROUP), _EXACT_BLOCK, num_stages=1):
            _attend_rows(
                given,
                (k, None, None),
                (v, None, None),
                row,
                SCORE,
                _EXACT_BLOCK,
                _EXACT_BLOCK,
                KEY_SIZE,
                VALUE_SIZE,
                EXACT,
                EXACT,
            )


@triton.jit
def merge(
    means: tl.tensor,
    levels: tl.tensor,
    out: tl.tensor,
    shares: tl.tensor,
    hidden_row: tl.tensor,
    SHARES: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Joins what several programs found for one row."""
    row = tl.program_id(0).to(tl.int64)
    exists = tl.arange(0, SHARES) < shares
    places = row * shares + tl.arange(0, SHARES)
    columns = tl.arange(0, room_for(SIZE))
    peaks = tl.load(levels + 2 * places, exists, float("-inf"))
    peak = tl.max(peaks)
    weights = tl.load(levels + 2 * places + 1, exists, 0.0) * tl.exp(peaks - tl.where(peak == float("-inf"), 0.0, peak))
    total = tl.sum(weights)
    parts = tl.load(means + places[:, None] * SIZE + columns[None, :], exists[:, None] & (columns < SIZE)[None, :], 0.0)
    merged = tl.sum(parts * (weights / total)[:, None], 0)
    tl.store(out + row * SIZE + columns, tl.where(total == 0, hidden_row, merged), columns < SIZE)
