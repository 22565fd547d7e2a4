"""The sizes of a graph from Dynamo that vary, and a call of it that stands for all of them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_nested_int

from kernelarc.compiler.ir import Untraceable, is_symbolic
from kernelarc.compiler.symbolic import GuardedSizes, as_source
from kernelarc.runtime.dispatch.tree import picker
from kernelarc.runtime.inductor.direct import Moving
from kernelarc.runtime.torch_compat import dynamo

_LEAST = 2  # a symbol is never empty or broadcast


def _expression(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


class GraphSizes:
    """Dynamo passes each symbol as an input, and guards that every size, stride and integer follows from those."""

    def __init__(self, placeholders: Sequence[Node], output: Node) -> None:
        self.layouts: dict[int, tuple[list[sympy.Expr], list[sympy.Expr]]] = {}  # shapes and strides, by place
        self.integers: dict[int, sympy.Expr] = {}  # the inputs that are no tensors, by place
        self.returned: dict[int, sympy.Expr] = {}  # likewise the outputs
        self.limits: dict[sympy.Symbol, tuple[Any, Any]] = {}
        places: dict[sympy.Symbol, int] = {}
        for place, node in enumerate(placeholders):
            value = dynamo.example_value(node)
            # The ragged size of a nested tensor is a symbol that stands for no number.
            if isinstance(value, torch.SymInt) and is_symbolic(value) and not is_nested_int(value):
                if value.node.expr.is_Symbol:
                    places.setdefault(value.node.expr, place)
                    self.limits[value.node.expr] = dynamo.limits_of(value)
                if node.users:
                    self.integers[place] = value.node.expr
            elif dynamo.is_strided(value) and is_symbolic(value):
                self.layouts[place] = (list(map(_expression, value.shape)), list(map(_expression, value.stride())))
        for place, result in enumerate(output.all_input_nodes and output.args[0]):  # type: ignore[arg-type]
            if isinstance(result, Node) and isinstance(dynamo.example_value(result), torch.SymInt):
                self.returned[place] = _expression(dynamo.example_value(result))
        used = [*self.integers.values(), *self.returned.values()]
        used += [size for shape, strides in self.layouts.values() for size in (*shape, *strides)]
        free = set().union(*(size.free_symbols for size in used))
        self.vary = bool(free)
        self.symbols = [symbol for symbol in places if symbol in free]
        self.values_in = picker([places[symbol] for symbol in self.symbols])
        self.obstacle = "" if len(self.symbols) == len(free) and all(map(_is_plain, used)) else "its sizes are unusual"


def _is_plain(size: sympy.Expr) -> bool:
    try:
        as_source(size, {symbol: symbol.name for symbol in size.free_symbols})
    except Untraceable:
        return False
    return True


def _regime(values: Sequence[int]) -> list[int]:
    return [max(-_LEAST, min(_LEAST, value)) for value in values]


class OpenSizes:
    """All values of a graph's symbols that are like these: -1, 0 and 1 stay as they are, and others keep their sign.

    A plan takes only tensors, and reads its sizes from them. So a symbol that is no tensor's size is passed as a
    ruler, which is an empty tensor of that length.
    """

    def __init__(self, sizes: GraphSizes, values: Sequence[int]) -> None:
        self._sizes = sizes
        self._regime = _regime(values)
        self._open = [at for at, value in enumerate(values) if abs(value) >= _LEAST]
        self._values = [abs(values[at]) for at in self._open]
        self._symbols = [sizes.symbols[at] for at in self._open]
        self._meanings = {
            symbol: sympy.sign(value) * symbol if abs(value) >= _LEAST else sympy.Integer(value)
            for symbol, value in zip(sizes.symbols, values, strict=True)
        }
        self._axes: dict[sympy.Symbol, tuple[int, int]] = {}  # the place and axis of a tensor with that size
        for place, (shape, _) in sizes.layouts.items():
            for axis, size in enumerate(shape):
                self._axes.setdefault(size, (place, axis))
        self.rulers = {f"size_{at}": at for at in self._open if sizes.symbols[at] not in self._axes}

    def includes(self, values: Sequence[int]) -> bool:
        return _regime(values) == self._regime

    def guard_test(self) -> Callable[[Sequence[int]], bool]:
        """Returns a test of whether values are included, and pass the guards that a trace and its moves have added."""
        hold = self.guarded.guard_test()
        return lambda values: self.includes(values) and hold([abs(values[at]) for at in self._open])

    def integer_sources(self, names: dict[int, str]) -> dict[int, str]:
        """Returns an expression for each integer input, by its place. `names` are those of the tensors."""
        readings = {self._sizes.symbols[at]: f"{name}.shape[0]" for name, at in self.rulers.items()}
        readings |= {size: f"{names[place]}.shape[{axis}]" for size, (place, axis) in self._axes.items()}
        return {
            place: as_source(size.xreplace(self._meanings), readings) for place, size in self._sizes.integers.items()
        }

    def moving(self, places: Sequence[int | str]) -> Moving:
        """For tensors in this order, each given by its place among the inputs or by its name as a ruler."""
        found = {}
        for position, place in enumerate(places):
            if isinstance(place, str):
                found[position] = {0: str(self._sizes.symbols[self.rulers[place]])}
            elif place in self._sizes.layouts:
                shape = self._sizes.layouts[place][0]
                found[position] = {axis: str(size) for axis, size in enumerate(shape) if size.free_symbols}
        return found

    @functools.cached_property
    def guarded(self) -> GuardedSizes:
        limits = {}
        for at, symbol in zip(self._open, self._symbols, strict=True):
            low, high = self._sizes.limits[symbol]
            if self._regime[at] < 0:
                low, high = -high, -low
            limits[symbol.name] = (max(low, _LEAST), high)
        return GuardedSizes(limits, self._values)

    def fake(self, place: int | str, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a tensor on the meta device that stands for this input or ruler at all sizes."""
        layout: tuple[Sequence[Any], Sequence[Any]]
        if isinstance(place, str):
            layout = ([self._sizes.symbols[self.rulers[place]], 0], [1, 1])
            meanings = {}
        else:
            layout = self._sizes.layouts.get(place) or (tensor.shape, tensor.stride())
            meanings = self._meanings
        symbols = dict(zip(self._symbols, self.guarded.symbols, strict=True))
        shape, strides = (
            [self.guarded.size(sympy.sympify(size).xreplace(meanings).xreplace(symbols)) for size in part]
            for part in layout
        )
        with self.guarded.fake_mode:
            return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")

    def with_returned_sizes(self, code: Callable[..., Any]) -> Callable[..., Any]:
        """For code that takes the graph's inputs, and returns None wherever the graph returns an integer."""
        sizes = self._sizes
        if not sizes.returned:
            return code
        names = {symbol: f"values[{at}]" for at, symbol in enumerate(sizes.symbols)}
        rules = {at: compile(as_source(size, names), "<size>", "eval") for at, size in sizes.returned.items()}

        def run(*inputs: Any) -> Any:
            outputs = list(code(*inputs))
            scope = {"values": sizes.values_in(inputs), "torch": torch}
            for at, rule in rules.items():
                outputs[at] = eval(rule, scope)
            return outputs

        return run
