"""The last way out when the device's memory runs out: the same work again, with a judge that spares it.

Before that, `Reference.with_room` frees the runners' memory, and the oracle goes without float64.
"""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from kernelarc.problem.errors import NoRoom

SPARING = "the device's memory ran out, so candidates are judged one at a time, and the bigger workloads count as large"
_Value = TypeVar("_Value")


def free_cached_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def sparing_if_needed(work: Callable[[bool], _Value], device: torch.device) -> _Value:
    """`work` opens a judge, and is told whether that is to spare memory."""
    try:
        return work(False)
    except NoRoom:
        pass  # its traceback holds the first judge's tensors
    free_cached_memory(device)
    return work(True)
