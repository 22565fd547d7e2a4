"""One search for all ranks of a job. The first rank that meets a graph finds its plan, and the others take that.

They meet in the process group's store. A collective would hang as soon as two ranks had different graphs.
"""

import datetime
from collections.abc import Callable

from kernelarc.api.backend.known_plans import GraphPlan
from kernelarc.runtime.torch_compat.ranks import store_of_ranks

_PATIENCE = 600.0  # seconds beyond the budget, which counts neither all compiling nor the check


def shared(name: str, budget: float, find: Callable[[], GraphPlan | None]) -> GraphPlan | None:
    """Returns what `find` gives on the first rank that asks for this name. Raises if that rank does not answer."""
    store = store_of_ranks()
    if store is None:
        return find()
    key = f"kernelarc/{name}/{budget}"
    if store.add(f"{key}/askers", 1) > 1:
        store.wait([key], datetime.timedelta(seconds=budget + _PATIENCE))
        text = store.get(key)
        return GraphPlan.model_validate_json(text) if text else None
    plan = None
    try:
        plan = find()
    finally:
        store.set(key, plan.model_dump_json() if plan else "")
    return plan
