"""The pointwise calls after a product, as a Triton function."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.codegen.bundle import PACKAGE
from kernelarc.compiler.ir import (
    Code,
    Program,
    argument,
    has_fixed_sizes,
    is_number,
    is_tensor,
    operation,
    value,
)
from kernelarc.compiler.patterns.products import DTYPES, Product
from kernelarc.problem.candidate import content_hash

_FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "rsub": "{1} - {0}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "exp": "tl.exp({0})",
    "erf": "tl.erf({0})",
    "tanh": "tanh({0})",
    "sigmoid": "tl.sigmoid({0})",
    "silu": "{0} * tl.sigmoid({0})",
    "relu": "tl.where({0} < 0, 0.0, {0})",  # unlike a maximum, this passes NaN on
    "square": "{0} * {0}",
    "hardsigmoid": "tl.clamp({0} + 3, 0.0, 6.0, tl.PropagateNan.ALL) / 6",
    "hardswish": "{0} * tl.clamp({0} + 3, 0.0, 6.0, tl.PropagateNan.ALL) / 6",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "mish": "{0} * mish_factor({0})",
    "to": "{0}",
    "clone": "{0}",
    "detach": "{0}",
}
_BOUNDS = {
    "clamp": ("min", "max"),
    "clamp_min": ("min", "max"),
    "clamp_max": ("min", "max"),
    "hardtanh": ("min_val", "max_val"),
}
_MOST_STEPS = 64
_GELU = {
    "none": "0.5 * {0} * (1 + tl.erf({0} * 0.7071067811865476))",
    "tanh": "{0} * tl.sigmoid(1.5957691216057308 * ({0} + 0.044715 * {0} * {0} * {0}))",
}


@dataclass(frozen=True)
class Epilogue:
    products: tuple[Product, ...]
    steps: tuple[Node, ...]

    @property
    def last(self) -> Node:
        return self.steps[-1] if self.steps else self.products[0].node

    @property
    def extras(self) -> list[Node]:
        inside = {*self.steps, *(product.node for product in self.products)}
        outside = [product.addend for product in self.products if product.addend is not None]
        outside += [operand for step in self.steps for operand in step.all_input_nodes if operand not in inside]
        return list(dict.fromkeys(outside))

    def source(self) -> str:
        """Arithmetic is FP32, rounded wherever the reference rounds."""
        names = {extra: f"extras[{index}]" for index, extra in enumerate(self.extras)}
        lines = []

        def assign(node: Node, formula: str) -> None:
            formula = formula if formula.isidentifier() else f"({formula})"
            dtype = str(value(node).dtype).replace("torch.", "tl.")
            if node is self.last:
                lines.append(f"return {formula}.to({dtype})")
            else:
                names[node] = f"x{len(lines)}"
                rounded = formula if dtype == "tl.float32" else f"{formula}.to({dtype}).to(tl.float32)"
                lines.append(f"{names[node]} = {rounded}")

        for name, product in zip(("first", "second"), self.products, strict=False):
            assign(product.node, name if product.addend is None else f"{name} + {names[product.addend]}")
        for step in self.steps:
            operands = [names[item] if isinstance(item, Node) else _literal(item) for item in step.args]
            assign(step, str(_formula(step)).format(*operands))
        return "@triton.jit\ndef epilogue(first, second, extras):\n" + "".join(f"    {line}\n" for line in lines)

    def carried(self, program: Program) -> Code:
        """In a file of its own, because a function's line number is part of Triton's cache key."""
        function = self.source()
        helpers = ", ".join(name for name in ("mish_factor", "tanh") if f"{name}(" in function)
        imported = f"\nfrom {PACKAGE}.kernels.gemm.triton_gemm import {helpers}\n" if helpers else ""
        source = f"import triton\nimport triton.language as tl\n{imported}\n\n{function}"
        name = f"epilogue_{content_hash(source)}"
        program.files[f"{name}.py"] = source
        return Code(f"{name}.epilogue")


def _literal(item: Any) -> str:
    return repr(float(item)) if is_number(item) else ""


def _bounded(low: Any, high: Any) -> str | None:
    formula = "{0}"
    for bound, function in ((low, "maximum"), (high, "minimum")):
        if bound is not None:
            if not (is_number(bound) and math.isfinite(bound)):
                return None
            formula = f"tl.{function}({formula}, {_literal(bound)}, tl.PropagateNan.ALL)"
    return formula


def _formula(node: Node) -> str | None:
    name = operation(node)
    if not name or not is_tensor(node) or value(node).dtype not in DTYPES or not has_fixed_sizes(node):
        return None
    if name == "gelu":
        return _GELU[argument(node, "approximate")]
    if name in _BOUNDS:
        return _bounded(*(argument(node, side) for side in _BOUNDS[name]))
    if name == "leaky_relu" and math.isfinite(slope := argument(node, "negative_slope")):
        return f"tl.where({{0}} > 0, {{0}}, {{0}} * {_literal(slope)})"
    if name == "pow":
        exponent = node.args[1]
        return " * ".join(["{0}"] * int(str(exponent)[0])) if is_number(exponent) and exponent in (2, 3) else None
    if name == "to":
        return _FORMULAS[name] if node.target is torch.ops.aten.to.dtype else None
    plain = argument(node, "alpha") in (None, 1) and argument(node, "rounding_mode") is None
    finite = all(math.isfinite(item) for item in node.args if isinstance(item, int | float))
    return _FORMULAS.get(name) if plain and finite else None


def _is_loadable(operand: Node) -> bool:
    return is_tensor(operand) and value(operand).ndim > 0 and value(operand).dtype in DTYPES


def longest_epilogue(products: tuple[Product, ...]) -> Epilogue | None:
    """The most pointwise calls that use all of `products` and leave a single result. `products` are in order."""
    roots = [product.node for product in products]
    if any(product.addend is not None and not _is_loadable(product.addend) for product in products):
        return None
    ancestors: dict[Node, set[Node]] = {root: {root} for root in roots}
    best = Epilogue(products, ()) if len(products) == 1 else None
    waiting = {user for root in roots for user in root.users}
    while waiting and len(ancestors) <= _MOST_STEPS:
        node = min(waiting)  # the first in the graph
        waiting.remove(node)
        fed_by = [operand for operand in node.all_input_nodes if operand in ancestors]
        if node in roots or not _formula(node) or value(node).shape != value(roots[0]).shape:
            continue
        if not all(map(_is_loadable, node.all_input_nodes)):
            continue
        inside = ancestors[node] = {node}.union(*(ancestors[operand] for operand in fed_by))
        waiting.update(node.users)
        closed = all(user in inside for member in inside - {node} for user in member.users)
        # One product may not be the other's addend: the kernel loads addends from memory.
        if closed and inside.issuperset(roots) and not any(product.addend in inside for product in products):
            best = Epilogue(products, tuple(step for step in ancestors if step in inside and step not in roots))
    return best
