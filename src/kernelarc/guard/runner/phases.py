"""Tells the judge when a first call is compiling, so that the device serves other candidates meanwhile."""

import contextlib
import functools
import subprocess
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
from cuda.bindings import nvrtc

from kernelarc.runtime.torch_compat.inductor import dynamo, inductor
from kernelarc.runtime.torch_compat.measuring import inductor_module, is_in_backward

COMPILING = "compiling"
TUNING = "tuning"
RUNNING = "running"
_BENCHMARKER = inductor_module("runtime.benchmarking").benchmarker


class Phases:
    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        self._stack: list[str] = []
        dynamo.on_compile_start(lambda _: self._enter(COMPILING))
        dynamo.on_compile_end(lambda _: self._leave())
        for owner, name in ((triton, "compile"), (triton.compiler, "compile"), (subprocess, "check_call")):
            self._wrap(owner, name, COMPILING)
        self._wrap(dynamo, "optimize", COMPILING)  # its first call takes seconds to import Inductor
        self._wrap(torch.export, "export", COMPILING)
        for name in ("compile", "aoti_compile_and_package"):  # without Dynamo
            self._wrap(inductor, name, COMPILING)
        self._wrap(nvrtc, "nvrtcCompileProgram", COMPILING)
        self._wrap(_BENCHMARKER, "benchmark_gpu", TUNING)  # Inductor times its own variants as it compiles

    @contextlib.contextmanager
    def announced(self) -> Iterator[None]:
        self._stack = [RUNNING]
        try:
            yield
        finally:
            self._stack = []

    def _is_watching(self) -> bool:
        """On a GPU a backward pass runs, and compiles, on autograd's own thread, while the main one waits."""
        return bool(self._stack) and (is_in_backward() or threading.current_thread() is threading.main_thread())

    def _enter(self, phase: str) -> None:
        if self._is_watching():
            if phase != self._stack[-1]:
                self._announce(phase)
            self._stack.append(phase)

    def _leave(self) -> None:
        if self._is_watching() and self._stack.pop() != self._stack[-1]:
            self._announce(self._stack[-1])

    def _wrap(self, owner: Any, name: str, phase: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def during(*args: Any, **kwargs: Any) -> Any:
            self._enter(phase)
            try:
                return original(*args, **kwargs)
            finally:
                self._leave()

        setattr(owner, name, during)
