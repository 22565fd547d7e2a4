"""The names that statements read and write, and those whose values may still be read after each."""

import ast
from collections.abc import Iterable

Block = list[ast.stmt]
_RUN_LATER = (ast.FunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)


def blocks_in(statement: ast.stmt) -> list[Block]:
    """Not that of a `with`, which may change what the calls in it mean."""
    return [statement.body, statement.orelse] if isinstance(statement, ast.If | ast.For | ast.While) else []


def written(nodes: Iterable[ast.AST]) -> set[str]:
    found = set()
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.add(node.name)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif not isinstance(node, ast.comprehension):
            found |= written(ast.iter_child_nodes(node))
    return found


def loaded(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    if isinstance(node, ast.FunctionDef):
        own = written(node.body) | {given.arg for given in ast.walk(node.args) if isinstance(given, ast.arg)}
        return (_all_loaded(node.body) - own) | _all_loaded([node.args, *node.decorator_list])
    updated = written([node.target]) if isinstance(node, ast.AugAssign) else set()
    return updated | _all_loaded(ast.iter_child_nodes(node))


def _all_loaded(nodes: Iterable[ast.AST]) -> set[str]:
    return set[str]().union(*map(loaded, nodes))


def needed_after(statements: Block) -> dict[ast.stmt, set[str]]:
    """For the statements of inner blocks too. In doubt, a name is needed."""
    always = _all_loaded(node for one in statements for node in ast.walk(one) if isinstance(node, _RUN_LATER))
    found: dict[ast.stmt, set[str]] = {}

    def before_block(block: Block, after: set[str], at_jump: set[str]) -> set[str]:
        for statement in reversed(block):
            found[statement] = after | always
            after = before(statement, after, at_jump)
        return after

    def before(statement: ast.stmt, after: set[str], at_jump: set[str]) -> set[str]:
        if isinstance(statement, ast.If):
            return loaded(statement.test).union(*(before_block(one, after, at_jump) for one in blocks_in(statement)))
        if isinstance(statement, ast.For | ast.While):
            head = _all_loaded(
                [statement.iter, statement.target] if isinstance(statement, ast.For) else [statement.test]
            )
            head |= after | before_block(statement.orelse, after, at_jump) | before_block(statement.body, set(), set())
            before_block(statement.body, head, head)
            return head
        jumps = any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(statement))
        overwritten = written(statement.targets) if isinstance(statement, ast.Assign) else set()
        return (after - overwritten) | loaded(statement) | (at_jump if jumps else set())

    before_block(statements, set(), set())
    return found
