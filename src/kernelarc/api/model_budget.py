"""Shares the budget of `optimize_model` among its campaigns, and keeps back time for what their clocks leave out."""

import time

_CLOSING_SHARE = 0.1  # of the budget at least, for checking and timing the whole run
_CLOSING_RUNS = 24  # that this takes, with a short duel
_DECODING_SECONDS = 45.0  # for compiling the step of `kernelarc.decode`
_LEAST_SHARE = 0.5  # of a campaign's part of the budget, however long all before it took
# On a CPU, a campaign's clock stops while it loads Inductor, compiles its baseline and builds libraries.
_COMPILING_SECONDS = 30.0
_COMPILING_TRACES = 5  # and longer for a larger graph, by this many times what its trace took
_SECONDS_FOR_A_VERDICT = 50.0  # with fewer, a campaign on a busy CPU may end before it has judged the default plan


class ModelBudget:
    def __init__(self, seconds: float, began: float, run_seconds: float, is_cpu: bool) -> None:
        """`began` is the `time.monotonic()` from which the `seconds` count."""
        self._seconds = seconds
        self._deadline = began + seconds - max(_CLOSING_SHARE * seconds, _CLOSING_RUNS * run_seconds)
        self._is_cpu = is_cpu

    def keep_back_for_decoding(self) -> None:
        """Leaves time to try `kernelarc.decode` after the campaigns."""
        self._deadline -= _DECODING_SECONDS

    def for_campaign(self, share: float, waiting: float, trace_seconds: float) -> float:
        """Returns the seconds for a campaign that has just been traced.

        Its `share` and that of the campaigns still `waiting` are parts of all campaigns' time.
        """
        seconds = (self._deadline - time.monotonic()) * share / (share + waiting)
        if self._is_cpu:
            compiling = _COMPILING_SECONDS + _COMPILING_TRACES * trace_seconds
            seconds = max(seconds - compiling, min(seconds, _SECONDS_FOR_A_VERDICT))
        return max(seconds, _LEAST_SHARE * share * (1 - _CLOSING_SHARE) * self._seconds)
