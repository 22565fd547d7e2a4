"""From recorded evidence to a verdict. Everything here is a pure function."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal

from kernelarc.store.records import Duel, Evidence, Verdict

MIN_PAIRS = 4
MAX_PAIRS = 12
MIN_MARGIN = 0.005
MAX_MARGIN = 0.02
LATERAL = 1.05  # of the incumbent's time
LONG_SECONDS = 0.1  # a duel of such calls is dear, so it ends as soon as it can
DECISIVE = 2.0  # times faster, in every pair of a heat
# Student's t, one-sided 0.5%, by number of pairs. Strict, because the test is repeated after each pair.
_T = {4: 5.84, 5: 4.60, 6: 4.03, 7: 3.71, 8: 3.50, 9: 3.36, 10: 3.25, 11: 3.17, 12: 3.11}

Pairs = Sequence[tuple[float, float]]


def margin_from(identical: Pairs) -> float:
    """The typical difference between two runs of the same code."""
    typical = statistics.median(abs(math.log(a / b)) for a, b in identical)
    return min(max(1.5 * typical, MIN_MARGIN), MAX_MARGIN)


def _gains(pairs: Pairs) -> list[float]:
    return [math.log(incumbent / challenger) for challenger, incumbent in pairs]


def needs_new_processes(heat: Pairs, margin: float) -> bool:
    """After a heat in the runners at hand. Not if it shows no gain, or one that no process's luck explains."""
    if len(heat) < MIN_PAIRS:
        return True
    is_decisive = min(_gains(heat)) > math.log(DECISIVE) and settle(heat, margin) == "faster"
    return not is_decisive and statistics.fmean(_gains(heat)) > margin / 2


def settle(pairs: Pairs, margin: float) -> Literal["faster", "not faster", "inconclusive", "open"]:
    if len(pairs) < 2:
        return "open"
    gains = _gains(pairs)
    gain = statistics.fmean(gains)
    error = statistics.stdev(gains) / math.sqrt(len(gains))
    if len(pairs) >= MIN_PAIRS and gain > margin and gain > _T[min(len(pairs), MAX_PAIRS)] * error:
        return "faster"
    if min(gains) > math.log(DECISIVE) and min(incumbent for _, incumbent in pairs) > LONG_SECONDS:
        return "faster"
    if gain + 2 * error < margin:
        return "not faster"
    is_dear = min(map(min, pairs)) > LONG_SECONDS
    return "inconclusive" if len(pairs) >= MAX_PAIRS or (is_dear and gain < margin) else "open"


def is_open(pairs: Pairs, margin: float, *, after_heat: bool) -> bool:
    """Two unlucky pairs must not outweigh a heat that was won."""
    answer = settle(pairs, margin)
    return answer == "open" or (after_heat and answer == "not faster" and len(pairs) < MIN_PAIRS)


def last_duels(evidence: Evidence) -> dict[int, Duel]:
    """A shape has a second duel only if its incumbent changed during the first."""
    return {duel.shape: duel for duel in evidence.duels}


def best_estimates(evidence: Evidence) -> dict[int, float]:
    duelled = {shape: duel.pairs for shape, duel in last_duels(evidence).items() if duel.pairs}
    return evidence.screened | {shape: statistics.median(pair[0] for pair in pairs) for shape, pairs in duelled.items()}


def passed_times(evidence: Evidence) -> dict[int, float]:
    """None of a rejected candidate's times count."""
    return {} if evidence.failure else best_estimates(evidence)


def decide(evidence: Evidence) -> Verdict:
    if evidence.failure:
        return Verdict(outcome="reject", status=evidence.failure.status, reason=evidence.failure.reason)
    times = best_estimates(evidence)
    duels = last_duels(evidence)
    answers = {shape: settle(duel.pairs, evidence.margin) for shape, duel in duels.items()}
    won = {
        shape: time
        for shape, time in times.items()
        if shape not in evidence.standing
        or (shape in duels and (duels[shape].incumbent_failure or answers[shape] == "faster"))
    }
    if won and evidence.complete:
        return Verdict(outcome="keep", status="PASSED", reason=f"fastest on {len(won)} of {len(times)} shapes", won=won)
    closest = min(time / evidence.standing.get(shape, time) for shape, time in times.items())
    if undecided := [len(duels[shape].pairs) for shape, answer in answers.items() if answer == "inconclusive"]:
        return Verdict(outcome="lateral", status="PASSED", reason=f"inconclusive after {max(undecided)} pairs")
    if closest <= LATERAL:
        return Verdict(outcome="lateral", status="PASSED", reason="near the best, but not confirmed faster")
    return Verdict(outcome="revert", status="PASSED", reason="slower than the best on every shape screened")
