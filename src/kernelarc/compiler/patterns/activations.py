"""Knows an activation by its values, however it is spelt.

A 16-bit type has few enough numbers to try them all. So `x * torch.sigmoid(1.702 * x)` is "quick_gelu", and GPT-2's
formula of eight calls is "gelu_tanh", without a pattern for either.
"""

import functools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from kernelarc.compiler.ir import aten, operation, value
from kernelarc.kernels.gemm.hopper import ACTIVATIONS

ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "pow", "square", "reciprocal", "to"}
CURVES = {"exp", "erf", "tanh", "sigmoid", "gelu", "silu", "hardsigmoid", "hardswish"}
CURVES |= {"relu", "relu6", "hardtanh", "clamp", "clamp_min"}
CASTS = ("to", "_to_copy", "reshape", "clone")  # to a formula, a copy or a view is a cast that changes nothing
_MOST_CALLS = 12
_PRECISION = 2e-7  # to which people write constants


class _Earlier(NamedTuple):
    """An argument that is the result of an earlier call. The formula's inputs come first."""

    position: int


class _Call(NamedTuple):
    target: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


Formula = tuple[_Call, ...]


def activations_ending_at(node: Node, among: Collection[Node], dtype: torch.dtype) -> Iterator[tuple[Node, str]]:
    """Yields each value `among` these of which `node` is an activation, and its name. `dtype` is the product's."""
    calls: list[Node] = []
    inputs = {node}
    while len(calls) < _MOST_CALLS:
        latest = max(inputs)
        name = operation(latest)
        if not (name in ARITHMETIC or name in CURVES) or not all(one in among for one in latest.all_input_nodes):
            return
        calls.insert(0, latest)
        inputs = inputs - {latest} | set(latest.all_input_nodes)
        if len(inputs) == 1 and not CURVES.isdisjoint(map(operation, calls)):
            [source] = inputs
            if found := _name_of(formula_of([source], calls), dtype, value(source).dtype):
                yield source, found


def formula_of(sources: list[Node], calls: list[Node]) -> Formula:
    """It has no names and no sizes, so all layers of a model share one answer."""
    earlier = {node: _Earlier(position) for position, node in enumerate([*sources, *calls])}

    def plain(item: Any) -> Any:
        return earlier[item] if isinstance(item, Node) else item

    def call_of(node: Node) -> _Call:
        if operation(node) in CASTS:
            return _Call(aten.to.dtype, (plain(node.args[0]), value(node).dtype), ())
        keywords = tuple((key, plain(item)) for key, item in node.kwargs.items())
        return _Call(node.target, tuple(map(plain, node.args)), keywords)

    return tuple(map(call_of, calls))


def evaluated(formula: Formula, x: Tensor, *others: Tensor) -> Tensor:
    """In FP64, casts do nothing."""
    results = [x, *others]

    def given(item: Any) -> Any:
        return results[item.position] if isinstance(item, _Earlier) else item

    for target, args, kwargs in formula:
        if target is aten.to.dtype and x.dtype == torch.float64:
            results.append(given(args[0]))
        else:
            results.append(target(*map(given, args), **{key: given(item) for key, item in kwargs}))
    return results[-1]


@functools.cache
def numbers(dtype: torch.dtype) -> Tensor:
    """All of a 16-bit type, in FP64. For FP32, those of both, which span its range."""
    if dtype.itemsize > 2:
        return torch.cat([numbers(torch.float16), numbers(torch.bfloat16)])
    return torch.arange(-(1 << 15), 1 << 15, device="cpu").to(torch.int16).view(dtype).double()


@functools.cache
def _values(name: str, dtype: torch.dtype) -> Tensor:
    return ACTIVATIONS[name](numbers(dtype))


def _are_near(found: Tensor, expected: Tensor, limit: Tensor) -> Tensor:
    return ((found - expected).abs() <= limit) | (found == expected) | (found.isnan() & expected.isnan())


def agree(found: Tensor, expected: Tensor, scale: Tensor) -> bool:
    return bool(_are_near(found, expected, _PRECISION * scale).all())


def survives_rounding(rounded: Tensor, exact: Tensor, scale: Tensor, dtype: torch.dtype) -> bool:
    """A reference's own roundings may make another function of a formula, as when a step underflows."""
    limits = torch.finfo(dtype)
    return bool((_are_near(rounded.double(), exact, 4 * limits.eps * scale + limits.tiny) | ~rounded.isfinite()).all())


@functools.lru_cache(1024)
def _name_of(formula: Formula, dtype: torch.dtype, input_dtype: torch.dtype) -> str | None:
    x = numbers(dtype)
    exact = evaluated(formula, x)
    scale = (exact.abs() + x.abs().clamp(max=4)).nan_to_num(0, 0, 0)
    names = (name for name in filter(None, ACTIVATIONS) if agree(exact, _values(name, dtype), scale))
    name = next(names, None)
    return name if name and survives_rounding(evaluated(formula, x.to(input_dtype)), exact, scale, dtype) else None
