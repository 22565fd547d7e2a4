"""`optimize`, on one problem or on several in turn."""

import dataclasses
import re
import shlex
import sys
import time
from pathlib import Path
from statistics import fmean, geometric_mean

import typer

from kernelarc.campaign.scores import Baselines, scored
from kernelarc.campaign.settings import Settings
from kernelarc.campaign.summary import Summary
from kernelarc.campaign.values import parse_indices
from kernelarc.cli import live
from kernelarc.cli.options import INTERRUPTED, UNUSABLE_INPUT, print_json, stdout_reserved
from kernelarc.problem.errors import InputError
from kernelarc.problem.locate import load_problem
from kernelarc.problem.model import Problem
from kernelarc.report import tables
from kernelarc.store.folder import is_campaign, read_campaign
from kernelarc.store.names import EAGER, TORCH_COMPILE

_PARENT = Path("campaigns")


def find_problem(given: str, workloads: str | None) -> Problem:
    loaded = None
    if is_campaign(Path(given)):
        with read_campaign(Path(given)) as store:
            loaded = store.problem()
    loaded = loaded or load_problem(given)
    return loaded if workloads is None else loaded.select(parse_indices(workloads))


def _folder_for(given: str, problem: Problem, parent: Path) -> Path:
    return Path(given) if is_campaign(Path(given)) else parent / re.sub(r"[^\w-]+", "_", problem.name)[:100]


def _search(problem: Problem, folder: Path, settings: Settings, began: float, as_json: bool) -> Summary:
    try:
        with stdout_reserved(as_json), live.show_progress(tables.make_console(stderr=as_json)) as progress:
            from kernelarc.campaign import run

            return run.optimize(problem, folder, settings, progress, began)
    except KeyboardInterrupt:
        print(f"Stopped. Every verdict is in {folder}; run the command again to resume.", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None


def optimize_one(
    given: str,
    workloads: str | None,
    out: Path | None,
    settings: Settings,
    baselines: Baselines | None,
    began: float,
    as_json: bool,
) -> None:
    problem = find_problem(given, workloads)
    summary = _search(problem, folder := out or _folder_for(given, problem, _PARENT), settings, began, as_json)
    summary = scored(summary, problem, baselines)
    if as_json:
        return print_json(summary.model_dump(mode="json"))
    console = tables.make_console()
    console.print()
    tables.print_summary(console, summary)
    tables.say(console, f"Next: kernelarc export {shlex.quote(str(folder))} --format python -o DIR")


def optimize_many(
    problems: list[str], out: Path | None, settings: Settings, baselines: Baselines | None, as_json: bool
) -> None:
    """Each learns from those before it. A problem that is refused does not stop the others."""
    outcomes: dict[str, Summary | str] = {}
    for given in dict.fromkeys(problems):
        try:
            problem = find_problem(given, None)
            folder = _folder_for(given, problem, out or _PARENT)
            summary = _search(problem, folder, settings, time.monotonic(), as_json)
            outcomes[given] = summary = scored(summary, problem, baselines)
            settings = dataclasses.replace(settings, learn_from=(*settings.learn_from, folder))
            line = summary.model_dump(mode="json")
        except InputError as error:
            print(f"kernelarc: {given}: {error}", file=sys.stderr)
            outcomes[given] = str(error)
            line = {"problem": given, "refused": str(error)}
        if as_json:
            print_json(line)
    if not as_json:
        _print_outcomes(outcomes)
    if any(isinstance(outcome, str) for outcome in outcomes.values()):
        raise typer.Exit(UNUSABLE_INPUT)


def _print_outcomes(outcomes: dict[str, Summary | str]) -> None:
    baselines = (EAGER, TORCH_COMPILE)
    console = tables.make_console()
    finished = [outcome for outcome in outcomes.values() if isinstance(outcome, Summary)]
    has_scores = any(summary.sol_score for summary in finished)

    def ratios(*summaries: Summary) -> list[str]:
        found = [[ratio for summary in summaries if (ratio := summary.speedup.get(name))] for name in baselines]
        return [f"{geometric_mean(each):.2f}x" if each else "" for each in found]

    def score(*summaries: Summary) -> list[str]:
        found = [summary.sol_score.mean for summary in summaries if summary.sol_score]
        return [f"{fmean(found):.3f}" if found else ""] if has_scores else []

    rows = [
        [given, *ratios(), *score(), "", "refused"]
        if isinstance(outcome, str)
        else [outcome.problem, *ratios(outcome), *score(outcome), str(outcome.candidates), outcome.folder]
        for given, outcome in outcomes.items()
    ]
    rows.append([f"mean of {len(finished)}", *ratios(*finished), *score(*finished), "", ""])
    headers = [
        "problem",
        "over eager",
        "over torch.compile",
        *(["SOL score"] if has_scores else []),
        "candidates",
        "folder",
    ]
    console.print()
    console.print(tables.table(headers, rows, left=(0, len(headers) - 1)))
