"""Runs each contender of a benchmark in a process of its own, with cold caches, so that first calls compare.

Several compile side by side. They are then timed in turn, while the others are idle. A contender is the benchmark's
own command with `--measure JSON`: it warms up, calls `wait_for_turn`, and prints its figures as one line of JSON.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile

READY = "ready to be timed"
CACHES = ("KERNELARC_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def wait_for_turn():
    print(READY, flush=True)
    sys.stdin.readline()


def start(name, settings, cache):
    folders = {key: f"{cache}/{key}" for key in CACHES}
    command = [sys.executable, *sys.argv, "--measure", json.dumps([name, settings])]
    return subprocess.Popen(command, env=os.environ | folders, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def finish(process):
    """Lets it time itself, and returns its figures, or None if it fails."""
    output, _ = process.communicate("\n")
    return None if process.returncode else json.loads(output.splitlines()[-1])


def run_all(contenders, jobs, describe):
    """`contenders` has the settings for each name and label. Prints and returns the figures under the same keys."""
    results = {}
    waiting = list(contenders)
    for first in range(0, len(waiting), jobs):
        with contextlib.ExitStack() as stack:
            processes = {}
            for name, label in waiting[first : first + jobs]:
                cache = stack.enter_context(tempfile.TemporaryDirectory())
                processes[name, label] = stack.enter_context(start(name, contenders[name, label], cache))
            for process in processes.values():
                next((line for line in process.stdout if line.strip() == READY), None)
            for (name, label), process in processes.items():
                found = results[name, label] = finish(process)
                print(f"{name:11} {label:20} {describe(found) if found else 'failed'}", flush=True)
    return results
