"""`kernelarc.optimize`. The campaign runs in a process of its own, which leaves the caller's state alone."""

import dataclasses
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kernelarc.api.loading import plans_of
from kernelarc.api.package import PackagedKernel, export_package
from kernelarc.campaign.summary import summarize
from kernelarc.campaign.values import parse_bytes, parse_duration
from kernelarc.capture import sizes
from kernelarc.capture.capture import Capture
from kernelarc.cli.options import UNUSABLE_INPUT
from kernelarc.export.formats import measured_result
from kernelarc.guard.devices import unusable_gpu
from kernelarc.problem.candidate import ENTRY, Candidate, content_hash, load_candidate
from kernelarc.problem.errors import InputError, MachineError
from kernelarc.problem.model import Problem, Tolerance
from kernelarc.runtime.kernel import Kernel
from kernelarc.store.folder import read_campaign
from kernelarc.store.ownership import own_campaign, removed_if_refused

_CHOICES = {"objective": ("wall", "device"), "precision": ("tolerance", "strict")}


@dataclasses.dataclass(frozen=True)
class Result:
    kernel: Kernel
    speedup: dict[str, float | None]  # over "eager" and "torch_compile"
    folder: Path
    candidates: int
    peak_memory: dict[str, int]  # the bytes that the hungriest call takes: "ours", "eager" and "torch_compile"
    source: Candidate = dataclasses.field(repr=False)

    def export(self, path: str | os.PathLike[str], *, force: bool = False) -> Path:
        """Writes an importable package that needs no KernelArc. See docs/production.md."""
        return export_package(path, [PackagedKernel("", self.kernel, self.source)], force=force)


def optimize(
    fn_or_module: Callable[..., Any],
    example_inputs: Any,
    *,
    budget: str | float = "2m",
    candidates: int | None = None,
    out: str | os.PathLike[str] | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    check: Callable[[dict[str, Any], Any, Any], Any] | None = None,
    make_inputs: Callable[..., Any] | None = None,
    start: Callable[..., Any] | str | os.PathLike[str] | None = None,
    precision: str = "tolerance",
    objective: str = "wall",
    seed: int | None = None,
    dynamic: Mapping[str, tuple[int, int]] | None = None,
    axes: Mapping[str, Mapping[int, str]] | None = None,
    training: bool | None = None,
    max_extra_memory: str | int | None = None,
    deterministic: bool = False,
) -> Result:
    """Searches for a faster implementation, and gives it as `result.kernel`. See docs/python.md.

    Without `atol`, `rtol` or `check`, a result must be as accurate as the original, on every element.
    """
    options = read_options(budget, candidates, seed, precision, objective, max_extra_memory, deterministic)
    if training not in (None, True, False):
        raise InputError(f"training is True, False or None, not {training!r}")
    if training and check:
        raise InputError("`check` would leave the gradients unchecked: for training, give atol and rtol")
    tolerance = read_tolerance(atol, rtol)
    ranges = sizes.read_ranges({} if dynamic is None else dynamic)
    capture = Capture(fn_or_module, example_inputs, False if check else training)
    samples = sizes.plan_samples(capture.examples, ranges, axes, is_generated=bool(make_inputs))
    with tempfile.TemporaryDirectory() as scratch:
        problem = capture.problem(Path(scratch), tolerance, check, make_inputs, samples)
        if callable(start):
            capture.candidate(start).write(Path(scratch))
            start = Path(scratch, ENTRY)
        return search(capture, problem, options | {"start": start}, out and Path(out), Path("campaigns"))


def read_options(
    budget: str | float,
    candidates: int | None,
    seed: int | None,
    precision: str,
    objective: str,
    max_extra_memory: str | int | None,
    deterministic: bool,
) -> dict[str, Any]:
    """By the names of the command's flags."""
    seconds = parse_duration(budget if isinstance(budget, str) else f"{budget:f}s", "budget")
    for name, value in (("objective", objective), ("precision", precision)):
        if value not in _CHOICES[name]:
            raise InputError(f"{name} is one of {_CHOICES[name]}, not {value!r}")
    for name, number in (("candidates", candidates), ("seed", seed)):
        if not (number is None or (type(number) is int and number >= 0)):
            raise InputError(f"{name} is a whole number of at least 0, not {number!r}")
    memory = "none" if max_extra_memory is None else str(max_extra_memory)
    parse_bytes(memory, "max_extra_memory")
    options = {
        "budget": seconds,
        "candidates": candidates,
        "seed": seed,
        "precision": precision,
        "objective": objective,
    }
    return options | {"max-extra-memory": memory, "deterministic": bool(deterministic)}


def search(capture: Capture, problem: Problem, options: dict[str, Any], folder: Any, parent: Path) -> Result:
    """With no `folder`, it takes one in `parent` that is named for all it was given, so the same call resumes."""
    start_id = load_candidate(Path(start)).id if (start := options.get("start")) is not None else ""
    identity = content_hash(problem.model_dump_json() + start_id + options["objective"] + options["precision"])
    folder = Path(folder or parent / f"{problem.name}-{identity}").absolute()
    if why := unusable_gpu():
        print(f"KernelArc: {why}", file=sys.stderr)
    with removed_if_refused(folder):
        _save(problem, folder)
        _run(folder, options | {"budget": f"{options['budget']:f}s", "device": capture.device})
    with read_campaign(folder) as store:
        result = measured_result(store)
        summary = summarize(store)
    kernel = Kernel(capture.function, plans_of(result), capture.interface)
    return Result(kernel, summary.speedup, folder, summary.candidates, summary.peak_bytes, result)


def read_tolerance(atol: float | None, rtol: float | None) -> Tolerance:
    given = {name: value for name, value in (("atol", atol), ("rtol", rtol)) if value is not None}
    for name, value in given.items():
        if not (isinstance(value, int | float) and value >= 0):
            raise InputError(f"{name} is a number of at least 0, not {value!r}")
    if not given:
        return Tolerance(source="none")
    # Whoever names a tolerance means it for every element, as `torch.allclose` does.
    return Tolerance.model_validate(given | {"matched_ratio": 1, "allow_negative_inf": True})


def _save(problem: Problem, folder: Path) -> None:
    with own_campaign(folder, lambda: None) as store:
        if (saved := store.problem()) is None:
            store.save_problem(problem)
        elif saved.model_dump_json() != problem.model_dump_json():
            others = "another function, or other examples, weights, tolerances or global flags of torch's"
            raise InputError(f"the campaign in {folder} has {others}: choose another `out`")


def _run(folder: Path, options: dict[str, Any]) -> None:
    """Its log goes through `sys.stderr`, which a notebook shows."""
    flags = [
        f"--{'' if value else 'no-'}{name}" if isinstance(value, bool) else f"--{name}={value}"
        for name, value in options.items()
        if value is not None
    ]
    command = [sys.executable, "-P", "-m", "kernelarc", "optimize", *flags, "--", str(folder)]
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    last = ""
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        assert process.stdout
        try:
            for line in process.stdout:
                if line.startswith("kernelarc: "):
                    last = line.removeprefix("kernelarc: ").strip()
                else:
                    sys.stderr.write(line)
        except BaseException:
            process.terminate()
            raise
    if process.returncode:
        error = InputError if process.returncode == UNUSABLE_INPUT else MachineError
        raise error(last or f"the search ended with status {process.returncode}; its verdicts are in {folder}")
