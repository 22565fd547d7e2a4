"""Quantises or dequantises a batch of matrices in one pass, by a rule that is a Triton function.

A rule is `rule(sources, inside)`, and returns the values, or those and their scales. It sees a tile as
[rows, groups, terms of a group]. A source that is constant along one of these axes has one entry there.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..cuda.hopper import has_hopper
from .number_formats import magnitude_bits

MOST_ROWS = 128  # of a block whose largest magnitude a rule may take
MOST_ELEMENTS = 1 << 15  # of such a block
_ELEMENTS = 4096  # of a tile, unless a block is larger
_COLUMNS = 512
_LARGEST_ELEMENTS = 8192  # that one program of `largest` reads at a time
_LARGEST_PROGRAMS = 1024
_AS_BYTES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)


class Spread(NamedTuple):
    """How many rows and terms of a matrix share one entry of a tensor. Zero stands for all."""

    rows: int
    terms: int
    is_packed: bool = False  # its bytes are two FP4 codes, which a rule sees apart


@triton.jit
def _await_previous_kernel(EARLY: tl.constexpr) -> None:
    """On small tensors a pass is no longer than its launch, which therefore overlaps the one before."""
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def _row_places(top: tl.tensor, SHARED: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """Returns the tile's rows, or its first if that stands for all."""
    if SHARED % ROWS == 0:
        return top + tl.zeros((1, 1), tl.int32)
    else:
        return top + tl.arange(0, ROWS)[:, None]


@triton.jit
def _entries(
    first: tl.tensor, SHARED: tl.constexpr, K: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr
) -> tl.tuple:
    """Returns the entries of a row that every `STEP`th term from the `first` has, and whether those exist."""
    if SHARED == STEP:  # so the compiler knows them to be neighbours
        entries = first // STEP + tl.arange(0, COUNT)[None, :]
        return entries, entries < (K + STEP - 1) // STEP
    else:
        terms = first + STEP * tl.arange(0, COUNT)[None, :]
        return terms // (SHARED if SHARED > 0 else K), terms < K


@triton.jit
def _places(
    tensor: tl.tuple, corner: tl.tuple, rows: tl.tensor, entries: tl.tensor, SHARED_ROWS: tl.constexpr
) -> tl.tensor:
    """`tensor` is a pointer and its three strides, and `corner` the member of the batch, a row and a term."""
    down = (rows // (SHARED_ROWS if SHARED_ROWS > 0 else 1)).to(tl.int64)
    return tensor[0] + corner[0].to(tl.int64) * tensor[1] + down * tensor[2] + entries.to(tl.int64) * tensor[3]


@triton.jit
def _load(
    source: tl.tuple,
    corner: tl.tuple,
    m: tl.tensor,
    SPREAD: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    SHARED_ROWS: tl.constexpr = SPREAD[0]
    SHARED_TERMS: tl.constexpr = SPREAD[1]
    rows = _row_places(corner[1], SHARED_ROWS, ROWS)
    if SPREAD[2]:
        pairs = corner[2] // 2 + tl.arange(0, GROUPS * WIDTH // 2)[None, :]
        packed = tl.load(_places(source, corner, rows, pairs, SHARED_ROWS), (rows < m) & (pairs < (K + 1) // 2))
        return tl.interleave(packed & 15, packed >> 4).reshape(rows.shape[0], GROUPS, WIDTH)
    else:
        STEP: tl.constexpr = WIDTH if SHARED_TERMS % WIDTH == 0 else 1
        ACROSS: tl.constexpr = GROUPS if SHARED_TERMS > 0 else 1
        entries, inside = _entries(corner[2], SHARED_TERMS, K, STEP, ACROSS * WIDTH // STEP)
        values = tl.load(_places(source, corner, rows, entries, SHARED_ROWS), (rows < m) & inside, other=0.0)
        return values.reshape(rows.shape[0], ACROSS, WIDTH // STEP)


@triton.jit
def _store(
    out: tl.tuple,
    values: tl.tensor,
    corner: tl.tuple,
    m: tl.tensor,
    SPREAD: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    SHARED_ROWS: tl.constexpr = SPREAD[0]
    SHARED_TERMS: tl.constexpr = SPREAD[1]
    rows = _row_places(corner[1], SHARED_ROWS, ROWS)
    if SPREAD[2]:
        values = values.broadcast_to(rows.shape[0], GROUPS, WIDTH)
        low, high = values.reshape(rows.shape[0], GROUPS * WIDTH // 2, 2).split()
        pairs = corner[2] // 2 + tl.arange(0, GROUPS * WIDTH // 2)[None, :]
        tl.store(_places(out, corner, rows, pairs, SHARED_ROWS), low | high << 4, (rows < m) & (pairs < K // 2))
    else:
        STEP: tl.constexpr = 1 if SHARED_TERMS == 1 else WIDTH
        values = values.broadcast_to(rows.shape[0], GROUPS, WIDTH // STEP)
        entries, inside = _entries(corner[2], SHARED_TERMS, K, STEP, GROUPS * WIDTH // STEP)
        places = _places(out, corner, rows, entries, SHARED_ROWS)
        if SHARED_TERMS == 0:  # the first group stores it for all
            inside &= corner[2] + tl.arange(0, GROUPS)[None, :] == 0
        if SHARED_ROWS == 0:
            inside &= corner[1] == 0
        tl.store(places, values.reshape(rows.shape[0], GROUPS * WIDTH // STEP), (rows < m) & inside)


@triton.jit
def _apply(
    sources: tl.tuple,
    outs: tl.tuple,
    m: tl.tensor,
    RULE: tl.constexpr,
    SPREADS: tl.constexpr,
    OUT_SPREADS: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    _await_previous_kernel(EARLY)
    ACROSS: tl.constexpr = (K + GROUPS * WIDTH - 1) // (GROUPS * WIDTH)
    tile = tl.program_id(0)
    down = tl.cdiv(m, ROWS)
    corner = (tile // ACROSS // down, tile // ACROSS % down * ROWS, tile % ACROSS * (GROUPS * WIDTH))
    tiles = ()
    for index in tl.static_range(len(sources)):
        source = _load(sources[index], corner, m, tl.constexpr(SPREADS[index]), K, ROWS, GROUPS, WIDTH)
        tiles += (source,)  # type: ignore[assignment]
    inside = corner[2] + tl.arange(0, GROUPS * WIDTH).reshape(1, GROUPS, WIDTH) < K
    results = RULE(tiles, inside)
    for index in tl.static_range(len(outs)):
        _store(outs[index], results[index], corner, m, tl.constexpr(OUT_SPREADS[index]), K, ROWS, GROUPS, WIDTH)


def _with_strides(tensor: Tensor) -> tuple[Tensor | int, ...]:
    """An axis of one entry is broadcast."""
    strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.view(torch.uint8) if tensor.dtype in _AS_BYTES else tensor, *strides


def _tile(k: int, block: Spread, spreads: Sequence[Spread], is_by_columns: bool) -> tuple[int, int, int]:
    """Returns its rows, its groups and their width."""
    whole = max(2, triton.next_power_of_2(k))
    if block.terms == 1:  # groups then only spare loads
        shared = [spread.terms for spread in spreads if not spread.is_packed and spread.terms > 1]
        width = max(2, math.gcd(min(whole, MOST_ROWS), *shared))
    else:
        width = block.terms or whole
    if block.rows > 1:
        return block.rows, max(1, min(whole, _ELEMENTS // block.rows) // width), width
    columns = max(width, min(whole, 64 if is_by_columns else _COLUMNS))
    return max(1, _ELEMENTS // columns), columns // width, width


def empty_results(
    like: Tensor, shape: Sequence[int], dtypes: Sequence[torch.dtype], spreads: Sequence[Spread]
) -> list[Tensor]:
    members, m, k = shape
    return [
        like.new_empty((members, -(-m // (spread.rows or m)), -(-k // (spread.terms or k))), dtype=dtype)
        for dtype, spread in zip(dtypes, spreads, strict=True)
    ]


def apply_rule(
    sources: Sequence[Tensor],
    spreads: Sequence[Spread],
    rule: Callable[..., Any],
    shape: Sequence[int],
    block: Spread,
    dtypes: Sequence[torch.dtype],
    out_spreads: Sequence[Spread],
) -> list[Tensor]:
    """Returns the rule's results on matrices of this `shape`, which is [members, rows, terms].

    Each source has three axes too, and any strides. The rule may take the `largest` of each `block`, whose sides are
    powers of two or all terms. A result has an entry for each element, pair, such block or matrix.
    """
    members, m, k = shape
    main = max(sources, key=lambda source: (source.is_cuda, source.numel()))
    outs = empty_results(main, shape, dtypes, out_spreads)
    rows, groups, width = _tile(k, block, spreads, main.stride(1) == 1 != main.stride(2))
    with torch.cuda.device(main.get_device()):
        _apply[(members * triton.cdiv(m, rows) * triton.cdiv(k, groups * width),)](
            tuple(_with_strides(source.to(main.device)) for source in sources),
            tuple(map(_with_strides, outs)),
            m,
            rule,
            tuple(map(tuple, spreads)),
            tuple(map(tuple, out_spreads)),
            k,
            rows,
            groups,
            width,
            has_hopper(main),
            launch_pdl=has_hopper(main),
            num_warps=max(4, rows * groups * width // 1024),  # exact divisions are slow, and more warps hide that
            enable_fp_fusion=False,  # each step rounds as PyTorch's operator does
            enable_reflect_ftz=False,
        )
    return outs


@triton.jit
def _largest(x: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, EARLY: tl.constexpr) -> None:
    _await_previous_kernel(EARLY)
    bits = tl.zeros((BLOCK,), tl.int32)
    for first in range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0)):
        places = tl.cast(first, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        bits = tl.maximum(bits, magnitude_bits(tl.load(x + places, places < count, other=0.0)))
    tl.atomic_max(out, tl.max(bits), sem="relaxed")


def largest(x: Tensor) -> Tensor:
    """Returns `x.abs().max().float()`, by one pass."""
    dense = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).contiguous()
    bits = x.new_zeros((), dtype=torch.int32)
    programs = min(_LARGEST_PROGRAMS, triton.cdiv(x.numel(), _LARGEST_ELEMENTS))
    is_early = has_hopper(x)
    with torch.cuda.device(x.get_device()):
        _largest[(programs,)](dense, bits, x.numel(), _LARGEST_ELEMENTS, is_early, launch_pdl=is_early, num_warps=8)
    return bits.view(torch.float32)
