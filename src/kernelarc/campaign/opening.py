"""A campaign on a device, with its baselines judged and ready to search."""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch

from kernelarc.agents.authors.meter import Meter
from kernelarc.agents.protocol import Proposal
from kernelarc.agents.space import Space, recipe_key
from kernelarc.campaign import setups
from kernelarc.campaign.baselines import CompiledBaseline, judge_given_baselines
from kernelarc.campaign.budget import Budget
from kernelarc.campaign.finalize import Closing, closing_seconds
from kernelarc.campaign.judge_pool import JudgePool
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.settings import Settings
from kernelarc.campaign.site_kernels import offer_kernels
from kernelarc.campaign.trial import try_out
from kernelarc.campaign.warm_start import OPERATORS
from kernelarc.campaign.whole_graphs import whole_graphs
from kernelarc.compiler.frontend.graph_breaks.variables import Sampler
from kernelarc.device.target import present_target
from kernelarc.guard.judge.evaluation import Rules
from kernelarc.guard.judge.judge import Judge, open_judge
from kernelarc.guard.runner.clocks import WALL
from kernelarc.guard.timing.lock import Cost
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError, one_line
from kernelarc.problem.model import Problem
from kernelarc.store.folder import Store
from kernelarc.store.names import BASELINE, UNLIMITED, is_authored
from kernelarc.store.records import Constraints, Event

_HEARTBEAT_SECONDS = 1.0
_NOTABLE_WAIT_SECONDS = 3.0


class Observer(Protocol):
    def watch(self, ledger: Ledger, meter: Meter | None) -> None: ...

    def announce(self, event: Event) -> None: ...


class OpenCampaign(NamedTuple):
    judge_pool: JudgePool
    ledger: Ledger
    space: Space
    compiled: CompiledBaseline

    def close(self, stopped: str, settings: Settings) -> None:
        """A site has no result of its own: that of the whole is measured instead."""
        ledger = self.ledger
        if ledger.store.site():
            return
        if any(is_authored(holder.recipe) for holder in ledger.standings.holders.values()):
            names = self.judge_pool.judge.reference.problem.input_names
            try:
                ledger.store.save_whole_graphs(whole_graphs(self.space, names))
            except Exception as error:  # that must not cost the result
                ledger.log("campaign", "note", f"its kernels cannot enter a library: {one_line(error)}")
        ledger.log("campaign", "note", f"stopped at {stopped}; measuring the result beside the baselines")
        result, candidate = Closing(self.judge_pool.judge, ledger, self.space, settings).run(stopped)
        ledger.store.save_result(ledger.setup_id, result, candidate)
        if (waited := ledger.budget.waited) > _NOTABLE_WAIT_SECONDS:
            ledger.log("campaign", "note", f"other work had the device for {waited:.0f} s, apart from the budget")


@contextlib.contextmanager
def opened(
    store: Store,
    problem: Problem,
    start: Candidate | None,
    device: torch.device,
    budget: Budget,
    observer: Observer,
    meter: Meter | None,
    sharers: int = 1,
    *,
    sparing: bool,
    is_hurried: bool = False,
    waits_for_baseline: bool = True,
) -> Iterator[OpenCampaign]:
    """With the baselines judged on this set-up, but perhaps for `torch.compile`: see `CompiledBaseline`."""
    rules = rules_of(store, sparing)
    with open_judge(problem, device, rules, preload_inductor=True, sharers=sharers, waiting=budget.waiting) as judge:
        target = present_target(device)
        gated = judge.survey.gated
        demands = rules.precision == "strict", rules.constraints.deterministic
        sampler = Sampler(judge.reference.module, judge.survey.inputs.editable, lambda: judge.lock.turn(Cost()))
        function = judge.reference.function
        limited = rules.constraints.max_extra_bytes is not None
        space = Space(problem, function, judge.shapes, gated, target, start, store.source, *demands, sampler, limited)
        offer_kernels(store, space)
        if judge.clock != WALL:
            space.ignore_the_host()
        if is_hurried and not target.is_gpu:
            space.prefer_libraries()
        with budget.aside():  # the fork server is loading Inductor
            judge.launcher.wait_until_ready()
        setup_id = setups.find_setup(store, judge) or store.add_setup(setups.measure_setup(judge))
        store.save_setup(setup_id, setups.with_descriptions(store.setups()[setup_id], judge))
        store.save_setting("setup", setup_id)
        store.save_setting(OPERATORS, sorted(space.operators))
        budget.earlier = store.spending(setup_id)
        ledger = Ledger(store, setup_id, budget, store.setting("retention"), observer.announce)
        observer.watch(ledger, meter)
        with _heartbeat(judge_pool := JudgePool(judge, ledger), ledger):
            _introduce(judge, ledger, space)
            judge_given_baselines(judge_pool, ledger, space, has_start=start is not None)
            compiled = CompiledBaseline(judge_pool, ledger, space, is_awaited=waits_for_baseline)
            with contextlib.nullcontext() if store.site() else compiled.started(is_skipped=is_hurried):
                _carry_over(judge_pool, ledger, space)
                yield OpenCampaign(judge_pool, ledger, space, compiled)


def rules_of(store: Store, sparing: bool = False) -> Rules:
    limit = store.setting("max_extra_bytes")
    constraints = Constraints(
        max_extra_bytes=None if limit == UNLIMITED else limit, deterministic=bool(store.setting("deterministic"))
    )
    return Rules(store.setting("objective"), store.setting("precision"), constraints=constraints, sparing=sparing)


def _introduce(judge: Judge, ledger: Ledger, space: Space) -> None:
    setup = ledger.setup
    problem = judge.reference.problem
    if ledger.attempts:
        return ledger.log("campaign", "note", f"resuming after {ledger.standings.candidates} candidates")
    notes = [f"{problem.name} on {setup.device}, timed by {setup.clock}; a gain must exceed {setup.margin:.1%}"]
    if problem.trains:
        notes.append("it trains: each call is a forward and a backward pass, and every gradient is checked")
    notes += [*problem.notes, *judge.notes]
    for cause, has_parts in {(program.untraced_because, program.has_parts) for program in space.programs}:
        way = "moves apply to those parts of it that do" if has_parts else "only moves on the whole of it apply"
        if cause:
            notes.append(f"the reference does not trace ({cause}), so {way}")
    for note in notes:
        ledger.log("campaign", "note", note)


def _carry_over(judge_pool: JudgePool, ledger: Ledger, space: Space) -> None:
    """What won on another device or other software is judged here first. Its old times count for nothing."""
    judge = judge_pool.judge
    for other in ledger.store.setups().keys() - {ledger.setup_id}:
        attempts = ledger.store.attempts(other)
        for winner in {shape: attempt for attempt in attempts for shape in attempt.verdict.won}.values():
            recipe = winner.recipe
            is_known = is_authored(recipe) or space.offers(recipe)
            is_due = winner.agent != BASELINE and is_known and recipe_key(recipe) not in ledger.tried
            is_due = is_due and not (judge.rules.precision == "strict" and space.loses_precision(recipe))
            if is_due and space.is_valid(recipe) and ledger.budget.left > closing_seconds(judge, ledger):
                why = winner.hypothesis if is_authored(recipe) else "won on another set-up"
                try_out(judge_pool, ledger, winner.agent, None, Proposal(recipe, space.render(recipe), why))


@contextlib.contextmanager
def _heartbeat(judge_pool: JudgePool, ledger: Ledger) -> Iterator[None]:
    """Keeps what has been spent on disk, so that a killed run's time counts too."""
    finished = threading.Event()

    def save() -> None:
        ledger.store.save_spending(ledger.setup_id, ledger.budget.spending(judge_pool.device_seconds))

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
