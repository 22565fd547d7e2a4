"""An epilogue in the fixed order of stages that libraries and the CUDA kernels have.

    y = a @ b + bias
    y = batch_norm(y) * factor * scale + shift
    y = activation(y) * (a @ up + up_bias) + residual

Each stage is optional, and the residual may come before the activation. Casts to FP32 and back, and views, may lie
anywhere between them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from kernelarc.compiler.ir import aten, is_number, is_symbolic, is_tensor, operation, tensor_argument, value
from kernelarc.compiler.patterns.activations import activations_ending_at
from kernelarc.compiler.patterns.products import Product, is_given
from kernelarc.compiler.patterns.steps import RESHAPES, Axes, Extra, broadcast, cut_columns, is_norm, per_column

_LARGEST_FACTOR = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Linear:
    """Some columns of `a @ b + bias`."""

    product: Product
    bias: Extra | None
    columns: range

    @property
    def is_whole(self) -> bool:
        return len(self.columns) == value(self.product.node).shape[self.product.axis]


@dataclass(frozen=True)
class Stages:
    first: Linear
    norm: Node | None = None  # a call of `batch_norm`
    factor: float | None = None
    scale: Extra | None = None  # for each column, as is the shift
    shift: Extra | None = None
    activation: str | None = None
    up: Linear | None = None
    residual: Extra | None = None
    residual_first: bool = False  # it comes before the activation
    exceeds_fp16: bool = False  # its last step is in FP32, and may give more than a kernel's FP16 holds

    @property
    def dtype(self) -> torch.dtype:
        return value(self.first.product.node).dtype

    @property
    def linears(self) -> list[Linear]:
        return [self.first, self.up] if self.up else [self.first]

    def has_only(self, *names: str) -> bool:
        """Whether it has no stages but these and the bias."""
        stages = ("norm", "factor", "scale", "shift", "activation", "up", "residual")
        return all(getattr(self, name) is None for name in stages if name not in names)


def stages_of_product(product: Product, axes: Axes) -> Stages | None:
    width = value(product.node).shape[product.axis]
    if is_symbolic(width):
        return None
    bare = Stages(Linear(product, None, range(width)))
    if product.addend is None:
        return bare
    return next(_sums(bare, addend_of(product, axes), product.node), None)


def addend_of(product: Product, axes: Axes) -> Extra:
    assert product.addend
    return broadcast(product.addend, axes) if product.axis == -1 else per_column(product.addend, axes)


def stages_of_step(node: Node, known: dict[Node, Stages], inside: dict[Node, Axes]) -> Stages | None:
    """Returns what `node` computes, given what the calls before it do. `inside` has all of them, and `node`."""
    found = next(_readings(node, known, inside), None)
    if found is None or value(node).dtype not in (found.dtype, torch.float32):
        return None
    return found if value(node).dtype == torch.float32 else replace(found, exceeds_fp16=False)


def _readings(node: Node, known: dict[Node, Stages], inside: dict[Node, Axes]) -> Iterator[Stages]:
    if not is_tensor(node):
        return
    if cut := cut_columns(node):
        whole = known.get(cut[0])
        if whole and whole.has_only() and (columns := whole.first.columns[cut[1]]):
            yield replace(whole, first=replace(whole.first, columns=columns))
        return
    source = known.get(node.args[0]) if is_tensor(node.args[0]) else None  # type: ignore[arg-type]
    if operation(node) in (*RESHAPES, "permute", "to"):
        if source:
            yield source
        return
    if is_norm(node):
        if source and source.has_only() and source.first.is_whole and not source.exceeds_fp16:
            yield _rounded(replace(source, norm=node), node)
        return
    dtype = next(iter(known.values())).dtype if known else value(node).dtype
    for before, name in activations_ending_at(node, inside, dtype):
        inner = known.get(before)
        if inner and inner.has_only("norm", "factor", "scale", "shift", "residual") and not inner.exceeds_fp16:
            yield replace(inner, activation=name, residual_first=inner.residual is not None)
    yield from _arithmetic(node, known, inside)


def _arithmetic(node: Node, known: dict[Node, Stages], inside: dict[Node, Axes]) -> Iterator[Stages]:
    if node.kwargs or len(node.args) != 2:
        return
    name = operation(node)
    one, other = node.args
    for own, operand in [(one, other)] if name == "div" else [(one, other), (other, one)]:
        inner = known.get(own) if isinstance(own, Node) else None
        if not inner or inner.exceeds_fp16:
            continue
        if name in ("mul", "div") and is_number(operand):
            yield from _multiples(inner, float(operand), node)  # type: ignore[arg-type]
        elif not (isinstance(operand, Node) and is_tensor(operand)):
            continue
        elif operand in inside:
            if name == "mul" and operand in known:
                yield from _gates(inner, known[operand], node)
        elif name == "add":
            yield from _sums(inner, broadcast(_narrow(operand, inner.dtype), inside[node]), node)
        elif name == "mul":
            scale = broadcast(_narrow(operand, inner.dtype), inside[node])
            if inner.has_only("norm", "factor") and _is_vector(inner, scale):
                yield _rounded(replace(inner, scale=scale), node)


def _narrow(operand: Node, dtype: torch.dtype) -> Node:
    """A kernel reads it from before it is widened."""
    is_widened = operand.target is aten.to.dtype and value(operand).dtype == torch.float32
    return tensor_argument(operand, 0) if is_widened and value(tensor_argument(operand, 0)).dtype == dtype else operand


def _rounded(stages: Stages, node: Node) -> Stages:
    """A kernel rounds each stage. In FP16 one could overflow that the reference keeps in FP32, and then brings back."""
    return replace(stages, exceeds_fp16=stages.dtype == torch.float16 and value(node).dtype == torch.float32)


def _is_vector(inner: Stages, extra: Extra) -> bool:
    is_wide = extra.shape[extra.axes.columns] == len(inner.first.columns)
    return value(extra.node).dtype == inner.dtype and extra.is_per_column and is_wide and inner.first.is_whole


def _is_one_row(node: Node) -> bool:
    rows = value(node).shape[:-1]
    return not is_symbolic(rows) and math.prod(rows) == 1


def _sums(inner: Stages, addend: Extra, total: Node) -> Iterator[Stages]:
    has_all_axes = value(addend.node).ndim == value(total).ndim
    is_computed_row = has_all_axes and not is_given(addend.node) and _is_one_row(total)
    # A single row's residual has the shape of a bias, but is added after the product has been rounded.
    is_vector = _is_vector(inner, addend) and not (is_computed_row and inner.residual is None)
    # A bias goes in before the residual, so one that comes after it must not be in FP32.
    may_come_first = inner.residual is None or value(total).dtype == inner.dtype or inner.dtype == torch.bfloat16
    if is_vector and inner.first.bias is None and inner.has_only("residual") and may_come_first:
        yield _rounded(replace(inner, first=replace(inner.first, bias=addend)), total)
    elif is_vector and not inner.has_only() and inner.has_only("norm", "factor", "scale"):
        yield _rounded(replace(inner, shift=addend), total)
    elif inner.residual is None and value(addend.node).dtype == inner.dtype and addend.shape == value(total).shape:
        yield _rounded(replace(inner, residual=addend), total)


def _multiples(inner: Stages, number: float, node: Node) -> Iterator[Stages]:
    if inner.has_only("norm") and 1 / _LARGEST_FACTOR < abs(number) < _LARGEST_FACTOR:
        yield _rounded(replace(inner, factor=1 / number if operation(node) == "div" else number), node)


def _gates(gate: Stages, other: Stages, node: Node) -> Iterator[Stages]:
    is_pair = gate.first != other.first and gate.has_only("activation") and other.has_only()
    if is_pair and not other.exceeds_fp16:
        yield _rounded(replace(gate, up=other.first), node)
