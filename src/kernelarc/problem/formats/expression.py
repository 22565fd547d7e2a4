"""Axis expressions: arithmetic on axes and numbers, and nothing else."""

import ast
import operator
from collections.abc import Callable
from typing import Any

MAX_LENGTH = 500
MAX_VALUE = 2**62
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, exponent: base**exponent if abs(exponent) <= 64 else float(base) ** exponent,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def evaluate(expression: str, axis: Callable[[str], int]) -> int:
    """Raises ValueError with the cause."""
    if len(expression) > MAX_LENGTH:
        raise ValueError(f"an expression may have {MAX_LENGTH} characters, and this has {len(expression)}")

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float() as number):
                result: Any = number
            case ast.Name(id=name):
                result = axis(name)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                result = _OPERATORS[type(op)](value(left), value(right))
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                result = _OPERATORS[type(op)](value(operand))
            case _:
                raise ValueError(f"{ast.unparse(node)!r} is not arithmetic on axes and numbers")
        if isinstance(result, complex) or not abs(result) <= MAX_VALUE:
            raise ValueError(f"{expression!r} is out of range")
        return result

    try:
        result = value(ast.parse(expression.strip(), mode="eval").body)
    except (SyntaxError, ArithmeticError, RecursionError, MemoryError) as error:
        raise ValueError(f"{expression!r} cannot be evaluated ({type(error).__name__})") from error
    if result != int(result) or result < 0:
        raise ValueError(f"{expression!r} gives {result}, which is not a size")
    return int(result)
