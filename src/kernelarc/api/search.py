"""`kernelarc.optimize`. The campaign runs in a process of its own, which leaves the caller's state alone."""

import dataclasses
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from kernelarc.api.default_plans import DefaultPlans
from kernelarc.api.loading import FUNCTION, plans_of
from kernelarc.api.model_check import refusal
from kernelarc.api.package import Packaged, export_package
from kernelarc.campaign.process import optimize_apart
from kernelarc.campaign.settings import Settings
from kernelarc.campaign.summary import Summary, summarize
from kernelarc.campaign.values import parse_bytes, parse_duration
from kernelarc.capture import arguments, sizes
from kernelarc.capture.capture import Capture
from kernelarc.export.formats import measured_result
from kernelarc.guard.devices import unusable_gpu
from kernelarc.problem.candidate import ENTRY, Candidate, content_hash, load_candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.model import Problem, Tolerance
from kernelarc.report import tables
from kernelarc.runtime.kernel import Kernel
from kernelarc.store.folder import read_campaign
from kernelarc.store.names import UNLIMITED
from kernelarc.store.ownership import own_campaign, removed_if_refused
from kernelarc.store.records import Event

_LOG_WIDTH = 200
_CHOICES = {"objective": ("wall", "device"), "precision": ("tolerance", "strict")}


@dataclasses.dataclass(frozen=True)
class Result:
    kernel: Kernel
    speedup: dict[str, float | None]  # over "eager" and "torch_compile"
    folder: Path
    candidates: int
    peak_memory: dict[str, int]  # the bytes that the hungriest call takes: "ours", "eager" and "torch_compile"
    source: Candidate = dataclasses.field(repr=False)

    @property
    def packaged(self) -> Packaged:
        return Packaged(self.source, self.kernel.interface, self.folder)

    def export(self, path: str | os.PathLike[str], *, force: bool = False) -> Path:
        """Writes an importable package that needs no KernelArc. See docs/production.md."""
        return export_package(path, {"": self.packaged}, force=force)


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
    settings = read_settings(budget, candidates, seed, precision, objective, max_extra_memory, deterministic)
    if training not in (None, True, False):
        raise InputError(f"training is True, False or None, not {training!r}")
    if training and check:
        raise InputError("`check` would leave the gradients unchecked: for training, give atol and rtol")
    tolerance = read_tolerance(atol, rtol)
    ranges = sizes.read_ranges({} if dynamic is None else dynamic)
    callables = {"check": check, "make_inputs": make_inputs, "start": start}
    given = [name for name, value in callables.items() if value is not None]
    capture = Capture(fn_or_module, example_inputs, False if check else training, given)
    samples = sizes.plan_samples(capture.examples, ranges, axes, is_generated=bool(make_inputs))
    with tempfile.TemporaryDirectory() as scratch:
        problem = capture.problem(Path(scratch), tolerance, check, make_inputs, samples, is_saved=True)
        if not capture.has_the_functions_signature:
            problem = _for_parts(problem, capture, start)
        if callable(start):
            capture.candidate(start).write(Path(scratch))
            start = Path(scratch, ENTRY)
        if start is not None:
            settings = dataclasses.replace(settings, start=load_candidate(Path(start)))
        result = search(capture, problem, settings, Path(out) if out else None, Path("campaigns"))
    if check and not capture.has_the_functions_signature:
        _require_acceptance(check, capture, result)
    return result


def _for_parts(problem: Problem, capture: Capture, start: Any) -> Problem:
    """A tolerance is for the function's result, and errors that it allows in each graph would add up."""
    cause = capture.why_broken or "its arguments do not tell its graphs apart"
    if start is not None:
        raise InputError(f"`start` needs a function that is one graph, and this is not: {cause}")
    print(f"KernelArc searches graph by graph, each as accurate as the original: {cause}", file=sys.stderr)
    workloads = [
        workload.model_copy(update={"tolerance": read_tolerance(None, None)}) for workload in problem.workloads
    ]
    return problem.model_copy(update={"workloads": tuple(workloads)})


def _require_acceptance(check: Callable[..., Any], capture: Capture, result: Result) -> None:
    """The guard has seen only parts of the function, so `check` gets the whole here."""
    for number, (call, inputs) in enumerate(zip(capture.user.calls, capture.examples, strict=True)):
        answers = []
        for function in (result.kernel, capture.function):
            copy = arguments.copied(call, arguments.fresh)
            with torch.no_grad():
                answers.append(function(*copy.args, **copy.kwargs))
        if reason := refusal(check, inputs, *answers):
            raise InputError(f"`check` refuses the result of {result.folder} on example {number}: {reason}")


def read_settings(
    budget: str | float,
    candidates: int | None,
    seed: int | None,
    precision: Any,
    objective: Any,
    max_extra_memory: str | int | None,
    deterministic: bool,
) -> Settings:
    seconds = parse_duration(budget if isinstance(budget, str) else f"{budget:f}s", "budget")
    for name, value in (("objective", objective), ("precision", precision)):
        if value not in _CHOICES[name]:
            raise InputError(f"{name} is one of {_CHOICES[name]}, not {value!r}")
    for name, number in (("candidates", candidates), ("seed", seed)):
        if not (number is None or (type(number) is int and number >= 0)):
            raise InputError(f"{name} is a whole number of at least 0, not {number!r}")
    extra_bytes = UNLIMITED if max_extra_memory is None else parse_bytes(str(max_extra_memory), "max_extra_memory")
    return Settings(
        budget=seconds,
        candidates=candidates,
        seed=seed,
        precision=precision,
        objective=objective,
        max_extra_bytes=extra_bytes,
        deterministic=bool(deterministic),
    )


def search(capture: Capture, problem: Problem, settings: Settings, folder: Path | None, parent: Path) -> Result:
    """With no `folder`, it takes one in `parent` that is named for all it was given, so the same call resumes."""
    start_id = settings.start.id if settings.start else ""
    identity = content_hash(f"{problem.model_dump_json()}{start_id}{settings.objective}{settings.precision}")
    folder = Path(folder or parent / f"{problem.name}-{identity}").absolute()
    result, summary = run_search(capture, problem, settings, folder)
    tables.say(_console(), f"Next: kernelarc export {shlex.quote(str(folder))} --format package -o DIR")
    is_constrained = settings.deterministic or settings.max_extra_bytes != UNLIMITED
    compiler = None if is_constrained else DefaultPlans
    kernel = Kernel(capture.function, plans_of(result, summary), capture.interface, compiler=compiler)
    return Result(kernel, summary.speedup, folder, summary.candidates, summary.peak_bytes, result)


def run_search(capture: Capture, problem: Problem, settings: Settings, folder: Path) -> tuple[Candidate, Summary]:
    """Runs or resumes the campaign in `folder`, and returns its result."""
    if why := unusable_gpu():
        print(f"KernelArc: {why}", file=sys.stderr)
    with removed_if_refused(folder):
        _save(problem, capture, folder)
        _run(folder, dataclasses.replace(settings, device=str(capture.device)))
    with read_campaign(folder) as store:
        return measured_result(store), summarize(store)


def read_tolerance(atol: float | None, rtol: float | None) -> Tolerance:
    given = {name: value for name, value in (("atol", atol), ("rtol", rtol)) if value is not None}
    for name, value in given.items():
        if not (isinstance(value, int | float) and value >= 0):
            raise InputError(f"{name} is a number of at least 0, not {value!r}")
    if not given:
        return Tolerance(source="none")
    # Whoever names a tolerance means it for every element, as `torch.allclose` does.
    return Tolerance.model_validate(given | {"matched_ratio": 1, "allow_negative_inf": True})


def _save(problem: Problem, capture: Capture, folder: Path) -> None:
    with own_campaign(folder, lambda: None) as store:
        if (saved := store.problem()) is None:
            store.save_problem(problem)
        elif saved.model_dump_json() != problem.model_dump_json():
            others = "another function, or other examples, weights, tolerances or global flags of torch's"
            raise InputError(f"the campaign in {folder} has {others}: choose another `out`")
        store.save_setting(FUNCTION, {"interface": capture.interface.as_json(), "copy": capture.saved})


def _console() -> Console:
    """The log goes through `sys.stderr` as plain text, which a notebook shows."""
    return Console(
        file=sys.stderr,
        width=_LOG_WIDTH,
        force_terminal=False,
        force_jupyter=False,
        markup=False,
        highlight=False,
        emoji=False,
    )


def _run(folder: Path, settings: Settings) -> None:
    console = _console()

    def show(event: Event) -> None:
        tables.say(console, tables.event_line(event))

    summary = optimize_apart(folder, settings, show, sys.stderr.write)
    console.print()
    tables.print_summary(console, summary)
