"""What a run is given, checked against what its campaign remembers."""

from typing import Any

from kernelarc.guard.syntax import inspect_source
from kernelarc.moves.declared import declared_knobs
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.model import Problem
from kernelarc.store.folder import Store


def require_usable(start: Candidate) -> None:
    if failure := inspect_source(start):
        raise InputError(f"--start cannot be used: {failure.reason}")
    declared_knobs(start)


def adopt_problem(store: Store, problem: Problem) -> Problem:
    if (saved := store.problem()) is None:
        store.save_problem(problem)
    elif saved.model_dump() != problem.model_dump():
        what = "other workloads or another version of it" if saved.name == problem.name else f"the problem {saved.name}"
        raise InputError(f"the campaign in {store.folder} holds {what}: choose another --out")
    return problem


def adopt_start(store: Store, start: Candidate | None) -> Candidate | None:
    saved = store.setting("start")
    if start and saved not in (None, start.id):
        raise InputError(f"the campaign in {store.folder} began from another --start: choose another --out")
    if start:
        store.save_candidate(start)
        store.save_setting("start", start.id)
    return start or (store.candidate(saved) if saved else None)


def choose(store: Store, name: str, given: Any, default: Any) -> Any:
    chosen = next(value for value in (given, store.setting(name), default) if value is not None)
    store.save_setting(name, chosen)
    return chosen
