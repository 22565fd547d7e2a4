"""One run of a campaign, from its folder to its result. Running it again resumes."""

import dataclasses
import functools
import math
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from kernelarc.agents.authors.meter import Meter
from kernelarc.agents.source_tuner import SourceTuner
from kernelarc.campaign.budget import Budget
from kernelarc.campaign.coordinator import Coordinator
from kernelarc.campaign.entries import keep_in_library
from kernelarc.campaign.finalize import closing_seconds
from kernelarc.campaign.judge_pool import JudgePool
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.opening import Observer, opened, rules_of
from kernelarc.campaign.resume import choose, reconcile_problem, reconcile_start, require_usable
from kernelarc.campaign.settings import Settings
from kernelarc.campaign.site_kernels import judge_the_known, put_kernels_back
from kernelarc.campaign.site_runs import SiteRuns
from kernelarc.campaign.summary import Summary, current_setup, summarize
from kernelarc.campaign.team import Team, strategies_of
from kernelarc.campaign.wording import duration
from kernelarc.guard.devices import choose_device, choose_devices, unusable_gpu
from kernelarc.guard.judge.judge import Judge
from kernelarc.guard.out_of_memory import sparing_if_needed
from kernelarc.guard.remote.connect import connect, find_transports
from kernelarc.guard.verdict import LONG_SECONDS
from kernelarc.problem.errors import InputError, NoRoom
from kernelarc.problem.formats.kernelbench import fitted
from kernelarc.problem.model import Problem
from kernelarc.store.folder import Store
from kernelarc.store.library import entries_for, named_libraries
from kernelarc.store.names import LIBRARY_AGENT, SITE_AGENT, UNLIMITED
from kernelarc.store.ownership import own_campaign, removed_if_refused
from kernelarc.store.records import Event

_BEGINS_AGAIN = "the device's memory ran out, so the campaign resumes with a judge that spares it"


def optimize(problem: Problem, folder: Path, settings: Settings, observer: Observer, began: float) -> Summary:
    """`began` is the `time.monotonic()` from which the budget counts."""
    team = Team(settings, folder)
    devices = choose_devices(settings.device)
    if not settings.device and (why := unusable_gpu()):
        observer.announce(Event(seconds=0, agent="campaign", kind="note", text=why))
    if given := settings.start and fitted(settings.start, problem):
        require_usable(given)

    def run(sparing: bool) -> Summary:
        if sparing:
            observer.announce(Event(seconds=0, agent="campaign", kind="note", text=_BEGINS_AGAIN))
        budget = Budget(settings.budget, time.monotonic() if sparing else began)  # the store has the first try's time
        return _run(problem, folder, dataclasses.replace(settings, start=given), observer, team, budget, sparing)

    with removed_if_refused(folder):
        return sparing_if_needed(run, devices[0])


def _run(
    problem: Problem,
    folder: Path,
    settings: Settings,
    observer: Observer,
    team: Team,
    budget: Budget,
    sparing: bool,
    meter: Meter | None = None,
) -> Summary:
    """A site's campaign gets the `meter` of the whole."""
    devices = choose_devices(settings.device)
    waiting = Event(seconds=0, agent="campaign", kind="note", text="waiting for a `submit` or `drain` to end")
    judged_on, ray = (devices[:1], None) if settings.candidates == 0 else (devices, settings.ray)
    with (
        find_transports(judged_on, ray, is_chosen=bool(settings.device)) as transports,
        own_campaign(folder, lambda: observer.announce(waiting)) as store,
    ):
        problem = reconcile_problem(store, problem)
        start = reconcile_start(store, settings.start)
        choose(store, "objective", settings.objective, "device")
        choose(store, "precision", settings.precision, "tolerance")
        choose(store, "max_extra_bytes", settings.max_extra_bytes, UNLIMITED)
        choose(store, "deterministic", settings.deterministic, False)
        seed = choose(store, "seed", settings.seed, 0)
        own_meter = team.join(store)
        meter = meter or own_meter
        stop = threading.Event()
        store.save_setting("device", settings.device and str(devices[0]))  # these two are for outside agents
        store.save_setting("retention", settings.retention)
        site = store.site()
        has_authors = team.has_authors
        if not site and (settings.sites or team.entries or store.sites()):
            has_authors = _work_on_sites(store, problem, settings, observer, team, budget, meter)
        sharers = max([len(judged_on), *(transport.sharers for transport in transports if transport.is_here)])
        with (
            connect(transports, devices, problem, rules_of(store, sparing)) as connections,
            opened(
                store,
                problem,
                start,
                devices[0],
                budget,
                observer,
                meter,
                sharers,
                sparing=sparing,
                is_hurried=settings.is_hurried,
                waits_for_baseline=settings.waits_for_baseline,
            ) as run,
        ):
            judge_pool, ledger, space, compiled = run
            if site:
                judge_the_known(judge_pool, ledger, space, entries_for(team.entries, site.structure))
            agents = team.built_in_agents(ledger, space, seed)
            agents += team.authors(ledger, meter, stop) if has_authors else []
            coordinator = Coordinator(judge_pool, ledger, agents, settings, stop)
            if settings.candidates != 0:
                _warn_of_a_short_search(judge_pool.judge, ledger)
            with judge_pool.joined_by(connections):
                if ray is not None and judge_pool.size == 1:
                    ledger.log("campaign", "note", "the Ray cluster has added no judge so far")
                stopped = _search(coordinator, judge_pool, ledger)
            compiled.finish()
            put_kernels_back(judge_pool, ledger, space)
            earlier = store.result(ledger.setup_id)
            if not earlier or earlier.attempts < ledger.attempts or (settings.sanitize and not earlier.sanitized):
                run.close(stopped, settings)
            _keep_kernels(ledger, team.libraries)
        return summarize(store)


def _work_on_sites(
    store: Store,
    problem: Problem,
    settings: Settings,
    observer: Observer,
    team: Team,
    budget: Budget,
    meter: Meter | None,
) -> bool:
    """Says whether authors are left for the whole problem."""

    def run(site: Problem, folder: Path, own: Settings) -> None:
        _run(site, folder, own, observer, team, Budget(own.budget, time.monotonic()), False, meter)

    def note(text: str) -> None:
        observer.announce(Event(seconds=budget.spent, agent=SITE_AGENT, kind="note", text=text))

    if (setup := current_setup(store)) is not None:
        budget.earlier = store.spending(setup)
    runs = SiteRuns(store, settings, choose_devices(settings.device)[0], team.entries, run, note)
    with budget.aside():
        runs.cut(problem)
        runs.measure()
    return team.has_authors and settings.candidates != 0 and not runs.let_authors_work(budget, meter)


def _keep_kernels(ledger: Ledger, libraries: Sequence[Path]) -> None:
    for note in keep_in_library(ledger.store, libraries) if libraries and not ledger.store.site() else ():
        ledger.log(LIBRARY_AGENT, "note", note)


def _search(coordinator: Coordinator, judge_pool: JudgePool, ledger: Ledger) -> str:
    """Says why it stopped. If a judge that spares memory still runs out of it, the best so far is the result."""
    try:
        return coordinator.search(lambda: closing_seconds(judge_pool.judge, ledger))
    except (torch.OutOfMemoryError, NoRoom):
        if not judge_pool.judge.rules.sparing:
            raise
    judge_pool.resume()
    return "a lack of memory"


def drain(store: Store, device: str | None, tuning_seconds: float, observer: Observer) -> None:
    """Judges the queue, tunes the knobs that sources declare, and measures the result if it has changed.

    The caller has the right to judge.
    """
    store.verify()
    if not (problem := store.problem()) or (setup := current_setup(store)) is None:
        raise InputError(f"the campaign in {store.folder} is not set up: run `kernelarc optimize` on it first")
    chosen = choose_device(device or store.setting("device"))
    last = store.setups()[setup]
    if last.is_gpu and chosen.type == "cpu" and not device:
        elsewhere = "the queue is kept: copy the folder to a machine that has one, and run `kernelarc drain` there"
        raise InputError(f"the campaign is on {last.device}, and this machine has no GPU; {elsewhere}")
    sparing_if_needed(functools.partial(_drain, store, problem, chosen, tuning_seconds, observer), chosen)


def _drain(
    store: Store, problem: Problem, device: torch.device, tuning_seconds: float, observer: Observer, sparing: bool
) -> None:
    budget = Budget(math.inf, time.monotonic())
    with opened(store, problem, reconcile_start(store, None), device, budget, observer, None, sparing=sparing) as run:
        judge_pool, ledger, space, compiled = run
        if store.site():
            judge_the_known(judge_pool, ledger, space, [])
        Coordinator(judge_pool, ledger, [], Settings(), threading.Event()).search(lambda: 0.0)
        if tuning_seconds:
            budget.seconds = budget.spent + tuning_seconds
            tuner = SourceTuner(strategies_of(store), space, store.setting("seed"))
            Coordinator(judge_pool, ledger, [tuner], Settings(), threading.Event()).search(lambda: 0.0)
        compiled.finish()
        put_kernels_back(judge_pool, ledger, space)
        if not (result := store.result(ledger.setup_id)) or result.attempts <= ledger.standings.last_keep:
            run.close("the end of the queue", Settings())
        _keep_kernels(ledger, named_libraries())


def _warn_of_a_short_search(judge: Judge, ledger: Ledger) -> None:
    longest = max(incumbent.seconds for incumbent in ledger.incumbents().values())
    budget = ledger.budget
    left = budget.left - closing_seconds(judge, ledger)
    if longest > LONG_SECONDS and left < budget.seconds / 2:
        effect = f"with calls of up to {duration(longest)}, measuring leaves {max(left, 0):.0f} s for the search"
        ledger.log("campaign", "note", f"{effect}: the same command with a larger --budget goes on from here")
