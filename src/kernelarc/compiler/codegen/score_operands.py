"""Biases and masks as Triton expressions, so that one which is a formula of positions is never written to memory."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.codegen.score_indices import VIEWS, Digit, Index, before_view, broadcast, written
from kernelarc.compiler.ir import argument, aten, has_fixed_sizes, is_number, is_tensor, operation, value
from kernelarc.compiler.patterns.products import DTYPES
from kernelarc.runtime.dispatch.tree import distinct_elements

_MOST_DEPTH = 11
_SMALL_INTEGER = 1 << 20  # sums of positions and numbers up to this are worked out in 32 bits
_TYPES = (*DTYPES, torch.bool, torch.int32, torch.int64)
_ARITHMETIC = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "rsub": "{1} - {0}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "to": "{0}",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LOGIC = {
    **dict.fromkeys(("__and__", "bitwise_and", "logical_and", "mul"), "{0} & {1}"),
    **dict.fromkeys(("__or__", "bitwise_or", "logical_or", "add"), "{0} | {1}"),
    **dict.fromkeys(("bitwise_not", "logical_not"), "~{0}"),
}
_CHOICES = {"where": "tl.where({0}, {1}, {2})", "masked_fill": "tl.where({1}, {2}, {0})"}
_ROUNDINGS = {torch.bfloat16: "as_bf16({})", torch.float16: "as_fp16({})"}
_FILLS = {"ones": 1, "zeros": 0, "full": None}


def literal(number: float, dtype: torch.dtype = torch.float32) -> str:
    """As that type holds it."""
    held = torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()
    return repr(held) if math.isfinite(held) else f'float("{held}")'


def rounded(text: str, dtype: torch.dtype) -> str:
    """Floating-point values are held in FP32."""
    return _ROUNDINGS.get(dtype, "{}").format(text)


def _size(node: Node) -> int:
    return distinct_elements(value(node)).numel()


def _looked_up(node: Node) -> tuple[Node, Node, int] | None:
    """Returns the table, the positions and the axis of a look-up."""
    if operation(node) == "embedding":
        return argument(node, "weight"), argument(node, "indices"), 0
    if node.target is aten.index.Tensor and sum(one is not None for one in argument(node, "indices")) == 1:
        axis, positions = next(pair for pair in enumerate(argument(node, "indices")) if pair[1] is not None)
        return (argument(node, "self"), positions, axis) if value(positions).dtype in _TYPES[-2:] else None
    return None


def _formula(node: Node) -> tuple[str, torch.dtype] | None:
    """Returns a pointwise call's formula, and the type to which it first converts its operands, but for conditions."""
    name = operation(node)
    dtype = value(node).dtype
    operands: list[Any] = [value(one) if isinstance(one, Node) else one for one in node.args]
    if node.kwargs or (name == "to" and node.target is not aten.to.dtype):
        return None
    if name in _COMPARISONS:
        return f"{{0}} {_COMPARISONS[name]} {{1}}", torch.result_type(*operands)
    if dtype == torch.bool:
        return (_LOGIC[name], dtype) if name in _LOGIC else None
    if name in ("clamp", "clamp_min") and not dtype.is_floating_point and len(operands) > 1:
        text = "{0}" if operands[1] is None else "tl.maximum({0}, {1})"
        return (text if len(operands) < 3 or operands[2] is None else f"tl.minimum({text}, {{2}})"), dtype
    if name in _CHOICES:
        return _CHOICES[name], dtype
    has_floats = any(isinstance(one, torch.Tensor) and one.is_floating_point() for one in operands)
    if name not in _ARITHMETIC or len(operands) > 2 or (has_floats and not dtype.is_floating_point):
        return None
    return ("{0}.to(tl.int64) * {1}" if name == "mul" and dtype == torch.int64 else _ARITHMETIC[name]), dtype


def _is_counted(node: Node) -> bool:
    """Whether it is `arange` over small integers, in a type that holds them."""
    if operation(node) != "arange" or value(node).itemsize < 4:
        return False
    bounds = (argument(node, "start") or 0, argument(node, "end"))
    return all(isinstance(bound, int) and abs(bound) < _SMALL_INTEGER for bound in bounds) and argument(
        node, "step"
    ) in (None, 1)


class Operands:
    """Collects the lines with which a score function fetches them. Its parameter `given` has the tensors."""

    def __init__(self, scores: int) -> None:
        self._scores = scores  # their number
        self._known: dict[tuple[Node, Index], str] = {}
        self._verdicts: dict[Node, bool] = {}
        self._count = 0
        self.lines: list[str] = []
        self.tensors: dict[Node, int] = {}  # those that it loads, each with its place before its strides
        self.computed: set[Node] = set()
        self.tiles = 0  # bytes that it loads for each score

    def forget(self) -> None:
        """For after a branch, whose names later lines cannot read."""
        self._known.clear()

    def _loaded_by(self, node: Node, depth: int) -> Iterator[Node]:
        if not self._is_computed(node, depth):
            yield node
        elif lookup := _looked_up(node):
            yield lookup[0]
            yield from self._loaded_by(lookup[1], depth + 1)
        else:
            for operand in node.all_input_nodes:
                yield from self._loaded_by(operand, depth + 1)

    def _can_compute(self, node: Node) -> bool:
        nodes = (node, *node.all_input_nodes)
        if not (operation(node) and has_fixed_sizes(node) and all(map(is_tensor, nodes))):
            return False
        if any(value(one).dtype not in _TYPES for one in nodes):
            return False
        return all(value(one).ndim or operation(one) in _FILLS for one in nodes)  # another may lie on the host

    def _is_computed(self, node: Node, depth: int) -> bool:
        """What is a formula of smaller tensors is computed for each score. Anything else is loaded."""
        if node not in self._verdicts:
            self._verdicts[node] = depth < _MOST_DEPTH and self._can_compute(node) and self._gains(node, depth)
        return self._verdicts[node]

    def _gains(self, node: Node, depth: int) -> bool:
        name = operation(node)
        if _is_counted(node) or (name in _FILLS and (name != "full" or is_number(argument(node, "fill_value")))):
            return True
        if name in VIEWS:
            return self._is_computed(node.all_input_nodes[0], depth + 1)
        if _looked_up(node):  # it is slow enough to be worth sharing among a batch
            return 2 * value(node).numel() > self._scores
        if not (name in ("triu", "tril") or _formula(node)):
            return False
        loaded = [one for operand in node.all_input_nodes for one in self._loaded_by(operand, depth + 1)]
        return all(_size(one) < value(node).numel() for one in loaded)

    def _assign(self, text: str) -> str:
        self._count += 1
        self.lines.append(f"x{self._count} = {text}")
        return f"x{self._count}"

    def _load(self, node: Node, index: Index, is_looked_up: bool = False) -> str:
        place = self.tensors.setdefault(node, sum(1 + value(one).ndim for one in self.tensors))
        terms = [f"{written(position)} * given[{place + 1 + axis}]" for axis, position in enumerate(index) if position]
        terms.sort(key=lambda term: bool(re.search(r"keys|x\d", term)))  # a row's start is then worked out once
        address = " + ".join([f"given[{place}]", *terms])
        if "keys" in address and "queries" in address:
            self.tiles += value(node).itemsize
        text = f"tl.load({address}, exists, 0)" if is_looked_up or "keys" in address else f"tl.load({address})"
        return f"{text}.to(tl.float32)" if value(node).is_floating_point() else text

    def _look_up(self, node: Node, index: Index) -> str:
        table, positions, axis = _looked_up(node) or (node, node, 0)
        end = axis + value(positions).ndim
        size = value(table).shape[axis]
        given = self.at(positions, index[axis:end])
        # A negative position counts from the end. The reference fails on one outside the table.
        row = self._assign(f"tl.where({given} < 0, {given} + {size}, {given})")
        row = self._assign(f"tl.minimum(tl.maximum({row}, 0), {size - 1}) + 0 * keys")
        return self._load(table, (*index[:axis], (Digit(row, size),), *index[end:]), is_looked_up=True)

    def converted(self, item: Any, index: Index, dtype: torch.dtype) -> str:
        """Returns an operand of a pointwise call at that call's index, as that type holds it."""
        if not isinstance(item, Node):
            if dtype.is_floating_point or dtype == torch.bool:
                return literal(item, dtype)
            return repr(int(item)) if abs(item) < _SMALL_INTEGER else f"tl.full((1, 1), {int(item)}, tl.int64)"
        text = self.at(item, broadcast(index, value(item).shape))
        own = value(item).dtype
        if own == dtype:
            return text
        if dtype == torch.bool:
            return f"({text} != 0)"
        if not dtype.is_floating_point:
            return f"{text}.to(tl.int32)" if own == torch.bool or dtype == torch.int32 else text
        return rounded(text if own.is_floating_point else f"{text}.to(tl.float32)", dtype)

    def _compute(self, node: Node, index: Index) -> str:
        name = operation(node)
        dtype = value(node).dtype
        kind = "tl.float32" if dtype.is_floating_point else "tl.int1" if dtype == torch.bool else "tl.int64"
        if name in VIEWS:
            return self.at(node.all_input_nodes[0], before_view(node, index))
        if name == "arange":
            counted = f"(tl.full((1, 1), {argument(node, 'start') or 0}, tl.int32) + {written(index[0])})"
            return f"{counted}.to(tl.float32)" if dtype.is_floating_point else counted
        if name in _FILLS:
            fill: Any = argument(node, "fill_value") if name == "full" else _FILLS[name]
            return f"tl.full((1, 1), {literal(fill, dtype) if dtype != torch.int64 else int(fill)}, {kind})"
        if name in ("triu", "tril"):
            lag = f"tl.full((1, 1), 0, tl.int32) + {written(index[-1])} - {written(index[-2])}"
            kept = self.at(node.all_input_nodes[0], index)
            side = ">=" if name == "triu" else "<="
            return f"tl.where({lag} {side} {argument(node, 'diagonal')}, {kept}, tl.zeros_like({kept}))"
        if _looked_up(node):
            return self._look_up(node, index)
        formula, common = _formula(node) or ("", dtype)
        condition = {"where": 0, "masked_fill": 1}.get(name)
        operands = []
        for place, item in enumerate(node.args):
            own = torch.bool if place == condition else common
            if is_number(item) and own.is_floating_point and name in _ARITHMETIC:  # a number is not rounded first
                own = torch.float32
            is_operand = isinstance(item, Node) or is_number(item)
            operands.append(self.converted(item, index, own) if is_operand else "")
        return rounded(formula.format(*operands), dtype) if name in _ARITHMETIC else formula.format(*operands)

    def at(self, node: Node, index: Index) -> str:
        """Returns the name of that element."""
        if (node, index) not in self._known:
            if self._is_computed(node, 0):
                self.computed.add(node)
                text = self._compute(node, index)
            else:
                text = self._load(node, index)
            self._known[node, index] = text if text.isidentifier() else self._assign(text)
        return self._known[node, index]
