"""Checks what a run is given against what its campaign remembers."""

from pathlib import PurePosixPath
from typing import Any

from kernelarc.agents.declared import declared_knobs
from kernelarc.guard.judge.syntax import inspect_source
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.gathering import CUDA_HELPER
from kernelarc.problem.locate import is_same_problem
from kernelarc.problem.model import Problem
from kernelarc.store.folder import Store

_BUILDS_AN_EXTENSION = "\nrun = build(Path(__file__).parent / 'sources_"


def require_usable(start: Candidate) -> None:
    if failure := inspect_source(start):
        raise InputError(f"--start cannot be used: {failure.reason}")
    declared_knobs(start)


def reconcile_problem(store: Store, problem: Problem) -> Problem:
    if (saved := store.problem()) is None:
        store.save_problem(problem)
        return problem
    if not is_same_problem(saved, problem):
        what = "other workloads or another version of it" if saved.name == problem.name else f"the problem {saved.name}"
        advice = f"choose another --out, or resume that one with `kernelarc optimize {store.folder}`"
        raise InputError(f"the campaign in {store.folder} holds {what}: {advice}")
    return problem.model_copy(update={"reference": saved.reference})


def _users_own(start: Candidate) -> dict[str, Any]:
    """Without the code that KernelArc adds to a candidate, which changes between releases."""
    files = {name: text for name, text in start.files.items() if PurePosixPath(name).name != CUDA_HELPER}
    files[start.entry] = files[start.entry].rpartition(_BUILDS_AN_EXTENSION)[2]
    return start.model_dump() | {"files": files}


def reconcile_start(store: Store, start: Candidate | None) -> Candidate | None:
    if identifier := store.setting("start"):
        saved = store.candidate(identifier)
        if start and _users_own(start) != _users_own(saved):
            raise InputError(f"the campaign in {store.folder} began from another --start: choose another --out")
        return saved
    if start:
        store.save_candidate(start)
        store.save_setting("start", start.id)
    return start


def choose(store: Store, name: str, given: Any, default: Any) -> Any:
    chosen = next(value for value in (given, store.setting(name), default) if value is not None)
    store.save_setting(name, chosen)
    return chosen
