"""A loop over time as one launch. The states stay in registers, and a Triton function makes one turn.

    states, results = step(states, inputs)

Each of those is a tuple of FP32 tiles [rows, lanes]. Lanes do not affect each other, so blocks share them out. A step
may sum over rows, or `multiply` by one of the inputs that are `matrices`. A tile with one row or one lane broadcasts.
Rows are padded to a power of two, and a step must leave those out of its sums.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import scan_steps  # noqa: F401  An export carries what this file imports, and generated steps need it
from .scan_tiles import SMALLEST_TILE, load, member, sizes_of, store, strided

MOST_ROWS = 512
MOST_MATRIX_ROWS = 128
_WARP = 32
_ENOUGH_BLOCKS = 1024  # of one warp, to fill a GPU
_MOST_LOADS = 32  # that are under way. More take long to compile
_MOST_ENTRIES = 1024  # of a state in one warp's registers


class Tiling(NamedTuple):
    lanes: int
    ahead: int  # turns whose inputs are loaded while as many earlier ones run
    warps: int


# Triton builds a tuple only by addition.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment"


@triton.jit
def _members(sequences: tl.tuple, index: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """A sequence is its first turn's matrices, the stride between turns, and its last turn."""
    found = ()
    for at in tl.static_range(len(sequences)):
        matrix = member(sequences[at][0], index, sizes)
        found = found + ((matrix[0], matrix[1], matrix[2], sequences[at][1], sequences[at][2]),)
    return found


@triton.jit
def _at_turn(sequence: tl.tuple, turn: tl.tensor) -> tl.tuple:
    return sequence[0] + tl.minimum(turn, sequence[4]).to(tl.int64) * sequence[3], sequence[1], sequence[2]


@triton.jit
def _input(matrix: tl.tuple, lane: tl.tensor, SHAPES: tl.constexpr, at: tl.constexpr) -> tl.tensor:
    """A matrix is loaded only when it is multiplied, since all of a turn's would not fit in registers."""
    rows: tl.constexpr = SHAPES[at][0]
    columns: tl.constexpr = SHAPES[at][1]
    HEIGHT: tl.constexpr = SHAPES[at][2]
    WIDTH: tl.constexpr = SHAPES[at][3]
    HAS_LANES: tl.constexpr = SHAPES[at][4]
    IS_MATRIX: tl.constexpr = SHAPES[at][5]
    if IS_MATRIX:
        found = (matrix[0], matrix[1], matrix[2], rows, columns)
    else:
        found = load(matrix, 0, lane * HAS_LANES, rows, columns, HEIGHT, WIDTH).to(tl.float32)
    return found


@triton.jit
def _load_all(sequences: tl.tuple, turn: tl.tensor, lane: tl.tensor, SHAPES: tl.constexpr) -> tl.tuple:
    tiles = ()
    for at in tl.static_range(len(sequences)):
        tiles = tiles + (_input(_at_turn(sequences[at], turn), lane, SHAPES, at),)
    return tiles


@triton.jit
def _load_ahead(
    sequences: tl.tuple, first: tl.tensor, lane: tl.tensor, SHAPES: tl.constexpr, AHEAD: tl.constexpr
) -> tl.tuple:
    turns = ()
    for offset in tl.static_range(AHEAD):
        turns = turns + (_load_all(sequences, first + offset, lane, SHAPES),)
    return turns


@triton.jit
def _store_all(sequences: tl.tuple, turn: tl.tensor, lane: tl.tensor, tiles: tl.tuple, SHAPES: tl.constexpr) -> None:
    for at in tl.static_range(len(sequences)):
        tile = tl.broadcast_to(tiles[at], SHAPES[at][2], SHAPES[at][3])
        store(_at_turn(sequences[at], turn), 0, lane, SHAPES[at][0], SHAPES[at][1], tile)


@triton.jit
def _like(tiles: tl.tuple, others: tl.tuple) -> tl.tuple:
    """What a loop carries must keep its shape."""
    shaped = ()
    for at in tl.static_range(len(tiles)):
        shaped = shaped + (tl.broadcast_to(tiles[at], others[at].shape),)
    return shaped


@triton.jit
def _scan(
    initial: tl.tuple,
    all_inputs: tl.tuple,
    final: tl.tuple,
    all_outputs: tl.tuple,
    sizes: tl.tuple,
    turns: tl.tensor,
    blocks: tl.constexpr,
    STEP: tl.constexpr,
    STATES: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    LANES: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    lane = tl.program_id(0) % blocks * LANES
    index = tl.program_id(0) // blocks
    inputs = _members(all_inputs, index, sizes)
    outputs = _members(all_outputs, index, sizes)
    states = _load_all(_members(initial, index, sizes), 0, lane, STATES)
    done = 0
    if AHEAD > 0:
        done = turns - turns % AHEAD
        loaded = _load_ahead(inputs, 0, lane, INPUTS, AHEAD)
        for first in tl.range(0, done, AHEAD, num_stages=1):
            coming = _load_ahead(inputs, first + AHEAD, lane, INPUTS, AHEAD)
            for offset in tl.static_range(AHEAD):
                following, results = STEP(states, loaded[offset])
                states = _like(following, states)
                _store_all(outputs, first + offset, lane, results, OUTPUTS)
            loaded = coming
    for turn in tl.range(done, turns, num_stages=1):
        last, last_results = STEP(states, _load_all(inputs, turn, lane, INPUTS))
        states = _like(last, states)
        _store_all(outputs, turn, lane, last_results, OUTPUTS)
    _store_all(_members(final, index, sizes), 0, lane, states, STATES)


def padded(rows: int) -> int:
    """Returns the rows of its tile."""
    return int(triton.next_power_of_2(rows))


def _usual_tiling(members: int, rows: int, lanes: int, inputs: int, has_matrices: bool) -> Tiling:
    if has_matrices:
        return Tiling(SMALLEST_TILE, 0, 8 if rows > 64 else 4)
    width = min(padded(lanes), max(_MOST_ENTRIES // padded(rows), 1), 4 * _WARP)
    while width * padded(rows) > _WARP and width > 4 and members * triton.cdiv(lanes, width) < _ENOUGH_BLOCKS:
        width //= 2
    return Tiling(width, min(max(_MOST_LOADS // max(inputs, 1), 1), 16 if rows == 1 else 4), 1)


def _sequence(tensor: Tensor, batch: Sequence[int]) -> tuple[Any, ...]:
    return strided(tensor[0], batch), tensor.stride(0) * (len(tensor) > 1), len(tensor) - 1


def _shape(tensor: Tensor, width: int, lanes: int, is_matrix: bool = False) -> tuple[int, ...]:
    """Returns its rows and columns, those of its tile, whether its columns are lanes, and whether it is a matrix."""
    rows, columns = tensor.shape[-2:]
    has_lanes = columns == lanes and not is_matrix
    return rows, columns, padded(rows), width if has_lanes else padded(columns), int(has_lanes), int(is_matrix)


def scan_into(
    states: Sequence[Tensor],
    inputs: Sequence[Tensor],
    step: Any,
    outputs: Sequence[Tensor],
    matrices: Sequence[int] = (),
    turns: int | None = None,
    tiling: Tiling | None = None,
) -> list[Tensor]:
    """Fills the outputs, and returns the final states.

    States are [..., rows, lanes], and outputs [turns, ..., rows, lanes]. So are inputs, which broadcast; one with
    fewer turns repeats its last. `matrices` has the places of the inputs that have columns of their own for lanes.
    """
    *batch, _, lanes = states[0].shape
    members = math.prod(batch)
    tiling = tiling or _usual_tiling(
        members, max(state.shape[-2] for state in states), lanes, len(inputs), bool(matrices)
    )
    final = [state.new_empty(state.shape) for state in states]
    blocks = triton.cdiv(lanes, tiling.lanes)
    groups = ([state[None] for state in states], inputs, [state[None] for state in final], outputs)
    _scan[(members * blocks,)](
        *(tuple(_sequence(tensor, batch) for tensor in group) for group in groups),
        sizes_of(batch),
        turns or len(outputs[0]),
        blocks,
        step,
        tuple(_shape(state, tiling.lanes, lanes) for state in states),
        tuple(_shape(one, tiling.lanes, lanes, at in matrices) for at, one in enumerate(inputs)),
        tuple(_shape(output, tiling.lanes, lanes) for output in outputs),
        tiling.lanes,
        tiling.ahead,
        num_warps=tiling.warps,
    )
    return final


def empty_outputs(states: Sequence[Tensor], turns: int, outputs: Sequence[tuple[int, torch.dtype]]) -> list[Tensor]:
    *batch, _, lanes = states[0].shape
    return [states[0].new_empty((turns, *batch, rows, lanes), dtype=dtype) for rows, dtype in outputs]


def scan(
    states: Sequence[Tensor],
    inputs: Sequence[Tensor],
    step: Any,
    turns: int,
    outputs: Sequence[tuple[int, torch.dtype]],
    matrices: Sequence[int] = (),
    tiling: Tiling | None = None,
) -> list[Tensor]:
    """Returns the final states, and then the outputs. `outputs` has the rows and the type of each."""
    results = empty_outputs(states, turns, outputs)
    return [*scan_into(states, inputs, step, results, matrices, turns, tiling), *results]
