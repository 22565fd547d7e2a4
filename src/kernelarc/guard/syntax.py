"""The cheap gate: syntax and entry point, before any process starts."""

import ast

from kernelarc.problem.candidate import Candidate
from kernelarc.store.records import Failure


def inspect_source(candidate: Candidate) -> Failure | None:
    trees = {}
    for name, text in candidate.files.items():
        try:
            trees[name] = ast.parse(text if name.endswith(".py") else "")
        except SyntaxError as error:
            return Failure(status="COMPILE_ERROR", reason=f"{name}, line {error.lineno}: {error.msg}")
        except (ValueError, RecursionError, MemoryError) as error:
            return Failure(status="COMPILE_ERROR", reason=f"{name} cannot be parsed ({type(error).__name__})")
    if not any(_binds(node, candidate.function) for node in ast.walk(trees[candidate.entry])):
        return Failure(status="COMPILE_ERROR", reason=f"{candidate.entry} defines no `{candidate.function}`")
    return None


def _binds(node: ast.AST, name: str) -> bool:
    match node:
        case ast.FunctionDef(name=bound) | ast.ClassDef(name=bound) | ast.Name(id=bound, ctx=ast.Store()):
            return bound == name
        case ast.alias():
            return (node.asname or node.name) in (name, "*")
    return False
