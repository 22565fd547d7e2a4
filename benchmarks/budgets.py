"""What a short budget finds beside a long one, on SOL-ExecBench problems at their median workloads.

Usage: python benchmarks/budgets.py PROBLEM... --out runs                       all three runs
       python benchmarks/budgets.py PROBLEM... --out runs --runs short --short 1m

`short` and `long` each start with empty caches. `warm` judges one candidate, with the kernel table that `long` left.
With `--jobs`, campaigns share the card. They take turns on it, and waiting does not count against a budget.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

RUNS = ("short", "long", "warm")


def median_workload(problem):
    """By the product of its axes."""
    lines = (problem / "workload.jsonl").read_text(encoding="utf-8").splitlines()
    sizes = [math.prod(json.loads(line)["axes"].values()) for line in lines]
    return sorted(range(len(sizes)), key=sizes.__getitem__)[len(sizes) // 2]


def campaign(problem, run, options):
    """Prints a line, and returns whether the campaign ended well."""
    name = f"{problem.name}-{run}"
    limit = ["--candidates", "1"] if run == "warm" else ["--budget", getattr(options, run)]
    cache = options.out / "caches" / f"{problem.name}-{'short' if run == 'short' else 'long'}"
    command = [sys.executable, "-m", "kernelarc", "optimize", problem, "--workloads", str(median_workload(problem))]
    began = time.monotonic()
    with (options.out / f"{name}.log").open("w") as log:
        done = subprocess.run(
            [*command, *limit, "--out", options.out / name, "--json"],
            env=os.environ | {"KERNELARC_CACHE": str(cache.resolve())},
            stdout=subprocess.PIPE,
            stderr=log,
        )
    if done.returncode:
        print(f"{name:28} failed: see {log.name}", flush=True)
        return False
    summary = json.loads(done.stdout)
    [shape] = summary["shapes"]
    times = "   ".join(f"{contender} {seconds * 1e6:.1f} us" for contender, seconds in shape["times"].items())
    cost = f"{summary['candidates']} candidates, ended after {time.monotonic() - began:.0f} s at {summary['stopped']}"
    print(f"{name:28} {times}   {cost}\n{'':28} {shape['choice']}", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--short", default="30s")
    parser.add_argument("--long", default="3m")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    ended_well = []
    for run in options.runs:
        with ThreadPoolExecutor(options.jobs) as threads:
            started = [threads.submit(campaign, problem, run, options) for problem in options.problems]
            ended_well += [one.result() for one in started]
    sys.exit(not all(ended_well))


if __name__ == "__main__":
    main()
