"""Whether a function reaches nothing but its arguments, constants and code. If so, a digest says all that it does."""

import builtins
import dis
import functools
import hashlib
import types
from typing import Any

import torch

from .torch_compat import operators

_LIBRARIES = ("torch", "triton", "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools")
_CONSTANTS = (bool, int, float, complex, str, bytes, range, type(None), type(...), torch.dtype, torch.device)
_IMPURE_BUILTINS = {"__import__", "breakpoint", "eval", "exec", "globals", "id", "input", "open", "print", "setattr"}
# Through these attributes, even torch gives something that differs from call to call.
_IMPURE_ATTRIBUTES = {"__globals__", "distributed", "is_grad_enabled", "is_inference_mode_enabled", "os", "sys"}


class NotClosed(Exception):
    """Says what else the function reaches."""


def digest(function: Any) -> str:
    """Returns a digest of its code and constants as they are now. Raises NotClosed."""
    return hashlib.sha256(_described(function, "it", {}).encode(errors="replace")).hexdigest()[:32]


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _described(value: Any, name: str, seen: dict[int, int]) -> str:
    if type(value) in _CONSTANTS:
        return repr(value)
    if type(value) in (tuple, torch.Size):
        return f"({', '.join(_described(item, name, seen) for item in value)})"
    if isinstance(value, types.FunctionType):
        return _function(value, name, seen)
    if type(value) is functools.partial:
        return _described((value.func, value.args, tuple(value.keywords.items())), name, seen)
    if operator := operators.name_of(value):  # a plan calls it by this name too
        return operator
    if isinstance(value, types.ModuleType) and _is_library(value.__name__):
        return value.__name__
    if isinstance(value, type | types.BuiltinFunctionType):
        own_name = value.__name__
        library = value.__module__
        if _is_library(library) or (own_name not in _IMPURE_BUILTINS and vars(builtins).get(own_name, ...) is value):
            return f"{library}.{own_name}"
    if type(value).__module__.startswith("triton.") and hasattr(value, "fn"):  # a kernel, or its autotuner
        return repr([_described(value.fn, name, seen), list(map(str, getattr(value, "configs", ())))])
    raise NotClosed(f"{name} is a {type(value).__name__}")


def _function(function: types.FunctionType, name: str, seen: dict[int, int]) -> str:
    if id(function) in seen:
        return f"function {seen[id(function)]}"
    seen[id(function)] = len(seen)
    code = function.__code__
    try:
        cells = dict(zip(code.co_freevars, (cell.cell_contents for cell in function.__closure__ or ()), strict=True))
    except ValueError as error:
        raise NotClosed(f"{name} reads a variable that is not assigned") from error
    if _is_library(function.__globals__.get("__name__")):
        return _library_function(function, cells, name, seen)
    if vars(function).keys() - {"__wrapped__"}:
        raise NotClosed(f"{name} has attributes")
    text, global_names = _read(code)
    scope = function.__globals__
    reached = cells | {one: scope[one] if one in scope else getattr(builtins, one, ...) for one in global_names}
    reached["a default argument"] = (function.__defaults__, tuple((function.__kwdefaults__ or {}).items()))
    return repr([text, *(_described(value, own, seen) for own, value in reached.items())])


def _library_function(function: types.FunctionType, cells: dict[str, Any], name: str, seen: dict[int, int]) -> str:
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None or _is_library(getattr(wrapped, "__globals__", {}).get("__name__")):
        return f"{function.__module__}.{function.__name__}"
    for cell in cells.values():
        if isinstance(mode := getattr(cell, "__self__", None), torch.no_grad | torch.inference_mode):
            return repr([type(mode).__name__, getattr(mode, "mode", None), _described(wrapped, name, seen)])
    raise NotClosed(f"{name} has a decorator")


@functools.lru_cache(1024)
def _read(code: types.CodeType, outer: tuple[str, ...] | None = None) -> tuple[str, tuple[str, ...]]:
    """Returns a digest of the code, and the globals that it reads. `outer` are the variables that outlive a call."""
    outer = code.co_freevars if outer is None else tuple(name for name in outer if name in code.co_freevars)
    names = []
    before = None
    for step in dis.get_instructions(code):
        is_assignment = step.opname.startswith(("STORE_", "DELETE_"))
        if is_assignment and (step.opname.endswith(("_GLOBAL", "_ATTR")) or step.argval in outer):
            raise NotClosed(f"{code.co_name} assigns to {step.argval}")
        if step.opname == "IMPORT_NAME" and not _is_library(step.argval):
            raise NotClosed(f"{code.co_name} imports {step.argval}")
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM") and _is_impure(step.argval, before):
            raise NotClosed(f"{code.co_name} uses {step.argval}")
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.append(step.argval)
        before = step.argval
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            text, inner = _read(constant, outer)
            constants.append(text)
            names += inner
        else:
            constants.append(repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant))
    parameters = (code.co_varnames, code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
    text = repr((code.co_code, code.co_exceptiontable, code.co_names, parameters, constants))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest(), tuple(dict.fromkeys(names))


def _is_impure(attribute: str, owner: Any) -> bool:
    return attribute in _IMPURE_ATTRIBUTES or (owner, attribute) == ("torch", "load")
