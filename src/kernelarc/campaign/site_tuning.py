"""Tunes a problem's sites beside the agents, within a bounded share of the budget."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kernelarc.agents.pipeline import kernel_sources
from kernelarc.agents.site_search import PLAIN, ProblemSites, SiteSearch, family_of
from kernelarc.campaign.judge_pool import JudgePool
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.wording import duration
from kernelarc.compiler.sites import Site
from kernelarc.guard.fault import Cancelled, Fault
from kernelarc.guard.judge.judge import Judge
from kernelarc.guard.judge.sites import MOST_CALLS, time_site
from kernelarc.guard.timing.lock import Cost
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import one_line
from kernelarc.store.kernel_table import KernelTable
from kernelarc.store.names import SITE_AGENT
from kernelarc.store.records import Setup

_BUDGET_SHARE = 0.6  # of what is left: then tuning ends, and there is time to judge what it found
_DEVICE_SHARE = 1 / 3  # of the time that it runs
_STINT_SECONDS = 5.0  # a worker keeps its place at the judge for many tries, which each take far less than a candidate
_MOST_FAULTS = 8  # in a row
_LEAST_ROOM = 0.05  # of a site's time; a roofline is only measured, and tensor cores beat that of FP32
_TRIES_TO_HALVE = 8  # a site's claim on the device, since each try leaves less to find
_TICK_SECONDS = 0.05

Timer = Callable[[Judge, Candidate, Candidate, Site, float, Cost], float]


def table_for(device: str, versions: Mapping[str, str], clock: str, flags: Mapping[str, Any]) -> KernelTable:
    return KernelTable(repr([device, sorted(versions.items()), clock, sorted(flags.items()), kernel_sources()]))


def kernel_table(ledger: Ledger) -> KernelTable:
    setup = ledger.setup
    problem = ledger.store.problem()
    return table_for(setup.device, setup.versions, setup.clock, problem.flags if problem else {})


def roofline_seconds(site: Site, setup: Setup) -> float:
    rate = setup.flop_per_second.get(site.dtype, math.inf)
    return max(site.moved_bytes / setup.bytes_per_second, site.flop / rate)


class SiteTuner:
    def __init__(
        self,
        judge_pool: JudgePool,
        ledger: Ledger,
        sites: ProblemSites,
        stop: threading.Event,
        timer: Timer = time_site,
    ) -> None:
        self._judge_pool = judge_pool
        self._judge = judge_pool.judge
        self._ledger = ledger
        self._sites = sites
        self._stop = stop
        self._timer = timer
        self._now = ledger.budget.now
        self._began = self._now()
        self._deadline = self._began + _BUDGET_SHARE * ledger.budget.left
        self._shape_seconds = dict(ledger.standings.times)
        self._mutex = threading.Lock()
        self._device_seconds = 0.0
        self._tries = 0
        self._in_hand = 0
        self._faults = 0
        self._reported: set[str] = set()  # the families whose first failure is in the log
        self._is_over = False
        self._in_line_since = math.inf
        self.is_running = True

    def go_first(self) -> None:
        """Puts its tries ahead of all later candidates, each of which would keep it waiting for seconds.

        Until then it waits for the default plan and the baseline, whose compilers need many short turns on the device.
        """
        self._in_line_since = time.monotonic()

    def call_off(self) -> None:
        self._is_over = True

    def run(self) -> None:
        """Returns when no site has anything left to try, or at its deadline. It never raises."""
        try:
            if not self._judge.lock.guards_large_inputs:  # then the device has no room for a site's operands
                workers = max(1, self._judge.pool.size // 2)
                with ThreadPoolExecutor(workers) as threads:
                    for working in [threads.submit(self._work) for _ in range(workers)]:
                        working.result()
            if self._tries:
                self._note(f"{self._tries} tries on sites took {duration(self._device_seconds)} of the device")
        except Exception as error:
            self._note(f"sites are tuned no further: {one_line(error)}")
        finally:
            self.is_running = False

    def _note(self, text: str) -> None:
        self._ledger.log(SITE_AGENT, "note", text)

    def _may_go_on(self) -> bool:
        return not (self._is_over or self._stop.is_set()) and self._now() < self._deadline

    def _work(self) -> None:
        try:
            job = self._next()
            while job:
                with self._judge_pool.acquire(at_home=True):
                    until = time.monotonic() + _STINT_SECONDS
                    while job and time.monotonic() < until:
                        self._try(*job)
                        job = self._next()
        except Cancelled:
            pass
        except Exception:
            self._is_over = True
            raise

    def _claim(self, search: SiteSearch) -> tuple[bool, float]:
        """Sites that have no winner yet come first; then those furthest above their roofline.

        Each shape counts alike in the result, so the seconds are taken as a share of their shape's.
        """
        weight = sum(count / self._shape_seconds[shape] for shape, count in search.counts.items())
        floor = roofline_seconds(search.site, self._ledger.setup)
        if not search.best:
            return True, weight * floor
        room = max(search.best_seconds - floor, _LEAST_ROOM * search.best_seconds)
        return False, weight * room / (1 + len(search.times) / _TRIES_TO_HALVE)

    def _is_affordable(self, search: SiteSearch) -> bool:
        longest = min(search.best_seconds, *(self._shape_seconds[shape] for shape in search.counts))
        return MOST_CALLS * longest < _DEVICE_SHARE * (self._deadline - self._now())

    def _next(self) -> tuple[SiteSearch, str, Candidate] | None:
        """Waits while the tuner is over its share of the device, or the tries in hand decide what comes next."""
        while self._may_go_on():
            if self._device_seconds <= _DEVICE_SHARE * (self._now() - self._began):
                # On a CPU, this thinking would disturb a timing.
                with self._judge.lock.turn(Cost(), compiling=True), self._mutex:
                    for search in sorted(self._sites.searches(), key=self._claim, reverse=True):
                        if self._is_affordable(search) and (started := search.start_next()):
                            self._in_hand += 1
                            return search, *started
                    if not self._in_hand:
                        return None
            self._stop.wait(_TICK_SECONDS)
        return None

    def _try(self, search: SiteSearch, choice: str, candidate: Candidate) -> None:
        cost = Cost(since=self._in_line_since)
        plain = search.render(PLAIN)
        assert plain
        try:
            seconds = self._timer(self._judge, candidate, plain, search.site, search.best_seconds, cost)
            self._faults = 0
        except Fault as fault:
            seconds = math.inf
            if (family := family_of(choice) or "the library") not in self._reported:
                self._reported.add(family)
                self._note(f"a try of {family} on {search.site.label} failed: {fault.reason[:200]}")
            self._faults += 1
            if self._faults >= _MOST_FAULTS:
                raise RuntimeError(f"{_MOST_FAULTS} tries in a row have failed, the last as {fault.reason}") from fault
        with self._mutex:
            news = search.record(choice, seconds)
            self._in_hand -= 1
            self._tries += 1
            self._device_seconds += cost.device_seconds
        if news:
            self._sites.table.add(search.site.key, news)
