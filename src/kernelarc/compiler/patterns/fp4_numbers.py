"""Finds the steps of a formula that round to FP4 or decode it, by what they compute and not by how they are spelt.

Such steps are a function of one value, or of two neighbours that share a byte. So they can be run on all bytes, or on
floats throughout the range, and their thresholds can be found to the last bit.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kernelarc.compiler.patterns.formulas import (
    E2M1,
    OPERATIONS,
    Formula,
    Load,
    cast,
    constant,
    evaluate,
    formula,
    in_order,
    joined,
    outline,
    rewritten,
    widens,
)
from kernelarc.compiler.patterns.places import TERMS, Irregular

_LEVELS = sorted(set(E2M1))
_MIDPOINTS = [(low + high) / 2 for low, high in itertools.pairwise(_LEVELS)]
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_Function = Callable[[Tensor], Tensor]


class _Rounding(NamedTuple):
    thresholds: tuple[float, ...]  # the least float that goes to each level but the first
    of_nan: float


def variables_of(result: Formula) -> dict[Formula, tuple[Formula, ...]]:
    """Returns for each step the one value that it is a function of, or the two at neighbouring terms."""
    found: dict[Formula, tuple[Formula, ...]] = {}
    outline_of = functools.cache(outline)
    for step in in_order(result):
        variables = tuple(dict.fromkeys(one for operand in step.operands for one in found[operand]))
        is_pair = len(variables) == 2 and outline_of(variables[0]) is outline_of(variables[1])
        # A value that is scaled and then rounded to 16 bits takes its place from there on.
        is_rounded = step.name == "cast" and step.dtype in _FLOATS[1:] and variables == step.operands
        is_source = isinstance(step.detail, Load) or step.name in ("largest", "each") or is_rounded
        found[step] = (step,) if is_source or (len(variables) > 1 and not is_pair) else variables
    return found


def _ranks(x: Tensor) -> Tensor:
    """Returns integers that count the floats in their order, or the reverse."""
    bits = x.view(torch.int32) if x.is_floating_point() else x
    flipped = bits ^ (bits >> 31 & 0x7FFFFFFF)
    return flipped if x.is_floating_point() else flipped.view(torch.float32)


def _thresholds(function: _Function, marks: list[float]) -> tuple[float, ...] | None:
    """Returns None unless it rises through all the levels. `marks` are numbers at which it might do something odd."""
    coarse = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32) << 16
    near = _ranks(torch.tensor(marks + [-mark for mark in marks]))[:, None] + torch.arange(-2, 3, dtype=torch.int32)
    ranks = torch.cat([coarse, coarse - 1, near.flatten()]).unique()
    ranks = ranks[_ranks(ranks).abs() < 2.0**16]  # beyond that, the distances to all levels begin to round alike
    results = function(_ranks(ranks))
    if results.unique_consecutive().tolist() != _LEVELS:
        return None
    below = ranks[:-1][results.diff() != 0]
    for step in (256, 1):
        tried = below[:, None] + step * torch.arange(257, dtype=torch.int32)
        is_above = function(_ranks(tried)) >= torch.tensor(_LEVELS[1:])[:, None]
        if (is_above[:, :-1] > is_above[:, 1:]).any():
            return None
        below = below + step * ((~is_above).sum(1, dtype=torch.int32) - 1)
    return tuple(_ranks(below + 1).tolist())


@functools.lru_cache(1024)
def _rounding(result: Formula, even: Formula, odd: Formula) -> _Rounding | None:
    """Each term must come from its own variable, whatever its neighbour is."""

    def function(x: Tensor, neighbour: Tensor | None = None, is_odd: bool = False) -> Tensor:
        own, other = (odd, even) if is_odd else (even, odd)
        known = {other: (x if neighbour is None else neighbour).to(other.dtype), own: x.to(own.dtype)}
        return evaluate([result], known, is_odd)[0].float().expand(x.shape)

    levels = torch.tensor(E2M1)
    if not torch.equal(function(levels), levels):
        return None
    steps = in_order(result)
    marks = [float(step.detail) for step in steps if step.name == "constant"]
    thresholds = _thresholds(function, _MIDPOINTS + marks)
    if thresholds is None:
        return None
    edges = _ranks(torch.tensor(thresholds))
    extremes = torch.tensor([*E2M1, torch.nan, torch.inf, -torch.inf, 2.0**24, -(2.0**24), 2.0**100, -(2.0**100)])
    samples = torch.cat([_ranks(edges), _ranks(edges - 1), extremes])
    alone = function(samples)
    if not torch.equal(alone[-6:], samples[-6:].sign() * 6):
        return None
    own, neighbours = torch.meshgrid(samples, samples, indexing="ij")
    for is_odd in (False, True):
        beside = function(own, neighbours, is_odd)
        if not torch.allclose(beside, alone[:, None].expand_as(beside), 0, 0, equal_nan=True):
            return None
    of_nan = alone[-7].item()
    return _Rounding(thresholds, of_nan) if of_nan != of_nan or of_nan in E2M1 else None


@functools.cache
def _even_thresholds(dtype: torch.dtype) -> tuple[float, ...] | None:
    return _thresholds(lambda x: OPERATIONS["nearest e2m1"](x.to(dtype).float()), _MIDPOINTS)


def _rounded(x: Formula, rounding: _Rounding) -> Formula:
    """Ties that go to the even code cost two additions, and any others a comparison for each level."""
    wide = cast(x, torch.float32)
    if rounding.thresholds == _even_thresholds(x.dtype):
        number = formula("nearest e2m1", wide)
    else:
        number = constant(_LEVELS[0], torch.float32)
        for threshold, level in zip(rounding.thresholds, _LEVELS[1:], strict=True):
            is_above = formula("ge", wide, constant(threshold, torch.float32), dtype=torch.bool)
            number = formula("where", is_above, constant(level, torch.float32), number)
    is_nan = formula("ne", wide, wide, dtype=torch.bool)
    return formula("where", is_nan, constant(rounding.of_nan, torch.float32), number)


@functools.lru_cache(1024)
def _decodes(result: Formula, byte: Formula) -> bool:
    codes = torch.arange(256)
    known = {byte: codes.to(byte.dtype)}
    halves = [evaluate([result], known, is_odd)[0].float() for is_odd in (False, True)]
    return all(map(torch.equal, halves, (torch.tensor(E2M1)[codes & 15], torch.tensor(E2M1)[codes >> 4])))


def _fp4(step: Formula, variables: tuple[Formula, ...], simplify: Callable[[Formula], Formula]) -> Formula | None:
    stand_ins = [formula("variable", dtype=one.dtype, detail=index) for index, one in enumerate(variables)]
    function = rewritten(step, dict(zip(variables, stand_ins, strict=True)))
    first = variables[0]
    if first.dtype == torch.uint8 and first.name == "load" and len(variables) == 1:
        if first.detail.place.unit(TERMS) != 2 or not _decodes(function, stand_ins[0]):
            return None
        return formula("e2m1", formula("codes", dtype=torch.uint8, detail=first.detail), dtype=torch.float32)
    if first.dtype not in _FLOATS:
        return None
    if len(variables) == 1:
        rounding = _rounding(function, stand_ins[0], stand_ins[0])
        return rounding and _rounded(simplify(first), rounding)
    for even, odd in ((0, 1), (1, 0)):
        if rounding := _rounding(function, stand_ins[even], stand_ins[odd]):
            return _rounded(joined([simplify(variables[even]), simplify(variables[odd])], TERMS), rounding)
    return None


def as_fp4(step: Formula, variables: tuple[Formula, ...], simplify: Callable[[Formula], Formula]) -> Formula | None:
    """Returns the step in the short form that a kernel computes, if it gives e2m1 numbers of its `variables`."""
    if step.dtype not in _FLOATS or not variables or step in variables or widens(step):
        return None
    try:
        with torch.device("cpu"):
            number = _fp4(step, variables, simplify)
    except (Irregular, RuntimeError):  # the two are no neighbours, or it divides an integer by zero
        return None
    return number and cast(formula("fp4", number), step.dtype)
