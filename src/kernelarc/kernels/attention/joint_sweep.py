"""Launches a generated sweep whose blocks exchange their parts of each row's statistics, and holds that exchange.

A block keeps some keys. The blocks of one matrix have consecutive numbers, and blocks start in that order, so they all
get to run together.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.errors import OutOfResources

from ..cuda.hopper import multiprocessors
from .sweeping import Access, Result, Tiling, View, described_tiles

_PATIENCE = 1 << 25  # tries, which take about a minute
_MOST_AT_ONCE = tl.constexpr(8)  # places that a thread watches for each statistic
_NEGATIVE_ZERO = tl.constexpr(-(2**31))


class Course(NamedTuple):
    batch: int  # its matrices
    queries: int
    keys: int
    teams: int  # of blocks that cover the keys
    statistics: int
    added: tuple[int, ...]  # the results to which each block of a team adds


@triton.constexpr_function
def _waiting(count: int, pack: int, apart: int) -> str:
    """PTX that reads `count` words, `apart` bytes apart, at each of `pack` addresses again while one is zero."""
    words = range(count * pack)
    lines = ["{ .reg .pred lacks; .reg .u32 tries; mov.u32 tries, 0;"]
    lines += [f"mov.b32 ${word}, ${len(words) + pack + word};" for word in words]
    lines.append(f"again: add.u32 tries, tries, 1; setp.gt.u32 lacks, tries, {_PATIENCE}; @lacks trap;")
    lines += [f"setp.eq.or.u32 lacks, ${word}, 0, lacks;" for word in words]
    lines.append("vote.sync.any.pred lacks, lacks, -1; @!lacks bra.uni done;")
    for word in words:
        lines.append(f"ld.relaxed.gpu.global.b32 ${word}, [${len(words) + word % pack} + {word // pack * apart}];")
    return "\n".join([*lines, "bra.uni again; done: }"])


@triton.constexpr_function
def _constraints(count: int, pack: int) -> str:
    return ",".join(["=r"] * (count * pack) + ["l"] * pack + ["r"] * (count * pack))


@triton.constexpr_function
def _room(blocks: int) -> int:
    return 1 << (blocks - 1).bit_length()


@triton.jit
def _awaited(places: tl.tensor, seen: tl.tuple, APART: tl.constexpr, THREADS: tl.constexpr) -> tl.tuple:
    """Triton would not pipeline a loop that has another inside it, so this one is PTX."""
    COUNT: tl.constexpr = len(seen)
    PACK: tl.constexpr = min(max(places.numel // THREADS, 1), _MOST_AT_ONCE)
    text: tl.constexpr = _waiting(COUNT, PACK, 4 * APART)
    operands = (places,) + seen  # noqa: RUF005 (Triton cannot unpack here)
    return tl.inline_asm_elementwise(text, _constraints(COUNT, PACK), operands, (tl.int32,) * COUNT, False, PACK)


@triton.jit
def exchange(
    box: tl.tensor, parts: tl.tuple, block: tl.tensor, BLOCKS: tl.constexpr, THREADS: tl.constexpr, PEAKS: tl.constexpr
) -> tl.tuple:
    """Returns the sums of all blocks' parts. With `PEAKS` the first is a peak, to which the others are relative.

    `box` is [parts, BLOCKS, queries], and zero at first. A part is its own flag, so zero is posted as -0.
    """
    SWEPT: tl.constexpr = parts[0].shape[1]
    if BLOCKS > 1:
        box += tl.arange(0, SWEPT)[None, :]
        for index in tl.static_range(len(parts)):
            bits = parts[index].to(tl.int32, bitcast=True)
            tl.store(box + (index * BLOCKS + block) * SWEPT, tl.where(bits == 0, _NEGATIVE_ZERO, bits))
        blocks = tl.arange(0, _room(BLOCKS))[:, None]
        places = box + tl.minimum(blocks, BLOCKS - 1) * SWEPT
        seen = ()
        for index in tl.static_range(len(parts)):
            # Triton would prefetch a load. Without either, it would wait once in each layout that it likes.
            seen += (tl.atomic_or(places + index * BLOCKS * SWEPT, 0, sem="relaxed"),)  # type: ignore[assignment]
        posted = _awaited(places, seen, BLOCKS * SWEPT, THREADS)
        totals = ()
        weights = 1.0
        for index in tl.static_range(len(parts)):
            numbers = posted[index].to(tl.float32, bitcast=True)
            if PEAKS and index == 0:
                total = tl.max(numbers, 0, keep_dims=True)
                weights = tl.exp(numbers - total)
            else:
                total = tl.sum(tl.where(blocks < BLOCKS, numbers * weights, 0.0), 0, keep_dims=True)
            totals += (total,)  # type: ignore[assignment]
        parts = totals
    return parts


def blocks_for(keys: int, kept: int, like: Tensor) -> int:
    """Returns the blocks of one matrix, which the device must hold all at once."""
    blocks = triton.cdiv(keys, kept)
    if like.is_cuda and blocks > multiprocessors(like.get_device()):
        raise RuntimeError(f"{keys} keys need {blocks} multiprocessors at once, and this device has fewer")
    return int(blocks)


def sweep_jointly(
    kernel: Any,
    inputs: Sequence[Tensor],
    views: Sequence[View],
    results: Sequence[Result],
    accesses: Sequence[Access],
    tiling: Tiling,
    course: Course,
) -> list[Tensor]:
    """Its arguments and results are those of `sweeping.sweep`."""
    outputs = [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in results]
    tensors = [*zip(inputs, views, strict=True), *((output, ([len(output)], False)) for output in outputs)]
    if blocks_for(course.keys, tiling.kept, inputs[0]) > 1:
        for index in course.added:
            outputs[index].zero_()
    try:
        _launch(kernel, tensors, accesses, tiling, course)
    except OutOfResources:  # as in `sweeping.sweep`
        _launch(kernel, tensors, accesses, tiling._replace(stages=1), course)
    return outputs


def _launch(
    kernel: Any, tensors: list[tuple[Tensor, View]], accesses: Sequence[Access], tiling: Tiling, course: Course
) -> None:
    blocks = triton.cdiv(course.keys, tiling.kept)
    queries = triton.cdiv(course.queries, tiling.swept) * tiling.swept
    words = course.batch * queries * course.statistics * blocks * (blocks > 1)
    mail = tensors[0][0].new_zeros(words, dtype=torch.int32)
    arguments = described_tiles(tensors, accesses, tiling)
    launch = kernel[(course.teams * blocks,)]
    launch(*arguments, tiling.kept, tiling.swept, tiling.stages, mail, 32 * tiling.warps, num_warps=tiling.warps)
