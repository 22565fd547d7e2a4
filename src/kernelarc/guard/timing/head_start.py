"""The time for which the GPU idles before a timed call, while the host queues its launches.

Without it, two short kernels take as long as the host happens to need between them.
"""

from collections.abc import Callable
from typing import Any

import torch

from kernelarc.guard.runner.clocks import CYCLES_PER_SECOND, HEAD_START
from kernelarc.problem.shapes import Traits
from kernelarc.runtime.torch_compat.measuring import spin

SHORTEST = 25e-6
LONGEST = 5e-3
_FEW_OPERATORS = 8  # views count too
_FOR_FEW_OPERATORS = 5e-4
_TIMES_WALL = 2  # tracing slows every launch


def in_the_search(traits: Traits, reference_seconds: Callable[[], float]) -> float:
    """A workload of many launches gets little, so that closing its gaps is a gain, as in SOL-ExecBench.

    One of few launches has no gaps but those of a busy host.
    """
    if traits.loops:
        return SHORTEST
    if 0 < traits.calls <= _FEW_OPERATORS:
        return _FOR_FEW_OPERATORS
    return max(HEAD_START - reference_seconds(), SHORTEST)


def for_publication(wall_seconds: float) -> float:
    """Enough to queue all of a call with that wall time, so that no ratio charges a rival for the host's gaps."""
    return min(_TIMES_WALL * wall_seconds, LONGEST)


def device_seconds(call: Callable[[], Any]) -> float:
    """Of a short call, without the host's gaps."""
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    spin(int(2e-3 * CYCLES_PER_SECOND))
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3
