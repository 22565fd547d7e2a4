"""One turn of a recurrence as a Triton function. Arithmetic is FP32, rounded wherever the reference rounds."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from kernelarc.compiler.codegen.bundle import PACKAGE
from kernelarc.compiler.codegen.epilogue import triton_formula, triton_module
from kernelarc.compiler.ir import Code, aten, is_number, operation, value
from kernelarc.compiler.patterns.labels import is_cast
from kernelarc.compiler.program import Program
from kernelarc.kernels.scan.recurrence import padded
from kernelarc.ops.operators import Generated
from kernelarc.problem.candidate import content_hash

_FORMULAS = {
    aten.where.self: "tl.where({0} != 0, {1}, {2})",
    aten.where.ScalarSelf: "tl.where({0} != 0, {1}, {2})",
    aten.where.ScalarOther: "tl.where({0} != 0, {1}, {2})",
    aten.masked_fill.Scalar: "tl.where({1} != 0, {2}, {0})",
    aten.lerp.Scalar: "lerp({0}, {1}, {2})",
    aten.lerp.Tensor: "lerp({0}, {1}, {2})",
    aten.addcmul.default: "{0} + {1} * {2}",
}
_HELPERS = ("lerp", "multiply", "real_rows")


def _formula(node: Node) -> str | None:
    if is_cast(node):
        return "{0}"
    if not operation(node) or any(is_number(item) and not abs(item) < torch.inf for item in node.args):  # type: ignore
        return None
    if node.target in _FORMULAS:
        return None if node.kwargs else _FORMULAS[node.target]
    is_pointwise = torch.Tag.pointwise in node.target.tags or operation(node) in ("rsub", "silu")  # type: ignore
    return triton_formula(node) if is_pointwise else None


def has_formula(node: Node) -> bool:
    return _formula(node) is not None


class _Line(NamedTuple):
    formula: str
    plain: Callable[..., Tensor]
    operands: Sequence[str]
    dtype: torch.dtype


class StepWriter:
    """Values go by their names: `states[0]`, `inputs[0]`, or what a method has returned."""

    def __init__(self) -> None:
        self._lines: dict[str, _Line] = {}

    def _add(self, *fields: Any) -> str:
        name = f"x{len(self._lines)}"
        self._lines[name] = _Line(*fields)
        return name

    def pointwise(self, node: Node, names: Sequence[str]) -> str:
        """`names` stand for its operands."""
        if is_cast(node):
            return self._add(names[0], lambda x: x, names, value(node).dtype)
        supply = iter(names)
        texts = [next(supply) if isinstance(item, Node) else repr(_as_float(item)) for item in node.args]
        target: Any = node.target
        arguments = (node.args, node.kwargs)

        def plain(*given: Tensor) -> Any:
            values = iter(given)
            args, kwargs = map_arg(arguments, lambda _: next(values))
            return target(*args, **kwargs)

        return self._add(str(_formula(node)).format(*texts), plain, names, value(node).dtype)

    def contraction(self, names: Sequence[str], rows: int | None, dtype: torch.dtype) -> str:
        """Their product, summed over that many `rows` if any."""

        def plain(*given: Tensor) -> Tensor:
            product = functools.reduce(operator.mul, [one.float() for one in given])
            return _with_rows(product, rows).sum(-2, keepdim=True) if rows else product

        product = " * ".join(names)
        formula = f"tl.sum(real_rows({product}, {rows}, {padded(rows)}), 0, keep_dims=True)" if rows else product
        return self._add(formula, plain, names, dtype)

    def matmul(self, matrix: str, tile: str, rows: int, terms: int, dtype: torch.dtype) -> str:
        def plain(left: Tensor, right: Tensor) -> Tensor:
            return left.float() @ _with_rows(right.float(), terms)

        formula = (
            f"multiply({matrix}, real_rows({tile}, {terms}, {padded(terms)}).to({_spelled(dtype)}), {padded(rows)})"
        )
        return self._add(formula, plain, [matrix, tile], dtype)

    def carried(self, program: Program, states: Sequence[str], results: Sequence[str]) -> Code:
        """Puts the function in a file of its own, as an epilogue is."""
        source = self._source(states, results, PACKAGE)
        name = f"step_{content_hash(source)}"
        program.files[f"{name}.py"] = source
        plain = functools.partial(_run, self._lines, states, results)
        return Code(f"{name}.step", Generated(self._source(states, results, "kernelarc"), "step", plain))

    def _source(self, states: Sequence[str], results: Sequence[str], package: str) -> str:
        lines = []
        for name, line in self._lines.items():
            rounded = f"({line.formula}).to({_spelled(line.dtype)}).to(tl.float32)"
            lines.append(f"{name} = {line.formula if line.dtype == torch.float32 else rounded}")
        lines.append(f"return {_as_tuple(states)}, {_as_tuple(results)}")
        function = "@triton.jit\ndef step(states, inputs):\n" + "".join(f"    {line}\n" for line in lines)
        helpers = ", ".join(name for name in _HELPERS if f"{name}(" in function)
        imported = f"from {package}.kernels.scan.scan_steps import {helpers}\n\n\n" if helpers else ""
        return triton_module(imported + function, package)


def _as_float(item: Any) -> Any:
    return float(item) if is_number(item) else item


def _spelled(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch.", "tl.")


def _as_tuple(names: Sequence[str]) -> str:
    return f"({', '.join(names)}{',' * (len(names) == 1)})"


def _with_rows(tile: Tensor, rows: int) -> Tensor:
    return tile.expand(*tile.shape[:-2], rows, -1)


def _run(
    lines: dict[str, _Line],
    next_states: Sequence[str],
    results: Sequence[str],
    states: Sequence[Tensor],
    inputs: Sequence[Tensor],
) -> tuple[list[Tensor], list[Tensor]]:
    values = {f"states[{at}]": one for at, one in enumerate(states)}
    values |= {f"inputs[{at}]": one for at, one in enumerate(inputs)}
    for name, line in lines.items():
        values[name] = line.plain(*map(values.get, line.operands)).to(line.dtype)
    return [values[name] for name in next_states], [values[name] for name in results]
