"""Puts plans in the place of some statements of a function, or of a module's `forward`. The original is left alone."""

import enum
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch


def function_of(original: Any) -> tuple[Any, Any]:
    """What it calls, with its decorators, and the `self` of that if it has one."""
    called = original.forward if isinstance(original, torch.nn.Module) else original
    return (called.__func__, called.__self__) if isinstance(called, MethodType) else (called, None)


def substitute(original: Any, body: Any) -> Callable[..., Any]:
    """`body`, with the original's globals, closure, defaults and `self`."""
    decorated, owner = function_of(original)
    function = inspect.unwrap(decorated)
    cells = dict[str, Any]()
    for source in (body, function):
        cells |= dict(zip(source.__code__.co_freevars, source.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in body.__code__.co_freevars)
    made = FunctionType(body.__code__, function.__globals__, None, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    return made if owner is None else MethodType(made, owner)


def laid_out(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """The statements that follow may take views that rest on these strides."""
    return tensor if tensor.stride() == strides else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def settings_of(helper: Any, depth: int = 4) -> Any:
    """Returns the class and the attributes of an ordinary object, as values that a gate can tell. Others stay."""
    kind: Any = type(helper)
    if isinstance(helper, enum.Enum):
        return kind.__qualname__, helper.name
    is_ordinary = kind.__new__ is object.__new__ and hasattr(helper, "__dict__") and not hasattr(kind, "__slots__")
    if not (depth and is_ordinary):
        return helper
    return kind.__qualname__, {name: settings_of(item, depth - 1) for name, item in vars(helper).items()}
