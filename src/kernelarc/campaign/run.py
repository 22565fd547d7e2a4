"""One run of a campaign, from its folder to its result. Running it again resumes."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from kernelarc.agents.authors.meter import Meter
from kernelarc.agents.protocol import Proposal
from kernelarc.agents.source_tuner import SourceTuner
from kernelarc.campaign import setups
from kernelarc.campaign.baselines import judge_baselines
from kernelarc.campaign.budget import Budget
from kernelarc.campaign.closing import Closing, closing_seconds
from kernelarc.campaign.coordinator import Coordinator
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.lessons import OPERATORS
from kernelarc.campaign.panel import Panel
from kernelarc.campaign.settings import Settings
from kernelarc.campaign.standings import BASELINE
from kernelarc.campaign.summary import Summary, current_setup, summarize
from kernelarc.campaign.team import Team, strategies_of
from kernelarc.campaign.trial import try_out
from kernelarc.campaign.wording import duration
from kernelarc.gpu.target import present_target
from kernelarc.guard.devices import choose_device, choose_devices
from kernelarc.guard.judge import Judge, Rules, open_judge
from kernelarc.guard.remote.summons import find_links, summon
from kernelarc.guard.syntax import inspect_source
from kernelarc.guard.verdict import LONG_SECONDS
from kernelarc.moves.declared import declared_knobs
from kernelarc.moves.sources import is_authored
from kernelarc.moves.space import Space, recipe_key
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.kernelbench import fitted
from kernelarc.problem.model import Problem
from kernelarc.store.folder import Store
from kernelarc.store.ownership import own_campaign
from kernelarc.store.records import Event

_HEARTBEAT_SECONDS = 1.0


class Observer(Protocol):
    def watch(self, ledger: Ledger, meter: Meter | None) -> None: ...

    def announce(self, event: Event) -> None: ...


class _Run(NamedTuple):
    panel: Panel
    ledger: Ledger
    space: Space

    def close(self, stopped: str, *, sanitize: bool = False) -> None:
        ledger = self.ledger
        ledger.log("campaign", "note", f"stopped at {stopped}; measuring the result beside the baselines")
        ledger.store.save_result(ledger.setup_id, *Closing(self.panel.judge, ledger, self.space, sanitize).run(stopped))


def optimize(problem: Problem, folder: Path, settings: Settings, observer: Observer, began: float) -> Summary:
    """`began` is the `time.monotonic()` from which the budget counts."""
    team, devices, budget = Team(settings, folder), choose_devices(settings.device), Budget(settings.budget, began)
    if given := settings.start and fitted(settings.start, problem):
        _require_usable(given)
    waiting = Event(seconds=0, agent="campaign", kind="note", text="waiting for a `submit` or `drain` to end")
    with (
        find_links(devices, settings.ray, is_chosen=bool(settings.device)) as links,
        own_campaign(folder, lambda: observer.announce(waiting)) as store,
    ):
        problem, start = _adopt_problem(store, problem), _adopt_start(store, given)
        _choose(store, "objective", settings.objective, "device")
        _choose(store, "precision", settings.precision, "tolerance")
        seed, meter, stop = _choose(store, "seed", settings.seed, 0), team.join(store), threading.Event()
        store.save_setting("device", settings.device and str(devices[0]))  # these two are for outside agents
        store.save_setting("retention", settings.retention)
        sharers = max([len(devices), *(link.sharers for link in links)])
        with (
            summon(links, devices, problem, _rules(store)) as summoned,
            _running(store, problem, start, devices[0], budget, observer, meter, sharers) as run,
        ):
            panel, ledger, space = run
            coordinator = Coordinator(panel, ledger, team.agents(ledger, space, seed, meter, stop), settings, stop)
            if settings.candidates != 0:
                _warn_of_a_short_search(panel.judge, ledger)
            with panel.joined_by(summoned):
                stopped = coordinator.search(lambda: closing_seconds(panel.judge, ledger))
            earlier = store.result(ledger.setup_id)
            if not earlier or earlier.attempts < ledger.attempts or (settings.sanitize and not earlier.sanitized):
                run.close(stopped, sanitize=settings.sanitize)
        return summarize(store)


def drain(store: Store, device: str | None, tuning_seconds: float, observer: Observer) -> None:
    """Judges the queue, tunes the knobs that sources declare, and measures the result if it has changed.

    The caller has the right to judge.
    """
    store.verify()
    if not (problem := store.problem()) or (setup := current_setup(store)) is None:
        raise InputError(f"the campaign in {store.folder} is not set up: run `kernelarc optimize` on it first")
    chosen, last = choose_device(device or store.setting("device")), store.setups()[setup]
    if last.is_gpu and chosen.type == "cpu" and not device:
        elsewhere = "the queue is kept: copy the folder to a machine that has one, and run `kernelarc drain` there"
        raise InputError(f"the campaign is on {last.device}, and this machine has no GPU; {elsewhere}")
    budget = Budget(math.inf, time.monotonic())
    with _running(store, problem, _adopt_start(store, None), chosen, budget, observer, None) as run:
        panel, ledger, space = run
        Coordinator(panel, ledger, [], Settings(), threading.Event()).search(lambda: 0.0)
        if tuning_seconds:
            budget.seconds = budget.spent + tuning_seconds
            tuner = SourceTuner(strategies_of(store), space, store.setting("seed"))
            Coordinator(panel, ledger, [tuner], Settings(), threading.Event()).search(lambda: 0.0)
        if not (result := store.result(ledger.setup_id)) or result.attempts <= ledger.standings.last_keep:
            run.close("the end of the queue")


@contextlib.contextmanager
def _running(
    store: Store, problem: Problem, start: Candidate | None, device: torch.device, budget: Budget, observer: Observer,
    meter: Meter | None, sharers: int = 1,
) -> Iterator[_Run]:  # fmt: skip
    """With the baselines judged on this set-up."""
    with open_judge(problem, device, rules := _rules(store), preload_inductor=True, sharers=sharers) as judge:
        target, gated = present_target(device), judge.survey.gated
        strict = rules.precision == "strict"
        space = Space(problem, judge.reference.function, judge.shapes, gated, target, start, store.source, strict)
        with budget.aside():  # the fork server is loading Inductor
            judge.launcher.wait_until_ready()
        setup_id = setups.find_setup(store, judge) or store.add_setup(setups.measure_setup(judge))
        store.save_setup(setup_id, setups.with_descriptions(store.setups()[setup_id], judge))
        store.save_setting("setup", setup_id)
        store.save_setting(OPERATORS, sorted(space.operators))
        budget.earlier = store.spending(setup_id)
        ledger = Ledger(store, setup_id, budget, store.setting("retention"), observer.announce)
        observer.watch(ledger, meter)
        with _heartbeat(panel := Panel(judge, ledger), ledger):
            _introduce(judge, ledger, space)
            judge_baselines(panel, ledger, space, has_start=start is not None)
            _carry_over(panel, ledger, space)
            yield _Run(panel, ledger, space)


def _rules(store: Store) -> Rules:
    return Rules(store.setting("objective"), store.setting("precision"))


def _require_usable(start: Candidate) -> None:
    if failure := inspect_source(start):
        raise InputError(f"--start cannot be used: {failure.reason}")
    declared_knobs(start)


def _adopt_problem(store: Store, problem: Problem) -> Problem:
    if (saved := store.problem()) is None:
        store.save_problem(problem)
    elif saved.model_dump() != problem.model_dump():
        what = "other workloads or another version of it" if saved.name == problem.name else f"the problem {saved.name}"
        raise InputError(f"the campaign in {store.folder} holds {what}: choose another --out")
    return problem


def _adopt_start(store: Store, start: Candidate | None) -> Candidate | None:
    saved = store.setting("start")
    if start and saved not in (None, start.id):
        raise InputError(f"the campaign in {store.folder} began from another --start: choose another --out")
    if start:
        store.save_candidate(start)
        store.save_setting("start", start.id)
    return start or (store.candidate(saved) if saved else None)


def _choose(store: Store, name: str, given: Any, default: Any) -> Any:
    chosen = next(value for value in (given, store.setting(name), default) if value is not None)
    store.save_setting(name, chosen)
    return chosen


def _introduce(judge: Judge, ledger: Ledger, space: Space) -> None:
    setup, problem = ledger.setup, judge.reference.problem
    if ledger.attempts:
        return ledger.log("campaign", "note", f"resuming after {ledger.standings.candidates} candidates")
    notes = [
        f"{problem.name} on {setup.device}, timed by {setup.clock}; a gain must exceed {setup.margin:.1%}",
        *problem.notes,
        *judge.notes,
    ]
    for cause in {program.untraced_because for program in space.programs} - {""}:
        notes.append(f"the reference does not trace ({cause}), so only moves on the whole of it apply")
    for note in notes:
        ledger.log("campaign", "note", note)


def _warn_of_a_short_search(judge: Judge, ledger: Ledger) -> None:
    longest, budget = max(incumbent.seconds for incumbent in ledger.incumbents().values()), ledger.budget
    if longest > LONG_SECONDS and (left := budget.left - closing_seconds(judge, ledger)) < budget.seconds / 2:
        cause = f"with calls of up to {duration(longest)}, measuring leaves {max(left, 0):.0f} s for the search"
        ledger.log("campaign", "note", f"{cause}: the same command with a larger --budget goes on from here")


def _carry_over(panel: Panel, ledger: Ledger, space: Space) -> None:
    """What won on another device or other software is judged here first. Its old times count for nothing."""
    judge = panel.judge
    for other in ledger.store.setups().keys() - {ledger.setup_id}:
        attempts = ledger.store.attempts(other)
        for winner in {shape: attempt for attempt in attempts for shape in attempt.verdict.won}.values():
            recipe = winner.recipe
            is_known = is_authored(recipe) or recipe.keys() <= space.knobs.keys()
            is_due = winner.agent != BASELINE and is_known and recipe_key(recipe) not in ledger.tried
            is_due = is_due and not (judge.rules.precision == "strict" and space.loses_precision(recipe))
            if is_due and space.is_valid(recipe) and ledger.budget.left > closing_seconds(judge, ledger):
                why = winner.hypothesis if is_authored(recipe) else "won on another set-up"
                try_out(panel, ledger, winner.agent, None, Proposal(recipe, space.render(recipe), why))


@contextlib.contextmanager
def _heartbeat(panel: Panel, ledger: Ledger) -> Iterator[None]:
    """Keeps what has been spent on disk, so that a killed run's time counts too."""
    finished = threading.Event()

    def save() -> None:
        ledger.store.save_spending(ledger.setup_id, ledger.budget.spending(panel.device_seconds))

    def beat() -> None:
        with contextlib.suppress(InputError):  # the next verdict meets the same fault, and reports it
            while not finished.wait(_HEARTBEAT_SECONDS):
                save()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        save()
