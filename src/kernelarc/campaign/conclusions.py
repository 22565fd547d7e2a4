"""What enters the shared memory: what was tried, on which shapes, and what the guard measured."""

from collections.abc import Mapping
from typing import Literal

from kernelarc.guard.verdict import passed_times
from kernelarc.store.names import is_as_written
from kernelarc.store.records import MAX_LABEL, MAX_REFLECTION, Attempt, Conclusion, Setup


def conclude(attempt: Attempt, eager: Mapping[int, float], setup: Setup, plan: str) -> Conclusion:
    verdict = attempt.verdict
    times = passed_times(attempt.evidence)
    speedups = {shape: eager[shape] / seconds for shape, seconds in sorted(times.items())}
    kind: Literal["win", "near-miss", "trap"] = "trap"
    if verdict.outcome == "keep":
        kind = "win"
    elif verdict.outcome == "lateral" or max(speedups.values(), default=0) > 1 + setup.margin:
        kind = "near-miss"
    measured = [f"{speedup:.2f}x eager at {setup.shapes[shape].label}" for shape, speedup in speedups.items()]
    label = attempt.hypothesis if is_as_written(attempt.recipe) else plan
    return Conclusion(
        attempt=attempt.number,
        agent=attempt.agent,
        kind=kind,
        label=label if len(label) <= MAX_LABEL else f"{label[: MAX_LABEL - 3].rsplit(' ', 1)[0]}...",
        reflection="; ".join([verdict.reason, *measured])[:MAX_REFLECTION],
        recipe=attempt.recipe,
        speedups=speedups,
    )
