"""How the inputs of a shape bucket follow its sizes. All that is known of them is a few samples."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch

from kernelarc.compiler.codegen.signatures import described_source
from kernelarc.compiler.ir import Code, Untraceable, memory_order
from kernelarc.compiler.symbolic import SymbolicSizes, as_source
from kernelarc.problem.errors import InputError
from kernelarc.problem.shapes import Shape
from kernelarc.runtime.torch_compat.core import pytree

_HIGHEST_POWER = 2


class Bucket:
    def __init__(self, shape: Shape, inputs: int) -> None:
        """A gate sees the first `inputs`."""
        self._seen = [seen for _, seen in shape.points]
        self.is_one_size = len(self._seen) == 1
        self._limits = {name: ends for name, ends in shape.bucket.items() if ends[0] < ends[1] and not self.is_one_size}
        self._symbols = [sympy.Symbol(name) for name in self._limits]
        named = [dict(zip(shape.bucket, sizes, strict=True)) for sizes, _ in shape.points]
        self._points = [tuple(sizes[name] for name in self._limits) for sizes in named]
        try:
            self._signature = self._common([seen.described[:inputs] for seen in self._seen])
        except Untraceable as cause:
            raise InputError(f"the inputs around {shape.label} must differ only in their sizes, but {cause}") from cause
        self._rulers = []
        for symbol in self._symbols:
            if (ruler := next(_places(self._signature, symbol), None)) is None:
                raise InputError(f"no input has an axis whose size is {symbol}")
            self._rulers.append(ruler)

    def row(self, plan: str, family: int | None) -> str:
        """Its entry in the dispatcher. A size that is fixed here is part of the signature."""
        names = {symbol: "torch_" if symbol.name == "torch" else symbol.name for symbol in self._symbols}
        signature = _each_size(self._signature, lambda size: _Verbatim(as_source(size, names)))
        listed = "".join(f"            {described_source(item)},\n" for item in signature)
        fields = [
            plan,
            f"limits={list(self._limits.values())}",
            f"rulers={self._rulers}",
            f"signature=lambda {', '.join(names.values())}: (\n{listed}        )",
            f"points={self._points}",
            f"family={family}",
        ]
        if self._seen[0].updates_inputs:
            fields.append("updates=True")
        return "\n".join(["    Bucket(", *(f"        {field}," for field in fields), "    ),"])

    def symbolic_inputs(self, point: int = 0) -> tuple[list[Any], SymbolicSizes]:
        """With fake tensors that stand for all sizes. Where a size must be assumed, it is that of this sample."""
        sizes = SymbolicSizes(self._limits, self._points[point:] + self._points[:point])
        symbols = dict(zip(self._symbols, sizes.symbols, strict=True))

        def symbolic(first: Any, *others: Any) -> Any:
            if not isinstance(first, torch.Tensor):
                return first
            layout = _each_size(self._layout([first, *others]), lambda size: sizes.size(size.xreplace(symbols)))
            with sizes.fake_mode:
                return torch.empty_strided(*layout, dtype=first.dtype, device="meta")

        return pytree.tree_map(symbolic, *(seen.inputs for seen in self._seen)), sizes

    def _layout(self, samples: Sequence[torch.Tensor]) -> tuple[Any, Any]:
        shape = self._common([tuple(tensor.shape) for tensor in samples])
        orders = set(map(memory_order, samples))
        if len(orders) > 1 or (order := orders.pop()) is None or samples[0].shape == shape:
            return shape, self._common([tensor.stride() for tensor in samples])
        inner = [order[order.index(axis) + 1 :] for axis in range(len(order))]
        return shape, [math.prod(shape[axis] for axis in axes) for axes in inner]

    def _common(self, samples: Sequence[Any]) -> Any:
        """The first, with an expression in the place of each whole number that differs among them."""
        first = samples[0]
        if all(type(sample) is int for sample in samples):
            return first if len(set(samples)) == 1 else self._expression(samples)
        if isinstance(first, tuple) and all(isinstance(one, tuple) and len(one) == len(first) for one in samples):
            return tuple(self._common(column) for column in zip(*samples, strict=True))
        if any(sample != first for sample in samples):
            raise Untraceable(f"{first!r:.40} changes with the size")
        return first

    def _expression(self, numbers: Sequence[int]) -> sympy.Expr:
        """A multiple of a product of sizes, plus a constant. Two samples fix it, and the others must bear it out."""
        for powers in sorted(itertools.product(range(_HIGHEST_POWER + 1), repeat=len(self._symbols)), key=sum):
            terms = [math.prod(map(pow, point, powers)) for point in self._points]
            other = next((index for index, term in enumerate(terms) if term != terms[0]), None)
            if other is None:
                continue
            factor = (numbers[other] - numbers[0]) // (terms[other] - terms[0])
            constant = numbers[0] - factor * terms[0]
            if [factor * term + constant for term in terms] == list(numbers):
                return factor * math.prod(map(pow, self._symbols, powers)) + constant
        raise Untraceable(f"the numbers {list(numbers)} follow no simple rule")


class _Verbatim(Code):
    def __repr__(self) -> str:
        return self.text


def _each_size(tree: Any, change: Callable[[sympy.Expr], Any]) -> Any:
    return pytree.tree_map_only(sympy.Expr, change, tree)


def _places(signature: Any, symbol: sympy.Symbol) -> Iterator[tuple[int, ...]]:
    if isinstance(signature, tuple):
        yield from ((index, *rest) for index, part in enumerate(signature) for rest in _places(part, symbol))
    elif isinstance(signature, sympy.Symbol) and signature == symbol:
        yield ()
