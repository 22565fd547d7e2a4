"""The search, driven by scripted verdicts. The times here are made up."""

import dataclasses
import math
import time
import zlib

import pytest
import torch

from kernelarc.agents.builtin import BuiltInAgent
from kernelarc.agents.declared import declared_knobs, with_knobs
from kernelarc.agents.default_plan import DefaultAgent
from kernelarc.agents.drafting import known_traps
from kernelarc.agents.protocol import Proposal
from kernelarc.agents.space import MOVES, recipe_key
from kernelarc.agents.strategy import built_in_strategies
from kernelarc.campaign.baselines import adapt_space
from kernelarc.campaign.budget import Budget
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.memory import RECENT
from kernelarc.campaign.summary import summarize
from kernelarc.device.target import described_target
from kernelarc.problem.errors import InputError
from kernelarc.store.folder import Store
from kernelarc.store.kernel_table import KernelTable
from kernelarc.store.names import BASELINE, EAGER
from kernelarc.store.records import Duel, Evidence, Failure, Precision, Result, Setup, ShapeFacts, ShapeResult
from tests.support.helpers import candidate, problem, space_of
from tests.support.references import reference_problem

SETUP = Setup(
    device="made up",
    versions={},
    clock="script",
    precision="tolerance",
    shapes=[ShapeFacts(label=str(index), workloads=[index], floor=0.1) for index in range(2)],
    margin=0.01,
    bytes_per_second=1,
    flop_per_second={},
)


@pytest.fixture(scope="module")
def space():
    return space_of(reference_problem("gated", "float16"), torch.device("cpu"), described_target(90))[1]


class Script:
    def __init__(self, folder, space, seed=0, retention=None):
        folder.mkdir(exist_ok=True)
        store = Store(folder)
        setup = next(iter(store.setups()), None) or store.add_setup(SETUP)
        self.ledger = Ledger(store, setup, Budget(60, time.monotonic()), retention, lambda _: None)
        self.agents = {
            strategy.name: BuiltInAgent(strategy, space, seed) for strategy in built_in_strategies() if strategy.moves
        }
        self.lines = {line.agent: line for line in self.ledger.lines}
        self.lines = self.lines or {name: self.ledger.add_line(a.first_line()) for name, a in self.agents.items()}
        if not self.ledger.attempts:
            self.record(BASELINE, {}, 1.0)

    def record(self, agent, recipe, seconds, status="RUNTIME_ERROR"):
        standings = self.ledger.standings
        duels = [
            Duel(shape=shape, incumbent=holder.candidate, pairs=[(seconds or 0, standings.times[shape])] * 4)
            for shape, holder in standings.holders.items()
        ]
        evidence = Evidence(failure=Failure(status=status, reason="scripted"))
        if seconds:
            times = dict.fromkeys(range(2), seconds)
            evidence = Evidence(screened=times, standing=dict(standings.times), complete=True, duels=duels, margin=0.01)
        proposal = Proposal(recipe, candidate(f"# {recipe}"), EAGER if agent == BASELINE else "scripted")
        return self.ledger.record(agent, None if agent == BASELINE else 0, proposal, evidence)

    def view(self, agent):
        return self.ledger.view(agent, self.lines[agent].number)

    def turns(self, agent, count, order=list):
        proposed = []
        for _ in range(count):
            recipes = [proposal.recipe for proposal in self.agents[agent].propose(self.lines[agent], self.view(agent))]
            proposed += recipes
            for recipe in order(recipes):
                self.record(agent, recipe, 2 + math.sin(zlib.crc32(recipe_key(recipe).encode())) / 2)
        return proposed


def test_the_agents_differ_and_cover_every_move(space, tmp_path):
    moves = [move for strategy in built_in_strategies() for move in strategy.moves]
    assert sorted([*moves, "sites"]) == sorted(MOVES)
    script = Script(tmp_path, space)
    idle = [name for name in script.agents if not script.turns(name, 1)]
    assert idle == ["architecture-native", "precision", "quantised"]  # nothing here is attention, FP32 or FP8


def test_one_agent_opens_with_all_that_applies_and_then_leaves_each_out(space, tmp_path):
    script = Script(tmp_path, space)
    [strategy] = [strategy for strategy in built_in_strategies() if strategy.name == "default"]
    script.agents["default"] = DefaultAgent(strategy, space, 0, KernelTable("no card"))
    script.lines["default"] = script.ledger.add_line(script.agents["default"].first_line())
    first = script.turns("default", 1)
    assert len(first) == 1
    opening = [set(recipe) for recipe in first + script.turns("default", 1)]
    assert opening == [{"hopper_gemm", "cuda_graph"}, {"hopper_gemm"}, {"cuda_graph"}]


def test_a_rejected_default_plan_is_followed_by_one_with_the_reference_s_own_sums(space, tmp_path):
    script = Script(tmp_path, space)
    [strategy] = [strategy for strategy in built_in_strategies() if strategy.name == "default"]
    agent = script.agents["default"] = DefaultAgent(strategy, space, 0, KernelTable("no card"))
    line = script.lines["default"] = script.ledger.add_line(agent.first_line())
    script.record("default", line.base, None, "INCORRECT_NUMERICAL")
    assert [set(recipe) for recipe in script.turns("default", 1)] == [{"exact_fusion", "cuda_graph", "branches"}]


def test_a_move_that_adjusts_another_brings_it_along(space, tmp_path):
    proposed = Script(tmp_path, space).turns("instruction-level", 3)
    assert len(proposed) > 2 and all(set(recipe) == {"hopper_gemm", "gemm_pipeline"} for recipe in proposed)


def test_a_seed_fixes_proposals_across_resumes_and_orders_of_arrival(space, tmp_path):
    unbroken = Script(tmp_path / "a", space).turns("tile-size", 6)
    resumed = [recipe for _ in range(3) for recipe in Script(tmp_path / "b", space).turns("tile-size", 2, reversed)]
    assert resumed == unbroken
    assert len({recipe_key(recipe) for recipe in unbroken}) == len(unbroken) > 32  # well past the priors
    assert Script(tmp_path / "c", space, seed=1).turns("tile-size", 6) != unbroken


def test_a_draft_builds_on_a_siblings_win_and_avoids_known_traps(space, tmp_path):
    script = Script(tmp_path, space)
    win = script.record("fusion", {"merge_projections": {}}, 0.5)
    script.record("layout", {"cuda_graph": {}}, None)
    assert known_traps(script.view("layout").conclusions) == {"cuda_graph"}
    line = script.agents["layout"].draft(script.view("layout"))
    assert (line.base, line.sources) == (win.recipe, (win.number,))
    assert line.moves and "cuda_graph" not in line.moves
    script.ledger.add_line(line)
    assert script.agents["layout"].draft(script.view("layout")) is None  # a draft is never repeated


def test_a_line_that_is_overtaken_yields_the_device_and_moves_onto_the_lead(space, tmp_path):
    script = Script(tmp_path, space)
    agent = script.agents["tile-size"]
    line = script.lines["tile-size"]
    for proposal in agent.propose(line, script.view("tile-size")):
        script.record("tile-size", proposal.recipe, 0.9)
    assert len(agent.propose(line, script.view("tile-size"))) == 16  # twice its usual, since it leads
    assert len(agent.propose(line, script.ledger.view("tile-size", 0, judges=2))) == 32
    script.record("library", {"cublaslt": {"algorithm": 0}}, 0.5)  # for the same products, so it cannot be built on
    assert len(agent.propose(line, script.view("tile-size"))) == 1
    win = script.record("layout", {"cuda_graph": {}}, 0.4)
    assert agent.propose(line, script.view("tile-size")) == []
    assert agent.draft(script.view("tile-size")).base == win.recipe


@pytest.mark.parametrize(("default_seconds", "tries_its_first_line"), [(None, True), (0.95, True), (0.4, False)])
def test_a_frugal_agent_builds_only_on_what_is_near_the_lead(space, tmp_path, default_seconds, tries_its_first_line):
    script = Script(tmp_path, space)
    [strategy] = [strategy for strategy in built_in_strategies() if strategy.name == "fusion"]
    agent = BuiltInAgent(strategy, space, 0, is_frugal=True)
    default = script.record("layout", {"cuda_graph": {}}, default_seconds)
    view = script.view("fusion")
    assert script.agents["fusion"].propose(script.lines["fusion"], view)
    assert bool(agent.propose(script.lines["fusion"], view)) == tries_its_first_line
    if default_seconds:
        proposals = agent.propose(agent.draft(view), view)
        assert proposals and all(proposal.recipe.keys() > default.recipe.keys() for proposal in proposals)


def test_two_near_misses_are_joined(space, tmp_path):
    script = Script(tmp_path, space)
    script.record("fusion", {"merge_projections": {}}, 1.01)
    script.record("layout", {"cuda_graph": {}}, 1.02)
    bases = []
    while line := script.agents["library"].draft(script.view("library")):
        bases.append(set(script.ledger.add_line(line).base))
    assert {"merge_projections", "cuda_graph"} in bases


def test_a_view_gives_no_handle_on_a_sibling(space, tmp_path):
    script = Script(tmp_path, space)
    script.record("fusion", {"merge_projections": {}}, 0.5)
    view = script.view("layout")
    assert view.history == () and view.best["fusion"].speedup == 2
    view.best["fusion"].candidate.files.clear()
    view.conclusions[0].recipe.clear()
    with pytest.raises(dataclasses.FrozenInstanceError):
        view.best = {}
    assert script.view("layout").best["fusion"].candidate.files
    assert script.view("layout").conclusions[0].recipe


@pytest.mark.parametrize(("retention", "remembers"), [(None, True), (16, False)])
def test_memory_stays_bounded_and_by_default_loses_no_win(retention, remembers, space, tmp_path):
    script = Script(tmp_path, space, retention=retention)
    win = script.record("library", {"addmm": {}}, 0.5)
    for rank in range(2 * RECENT):
        script.record("library", {"cublaslt": {"algorithm": rank}}, 3.0)
    view = script.view("library")
    assert len(view.conclusions) <= (retention or RECENT + 2)
    assert (win.number in [conclusion.attempt for conclusion in view.conclusions]) == remembers
    assert win in view.history and len(view.history) == RECENT + 1


@pytest.mark.parametrize(
    ("wall", "expected"),
    [(30.0, "takes 3.0 times eager's wall time"), (10.0, None), (4.5, None), (2.0, "is 5.0x eager in wall time")],
)
def test_a_result_whose_wall_time_tells_another_story_says_so(wall, expected, space, tmp_path):
    store = Script(tmp_path, space).ledger.store
    store.save_problem(reference_problem("gated"))
    store.save_setting("setup", 1)
    shape = ShapeResult(choice="", times={"ours": 0.5, "eager": 1}, wall_times={"ours": wall, "eager": 10})
    result = Result(candidate="", attempts=1, stopped="", shapes=[shape] * 2, is_reference=False, precision=Precision())
    store.save_result(1, result, candidate(""))
    notes = [note for note in summarize(store).notes if "wall time" in note]
    assert [expected in note for note in notes] == ([True] if expected else [])


def test_knobs_are_set_wherever_a_kernel_reads_them():
    body = 'KNOBS = {"A": [1, 2], "B": ["é", "x"], "C": [0.5], "D": [None, 4]}\nA = 1\n'
    body += 'def run(B="é"):\n    return A, B, C, KNOBS["D"][0]'
    knobs = {"A": 2, "B": "x", "C": 0.5, "D": 4}
    exec(with_knobs(candidate(body), knobs).files["solution.py"], scope := {})
    assert scope["run"]() == tuple(knobs.values())
    with pytest.raises(InputError, match="KNOBS must be written out"):
        declared_knobs(candidate("KNOBS = {'A': range(4)}"))


def test_inductor_keeps_the_reference_s_roundings_once_its_usual_code_is_wrong():
    _, space = space_of(
        problem("def run(x):\n    return (x * 3).sin() + x", {"x": [8]}, dtype="bfloat16"), torch.device("cpu")
    )
    assert not space.priors["inductor"][0]["emulate_precision_casts"]
    adapt_space(space, Failure(status="INCORRECT_NUMERICAL", reason=""))
    assert space.priors["inductor"] == [{"direct": way, "emulate_precision_casts": True} for way in (True, False)]
