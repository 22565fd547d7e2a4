"""A scheduled pass as CUDA, in a module that a plan carries. See kernels/rows/row_pass.cuh."""

import collections
import functools
import math
import textwrap
from collections.abc import Iterable, Sequence

import torch

from kernelarc.compiler.codegen.layout import wrapped
from kernelarc.compiler.rows.lowering import ARITHMETIC, COMPARISONS, MATH, REDUCTIONS, WHOLE_NUMBERS
from kernelarc.compiler.rows.scheduling import Extent, Schedule
from kernelarc.compiler.rows.terms import Term, terms_under
from kernelarc.kernels.rows.digits import Position, as_cuda
from kernelarc.kernels.rows.layouts import TYPES

_HALVES = (torch.bfloat16, torch.float16)
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FORMATS = {name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()} | {
    "neg": "-{0}",
    "reciprocal": "1 / {0}",
    "sign": "(0 < {0}) - ({0} < 0)",
    "where": "{0} ? {1} : {2}",
    "isfinite": "isfinite({0})",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
}
_ROUND_NOTHING = COMPARISONS | {"where", "neg", "abs", "sign", "maximum", "minimum", *WHOLE_NUMBERS}
_ACCUMULATORS = {"sum": "Sum", "amax": "Largest", "amin": "Least"}


def _type(dtype: torch.dtype) -> str:
    """A 16-bit number is held as a float."""
    return "float" if dtype in _HALVES else TYPES[dtype]


def _literal(number: float, dtype: torch.dtype) -> str:
    exact = (
        torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu").to(dtype).item()
    )
    if dtype == torch.bool:
        return str(exact).lower()
    if not dtype.is_floating_point:
        return str(exact) if dtype == torch.int32 and exact >= 0 else f"({TYPES[dtype]})({exact}LL)"
    if math.isfinite(exact):
        text = repr(exact) if dtype == torch.float64 else f"{float(f'{exact:.9g}')!r}f"
    else:
        infinite = "MINUS_INFINITY" if exact < 0 else "-MINUS_INFINITY" if exact > 0 else "MINUS_INFINITY * 0"
        text = f"{_type(dtype)}({infinite})"
    return f"({text})" if text.startswith("-") else text


def _unrounded(term: Term, operands: Sequence[str]) -> str:
    name = term.name
    dtype = term.operands[0].dtype
    if name == "cast":
        # As in PyTorch, a negative float wraps around.
        between = "(long long)" if term.dtype == torch.uint8 and dtype.is_floating_point else ""
        return operands[0] if _type(dtype) == _type(term.dtype) else f"({_type(term.dtype)}){between}{operands[0]}"
    suffix = "" if dtype == torch.float64 else "f"
    if name in MATH | WHOLE_NUMBERS:
        return f"{'rint' if name == 'round' else name}{suffix}({', '.join(operands)})"
    if name == "abs":
        return f"fabs{suffix}({operands[0]})" if dtype.is_floating_point else "{0} < 0 ? -{0} : {0}".format(*operands)
    if name == "bitwise_not":
        return f"{'!' if dtype == torch.bool else '~'}{operands[0]}"
    if name in ARITHMETIC and dtype.is_floating_point and not term.detail:  # these are never contracted
        return f"__{suffix or 'd'}{name}_rn({operands[0]}, {operands[1]})"
    return _FORMATS[name].format(*operands)


def _rounds(term: Term) -> bool:
    return term.dtype in _HALVES and term.name not in _ROUND_NOTHING


class _Writer:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._loads = {term: access for access, term in enumerate(schedule.named("load"))}
        self._stores = {len(self._loads) + index: store for index, store in enumerate(schedule.stores)}
        self._sums = schedule.named("column sum")
        self._names: dict[Term, str] = {}

    def _is_by_row(self, term: Term) -> bool:
        return term.unit >= self._schedule.columns

    def _name(self, term: Term) -> str:
        if term.name == "constant":
            return _literal(term.detail, term.dtype)
        if term.name == "cast" and term.operands[0].dtype in _HALVES and term.dtype == torch.float32:
            return self._name(term.operands[0])
        return self._names.setdefault(term, f"x{len(self._names)}")

    def _expression(self, term: Term, column: str) -> str:
        """`column` is the variable that holds the column's number. It is empty where a value is for the whole row."""
        if term.name == "load":
            access = self._loads[term]
            ways = {"": f"in{access}.value()", "at.column": f"in{access}[at]"}
            return ways.get(column, f"read<{access}>(job, row, column)")
        if term.name == "digit":
            of_row, of_column = term.detail
            parts = [as_cuda(of_row, "row", self._schedule.rows), as_cuda(of_column, column, self._schedule.columns)]
            return " + ".join(part for part in parts if part != "0")
        if term.name == "column sum":
            return f"sums[{self._sums.index(term)}]"
        if term.name in REDUCTIONS:
            return f"{self._name(term)}_so_far.value"
        text = _unrounded(term, [self._name(operand) for operand in term.operands])
        return f"rounded<{TYPES[term.dtype]}>({text})" if _rounds(term) else text

    def _lines(self, terms: Iterable[Term], column: str) -> list[str]:
        lines = []
        for term in terms:
            is_a_name = term.name == "cast" and self._name(term) == self._name(term.operands[0])
            if term.name != "constant" and not is_a_name:
                expression = self._expression(term, column)
                lines.append(f"const {_type(term.dtype)} {self._name(term)} = {expression};")
        return lines

    def _stored(self, access: int) -> Term:
        """The store itself rounds."""
        term = self._stores[access].term
        is_rounding = term.name == "cast" and term.dtype in _HALVES and term.operands[0].dtype == torch.float32
        return term.operands[0] if is_rounding else term

    def _accesses(self, extent: Extent) -> list[int]:
        return [access for access, store in self._stores.items() if store.extent is extent]

    def _sweep(self, taken: Sequence[tuple[str, Term]], stored: Sequence[int]) -> list[str]:
        """One visit to each element: accumulators take terms, and results are stored."""
        roots = [*(term for _, term in taken), *map(self._stored, stored)]
        terms = [term for term in terms_under(*roots, through_reductions=False) if not self._is_by_row(term)]
        body = self._lines(terms, "at.column")
        body += [f"{accumulator}.take(at, {self._name(term)});" for accumulator, term in taken]
        body += [f"out{access}[at] = {self._name(self._stored(access))};" for access in stored]
        tensors = [f"in{self._loads[term]}" for term in terms if term.name == "load"]
        tensors += [f"out{access}" for access in stored]
        return [
            "thread.sweep([&](Element at) {",
            *_indented(body),
            "".join(["}", *(f", {one}" for one in tensors), ");"]),
        ]

    def _work(self) -> list[str]:
        roots = [self._stored(access) for access in self._accesses(Extent.ELEMENT) + self._accesses(Extent.ROW)]
        terms = terms_under(*roots, *(term.operands[0] for term in self._sums))
        inputs = {self._loads[term]: self._is_by_row(term) for term in terms if term.name == "load"}
        sums = [f"sum{index}" for index in range(len(self._sums))]
        by_stage: dict[int, list[Term]] = collections.defaultdict(list)
        for term in filter(self._is_by_row, terms):
            by_stage[term.stage].append(term)
        fetched = ", ".join(f"in{access}" for access in inputs)
        body = ["const Offset row = thread.row();", f"thread.fetch({fetched});"]
        for stage in sorted(by_stage):
            reductions = [term for term in by_stage[stage] if term.name in REDUCTIONS]
            taken = [(f"{self._name(term)}_so_far", term.operands[0]) for term in reductions]
            if reductions:
                body += [f"{_ACCUMULATORS[term.name]} {self._name(term)}_so_far;" for term in reductions]
                body += [*self._sweep(taken, []), f"thread.reduce({', '.join(name for name, _ in taken)});"]
            body += self._lines(by_stage[stage], "")
        if sums or self._accesses(Extent.ELEMENT):
            taken = [(name, term.operands[0]) for name, term in zip(sums, self._sums, strict=True)]
            body += self._sweep(taken, self._accesses(Extent.ELEMENT))
        for access in self._accesses(Extent.ROW):
            body.append(f"if (thread.leads_row()) write<{access}>(job, row, 0, {self._name(self._stored(access))});")
        return [
            *(f"{'RowInput' if is_by_row else 'Input'}<{access}> in{access};" for access, is_by_row in inputs.items()),
            *(f"Output<{access}> out{access};" for access in self._accesses(Extent.ELEMENT)),
            *(f"ColumnSum {name};" for name in sums),
            f"thread.begin({fetched});",
            "do {",
            *_indented(body),
            "} while (thread.next_row());",
            *([f"thread.hand_over({', '.join(sums)});"] if sums else []),
        ]

    def _finish(self) -> list[str]:
        stored = {access: self._stored(access) for access in self._accesses(Extent.COLUMN)}
        lines = self._lines(terms_under(*stored.values(), through_reductions=False), "column")
        return lines + [f"write<{access}>(job, row, column, {self._name(term)});" for access, term in stored.items()]

    def cuda(self) -> str:
        lines = ["DEVICE void work(const Job& job, Thread& thread) {", *_indented(self._work()), "}"]
        if self._sums:
            head = "DEVICE void finish(const Job& job, Offset row, Offset column, const float* sums) {"
            lines += ["", head, *_indented(self._finish()), "}"]
        return "".join(f"{line}\n" for line in lines)


def _indented(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


def _position(position: Position) -> str:
    digits = ", ".join(f"Digit{tuple(digit) if digit.weight > 1 else digit[:2]}" for digit in position.digits)
    arguments = f"({digits},)" if digits else "()"
    return f"Position({arguments}, {position.start})" if position.start else f"Position({arguments if digits else ''})"


@functools.lru_cache(1 << 10)
def module_of(schedule: Schedule, package: str) -> str:
    """Returns the source of a module that defines `PASS`."""
    outline = schedule.outline
    accesses = [term.detail for term in schedule.named("load")]
    accesses += [(len(outline.inputs) + index, store.axes) for index, store in enumerate(schedule.stores)]
    listed = ", ".join(f"Access({number}, [{', '.join(map(_position, axes))}])" for number, axes in accesses)
    results = ", ".join(f"Result{tuple(buffer)}" for _, buffer in outline.results)
    sums = schedule.named("column sum")
    stages = collections.Counter(term.stage for term in schedule.named(*REDUCTIONS))
    sizes = f"rows={schedule.rows}, columns={schedule.columns}, groups={schedule.rows // sums[0].detail if sums else 1}"
    counts = f"row_reductions={max(stages.values(), default=0)}, column_sums={len(sums)}"
    definition = wrapped(f"PASS = RowPass({sizes}, {counts}, results=[{results}], accesses=[{listed}], source=CUDA)\n")
    return f'''import torch

from {package}.kernels.rows.digits import Digit, Position
from {package}.kernels.rows.row_pass import Access, Result, RowPass

CUDA = """
{_Writer(schedule).cuda()}"""

{definition}'''
