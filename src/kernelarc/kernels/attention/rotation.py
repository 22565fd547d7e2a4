"""The norm and the rotation of queries and keys, as one launch that reads and writes each number once."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..cuda.hopper import has_hopper
from ..norms import Norm as Norm

_NUMBERS = 4096  # that a program takes


@triton.jit
def _load(row: tl.tensor, stride: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, triton.next_power_of_2(COUNT))[None, :]
    return tl.load(row + (FIRST + columns) * stride, columns < COUNT, 0.0)


@triton.jit
def _store(row: tl.tensor, numbers: tl.tensor, exists: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> None:
    columns = tl.arange(0, triton.next_power_of_2(COUNT))[None, :]
    tl.store(row + FIRST + columns, numbers, exists & (columns < COUNT))


@triton.jit
def _squares(numbers: tl.tensor) -> tl.tensor:
    return tl.sum(numbers.to(tl.float32) * numbers.to(tl.float32), 1)[:, None]


@triton.jit
def _normed(
    numbers: tl.tensor,
    factor: tl.tensor,
    weight: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
) -> tl.tensor:
    normed = numbers.to(tl.float32) * factor
    if ROUNDS_FIRST:
        normed = normed.to(numbers.dtype)
    if weight is not None:
        own = _load(weight, 1, FIRST, COUNT).to(normed.dtype)
        normed *= own + OFFSET if OFFSET != 0 else own
    return normed.to(numbers.dtype)


@triton.jit
def _row(strided: tl.tuple, place: tl.tuple) -> tl.tensor:
    return strided[0] + place[0] * strided[1] + place[1] * strided[2] + place[2] * strided[3]


@triton.jit
def _rotate_rows(
    x: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    weight: tl.tensor,
    out: tl.tensor,
    sizes: tl.tuple,
    block: tl.tensor,
    epsilon: tl.tensor,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    SECOND: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
) -> None:
    """`SECOND` is where the tables have the angles of the second half."""
    count, middle, inner = sizes
    wanted = block * ROWS + tl.arange(0, ROWS)[:, None]
    rows = tl.minimum(wanted, count - 1)
    outer = rows // inner
    place = ((outer // middle).to(tl.int64), (outer % middle).to(tl.int64), (rows % inner).to(tl.int64))
    own = out + rows.to(tl.int64) * SIZE
    first = _load(_row(x, place), x[4], 0, HALF)
    second = _load(_row(x, place), x[4], HALF, HALF)
    REST: tl.constexpr = SIZE - 2 * HALF
    if REST > 0:
        rest = _load(_row(x, place), x[4], 2 * HALF, REST)
    first_cos = _load(_row(cos, place), cos[4], 0, HALF)
    first_sin = _load(_row(sin, place), sin[4], 0, HALF)
    second_cos = _load(_row(cos, place), cos[4], SECOND, HALF)
    second_sin = _load(_row(sin, place), sin[4], SECOND, HALF)
    if epsilon is not None:
        squares = _squares(first) + _squares(second)
        if REST > 0:
            squares += _squares(rest)
        factor = tl.rsqrt(squares * (1 / SIZE) + epsilon)
        first = _normed(first, factor, weight, 0, HALF, OFFSET, ROUNDS_FIRST)
        second = _normed(second, factor, weight, HALF, HALF, OFFSET, ROUNDS_FIRST)
        if REST > 0:
            rest = _normed(rest, factor, weight, 2 * HALF, REST, OFFSET, ROUNDS_FIRST)
    _store(own, first * first_cos - second * first_sin, wanted < count, 0, HALF)
    _store(own, second * second_cos + first * second_sin, wanted < count, HALF, HALF)
    if REST > 0:
        _store(own, rest, wanted < count, 2 * HALF, REST)


@triton.jit
def _rotate(
    q: tl.tuple,
    q_cos: tl.tuple,
    q_sin: tl.tuple,
    q_weight: tl.tensor,
    q_out: tl.tensor,
    q_sizes: tl.tuple,
    k: tl.tuple,
    k_cos: tl.tuple,
    k_sin: tl.tuple,
    k_weight: tl.tensor,
    k_out: tl.tensor,
    k_sizes: tl.tuple,
    epsilon: tl.tensor,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    SECOND: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    if EARLY:  # its launch overlaps the projection, and that of attention overlaps it
        gdc_wait()
        gdc_launch_dependents()
    block = tl.program_id(0)
    later = block - tl.cdiv(q_sizes[0], ROWS)
    if later < 0:
        _rotate_rows(
            q, q_cos, q_sin, q_weight, q_out, q_sizes, block, epsilon, ROWS, SIZE, HALF, SECOND, OFFSET, ROUNDS_FIRST
        )
    else:
        _rotate_rows(
            k, k_cos, k_sin, k_weight, k_out, k_sizes, later, epsilon, ROWS, SIZE, HALF, SECOND, OFFSET, ROUNDS_FIRST
        )


def _operands(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, out: Tensor) -> list[Any]:
    strided = [(tensor, *tensor.expand(*x.shape[:3], -1).stride()) for tensor in (x, cos, sin)]
    return [*strided, None if weight is None else weight.contiguous(), out, (x.shape[:3].numel(), *x.shape[1:3])]


def rotate(
    query: Tensor,
    key: Tensor,
    tables: Sequence[Tensor],
    turned: int,
    norm: Norm | None = None,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    *,
    numbers: int = _NUMBERS,
) -> tuple[Tensor, Tensor]:
    """Returns both after an RMS norm, with the halves of their first `turned` numbers rotated against each other.

    They have four axes, in any order but for the last, and fewer than 2**31 rows. `tables` are the queries' cosines
    and sines, and then the keys'. They have an angle for each number that turns, or one for each pair. It rounds as
    PyTorch would, and its results are contiguous.
    """
    size = query.shape[3]
    rows = max(1, numbers // triton.next_power_of_2(size))
    outs = [torch.empty_like(x, memory_format=torch.contiguous_format) for x in (query, key)]
    _rotate[(sum(triton.cdiv(x.shape[:3].numel(), rows) for x in outs),)](
        *_operands(query, tables[0], tables[1], query_weight, outs[0]),
        *_operands(key, tables[2], tables[3], key_weight, outs[1]),
        None if norm is None else norm.epsilon,
        rows,
        size,
        turned // 2,
        tables[0].shape[-1] - turned // 2,
        0.0 if norm is None else norm.offset,
        norm is not None and norm.rounds_first,
        has_hopper(query),
        launch_pdl=has_hopper(query),
        enable_fp_fusion=False,
    )
    return outs[0], outs[1]
