"""Private names with which Dynamo tells which graphs a call is, whatever `torch.compile` has been set to do."""

import contextlib
import importlib
import math
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import config, convert_frame, eval_frame, mutation_guard, utils
from torch._dynamo.hooks import Hooks
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._guards import TracingContext
from torch.autograd import grad_mode
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.fx.experimental import _config as shape_config
from torch.fx.node import _get_qualified_name
from torch.utils._sympy.printers import PythonPrinter

from . import amendments, operators
from .core import count_dispatch_modes, is_torch_overridden, is_transformed
from .settings import for_this_thread

enter_inference_mode = grad_mode._enter_inference_mode
exit_inference_mode = grad_mode._exit_inference_mode
_NO_LIMIT = 1 << 20
_SETTINGS = {
    "disable": False,
    "suppress_errors": False,
    # Dynamo counts the traces of all its users together, and at its limit it gives a function up for good.
    "recompile_limit": _NO_LIMIT,
    "accumulated_recompile_limit": _NO_LIMIT,
    # A call must give the same graph whichever calls came before it, in any process.
    "automatic_dynamic_shapes": False,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "specialize_float": True,
    "optimize_ddp": False,
    "allow_rnn": True,
    "record_runtime_overhead": False,  # two calls for the profiler, which take a third of a short call's time
}
_FOR_CHANGING_NUMBERS = {"automatic_dynamic_shapes": True, "specialize_float": False}
_RUN_EAGERLY_ONCE = ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)


def _without_duck_sizes() -> Any:
    """Two sizes that are equal by chance would be one symbol."""
    return for_this_thread(shape_config, {"use_duck_shape": False})


class Tracer:
    """Runs functions under Dynamo. A subclass says which frames may be traced, and what runs each graph."""

    def __init__(self, symbolic: bool) -> None:
        """With `symbolic`, every size but 0 and 1 is a symbol."""
        self._settings = _SETTINGS | {"assume_static_by_default": not symbolic}
        self._numbers: dict[CodeType, list[Any]] = {}
        amendments.install()
        eval_frame.TorchPatcher.patch()
        mutation_guard.install_generation_tagging_init()

        def backend(module: torch.fx.GraphModule, _: Any) -> Callable[..., Any]:
            return self.compile(module)

        hooks = Hooks()
        self._convert = convert_frame.catch_errors_wrapper(convert_frame.convert_frame(backend, hooks), hooks)

    def compile(self, module: torch.fx.GraphModule) -> Callable[..., Any]:
        raise NotImplementedError

    def may_trace(self, code: CodeType, has_traces: bool) -> bool:
        """A frame that may not be traced runs eagerly, with all that it calls."""
        raise NotImplementedError

    def failed(self, code: CodeType, error: Exception) -> None:
        """Is told of a trace that raised. Its frame runs eagerly, which raises what the user expects."""
        raise NotImplementedError

    def __call__(self, frame: Any, traces: Any, state: Any) -> Any:
        """Dynamo calls this for a frame that none of its earlier traces fits."""
        with convert_frame.compile_lock:
            if not self.may_trace(frame.f_code, traces is not None):
                return _RUN_EAGERLY_ONCE
            try:
                settings = for_this_thread(config, self._settings_for(frame))
                with settings, _without_duck_sizes(), amendments.standing_in():
                    return self._convert(frame, traces, state)
            except Exception as error:
                self.failed(frame.f_code, error)
                return _RUN_EAGERLY_ONCE

    def _settings_for(self, frame: Any) -> dict[str, Any]:
        """After a graph break, a number from `item()` differs in every call. Each value would take a trace."""
        if not frame.f_code.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX):
            return self._settings
        numbers = [value for value in frame.f_locals.values() if type(value) in (int, float)]
        if self._numbers.setdefault(frame.f_code, numbers) == numbers or not self._settings["assume_static_by_default"]:
            return self._settings
        return self._settings | _FOR_CHANGING_NUMBERS

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        before = set_eval_frame(self)  # type: ignore[arg-type]
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(before)


def in_a_frame_of_its_own(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Dynamo keeps its traces with a code object, and skips a library's."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=name, co_qualname=name, co_filename=f"<{name}>")
    call.__qualname__ = name
    return call


def obstacle_to_tracing() -> str:
    """Returns why a call must run as it is written, if it must."""
    if is_transformed():
        return "it was called with a tangent, or under torch.func"
    if count_dispatch_modes() or is_fx_symbolic_tracing() or torch.jit.is_tracing():
        return "another tracer or a dispatch mode is at work"
    if is_torch_overridden():  # it would act in the trace, and then on the graph's calls once more
        return "a function mode is at work"
    return ""


def guarded_sources() -> set[str]:
    """Returns the expressions whose values the present trace depends on, such as `L['args'][1]`."""
    guards = TracingContext.get().guards_context.dynamo_guards
    return {guard.name for guard in guards if guard.create_fn_name() in ("CONSTANT_MATCH", "EQUALS_MATCH")}


class SizeGuard:
    """A condition of a trace on its symbolic sizes."""

    def __init__(self, expression: Any) -> None:
        self.symbols = set(map(str, expression.free_symbols))
        self._code = compile(PythonPrinter().doprint(expression), "<guard>", "eval")

    def holds(self, values: dict[str, int]) -> bool:
        with contextlib.suppress(ArithmeticError, NameError):
            return bool(eval(self._code, {"math": math, "torch": torch}, values))
        return False


def size_guards() -> list[SizeGuard]:
    """Returns those of the present trace."""
    shape_env: Any = TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
    return [SizeGuard(shape_env.replace(guard.expr)) for guard in shape_env.guards]


def last_guard_failure(code: CodeType) -> str:
    reasons = utils.guard_failures.get(code) or [""]
    return str(reasons[-1]).strip().partition("\n")[0].partition(": ")[2].partition("  # ")[0].strip()


def public_name(function: Any) -> str | None:
    """Returns an expression that gives this very function, in any process that has imported its library."""
    try:
        name = _get_qualified_name(function).replace("_operator.", "operator.")
        name = name if "." in name else f"builtins.{name}"
        library, *path = name.split(".")
        found = importlib.import_module(library) if library in ("torch", "operator", "math", "builtins") else None
        for part in path:
            found = getattr(found, part)
    except (AttributeError, RuntimeError):
        return None
    if operators.name_of(function) and operators.name_of(found) == operators.name_of(function):
        return name  # torch makes a new handle once an earlier definition of the name has been collected
    return name.removeprefix("builtins.") if found is function else None
