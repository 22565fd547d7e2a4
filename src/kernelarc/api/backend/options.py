"""The `mode` and `options` of `torch.compile`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from kernelarc.campaign.values import parse_duration
from kernelarc.problem.errors import InputError
from kernelarc.runtime.torch_compat.inductor import inductor

_EXAMPLE = 'options={"budget": "2m"}'
_NAMES = ("budget", "fused_loss", "activation_memory_budget", "cuda_graphs")


class Options(NamedTuple):
    budget: float  # seconds of searching for the whole model; 0 for none
    inductor: dict[str, Any]  # what the mode means for the graphs that Inductor runs
    fused_loss: bool | None  # None to fuse it where that pays
    saved_share: float | None  # of the activations that a forward pass would save; None for PyTorch's setting
    cuda_graphs: bool  # whether the passes of a training step may be replayed


def read_options(mode: str | None, options: Any) -> Options:
    modes = inductor.list_mode_options()
    if mode is not None and mode not in list(modes):
        raise InputError(f"mode is one of {', '.join(modes)}, not {mode!r:.60}")
    if not isinstance(options, Mapping | None):
        raise InputError(f"the kernelarc backend takes a dict, as in {_EXAMPLE}, not {options!r:.60}")
    given = options or {}
    if unknown := [name for name in given if name not in _NAMES]:
        raise InputError(f"the kernelarc backend has no option {unknown[0]!r:.60}: it takes {', '.join(_NAMES)}")
    saved_share = _share(given.get("activation_memory_budget"))
    cuda_graphs = _switch(given, "cuda_graphs")
    if cuda_graphs is None:  # unless memory is short
        cuda_graphs = saved_share is None
    budget = _seconds(given.get("budget"))
    return Options(budget, dict(modes[mode or "default"]), _switch(given, "fused_loss"), saved_share, cuda_graphs)


def _switch(given: Mapping[str, Any], name: str) -> bool | None:
    setting = given.get(name)
    if not isinstance(setting, bool | None):
        raise InputError(f"{name} is True, False or None, not {setting!r:.60}")
    return setting


def _share(share: Any) -> float | None:
    if share is None:
        return None
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share <= 1:
        raise InputError(f"activation_memory_budget is a number from 0 to 1, not {share!r:.60}")
    return float(share)


def _seconds(budget: Any) -> float:
    if budget is None:
        return 0.0
    if isinstance(budget, str):
        return parse_duration(budget, "budget")
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not 0 <= budget < math.inf:
        raise InputError(f"budget is a time such as 90s, 5m or 1h30m, or a number of seconds, not {budget!r:.60}")
    return float(budget)
