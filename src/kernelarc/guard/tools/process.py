"""Runs a candidate in a new interpreter under one of NVIDIA's tools, which cannot join a running process."""

import contextlib
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils import cpp_extension

from kernelarc.guard.ipc.launcher import runner_environment
from kernelarc.guard.ipc.packing import by_name, tensors
from kernelarc.guard.runner.builds import isolate_builds
from kernelarc.guard.timing.lock import Cost, DeviceLock
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.model import Problem
from kernelarc.problem.reference import Reference
from kernelarc.runtime.torch_compat.measuring import spin

WORKLOAD = "KernelArc workload"
FINISHED = "KernelArc finished"
MARKER_KERNEL = "spin_kernel"  # that of `measuring.spin`; in a profile it opens each workload
_POLL_SECONDS = 0.1
_LOG_BYTES = 4 << 20


class Job(NamedTuple):
    problem: Problem
    candidate: Candidate
    device: torch.device
    workloads: Sequence[int]
    is_profiled: bool = False  # then it takes the device lock itself, once it has started up


def find_tool(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=f"{cpp_extension.CUDA_HOME}/bin")


def run_under(
    tool: Sequence[str],
    job: Job,
    seconds: float,
    environment: Mapping[str, str] = {},
    stop: Callable[[], bool] = bool,
    module: str = __name__,
) -> str | None:
    """The end of all that it printed, or None if it was cut short. `module` is the program that reads the job."""
    described = job._asdict() | {"problem": job.problem.model_dump() | {"files": job.problem.files}}
    described["candidate"] = job.candidate.model_dump()
    with tempfile.TemporaryDirectory(prefix="kernelarc-") as folder, tempfile.TemporaryFile() as log:
        Path(folder, ".job").write_text(json.dumps(described, default=str))
        process = subprocess.Popen(
            [*tool, sys.executable, "-P", "-u", "-m", module],
            cwd=folder,
            env=runner_environment("cuda") | dict(environment),
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        deadline = time.monotonic() + seconds
        try:
            while process.poll() is None:
                if stop() or time.monotonic() > deadline:
                    return None
                time.sleep(_POLL_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
        return log.read().decode(errors="replace")


def read_job() -> Job:
    job = json.loads(Path(".job").read_text())
    problem = Problem.model_validate(job["problem"])
    candidate = Candidate.model_validate(job["candidate"])
    return Job(problem, candidate, torch.device(job["device"]), job["workloads"], job["is_profiled"])


def imported(candidate: Candidate) -> Callable[..., Any]:
    """Writes it to the current folder, and returns its function."""
    candidate.write(Path.cwd())
    sys.path.insert(0, str(Path.cwd()))
    isolate_builds(candidate.id)
    module = importlib.import_module(".".join(Path(candidate.entry).with_suffix("").parts))
    function: Callable[..., Any] = getattr(module, candidate.function)
    return function


def main() -> None:
    problem, candidate, device, workloads, is_profiled = read_job()
    torch.cuda.set_device(device)
    reference = Reference(problem, device)
    function = imported(candidate)
    for index in workloads:
        with DeviceLock(device).turn(Cost()) if is_profiled else contextlib.nullcontext():
            arguments = reference.draw(workload := problem.workloads[index])
            if candidate.destination_passing:
                expected = by_name(reference.run(workload, arguments)[0], list(problem.outputs))
                arguments += [tensor.new_empty(tensor.shape) for tensor in tensors(expected)]
            torch.cuda.synchronize()
            print(f"\n{WORKLOAD} {index}")
            function(*arguments)
            torch.cuda.synchronize()
            if is_profiled:
                with torch.cuda.profiler.profile():
                    spin(1)
                    function(*arguments)
                    torch.cuda.synchronize()
    print(FINISHED)


if __name__ == "__main__":
    main()
