"""Traces an `if` on a tensor's value as `torch.where`, where all it does is to replace a tensor of one element.

    if scale == 0:                      scale = torch.where(scale == 0, torch.tensor(1.0), scale)
        scale = torch.tensor(1.0)

A trace cannot follow that branch, and the host would wait for the device in it.
"""

import ast
import ctypes
import dis
import functools
import linecache
import sys
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

_JUMPS = (ast.BoolOp, ast.IfExp, ast.Lambda, ast.NamedExpr, ast.comprehension)
_PURE_CALLS = {"tensor", "as_tensor", "new_tensor", "ones", "zeros", "full", "ones_like", "zeros_like", "full_like"}
_PURE_CALLS |= {"new_ones", "new_zeros", "new_full", "to", "float", "finfo", "clamp", "abs"}


class Selection(NamedTuple):
    """`chosen` stands for `kept` on one of the two paths, so a later write to either would have to show in both."""

    kept: Tensor
    chosen: Tensor
    versions: tuple[int, int]

    @property
    def is_intact(self) -> bool:
        return (self.kept._version, self.chosen._version) == self.versions


@functools.lru_cache(32)
def _branches(source: str) -> dict[int, ast.If]:
    """Returns by the lines of their tests."""
    found = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.If)]
    return {line: node for node in found for line in range(node.test.lineno, (node.test.end_lineno or 0) + 1)}


def _is_one_test(test: ast.expr) -> bool:
    parts = list(ast.walk(test))
    is_chain = any(isinstance(part, ast.Compare) and len(part.ops) > 1 for part in parts)
    return not (is_chain or any(isinstance(part, _JUMPS) for part in parts))


def _is_pure(expression: ast.expr) -> bool:
    """Whether it may run though the test fails."""
    for part in ast.walk(expression):
        if isinstance(part, ast.Call) and not (isinstance(part.func, ast.Attribute) and part.func.attr in _PURE_CALLS):
            return False
        if isinstance(part, (*_JUMPS, ast.Subscript)) or (isinstance(part, ast.keyword) and part.arg in (None, "out")):
            return False
    return True


def _branch_at(frame: FrameType) -> ast.If | None:
    """Returns the statement whose test the frame is at, if it only gives local variables other values."""
    code = frame.f_code
    instruction = dis.opname[code.co_code[frame.f_lasti]]
    source = "".join(linecache.getlines(code.co_filename, frame.f_globals))
    branch = _branches(source).get(frame.f_lineno) if instruction.startswith(("POP_JUMP", "TO_BOOL")) else None
    if branch is None or branch.orelse or not _is_one_test(branch.test):
        return None
    for statement in branch.body:
        if not (isinstance(statement, ast.Assign) and len(statement.targets) == 1 and _is_pure(statement.value)):
            return None
        if getattr(statement.targets[0], "id", None) not in code.co_varnames + code.co_cellvars:
            return None
    return branch


def _looks(tensor: Any) -> tuple[Any, ...] | None:
    return (tensor.shape, tensor.dtype, tensor.device) if isinstance(tensor, Tensor) and tensor.numel() == 1 else None


def _assign(frame: FrameType, values: dict[str, Tensor]) -> None:
    frame.f_locals.update(values)
    if sys.version_info < (3, 13):  # where that is only a copy of the variables
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def select(tested: Tensor, frame: FrameType, selections: list[Selection]) -> bool | None:
    """Does the work of the `if` that asks for this tensor's truth, and returns the answer with which it is skipped.

    Returns None, with nothing changed, for any other question.
    """
    branch = _branch_at(frame)
    if branch is None or tested.numel() != 1:
        return None
    test = branch.test
    is_negated = False
    while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        test = test.operand
        is_negated = not is_negated
    before = dict(frame.f_locals)
    after = frame.f_globals | before
    exec(compile(ast.Module(branch.body, []), frame.f_code.co_filename, "exec"), after)
    names = [statement.targets[0].id for statement in branch.body]  # type: ignore[attr-defined]
    if not all(_looks(after[name]) and _looks(after[name]) == _looks(before.get(name)) for name in names):
        return None
    condition = tested.reshape(()).bool()
    chosen = {}
    for name in names:
        sides = (before[name], after[name]) if is_negated else (after[name], before[name])
        chosen[name] = torch.where(condition, *sides)
        selections += [Selection(side, chosen[name], (side._version, chosen[name]._version)) for side in sides]
    _assign(frame, chosen)
    return is_negated
