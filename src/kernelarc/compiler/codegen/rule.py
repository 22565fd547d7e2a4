"""Formulas as the rule of one fused pass. See kernels/quantised/quantiser.py."""

import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from kernelarc.compiler.codegen.bundle import PACKAGE
from kernelarc.compiler.ir import Code, Kernel, aten, value
from kernelarc.compiler.patterns.formulas import FP8, Formula, evaluate, in_order, loads_in
from kernelarc.compiler.patterns.places import ROWS, TERMS, view_at
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.segments import AS_IT_IS
from kernelarc.kernels.quantised.quantiser import Spread
from kernelarc.ops.operators import Generated
from kernelarc.ops.quantised import RULE
from kernelarc.problem.candidate import content_hash

APPLY_RULE = Kernel("kernels.quantised.quantiser", "apply_rule", RULE)
_E8M0 = torch.float8_e8m0fnu
_TYPES = {
    **{getattr(torch, name): f"tl.{name}" for name in ("float64", "float32", "bfloat16", "float16")},
    **{getattr(torch, name): f"tl.{name}" for name in ("uint8", "int8", "int16", "int32", "int64")},
    torch.bool: "tl.int1",
    torch.float8_e4m3fn: "tl.float8e4nv",
    torch.float8_e5m2: "tl.float8e5",
    _E8M0: "tl.uint8",  # Triton has no such type
}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "left shift": "<<"}
_INFIX |= {"right shift": ">>", "gt": ">", "ge": ">=", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_FORMATS = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "floor", "ceil", "log2")},
    **{name: f"tl.{name}({{0}}, {{1}}, tl.PropagateNan.ALL)" for name in ("maximum", "minimum")},
    "div": "tl.div_rn({0}, {1})",
    "where": "tl.where({0}, {1}, {2})",
    "not": "~{0}",
    "neg": "-{0}",
    "sign": "tl.where({0} > 0, 1, tl.where({0} < 0, -1, 0)).to({0}.dtype)",
    "round": "number_formats.nearest_integer({0})",
    "power of two": "number_formats.power_of_two({0})",
    "nearest e2m1": "number_formats.nearest_e2m1({0})",
    "e2m1": "number_formats.e2m1_number({0})",
    "fp4": "{0}",
}
_OF_FLOATS = {"div", "floor", "ceil", "log2", "round"}


def is_writable(step: Formula) -> bool:
    """Whether a rule can have this step."""
    if step.dtype not in _TYPES or (step.name in _OF_FLOATS and step.dtype != torch.float32):
        return False
    if step.name.endswith("shift"):  # by more than its width, Triton's is undefined
        distance = step.operands[1]
        return distance.name == "constant" and 0 <= distance.detail < 8 * step.dtype.itemsize
    if step.name == "constant":
        return step.dtype.itemsize > 1 or not step.dtype.is_floating_point
    return step.name in _FORMATS or step.name in ("load", "codes", "cast", "bits", "largest")


def _cast(text: str, source: torch.dtype, dtype: torch.dtype) -> str:
    """Narrow floats go by way of FP32, which holds them all."""
    if source == _E8M0:
        text = f"number_formats.e8m0_number({text})"
    elif source != torch.float32 and (source in FP8 or dtype in (*FP8, _E8M0)):
        text = f"{text}.to(tl.float32)"
    if dtype == _E8M0:
        return f"number_formats.e8m0_code({text})"
    if dtype in FP8:
        return f"number_formats.to_fp8({text}, {_TYPES[dtype]})"
    if dtype == torch.uint8 and source.is_floating_point:  # a negative number wraps around
        text = f"{text}.to(tl.int32)"
    if dtype == torch.bool:
        return f"{text} != 0"
    return text if text.endswith(f".to({_TYPES[dtype]})") else f"{text}.to({_TYPES[dtype]})"


def _expression(step: Formula, operands: list[str]) -> str:
    if step.name == "constant":
        number = step.detail if math.isfinite(step.detail) else f'float("{step.detail}")'
        return f"tl.full((1, 1, 1), {number}, {_TYPES[step.dtype]})"
    if step.name == "cast":
        return _cast(operands[0], step.operands[0].dtype, step.dtype)
    if step.name == "neg" and step.dtype.is_floating_point:  # Triton's own is `0 - x`, which loses the sign of zero
        return f"{operands[0]} * -1.0"
    if step.name == "bits":
        return f"{operands[0]}.to({_TYPES[step.dtype]}, bitcast=True)"
    if step.name == "largest":
        axis, size = step.detail
        magnitudes = operands[0] if size else f"tl.where(inside, {operands[0]}, 0.0)"
        return f"number_formats.largest({magnitudes}, {0 if axis == ROWS else 2})"
    return _FORMATS[step.name].format(*operands)


def _source(results: Sequence[Formula], package: str) -> str:
    names = {step: f"sources[{index}]" for index, step in enumerate(loads_in(*results))}
    lines: list[str] = []
    for step in in_order(*results):
        if step not in names:
            names[step] = f"x{len(lines)}"
            lines.append(f"    {names[step]} = {_expression(step, [names[operand] for operand in step.operands])}\n")
    returned = ", ".join(names[result] for result in results)
    imports = f"import triton\nimport triton.language as tl\n\nfrom {package}.kernels.quantised import number_formats\n"
    return f"{imports}\n\n@triton.jit\ndef rule(sources, inside):\n{''.join(lines)}    return [{returned}]\n"


def _plain(results: Sequence[Formula]) -> Callable[..., list[Tensor]]:
    def rule(sources: Sequence[Tensor]) -> list[Tensor]:
        return evaluate(results, dict(zip(loads_in(*results), sources, strict=True)))

    return rule


def block_of(*results: Formula) -> Spread:
    """Returns the sides of the blocks whose largest magnitudes they take."""
    sides = dict(step.detail for step in in_order(*results) if step.name == "largest")
    return Spread(sides.get(ROWS, 1), sides.get(TERMS, 1))


def loaded(program: Program, load: Formula) -> Node:
    """Returns the entries that a load reads, as [members, rows, terms]."""
    node, place = load.detail
    if value(node).dtype != load.dtype:
        node = program.call(aten.view.dtype, node, load.dtype)
        node.meta[AS_IT_IS] = True  # Inductor has no FP4 type
    return view_at(program, node, place)


def fused_pass(
    program: Program,
    results: Sequence[Formula],
    spreads: Sequence[Spread],
    shape: Sequence[int],
    units: tuple[int, int] = (1, 1),
) -> list[Node]:
    """Adds a pass that computes them. Each row and each term of its `shape` stands for so many `units` of theirs."""
    loads = loads_in(*results)
    sources = [loaded(program, load) for load in loads]
    source_spreads = []
    for load in loads:
        place = load.detail.place
        source_spreads.append(Spread(place.unit(ROWS) // units[0], place.unit(TERMS) // units[1], load.name == "codes"))
    text = _source(results, PACKAGE)
    module = f"rule_{content_hash(text)}"  # a function's line number is part of Triton's cache key
    program.files[f"{module}.py"] = text
    rule = Code(f"{module}.rule", Generated(_source(results, "kernelarc"), "rule", _plain(results)))
    dtypes = [result.dtype for result in results]
    call = program.call(APPLY_RULE, sources, source_spreads, rule, list(shape), block_of(*results), dtypes, [*spreads])
    return [program.call(operator.getitem, call, index) for index in range(len(results))]
