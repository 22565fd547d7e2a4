"""A campaign's result as a callable that stands in for the user's function."""

import functools
import importlib.util
import itertools
import os
import sys
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from kernelarc.api.calls import Binder
from kernelarc.api.state import State
from kernelarc.export.formats import measured_result
from kernelarc.gpu.unpacking import unpacked
from kernelarc.problem import examples
from kernelarc.problem.bridge import Weights, filled
from kernelarc.problem.candidate import ENTRY, Candidate
from kernelarc.problem.errors import InputError, one_line
from kernelarc.problem.model import Problem
from kernelarc.store.folder import read_campaign

_UNTUNED = object()
_numbers = itertools.count()


class Kernel:
    """Calls like the examples go to the result, with the weights as they are now. Others go to the original."""

    def __init__(
        self, original: Callable[..., Any], result: Candidate, binder: Binder, outline: Any, device: str
    ) -> None:
        functools.update_wrapper(self, original, updated=())
        self.original, self.fallbacks = original, 0
        self._binder, self._state, self._outline, self._device = binder, State(original), outline, device
        self._run = None
        if len(result.files) > 1:  # or the result is the reference
            solution = _import(result)
            solution.reference = types.SimpleNamespace(run=lambda *_: _UNTUNED)  # type: ignore[attr-defined]
            self._run = solution.run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._run is None or torch.compiler.is_compiling():
            return self._call_original(args, kwargs)
        if (weights := self._state.current_weights()) is None:
            why = f"{self._state.change() or 'a tied or constant tensor'} has changed"
        elif torch.is_autocast_enabled(self._device):
            why = "autocast is on"
        elif (inputs := self._binder.inputs(args, kwargs)) is None:
            why = "its arguments are unlike the examples'"
        elif (returned := self._run(*inputs, weights) if weights else self._run(*inputs)) is _UNTUNED:
            why = (
                "no plan is for these shapes, strides, dtypes and values"
                + ", or they need gradients" * torch.is_grad_enabled()
            )
        else:
            return returned if self._outline is None else filled(self._outline, iter(returned))
        self.fallbacks += 1
        if self.fallbacks == 1:
            warnings.warn(
                f"KernelArc runs the original for this call: {why}. `fallbacks` counts such calls", stacklevel=2
            )
        return self._call_original(args, kwargs)

    def _call_original(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(self.original, torch.nn.Module) and vars(self.original).get("forward") is self:
            return type(self.original).forward(self.original, *args, **kwargs)
        return self.original(*args, **kwargs)


def _import(candidate: Candidate) -> types.ModuleType:
    """A copy of its own, every time."""
    folder = unpacked(candidate.files)
    spec = importlib.util.spec_from_file_location(
        f"kernelarc_{candidate.id}_{next(_numbers)}", folder / candidate.entry
    )
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except ImportError as error:
        raise InputError(f"the campaign's result cannot be loaded here: {one_line(error)}") from error
    return module


def load(folder: str | os.PathLike[str]) -> Callable[..., Any]:
    """The result of a campaign, with no search. That runs the campaign's code: load only folders that you trust."""
    with read_campaign(Path(folder)) as store:
        result, problem, is_gpu = measured_result(store), store.problem(), store.setups()[store.setting("setup")].is_gpu
        device = store.setting("device") or ("cuda" if is_gpu else "cpu")  # a resume may have named none
    assert problem
    if problem.origin != "function":
        return _import(result).run  # type: ignore[no-any-return]
    saved = _import(Candidate(files={ENTRY: problem.reference})).SAVED
    Weights(saved["places"]).write(_saved_weights(problem, device))
    binder = Binder(saved["function"], saved["inputs"], saved["constants"])
    return Kernel(saved["function"], result, binder, saved["outline"], torch.device(device).type)


def _saved_weights(problem: Problem, device: str) -> dict[str, torch.Tensor]:
    if (spec := problem.workloads[0].inputs[-1]).kind != "weights":
        return {}
    tensors = safetensors.torch.load_file(problem.files[spec.digest], device)
    return examples.rebuild(spec.layout, tensors.__getitem__)  # type: ignore[no-any-return]
