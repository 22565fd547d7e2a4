"""Runs a candidate once on every workload under NVIDIA's compute-sanitizer."""

import importlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch.utils import cpp_extension

from kernelarc.guard.answers.compare import by_name
from kernelarc.guard.builds import isolate_builds
from kernelarc.guard.launcher import runner_environment
from kernelarc.guard.packing import tensors
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.model import Problem
from kernelarc.problem.reference import Reference
from kernelarc.store.records import Failure

TIMEOUT_SECONDS = 600
_FINDING = re.compile(r"^=+ (Invalid .*|Out-of-range .*|Misaligned .*)\n((?:=+ {3,}.*\n){0,4})", re.MULTILINE)
_WORKLOAD, _FINISHED = "KernelArc workload", "KernelArc finished"


class Unavailable(Exception):
    """The sanitizer gave no answer about the candidate."""


def sanitize(problem: Problem, candidate: Candidate, device: torch.device) -> Failure | None:
    if device.type != "cuda":
        raise Unavailable("it needs a GPU")
    toolkit = f"{cpp_extension.CUDA_HOME}/bin"
    if not (tool := shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)):
        raise Unavailable("it is not installed")
    job = {"problem": problem.model_dump(), "files": problem.files, "candidate": candidate.model_dump()}
    # Torch's allocator would hide an overrun inside one of its large blocks.
    environment = runner_environment("cuda") | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    options = ["--tool", "memcheck", "--padding", "256", "--report-api-errors", "no", "--print-limit", "1"]
    with tempfile.TemporaryDirectory(prefix="kernelarc-") as folder:
        try:
            log = subprocess.run(
                [tool, *options, sys.executable, "-P", "-u", "-m", __name__, str(device)],
                input=json.dumps(job, default=str), cwd=folder, env=environment, timeout=TIMEOUT_SECONDS,
                stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace",
            ).stdout  # fmt: skip
        except subprocess.TimeoutExpired as error:
            raise Unavailable(f"it did not finish in {TIMEOUT_SECONDS} s") from error
    return read_log(log, problem)


def read_log(log: str, problem: Problem) -> Failure | None:
    started = re.findall(rf"^{_WORKLOAD} (\d+)$", log, re.MULTILINE)
    if (finding := _FINDING.search(log)) and started:
        workload, text = int(started[-1]), " ".join(re.sub(r"={5,}", "", finding[0]).split())
        reason = f"{problem.workloads[workload].label}, compute-sanitizer: {text[:500]}"
        return Failure(status="RUNTIME_ERROR", reason=reason, workload=workload)
    if _FINISHED not in log or "ERROR SUMMARY: 0 errors" not in log:
        raise Unavailable(f"it stopped with: {' '.join(log.split())[-300:]}")
    return None


def main() -> None:
    job, device = json.load(sys.stdin), torch.device(sys.argv[1])
    torch.cuda.set_device(device)
    problem = Problem.model_validate(job["problem"] | {"files": job["files"]})
    reference, candidate = Reference(problem, device), Candidate.model_validate(job["candidate"])
    candidate.write(Path.cwd())
    sys.path.insert(0, str(Path.cwd()))
    isolate_builds(candidate.id)
    module = importlib.import_module(".".join(Path(candidate.entry).with_suffix("").parts))
    for index, workload in enumerate(problem.workloads):
        inputs, destinations = reference.draw(workload), []
        if candidate.destination_passing:
            expected = by_name(reference.run(workload, inputs)[0], list(problem.outputs))
            destinations = [tensor.new_empty(tensor.shape) for tensor in tensors(expected)]
        torch.cuda.synchronize()
        print(f"\n{_WORKLOAD} {index}")
        getattr(module, candidate.function)(*inputs, *destinations)
        torch.cuda.synchronize()
    print(_FINISHED)


if __name__ == "__main__":
    main()
