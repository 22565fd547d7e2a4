"""Hardware counters, where Nsight Compute is installed and allowed to read them."""

import contextlib
import csv
from collections.abc import Callable, Sequence

import torch

from kernelarc.guard.runner.breakdown import MAX_ROWS, short_name
from kernelarc.guard.tools import process
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.model import Problem
from kernelarc.store.records import KernelCounters

_TIMEOUT_SECONDS = 90
_MOST_LAUNCHES = 40
_METRICS = {
    "DRAM %": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "SM %": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "tensor %": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "occupancy %": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "L2 hits %": "lts__t_sector_hit_rate.pct",
    "DRAM bytes": "dram__bytes.sum",
    "bank conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
}
_OPTIONS = f"--clock-control none --profile-from-start off --launch-count {_MOST_LAUNCHES} --csv --page raw"
_denied: set[torch.device] = set()


def count(
    problem: Problem, candidate: Candidate, device: torch.device, workloads: Sequence[int], stop: Callable[[], bool]
) -> list[tuple[KernelCounters, ...]]:
    """For each workload in turn, as far as it got."""
    if device.type != "cuda" or device in _denied or not (tool := process.find_tool("ncu")):
        return []
    command = [tool, *_OPTIONS.split(), "--print-units", "base", "--metrics", ",".join(_METRICS.values())]
    job = process.Job(problem, candidate, device, workloads, is_profiled=True)
    log = process.run_under(command, job, _TIMEOUT_SECONDS, stop=stop) or ""
    if "ERR_NVGPUCTRPERM" in log or "Failed to initialize the profiler" in log:
        _denied.add(device)
    return read_log(log)


def read_log(log: str) -> list[tuple[KernelCounters, ...]]:
    groups: list[list[KernelCounters]] = []
    for row in csv.DictReader(line for line in log.splitlines() if line.startswith('"')):
        if process.MARKER_KERNEL in (name := row.get("Kernel Name") or ""):
            groups.append([])
        elif name and groups:
            values = {}
            for title, metric in _METRICS.items():
                with contextlib.suppress(ValueError):  # "n/a" on this card
                    values[title] = float((row.get(metric) or "").replace(",", ""))
            groups[-1].append(KernelCounters(name=short_name(name), values=values))
    return [tuple(group[:MAX_ROWS]) for group in groups]
