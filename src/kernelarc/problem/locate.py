"""From what a user types to a problem."""

from pathlib import Path

from kernelarc.problem.errors import InputError
from kernelarc.problem.formats import gpumode, kernelbench, sol
from kernelarc.problem.fp4 import without_emulation
from kernelarc.problem.model import Problem
from kernelarc.problem.one_file import embedded_files

BUNDLED = Path(__file__).parent / "bundled"


def bundled_names() -> list[str]:
    return sorted(path.parent.name for path in BUNDLED.glob("*/definition.json"))


def is_same_problem(saved: Problem, given: Problem) -> bool:
    """The code that KernelArc puts around a task's own files may change between releases, and does not count."""
    if without_emulation(saved.reference) != without_emulation(given.reference):
        files = embedded_files(saved.reference)
        if not files or files != embedded_files(given.reference):
            return False
    return saved.model_dump() == given.model_copy(update={"reference": saved.reference}).model_dump()


def load_problem(name_or_path: str) -> Problem:
    path = Path(name_or_path)
    folder = path.parent if path.name in ("definition.json", "workload.jsonl", gpumode.TASK) else path
    if (folder / "definition.json").is_file():
        return sol.read_folder(folder)
    if (folder / gpumode.TASK).is_file():
        return gpumode.read_folder(folder)
    if path.suffix == ".py" and path.is_file():
        return kernelbench.read_file(path)
    if name_or_path in bundled_names():
        return sol.read_folder(BUNDLED / name_or_path)
    if path.exists():
        raise InputError(f"{path} is not a problem: expected a folder with definition.json or task.yml, or a .py file")
    raise InputError(f"{path} does not exist, and is not a bundled problem ({', '.join(bundled_names())})")
