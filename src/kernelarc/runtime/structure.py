"""What a callable is made of, without its weights' values, in words that mean the same in another process."""

import enum
import functools
import hashlib
import inspect
import types
from typing import Any

import torch

from .state import State

_VALUES = (bool, int, float, str, slice, enum.Enum, torch.dtype, torch.device, types.NoneType)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


@functools.lru_cache(1024)
def _code(function: types.FunctionType) -> str:
    """By its source, since bytecode differs between Pythons. Torch's own code is taken to keep its meaning."""
    if (function.__module__ or "").partition(".")[0] == "torch":
        return function.__name__
    code = function.__code__
    try:
        text = " ".join(inspect.getsource(code).split()) if code.co_name != "<lambda>" else ""
    except OSError:
        text = ""
    constants = [constant for constant in code.co_consts if isinstance(constant, _VALUES)]
    return f"{code.co_name} {_digest(text or repr((code.co_code, code.co_names, constants)))}"


def _described(value: Any) -> str:
    if isinstance(value, _VALUES):
        return repr(value)
    if isinstance(value, tuple):
        return f"({', '.join(map(_described, value))})"
    if isinstance(value, torch.Tensor):  # one that plans hold as a constant
        return f"tensor {_digest(repr(value.tolist()))}"
    if isinstance(value, types.MethodType | functools.partial):
        return _described(value.func if isinstance(value, functools.partial) else value.__func__)
    if isinstance(value, types.FunctionType):
        return _code(value)
    if isinstance(value, torch.nn.Module):
        return f"{type(value).__name__} with {_described(inspect.unwrap(type(value).forward))}"
    return str(getattr(value, "__name__", None) or type(value).__name__)


def structure_of(function: Any, state: State) -> dict[str, str]:
    found = {"its code": _described(function)}
    found |= {name: _described(value) for name, _, _, value in state.settings}
    found |= {f"the size of {name}": str(len(held)) for name, held in state.containers if len(held)}
    return found | {"the list of weights": _digest(repr([name for name, _ in state.places]))}


def first_difference(expected: dict[str, str], found: dict[str, str]) -> str | None:
    for name in expected | found:
        if expected.get(name) != found.get(name):
            return f"{name} is {found.get(name, 'absent')}, and was {expected.get(name, 'absent')} in the search"
    return None
