"""A function as statements that can be run one at a time, and put together again."""

import ast
import contextlib
import copy
import dis
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch

from kernelarc.compiler.frontend.graph_breaks.liveness import Block, loaded, needed_after, written
from kernelarc.problem.gathering import parse
from kernelarc.runtime.dispatch.substitute import function_of

_WITHOUT_GRADIENTS = re.compile(r"(torch\.)?(no_grad|inference_mode)(\(\))?")
_WITH_GRADIENTS = re.compile(r"requires_grad(?!=False)|enable_grad")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class Body:
    """Its last `return` is split in two, so that the value is a variable like any other."""

    def __init__(self, function: FunctionType, owner: Any, definition: ast.FunctionDef) -> None:
        self._function = function
        self._arguments = _bare(definition.args)
        code = function.__code__
        self._bound = {} if owner is None else {code.co_varnames[0]: owner}
        self.statements = _without_grad_modes(definition.body)
        returned = "returned"
        while returned in loaded(definition) | {*code.co_varnames, *code.co_cellvars}:
            returned += "_"
        if isinstance(last := self.statements[-1], ast.Return) and last.value:
            self.statements[-1:] = parse(f"{returned} = ({ast.unparse(last.value)})\nreturn {returned}").body
        self.variables = {*code.co_varnames, *code.co_cellvars, returned} - self._bound.keys()
        stores = [name for statement in self.statements for name in written([statement])]
        self.definitions = {
            name: statement
            for statement in filter(self._only_defines, self.statements)
            for name in written([statement])
            if stores.count(name) == 1
        }
        self.needed_after = needed_after(self.statements)

    def _only_defines(self, statement: ast.stmt) -> bool:
        """Then it makes no difference when it runs."""
        if isinstance(statement, ast.FunctionDef):
            return not (statement.decorator_list or loaded(statement.args) & self.variables)
        return isinstance(statement, ast.Import | ast.ImportFrom)

    def keeps_state(self, statement: ast.stmt) -> bool:
        """Whether it assigns to something that may outlive the call, other than torch's own flags."""
        for node in ast.walk(statement):
            if isinstance(node, ast.Global | ast.Nonlocal):
                return True
            is_store = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
            if is_store and _root(node) not in {"torch", *(self.variables if isinstance(node, ast.Subscript) else ())}:
                return True
        return False

    def only_computes(self, statement: ast.stmt) -> bool:
        """A trace drops whatever else a statement does. And a `try` would hide that the trace failed."""
        for node in ast.walk(statement):
            if isinstance(node, ast.Try) or (isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)):
                return False
            if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
                writes = ast.unparse(call.func).endswith("_") or any(given.arg == "out" for given in call.keywords)
                if not writes and _root(call.func) not in self.variables - self.definitions.keys():
                    return False
        return True

    def outer(self, name: str) -> Any:
        """The present value of a name that is not one of its variables. Raises KeyError."""
        cells = dict(zip(self._function.__code__.co_freevars, self._function.__closure__ or (), strict=True))
        if name in cells:
            return cells[name].cell_contents
        return self._bound[name] if name in self._bound else self._function.__globals__[name]

    def source(self, name: str, helpers: Sequence[str], statements: Block) -> str:
        """Defines `name(*helpers)`, which makes the function with these statements, for `substitute`."""
        shared = [f"{variable}=None" for variable in self._function.__code__.co_freevars]
        text = f"def {name}({', '.join([*helpers, *shared])}):\n def {name}_call(): pass\n return {name}_call"
        tree: Any = parse(text)
        inner = tree.body[0].body[0]
        inner.args = self._arguments
        inner.body = statements
        return ast.unparse(tree)


class Scope(dict[str, Any]):
    """Runs some of a body's statements. It asks `supply` for each variable that they read before they write it."""

    def __init__(self, body: Body, supply: Callable[[str], Any]) -> None:
        super().__init__()
        self._body = body
        self._supply = supply
        self.given = dict[str, Any]()

    def __missing__(self, name: str) -> Any:
        if name in self._body.definitions:
            self.execute(self._body.definitions[name])
        elif name in self._body.variables:
            self[name] = self.given[name] = self._supply(name)
        else:
            return self._body.outer(name)
        return self[name]

    def execute(self, statement: ast.stmt) -> None:
        """One that returns, yields or leaves a loop is a syntax error."""
        exec(compile(ast.Module([statement], []), "<statement>", "exec"), self)

    def results(self, last: ast.stmt) -> dict[str, Any]:
        """The variables with new values that something after `last` may read."""
        needed = self._body.needed_after[last] & self._body.variables - self._body.definitions.keys()
        return {
            name: self[name] for name in sorted(needed & self.keys()) if self[name] is not self.given.get(name, self)
        }


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _bare(arguments: ast.arguments) -> ast.arguments:
    """Defaults and annotations would be looked up in another module."""
    bare = copy.deepcopy(arguments)
    bare.defaults = []
    bare.kw_defaults = [None] * len(bare.kwonlyargs)
    for node in ast.walk(bare):
        if isinstance(node, ast.arg):
            node.annotation = None
    return bare


def _without_grad_modes(statements: list[ast.stmt]) -> list[ast.stmt]:
    """No plan is called with an input that needs a gradient."""
    flat = []
    for statement in statements:
        is_mode = isinstance(statement, ast.With) and _are_grad_modes(statement.items)
        flat += _without_grad_modes(statement.body) if is_mode else [statement]  # type: ignore[attr-defined]
    return flat


def _are_grad_modes(nodes: Iterable[ast.AST]) -> bool:
    return all(_WITHOUT_GRADIENTS.fullmatch(ast.unparse(node)) for node in nodes)


def body_of(original: Any, remembered: Sequence[str]) -> Body | None:
    """If its source is at hand, or among the `remembered`, and if calling it does nothing but run that."""
    decorated, owner = function_of(original)
    if not isinstance(function := inspect.unwrap(decorated), FunctionType) or not _calls_only_forward(original):
        return None
    sources = list(remembered)
    with contextlib.suppress(OSError):
        sources.append(inspect.getsource(function))
    for source in sources:
        if (definition := _definition(source, function.__code__)) and _are_grad_modes(definition.decorator_list):
            for _ in definition.decorator_list:
                decorated = getattr(decorated, "__wrapped__", None)
            is_plain = decorated is function and not _WITH_GRADIENTS.search(ast.unparse(definition))
            return Body(function, owner, definition) if is_plain else None
    return None


def _calls_only_forward(original: Any) -> bool:
    if not isinstance(original, torch.nn.Module):
        return True
    is_hooked = original._forward_hooks or original._forward_pre_hooks
    return not is_hooked and type(original).__call__ is torch.nn.Module.__call__


def _definition(source: str, code: CodeType) -> ast.FunctionDef | None:
    """If `source` compiles to `code`: its file may have changed since."""
    try:
        tree: Any = parse(("if True:\n" if source[:1].isspace() else "") + source)
        found = tree.body[0].body[0] if source[:1].isspace() else tree.body[0]
        outer: Any = parse(f"def outer({', '.join(code.co_freevars)}): pass")
        outer.body[0].body = [renamed := copy.copy(found)]
        renamed.name = "inner function"
        made = _codes_in(_codes_in(compile(outer, "<function>", "exec"))[0])[-1]
    except (SyntaxError, IndexError):
        return None
    return found if isinstance(found, ast.FunctionDef) and _instructions(made) == _instructions(code) else None


def _codes_in(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _instructions(code: CodeType) -> list[Any]:
    """Less what differs between a call of a method and a call of an imported module's function."""
    return [
        _instructions(step.argval)
        if isinstance(step.argval, CodeType)
        else (step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), None if step.opcode in _JUMPS else step.argval)
        for step in dis.get_instructions(code)
        if step.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP")
    ]
