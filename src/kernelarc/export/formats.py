"""The result that the closing measurement judged, byte for byte, as a folder of Python or in a harness's format."""

import json
from pathlib import Path

from kernelarc.campaign.summary import current_setup, summarize
from kernelarc.export.writing import write_file, write_folder
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.one_file import embedding
from kernelarc.store.folder import Store

_MODEL_NEW = """problem = getattr(solution, "reference", solution)


class ModelNew(problem.task.Model):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._kernelarc_weights = problem.Weights(problem.places_in(self))

    def forward(self, *arguments):
        if self.training != problem.MODEL.training:
            return super().forward(*arguments)
        return solution.run(*problem.as_inputs(arguments), self._kernelarc_weights.read())
"""


def measured_result(store: Store) -> Candidate:
    setup = current_setup(store)
    if setup is None or not (result := store.result(setup)):
        closing = f"`kernelarc optimize {store.folder}` resumes it, and with `--candidates 0` closes it at once"
        raise InputError(f"the campaign in {store.folder} has no measured result yet: {closing}")
    return store.candidate(result.candidate)


def export_python(store: Store, folder: Path, *, force: bool = False) -> Path:
    candidate = measured_result(store)
    write_folder(folder, candidate.files, "export", force=force)
    return folder / candidate.entry


def export_sol(store: Store, path: Path, *, force: bool = False) -> Path:
    candidate, problem = measured_result(store), store.problem()
    assert problem
    uses_triton = any("import triton" in text for text in candidate.files.values())
    solution = {
        "name": f"{problem.name}_kernelarc_{candidate.id[:8]}",
        "definition": problem.name,
        "author": "KernelArc",
        "spec": {
            "languages": ["pytorch", "triton"] if uses_triton else ["pytorch"],
            "target_hardware": ["LOCAL"],
            "entry_point": f"{candidate.entry}::{candidate.function}",
            "dependencies": ["torch", "triton"] if uses_triton else ["torch"],
            "destination_passing_style": candidate.destination_passing,
        },
        "sources": [{"path": name, "content": text or "\n"} for name, text in candidate.files.items()],
    }
    path = path if path.suffix == ".json" else path / "solution.json"
    write_file(path, json.dumps(solution, indent=2) + "\n", force=force)
    return path


def export_gpumode(store: Store, path: Path, *, force: bool = False) -> Path:
    candidate, problem = measured_result(store), store.problem()
    assert problem
    arguments = "data" if len(problem.input_names) == 1 else "*data"
    ending = f"\n\ndef custom_kernel(data):\n    return solution.{candidate.function}({arguments})\n"
    return _write_script(path, "submission.py", candidate, ending, force)


def export_kernelbench(store: Store, path: Path, *, force: bool = False) -> Path:
    candidate, problem = measured_result(store), store.problem()
    assert problem
    if problem.origin != "kernelbench":
        raise InputError(f"{problem.name} is not a KernelBench problem, and has no `Model`: use --format python")
    return _write_script(path, "answer.py", candidate, _MODEL_NEW, force)


def _write_script(path: Path, default_name: str, candidate: Candidate, ending: str, force: bool) -> Path:
    head = '"""Written by KernelArc: the files of its result, and what imports them."""'
    path = path if path.suffix == ".py" else path / default_name
    write_file(path, f"{head}\n\n{embedding(candidate.files, candidate.entry, 'solution')}{ending}", force=force)
    return path


def outdated_warning(store: Store) -> str | None:
    if summarize(store).final:
        return None
    return f"a faster candidate was kept after this result was measured; `kernelarc drain {store.folder}` measures anew"


def gpumode_warning(submission: Path) -> str | None:
    if "stream" not in submission.read_text(encoding="utf-8").lower():
        return None
    return f'{submission} holds the word "stream", which GPU Mode\'s hosted service is reported to refuse'
