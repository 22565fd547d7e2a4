"""Tells a backend of `torch.compile` what Dynamo does not: each call, and each graph break. This imports Dynamo."""

import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch._dynamo import config, eval_frame, external_utils, symbolic_convert

from .core import count_dispatch_modes

CallHook = Callable[[], Callable[[], None]]  # runs before a call, and returns what runs after it
_WRAPPER = external_utils.wrap_inline(len).__code__  # the frame in which Dynamo traces a module of torch's own
_wrappers = weakref.WeakKeyDictionary[type, CodeType]()


def uses(callback: Any, backend: Any) -> bool:
    """Whether this callback or compiler of Dynamo's stands for the backend."""
    found = eval_frame.innermost_backend(callback)
    return getattr(found, "compiler_fn", found) is backend


def hook_calls(backend: Any, hook: CallHook) -> None:
    """Runs `hook` around each call of what is compiled with this backend from now on. Dynamo does not trace it."""
    original = eval_frame._TorchDynamoContext.__call__

    @functools.wraps(original)
    def compile_with_hook(context: Any, function: Any) -> Any:
        if uses(context.callback, backend):
            _keep_classes_apart(function)
            if hook not in context.enter_exit_hooks:
                context.enter_exit_hooks.append(hook)
        return original(context, function)

    type.__setattr__(eval_frame._TorchDynamoContext, "__call__", compile_with_hook)


def _keep_classes_apart(function: Any) -> None:
    """Gives each class its own wrapper. Once Dynamo had given the shared one up for an LSTM, all would run eagerly."""
    module = getattr(function, "__wrapped__", None)
    if getattr(function, "__code__", None) is _WRAPPER and isinstance(module, torch.nn.Module):
        function.__code__ = _wrappers.setdefault(type(module), _WRAPPER.replace())


def hook_graph_breaks(backend: Any, hook: Callable[[str, str], None]) -> None:
    """Gives `hook` the place and cause of what Dynamo cannot trace for this backend, even if no graph comes of it."""
    original = symbolic_convert.InstructionTranslatorBase.log_graph_break

    @functools.wraps(original)
    def log_graph_break(tracer: Any, code_options: Any, reason: str, exc: Any) -> None:
        if not exc.logged and uses(tracer.output.compiler_fn, backend):
            hook(_place_of(exc), str(exc).strip().partition("\n")[0])
        original(tracer, code_options, reason, exc)

    type.__setattr__(symbolic_convert.InstructionTranslatorBase, "log_graph_break", log_graph_break)


def _place_of(error: Exception) -> str:
    """Returns the innermost line that is not in one of Dynamo's own wrappers, if there is one."""
    for frame in reversed(getattr(error, "real_stack", None) or ()):
        path = Path(frame.filename)
        if "_dynamo" not in path.parts:
            return f"{path.name}:{frame.lineno}"
    return ""


def why_dynamo_is_off() -> str:
    """Returns why Dynamo would trace no frame at all in this thread now. It is empty if it would."""
    if config.disable:
        return "torch._dynamo.config.disable is set"
    if eval_frame._stance.stance != "default":
        return f"the compiler's stance is {eval_frame._stance.stance}"
    return "a dispatch mode is at work" if count_dispatch_modes() else ""
