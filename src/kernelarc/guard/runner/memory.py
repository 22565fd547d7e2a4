"""How much memory one call takes, as torch's allocators see it."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from kernelarc.runtime.torch_compat.measuring import start_memory_profiler, stop_memory_profiler


def peak_bytes(work: Callable[[], Any], device: torch.device) -> int:
    """Its outputs and temporaries at their most, without its inputs."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    # Only a profiler hears of the CPU's allocations.
    start_memory_profiler()
    try:
        work()
    finally:
        threads = stop_memory_profiler()
    return max(itertools.accumulate((event.cpu_memory_usage() for events in threads for event in events), initial=0))


def graph_pools(device: torch.device) -> dict[int, int]:
    """What CUDA graphs hold for good, as bytes by address. A replay allocates nothing."""
    segments = torch.cuda.memory_snapshot() if device.type == "cuda" else []
    return {found["address"]: found["total_size"] for found in segments if any(found["segment_pool_id"])}
