"""What a step of `recurrence.scan` may call, and the steps of well-known recurrences.

Loads pad rows with zeros. The steps here keep them so, and others need `real_rows`.
"""

import triton
import triton.language as tl

from .scan_tiles import load, product


@triton.jit
def lerp(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """From the nearer end, as PyTorch's."""
    return tl.where(weight * weight < 0.25, start + weight * (end - start), end - (end - start) * (1 - weight))


@triton.jit
def real_rows(tile: tl.tensor, ROWS: tl.constexpr, HEIGHT: tl.constexpr) -> tl.tensor:
    """The tile at that height, with zeros for its padding."""
    whole = tl.broadcast_to(tile, HEIGHT, tile.shape[1])
    if ROWS < HEIGHT:
        whole = tl.where(tl.arange(0, HEIGHT)[:, None] < ROWS, whole, 0)
    return whole


@triton.jit
def multiply(matrix: tl.tuple, tile: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:
    """`matrix @ tile`, as a tile of that height. The matrix is a pointer, two strides, its rows and its columns.

    It is worked out transposed. The few lanes are then the product's rows, which rules `wgmma` out: see `tile_height`.
    """
    return product(tile.T, load(matrix, 0, 0, matrix[3], matrix[4], HEIGHT, tile.shape[0]).T).T


@triton.jit
def linear(states: tl.tuple, inputs: tl.tuple) -> tl.tuple:
    state = inputs[0] * states[0] + inputs[1]
    return (state,), (state,)


@triton.jit
def gated_delta(states: tl.tuple, inputs: tl.tuple) -> tl.tuple:
    """One token."""
    query, key, value, decay, beta = inputs
    state = states[0] * tl.exp(decay)
    correction = (value - tl.sum(state * key, 0, keep_dims=True)) * beta
    state += key * correction
    return (state,), (tl.sum(state * query, 0, keep_dims=True),)


@triton.jit
def gated_delta_chunk(states: tl.tuple, inputs: tl.tuple) -> tl.tuple:
    """One chunk of tokens, with their effects on each other already solved for. `keys` are transposed."""
    queries, keys, erasers, scores, values, decay = inputs
    state = states[0]
    CHUNK: tl.constexpr = values.shape[0]
    corrections = values - multiply(erasers, state, CHUNK)
    result = multiply(queries, state, CHUNK) + multiply(scores, corrections, CHUNK)
    return (state * decay + multiply(keys, corrections, state.shape[0]),), (result,)
