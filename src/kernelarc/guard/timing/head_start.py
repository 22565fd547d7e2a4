"""The time for which the GPU idles before a timed call."""

from collections.abc import Callable
from typing import Any

import torch

from kernelarc.guard.runner.clocks import CYCLES_PER_SECOND, LONGEST_HEAD_START
from kernelarc.runtime.torch_compat.measuring import spin

SHORTEST_HEAD_START = 25e-6


def head_start(reference: Callable[[], Any]) -> float:
    """How long the GPU idles before each call of one workload, while the host queues the first launches.

    Without it, two short kernels take as long as the host happens to need between them, and the same code differs
    by 40% between two processes. A long workload gets next to none, so that its gaps count as in SOL-ExecBench.
    """
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    spin(int(2e-3 * CYCLES_PER_SECOND))
    start.record()
    reference()
    end.record()
    end.synchronize()
    return max(LONGEST_HEAD_START - float(start.elapsed_time(end)) / 1e3, SHORTEST_HEAD_START)
