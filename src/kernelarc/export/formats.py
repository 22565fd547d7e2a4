"""The result that the closing measurement judged, byte for byte, as a folder of Python or in a harness's format."""

import json
from pathlib import Path
from typing import NamedTuple

from kernelarc.campaign.summary import current_setup, summarize
from kernelarc.export import kernelbench, rules
from kernelarc.export.sol import as_solution
from kernelarc.export.writing import write_file, write_folder
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.one_file import embedding
from kernelarc.store.folder import Store

_HEAD = '"""Written by KernelArc: the files of its result, and what imports them."""'


class Export(NamedTuple):
    path: Path
    warnings: list[str]  # such as the rules by which its harness will refuse it


def measured_result(store: Store) -> Candidate:
    setup = current_setup(store)
    if setup is None or not (result := store.result(setup)):
        closing = f"`kernelarc optimize {store.folder}` resumes it, and with `--candidates 0` closes it at once"
        raise InputError(f"the campaign in {store.folder} has no measured result yet: {closing}")
    return store.candidate(result.candidate)


def export_python(store: Store, folder: Path, *, force: bool = False) -> Export:
    candidate = measured_result(store)
    write_folder(folder, candidate.files, "export", force=force)
    return Export(folder / candidate.entry, [])


def export_sol(store: Store, path: Path, *, force: bool = False) -> Export:
    candidate = measured_result(store)
    problem = store.problem()
    assert problem
    solution = as_solution(store, candidate)
    written = {
        "name": f"{problem.name}_kernelarc_{candidate.id[:8]}",
        "definition": problem.name,
        "author": "KernelArc",
        "spec": solution.spec,
        "sources": [{"path": name, "content": text or "\n"} for name, text in solution.files.items()],
    }
    path = _file_at(path, "solution.json")
    write_file(path, json.dumps(written, indent=2) + "\n", force=force)
    return Export(path, solution.warnings + rules.broken_in_sol(solution.files, solution.entry))


def export_gpumode(store: Store, path: Path, *, force: bool = False) -> Export:
    candidate = measured_result(store)
    problem = store.problem()
    assert problem
    arguments = "data" if len(problem.input_names) == 1 else "*data"
    ending = f"\n\ndef custom_kernel(data):\n    return solution.{candidate.function}({arguments})\n"
    script = _script(candidate.files, candidate.entry, ending)
    path = _file_at(path, "submission.py")
    write_file(path, script, force=force)
    return Export(path, rules.broken_in_gpumode(candidate.files, script))


def export_kernelbench(store: Store, path: Path, *, force: bool = False) -> Export:
    candidate = measured_result(store)
    problem = store.problem()
    assert problem
    if problem.origin != "kernelbench":
        raise InputError(f"{problem.name} is not a KernelBench problem, and has no `Model`: use --format python")
    files = kernelbench.answer_files(candidate, problem.reference)
    path = _file_at(path, "answer.py")
    write_file(path, _script(files, candidate.entry, kernelbench.MODEL_NEW), force=force)
    return Export(path, rules.broken_in_kernelbench(files))


def _file_at(path: Path, default_name: str) -> Path:
    """A path with another suffix than the format's names a folder."""
    return path if path.suffix == Path(default_name).suffix else path / default_name


def _script(files: dict[str, str], entry: str, ending: str) -> str:
    return f"{_HEAD}\n\n{embedding(files, entry, 'solution')}{ending}"


def outdated_warning(store: Store) -> str | None:
    if summarize(store).final:
        return None
    return f"a faster candidate was kept after this result was measured; `kernelarc drain {store.folder}` measures anew"
