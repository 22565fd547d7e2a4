"""Reads a product's operand as small numbers times their scales, however the reference has spelt that."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.codegen.rule import is_writable
from kernelarc.compiler.ir import operation, value
from kernelarc.compiler.patterns.formula_reader import Reader
from kernelarc.compiler.patterns.formulas import (
    FP8,
    Formula,
    cast,
    constant,
    formula,
    in_order,
    joined,
    load,
    product_of,
    shared_by,
    widens,
)
from kernelarc.compiler.patterns.fp4_numbers import as_fp4, variables_of
from kernelarc.compiler.patterns.places import MEMBERS, ROWS, TERMS, Irregular, Place, whole
from kernelarc.compiler.patterns.products import Product
from kernelarc.kernels.quantised.quantiser import MOST_ELEMENTS

_BF16_BITS = 8
# The significant bits of a type whose range lies within that of BF16.
_BITS = {torch.float8_e8m0fnu: 1, torch.float8_e5m2: 3, torch.float8_e4m3fn: 4, torch.bfloat16: _BF16_BITS}
_ANY_BITS = 24


def simplified(reader: Reader, node: Node, place: Place) -> Formula:
    """Returns the elements at a place as a formula that one pass can compute. The rest is left to the graph."""
    result = reader.read(node, place)
    variables = variables_of(result)
    blocks = [step.detail for step in variables if step.name == "largest"]
    smallest = dict(sorted(blocks, key=lambda block: -(block[1] or math.inf)))  # a pass has one size of block
    if smallest.get(ROWS, 1) * (smallest.get(TERMS, 1) or place.extents[TERMS]) > MOST_ELEMENTS:
        del smallest[ROWS]

    def computed(step: Formula) -> Formula:
        if number := as_fp4(step, variables[step], simplify):
            return number
        if step.name == "each":
            return joined(list(map(simplify, step.operands)), MEMBERS)
        if not is_writable(step) or (step.name == "largest" and step.detail not in smallest.items()):
            raise Irregular
        return formula(step.name, *map(simplify, step.operands), dtype=step.dtype, detail=step.detail)

    @functools.cache
    def simplify(step: Formula) -> Formula:
        try:
            return computed(step)
        except Irregular:
            if step not in reader.origins or not step.operands:
                raise
            return load(*reader.origins[step])

    try:
        return simplify(result)
    except Irregular:
        return load(node, place)


def places_of(product: Product) -> tuple[Place, Place]:
    """Returns the place of [member, row, term] in `a`, and that of [member, column, term] in the weight."""
    m, n, k = product.sizes
    batch = product.batch
    members = math.prod(batch)
    if not batch:
        is_linear = operation(product.node) == "linear"
        return whole((1, m, k)), whole((1, n, k), (0, k, 1) if is_linear else (0, 1, n))
    in_a = whole((members, m, k)).in_broadcast((*batch, m, k), value(product.a).shape)
    return in_a, whole((members, n, k), (k * n, 1, n)).in_broadcast((*batch, k, n), value(product.weight).shape)


def quantises(x: Formula) -> bool:
    """Whether it rounds to FP8, has FP4 numbers, or rounds in some other way by the scales of blocks."""
    steps = in_order(x)
    names = {step.name for step in steps}
    if "fp4" in names or ("largest" in names and not names.isdisjoint(("where", "round", "floor"))):
        return True
    return any(step.name == "cast" and step.dtype in FP8 for step in steps)


def is_quantised(x: Formula) -> bool:
    return quantises(x) or any(step.dtype in FP8 for step in in_order(x))


def _bits(x: Formula) -> int:
    """Returns how many significant bits it has at most."""
    found: dict[Formula, int] = {}
    for step in in_order(x):
        bits = _BITS.get(step.dtype, _ANY_BITS)
        if step.name == "fp4":
            bits = 2
        elif step.name in ("power of two", "sign"):
            bits = 1
        elif step.name == "constant" and step.dtype.is_floating_point and math.isfinite(step.detail):
            bits = math.frexp(step.detail)[0].as_integer_ratio()[0].bit_length()
        elif step.name in ("cast", "neg", "maximum", "minimum", "where"):
            bits = min(bits, max(found[operand] for operand in step.operands[-2:]))
        elif step.name == "mul" and step.dtype.is_floating_point:
            bits = min(bits, _bits_of_product([found[operand] for operand in step.operands]))
        found[step] = bits
    return found[x]


def _bits_of_product(bits: Sequence[int]) -> int:
    return max(1, sum(count for count in bits if count > 1))


def _factors(x: Formula, is_closed: bool = False) -> list[Formula]:
    """Returns those of a product in FP32. If it `is_closed`, a scale is not taken apart."""
    if widens(x):
        return _factors(x.operands[0], is_closed)
    shared = shared_by(x)
    if x.dtype != torch.float32 or x.name not in ("mul", "div") or shared == (0, 0) or (is_closed and shared[1] != 1):
        return [x]
    left, right = x.operands
    if x.name == "mul":
        return _factors(left, is_closed) + _factors(right, is_closed)
    return [*_factors(left, is_closed), reciprocal(right)]


def reciprocal(x: Formula) -> Formula:
    return formula("div", constant(1.0, torch.float32), cast(x, torch.float32))


class Scaled(NamedTuple):
    """An operand is `numbers` times its `scales`. BF16 holds the numbers exactly."""

    numbers: Formula
    scales: tuple[Formula, ...]

    @property
    def scale(self) -> Formula:
        return product_of(self.scales)

    @property
    def terms(self) -> int:
        """How many share a scale. Zero stands for all."""
        return shared_by(self.scale)[1]

    def with_scales(self, more: Sequence[Formula]) -> "Scaled":
        return Scaled(self.numbers, (*self.scales, *more))

    def folded(self) -> "Scaled":
        """Returns it with those scales of blocks in the numbers by which these stay exact, as NVFP4's and MX's do."""
        exact = [self.numbers]
        rest = []
        for scale in self.scales:
            own = []
            for factor in _factors(scale):
                if shared_by(factor)[1] and _bits(product_of([*exact, factor])) <= _BF16_BITS:
                    exact.append(factor)
                else:
                    own.append(factor)
            rest += [scale] if own == _factors(scale) else own
        return Scaled(product_of(exact) if len(exact) > 1 else self.numbers, tuple(rest))


def as_scaled(x: Formula) -> Scaled | None:
    factors = _factors(x, is_closed=True)
    numbers = [factor for factor in factors if shared_by(factor)[1] == 1]
    if not numbers or _bits(product_of(numbers)) > _BF16_BITS:
        return None
    scales = tuple(factor for factor in factors if factor not in numbers)
    return Scaled(numbers[0] if len(numbers) == 1 else product_of(numbers), scales)
