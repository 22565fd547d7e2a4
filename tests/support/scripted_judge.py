"""Whole campaigns with a judge that starts no process. It runs candidates to check them, and makes their times up."""

import contextlib
import re
import time
from types import SimpleNamespace

import torch

from kernelarc.agents.protocol import Proposal
from kernelarc.agents.space import Space
from kernelarc.campaign import coordinator, inbox, opening, run, site_kernels
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.settings import Settings
from kernelarc.device import ceilings
from kernelarc.device.target import present_target
from kernelarc.guard.devices import versions
from kernelarc.guard.survey import take_survey
from kernelarc.guard.timing.lock import DeviceLock
from kernelarc.problem.reference import Reference
from kernelarc.store.names import BASELINE, EAGER, OURS
from kernelarc.store.records import Duel, Evidence, Failure, Precision, Result, Setup, ShapeFacts, ShapeResult
from tests.support.helpers import load

CPU = torch.device("cpu")
SILENT = SimpleNamespace(watch=lambda *_: None, announce=lambda _: None)


class _SmallSpace(Space):
    def is_for_this_device(self, move):
        return move == "in_place"


def optimize(problem, folder, **settings):
    return run.optimize(
        problem, folder, Settings(device="cpu", **{"candidates": 0} | settings), SILENT, time.monotonic()
    )


def script_the_judge(monkeypatch, scratch):
    """A candidate takes a second, unless a file of it has a line such as `SECONDS = 0.5`."""

    def try_out(pool, ledger, agent, line, proposal, rank=0):
        reference = pool.judge.reference
        said = re.findall(r"(?m)^SECONDS = ([\d.]+)", "\n".join(proposal.candidate.files.values()))
        seconds = min(map(float, said), default=1.0)
        standings = ledger.standings
        duels = [
            Duel(shape=shape, incumbent=holder.candidate, pairs=[(seconds, standings.times[shape])] * 4)
            for shape, holder in standings.holders.items()
        ]
        times = dict.fromkeys(range(len(ledger.setup.shapes)), seconds)
        evidence = Evidence(screened=times, standing=dict(standings.times), complete=True, duels=duels, margin=0.01)
        try:
            function = load(proposal.candidate, scratch).run
            for workload in reference.problem.workloads:
                inputs = reference.draw(workload)
                torch.testing.assert_close(function(*inputs), reference.function(*inputs), rtol=1e-3, atol=1e-3)
        except AssertionError as error:
            evidence = Evidence(failure=Failure(status="INCORRECT_NUMERICAL", reason=str(error)[:30]))
        return ledger.record(agent, line, proposal, evidence)

    @contextlib.contextmanager
    def opened(store, problem, start, device, budget, observer, *_, **__):
        reference = Reference(problem, CPU)
        survey = take_survey(reference)
        target = present_target(CPU)
        space = _SmallSpace(problem, reference.function, survey.shapes, survey.gated, target, None, store.source)
        site_kernels.offer_kernels(store, space)
        setup = Setup(
            device=target.name,
            versions=versions(CPU),
            clock="script",
            precision="tolerance",
            shapes=[ShapeFacts(label=shape.label, workloads=shape.workloads, floor=0.1) for shape in survey.shapes],
            margin=0.01,
            bytes_per_second=1,
            flop_per_second={},
        )
        store.save_setting("setup", number := next(iter(store.setups()), None) or store.add_setup(setup))
        ledger = Ledger(store, number, budget, None, observer.announce)
        judge = SimpleNamespace(reference=reference, lock=DeviceLock(CPU), pool=SimpleNamespace(size=1))
        pool = SimpleNamespace(judge=judge, size=1, capacity=1, cancel=list, resume=list)
        pool.joined_by = contextlib.nullcontext
        if not ledger.attempts:
            try_out(pool, ledger, BASELINE, None, Proposal({}, space.render({}), EAGER))
        yield opening.OpenCampaign(pool, ledger, space, SimpleNamespace(finish=list))

    def closing(judge, ledger, space, settings):
        holders = ledger.standings.holders
        candidate = space.gate([holder.recipe for holder in holders.values()])
        times = {shape: {OURS: seconds, EAGER: 1.0} for shape, seconds in ledger.standings.times.items()}
        shapes = [
            ShapeResult(choice=ledger.describe(holder.recipe), times=times[shape], wall_times=times[shape])
            for shape, holder in holders.items()
        ]
        fields = {"candidate": candidate.id, "attempts": ledger.attempts, "shapes": shapes, "is_reference": False}
        return SimpleNamespace(
            run=lambda stopped: (Result(stopped=stopped, precision=Precision(), **fields), candidate)
        )

    for module in (coordinator, inbox, site_kernels):
        monkeypatch.setattr(module, "try_out", try_out)
    monkeypatch.setattr(run, "opened", opened)
    monkeypatch.setattr(run, "closing_seconds", lambda *_: 0.0)
    monkeypatch.setattr(run, "_warn_of_a_short_search", lambda *_: None)
    monkeypatch.setattr(opening, "Closing", closing)
    monkeypatch.setattr(ceilings, "bytes_per_second", lambda _: 1e12)
    monkeypatch.setenv("KERNELARC_CPU_LOCK", "scripted")
