"""What a launch of sweeps reads, and its results from that in plain PyTorch."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelarc.compiler.patterns.score_tiles import MATMULS, POINTWISE, STATISTICS, Operand, Tile
from kernelarc.compiler.schedule.score_sweeps import Launch, is_split

_PARTS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}  # the BF16 numbers that make up one of each type


class Input(NamedTuple):
    """One tensor that a launch reads."""

    source: Operand | Tile  # a tile is the result of an earlier launch
    is_turned: bool = False  # a tile is given as [keys, queries] to a launch that keeps keys
    part: int = 0
    parts: int = 0  # into which the source is split, if it is

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.parts else self.source.dtype


def pieces(width: int) -> list[tuple[int, int]]:
    """Covers a head with powers of two, as starts and widths. 160 is 128 and 32."""
    padded = -(-width // 16) * 16
    widths = [size for size in (256, 128, 64, 32, 16) if padded & size]
    return list(zip(itertools.accumulate(widths, initial=0), widths, strict=False))


def count_parts(dtype: torch.dtype, launch: Launch) -> int:
    return min(_PARTS[dtype], launch.most_parts)


def parts_of(operand: Operand, user: Tile, launch: Launch) -> list[Input]:
    """Returns an operand of a product or a matmul as the tensor cores take it."""
    if not is_split(user) or operand.dtype == torch.bfloat16:
        return [Input(operand)]
    count = count_parts(operand.dtype, launch)
    return [Input(operand, part=part, parts=count) for part in range(count)]


def read_as(tile: Tile, launch: Launch) -> Input:
    """Returns the tensor of a tile that is a load, or that an earlier launch has stored."""
    return Input(tile if tile in launch.stored else tile.arguments[0], is_turned=launch.keeps_keys)


def inputs_of(launch: Launch) -> list[Input]:
    found: list[Input] = []
    for step in [*launch.steps(launch.results), *launch.results]:
        if step in launch.stored or step.step == "load":
            found.append(read_as(step, launch))
        elif step.step in ("product", *MATMULS):
            operands = [one for one in step.arguments if isinstance(one, Operand)]
            found += [part for operand in operands for part in parts_of(operand, step, launch)]
    return list(dict.fromkeys(found))


def _statistic(step: str, tile: Tensor) -> Tensor:
    if step == "sum":
        return tile.sum(-1, keepdim=True)
    peak = tile.amax(-1, keepdim=True)
    return peak if step == "peak" else 1 / (tile - peak).exp().sum(-1, keepdim=True)


def definition(launch: Launch, heads: int, splits: int) -> Callable[[list[Tensor]], list[Tensor]]:
    """Returns a function of the launch's inputs, each as [matrices, rows, columns]."""
    inputs = inputs_of(launch)
    shape = launch.shape

    def function(tensors: list[Tensor]) -> list[Tensor]:
        given = dict(zip(inputs, tensors, strict=True))
        device = tensors[0].device

        def read(item: Any, user: Tile) -> Any:
            if isinstance(item, Operand):
                return sum(given[part].float() for part in parts_of(item, user, launch))
            return rounded(item) if isinstance(item, Tile) else torch.full((), float(item), device=device)

        def computed(tile: Tile) -> Any:
            if tile in launch.stored or tile.step == "load":
                tensor = given[read_as(tile, launch)]
                return tensor.mT if launch.keeps_keys else tensor
            if tile.step == "band":
                return (
                    torch.ones(shape, dtype=torch.bool, device=device).triu(tile.arguments[0]).tril(tile.arguments[1])
                )
            first, *rest = (read(item, tile) for item in tile.arguments)
            if tile.step in POINTWISE:
                return POINTWISE[tile.step].plain(first, *rest)
            if tile.step == "product":
                return first @ rest[0].mT
            first = first.expand(*first.shape[:-2], *shape)
            if tile.step in STATISTICS:
                return _statistic(tile.step, first)
            return (first if tile.step == "matmul" else first.mT) @ rest[0]

        @functools.cache
        def rounded(tile: Tile) -> Any:
            found = computed(tile).to(tile.dtype)
            return found if tile.dtype == torch.bool else found.float()

        def written(result: Tile) -> Any:
            if result.step != "transposed_matmul" or heads == splits == 1:
                return rounded(result)
            total = computed(result).unflatten(0, (-1, heads)).sum(1)
            return (total / splits).repeat_interleave(splits, 0)  # only the sum of the splits counts

        return list(map(written, launch.results))

    return function
