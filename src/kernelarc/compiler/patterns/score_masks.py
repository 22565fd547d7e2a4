"""Finds the step of attention's scores whose mask says which keys a kernel may skip."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from kernelarc.compiler.ir import aten, value
from kernelarc.compiler.patterns import constants
from kernelarc.compiler.patterns.score_steps import ScoreStep, final_number
from kernelarc.compiler.program import Program
from kernelarc.compiler.symbolic import Point, at
from kernelarc.kernels.attention.scored_spans import HIDDEN, Band
from kernelarc.runtime.dispatch.tree import distinct_elements

MASK_KINDS = ("add", "fill", "keep")


class Guide(NamedTuple):
    step: int  # its place among them
    factor: float  # in the end, of an added mask; or what becomes of the fill
    band: Band | None  # None: the mask is read on the device


def _keeps_hidden(step: ScoreStep) -> bool:
    return step.kind in ("scale", "add") or (step.kind in MASK_KINDS and step.number == -math.inf)


def _band_of(mask: Tensor, kind: str, factor: float, queries: int, keys: int) -> Band | None:
    mask = torch.atleast_2d(distinct_elements(mask))
    matrices = mask.reshape(-1, *mask.shape[-2:])
    if not all(torch.equal(other, matrices[0]) for other in matrices[1:]):
        return None
    mask = matrices[0].expand(queries, keys)
    is_visible = mask if kind == "keep" else mask == 0
    rows = is_visible.any(1).nonzero()[:, 0]
    if not len(rows):
        return None
    firsts = is_visible.byte().argmax(1)[rows] - rows
    first = int(firsts.min())
    last = int((firsts + is_visible.sum(1)[rows]).max()) - 1
    if not torch.equal(is_visible, torch.ones_like(is_visible).triu_(first).tril_(last)):
        return None
    if is_visible.all():
        return Band(first, last)
    if kind == "add" and not (factor > 0 and mask.is_floating_point()):
        return None
    ceiling = mask.masked_fill(is_visible, -math.inf).max().item() * factor if kind == "add" else factor
    return Band(first, last, -ceiling) if ceiling <= HIDDEN else None


def constant_band(program: Program, step: ScoreStep, factor: float, point: Point) -> Band | None:
    """Returns the band that the step's mask leaves visible, if no input affects it. `factor` is as a `Guide` has it."""
    assert step.operand is not None
    if not constants.is_constant(step.operand):
        return None
    queries, keys = (at(size, point) for size in step.shape[-2:])
    key = ("band", step.operand.name, step.kind, factor, queries, keys, *point.items())
    if key not in program.findings:
        program.findings[key] = _band_of(constants.evaluate(step.operand, point), step.kind, factor, queries, keys)
    band: Band | None = program.findings[key]
    return band


def sizes_on_four_axes(step: ScoreStep, sizes: Sequence[int]) -> list[int] | None:
    """Returns the shape in which a step's operand broadcasts to `sizes`: batch, heads, queries and keys."""
    assert step.operand is not None
    own = value(step.operand).shape
    if step.shape[-2:] != tuple(sizes[2:]):
        return None
    *outer, rows, columns = [1] * (len(step.shape) - len(own)) + list(own)
    if math.prod(outer) in (1, sizes[0] * sizes[1]):
        return [*(sizes[:2] if math.prod(outer) > 1 else (1, 1)), rows, columns]
    fits = step.shape[0] == sizes[0] and math.prod(outer[1:]) in (1, sizes[1])
    return [outer[0], math.prod(outer[1:]), rows, columns] if fits else None


def on_four_axes(program: Program, step: ScoreStep, sizes: Sequence[int]) -> Node:
    """Returns the step's operand in that shape."""
    operand = step.operand
    assert operand is not None
    shape = sizes_on_four_axes(step, sizes)
    return operand if list(value(operand).shape) == shape else program.call(aten.reshape.default, operand, shape)


def _is_worth_reading(step: ScoreStep, factor: float, sizes: Sequence[int]) -> bool:
    """A bias for each head hides nothing as a rule, and would be read twice."""
    assert step.operand is not None
    shape = sizes_on_four_axes(step, sizes)
    if shape is None or shape[1] > 1 or shape[3] == 1:
        return False
    if step.kind != "add":
        return factor <= HIDDEN
    has_heads = shape[0] > 1 and len(step.shape) < 4  # joined with the batch
    return factor > 0 and value(step.operand).is_floating_point() and not has_heads


def find_guide(program: Program, steps: Sequence[ScoreStep], sizes: Sequence[int]) -> Guide | None:
    """Prefers a band that hides wholly, then any band, and then the mask that differs most from query to query."""
    guides = []
    for index, step in enumerate(steps):
        if step.kind in MASK_KINDS and step.operand and all(map(_keeps_hidden, steps[index + 1 :])):
            factor = final_number(steps[index:])
            has_heads = math.prod(value(step.operand).shape[-3:-2]) > 1  # a bias then, and slow to evaluate
            may_be_a_band = step.shape[-2:] == tuple(sizes[2:]) and not has_heads
            if may_be_a_band and (band := constant_band(program, step, factor, {})):
                guides.append(((1, band.gap, band.first - band.last), Guide(index, factor, band)))
            elif _is_worth_reading(step, factor, sizes):
                guides.append(((0, value(step.operand).numel(), index), Guide(index, factor, None)))
    return max(guides, key=lambda pair: pair[0])[1] if guides else None
