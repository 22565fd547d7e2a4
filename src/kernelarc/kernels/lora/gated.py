"""All that lies between the frozen products of a gated MLP with three adapters, as one kernel for each pass.

`gate` and `value` are the frozen products alone. Their adapters are added in registers, in both passes, and the hidden
state is made again for the backward pass, not saved. `lows` and `ups` are the gate's and the value's; `down` and `keys`
belong to the adapter that reads the hidden state.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import Tiling, add_up, dropped, load_tile, parts_of, store_tile, threshold_of

ACTIVATIONS = ("silu", "gelu_tanh")
HIDDEN = Tiling(64, 64, 1280, 4, 3)
GRADIENTS = Tiling(64, 64, 512, 4, 3)


@triton.jit
def _activated(x, ACTIVATION: tl.constexpr):
    """Returns the activation, which is `x * sigmoid(inner)`, and its slope."""
    if ACTIVATION == "silu":
        inner = x
        x_by_inner_slope = x
    else:
        cubic = 0.07135481627 * x * x * x
        inner = 1.59576912161 * x + cubic
        x_by_inner_slope = tl.clamp(inner + 2 * cubic, -3e38, 3e38)
    root = tl.rsqrt(1 + tl.exp2(inner * -1.44269504089))  # `exp` and a division would take seven more instructions
    sigmoid = root * root
    return x * sigmoid, sigmoid + x_by_inner_slope * sigmoid * (1 - sigmoid)


@triton.jit
def _hidden(
    gates,
    values,
    lows,
    ups,
    downs,
    keys,
    hidden,
    next_low,
    height,
    scale,
    factor,
    ACTIVATION: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    THRESHOLD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    part = tl.program_id(1)
    ranks = tl.arange(0, RANK)
    gate_low = load_tile(lows, rows, ranks, height, RANK)
    value_low = load_tile(lows + height * RANK, rows, ranks, height, RANK)
    total = tl.zeros((ROWS, RANK), tl.float32)
    for start in range(part * SPAN, tl.minimum((part + 1) * SPAN, WIDTH), COLUMNS):
        columns = tl.multiple_of(start, COLUMNS) + tl.arange(0, COLUMNS)
        gate_up = load_tile(ups, columns, ranks, WIDTH, RANK)
        value_up = load_tile(ups + WIDTH * RANK, columns, ranks, WIDTH, RANK)
        gate = tl.dot(gate_low, gate_up.T) * scale + load_tile(gates, rows, columns, height, WIDTH)
        value = tl.dot(value_low, value_up.T) * scale + load_tile(values, rows, columns, height, WIDTH)
        tile = (_activated(gate, ACTIVATION)[0] * value).to(hidden.dtype.element_ty)
        store_tile(hidden, tile, rows, columns, height, WIDTH)
        tile = dropped(tile, keys, 0, rows, columns, height, WIDTH, THRESHOLD)
        total = tl.dot(tile, load_tile(downs, ranks, columns, RANK, WIDTH).T, total)
    store_tile(next_low + part.to(tl.int64) * height * RANK, total * factor, rows, ranks, height, RANK)


def hidden(
    gate: Tensor,
    value: Tensor,
    lows: Tensor,
    ups: Tensor,
    down: Tensor,
    keys: Tensor | None,
    scale: float,
    rate: float,
    activation: str,
    tiling: Tiling = HIDDEN,
) -> list[Tensor]:
    """Returns the hidden state, and its adapter's `lows`."""
    _, rank, width = down.shape
    height = len(gate)
    out = torch.empty_like(gate)
    next_low = gate.new_empty((1, height, rank))
    grid = (triton.cdiv(height, tiling.rows), triton.cdiv(width, tiling.span))
    parts = parts_of(next_low, grid[1])
    tensors = (gate, value, lows, ups, down, keys, out, parts)
    sizes = (height, scale, 1 / (1 - rate), activation, rank, width, threshold_of(rate), *tiling[:3])
    _hidden[grid](*tensors, *sizes, num_warps=tiling.warps, num_stages=tiling.stages)
    add_up([(parts, next_low)])
    return [out, next_low]


@triton.jit
def _gradients(
    d_hidden,
    d_next_low,
    gates,
    values,
    lows,
    ups,
    downs,
    keys,
    d_gates,
    d_values,
    d_lows,
    d_ups,
    d_downs,
    height,
    scale,
    factor,
    ACTIVATION: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    THRESHOLD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
):
    dtype = gates.dtype.element_ty
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    part = tl.program_id(1)
    ranks = tl.arange(0, RANK)
    d_lows += tl.program_id(0).to(tl.int64) * 2 * height * RANK
    gate_up = load_tile(ups, columns, ranks, WIDTH, RANK)
    value_up = load_tile(ups + WIDTH * RANK, columns, ranks, WIDTH, RANK)
    down = load_tile(downs, ranks, columns, RANK, WIDTH)
    d_gate_up = tl.zeros((COLUMNS, RANK), tl.float32)
    d_value_up = tl.zeros((COLUMNS, RANK), tl.float32)
    d_down = tl.zeros((COLUMNS, RANK), tl.float32)
    for start in range(part * SPAN, tl.minimum((part + 1) * SPAN, height), ROWS):
        rows = tl.multiple_of(start, ROWS) + tl.arange(0, ROWS)
        gate_low = load_tile(lows, rows, ranks, height, RANK)
        value_low = load_tile(lows + height * RANK, rows, ranks, height, RANK)
        d_low = load_tile(d_next_low, rows, ranks, height, RANK)
        gate = tl.dot(gate_low, gate_up.T) * scale + load_tile(gates, rows, columns, height, WIDTH)
        value = tl.dot(value_low, value_up.T) * scale + load_tile(values, rows, columns, height, WIDTH)
        d_tile = dropped(tl.dot(d_low, down), keys, 0, rows, columns, height, WIDTH, THRESHOLD)
        d_tile += load_tile(d_hidden, rows, columns, height, WIDTH)
        activated, slope = _activated(gate, ACTIVATION)
        tile = dropped(activated * value, keys, 0, rows, columns, height, WIDTH, THRESHOLD).to(dtype)
        d_gate = (d_tile * value * slope).to(dtype)
        d_value = (d_tile * activated).to(dtype)
        store_tile(d_gates, d_gate, rows, columns, height, WIDTH)
        store_tile(d_values, d_value, rows, columns, height, WIDTH)
        d_down = tl.dot(tile.T, d_low, d_down)
        d_gate_up = tl.dot(d_gate.T, gate_low, d_gate_up)
        d_value_up = tl.dot(d_value.T, value_low, d_value_up)
        store_tile(d_lows, tl.dot(d_gate, gate_up) * (scale * factor), rows, ranks, height, RANK)
        store_tile(d_lows + height * RANK, tl.dot(d_value, value_up) * (scale * factor), rows, ranks, height, RANK)
    d_ups += part.to(tl.int64) * 2 * WIDTH * RANK
    store_tile(d_ups, d_gate_up * scale, columns, ranks, WIDTH, RANK)
    store_tile(d_ups + WIDTH * RANK, d_value_up * scale, columns, ranks, WIDTH, RANK)
    store_tile(d_downs + part.to(tl.int64) * RANK * WIDTH, d_down.T, ranks, columns, RANK, WIDTH)


def gradients(
    d_hidden: Tensor,
    d_next_low: Tensor,
    gate: Tensor,
    value: Tensor,
    lows: Tensor,
    ups: Tensor,
    down: Tensor,
    keys: Tensor | None,
    scale: float,
    rate: float,
    activation: str,
    tiling: Tiling = GRADIENTS,
) -> list[Tensor]:
    """Returns the gradients of `gate`, `value` and `lows`, and of `ups` and `down` in FP32.

    `d_hidden` is what comes through the frozen weight alone.
    """
    _, rank, width = down.shape
    height = len(gate)
    wide = (torch.empty_like(gate), torch.empty_like(value))
    thin = (torch.empty_like(lows), *(torch.empty_like(one, dtype=torch.float32) for one in (ups, down)))
    grid = (triton.cdiv(width, tiling.columns), triton.cdiv(height, tiling.span))
    parts = list(map(parts_of, thin, (grid[0], grid[1], grid[1])))
    tensors = (d_hidden, d_next_low, gate, value, lows, ups, down, keys, *wide, *parts)
    sizes = (height, scale, 1 / (1 - rate), activation, rank, width, threshold_of(rate), *tiling[:3])
    _gradients[grid](*tensors, *sizes, num_warps=tiling.warps, num_stages=tiling.stages)
    add_up(list(zip(parts, thin, strict=True)))
    return [*wide, *thin]
