"""Private names for running and measuring a candidate. No export carries this."""

import copy
import importlib
import os
from types import ModuleType
from typing import Any

import torch
from torch._C import DisableTorchFunction as DisableTorchFunction
from torch._C import TensorBase as TensorBase
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

DisableTorchDispatch = torch._C._DisableTorchDispatch
spin = torch.cuda._sleep  # keeps the GPU busy for so many cycles
demangle = torch._C._demangle


def set_allocator_settings(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def start_memory_profiler() -> None:
    """Starts the legacy profiler, since the newer one prints to the terminal."""
    settings = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(settings)


def stop_memory_profiler() -> list[list[Any]]:
    """Gives each thread's events."""
    return torch.autograd._disable_profiler_legacy()


def inductor_module(name: str) -> ModuleType:
    return importlib.import_module(f"torch._inductor.{name}")


def build_atomically() -> None:
    """Inductor's compiler writes to the very path that Inductor trusts, so a kill would leave half a library there."""
    builder = inductor_module("cpp_builder").CppBuilder
    build = builder.build

    def build_beside(self: Any) -> None:
        target = self._target_file
        unfinished = copy.copy(self)
        unfinished._output = self._output.replace(target, f"{target}.unfinished")
        build(unfinished)
        os.replace(f"{target}.unfinished", target)

    builder.build = build_beside
