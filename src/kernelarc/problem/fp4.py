"""Lets a reference written for Blackwell run anywhere: its calls of `_scaled_mm` go to `scaled_mm.py`.

That text becomes part of the reference, so runners, other machines and exports have it, and no global state changes.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch

from kernelarc.problem.gathering import parse

EMULATED = "FP4 `torch._scaled_mm` is emulated on this device, so the baselines' times are those of the emulation"
_NAME = "_scaled_mm_with_fp4"
EACH_MEMBER = "_each_member"


def is_emulated(reference: str, device: torch.device) -> bool:
    return _NAME in reference and not (device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 10)


def all_with_emulation(files: Mapping[str, str]) -> dict[str, str]:
    return {
        name: with_emulation(text, *files.values()) if name.endswith(".py") else text for name, text in files.items()
    }


def with_emulation(source: str, *context: str) -> str:
    """Unchanged unless it uses `_scaled_mm`, and it or its `context` names an FP4 dtype."""
    if "_scaled_mm" not in source or _NAME in source or not any("float4_e2m1" in text for text in (source, *context)):
        return source
    try:
        tree = parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return source  # its reader reports that
    if not (uses := _uses(tree)):
        return source
    lines = source.encode().splitlines(keepends=True)  # the parser counts columns in bytes

    def offset(line: int | None, column: int | None) -> int:
        return sum(map(len, lines[: (line or 1) - 1])) + (column or 0)

    edited = b"".join(lines)
    names = dict.fromkeys(uses, _NAME) | dict.fromkeys(_ranges_of_batches(tree, uses), EACH_MEMBER)
    for use in sorted(names, key=lambda use: (use.lineno, use.col_offset), reverse=True):
        start = offset(use.lineno, use.col_offset)
        end = offset(use.end_lineno, use.end_col_offset)
        edited = edited[:start] + names[use].encode() + edited[end:]
    futures = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    top = offset((futures[-1].end_lineno or 0) + 1, 0) if futures else 0
    emulation = Path(__file__).with_name("scaled_mm.py").read_text(encoding="utf-8")
    return f"{edited[:top].decode()}{emulation}\n\n{edited[top:].decode()}"


def without_emulation(source: str) -> str:
    """Returns what two references have in common that differ only in the emulation, which may change."""
    if _NAME not in source:
        return source
    own = [node for node in parse(source).body if getattr(node, "name", "") not in (_NAME, EACH_MEMBER)]
    return ast.unparse(ast.Module(own, [])).replace(f" in {EACH_MEMBER}(", " in range(")


def _uses(tree: ast.Module) -> list[ast.expr]:
    """However the operator was imported."""
    nodes = list(ast.walk(tree))
    modules = [alias for node in nodes if isinstance(node, ast.Import) for alias in node.names if alias.name == "torch"]
    taken = [
        alias for node in nodes if isinstance(node, ast.ImportFrom) and node.module == "torch" for alias in node.names
    ]
    names = {alias.asname or alias.name for alias in taken if alias.name == "_scaled_mm"}
    owners = "|".join(["torch", r"(\w+\.)*aten", *(alias.asname for alias in modules if alias.asname)])
    spelling = re.compile(rf"({owners})\._scaled_mm(\.default)?")
    found = dict[tuple[int, int], ast.expr]()
    for node in nodes:  # outer ones first
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            text = node.id if isinstance(node, ast.Name) else ast.unparse(node)
            if text in names or spelling.fullmatch(text):
                found.setdefault((node.lineno, node.col_offset), node)
    return list(found.values())


def _names(nodes: Iterable[ast.AST], context: type[ast.expr_context]) -> list[str]:
    found = (part for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name))
    return [name.id for name in found if isinstance(name.ctx, context)]


def _has_independent_turns(loop: ast.For, function: ast.FunctionDef) -> bool:
    """Whether its body only assigns, and no variable that it sets is read in a later turn or after the last."""
    if loop.orelse or not all(isinstance(statement, ast.Assign) for statement in loop.body):
        return False
    own = set(_names([loop], ast.Store))
    unset = own - set(_names([loop.target], ast.Store))
    for statement in loop.body:
        if not unset.isdisjoint(_names([statement], ast.Load)):
            return False
        unset -= set(_names([statement], ast.Store))
    stored = [part for part in ast.walk(loop) if isinstance(getattr(part, "ctx", None), ast.Store)]
    inside = _names(loop.body, ast.Load)
    everywhere = _names([function], ast.Load)
    is_read_outside = any(everywhere.count(name) > inside.count(name) for name in own)
    return not (is_read_outside or any(isinstance(part, ast.Attribute) for part in stored))


def _ranges_of_batches(tree: ast.Module, uses: list[ast.expr]) -> Iterator[ast.expr]:
    """Yields the `range` of each loop that makes one such product in each of its independent turns."""
    if "range" in _names([tree], ast.Store):
        return
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        for loop in (node for node in function.body if isinstance(node, ast.For)):
            call = loop.iter
            is_count = isinstance(call, ast.Call) and ast.unparse(call.func) == "range" and len(call.args) == 1
            if is_count and not set(uses).isdisjoint(ast.walk(loop)) and _has_independent_turns(loop, function):
                yield call.func  # type: ignore[attr-defined]
