"""A result's code, loaded so that a plan which cannot be built leaves the call to the original."""

import importlib.util
import itertools
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from .bridge import flattened
from .torch_compat.core import StopRecomputation
from .torch_compat.operators import keep_handles_alive

UNTUNED = object()  # what a result returns for a call that it has no plan for
NO_PLAN = "no plan is for this device, these shapes, strides, dtypes and scalars, and these gradients"
_numbers = itertools.count()


class PlanFailed(Exception):
    """The inputs are as they were before the call, so the original can take it."""

    def __init__(self, why: str, trial: "_Trial | None" = None) -> None:
        super().__init__(why)
        self._trial = trial

    def blame_the_plan(self) -> None:
        """Once the original has taken the same call, the inputs were not at fault, and building again is no use."""
        if self._trial and not isinstance(self.__cause__, torch.OutOfMemoryError):
            self._trial.failure = str(self)


def described(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:300]


def _memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its bytes from the first element to the last. Writing to them leaves the tensor's version as it is."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    start = int(tensor.storage_offset()) * tensor.itemsize
    return memory.set_(tensor.untyped_storage(), start, [(last + 1) * tensor.itemsize], [1])


def _backed_up(inputs: Sequence[Any]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each tensor's memory with a copy of it, which is on the host so that the plan has the device's room."""
    tensors = [leaf for leaf in flattened(inputs) if isinstance(leaf, torch.Tensor) and leaf.numel()]
    if any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing():
        return []  # nothing runs now, and the copies would become part of the caller's graph
    return [(memory, memory.to("cpu", copy=True)) for memory in map(_memory_of, tensors)]


class _Trial:
    """Calls a plan. It builds its parts as it first meets them, when an earlier part may have updated an input."""

    def __init__(self, plan: Callable[..., Any], plans: "Plans") -> None:
        self._plan = plan
        self._plans = plans
        self._built: set[tuple[bool, bool]] = set()  # Dynamo compiles for each of these modes
        self.failure = ""

    def __call__(self, *inputs: Any) -> Any:
        mode = (torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        if mode in self._built:
            return self._plan(*inputs)
        result = self._attempt(inputs, self._plans.updates)
        self._built.add(mode)
        return result

    def _attempt(self, inputs: Sequence[Any], updates: bool) -> Any:
        if self.failure:
            raise PlanFailed(self.failure)
        backups = []
        try:
            if updates:
                backups = _backed_up(inputs)
            return self._plan(*inputs)
        except StopRecomputation:
            raise
        except Exception as error:
            for memory, backup in backups:
                if not memory.cpu().equal(backup):
                    memory.copy_(backup)
            raise PlanFailed(described(error), self) from error


class _WarmUp(_Trial):
    """Calls the plans of shape buckets. Any such call may build, but only on copies of what is updated."""

    def __call__(self, *inputs: Any) -> Any:
        return self._attempt(inputs, updates=False)


class Plans:
    """A result's code. The kernels of identical layers share it."""

    def __init__(self, entry: Path | None) -> None:
        """With no `entry`, nothing beat the original."""
        self.solution: Any = None
        self.reference: Any = None  # the copy that the solution carries
        self.unusable = ""
        self.measured: Sequence[Any] = ()  # the search's summary of each shape, if its campaign is at hand
        self.updates = True  # whether a call may write to its inputs or weights
        if entry:
            try:
                self.solution = import_anew(entry)
            except Exception as error:
                self.unusable = f"the result cannot be loaded here ({described(error)})"
        if self.solution:
            self._take_over(vars(self.solution))

    def _take_over(self, names: dict[str, Any]) -> None:
        self.reference = names.get("reference")
        names["reference"] = types.SimpleNamespace(run=lambda *_: UNTUNED, forward=lambda *_: UNTUNED)
        table = names.get("PLANS", {})
        table.update({key: plan and _Trial(plan, self) for key, plan in table.items()})
        if warm_up := names.get("WARM_UP"):
            warm_up.is_on = True
            warm_up.run = _WarmUp(warm_up.run, self)
        if ranges := names.get("RANGES"):  # of a result that a campaign stored before there was a Dispatcher
            ranges.warms_up = True
            ranges.plan = _WarmUp(ranges.plan, self)

    def call(self, entry: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """Calls one of the solution's functions. Raises PlanFailed wherever the original can still take the call."""
        try:
            return entry(*inputs)
        except (PlanFailed, StopRecomputation):
            raise
        except Exception as error:
            if self.updates:
                raise
            raise PlanFailed(described(error)) from error


def import_anew(entry: Path) -> types.ModuleType:
    """A copy of its own, every time."""
    spec = importlib.util.spec_from_file_location(f"{__name__.replace('.', '_')}_{next(_numbers)}", entry)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    keep_handles_alive()
    spec.loader.exec_module(module)
    return module
