"""A one-minute campaign on someone else's problem, and its export in device time beside modes of `torch.compile`.

The guard times no baseline that it rejects. So an export can be timed here, in turns with its rivals and on one draw of
inputs, whether or not they meet the tolerance.
"""

import functools
import json
import subprocess
import sys
import time
from pathlib import Path

from kernelarc.bench.products import OURS, Timer
from kernelarc.device.target import present_target
from kernelarc.export.formats import export_python
from kernelarc.guard.devices import choose_device
from kernelarc.guard.runner.phases import RUNNING, TUNING, Phases
from kernelarc.guard.timing.lock import Cost, DeviceLock
from kernelarc.problem.reference import Reference
from kernelarc.runtime.imports.isolated import import_apart
from kernelarc.runtime.inductor.jit import compiled
from kernelarc.store.folder import read_campaign

ROUNDS = 101
FEWEST_ROUNDS = 5
TIMING_SECONDS = 1.0  # of one workload, if its calls are long
HEAD_START = 5e-3  # so that a busy host costs no rival its gaps


class Refused(Exception):
    pass


def optimize(problem: Path, campaign: Path, *options: str) -> dict:
    """Returns the campaign's summary."""
    command = [sys.executable, "-m", "kernelarc", "optimize", problem, "--out", campaign, "--budget", "1m", "--json"]
    finished = subprocess.run([*command, *options], capture_output=True, text=True)
    if finished.returncode:
        raise Refused(finished.stderr.strip().splitlines()[-1])
    return json.loads(finished.stdout)


def time_beside_rivals(campaign: Path, modes: list[str]) -> dict:
    device = choose_device(None)
    exported = campaign.with_suffix(".export")
    with read_campaign(campaign) as store:
        ours = import_apart(exported, export_python(store, exported).path.stem).run
        reference = Reference(store.problem(), device)
    module = sys.modules[reference.function.__module__]
    timer = Timer(device.type == "cuda", head_start=HEAD_START)
    times = []
    busy_times = []
    first_calls = dict.fromkeys([OURS, *modes], 0.0)
    lock = DeviceLock(device)  # other runs may share the card
    # `torch.compiler.reset` would remove its hooks, and Dynamo would then trace with the device held.
    phases = Phases(lambda phase: turn.switch(phase != RUNNING, tuning=phase == TUNING))
    for workload in (workload for workload in reference.problem.workloads if workload.timed):
        inputs = reference.draw(workload)
        functions = {OURS: ours} | {mode: compiled(stock=True, dynamic=False, mode=mode)(module) for mode in modes}
        calls = {name: functools.partial(function, *inputs) for name, function in functions.items()}
        for name, call in calls.items():
            with lock.turn(cost := Cost()) as turn, phases.announced():
                began = time.perf_counter()
                queued = cost.queue_seconds
                for _ in range(3):  # a graph is recorded on the second call
                    call()
                first_calls[name] += time.perf_counter() - began - (cost.queue_seconds - queued)
        with lock.turn(Cost(), timing=True):
            affordable = int(TIMING_SECONDS / (sum(timer.medians(calls, 1).values()) + HEAD_START * len(calls)))
            times.append(timer.medians(calls, min(max(affordable, FEWEST_ROUNDS), ROUNDS)))
            busy_times.append({mode: timer.busy_seconds(calls[mode]) for mode in modes})
    figures = {"times": times, "busy_times": busy_times, "first_calls": first_calls}
    return {"device": present_target(device).name, "clock": timer.name} | figures


def measure(campaign: Path, modes: list[str], seconds: float | None = None) -> dict:
    """In a new process, since compiled graphs keep their memory."""
    command = [sys.executable, __file__, campaign, *modes]
    timing = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=seconds)
    return json.loads(timing.stdout.splitlines()[-1])


if __name__ == "__main__":
    print(json.dumps(time_beside_rivals(Path(sys.argv[1]), sys.argv[2:])))
