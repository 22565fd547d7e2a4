"""The commands of outside agents."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelarc.campaign.values import parse_duration
from kernelarc.cli.options import (
    INTERRUPTED,
    REJECTED,
    CandidateArgument,
    FolderArgument,
    ForceOption,
    JsonOption,
    print_json,
    stdout_reserved,
)
from kernelarc.problem.errors import InputError

if TYPE_CHECKING:
    from kernelarc.campaign.outside import Desk
    from kernelarc.cli.live import Progress

AgentOption = Annotated[str, typer.Option(help="Your name in the campaign. Keep to one.")]
JudgeOption = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default as for the last `optimize`.")]
SiteOption = Annotated[str | None, typer.Option(help="Work on this site, of those that `status` lists.")]


@contextlib.contextmanager
def _desk(folder: Path, agent: str, site: str | None) -> Iterator["Desk"]:
    from kernelarc.campaign.site_standings import find_site
    from kernelarc.store.folder import read_campaign

    with contextlib.ExitStack() as stack:
        whole = stack.enter_context(read_campaign(folder, writes=True))
        own = None if site is None else stack.enter_context(read_campaign(find_site(whole, site), writes=True))
        from kernelarc.campaign.outside import Desk

        yield Desk(own, agent, whole) if own else Desk(whole, agent)


@contextlib.contextmanager
def _judging(folder: Path, as_json: bool) -> Iterator["Progress"]:
    from kernelarc.cli import live
    from kernelarc.report import tables

    try:
        with stdout_reserved(as_json):
            yield live.Progress(tables.make_console(stderr=True))
    except KeyboardInterrupt:
        print(f"Stopped. What is not judged yet stays queued for `kernelarc drain {folder}`.", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None


def brief(
    folder: FolderArgument,
    agent: AgentOption,
    site: SiteOption = None,
    strategy: Annotated[str | None, typer.Option(help="Take this playbook, in place of the least used.")] = None,
    show: Annotated[int | None, typer.Option(min=0, help="Print this attempt's source and profile instead.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write it here, with the sources.")] = None,
    force: ForceOption = False,
) -> None:
    """Print all that an outside agent needs for its next attempt."""
    from kernelarc.export.writing import write_folder
    from kernelarc.report.tables import plain

    with _desk(folder, agent, site) as desk:
        if show is not None:
            return print(plain(desk.show(show), keep_tabs=True))
        written = desk.brief(strategy)
        if output:
            files = written.files() | {"BRIEF.md": written.text()}
            write_folder(output, files, "brief", force=force, is_shared=False)
            return print(f"Wrote the brief and the sources to {output}")
        print("If this is too long to read at once, `-o FOLDER` writes it as files.\n")
        print(plain(written.text(), keep_tabs=True), end="")


def submit(
    folder: FolderArgument,
    candidate: CandidateArgument,
    agent: AgentOption,
    site: SiteOption = None,
    idea: Annotated[str, typer.Option(help="What it changes, and which cost that should lower.")] = "",
    queue: Annotated[bool, typer.Option("--queue", help="Leave it for `drain`, or a running `optimize`.")] = False,
    dry_run: Annotated[bool, typer.Option(help="With no GPU here, compile and interpret it before queueing.")] = True,
    device: JudgeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Have an outside agent's candidate judged, and record the conclusion. Exits with 1 if it is rejected."""
    from kernelarc.problem.candidate import load_candidate
    from kernelarc.problem.formats.kernelbench import fitted
    from kernelarc.report import tables

    source = load_candidate(candidate)
    with _judging(folder, as_json) as progress, _desk(folder, agent, site) as desk:
        source = fitted(source, desk.problem)
        if queue:
            report = desk.queue(source, idea, tries_it=dry_run)
        else:
            report = desk.submit(source, idea, device, progress, tries_it=dry_run)
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        tables.print_submission_report(tables.make_console(), report)
    raise typer.Exit(REJECTED if report.is_rejected else 0)


def drain(
    folder: FolderArgument,
    tune: Annotated[str, typer.Option(help="At most this long for searching the KNOBS that they declare.")] = "1m",
    device: JudgeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Judge the queued candidates, and measure the result again if it has changed."""
    from kernelarc.campaign.summary import summarize
    from kernelarc.report import tables
    from kernelarc.store.folder import read_campaign

    seconds = parse_duration(tune, "--tune")
    with read_campaign(folder, writes=True) as store, _judging(folder, as_json) as progress:
        from kernelarc.campaign import outside

        reports = outside.drain(store, device, seconds, progress)
        summary = summarize(store)
    if as_json:
        return print_json(summary.model_dump(mode="json") | {"rulings": [r.model_dump(mode="json") for r in reports]})
    console = tables.make_console()
    for report in reports:
        tables.print_submission_report(console, report.model_copy(update={"shapes": []}))
    console.print("" if reports else "The queue was empty.\n")
    tables.print_summary(console, summary)


def mcp(folder: FolderArgument) -> None:
    """Offer brief, submit, drain and status to an MCP client, over standard input and output."""
    from kernelarc.store.folder import read_campaign

    if not importlib.util.find_spec("mcp"):
        raise InputError("`kernelarc mcp` needs an optional extra: pip install 'kernelarc[mcp]'")
    with read_campaign(folder):
        from kernelarc.cli.mcp_server import make_server
    make_server(folder.absolute()).run()
