"""Launches Inductor's Triton kernels past their autotuners, once those have chosen. This imports Inductor.

In torch 2.11 an autotuner takes about as long as the launch, and a training step often waits for the host.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.autograd import profiler

from .amendments import wrap

HAS_OWN_SHORTCUT = hasattr(CachingAutotuner, "_build_fast_launcher")  # as torch 2.13 has


class _Kernel:
    """Stands in for an autotuner among the globals of Inductor's module."""

    def __init__(self, tuner: Any) -> None:
        self._tuner = tuner
        self._run: Callable[..., Any] = self._first_run

    @property
    def run(self) -> Any:
        return self._tuner.run if profiler._is_profiler_enabled else self._run  # the autotuner names it in a trace

    def _first_run(self, *args: Any, **kwargs: Any) -> Any:
        result = self._tuner.run(*args, **kwargs)
        # Triton's own launcher may need the allocator that the autotuner sets.
        static = (launcher for launcher in self._tuner.launchers if getattr(launcher, "_is_static", False))
        self._run = next(static, self._tuner.run)
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tuner, name)


@functools.cache
def skip_autotuners(our_pass: type) -> None:
    """Changes only the modules that are loaded under options with this pass, which a backward graph keeps."""

    def wait(compiler: Any, original: Any, scope: dict[str, Any]) -> None:
        original(compiler, scope)
        if isinstance(config.post_grad_custom_post_pass, our_pass):
            scope |= {name: _Kernel(value) for name, value in scope.items() if type(value) is CachingAutotuner}

    if not HAS_OWN_SHORTCUT:
        wrap(AsyncCompile, "wait", wait)
