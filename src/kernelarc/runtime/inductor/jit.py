"""Inductor just in time: `torch.compile` with the safe options, and what becomes of the calls after the first."""

import functools
import importlib.util
import itertools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import torch

from ..dispatch.tree import share_memory, tensors_in
from ..torch_compat.core import count_dispatch_modes, is_any_autocast_enabled
from .direct import Direct, Moving
from .options import safe_settings

Function = Callable[..., Any]
_numbers = itertools.count()


class WarmUp(Protocol):
    is_on: bool

    def may_compile(self) -> bool: ...


class _Code(NamedTuple):
    compiling: Function
    frozen: Function  # runs what has been compiled so far, and all else eagerly


def compiled(
    *,
    entry: str = "run",
    mutates: bool = False,
    direct: bool = False,
    once: bool = False,
    warm_up: WarmUp | None = None,
    moving: Moving | None = None,
    **settings: Any,
) -> Callable[[Function | ModuleType], Function]:
    """Gives a decorator for a function, or for a module whose function is `entry`. `settings` go to `torch.compile`.

    A function that updates an input `mutates`, and runs eagerly where its inputs overlap.

    Dynamo checks each call, and compiles again if it must. Three options change that:
    - `direct` leaves Dynamo out, for a function of tensors whose caller has checked all but the `moving` sizes.
    - `once` compiles in the first call only, for a function that reads numbers back from its tensors.
    - `warm_up` compiles only when that allows it, for a shape bucket whose sizes change along the `moving` axes.
    """

    def decorate(target: Function | ModuleType) -> Function:
        function: Function = getattr(target, entry) if isinstance(target, ModuleType) else target
        if direct:
            return _without_dynamo(function, mutates, Direct(function, moving, settings.get("options", {})))
        build = functools.cache(lambda: _build(target, safe_settings(settings), entry))
        if target is function and not (once or warm_up):
            code = build().compiling
        else:
            code = _compiling_if_allowed(build, once, warm_up, moving or {})
        return _apart_or_eagerly(code, function) if mutates else code

    return decorate


def _build(target: Function | ModuleType, settings: dict[str, Any], entry: str = "run") -> _Code:
    from ..torch_compat.inductor import dynamo

    if isinstance(target, ModuleType):
        copy = _private_copy(target)
        if hasattr(copy, "compiled_run"):  # a reference whose entry does more than compute
            return _Code(copy.compiled_run(**settings), dynamo.run(getattr(copy, entry)))
        target = _in_a_frame_of_its_own(copy, entry)
    return _Code(torch.compile(target, **settings), dynamo.run(target))


def _private_copy(module: ModuleType) -> Any:
    """Dynamo keeps eight variants of a code object at most, and caches modules by name. A copy has its own of both."""
    spec = importlib.util.spec_from_file_location(f"{module.__name__}_copy{next(_numbers)}", module.__file__)
    assert spec and spec.loader
    copy = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    return copy


def _in_a_frame_of_its_own(copy: Any, entry: str) -> Function:
    """The code of a decorator, such as `torch.no_grad()`, is the same in every copy."""
    function: Function = getattr(copy, entry)
    if getattr(function, "__globals__", None) is vars(copy):
        return function

    def run(*inputs: Any) -> Any:
        return function(*inputs)

    run.__code__ = run.__code__.replace(co_name=f"run_{next(_numbers)}")
    return run


def _compiling_if_allowed(build: Callable[[], _Code], once: bool, warm_up: WarmUp | None, moving: Moving) -> Function:
    is_new = True

    def call(*inputs: Any) -> Any:
        nonlocal is_new
        if (once and not is_new) or (warm_up and not warm_up.may_compile()):
            return build().frozen(*inputs)
        if warm_up and (is_new or warm_up.is_on):
            inputs = _marked_dynamic(inputs, moving)
        result = build().compiling(*inputs)
        is_new = False
        return result

    return call


def _marked_dynamic(inputs: Sequence[Any], moving: Moving) -> tuple[Any, ...]:
    from ..torch_compat.inductor import dynamo

    marked = list(inputs)
    for position, axes in moving.items():
        # A mark stays on its tensor, so it goes on an alias.
        marked[position] = inputs[position].detach().requires_grad_(inputs[position].requires_grad)
        dynamo.maybe_mark_dynamic(marked[position], list(axes))
    return tuple(marked)


def _apart_or_eagerly(code: Function, function: Function) -> Function:
    """Calls `function` where inputs overlap, and else its compiled `code`, whose checks do not see an overlap."""

    @functools.wraps(function)
    def call(*inputs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and share_memory(tensors_in(inputs)):
            return function(*inputs)
        return code(*inputs)

    return call


def tensors_for_compiled_code(inputs: Sequence[Any], mutates: bool) -> list[torch.Tensor] | None:
    """Gives None if the call must run eagerly: in a trace or a mode, or with updates to inputs that overlap."""
    if torch.compiler.is_dynamo_compiling():
        return None
    if is_any_autocast_enabled() or count_dispatch_modes():
        return None
    tensors = tensors_in(inputs)
    return None if mutates and share_memory(tensors) else tensors


def _without_dynamo(function: Function, mutates: bool, direct: Direct) -> Function:
    @functools.wraps(function)
    def call(*inputs: Any) -> Any:
        tensors = tensors_for_compiled_code(inputs, mutates)
        return direct(inputs, tensors) if tensors else function(*inputs)

    return call
