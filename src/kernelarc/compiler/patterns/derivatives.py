"""Knows the backward pass of an activation, or of a gated one, however it is spelt.

The calls' structure shows that a result is proportional to the gradient, and to a gate's other half. What is left is
a function of one 16-bit number, and is known by its values, as in activations.py.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.ir import is_tensor, operation, tensor_argument, value
from kernelarc.compiler.patterns.activations import (
    ARITHMETIC,
    CASTS,
    CURVES,
    Formula,
    agree,
    evaluated,
    formula_of,
    numbers,
    survives_rounding,
)
from kernelarc.compiler.patterns.products import DTYPES
from kernelarc.compiler.patterns.summed_products import keeps_rows, stays_on_its_device
from kernelarc.kernels.gemm.backward import SMOOTH, slope
from kernelarc.kernels.gemm.hopper import ACTIVATIONS

_BACKWARD = {"gelu_backward", "silu_backward", "tanh_backward", "sigmoid_backward"}  # linear in their first operand
_STEPS = {*ARITHMETIC, *CURVES, *CASTS, *_BACKWARD}
_MOST_CALLS = 64


class Derivative(NamedTuple):
    """The forward pass was `activation(saved[0])`, or that times `saved[1]`."""

    activation: str
    saved: tuple[Node, ...]
    results: tuple[Node, ...]  # the gradient of each


def _is_step(node: Node) -> bool:
    """Whether it works on each element by itself, with no operand that broadcasts."""
    if operation(node) not in _STEPS or not is_tensor(node) or value(node).dtype not in DTYPES:
        return False
    if operation(node) == "reshape":
        return keeps_rows(node)
    if operation(node) in CASTS and not stays_on_its_device(node):
        return False
    shape = value(node).shape
    return all(
        is_tensor(one) and value(one).dtype in DTYPES and value(one).ndim == len(shape) and value(one).shape == shape
        for one in node.all_input_nodes
    )


def _behind(nodes: Sequence[Node], gradient: Node) -> tuple[list[Node], list[Node]]:
    """Returns the steps that lead to these nodes, and the tensors other than `gradient` from which those start."""
    seen = {gradient}
    steps: list[Node] = []
    sources: list[Node] = []
    waiting = list(nodes)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            # A half that was computed in FP32, and then rounded, is read as it was rounded.
            if len(steps) < _MOST_CALLS and _is_step(node) and not _rounds_a_source(node):
                steps.append(node)
                waiting += filter(is_tensor, node.all_input_nodes)
            else:
                sources.append(node)
    return sorted(steps), sorted(sources)


def _rounds_a_source(node: Node) -> bool:
    operand = node.all_input_nodes[0]
    return value(node).itemsize < value(operand).itemsize and not _is_step(operand)


def _ends(gradient: Node) -> list[Node]:
    """Returns what other calls need of the steps that follow from `gradient`, from before any last reshapes."""
    inside = {gradient}
    waiting = set(gradient.users)
    while waiting and len(inside) < _MOST_CALLS:
        waiting.remove(node := min(waiting))
        if _is_step(node):
            inside.add(node)
            waiting.update(node.users)
    ends = set()
    for node in inside:
        if not inside.issuperset(node.users):
            while node is not gradient and keeps_rows(node):
                node = tensor_argument(node, 0)
            ends.add(node)
    return sorted(ends)


def _degree(result: Node, steps: Sequence[Node], source: Node) -> int | None:
    """Returns the power of `source` to which the result is proportional, if there is one."""
    degrees = {source: 1}
    for step in steps:
        name = operation(step)
        first, *rest = (degrees.get(one, 0) if isinstance(one, Node) else 0 for one in step.args)
        if name == "mul":
            degrees[step] = first + rest[0]
        elif name in ("add", "sub", "rsub"):
            if first != rest[0]:
                return None
            degrees[step] = first
        elif name in (*CASTS, *_BACKWARD, "neg", "div") and not any(rest) and "rounding_mode" not in step.kwargs:
            degrees[step] = first
        elif any(degrees.get(one) for one in step.all_input_nodes):
            return None
    return degrees.get(result, 0)


@functools.lru_cache(1024)
def _name_of(formula: Formula, dtype: torch.dtype, inputs: int, is_slope: bool) -> str | None:
    """Returns the activation that a formula gives, or whose slope, if all its inputs but the first are one."""
    x = numbers(dtype)
    x = x[x.isfinite()]
    ones = [torch.ones_like(x)] * (inputs - 1)
    exact = evaluated(formula, x, *ones)
    scale = torch.ones_like(x) if is_slope else exact.abs() + x.abs().clamp(max=4)
    is_finite = exact.isfinite()
    for name in SMOOTH:
        expected = slope(name, x) if is_slope else ACTIVATIONS[name](x)
        if is_finite[x.abs() < 64].all() and agree(exact[is_finite], expected[is_finite], scale[is_finite]):
            rounded = evaluated(formula, *(one.to(dtype) for one in (x, *ones)))
            return name if survives_rounding(rounded, exact, scale, dtype) else None
    return None


def _activation(result: Node, gradient: Node, saved: Sequence[Node], is_slope: bool) -> str | None:
    """The first half's gradient has the slope and the second half as factors. The second's has the activation."""
    steps, _ = _behind([result], gradient)
    degrees = [_degree(result, steps, factor) for factor in (gradient, *saved[1:])]
    if degrees != [1, int(is_slope)][: len(saved)]:
        return None
    inputs = [*saved, gradient]
    return _name_of(formula_of(inputs, steps), value(gradient).dtype, len(inputs), is_slope)


def derivative_after(gradient: Node) -> Derivative | None:
    """Returns None unless such a backward pass is all that reads `gradient`."""
    ends = _ends(gradient)
    _, sources = _behind(ends, gradient)
    if gradient in ends or not 1 <= len(ends) == len(sources) <= 2 or sources[-1] > ends[0]:
        return None
    if any(value(node).dtype != value(gradient).dtype for node in (*ends, *sources)):
        return None
    for saved, results in itertools.product(itertools.permutations(sources), itertools.permutations(ends)):
        names = {_activation(result, gradient, saved, is_slope=not place) for place, result in enumerate(results)}
        if len(names) == 1 and (name := names.pop()):
            return Derivative(name, saved, results)
    return None
