"""The plans that searches have found, kept in the user's cache by graph. Damage there costs only the plan."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Any

from kernelarc import __version__
from kernelarc.agents.pipeline import kernel_sources
from kernelarc.capture.graph import DynamoGraph, GraphCall
from kernelarc.device.target import present_target
from kernelarc.guard.devices import versions
from kernelarc.problem.cache import cache_folder, private_cache, writing_to
from kernelarc.problem.candidate import Candidate, content_hash
from kernelarc.problem.errors import InputError
from kernelarc.problem.model import Record
from kernelarc.store.library import named_libraries, read_libraries
from kernelarc.store.records import SiteResult

FOLDER = "plans"
_KEY_LENGTH = 32


class GraphPlan(Record):
    source: Candidate | None  # None if a search found nothing faster than eager code
    recipe: str  # in words
    updated: tuple[int, ...]  # the graph's inputs that it writes to
    sites: tuple[SiteResult, ...] = ()
    times: dict[str, float] = {}  # by contender, as the search measured them
    budget: float = 0.0  # of the whole model, when this was searched for
    interface: dict[str, Any] | None = None  # as JSON, of a plan that trains


def name_of(call: GraphCall) -> str:
    software = [__version__, kernel_sources(), versions(call.device)]
    with contextlib.suppress(InputError):  # a plan may hold a library's code, so it goes when that is no longer named
        software += sorted(entry.kernel.id for entry in read_libraries(named_libraries()))
    key = content_hash(repr([call.description, present_target(call.device).name, software]), _KEY_LENGTH)
    return f"{call.graph.digest}-{key}.plan"


def has_any(graph: DynamoGraph) -> bool:
    with contextlib.suppress(OSError):
        return any((cache_folder() / FOLDER).glob(f"{graph.digest}-*.plan"))
    return False


def find(call: GraphCall) -> GraphPlan | None:
    with contextlib.suppress(OSError, ValueError):
        checksum, _, text = (cache_folder() / FOLDER / name_of(call)).read_text(encoding="utf-8").partition("\n")
        if checksum == content_hash(text):
            return GraphPlan.model_validate_json(text)
    return None


def remember(call: GraphCall, plan: GraphPlan) -> None:
    """Raises MachineError if the cache cannot be written."""
    path = private_cache(FOLDER) / name_of(call)
    text = plan.model_dump_json()
    with writing_to(path), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        partial = Path(scratch, path.name)
        partial.write_text(f"{content_hash(text)}\n{text}", encoding="utf-8")
        os.replace(partial, path)  # so that another process never reads half of it
