"""Sizes as symbols, so that one graph stands for a shape bucket, or for all sizes that its guards allow.

A trace and the moves see them as `torch.SymInt`. Before a plan is written, `fix_sizes` turns each into an expression
that reads it from an input.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.overrides import TorchFunctionMode

from kernelarc.compiler.ir import MOVING, VARIES, Untraceable, is_size, is_symbolic, is_tensor, value
from kernelarc.compiler.program import Program
from kernelarc.runtime.torch_compat.aot import ConstantSource
from kernelarc.runtime.torch_compat.core import detect_fake_mode, pytree
from kernelarc.runtime.torch_compat.shapes import guards_of
from kernelarc.runtime.torch_compat.tracing import FakeTensorMode, enable_python_dispatcher

Point = Mapping[sympy.Symbol, sympy.Integer]
_INFIX = {"Add": " + ", "Mul": " * ", "Pow": " ** ", "FloorDiv": " // ", "Mod": " % ", "PythonMod": " % "}
_INFIX |= {"CleanDiv": " // ", "IntTrueDiv": " / ", "FloatTrueDiv": " / ", "FloatPow": " ** "}
_UNARY = {"ToFloat": "torch.sym_float", "TruncToInt": "torch.sym_int", "OpaqueUnaryFn_sqrt": "torch.sym_sqrt"}
_QUOTIENTS = {"CeilToInt": "(-(-{} // {}))", "FloorToInt": "({} // {})"}
_FUNCTIONS = {"Max": "torch.sym_max", "Min": "torch.sym_min"}


class DependsOnSize(Untraceable):
    def __init__(self) -> None:
        super().__init__("what it does depends on the size")


class SymbolicSizes(ShapeEnv):
    """Answers questions about sizes. Unlike torch's own, it adds no guard, so no answer narrows the bucket.

    The reference may ask only what has one answer throughout. To an operator or a move, sizes differ unless they are
    always equal, and are as large as at the first point. Nobody gets a size as a plain number.
    """

    def __init__(self, limits: Mapping[str, tuple[int, int]], points: Sequence[Sequence[int]]) -> None:
        """`points` are samples of the bucket, with the tuned one first."""
        super().__init__()
        self.symbols = []
        for (name, ends), size in zip(limits.items(), points[0], strict=True):
            self.symbols.append(self.create_symbol(size, ConstantSource(name), DimDynamic.DYNAMIC))
            self.constrain_symbol_range(self.symbols[-1], *ends)
        self.points = [dict(zip(self.symbols, map(sympy.Integer, point), strict=True)) for point in points]
        self.fake_mode = FakeTensorMode(shape_env=self, allow_non_fake_inputs=True)
        self.is_reference_asking = False
        self.has_refused = False  # the reference may have caught that
        self._open_questions: set[sympy.Basic] = set()
        self._answers: dict[sympy.Basic, sympy.Basic | None] = {}
        self._turn = threading.RLock()

    def evaluate_expr(self, orig_expr: sympy.Basic, *args: Any, **kwargs: Any) -> Any:
        if not self.is_known(orig_expr):  # it depends on data
            return super().evaluate_expr(orig_expr, *args, **kwargs)
        if (answer := self._only_answer(orig_expr)) is not None:
            return answer
        if self.is_reference_asking or isinstance(orig_expr, sympy.Expr):
            self.has_refused = True
            raise DependsOnSize
        equations = [one for one in orig_expr.atoms(sympy.Eq, sympy.Ne) if self._only_answer(one) is None]
        question = orig_expr.xreplace({one: sympy.sympify(isinstance(one, sympy.Ne)) for one in equations})
        question = sympy.sympify(question)
        self._open_questions.add(question)
        return question.xreplace(self.points[0])

    def _only_answer(self, question: sympy.Basic) -> sympy.Basic | None:
        if question not in self._answers:
            self._answers[question] = self._maybe_evaluate_static(question) if question.free_symbols else question
        return self._answers[question]

    def is_known(self, expression: sympy.Basic) -> bool:
        return bool(expression.free_symbols <= self.points[0].keys())

    def doubtful_points(self) -> list[int]:
        """One for each other way in which operators' questions would have been answered."""
        questions = list(self._open_questions)
        firsts: dict[tuple[bool, ...], int] = {}
        for index, point in enumerate(self.points):
            firsts.setdefault(tuple(bool(question.xreplace(point)) for question in questions), index)
        return list(firsts.values())[1:]

    def size(self, expression: sympy.Expr) -> Any:
        number = int(expression.xreplace(self.points[0]))
        return self.create_symintnode(expression, hint=number) if expression.free_symbols else number

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Fake tensors serve one thread at a time. Torch 2.11's own matmul takes no symbols."""
        with self._turn, enable_python_dispatcher():
            yield


class GuardedSizes(SymbolicSizes):
    """Answers as at the one point that it has, and adds a guard, which each call's sizes must then pass.

    A move that asks whether two sizes are equal is still told so only if they always are, which needs no guard.
    """

    def __init__(self, limits: Mapping[str, tuple[int, int]], point: Sequence[int]) -> None:
        super().__init__(limits, [point])
        self.is_tracing = True
        self._sizes = [self.size(symbol) for symbol in self.symbols]

    def evaluate_expr(self, orig_expr: sympy.Basic, *args: Any, **kwargs: Any) -> Any:
        if not self.is_known(orig_expr):
            return super().evaluate_expr(orig_expr, *args, **kwargs)
        if (answer := self._only_answer(orig_expr)) is not None:
            return answer
        if isinstance(orig_expr, sympy.Expr):
            # A quotient, such as the number of parts of a split, is the same for many sizes.
            if self.is_tracing and type(orig_expr).__name__ == "FloorDiv":
                return ShapeEnv.evaluate_expr(self, orig_expr)
            raise DependsOnSize
        if not self.is_tracing:
            # Whether a size is 0 or 1 decides what an operator does.
            equations = [one for one in orig_expr.atoms(sympy.Eq, sympy.Ne) if {0, 1}.isdisjoint(one.args)]
            unknown = [one for one in equations if self._maybe_evaluate_static(one) is None]
            orig_expr = sympy.sympify(orig_expr.xreplace({one: isinstance(one, sympy.Ne) for one in unknown}))
        return ShapeEnv.evaluate_expr(self, orig_expr)

    def guard_test(self) -> Callable[[Sequence[int]], bool]:
        """Returns a test of the symbols' values against all answers so far."""
        return guards_of(self, self._sizes)


def guarded_sizes_of(inputs: Any) -> GuardedSizes | None:
    """Returns the sizes that these inputs have in their shapes, if they are fake tensors with guarded ones."""
    sizes = getattr(detect_fake_mode(pytree.tree_leaves(inputs)), "shape_env", None)
    return sizes if isinstance(sizes, GuardedSizes) else None


class ReferenceAsking(TorchFunctionMode):
    """Tells the reference's own questions from those of its operators, which ask again when a plan calls them."""

    def __init__(self, sizes: SymbolicSizes) -> None:
        super().__init__()
        self._sizes = sizes

    def __enter__(self) -> Any:
        self._sizes.is_reference_asking = True
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._sizes.is_reference_asking = False
        super().__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._sizes.is_reference_asking = False
        try:
            return func(*args, **kwargs or {})
        finally:
            self._sizes.is_reference_asking = True


def asking(sizes: SymbolicSizes | None) -> contextlib.AbstractContextManager[Any]:
    return ReferenceAsking(sizes) if sizes else contextlib.nullcontext()


def tuned(size: Any) -> int:
    """Returns a size as it is at the first point, for choices that bear only on speed."""
    return int(size.node.hint) if isinstance(size, torch.SymInt) else int(size)


def at_first_sizes(node: Node) -> torch.Tensor:
    """Returns its value with each size and stride `tuned`, on the meta device."""
    given = value(node)
    shape = list(map(tuned, given.shape))
    strides = list(map(tuned, given.stride()))
    return torch.empty_strided(shape, strides, dtype=given.dtype, device="meta")


def at(size: Any, point: Point) -> int:
    return int(size.node.expr.xreplace(point)) if isinstance(size, torch.SymInt) else int(size)


def as_source(expression: sympy.Expr, names: Mapping[sympy.Symbol, str]) -> str:
    """As Python that can stand anywhere in an expression."""
    if expression.is_Symbol:
        return names[expression]
    if expression.is_Integer:
        return str(expression)
    if expression.is_Float:
        return f"({float(expression)!r})"
    kind = type(expression).__name__
    if kind in _QUOTIENTS and type(expression.args[0]).__name__ == "IntTrueDiv":
        return _QUOTIENTS[kind].format(*(as_source(operand, names) for operand in expression.args[0].args))
    operands = expression.as_ordered_terms() if kind == "Add" else expression.args
    parts = [as_source(operand, names) for operand in operands]
    if kind in _UNARY:
        return f"{_UNARY[kind]}({parts[0]})"
    if kind in _FUNCTIONS:
        return functools.reduce(lambda left, right: f"{_FUNCTIONS[kind]}({left}, {right})", parts)
    if kind not in _INFIX:
        raise DependsOnSize
    if kind == "Add" and operands[-1].is_Integer and operands[-1] < 0:
        return f"({' + '.join(parts[:-1])} - {-operands[-1]})"
    return f"({_INFIX[kind].join(parts)})"


def rulers_of(inputs: Sequence[Node]) -> dict[sympy.Symbol, tuple[Node, int]]:
    """For each symbol, the first of these tensors that has an axis of that size, and the axis."""
    found: dict[sympy.Symbol, tuple[Node, int]] = {}
    for node in inputs:
        for axis, size in enumerate(value(node).shape):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                found.setdefault(size.node.expr, (node, axis))
    return found


def fix_sizes(program: Program) -> None:
    """Makes the graph read its sizes from its inputs. Its tensors then have the tuned sizes, and say which vary."""
    if program.sizes is None:
        return
    point = program.sizes.points[0]
    program.sizes = None
    rulers = rulers_of([node for node in program.nodes if node.op == "placeholder"])
    readings: dict[sympy.Expr, tuple[Any, ...]] = {}
    for node in program.nodes:
        found: Any = node.meta.get("val")
        if is_size(node):
            if found.node.expr not in readings:
                readings[found.node.expr] = _reading(found.node.expr, rulers)
            node.args = readings[found.node.expr]
            found = None
        elif is_tensor(node):
            node.meta[MOVING] = {axis: str(size) for axis, size in enumerate(found.shape) if is_symbolic(size)}
            node.meta[VARIES] = is_symbolic(found)
        node.meta["val"] = _at_point(found, point)


def _reading(size: sympy.Expr, rulers: Mapping[sympy.Symbol, tuple[Node, int]]) -> tuple[Any, ...]:
    """The arguments of a `size_expression`."""
    symbols = sorted(size.free_symbols, key=str)
    names = {symbol: f"{{{index}}}.shape[{rulers[symbol][1]}]" for index, symbol in enumerate(symbols)}
    return as_source(size, names), *(rulers[symbol][0] for symbol in symbols)


def _at_point(found: Any, point: Point) -> Any:
    if isinstance(found, list | tuple):
        return [_at_point(item, point) for item in found]
    if not isinstance(found, torch.Tensor) or (type(found) is torch.Tensor and not is_symbolic(found)):
        return found
    shape = [at(size, point) for size in found.shape]
    strides = [at(stride, point) for stride in found.stride()]
    return torch.empty_strided(shape, strides, dtype=found.dtype, device="meta")
