"""Lets a reference written for Blackwell run anywhere: its calls of `_scaled_mm` go to `scaled_mm.py`.

That text becomes part of the reference, so runners, other machines and exports have it, and no global state changes.
"""

import ast
import re
from collections.abc import Mapping
from pathlib import Path

import torch

from kernelarc.problem.gathering import parse

EMULATED = "FP4 `torch._scaled_mm` is emulated on this device, so the baselines' times are those of the emulation"
_NAME = "_scaled_mm_with_fp4"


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
    for use in uses:
        start = offset(use.lineno, use.col_offset)
        end = offset(use.end_lineno, use.end_col_offset)
        edited = edited[:start] + _NAME.encode() + edited[end:]
    futures = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    top = offset((futures[-1].end_lineno or 0) + 1, 0) if futures else 0
    emulation = Path(__file__).with_name("scaled_mm.py").read_text(encoding="utf-8")
    return f"{edited[:top].decode()}{emulation}\n\n{edited[top:].decode()}"


def _uses(tree: ast.Module) -> list[ast.expr]:
    """From the last to the first, however the operator was imported."""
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
    return [found[place] for place in sorted(found, reverse=True)]
