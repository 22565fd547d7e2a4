"""One call of every segment as one call on all rows, for the operators that treat each row alone."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.rules import ALONG_AXES, ON_LAST_AXES, POINTWISE
from kernelarc.compiler.frontend.expert_loops.tape import COPIES, EXPANSIONS, RESHAPES, NotALoop, called, items_in
from kernelarc.compiler.frontend.segment_loops.tape import TURNS, Count, Step, Value, number_in

LAYOUTS = (*COPIES, *RESHAPES, *TURNS)
CONTRACTIONS = ("matmul", "mm", "bmm", "einsum")
_ALONG_AXES = {*ALONG_AXES, "flip", "roll", "logsumexp", "std", "norm", "concat"} - {"gather"}
_ANY_AXIS = (*TURNS, "stack", "repeat", "tile")  # the result's shape has shown that the rows stay whole


class Labels(NamedTuple):
    """The axes of a product, as in `einsum`."""

    left: list[str]
    right: list[str]
    result: list[str]


def labels_of(step: Step) -> Labels:
    ranks = [value.like.ndim for value in (*step.operands, *step.results)]
    if len(ranks) != 3 or min(ranks) < (1 if step.name == "einsum" else 2):
        raise NotALoop(f"its {step.name} is no product of two matrices")
    equation = step.arguments.get("equation", "...ij,...jk->...ik").replace(" ", "")
    terms = equation.replace("->", ",").split(",")
    if len(terms) != 3:
        raise NotALoop("its einsum does not name its result")

    def spelled_out(term: str, rank: int) -> list[str]:
        before, _, after = term.partition("...")
        return [*before, *map(str, range(rank - len(before + after), 0, -1)), *after]

    labels = Labels(*map(spelled_out, terms, ranks))
    if any(len(set(axes)) < len(axes) for axes in labels):
        raise NotALoop("its einsum takes a diagonal")
    return labels


def keeps_its_rows(source: Value, result: Value) -> bool:
    """Whether a reshape moves no number across a ragged axis."""

    def elements_before(value: Value) -> list[int]:
        sizes = [1 if axis in value.axes else size for axis, size in enumerate(value.like.shape)]
        return [math.prod(sizes[:axis]) for axis in value.axes]

    return elements_before(source) == elements_before(result) and [*source.axes.values()] == [*result.axes.values()]


def is_idle_dropout(step: Step) -> bool:
    return step.name == "dropout" and not (step.arguments["train"] and step.arguments["p"])


def _treats_rows_alone(step: Step) -> bool:
    """The recorder has checked that each result has a ragged axis, and no axis of another made-up size."""
    name = step.name
    source = step.operands[0]
    if name in POINTWISE or name in _ANY_AXIS or is_idle_dropout(step) or torch.Tag.pointwise in step.operator.tags:
        return True
    if name in CONTRACTIONS:
        labels = labels_of(step)
        pairs = zip((*step.operands, *step.results), labels, strict=True)
        return len({axes[axis] for value, axes in pairs for axis in value.axes}) == 1
    if name in ON_LAST_AXES or name == "linear":
        return not any(operand.axes for operand in step.operands[1:])
    if name in _ALONG_AXES:
        along = step.arguments.get("dim", step.arguments.get("dims"))
        axes = [along] if isinstance(along, int) else along or []
        return bool(axes and source.axes) and all(axis % source.like.ndim not in source.axes for axis in axes)
    return False


def on_all_rows(step: Step, arguments: dict[str, Any]) -> list[Tensor]:
    """`arguments` hold each segment's tensor as the whole one."""
    result = step.results[0]
    if step.name in RESHAPES and keeps_its_rows(step.operands[0], result):
        return [arguments["self"].reshape(result.shape)]
    if step.name in EXPANSIONS:
        return [arguments["self"].expand(result.shape)]
    if step.name == "full" and not isinstance(arguments["fill_value"], Count):
        return called(step.operator, arguments | {"size": result.shape})
    if any(isinstance(item, Count) for item in items_in(arguments)):
        raise NotALoop("it computes with a length")
    if not (step.operands and _treats_rows_alone(step)):
        raise NotALoop(f"its {step.name} mixes the rows of a segment")
    return called(step.operator, arguments)


def keeps_its_filling(step: Step) -> bool:
    """Whether rows of zeros stay so, and those of `-inf` too."""
    factor = number_in(step.arguments.get("other")) if step.name in ("mul", "div") else None
    is_scaling = factor is not None and 0 < factor < math.inf
    is_floating = step.results[0].like.is_floating_point() and step.results[0].like.itemsize > 1
    return (step.name in LAYOUTS or is_scaling) and is_floating
