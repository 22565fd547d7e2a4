"""Finds `activation(a @ b + bias) * (a @ up + up_bias) + residual` in 16 bits, or any part of it.

Casts to FP32 and back, and reshapes that keep the last axis, may lie anywhere in it.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.ir import (
    Program,
    argument,
    aten,
    has_fixed_sizes,
    is_tensor,
    operation,
    tensor_argument,
    value,
)
from kernelarc.compiler.patterns.products import Product, as_product
from kernelarc.kernels.gemm.hopper import MOST_PARTS, inner_axis

_Inside = frozenset[Node]
_Known = dict[Node, "Fused"]
_WIDENINGS = ({torch.bfloat16, torch.float32}, {torch.float16, torch.float32})


@dataclass(frozen=True)
class Linear:
    """Some columns of `a @ b + bias`."""

    product: Product
    bias: Node | None
    columns: range


@dataclass(frozen=True)
class Fused:
    last: Node
    inside: _Inside  # all the calls that it replaces
    first: Linear
    activation: str | None = None
    up: Linear | None = None
    residual: Node | None = None
    exceeds_fp16: bool = False  # its last step is in FP32, and may give more than the kernel's FP16 holds

    @property
    def is_bare(self) -> bool:
        return self.activation is None and self.up is None and self.residual is None


def _keeps_numbers(node: Node) -> bool:
    if not (operation(node) and node.args and is_tensor(node.args[0]) and is_tensor(node)):
        return False
    before = value(tensor_argument(node, 0))
    after = value(node)
    is_view = operation(node) in ("reshape", "flatten", "contiguous") and before.shape[-1:] == after.shape[-1:]
    return is_view or (node.target is aten.to.dtype and {before.dtype, after.dtype} in _WIDENINGS)


def _pairs(node: Node, target: Any) -> list[tuple[Node, Node]]:
    """Both orders of a sum's or product's operands, if the first has the result's shape."""
    if node.target is not target or node.kwargs or len(node.args) != 2 or not all(map(is_tensor, node.args)):
        return []
    one = tensor_argument(node, 0)
    other = tensor_argument(node, 1)
    return [pair for pair in ((one, other), (other, one)) if value(pair[0]).shape == value(node).shape]


def _columns(node: Node) -> tuple[Node, slice, _Inside] | None:
    """If `node` is a run of the last axis of another."""
    if node.target is aten.slice.Tensor and argument(node, "dim") in (-1, value(node).ndim - 1):
        run = slice(argument(node, "start"), argument(node, "end"))
        return (tensor_argument(node, 0), run, frozenset()) if argument(node, "step") == 1 else None
    if node.target is operator.getitem and operation(node.args[0]) in ("chunk", "split", "split_with_sizes"):
        cut = tensor_argument(node, 0)
        index = int(str(node.args[1]))
        if argument(cut, "dim") in (-1, value(node).ndim - 1):
            start = sum(piece.shape[-1] for piece in value(cut)[:index])
            return tensor_argument(cut, 0), slice(start, start + value(node).shape[-1]), frozenset({cut})
    return None


def _readings_of(node: Node, known: _Known) -> Iterator[Fused]:
    """What `node` computes, given what the nodes before it do."""
    if (product := as_product(node)) and value(node).itemsize == 2:
        bare = Fused(node, frozenset(), Linear(product, None, range(product.sizes[1])))
        yield from [bare] if product.addend is None else _sums(bare, product.addend, node)
    for term, addend in _pairs(node, aten.add.Tensor):
        if term in known and _is_closed(known[term], node):
            yield from _sums(known[term], addend, node)
    for gate, factor in _pairs(node, aten.mul.Tensor):
        if gate in known and value(gate).shape == value(factor).shape:
            yield from _products(known[gate], factor, known)
    if (cut := _columns(node)) and (whole := known.get(cut[0])) and whole.is_bare and value(node).numel():
        first = replace(whole.first, columns=whole.first.columns[cut[1]])
        yield replace(whole, first=first, inside=whole.inside | cut[2])
    if inner := known.get(next(iter(node.all_input_nodes), node)):
        if _keeps_numbers(node) and value(node).dtype in (value(inner.first.product.node).dtype, torch.float32):
            yield replace(inner, exceeds_fp16=inner.exceeds_fp16 and value(node).dtype == torch.float32)
        elif operation(node) in ("relu", "gelu", "silu") and inner.is_bare and not inner.exceeds_fp16:
            yield replace(
                inner, activation=operation(node) + ("_tanh" if argument(node, "approximate") == "tanh" else "")
            )


def _sums(inner: Fused, addend: Node, total: Node) -> Iterator[Fused]:
    first = inner.first
    shape = value(total).shape
    if addend.target is aten.to.dtype and value(addend).dtype == torch.float32:
        addend = tensor_argument(addend, 0)
    if value(addend).dtype != value(first.product.node).dtype or addend in inner.inside:
        return
    is_linear = inner.activation is None and inner.up is None and len(first.columns) == first.product.sizes[1]
    # The kernel rounds each step. In FP16 one could overflow that the reference keeps in FP32, and then brings back.
    is_wider = value(addend).dtype == torch.float16 and value(total).dtype == torch.float32
    if is_linear and first.bias is None and value(addend).shape == shape[-1:]:
        yield replace(inner, first=replace(first, bias=addend), exceeds_fp16=is_wider)
    elif inner.residual is None and value(addend).shape == shape and not inner.exceeds_fp16:
        yield replace(inner, residual=addend)


def _products(gate: Fused, factor: Node, known: _Known) -> Iterator[Fused]:
    if gate.up or gate.residual or gate.exceeds_fp16:
        return
    is_sigmoid = operation(factor) == "sigmoid"
    if not (other := known.get(tensor_argument(factor, 0) if is_sigmoid else factor)) or not other.is_bare:
        return
    if other.exceeds_fp16:
        return
    dtypes = value(gate.last).dtype, value(factor).dtype
    if is_sigmoid and gate.is_bare and other.first == gate.first:
        yield replace(gate, activation="silu", inside=gate.inside | other.inside | {factor})
    elif not is_sigmoid and other.first != gate.first and other.first.product.a is gate.first.product.a:
        is_wider = value(gate.first.product.node).dtype == torch.float16 and torch.float32 in dtypes
        yield replace(gate, up=other.first, inside=gate.inside | other.inside, exceeds_fp16=is_wider)


def _is_closed(found: Fused, *users: Node) -> bool:
    """Nothing else needs what the kernel never stores."""
    stored = set() if users else {found.last}
    return all(found.inside.union(users).issuperset(node.users) for node in found.inside - stored)


def _is_usable(found: Fused) -> bool:
    linears = [linear for linear in (found.first, found.up) if linear]
    operands = [found.residual, *(linear.bias for linear in linears)]
    return (
        value(found.last).dtype == value(found.first.product.node).dtype
        and _is_closed(found)
        and found.inside.isdisjoint(operands)
    )


def readings(program: Program) -> _Known:
    known: _Known = {}
    for node in filter(is_tensor, program.nodes):
        if has_fixed_sizes(node) and (reading := next(_readings_of(node, known), None)):
            known[node] = replace(reading, last=node, inside=reading.inside | {node})
    return known


def find_fused(program: Program) -> list[Fused]:
    """The last comes first. No two share a call."""
    found: list[Fused] = []
    taken: set[Node] = set()
    for fused in reversed(readings(program).values()):
        if fused.last not in taken and _is_usable(fused):
            found.append(fused)
            taken |= fused.inside
    return found


def find_groups(program: Program) -> list[list[Fused]]:
    """Projections of one input run together, where the first of them did. The last group comes first."""
    groups: list[list[Fused]] = []
    unfilled: dict[Any, list[Fused]] = {}
    for fused in reversed(find_fused(program)):
        product = fused.first.product
        bias = fused.first.bias
        is_given = product.has_given_weight and (bias is None or bias.op == "placeholder")
        key = (product.a, inner_axis(product.b_value, 0)) if fused.is_bare and is_given else fused.last
        if key not in unfilled or len(unfilled[key]) == MOST_PARTS:
            unfilled[key] = []
            groups.append(unfilled[key])
        unfilled[key].append(fused)
    return groups[::-1]
