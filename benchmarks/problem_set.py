"""One-minute campaigns on a set of SOL-ExecBench problems, each at its median workload, with figures for each family.

LIST has tabs between its columns `family`, `problem` and `folder`. Each folder is below ROOT, in your own copy of the
data set. Rows are added to OUT/rows.jsonl, and a problem that has one is not run again.

A row has the campaign's closing times. Its rival is the faster of eager code and `torch.compile`, which counts even if
it misses the tolerance. If it did not compile in time, the row says so. Campaigns take turns on the card, so with
`--jobs` only their compiling overlaps.

Usage: python benchmarks/problem_set.py LIST ROOT OUT [--families NAME...] [--jobs 4] [--candidates 8]
"""

import argparse
import collections
import csv
import json
import math
import subprocess
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from statistics import geometric_mean, median

from campaign_runs import Refused, measure, optimize

from kernelarc.problem.errors import InputError
from kernelarc.problem.locate import load_problem
from kernelarc.store.names import EAGER, OURS, TORCH_COMPILE

CAPS = (math.inf, 10, 3)


def median_workload(problem: Path) -> int:
    """By the product of its axes. Of two in the middle it is the larger."""
    workloads = load_problem(str(problem)).workloads
    order = sorted(range(len(workloads)), key=lambda index: math.prod(workloads[index].axes.values()))
    return order[len(order) // 2]


def score(problem: Path, campaign: Path, options: list[str]) -> dict:
    summary = optimize(problem, campaign, "--workloads", str(median_workload(problem)), *options)
    [shape] = summary["shapes"]
    times = shape["times"]
    speedups = {rival: times[rival] / times[OURS] for rival in (EAGER, TORCH_COMPILE) if rival in times}
    remark = ""
    if TORCH_COMPILE not in times:
        remark = next((note for note in summary["notes"] if TORCH_COMPILE in note), "no torch.compile")
        if "had not finished" not in remark:
            [again] = measure(campaign, ["default"])["times"]
            speedups[TORCH_COMPILE] = again["default"] / again[OURS]
    return {
        "device": summary["setup"]["device"],
        "seconds": times[OURS],
        "speedup": min(speedups.values()),
        "roofline": shape["roofline_share"],
        "candidates": summary["candidates"],
        "precision": (summary["precision"] or {}).get("label", "unknown"),
        "plan": shape["choice"],
        "remark": remark,
    }


def row_for(entry: dict, root: Path, out: Path, options: list[str]) -> dict:
    row = {"family": entry["family"], "problem": entry["problem"]}
    try:
        return row | score(root / entry["folder"], out / entry["problem"].replace("/", "-"), options)
    except (Refused, InputError, subprocess.CalledProcessError) as cause:
        return row | {"failure": str(cause)}


def describe(row: dict) -> str:
    if "failure" in row:
        return f"{row['problem'][:40]:40} failed: {row['failure']}"
    figures = f"{row['seconds'] * 1e6:9.1f} us {row['speedup']:7.2f}x {row['roofline']:4.0%} of the roofline"
    details = [f"{row['candidates']} candidates", f"{row['precision']} precision", row["device"], row["remark"]]
    return f"{row['problem'][:40]:40} {figures}; {'; '.join(filter(None, details))}"


def overall(name: str, rows: list[dict]) -> str:
    """A problem that failed counts as the reference."""
    speedups = [row.get("speedup", 1.0) for row in rows]
    whole, *capped = (geometric_mean(min(speedup, cap) for speedup in speedups) for cap in CAPS)
    means = ", ".join(f"{mean:.2f}x capped at {cap}" for mean, cap in zip(capped, CAPS[1:], strict=True))
    spread = f"median {median(speedups):.2f}x, least {min(speedups):.2f}x"
    return f"{name}, {len(rows)} problems: {whole:.2f}x in geometric mean, {means}; {spread}"


def print_table(rows: list[dict]) -> None:
    families = collections.defaultdict(list)
    for row in sorted(rows, key=lambda row: row["problem"]):
        families[row["family"]].append(row)
    for family, own in sorted(families.items()):
        print(*map(describe, own), overall(family, own), "", sep="\n")
    print(overall("all", rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("list", "root", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--families", nargs="+")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--candidates", help="ends each search sooner, to spare the card")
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
    options = ["--candidates", given.candidates] if given.candidates else []
    with ThreadPoolExecutor(given.jobs) as threads, kept.open("a") as file:
        runs = [threads.submit(row_for, entry, given.root, given.out, options) for entry in wanted]
        for run in as_completed(runs):
            rows.append(run.result())
            print(json.dumps(rows[-1]), file=file, flush=True)
    print_table(rows)


if __name__ == "__main__":
    main()
