"""Runs a candidate once on every workload under NVIDIA's compute-sanitizer."""

import re

import torch

from kernelarc.guard.tools import process
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.model import Problem
from kernelarc.store.records import Failure

TIMEOUT_SECONDS = 600
_FINDING = re.compile(r"^=+ (Invalid .*|Out-of-range .*|Misaligned .*)\n((?:=+ {3,}.*\n){0,4})", re.MULTILINE)


class Unavailable(Exception):
    """The sanitizer gave no answer about the candidate."""


def sanitize(problem: Problem, candidate: Candidate, device: torch.device) -> Failure | None:
    if device.type != "cuda":
        raise Unavailable("it needs a GPU")
    if not (tool := process.find_tool("compute-sanitizer")):
        raise Unavailable("it is not installed")
    options = ["--tool", "memcheck", "--padding", "256", "--report-api-errors", "no", "--print-limit", "1"]
    job = process.Job(problem, candidate, device, list(range(len(problem.workloads))))
    # Torch's allocator would hide an overrun inside one of its large blocks.
    log = process.run_under([tool, *options], job, TIMEOUT_SECONDS, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
    if log is None:
        raise Unavailable(f"it did not finish in {TIMEOUT_SECONDS} s")
    return read_log(log, problem)


def read_log(log: str, problem: Problem) -> Failure | None:
    started = re.findall(rf"^{process.WORKLOAD} (\d+)$", log, re.MULTILINE)
    if (finding := _FINDING.search(log)) and started:
        workload = int(started[-1])
        text = " ".join(re.sub(r"={5,}", "", finding[0]).split())
        reason = f"{problem.workloads[workload].label}, compute-sanitizer: {text[:500]}"
        return Failure(status="RUNTIME_ERROR", reason=reason, workload=workload)
    if process.FINISHED not in log or "ERROR SUMMARY: 0 errors" not in log:
        raise Unavailable(f"it stopped with: {' '.join(log.split())[-300:]}")
    return None
