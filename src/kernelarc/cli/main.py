"""The `kernelarc` command. Each command imports what it needs, because torch takes seconds to load."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from kernelarc import __version__
from kernelarc.campaign.interpreter import whole_process
from kernelarc.cli import library, outside
from kernelarc.cli.optimize import optimize
from kernelarc.cli.options import (
    MACHINE_FAULT,
    REJECTED,
    UNUSABLE_INPUT,
    BaselinesOption,
    Benchmark,
    CandidateArgument,
    DeviceOption,
    FolderArgument,
    ForceOption,
    Format,
    JsonOption,
    Objective,
    ObjectiveOption,
    Precision,
    PrecisionOption,
    ProblemArgument,
    SanitizeOption,
    WorkloadsOption,
    print_json,
    stdout_reserved,
)
from kernelarc.problem.errors import InputError, MachineError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kernelarc {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True)] = False,
) -> None:
    """Makes PyTorch code faster by itself, and proves it on your device."""


app.command()(optimize)


@app.command()
def check(
    problem: ProblemArgument,
    candidate: CandidateArgument,
    timeout: Annotated[float | None, typer.Option(min=0.1, help="Seconds for any one call or compilation.")] = None,
    device: DeviceOption = None,
    workloads: WorkloadsOption = None,
    objective: ObjectiveOption = None,
    precision: PrecisionOption = None,
    sanitize: SanitizeOption = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write SOL-ExecBench traces here.")] = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Judge one candidate against the reference. Exits with 1 if it is rejected."""
    from kernelarc.cli.campaigns import find_problem
    from kernelarc.export.writing import check_file
    from kernelarc.problem.candidate import load_candidate, solution_name
    from kernelarc.problem.formats.kernelbench import fitted
    from kernelarc.report import tables

    if output:
        check_file(output, force=force)
    loaded = find_problem(problem, workloads)
    source = fitted(load_candidate(candidate), loaded)
    from kernelarc.export.traces import write_traces
    from kernelarc.guard import check as guard
    from kernelarc.guard.devices import choose_device
    from kernelarc.guard.ipc.client import Limits
    from kernelarc.guard.judge.evaluation import Rules

    limits = Limits(timeout, timeout) if timeout else Limits()
    rules = Rules((objective or Objective.DEVICE).value, (precision or Precision.TOLERANCE).value, limits)
    with stdout_reserved(as_json):
        report = guard.check(loaded, source, choose_device(device), rules, sanitize=sanitize)
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        tables.print_check(tables.make_console(), report)
    if output:
        write_traces(loaded, solution_name(candidate), report, output, force=force)
    raise typer.Exit(0 if report.status == "PASSED" else REJECTED)


@app.command()
def inspect(
    problems: Annotated[list[str], typer.Argument(metavar="PROBLEM...")],
    arch: Annotated[str | None, typer.Option(help="Say which moves apply on this card, such as sm_80.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show how problems are read. One that cannot be read stops no other."""
    from kernelarc.cli import inspection as output
    from kernelarc.cli.campaigns import find_problem

    is_any_refused = False
    for given in problems:
        try:
            loaded = find_problem(given, None)
            with stdout_reserved(as_json):
                moves = output.moves_on(loaded, arch) if arch else None
        except InputError as error:
            is_any_refused = True
            print(f"kernelarc: {error}" if len(problems) == 1 else f"kernelarc: {given}: {error}", file=sys.stderr)
            if as_json and len(problems) > 1:
                print_json({"problem": given, "refused": str(error)})
            continue
        if as_json:
            print_json(output.as_json(loaded, moves))
        else:
            output.print_problem(loaded, moves)
    raise typer.Exit(UNUSABLE_INPUT if is_any_refused else 0)


@app.command()
def status(folder: FolderArgument, baselines: BaselinesOption = None, as_json: JsonOption = False) -> None:
    """Show a campaign, running or not."""
    from kernelarc.campaign.scores import read_baselines, scored
    from kernelarc.campaign.summary import summarize
    from kernelarc.report import tables
    from kernelarc.store.folder import read_campaign

    with read_campaign(folder) as store:
        summary = summarize(store)
        problem = store.problem()
    if baselines and problem:
        summary = scored(summary, problem, read_baselines(baselines))
    if as_json:
        print_json(summary.model_dump(mode="json"))
    else:
        tables.print_summary(tables.make_console(), summary)


@app.command()
def export(
    folder: FolderArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder; or for a harness's format, a file.")],
    format: Annotated[Format, typer.Option()] = Format.PYTHON,
    force: ForceOption = False,
) -> None:
    """Write a campaign's result as source that runs without KernelArc."""
    from kernelarc.export import formats
    from kernelarc.store.folder import Store, read_campaign

    def export_package(store: Store, path: Path, *, force: bool) -> formats.Export:
        from kernelarc.api.package import export_campaign

        with warnings.catch_warnings(record=True) as caught:
            written = export_campaign(store.folder, path, force=force)
        return formats.Export(written, [str(warning.message) for warning in caught])

    writers = {
        "python": formats.export_python,
        "package": export_package,
        "sol": formats.export_sol,
        "gpumode": formats.export_gpumode,
        "kernelbench": formats.export_kernelbench,
    }
    with read_campaign(folder) as store:
        written = writers[format](store, output, force=force)
        outdated = formats.outdated_warning(store)
    print(f"Wrote {written.path}")
    for warning in filter(None, [outdated, *written.warnings]):
        print(f"Warning: {warning}", file=sys.stderr)


@app.command()
def report(
    folder: FolderArgument,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="DIR/report.html by default.")] = None,
    force: ForceOption = False,
) -> None:
    """Write a campaign as one HTML file that works offline."""
    from kernelarc.report.page import write_report
    from kernelarc.store.folder import read_campaign

    with read_campaign(folder) as store:
        print(f"Wrote {write_report(store, output or folder, force=force)}")


for _command in (outside.brief, outside.submit, outside.drain, outside.mcp):
    app.command()(_command)
app.add_typer(library.app, name="library")


@app.command()
def bench(
    name: Benchmark,
    device: DeviceOption = None,
    plot: Annotated[Path, typer.Option(help="Where the ablation's plot goes: PNG, SVG or PDF.")] = Path("ablation.png"),
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Measure one of KernelArc's own figures on this machine.

    ablation: which parts of the method pay. guard: how often noise is kept, and how often a true gain is.
    gemm and projection: products beside cuBLAS. decoder-layer: a campaign on that problem. qr: QR beside PyTorch's.
    paged-prefill, nvfp4-attention and moe-backward: a campaign, and then its result beside a rival and the byte floor.
    """
    from kernelarc.cli import benchmarks
    from kernelarc.report import tables

    report, show = benchmarks.measure(name, device, plot, force)
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        show(tables.make_console(), report)


@app.command()
def doctor(device: DeviceOption = None, as_json: JsonOption = False) -> None:
    """Try what KernelArc needs from this machine."""
    from kernelarc.cli.doctor import examine
    from kernelarc.guard.devices import choose_device
    from kernelarc.report import tables

    findings = examine(choose_device(device))
    if as_json:
        print_json({"findings": [finding.model_dump() for finding in findings]})
    else:
        rows = [(finding.subject, finding.state, finding.detail) for finding in findings]
        tables.make_console().print(tables.table(["", "state", "detail"], rows, left=(0, 1, 2)))
    raise typer.Exit(MACHINE_FAULT if any(finding.state == "broken" for finding in findings) else 0)


def main() -> None:
    with whole_process():
        try:
            app(prog_name="kernelarc")
        except (InputError, MachineError, OSError) as error:
            print(f"kernelarc: {error}", file=sys.stderr)
            sys.exit(MACHINE_FAULT if isinstance(error, MachineError) else UNUSABLE_INPUT)
