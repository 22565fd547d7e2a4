"""Puts plans in the place of some statements of a function, or of a module's `forward`. The original is left alone."""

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
