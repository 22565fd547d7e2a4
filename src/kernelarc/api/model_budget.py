"""Shares the budget of `optimize_model` among its campaigns, and keeps back time for what their clocks leave out."""

import dataclasses
import time

from kernelarc.campaign.settings import Settings

_CLOSING_SHARE = 0.1  # of the budget at least, for checking and timing the whole run
_CLOSING_RUNS = 24  # that this takes, with a short duel
# On a CPU, a campaign's clock stops while it compiles its baseline and builds libraries.
_COMPILING_SECONDS = 30.0
_COMPILING_TRACES = 5  # and longer for a larger graph, by this many times what its trace took
_MOST_COMPILING_SHARE = 1 / 3  # of a campaign's time; any more would leave too little to judge the default plan
_GPU_BASELINE_SECONDS = 50.0  # on a GPU it compiles beside the search, and would not end within a shorter one


class ModelBudget:
    def __init__(self, settings: Settings, began: float, run_seconds: float, is_cpu: bool) -> None:
        """`began` is the `time.monotonic()` from which the budget of the `settings` counts."""
        self._settings = settings
        closing = max(_CLOSING_SHARE * settings.budget, _CLOSING_RUNS * run_seconds)
        self._deadline = began + settings.budget - closing
        self._is_cpu = is_cpu

    def for_campaign(self, share: float, trace_seconds: float) -> Settings:
        """Returns the settings of a campaign that has just been traced, and gets this `share` of the time left."""
        seconds = max(self._deadline - time.monotonic(), 0.0) * share
        if seconds < trace_seconds:  # a campaign takes longer than that to set itself up
            return dataclasses.replace(self._settings, budget=0.0)
        if not self._is_cpu:
            # A package carries its kernels without libraries, which would take minutes to build.
            is_hurried = seconds < _GPU_BASELINE_SECONDS
            return dataclasses.replace(
                self._settings, budget=seconds, is_hurried=is_hurried, builds_libraries=False, waits_for_baseline=False
            )
        compiling = _COMPILING_SECONDS + _COMPILING_TRACES * trace_seconds
        if compiling > _MOST_COMPILING_SHARE * seconds:
            return dataclasses.replace(self._settings, budget=seconds, is_hurried=True, builds_libraries=False)
        return dataclasses.replace(self._settings, budget=seconds - compiling)
