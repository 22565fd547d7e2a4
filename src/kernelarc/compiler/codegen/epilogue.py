"""An epilogue as a Triton function."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from kernelarc.compiler.codegen.bundle import PACKAGE
from kernelarc.compiler.ir import Code, argument, aten, has_fixed_sizes, is_number, is_tensor, operation, value
from kernelarc.compiler.patterns.epilogues import Epilogue
from kernelarc.compiler.patterns.products import DTYPES
from kernelarc.compiler.patterns.steps import RESHAPES, Extra, is_norm
from kernelarc.compiler.program import Program
from kernelarc.ops.operators import Generated
from kernelarc.problem.candidate import content_hash

_VIEWS = ("permute", *RESHAPES)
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
    "relu6": "tl.clamp({0}, 0.0, 6.0, tl.PropagateNan.ALL)",
    **dict.fromkeys(("to", "clone", "detach", *_VIEWS), "{0}"),
}
_BOUNDS = {
    "clamp": ("min", "max"),
    "clamp_min": ("min", "max"),
    "clamp_max": ("min", "max"),
    "hardtanh": ("min_val", "max_val"),
}
_GELU = {
    "none": "0.5 * {0} * (1 + tl.erf({0} * 0.7071067811865476))",
    "tanh": "{0} * tl.sigmoid(1.5957691216057308 * ({0} + 0.044715 * {0} * {0} * {0}))",
}


def _outside(epilogue: Epilogue) -> list[tuple[Node, Node]]:
    """Each call with each operand that it reads from memory."""
    found = [(product.node, product.addend) for product in epilogue.products if product.addend is not None]
    return found + [
        (step, one) for step in epilogue.steps for one in step.all_input_nodes if one not in epilogue.inside
    ]


def takes(epilogue: Epilogue) -> bool:
    first, *others = (value(product.node).shape for product in epilogue.products)
    return (
        all(has_fixed_sizes(call) for call in epilogue.inside)
        and all(shape == first for shape in others)
        and all(map(triton_formula, epilogue.steps))
        and all(_is_loadable(operand) for _, operand in _outside(epilogue))
    )


def _extras(epilogue: Epilogue) -> dict[Extra, Node]:
    """Each with a call that reads it."""
    return {epilogue.extra(call, operand): call for call, operand in _outside(epilogue)}


def extras(program: Program, epilogue: Epilogue) -> list[Node]:
    """Returns what the function takes as its `extras`. Each broadcasts to the product's shape."""
    shape = value(epilogue.products[0].node).shape
    found = []
    for extra, call in _extras(epilogue).items():
        own = [value(call).shape[axis] for axis in extra.axes.inverse]
        if own == list(shape):
            found.append(extra.unpermuted(program))
        elif extra.is_per_column:
            found.append(extra.vector(program))
        else:
            expanded = program.call(aten.expand.default, extra.unpermuted(program), own)
            found.append(program.call(aten.reshape.default, expanded, list(shape)))
    return found


def _source(epilogue: Epilogue) -> str:
    """Arithmetic is FP32, rounded wherever the reference rounds."""
    positions = {extra: position for position, extra in enumerate(_extras(epilogue))}
    names: dict[Node, str] = {}
    lines = []

    def read(call: Node, item: Any) -> str:
        if not isinstance(item, Node):
            return _literal(item)
        return names[item] if item in names else f"extras[{positions[epilogue.extra(call, item)]}]"

    def assign(node: Node, formula: str) -> None:
        formula = formula if formula.isidentifier() else f"({formula})"
        dtype = str(value(node).dtype).replace("torch.", "tl.")
        if node is epilogue.last:
            lines.append(f"return {formula}.to({dtype})")
        else:
            names[node] = f"x{len(lines)}"
            rounded = formula if dtype == "tl.float32" else f"{formula}.to({dtype}).to(tl.float32)"
            lines.append(f"{names[node]} = {rounded}")

    for name, product in zip(("first", "second"), epilogue.products, strict=False):
        assign(product.node, name if product.addend is None else f"{name} + {read(product.node, product.addend)}")
    for step in epilogue.steps:
        assign(step, str(triton_formula(step)).format(*(read(step, item) for item in step.args)))
    return "@triton.jit\ndef epilogue(first, second, extras):\n" + "".join(f"    {line}\n" for line in lines)


def _plain(epilogue: Epilogue) -> Callable[..., Tensor]:
    """Returns the same in PyTorch, as a function of the bare products and the extras."""
    positions = {extra: position for position, extra in enumerate(_extras(epilogue))}
    places = {(call, operand): positions[epilogue.extra(call, operand)] for call, operand in _outside(epilogue)}
    recorded = [(step, _in_place_of(step), step.args, step.kwargs) for step in epilogue.steps]  # they will be erased

    def function(products: Sequence[Tensor], extras: Sequence[Tensor]) -> Tensor:
        values: dict[Node, Tensor] = {}

        def read(call: Node, operand: Node) -> Tensor:
            return values[operand] if operand in values else extras[places[call, operand]]

        for product, bare in zip(epilogue.products, products, strict=True):
            values[product.node] = bare if product.addend is None else bare + read(product.node, product.addend)
        for step, target, args, kwargs in recorded:
            if target is None:
                values[step] = values[args[0]]  # type: ignore[index]
            else:
                args, kwargs = map_arg((args, kwargs), functools.partial(read, step))
                values[step] = target(*args, **kwargs)
        return values[epilogue.last]

    return function


def _in_place_of(step: Node) -> Any:
    """The function works in the product's own layout, where a view does nothing."""
    return None if operation(step) in _VIEWS else _normalised if is_norm(step) else step.target


def _normalised(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *options: Any) -> Tensor:
    _, _, epsilon, _ = options
    result: Tensor = (x.float() - mean) * (variance.float() + epsilon).rsqrt()
    result = result if weight is None else result * weight
    result = result if bias is None else result + bias
    return result.to(x.dtype)


def carried(program: Program, epilogue: Epilogue) -> Code:
    """Puts the function in a file of its own, because a function's line number is part of Triton's cache key."""
    function = _source(epilogue)
    source = triton_module(function, PACKAGE)
    name = f"epilogue_{content_hash(source)}"
    program.files[f"{name}.py"] = source
    return Code(f"{name}.epilogue", Generated(triton_module(function, "kernelarc"), "epilogue", _plain(epilogue)))


def triton_module(function: str, package: str) -> str:
    helpers = ", ".join(name for name in ("mish_factor", "tanh") if f"{name}(" in function)
    imported = f"\nfrom {package}.kernels.gemm.triton_gemm import {helpers}\n" if helpers else ""
    return f"import triton\nimport triton.language as tl\n{imported}\n\n{function}"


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


def triton_formula(node: Node) -> str | None:
    name = operation(node)
    if not name:
        return None
    if is_norm(node):
        weight = " * {1}" if argument(node, "weight") else ""
        bias = " + {2}" if argument(node, "bias") else ""
        return f"({{0}} - {{3}}) * tl.rsqrt({{4}} + {_literal(argument(node, 'eps'))}){weight}{bias}"
    if name == "gelu":
        return _GELU[argument(node, "approximate")]
    if name in _BOUNDS:
        return _bounded(*(argument(node, side) for side in _BOUNDS[name]))
    if name == "leaky_relu" and math.isfinite(slope := argument(node, "negative_slope")):
        return f"tl.where({{0}} > 0, {{0}}, {{0}} * {_literal(slope)})"
    if name == "pow":
        exponent = node.args[1]
        return " * ".join(["{0}"] * int(str(exponent)[0])) if is_number(exponent) and exponent in (2, 3) else None
    plain = argument(node, "alpha") in (None, 1) and argument(node, "rounding_mode") is None
    finite = all(math.isfinite(item) for item in node.args if isinstance(item, int | float))
    return _FORMULAS.get(name) if plain and finite else None


def _is_loadable(operand: Node) -> bool:
    return is_tensor(operand) and value(operand).ndim > 0 and value(operand).dtype in DTYPES
