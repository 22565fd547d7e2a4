"""Whether a function reaches nothing but its arguments, constants and code. If so, a digest says all that it does."""

import builtins
import dis
import enum
import functools
import hashlib
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .torch_compat import operators

_LIBRARIES = ("torch", "triton", "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools")
_CONSTANTS = (bool, int, float, complex, str, bytes, range, type(None), type(...), torch.dtype, torch.device)
_IMPURE_BUILTINS = {"__import__", "breakpoint", "eval", "exec", "globals", "id", "input", "open", "print", "setattr"}
# Through these attributes, even torch gives something that differs from call to call.
_IMPURE_ATTRIBUTES = {"__globals__", "distributed", "is_grad_enabled", "is_inference_mode_enabled", "os", "sys"}
_CLASS_RECORDS = {
    *("__annotations__", "__dict__", "__doc__", "__firstlineno__", "__module__"),
    *("__slotnames__", "__static_attributes__", "__weakref__"),
}


class NotClosed(Exception):
    """Says what else the function reaches."""


class _Code(NamedTuple):
    digest: str
    globals: tuple[str, ...]  # that it reads
    attributes: tuple[str, ...]  # that it may read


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
    if type(value).__module__ == "typing":  # of an annotation
        return repr(value)
    if isinstance(value, type) and value.__module__ != "builtins":
        return _class(value, seen)
    if type(value) in (staticmethod, classmethod):
        return type(value).__name__ + _described(value.__func__, name, seen)
    if type(value) is property:
        return "property" + _described((value.fget, value.fset), name, seen)
    if isinstance(value, enum.Enum):
        return _described((type(value), value.name), name, seen)
    if type(value).__module__.startswith("triton.") and hasattr(value, "fn"):  # a kernel, or its autotuner
        return repr([_described(value.fn, name, seen), list(map(str, getattr(value, "configs", ())))])
    raise NotClosed(f"{name} is a {type(value).__name__}")


def _class(kind: type, seen: dict[int, int]) -> str:
    """Its instances live only as long as the call that makes them."""
    if id(kind) in seen:
        return f"class {seen[id(kind)]}"
    seen[id(kind)] = len(seen)
    members = {name: member for name, member in vars(kind).items() if name not in _CLASS_RECORDS}
    bases = kind.__bases__
    if issubclass(kind, enum.Enum):
        methods = {name: member for name, member in members.items() if not name.startswith("_")}
        members = methods | {name: member.value for name, member in kind.__members__.items()}
        bases = ()
    described = [(name, _described(member, f"{kind.__name__}.{name}", seen)) for name, member in members.items()]
    return repr([kind.__name__, _described(bases, kind.__name__, seen), sorted(described)])


def _function(function: types.FunctionType, name: str, seen: dict[int, int]) -> str:
    if id(function) in seen:
        return f"function {seen[id(function)]}"
    seen[id(function)] = len(seen)
    code = function.__code__
    try:
        cells = dict(zip(code.co_freevars, (cell.cell_contents for cell in function.__closure__ or ()), strict=True))
    except ValueError as error:
        raise NotClosed(f"{name} reads a variable that is not assigned") from error
    mode = getattr(cells.get("ctx_factory"), "__self__", None)
    if code.co_name == "decorate_context" and isinstance(mode, torch.no_grad | torch.inference_mode):
        return repr([type(mode).__name__, getattr(mode, "mode", None), _described(cells.get("func"), name, seen)])
    if _is_from_a_library(function):
        if not _is_from_a_library(getattr(function, "__wrapped__", function)):
            raise NotClosed(f"{name} has a decorator")
        return f"{function.__module__}.{function.__name__}"
    if vars(function).keys() - {"__wrapped__"}:
        raise NotClosed(f"{name} has attributes")
    text, global_names, attributes = _read(code)
    scope = function.__globals__
    reached = cells | {one: scope[one] if one in scope else getattr(builtins, one, ...) for one in global_names}
    reached["a default argument"] = (function.__defaults__, tuple((function.__kwdefaults__ or {}).items()))
    described = [_described(value, own, seen) for own, value in reached.items()]
    return repr([text, *described, *_replacements(attributes)])


def _replacements(attributes: tuple[str, ...]) -> Iterator[tuple[str, bytes]]:
    """Yields the code that stands in the place of torch's own functions of these names."""
    for members, name in _members_of_torch(attributes):
        member = members.get(name)
        if type(member) is types.FunctionType and not _is_from_a_library(member):
            yield name, member.__code__.co_code


@functools.lru_cache(1024)
def _members_of_torch(attributes: tuple[str, ...]) -> list[tuple[Mapping[str, Any], str]]:
    owners = (torch, torch.nn.functional, torch.linalg, torch.fft, torch.special, torch.Tensor)
    return [(vars(owner), name) for owner in owners for name in attributes if name in dir(owner)]


def _is_from_a_library(function: Any) -> bool:
    """A decorator takes on the module name of what it wraps, but not its globals."""
    return _is_library(getattr(function, "__globals__", {}).get("__name__"))


@functools.lru_cache(1024)
def _read(code: types.CodeType, outer: tuple[str, ...] | None = None) -> _Code:
    """`outer` are the variables that outlive a call."""
    outer = code.co_freevars if outer is None else tuple(name for name in outer if name in code.co_freevars)
    names = []
    before = None
    for step in dis.get_instructions(code):
        is_assignment = step.opname.startswith(("STORE_", "DELETE_"))
        is_to_an_instance = step.opname == "STORE_ATTR" and before == "self" and code.co_name == "__init__"
        is_lasting = step.opname.endswith(("_GLOBAL", "_ATTR")) or step.argval in outer
        if is_assignment and is_lasting and not is_to_an_instance:
            raise NotClosed(f"{code.co_name} assigns to {step.argval}")
        if step.opname == "IMPORT_NAME" and not _is_library(step.argval):
            raise NotClosed(f"{code.co_name} imports {step.argval}")
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM") and _is_impure(step.argval, before):
            raise NotClosed(f"{code.co_name} uses {step.argval}")
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.append(step.argval)
        before = step.argval
    constants = []
    attributes = code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = _read(constant, outer)
            constants.append(inner.digest)
            names += inner.globals
            attributes += inner.attributes
        else:
            constants.append(repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant))
    parameters = (code.co_varnames, code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
    text = repr((code.co_code, code.co_exceptiontable, code.co_names, parameters, constants))
    return _Code(hashlib.sha256(text.encode(errors="replace")).hexdigest(), tuple(dict.fromkeys(names)), attributes)


def _is_impure(attribute: str, owner: Any) -> bool:
    return attribute in _IMPURE_ATTRIBUTES or (owner, attribute) == ("torch", "load")
