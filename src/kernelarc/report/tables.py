"""Results as people read them. Text from problems and candidates is never taken as markup."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kernelarc.campaign.summary import (
    AUTHOR_HEADERS,
    OFFERED_HEADERS,
    SITE_HEADERS,
    AgentSummary,
    Summary,
    author_rows,
    offered_rows,
    site_rows,
)
from kernelarc.campaign.wording import TITLES, duration, size
from kernelarc.store.names import EAGER, OURS
from kernelarc.store.records import Event, Precision

if TYPE_CHECKING:
    from kernelarc.campaign.submissions import SubmissionReport
    from kernelarc.guard.check import CheckReport

_PIPED_WIDTH = 200
_MOST_SITES = 8  # of one shape


def make_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    return console


def plain(text: str, *, keep_tabs: bool = False) -> str:
    """Without control characters, which could drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", " ", text if keep_tabs else text.replace("\t", " "))


def say(console: Console, text: str) -> None:
    console.print(plain(text), soft_wrap=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int] = (0,)) -> Table:
    built = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, header in enumerate(headers):
        built.add_column(header, justify="left" if index in left else "right", overflow="fold")
    for row in rows:
        built.add_row(*(Text(plain(cell)) for cell in row))
    return built


def event_line(event: Event) -> str:
    return f"[{event.seconds:6.1f}s] {event.agent:<9} {event.kind:<8} {event.text}"


def speedup_line(speedups: dict[str, float] | dict[str, float | None]) -> str:
    return ", ".join(f"{ratio:.2f}x {TITLES[name]}" for name, ratio in speedups.items() if ratio is not None)


def agents_table(agents: Sequence[AgentSummary]) -> Table:
    rows = [
        [
            a.name,
            a.strategy,
            *map(str, (a.candidates, a.outcomes["keep"], a.outcomes["reject"], a.drafts, a.shapes_held)),
        ]
        for a in agents
    ]
    return table(["agent", "strategy", "tried", "kept", "rejected", "drafts", "shapes"], rows, left=(0, 1))


def print_summary(console: Console, summary: Summary) -> None:
    if summary.agents:
        console.print(agents_table(summary.agents), "")
    if summary.shapes:
        _print_shapes(console, summary)
        _print_sites(console, summary)
    if summary.sites:
        console.print(table(OFFERED_HEADERS, offered_rows(summary.sites), left=(0, 5)), "")
    if summary.authors:
        console.print(table(AUTHOR_HEADERS, author_rows(summary.authors)), "")
    where = f" on {summary.setup.device}, by {summary.setup.clock}" if summary.setup else ""
    if not summary.final:
        so_far = f" So far{where}: about {line}." if (line := speedup_line(summary.speedup)) else ""
        say(console, f"{summary.problem}: not closed yet.{so_far} `kernelarc optimize {summary.folder}` resumes it.")
    elif summary.is_reference and not summary.candidates:
        say(console, f"{summary.problem}: no candidate was judged{where}, so the result is the reference.")
    elif summary.is_reference:
        say(console, f"{summary.problem}: nothing beat the reference{where}, so the result is the reference.")
    else:
        say(console, f"{summary.problem}: {speedup_line(summary.speedup)}{where}.")
    if score := summary.sol_score:
        say(console, f"SOL score: {score.mean:.3f}, the mean of {len(score.workloads)} workloads.")
    if summary.precision:
        _print_assurances(console, summary.precision, summary.sanitized)
    if summary.peak_bytes:
        rivals = ", ".join(f"{TITLES[name]} {size(peak)}" for name, peak in summary.peak_bytes.items() if name != OURS)
        say(console, f"Peak memory of a call: {size(summary.peak_bytes[OURS])} ({rivals}).")
    for note in summary.notes:
        say(console, f"Note: {note}")
    if summary.queued:
        say(console, f"{summary.queued} submissions wait for `kernelarc drain {summary.folder}`.")
    if len(summary.judges) > 1:
        say(console, f"Verdicts by judge: {', '.join(f'{name} {count}' for name, count in summary.judges.items())}.")
    cost = summary.cost
    say(
        console,
        f"Cost: {cost.candidates} candidates, {cost.device_seconds:.0f} device seconds, {cost.tokens} tokens"
        f"{f' (${cost.dollars:.2f})' if cost.dollars else ''}; "
        f"{cost.seconds:.0f} s of the budget, and {cost.baseline_compile_seconds:.0f} s of compiling apart from it."
        + (f" Stopped at {summary.stopped}." if summary.stopped else ""),
    )


def _print_shapes(console: Console, summary: Summary) -> None:
    rivals = [name for name in TITLES if name in summary.shapes[0].times]
    with_wall = summary.shapes[0].times != summary.shapes[0].wall_times
    rows = [
        [
            shape.label,
            *(duration(shape.times[name]) for name in [*rivals, OURS]),
            *([duration(shape.wall_times[OURS])] if with_wall else []),
            f"{shape.roofline_share:.0%}",
            re.sub(r" ?\(.*?\)", "", shape.choice),
        ]
        for shape in summary.shapes
    ]
    headers = [
        "shape",
        *(TITLES[name] for name in rivals),
        "ours",
        *(["ours, wall"] if with_wall else []),
        "roofline",
        "plan",
    ]
    console.print(table(headers, rows, left=(0, len(headers) - 1)), "")


def _print_sites(console: Console, summary: Summary) -> None:
    """Of many shapes it shows the quickest, the median and the slowest."""
    shapes = sorted((shape for shape in summary.shapes if shape.sites), key=lambda shape: shape.times[OURS])
    if not shapes:
        return
    rows = []
    for position in sorted({0, len(shapes) // 2, len(shapes) - 1}):
        for index, row in enumerate(site_rows(shapes[position], _MOST_SITES)):
            rows.append(["" if index else shapes[position].label, *row])
    console.print(table(["shape", *SITE_HEADERS], rows, left=(0, 1, 2)), "")


def print_check(console: Console, report: "CheckReport") -> None:
    if report.shapes:
        rows = [
            [shape.label, *map(duration, (shape.times[EAGER], shape.times[OURS], shape.wall_times[OURS]))]
            for shape in report.shapes
        ]
        console.print(table(["shape", "eager", "candidate", "candidate, wall"], rows), "")
    measured = f"; {report.speedup:.2f}x eager on {report.device}, by {report.clock}" if report.speedup else ""
    say(console, f"{report.status}: {report.reason}{measured}")
    if report.precision:
        _print_assurances(console, report.precision, report.sanitized)
    for note in report.notes:
        say(console, f"Note: {note}")


def print_submission_report(console: Console, report: "SubmissionReport") -> None:
    if report.shapes:
        rows = [
            [shape.label, *map(duration, (shape.seconds, shape.best_before, shape.floor)), "won" if shape.won else ""]
            for shape in report.shapes
        ]
        console.print(table(["shape", "candidate", "best before", "roofline", ""], rows), "")
    which = "" if report.attempt is None else f" (#{report.attempt} by {report.agent}, {report.outcome})"
    measured = f"; about {report.speedup:.2f}x eager on {report.device}" if report.speedup else ""
    say(console, f"{report.status}{which}: {report.reason}{measured}")
    if report.whole:
        say(console, report.whole)


def _print_assurances(console: Console, precision: Precision, sanitized: bool) -> None:
    say(console, f"It has {precision.described}.{' compute-sanitizer found nothing.' if sanitized else ''}")
