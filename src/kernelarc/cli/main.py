"""The `kernelarc` command. Each command imports what it needs, because torch takes seconds to load."""

import contextlib
import enum
import json
import re
import shlex
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelarc import __version__
from kernelarc.cli.values import parse_duration, parse_indices
from kernelarc.problem.errors import InputError, MachineError

if TYPE_CHECKING:
    from kernelarc.problem.model import Problem

REJECTED, UNUSABLE_INPUT, MACHINE_FAULT, INTERRUPTED = 1, 2, 3, 130

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


class Objective(enum.StrEnum):
    DEVICE = "device"
    WALL = "wall"


class Precision(enum.StrEnum):
    TOLERANCE = "tolerance"
    STRICT = "strict"


class Benchmark(enum.StrEnum):
    GUARD = "guard"


class Format(enum.StrEnum):
    PYTHON = "python"
    SOL = "sol"


ProblemArgument = Annotated[str, typer.Argument(help="A SOL-ExecBench folder, or a bundled problem: demo, projection.")]
FolderArgument = Annotated[Path, typer.Argument(metavar="DIR", help="A campaign folder.")]
DeviceOption = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default the first GPU, if any.")]
WorkloadsOption = Annotated[str | None, typer.Option(help="Only these workloads, such as 0,3,7.")]
ObjectiveOption = Annotated[Objective | None, typer.Option(help="Time on the device (the default), or per call.")]
PrecisionOption = Annotated[Precision | None, typer.Option(help="strict rejects what the default only labels reduced.")]
SanitizeOption = Annotated[bool, typer.Option("--sanitize", help="Also run the result under compute-sanitizer.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Put JSON alone on standard output.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kernelarc {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True)] = False,
) -> None:
    """Makes PyTorch code faster by itself, and proves it on your device."""


def _print_json(value: Any) -> None:
    print(json.dumps(value), flush=True)


@app.command()
def optimize(
    problem: Annotated[str, typer.Argument(help="A SOL-ExecBench folder, a bundled problem, or a campaign to resume.")],
    out: Annotated[Path | None, typer.Option(help="The campaign folder. By default campaigns/NAME.")] = None,
    budget: Annotated[str, typer.Option(help="Time for the whole campaign, resumes included.")] = "5m",
    candidates: Annotated[int | None, typer.Option(min=0, help="Stop once the campaign has this many.")] = None,
    target: Annotated[float | None, typer.Option(min=1, help="Stop at this speed-up over eager.")] = None,
    device: DeviceOption = None,
    workloads: WorkloadsOption = None,
    start: Annotated[Path | None, typer.Option(help="Your own kernel: a baseline, and its KNOBS are searched.")] = None,
    objective: ObjectiveOption = None,
    precision: PrecisionOption = None,
    sanitize: SanitizeOption = False,
    seed: Annotated[int | None, typer.Option(help="Fixes what each agent proposes, given the same verdicts.")] = None,
    retention: Annotated[int | None, typer.Option(min=1, help="Agents see only this many latest conclusions.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Search for a faster implementation. Run it again to resume."""
    began = time.monotonic()
    from kernelarc.campaign.settings import Settings
    from kernelarc.cli import live, tables
    from kernelarc.problem.candidate import load_candidate
    from kernelarc.store.folder import is_campaign

    settings = Settings(
        budget=parse_duration(budget),
        candidates=candidates,
        target=target,
        device=device,
        objective=objective.value if objective else None,
        precision=precision.value if precision else None,
        sanitize=sanitize,
        seed=seed,
        start=load_candidate(start) if start else None,
        retention=retention,
    )
    loaded = _load(problem, workloads)
    default = (
        Path(problem) if is_campaign(Path(problem)) else Path("campaigns", re.sub(r"[^\w-]+", "_", loaded.name)[:100])
    )
    folder = out or default
    try:
        with _stdout_reserved(as_json), live.show_progress(tables.make_console(stderr=as_json)) as progress:
            from kernelarc.campaign import run

            summary = run.optimize(loaded, folder, settings, progress, began)
    except KeyboardInterrupt:
        print(f"Stopped. Every verdict is in {folder}; run the command again to resume.", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    if as_json:
        return _print_json(summary.model_dump(mode="json"))
    console = tables.make_console()
    console.print()
    tables.print_summary(console, summary)
    tables.say(console, f"Next: kernelarc export {shlex.quote(str(folder))} --format python -o DIR")


@app.command()
def check(
    problem: ProblemArgument,
    candidate: Annotated[Path, typer.Argument(help="A .py file with `run(*inputs)`, or a solution.json.")],
    timeout: Annotated[float | None, typer.Option(min=0.1, help="Seconds for any one call or compilation.")] = None,
    device: DeviceOption = None,
    workloads: WorkloadsOption = None,
    objective: ObjectiveOption = None,
    precision: PrecisionOption = None,
    sanitize: SanitizeOption = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write SOL-ExecBench traces here.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Judge one candidate against the reference. Exits with 1 if it is rejected."""
    from kernelarc.cli import tables
    from kernelarc.problem.candidate import load_candidate, solution_name

    loaded, source = _load(problem, workloads), load_candidate(candidate)
    from kernelarc.export.traces import write_traces
    from kernelarc.guard import check as guard
    from kernelarc.guard.client import Limits
    from kernelarc.guard.devices import choose_device
    from kernelarc.guard.judge import Rules

    limits = Limits(timeout, timeout) if timeout else Limits()
    rules = Rules((objective or Objective.DEVICE).value, (precision or Precision.TOLERANCE).value, limits)
    with _stdout_reserved(as_json):
        report = guard.check(loaded, source, choose_device(device), rules, sanitize=sanitize)
    if as_json:
        _print_json(report.model_dump(mode="json"))
    else:
        tables.print_check(tables.make_console(), report)
    if output:
        write_traces(loaded, solution_name(candidate), report, output)
    raise typer.Exit(0 if report.status == "PASSED" else REJECTED)


@app.command()
def inspect(
    problems: Annotated[list[str], typer.Argument(metavar="PROBLEM...")],
    arch: Annotated[str | None, typer.Option(help="Say which moves apply on this card, such as sm_80.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show how problems are read."""
    from kernelarc.cli import problems as output

    for loaded in [_load(problem, None) for problem in problems]:
        moves = None
        if arch:
            from kernelarc.moves import portability

            with _stdout_reserved(as_json):
                moves = portability.report_moves(loaded, portability.parse_architecture(arch))
        if as_json:
            _print_json(output.as_json(loaded, moves))
        else:
            output.print_problem(loaded, moves)


@app.command()
def status(folder: FolderArgument, as_json: JsonOption = False) -> None:
    """Show a campaign, running or not."""
    from kernelarc.campaign.summary import summarize
    from kernelarc.cli import tables
    from kernelarc.store.folder import read_campaign

    with read_campaign(folder) as store:
        summary = summarize(store)
    if as_json:
        _print_json(summary.model_dump(mode="json"))
    else:
        tables.print_summary(tables.make_console(), summary)


@app.command()
def export(
    folder: FolderArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder; for sol, also a .json file.")],
    format: Annotated[Format, typer.Option()] = Format.PYTHON,
) -> None:
    """Write a campaign's result as source that runs without KernelArc."""
    from kernelarc.export import formats
    from kernelarc.store.folder import read_campaign

    with read_campaign(folder) as store:
        written = (formats.export_sol if format is Format.SOL else formats.export_python)(store, output)
    print(f"Wrote {written}")


@app.command()
def bench(
    name: Annotated[Benchmark, typer.Argument(help="guard: how often noise is kept, and how often a true gain is.")],
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure one of KernelArc's own figures on this machine."""
    from kernelarc.bench.guard import measure_noise
    from kernelarc.cli import tables
    from kernelarc.guard.devices import choose_device

    report = measure_noise(choose_device(device), lambda text: print(text, file=sys.stderr))
    if as_json:
        _print_json(report.model_dump(mode="json"))
    else:
        tables.print_noise(tables.make_console(), report)


@app.command()
def doctor(device: DeviceOption = None, as_json: JsonOption = False) -> None:
    """Try what KernelArc needs from this machine."""
    from kernelarc.cli import tables
    from kernelarc.guard.devices import choose_device
    from kernelarc.guard.doctor import examine

    findings = examine(choose_device(device))
    if as_json:
        _print_json({"findings": [finding.model_dump() for finding in findings]})
    else:
        rows = [(finding.subject, finding.state, finding.detail) for finding in findings]
        tables.make_console().print(tables.table(["", "state", "detail"], rows, left=(0, 1, 2)))
    raise typer.Exit(MACHINE_FAULT if any(finding.state == "broken" for finding in findings) else 0)


def _load(problem: str, workloads: str | None) -> "Problem":
    from kernelarc.problem.locate import load_problem
    from kernelarc.store.folder import is_campaign, read_campaign

    loaded = None
    if is_campaign(Path(problem)):
        with read_campaign(Path(problem)) as store:
            loaded = store.problem()
    loaded = loaded or load_problem(problem)
    return loaded if workloads is None else loaded.select(parse_indices(workloads))


def _stdout_reserved(reserved: bool) -> contextlib.AbstractContextManager[Any]:
    """A reference may print, and that must not land in the JSON."""
    return contextlib.redirect_stdout(sys.stderr) if reserved else contextlib.nullcontext()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="kernelarc")
    except (InputError, MachineError, OSError) as error:
        print(f"kernelarc: {error}", file=sys.stderr)
        sys.exit(MACHINE_FAULT if isinstance(error, MachineError) else UNUSABLE_INPUT)
