"""No agent's thinking holds a campaign up, however many values a knob has."""

import itertools
import random
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from kernelarc.agents import tuner
from kernelarc.agents.protocol import Proposal
from kernelarc.campaign import coordinator, scheduler
from kernelarc.campaign.coordinator import Coordinator
from kernelarc.campaign.settings import Settings
from kernelarc.device import cublaslt_search
from kernelarc.runtime.cuda import cublaslt
from tests.agents.test_agents import space  # noqa: F401
from tests.campaign.test_judge_pool import scripted  # noqa: F401
from tests.support.helpers import candidate


def search(script, reserve, **settings):
    agents = list(script.agents.values())
    return Coordinator(script.judge_pool, script.ledger, agents, Settings(**settings), threading.Event()).search(
        reserve
    )


@pytest.mark.parametrize(("is_firm", "limit"), [(True, "AFTER_THE_STOP_SECONDS"), (False, "LONGEST_SECONDS")])
def test_a_search_ends_without_an_agent_that_is_stuck(scripted, monkeypatch, is_firm, limit):  # noqa: F811
    """The default budget waits for every agent's first ideas, so there the stop never comes by itself."""
    is_stuck = threading.Event()
    is_released = threading.Event()
    came_back = threading.Event()

    def ponder(*_):
        is_stuck.set()
        is_released.wait(60)
        came_back.set()
        return []

    monkeypatch.setattr(scheduler, limit, 0.2)
    scripted.agents = {"library": scripted.agents["library"]}
    scripted.agents["library"].propose = ponder
    try:
        assert search(scripted, lambda: 1e9 * is_stuck.is_set(), is_budget_firm=is_firm) == "the time limit"
        assert not came_back.is_set()
    finally:
        is_released.set()
    [said] = (event for event in scripted.ledger.store.events(scripted.ledger.setup_id) if event.kind == "pause")
    assert said.agent == "library" and "still thinking" in said.text and "test_scheduler.ponder" in said.text


def test_on_a_gpu_a_late_default_plan_is_judged_though_others_have_verdicts(scripted, monkeypatch):  # noqa: F811
    ledger = scripted.ledger
    late = {"cuda_graph": {"late": True}}

    def compile_slowly(*_):
        while not any(event.kind == "note" for event in ledger.store.events(ledger.setup_id)):
            time.sleep(0.01)
        return [Proposal(late, candidate("# takes 0.5"), "default plan")]

    monkeypatch.setattr(type(ledger.setup), "is_gpu", True)
    monkeypatch.setattr(coordinator, "_WAIT_FOR_THE_DEFAULT", 0)
    monkeypatch.setattr(scheduler, "AFTER_THE_STOP_SECONDS", 0.2)
    scripted.agents = {name: scripted.agents[name] for name in ("library", "layout")}
    scripted.agents["layout"].name = "default"
    scripted.agents["layout"].propose = compile_slowly
    assert search(scripted, lambda: 1e9 * ledger.standings.candidates, is_budget_firm=True) == "the time limit"
    assert ledger.standings.holders[0].recipe == late


def test_places_are_kept_for_the_default_plan_and_for_the_one_after_its_rejection(scripted, monkeypatch):  # noqa: F811
    ledger = scripted.ledger
    cautious = {"cuda_graph": {"cautious": True}}
    with scripted.judge_pool.acquire(at_home=True) as member:
        service = member.service

    def propose(_, view):
        time.sleep(0.2)  # in which the other agent would take a place
        service.fails = None if view.attempts else "INCORRECT_NUMERICAL"
        if view.attempts:
            return [Proposal(cautious, candidate("# takes 0.5"), "cautious plan")]
        return [Proposal({"cuda_graph": {"bold": True}}, candidate("# is wrong"), "default plan")]

    monkeypatch.setattr(type(ledger.setup), "is_gpu", True)
    monkeypatch.setattr(coordinator, "_WAIT_FOR_THE_DEFAULT", 0)
    scripted.agents = {name: scripted.agents[name] for name in ("library", "layout")}
    scripted.agents["layout"].name = "default"
    scripted.agents["layout"].propose = propose
    assert search(scripted, lambda: 0.0, candidates=2) == "the candidate limit"
    assert ledger.standings.holders[0].recipe == cautious


def test_an_agent_s_own_fault_reaches_the_caller(scripted):  # noqa: F811
    scripted.agents["library"].propose = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        search(scripted, lambda: 0.0)


def test_a_draft_rewrites_the_graph_for_few_of_the_possible_joins_and_only_once(scripted, space, monkeypatch):  # noqa: F811
    for agent in scripted.agents:  # every first idea is about as quick as the best, so any two could be joined
        for proposal in scripted.agents[agent].propose(scripted.lines[agent], scripted.view(agent)):
            scripted.record(agent, proposal.recipe, 1 - scripted.ledger.attempts / 1000)
    rewritten = []
    apply = space._apply
    space._all_apply.cache_clear()
    monkeypatch.setattr(space, "_apply", lambda recipe, shape: rewritten.append(recipe) or apply(recipe, shape))
    line = scripted.agents["precision"].draft(view := scripted.view("precision"))
    assert len(view.conclusions) > 8 and len(line.sources) == 2 and 0 < len(rewritten) <= 2 * space.shape_count
    rewritten.clear()
    assert scripted.agents["precision"].draft(view) == line and not rewritten


class Counted(list):
    reads = 0

    def __iter__(self):
        for item in super().__iter__():
            self.reads += 1
            yield item


@pytest.mark.parametrize("kind", [int, str])
def test_the_tuner_reads_a_long_knob_only_a_few_times(kind):
    listed = Counted(map(kind, range(500)))
    trials = [({"long": listed[250], "short": 0}, 1.0)]
    found = tuner.suggestions({"long": listed, "short": [0, 1]}, trials, random.Random(0))
    assert {"long": listed[250], "short": 1} in list(found)
    assert listed.reads <= 10 * len(listed)


@pytest.mark.parametrize("seed", range(10))
def test_a_neighbour_is_one_step_along_numbers_or_any_other_word(seed):
    rng = random.Random(seed)
    values = {"size": sorted(rng.sample(range(99), rng.randint(1, 6))), "way": ["a", None, "c"][: rng.randint(1, 3)]}
    centre = {name: rng.choice(listed) for name, listed in values.items()}
    steps = [{*pair} - {centre["size"]} for pair in itertools.pairwise(values["size"]) if centre["size"] in pair]
    expected = [centre | {"size": size} for (size,) in steps]
    expected += [centre | {"way": way} for way in values["way"] if way != centre["way"]]
    assert sorted(tuner._neighbours(values, centre, rng), key=repr) == sorted(expected, key=repr)


def test_only_the_first_of_very_many_custom_options_are_searched(monkeypatch):
    asked = []
    library = SimpleNamespace(
        algorithm_ids=lambda: [1], capability=lambda *_: [200_000], build=lambda one: asked.append(one) or True
    )
    monkeypatch.setattr(cublaslt_search, "_descriptors", lambda *_: library)
    product = cublaslt.Product(16, 16, 16, torch.float32, (False, 16), (True, 16), False, False, None)
    found = cublaslt_search.alternatives.__wrapped__(product, 0, cublaslt.Algorithm(1, *[0] * 8), "custom")
    assert [one.custom for one in found] == list(range(1, 256)) and asked == found
    assert cublaslt_search.field_sizes.__wrapped__(torch.float32, 0)["custom"] == 256
