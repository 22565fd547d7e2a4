"""From what an author hands in to a proposal."""

import os
import re

from kernelarc.agents.declared import declared_knobs
from kernelarc.agents.protocol import Proposal
from kernelarc.agents.sources import source_name
from kernelarc.compiler.codegen.bundle import renamed_if_edited
from kernelarc.guard.judge.syntax import inspect_source
from kernelarc.problem.candidate import ENTRY, Candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.gathering import MAX_SOURCE
from kernelarc.store.records import MAX_REFLECTION

_SECRET_NAME = re.compile(r".*(KEY|TOKEN|SECRET|PASSWORD)")
_SHORTEST_SECRET = 8  # shorter ones are placeholders, and would match honest text


def cleaned(text: str) -> str:
    """Fit to be stored: with none of the environment's keys, and no broken characters."""
    for name, value in os.environ.items():
        if _SECRET_NAME.fullmatch(name) and len(value := value.strip()) >= _SHORTEST_SECRET:
            text = text.replace(value, f"[{name}]")
    return text.encode(errors="replace").decode()


def one_paragraph(text: str, limit: int) -> str:
    return " ".join(cleaned(text).split())[:limit]


def make_proposal(candidate: Candidate, hypothesis: str, parent: int | None = None) -> Proposal:
    """Raises InputError. A syntax error is left for the guard, so that it gets a verdict."""
    if sum(map(len, candidate.files.values())) > MAX_SOURCE:
        raise InputError(f"the source is longer than the limit of {MAX_SOURCE:,} characters")
    files = renamed_if_edited({path: cleaned(text) for path, text in candidate.files.items()})
    entry = candidate.entry
    if (
        ENTRY not in files and "/" not in entry and not candidate.entry_is_imported
    ):  # so that every brief can call it that
        files[ENTRY] = files.pop(entry)
        entry = ENTRY
    candidate = Candidate(**candidate.model_dump() | {"files": files, "entry": entry})
    if not inspect_source(candidate):
        declared_knobs(candidate)
    hypothesis = one_paragraph(hypothesis, MAX_REFLECTION) or "no hypothesis given"
    return Proposal({source_name(candidate): {}}, candidate, hypothesis, parent)
