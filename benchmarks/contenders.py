"""Runs each contender of a benchmark in a process of its own, with cold caches, so that first calls compare.

Several compile side by side. They are then timed in turn, while the others are idle. A contender is the benchmark's
own command with `--measure JSON`: it warms up, calls `wait_for_turn`, times itself and calls `hand_in`.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile

READY = "ready to be timed"
FIGURES = "figures: "
CACHES = ("KERNELARC_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def wait_for_turn():
    print(READY, flush=True)
    sys.stdin.readline()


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


def read_past(process, opening):
    """Returns the rest of its next line that begins so, or None if it ends first."""
    return next((line.removeprefix(opening) for line in process.stdout if line.startswith(opening)), None)


def take_turn(process):
    """Lets it time itself, and returns its figures, or None if it fails."""
    print(file=process.stdin, flush=True)
    figures = read_past(process, FIGURES)
    return figures and json.loads(figures)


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
            ready = [key for key, process in processes.items() if read_past(process, READY)]
            for (name, label), process in processes.items():
                found = results[name, label] = take_turn(process) if (name, label) in ready else None
                print(f"{name:13} {label:21} {describe(found) if found else 'failed'}", flush=True)
            for process in processes.values():  # so that they end side by side
                process.stdin.close()
    return results
