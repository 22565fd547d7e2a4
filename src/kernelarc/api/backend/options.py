"""The `mode` and `options` of `torch.compile`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from kernelarc.campaign.values import parse_duration
from kernelarc.problem.errors import InputError
from kernelarc.runtime.torch_compat.inductor import inductor

_EXAMPLE = 'options={"budget": "2m"}'


class Options(NamedTuple):
    budget: float  # seconds of searching for the whole model; 0 for none
    inductor: dict[str, Any]  # what the mode means for the graphs that Inductor runs
    fused_loss: bool | None  # None to fuse it where that pays


def read_options(mode: str | None, options: Any) -> Options:
    modes = inductor.list_mode_options()
    if mode is not None and mode not in list(modes):
        raise InputError(f"mode is one of {', '.join(modes)}, not {mode!r:.60}")
    if not isinstance(options, Mapping | None):
        raise InputError(f"the kernelarc backend takes a dict, as in {_EXAMPLE}, not {options!r:.60}")
    if unknown := [name for name in options or () if name not in ("budget", "fused_loss")]:
        raise InputError(f"the kernelarc backend has no option {unknown[0]!r:.60}: it takes budget and fused_loss")
    fused_loss = (options or {}).get("fused_loss")
    if not isinstance(fused_loss, bool | None):
        raise InputError(f"fused_loss is True, False or None, not {fused_loss!r:.60}")
    return Options(_seconds((options or {}).get("budget")), dict(modes[mode or "default"]), fused_loss)


def _seconds(budget: Any) -> float:
    if budget is None:
        return 0.0
    if isinstance(budget, str):
        return parse_duration(budget, "budget")
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not 0 <= budget < math.inf:
        raise InputError(f"budget is a time such as 90s, 5m or 1h30m, or a number of seconds, not {budget!r:.60}")
    return float(budget)
