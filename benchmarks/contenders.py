"""Runs each contender of a benchmark in a process of its own, with cold caches, so that first calls compare.

Several compile side by side. They then take turns to time one round each, while the others are idle, so that all
meet the same state of the machine. A contender is the benchmark's own command with `--measure JSON`: it warms up,
times itself through `wait_for_turn` or `median_of_turns`, and calls `hand_in`.
"""

import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile

READY = "ready to be timed"
FIGURES = "figures: "
CACHES = ("KERNELARC_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def wait_for_turn():
    print(READY, flush=True)
    sys.stdin.readline()


def median_of_turns(time_a_round, rounds):
    seconds = []
    for _ in range(rounds):
        wait_for_turn()
        seconds.append(time_a_round())
    return statistics.median(seconds)


def hand_in(figures):
    """Returns when all have been timed, since a process that ends would disturb the next."""
    print(FIGURES + json.dumps(figures), flush=True)
    sys.stdin.read()


def start(name, settings, cache, cores):
    return subprocess.Popen(
        [sys.executable, *sys.argv, "--measure", json.dumps([name, settings])],
        env=os.environ | {key: f"{cache}/{key}" for key in CACHES},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=functools.partial(os.sched_setaffinity, 0, cores),
    )


def next_report(process):
    """Returns READY, or its figures, or None if it ends first."""
    for line in process.stdout:
        if line.startswith(READY):
            return READY
        if line.startswith(FIGURES):
            return json.loads(line.removeprefix(FIGURES))
    return None


def take_turns(processes):
    """Returns the figures of each process, or None if it fails."""
    reports = {key: next_report(process) for key, process in processes.items()}
    while ready := [key for key, report in reports.items() if report == READY]:
        for key in ready:
            print(file=processes[key].stdin, flush=True)
            reports[key] = next_report(processes[key])
    return reports


def run_all(contenders, jobs, describe, *, divides_cores=False):
    """`contenders` has the settings for each name and label. Prints and returns the figures under the same keys."""
    results = {}
    waiting = list(contenders)
    cores = sorted(os.sched_getaffinity(0))
    for first in range(0, len(waiting), jobs):
        batch = waiting[first : first + jobs]
        shares = min(len(batch), len(cores)) if divides_cores else 1
        with contextlib.ExitStack() as stack:
            processes = {}
            for place, key in enumerate(batch):
                cache = stack.enter_context(tempfile.TemporaryDirectory())
                own_cores = cores[place % shares :: shares]
                processes[key] = stack.enter_context(start(key[0], contenders[key], cache, own_cores))
            for (name, label), found in take_turns(processes).items():
                results[name, label] = found
                print(f"{name:15} {label:21} {describe(found) if found else 'failed'}", flush=True)
            for process in processes.values():  # so that they end side by side
                process.stdin.close()
    return results
