"""Private names of the processes in which Inductor builds its kernels. This imports Inductor."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from torch._inductor import async_compile
from torch._inductor.codecache import CodeCacheFuture

from .inductor import compile_lock


def start() -> None:
    """They take seconds to import torch. Until they are ready, Inductor builds one kernel after another."""
    async_compile.maybe_warm_pool()


class _PendingKernel:
    """Stands in for a kernel among the globals of Inductor's module, until the module first uses it."""

    def __init__(self, scope: dict[str, Any], name: str) -> None:
        self._scope = scope
        self._name = name
        self._future = scope[name]

    def _kernel(self) -> Any:
        with compile_lock:
            if self._scope[self._name] is self:
                self._scope[self._name] = self._future.result()
        return self._scope[self._name]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._kernel()(*args, **kwargs)


@contextlib.contextmanager
def without_waiting() -> Iterator[None]:
    """What this thread compiles in the block waits for its kernels only when it runs. Hold the compile lock."""
    compiler: Any = async_compile.AsyncCompile
    wait = compiler.wait
    is_this_thread = ContextVar("", default=False)
    token = is_this_thread.set(True)

    def wait_later(self: Any, scope: dict[str, Any]) -> None:
        if is_this_thread.get():
            futures = [name for name, value in scope.items() if isinstance(value, CodeCacheFuture)]
            for name in futures:
                scope[name] = _PendingKernel(scope, name)
        wait(self, scope)

    compiler.wait = wait_later
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, compiler, "wait", wait)
        stack.callback(is_this_thread.reset, token)
        yield
