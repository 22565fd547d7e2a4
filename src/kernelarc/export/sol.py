"""A result as a SOL-ExecBench solution. One is either Python or C++, and Python may build no extension."""

import ast
from collections import Counter
from typing import Any, NamedTuple

from kernelarc.campaign.summary import current_setup
from kernelarc.compiler.codegen.solution import outside_module
from kernelarc.problem.candidate import Candidate, unwrapped
from kernelarc.problem.gathering import parse
from kernelarc.store.folder import Store


class Solution(NamedTuple):
    files: dict[str, str]
    entry: str
    spec: dict[str, Any]
    warnings: list[str]


def as_solution(store: Store, result: Candidate) -> Solution:
    sources = _outside_sources(store, result)
    for source in sources:
        if built := unwrapped(source):
            spec = _spec(["cuda_cpp"], f"{built.entry}::{built.function}", [], source)
            spec |= {"binding": "torch", "compile_options": built.flags}
            return Solution(built.files, built.entry, spec, _shapes_lost(store, sources))
    languages = ["pytorch"]
    dependencies = ["torch"]
    if any("import triton" in text for text in result.files.values()):
        languages.append("triton")
        dependencies.append("triton")
    spec = _spec(languages, f"{result.entry}::{result.function}", dependencies, result)
    return Solution(result.files, result.entry, spec, [])


def _spec(languages: list[str], entry_point: str, dependencies: list[str], source: Candidate) -> dict[str, Any]:
    return {
        "languages": languages,
        "target_hardware": ["LOCAL"],
        "entry_point": entry_point,
        "dependencies": dependencies,
        "destination_passing_style": source.destination_passing,
    }


def _outside_sources(store: Store, result: Candidate) -> list[Candidate]:
    """The judged candidates of several files that the result calls. The one that has the most shapes comes first."""
    setup = current_setup(store)
    assert setup is not None
    folders = {name.partition("/")[0] for name in result.files}
    judged = dict.fromkeys(attempt.candidate for attempt in store.attempts(setup))
    called = [identifier for identifier in judged if outside_module(identifier) in folders]
    entry = parse(result.files[result.entry])
    uses = Counter(node.id for node in ast.walk(entry) if isinstance(node, ast.Name))
    called.sort(key=lambda identifier: -uses[outside_module(identifier)])
    return [store.candidate(identifier) for identifier in called]


def _shapes_lost(store: Store, sources: list[Candidate]) -> list[str]:
    setup = current_setup(store)
    measured = None if setup is None else store.result(setup)
    assert measured
    if len(sources) == 1 and len({shape.choice for shape in measured.shapes}) == 1:
        return []
    return [
        "a SOL-ExecBench solution cannot mix C++ with other plans, so this is the C++ source alone. It passed on every "
        "workload, but on some shapes it is slower than the campaign's result"
    ]
