"""Keeps an output that the loss ignores from spoiling the other outputs' gradients.

AOTAutograd gives such an output a gradient of zeros. Zero times an infinite derivative is NaN, where eager code would
not have run that step at all.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelarc.runtime.autograd_graph import Step, before, dependents
from kernelarc.runtime.torch_compat.core import saved_operand

_SINGULAR_AT_ZERO = {"Sqrt", "Rsqrt", "Log", "Log2", "Log10", "Reciprocal", "Pow"}
_SINGULAR = {"Exp", "Exp2", "Expm1", "Sinh", "Cosh", "Tan", "Log1P", "Logit", "Xlogy", "SpecialEntr", "Logsumexp"}
_SINGULAR |= {"Acos", "Asin", "Acosh", "Atanh", "Atan2", "Erfinv", "Lgamma", "Digamma", "Hypot", "Std", "StdMean"}
_KEEPING_VALUES = {"Expand", "View", "Unsqueeze", "ToCopy", "Sqrt", "Clone"}


def _operation(step: Step) -> str:
    return str(step.name()).partition("Backward")[0]


def _is_kept_from_zero(step: Step) -> bool:
    """Whether its result looks so, as it does if an epsilon was added."""
    while step and _operation(step) in _KEEPING_VALUES:
        step = step.next_functions[0][0]
    if step and _operation(step) == "Add":
        return step.next_functions[-1][0] is None or len(step.next_functions) == 1
    return bool(step) and _operation(step) in ("Clamp", "ClampMin")


def _is_singular(step: Step) -> bool:
    """Whether its value or its derivative can be infinite where its operands are ordinary numbers."""
    operation = _operation(step)
    operands = [operand for operand, _ in step.next_functions]
    if operation == "Div":
        divisor = saved_operand(step, "other")
        is_a_number = not isinstance(divisor, Tensor) or (divisor.ndim == 0 and operands[-1] is None)
        return not (is_a_number or _is_kept_from_zero(operands[-1]))
    exponent = saved_operand(step, "exponent") if operation == "Pow" else None
    if isinstance(exponent, int | float) and exponent >= 1 and exponent % 1 == 0:
        return False
    if operation in _SINGULAR_AT_ZERO:
        return not _is_kept_from_zero(operands[0])
    return operation in _SINGULAR or (operation.startswith("Linalg") and operation != "LinalgVectorNorm")


def steps_at_risk(outputs: Sequence[Any]) -> list[Step]:
    """Returns the steps from a singular one on, if only some outputs depend on that and others share its sources."""
    reached = dependents(outputs)
    sharing: dict[Step, int] = {}  # the outputs that depend on anything that the step depends on
    at_risk: dict[Step, None] = {}
    for step in reversed(reached):
        sharing[step] = functools.reduce(int.__or__, map(sharing.__getitem__, before(step)), reached[step])
        if sharing[step] != reached[step] and (any(map(at_risk.__contains__, before(step))) or _is_singular(step)):
            at_risk[step] = None
    return list(at_risk)


def _zeros_for_zeros(made: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> tuple[Any, ...] | None:
    nonzero = [(gradient != 0).any() for gradient in given if gradient is not None]
    if not nonzero:
        return None
    is_used = functools.reduce(torch.logical_or, nonzero)
    return tuple(gradient if gradient is None else torch.where(is_used, gradient, 0) for gradient in made)


def guard_outputs(*outputs: Any) -> tuple[Any, ...]:
    """Call it at the end of a forward pass that is being traced. A step at risk then turns zeros into zeros."""
    for step in steps_at_risk(outputs):
        step.register_hook(_zeros_for_zeros)
    return outputs
