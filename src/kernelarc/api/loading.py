"""A campaign's result as a callable, in this process."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import safetensors.torch
import torch

from kernelarc.campaign.summary import Summary, summarize
from kernelarc.export.formats import measured_result
from kernelarc.problem import examples
from kernelarc.problem.candidate import ENTRY, Candidate
from kernelarc.problem.errors import InputError, one_line
from kernelarc.problem.model import Problem
from kernelarc.runtime.imports.unpacking import unpacked
from kernelarc.runtime.interface import Interface
from kernelarc.runtime.plans import UNTUNED, PlanFailed, Plans, import_anew
from kernelarc.store.folder import read_campaign
from kernelarc.store.names import UNLIMITED

FUNCTION = "function"  # the setting with a function's interface and its saved copy
_PLAN_FAILED = "A plan has failed, so KernelArc runs the original for this call: {}"


def is_reference(result: Candidate) -> bool:
    return len(result.files) == 1


def plans_of(result: Candidate, summary: Summary | None = None) -> Plans:
    plans = Plans(None if is_reference(result) else unpacked(result.files) / result.entry)
    plans.measured = summary.shapes if summary else ()
    return plans


def _import_reference(problem: Problem) -> ModuleType:
    try:
        return import_anew(unpacked({ENTRY: problem.reference}) / ENTRY)
    except ImportError as error:
        raise InputError(f"the campaign's result cannot be loaded here: {one_line(error)}") from error


class Run:
    """The `run` of a problem's result. The reference takes a call that has no plan, or whose plan fails."""

    def __init__(self, reference: Callable[..., Any], plans: Plans) -> None:
        functools.update_wrapper(self, reference, updated=())
        self.original = reference
        self.fallbacks = 0  # the calls whose plan failed
        self._signature = inspect.signature(reference)
        self._plans = plans

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if named:
            inputs = self._signature.bind(*inputs, **named).args
        try:
            if self._plans.unusable:
                raise PlanFailed(self._plans.unusable)
            returned = self._plans.call(self._plans.solution.run, inputs)
        except PlanFailed as failure:
            returned = self.original(*inputs)
            failure.blame_the_plan()
            self.fallbacks += 1
            if self.fallbacks == 1:
                warnings.warn(_PLAN_FAILED.format(failure), stacklevel=2)
        return self.original(*inputs) if returned is UNTUNED else returned


def load(folder: str | os.PathLike[str]) -> Callable[..., Any]:
    """The result of a campaign, with no search. That runs the campaign's code: load only folders that you trust."""
    with read_campaign(Path(folder)) as store:
        result = measured_result(store)
        problem = store.problem()
        is_gpu = store.setups()[store.setting("setup")].is_gpu
        device = store.setting("device") or ("cuda" if is_gpu else "cpu")  # a resume may have named none
        function = store.setting(FUNCTION)
        summary = summarize(store) if function else None
        is_constrained = store.setting("deterministic") or store.setting("max_extra_bytes") != UNLIMITED
    assert problem
    if problem.origin != "function":
        plans = plans_of(result)
        run: Callable[..., Any] = (plans.reference or _import_reference(problem)).run
        return run if is_reference(result) else Run(run, plans)

    # These import Dynamo, which a problem's result does without.
    from kernelarc.api.default_plans import DefaultPlans
    from kernelarc.api.pickled_campaigns import PickledKernel
    from kernelarc.capture import saved_copy
    from kernelarc.runtime.kernel import Kernel

    kind = torch.device(device).type
    if function is None:
        return PickledKernel(_import_reference(problem), _saved_weights(problem, device), plans_of(result), kind)
    original = saved_copy.load(function["copy"], problem, device)
    interface = Interface.from_json(function["interface"])
    return Kernel(original, plans_of(result, summary), interface, None, None if is_constrained else DefaultPlans)


def _saved_weights(problem: Problem, device: str) -> dict[str, torch.Tensor]:
    if not (spec := next((spec for spec in problem.workloads[0].inputs if spec.kind == "weights"), None)):
        return {}
    tensors = safetensors.torch.load_file(problem.files[spec.digest], device)
    return examples.rebuild(spec.layout, tensors.__getitem__)  # type: ignore[no-any-return]
