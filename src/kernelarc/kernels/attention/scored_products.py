"""The two products of scored.py, in each of the ways that the tensor cores can do them.

Tensor cores truncate their sums. So at FP32's accuracy they add up one block only, and its smallest products first.
"""

import triton
import triton.language as tl

from .scored_operands import halves_of, per_unit, room_for, unit_of

PLAIN = tl.constexpr(0)  # of 16-bit operands
HALVES = tl.constexpr(1)  # three FP16 products, of operands that scored_operands.py has split
DIRECT = tl.constexpr(2)  # three TF32 products, for operands that are read too seldom to repay that pass
PARTS = tl.constexpr(3)  # FP32 weights in 16-bit parts, for values that have 16 bits
EXACT = tl.constexpr(4)  # without the tensor cores
WEIGHT_LIFT = tl.constexpr(32768.0)  # takes a weight of 1 to the top of FP16's range


@triton.constexpr_function
def is_split(*methods: int) -> bool:
    """Whether one of them splits an operand, which not all numbers allow."""
    return any(method in (HALVES, DIRECT) for method in methods)


@triton.jit
def _block(
    operand: tl.tuple, plane: tl.tuple, first: tl.tensor, BLOCK: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    """`HALF` is None for the numbers as given."""
    given, described, _ = operand
    batch, head, length = plane
    if HALF is not None:
        block = described.load([batch, 2 * head + HALF, first, 0]).reshape(BLOCK, room_for(SIZE))
    elif described is not None:
        block = described.load([batch, head, first, 0]).reshape(BLOCK, room_for(SIZE))
    else:
        rows = first + tl.arange(0, BLOCK)[:, None]
        columns = tl.arange(0, room_for(SIZE))[None, :]
        start = given[0] + batch.to(tl.int64) * given[1] + head.to(tl.int64) * given[2]
        places = start + rows.to(tl.int64) * given[3] + columns * given[4]
        block = tl.load(places, (rows < length) & (columns < SIZE), 0.0)
    return block


@triton.jit
def as_queries(query: tl.tensor, peaks: tl.tensor, scale: tl.tensor, METHOD: tl.constexpr) -> tl.tuple:
    """Returns what `scores_of` takes: two parts, of which only halves use the second, and a factor."""
    if METHOD == HALVES:
        high, low = halves_of(query.to(tl.float32) * per_unit(peaks)[:, None])
        queries = (high, low, unit_of(peaks) * scale)
    elif METHOD == PLAIN:
        queries = (query, query, scale)
    else:
        queries = (query.to(tl.float32), query, scale)
    return queries


@triton.jit
def scores_of(
    queries: tl.tuple,
    keys: tl.tuple,
    plane: tl.tuple,
    first: tl.tensor,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    METHOD: tl.constexpr,
) -> tl.tensor:
    if METHOD == HALVES:
        unit = unit_of(tl.load(keys[2] + first // BLOCK))
        high = _block(keys, plane, first, BLOCK, SIZE, 0)
        sums = tl.dot(queries[0], _block(keys, plane, first, BLOCK, SIZE, 1).T)
        sums = tl.dot(queries[1], high.T, sums)
        scores = tl.dot(queries[0], high.T, sums) * (queries[2] * unit)[:, None]
    elif METHOD == PLAIN:
        scores = tl.dot(queries[0], _block(keys, plane, first, BLOCK, SIZE, None).T) * queries[2]
    else:
        block = _block(keys, plane, first, BLOCK, SIZE, None).to(tl.float32)
        scores = tl.dot(queries[0], block.T, input_precision="ieee" if METHOD == EXACT else "tf32x3") * queries[2]
    return scores


@triton.jit
def with_values(
    result: tl.tensor,
    kept: tl.tensor,
    weights: tl.tensor,
    values: tl.tuple,
    largest: tl.tensor,
    plane: tl.tuple,
    first: tl.tensor,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    METHOD: tl.constexpr,
) -> tl.tensor:
    """Returns `result * kept + weights @ values`, in the unit that `as_numbers` takes out again."""
    if METHOD == PLAIN:
        block = _block(values, plane, first, BLOCK, SIZE, None)
        result = tl.dot(weights.to(block.dtype), block, result * kept[:, None])
    else:
        if METHOD == HALVES:
            lift = unit_of(tl.load(values[2] + first // BLOCK)) * per_unit(largest) * WEIGHT_LIFT
            high, low = halves_of(weights * lift)
            block = _block(values, plane, first, BLOCK, SIZE, 0)
            sums = tl.dot(high, _block(values, plane, first, BLOCK, SIZE, 1))
            sums = tl.dot(high, block, tl.dot(low, block, sums))
        elif METHOD == PARTS:
            sums = _in_parts(weights, _block(values, plane, first, BLOCK, SIZE, None))
        else:
            block = _block(values, plane, first, BLOCK, SIZE, None).to(tl.float32)
            sums = tl.dot(weights, block, input_precision="ieee" if METHOD == EXACT else "tf32x3")
        result = tl.fma(result, kept[:, None], sums)  # Triton would fold an addition into the product
    return result


@triton.jit
def _in_parts(weights: tl.tensor, block: tl.tensor) -> tl.tensor:
    if block.dtype == tl.float16:
        high, low = halves_of(weights * WEIGHT_LIFT)
        sums = tl.dot(high, block, tl.dot(low, block)) * (1 / WEIGHT_LIFT)
    else:
        high = weights.to(tl.bfloat16)
        rest = weights - high.to(tl.float32)
        middle = rest.to(tl.bfloat16)
        low = (rest - middle.to(tl.float32)).to(tl.bfloat16)
        sums = tl.dot(high, block, tl.dot(middle, block, tl.dot(low, block)))
    return sums


@triton.jit
def as_numbers(result: tl.tensor, total: tl.tensor, largest: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    """Returns the weighted means of the values, and zeros for a row without any weight."""
    means = result * tl.where(total == 0, 0.0, 1 / total)[:, None]
    if METHOD == HALVES:
        means = means * (1 / WEIGHT_LIFT) * unit_of(largest)
    return means
