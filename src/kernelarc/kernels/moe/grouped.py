"""The grouped products of the backward pass.

An expert has few tokens and large weights, so the weights are each product's left operand: they pass through registers,
where they are rounded, and may lie in either order. Hopper wants FP32 on the right with the summed axis innermost, so
what is summed over slots is kept as [features, slots], and what is summed over features as [slots, features].
"""

import triton
import triton.language as tl

from .expert_blocks import block_of, operand, within
from .routing import RUN


@triton.jit
def round_to_tf32(source: tl.tensor, target: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + place, operand(tl.load(source + place, place < count), "tf32"), place < count)


@triton.jit
def _add_product(
    total: tl.tensor,
    weights: tl.tuple,
    expert: tl.tensor,
    features: tl.tuple,
    terms: tl.tuple,
    rows: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    addresses, exists = block_of(weights, expert, features, terms)
    left = operand(tl.load(addresses, exists, 0.0), PRECISION)
    return tl.dot(left, rows.T, total, input_precision=PRECISION)


@triton.jit
def _rows(matrix: tl.tensor, row: tl.tensor, is_real: tl.tensor, terms: tl.tuple, TERMS: tl.constexpr) -> tl.tensor:
    addresses = matrix + row[:, None].to(tl.int64) * TERMS + terms[0][None, :]
    return tl.load(addresses, is_real[:, None] & terms[1][None, :], 0.0)


@triton.jit
def _own_tile(routing: tl.tuple, FEATURES: tl.constexpr, BLOCK_F: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Returns this program's expert, features, slots and pairs. An expert's tiles run together, to share L2."""
    pairs, spans, tiles = routing
    tile = tl.program_id(0) // tl.cdiv(FEATURES, BLOCK_F)
    block = tl.program_id(0) % tl.cdiv(FEATURES, BLOCK_F)
    expert = tl.load(tiles + 2 * tile)
    slot = tl.load(tiles + 2 * tile + 1) // RUN * RUN + tl.arange(0, TILE)
    is_own = slot < tl.load(spans + 2 * expert + 1, expert >= 0, 0) // RUN * RUN
    features = within(block * BLOCK_F, BLOCK_F, FEATURES)
    return expert, features, (slot, is_own), tl.load(pairs + slot, is_own & (expert >= 0), -1)


@triton.jit
def _by_feature(buffer: tl.tensor, features: tl.tuple, slots: tl.tuple, slot_count: tl.tensor) -> tl.tuple:
    offsets = features[0][:, None].to(tl.int64) * slot_count + slots[0][None, :]
    return buffer + offsets, features[1][:, None] & slots[1][None, :]


@triton.jit
def through_down(
    grad_output: tl.tensor,
    down: tl.tuple,
    grad_gated: tl.tensor,
    routing: tl.tuple,
    slot_count: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    CHOICES: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_F: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Computes the gradient of each pair's gated activation, before its routing weight is applied."""
    expert, features, slots, pair = _own_tile(routing, INNER, BLOCK_F, TILE)
    if expert < 0:
        return
    total = tl.zeros((BLOCK_F, TILE), tl.float32)
    for start in range(0, HIDDEN, BLOCK_K):
        terms = within(start, BLOCK_K, HIDDEN)
        rows = _rows(grad_output, pair // CHOICES, pair >= 0, terms, HIDDEN)
        total = _add_product(total, down, expert, features, terms, rows, PRECISION)
    addresses, exists = _by_feature(grad_gated, features, slots, slot_count)
    tl.store(addresses, total, exists)


@triton.jit
def through_swiglu(
    x: tl.tensor,
    gate: tl.tuple,
    up: tl.tuple,
    grad_gated: tl.tensor,
    routing_weights: tl.tensor,
    by_feature: tl.tuple,
    by_slot: tl.tuple,
    routing_parts: tl.tensor,
    routing: tl.tuple,
    slot_count: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    CHOICES: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_F: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Recomputes gate and up. Stores their gradients, the weighted activation and partial routing gradients."""
    expert, features, slots, pair = _own_tile(routing, INNER, BLOCK_F, TILE)
    if expert < 0:
        return
    g = tl.zeros((BLOCK_F, TILE), tl.float32)
    u = tl.zeros((BLOCK_F, TILE), tl.float32)
    for start in range(0, HIDDEN, BLOCK_K):
        terms = within(start, BLOCK_K, HIDDEN)
        rows = _rows(x, pair // CHOICES, pair >= 0, terms, HIDDEN)
        g = _add_product(g, gate, expert, features, terms, rows, PRECISION)
        u = _add_product(u, up, expert, features, terms, rows, PRECISION)
    addresses, exists = _by_feature(grad_gated, features, slots, slot_count)
    gradient = tl.load(addresses, exists, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(g)
    weight = tl.load(routing_weights + pair, pair >= 0, 0.0).to(tl.float32)[None, :]
    silu = g * sigmoid
    blocks = tl.cdiv(INNER, BLOCK_F)
    part = routing_parts + pair.to(tl.int64) * blocks + tl.program_id(0) % blocks
    tl.store(part, tl.sum(gradient * (silu * u), 0), pair >= 0)
    results = weight * gradient * u * (sigmoid + silu * (1 - sigmoid)), weight * gradient * silu, weight * (silu * u)
    for which in tl.static_range(3):
        result = operand(results[which], PRECISION).to(x.dtype.element_ty)
        tl.store(_by_feature(by_feature[which], features, slots, slot_count)[0], result, exists)
        if which < 2:
            tl.store(by_slot[which] + slots[0][None, :].to(tl.int64) * INNER + features[0][:, None], result, exists)


@triton.jit
def through_projections(
    by_slot: tl.tuple,
    weights: tl.tuple,
    by_pair: tl.tensor,
    routing: tl.tuple,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_F: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Computes each pair's share of its token's gradient."""
    expert, features, slots, pair = _own_tile(routing, HIDDEN, BLOCK_F, TILE)
    if expert < 0:
        return
    total = tl.zeros((BLOCK_F, TILE), tl.float32)
    # One loop takes half a stage of each product. After a first loop, ptxas would serialise a second one's.
    for start in range(0, INNER, BLOCK_K // 2):
        terms = within(start, BLOCK_K // 2, INNER)
        for which in tl.static_range(2):
            rows = _rows(by_slot[which], slots[0], pair >= 0, terms, INNER)
            total = _add_product(total, weights[which], expert, features, terms, rows, PRECISION)
    addresses = by_pair + pair[None, :].to(tl.int64) * HIDDEN + features[0][:, None]
    tl.store(addresses, total, features[1][:, None] & (pair >= 0)[None, :])


@triton.jit
def weight_gradient(
    by_token: tl.tensor,
    by_feature: tl.tensor,
    gradient: tl.tuple,
    routing: tl.tuple,
    slot_count: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    CHOICES: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_I: tl.constexpr,
) -> None:
    """Computes one tile of a weight's gradient, summed over all of its expert's slots, and writes it once."""
    pairs, spans, _ = routing
    down = tl.cdiv(HIDDEN, BLOCK_H)
    across = tl.cdiv(INNER, BLOCK_I)
    expert = tl.program_id(0) // (down * across)
    hidden = within(tl.program_id(0) % down * BLOCK_H, BLOCK_H, HIDDEN)
    inner = within(tl.program_id(0) // down % across * BLOCK_I, BLOCK_I, INNER)
    total = tl.zeros((BLOCK_H, BLOCK_I), tl.float32)
    for run in range(tl.load(spans + 2 * expert) // RUN, tl.load(spans + 2 * expert + 1) // RUN):
        slots = within(run * RUN, RUN, RUN)
        pair = tl.load(pairs + slots[0])
        columns = by_token + (pair // CHOICES)[None, :].to(tl.int64) * HIDDEN + hidden[0][:, None]
        left = operand(tl.load(columns, hidden[1][:, None] & (pair >= 0)[None, :], 0.0), PRECISION)
        addresses, exists = _by_feature(by_feature, inner, slots, slot_count)
        total = tl.dot(left, tl.load(addresses, exists, 0.0).T, total, input_precision=PRECISION)
    addresses, exists = block_of(gradient, expert, hidden, inner)
    tl.store(addresses, total, exists, eviction_policy="evict_first")
