"""Where one call's time goes, as its runner sees it."""

import re
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from kernelarc.guard.runner import clocks
from kernelarc.runtime.torch_compat.core import TorchDispatchMode
from kernelarc.runtime.torch_compat.measuring import demangle

MAX_ROWS = 10
_NAME_LENGTH = 100
Row = dict[str, Any]  # the fields of a KernelProfile


def short_name(demangled: str) -> str:
    return re.sub(r"^void |\(anonymous namespace\)::|at::|native::|\([^()]*\)$", "", demangled)[:_NAME_LENGTH]


def _longest(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row["seconds"])[:MAX_ROWS]


def by_kernel(activities: list[clocks.Activity]) -> list[Row]:
    card: Any = torch.cuda.get_device_properties()
    resident = card.multi_processor_count * card.max_threads_per_multi_processor
    # The clock's own kernels use no local memory, so they show the driver's share.
    drivers = min(activity.launch.local_total for activity in activities if activity.launch)
    rows: dict[str, Row] = {}
    for activity in clocks.marked_calls(activities)[-1]:
        name = "memset" if activity.memset_bytes else "memcpy"
        facts = {}
        if launch := activity.launch:
            name = short_name(demangle(launch.name))
            facts = launch._asdict() | {"local_bytes": (launch.local_total - drivers) // resident}
        row = rows.setdefault(name, facts | {"name": name, "launches": 0, "seconds": 0.0})
        row["launches"] += 1
        row["seconds"] += (activity.end - activity.start) / 1e9
    return _longest(list(rows.values()))


class _Stopwatch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, synchronize: Callable[[], None]) -> None:
        super().__init__()
        self._synchronize = synchronize
        self.times: dict[str, list[float]] = defaultdict(list)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._synchronize()
        began = perf_counter()
        result = func(*args, **kwargs or {})
        self._synchronize()
        self.times[str(func)[:_NAME_LENGTH]].append(perf_counter() - began)
        return result


def by_operator(call: Callable[[], Any], synchronize: Callable[[], None]) -> list[Row]:
    """Compiled code is no operator, so it does not show."""
    with _Stopwatch(synchronize) as stopwatch:
        call()
    return _longest([{"name": name, "launches": len(t), "seconds": sum(t)} for name, t in stopwatch.times.items()])
