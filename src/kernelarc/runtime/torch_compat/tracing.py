"""Private names for tracing a reference. This imports no Dynamo."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._subclasses.fake_tensor import DataDependentOutputException as DataDependentOutputException
from torch._subclasses.fake_tensor import DynamicOutputShapeException as DynamicOutputShapeException
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily

from .core import count_dispatch_modes

# A trace records changes of mode as calls of these.
enter_autocast = torch.amp.autocast_mode._enter_autocast
exit_autocast = torch.amp.autocast_mode._exit_autocast
set_grad_enabled = torch._C._set_grad_enabled


def through_compiled_functions() -> contextlib.AbstractContextManager[Any]:
    """Lets a trace follow the Python of a function that `torch.compile` has wrapped."""
    config = sys.modules.get("torch._dynamo.config")  # without it, there is no such function
    return config.patch(error_on_nested_fx_trace=False) if config else contextlib.nullcontext()


def functional_collectives() -> tuple[dict[Any, Any], dict[Any, str]]:
    """Returns each collective that has a form made of operators with that form, and the names of the reductions."""
    from torch.distributed import _functional_collectives

    return _functional_collectives.traceable_collective_remaps, _functional_collectives.REDUCE_OP_TO_STR


class _UncompiledUnderModes:
    """Under a dispatch mode, Dynamo marks a function as never to be compiled. `torch.cond` then fails for good.

    So it is kept out while a mode watches. Its stance is global, and comes back when the last thread has left.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._restoring = contextlib.ExitStack()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        if not count_dispatch_modes():
            yield
            return
        with self._lock:
            if not self._inside:
                self._restoring.enter_context(torch.compiler.set_stance("force_eager"))
            self._inside += 1
        try:
            yield
        finally:
            with self._lock:
                self._inside -= 1
                if not self._inside:
                    self._restoring.close()


uncompiled_under_modes = _UncompiledUnderModes()
