"""A campaign's result as a callable, in this process."""

import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import safetensors.torch
import torch

from kernelarc.export.formats import measured_result
from kernelarc.gpu.unpacking import unpacked
from kernelarc.problem import examples
from kernelarc.problem.candidate import ENTRY, Candidate
from kernelarc.problem.errors import InputError, one_line
from kernelarc.problem.model import Problem
from kernelarc.runtime.bridge import Weights
from kernelarc.runtime.kernel import Interface, Kernel, Plans, import_anew
from kernelarc.store.folder import read_campaign


def is_reference(result: Candidate) -> bool:
    return len(result.files) == 1


def plans_of(result: Candidate) -> Plans:
    if (plans := Plans(None if is_reference(result) else unpacked(result.files) / result.entry)).unusable:
        raise InputError(plans.unusable)
    return plans


def _import(candidate: Candidate) -> ModuleType:
    try:
        return import_anew(unpacked(candidate.files) / candidate.entry)
    except ImportError as error:
        raise InputError(f"the campaign's result cannot be loaded here: {one_line(error)}") from error


def load(folder: str | os.PathLike[str]) -> Callable[..., Any]:
    """The result of a campaign, with no search. That runs the campaign's code: load only folders that you trust."""
    with read_campaign(Path(folder)) as store:
        result, problem, is_gpu = measured_result(store), store.problem(), store.setups()[store.setting("setup")].is_gpu
        device = store.setting("device") or ("cuda" if is_gpu else "cpu")  # a resume may have named none
    assert problem
    if problem.origin != "function":
        return _import(result).run  # type: ignore[no-any-return]
    saved = _import(Candidate(files={ENTRY: problem.reference})).SAVED | {"device": torch.device(device).type}
    Weights(saved["places"]).write(_saved_weights(problem, device))
    interface = Interface(**{name: saved[name] for name in Interface._fields if name in saved})
    return Kernel(saved["function"], plans_of(result), interface)


def _saved_weights(problem: Problem, device: str) -> dict[str, torch.Tensor]:
    if not (spec := next((spec for spec in problem.workloads[0].inputs if spec.kind == "weights"), None)):
        return {}
    tensors = safetensors.torch.load_file(problem.files[spec.digest], device)
    return examples.rebuild(spec.layout, tensors.__getitem__)  # type: ignore[no-any-return]
