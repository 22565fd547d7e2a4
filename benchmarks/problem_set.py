"""One-minute campaigns on a set of SOL-ExecBench problems, each at its median workload, with figures for each family.

LIST has tabs between its columns `family`, `problem` and `folder`. Each folder is below ROOT, in your own copy of the
data set. Rows are added to OUT/rows.jsonl, and a problem that has one is not run again.

A row has the campaign's closing times. Its rival is the faster of eager code and `torch.compile`, which counts even if
it misses the tolerance. If the campaign could not time that, it is timed beside the export, and gets `--patience`
seconds to compile. Campaigns take turns on the card, so with `--jobs` only their compiling overlaps. Problems with
gigabytes of inputs run one after another, beside the rest.

Usage: python benchmarks/problem_set.py LIST ROOT OUT [--families NAME...] [--jobs 4] [--candidates 8] [--patience 300]
"""

import argparse
import collections
import csv
import json
import math
import subprocess
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from statistics import geometric_mean, median

import torch
from campaign_runs import Refused, measure, optimize

from kernelarc.campaign.summary import current_setup
from kernelarc.problem.errors import InputError
from kernelarc.problem.locate import load_problem
from kernelarc.problem.model import Problem
from kernelarc.store.folder import read_campaign
from kernelarc.store.names import EAGER, OURS, TORCH_COMPILE

CAPS = (math.inf, 10, 3)
LARGE_BYTES = 3e9
FURTHEST = 5
MOST_KERNELS = 4


def median_workload(problem: Problem) -> int:
    """By the product of its axes. Of two in the middle it is the larger."""
    workloads = problem.workloads
    order = sorted(range(len(workloads)), key=lambda index: math.prod(workloads[index].axes.values()))
    return order[len(order) // 2]


def input_bytes(problem: Problem, workload: int) -> int:
    inputs = problem.workloads[workload].inputs
    return sum(math.prod(given.shape or ()) * getattr(torch, given.dtype).itemsize for given in inputs)


def longest_kernels(campaign: Path) -> list[str]:
    """Those of the last winner."""
    with read_campaign(campaign) as store:
        winner = [attempt for attempt in store.attempts(current_setup(store)) if attempt.verdict.won][-1]
    kernels = winner.evidence.profile.get(0, ())[:MOST_KERNELS]
    return [f"{kernel.launches} x {kernel.name[:40]}, {kernel.seconds * 1e6:.1f} us" for kernel in kernels]


def score(summary: dict, campaign: Path, patience: float) -> dict:
    [shape] = summary["shapes"]
    times = shape["times"]
    speedups = {rival: times[rival] / times[OURS] for rival in (EAGER, TORCH_COMPILE) if rival in times}
    over_correct = min(speedups.values())
    over_kernels = [seconds / times[OURS] for seconds in shape["busy_times"].values()]
    remark = ""
    if TORCH_COMPILE not in times:
        remark = next((note for note in summary["notes"] if TORCH_COMPILE in note), "no torch.compile")
        try:
            again = measure(campaign, ["default"], patience)
            ours = again["times"][0][OURS]
            speedups[TORCH_COMPILE] = again["times"][0]["default"] / ours
            over_kernels.append(again["busy_times"][0]["default"] / ours)
        except (subprocess.TimeoutExpired, subprocess.CalledProcessError) as cause:
            remark += f"; beside the export it gave {type(cause).__name__}, so the rival is eager code"
    return {
        "device": summary["setup"]["device"],
        "seconds": times[OURS],
        "speedup": min(speedups.values()),
        "over_correct": over_correct,
        "over_kernels": min([*over_kernels, *speedups.values()]),
        "roofline": shape["roofline_share"],
        "candidates": summary["candidates"],
        "device_seconds": summary["cost"]["device_seconds"],
        "precision": (summary["precision"] or {}).get("label", "unknown"),
        "plan": shape["choice"],
        "kernels": longest_kernels(campaign),
        "remark": remark,
    }


class Runs:
    def __init__(self, given: argparse.Namespace) -> None:
        self._given = given
        self._jobs = threading.Semaphore(given.jobs)
        self._large_jobs = threading.Semaphore() if given.jobs > 1 else self._jobs

    def row_for(self, entry: dict) -> dict:
        given = self._given
        row = {"family": entry["family"], "problem": entry["problem"]}
        folder = given.root / entry["folder"]
        campaign = given.out / entry["problem"].replace("/", "-")
        options = ["--candidates", given.candidates] if given.candidates else []
        try:
            problem = load_problem(str(folder))
            workload = median_workload(problem)
            with self._large_jobs if input_bytes(problem, workload) > LARGE_BYTES else self._jobs:
                summary = optimize(folder, campaign, "--workloads", str(workload), *options)
        except (Refused, InputError) as cause:
            return row | {"failure": str(cause)}
        return row | score(summary, campaign, given.patience)


def describe(row: dict) -> str:
    if "failure" in row:
        return f"{row['problem'][:40]:40} failed: {row['failure']}"
    speedups = f"{row['speedup']:7.2f}x, {row['over_kernels']:6.2f}x over its kernels alone"
    figures = f"{row['seconds'] * 1e6:9.1f} us {speedups}, {row['roofline']:4.0%} of the roofline"
    details = [f"{row['candidates']} candidates", f"{row['precision']} precision", row["device"], row["remark"]]
    return f"{row['problem'][:40]:40} {figures}; {'; '.join(filter(None, details))}"


def means(speedups: list[float]) -> str:
    whole, *capped = (geometric_mean(min(speedup, cap) for speedup in speedups) for cap in CAPS)
    others = ", ".join(f"{mean:.2f}x capped at {cap}" for mean, cap in zip(capped, CAPS[1:], strict=True))
    return f"{whole:.2f}x in geometric mean, {others}; median {median(speedups):.2f}x"


def overall(name: str, rows: list[dict]) -> Iterable[str]:
    """A problem that failed counts as the reference."""
    yield f"{name}, {len(rows)} problems: {means([row.get('speedup', 1.0) for row in rows])}"
    yield f"  over the rivals' kernels alone: {means([row.get('over_kernels', 1.0) for row in rows])}"
    yield f"  least over a correct baseline: {min(row.get('over_correct', 1.0) for row in rows):.2f}x"


def print_table(rows: list[dict]) -> None:
    families = collections.defaultdict(list)
    for row in sorted(rows, key=lambda row: row["problem"]):
        families[row["family"]].append(row)
    for family, own in sorted(families.items()):
        print(*map(describe, own), *overall(family, own), "", sep="\n")
    print(*overall("all", rows), "", "Furthest from their roofline, with their longest kernels:", sep="\n")
    for row in sorted((row for row in rows if "failure" not in row), key=lambda row: row["roofline"])[:FURTHEST]:
        print(f"{row['problem'][:40]:40} {row['roofline']:4.0%}: {'; '.join(row['kernels'])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("list", "root", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--families", nargs="+")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--candidates", help="ends each search sooner, to spare the card")
    parser.add_argument("--patience", type=float, default=300)
    given = parser.parse_args()
    entries = list(csv.DictReader(given.list.read_text().splitlines(), delimiter="\t"))
    if unknown := set(given.families or ()).difference(entry["family"] for entry in entries):
        parser.error(f"{given.list} has no family {', '.join(sorted(unknown))}")
    given.out.mkdir(parents=True, exist_ok=True)
    kept = given.out / "rows.jsonl"
    kept.touch()
    rows = [json.loads(line) for line in kept.read_text().splitlines()]
    done = {row["problem"] for row in rows}
    wanted = [entry for entry in entries if entry["problem"] not in done]
    if given.families:
        wanted = [entry for entry in wanted if entry["family"] in given.families]
    runs = Runs(given)
    with ThreadPoolExecutor(len(entries)) as threads, kept.open("a") as file:
        for run in as_completed([threads.submit(runs.row_for, entry) for entry in wanted]):
            rows.append(run.result())
            print(json.dumps(rows[-1]), file=file, flush=True)
    print_table(rows)


if __name__ == "__main__":
    main()
