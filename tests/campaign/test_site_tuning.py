"""Site tuning for a described Hopper card, with a scripted timer; and the real guard on this machine's device."""

import contextlib
import io
import json
import math
import shutil
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console

from kernelarc.agents.default_plan import DefaultAgent
from kernelarc.agents.site_agent import SiteAgent
from kernelarc.agents.site_search import PLAIN, SiteSearch
from kernelarc.agents.strategy import built_in_strategies
from kernelarc.campaign import coordinator, site_tuning
from kernelarc.campaign.breakdown import with_sites
from kernelarc.campaign.settings import Settings
from kernelarc.campaign.site_tuning import SiteTuner
from kernelarc.campaign.summary import ShapeSummary, Summary
from kernelarc.compiler.sites import choice_text
from kernelarc.device.target import described_target
from kernelarc.guard.fault import Fault
from kernelarc.guard.judge.sites import time_site
from kernelarc.guard.timing.lock import Cost, DeviceLock
from kernelarc.problem.candidate import Candidate
from kernelarc.report.tables import print_summary
from kernelarc.store.records import ShapeResult
from tests.agents.test_agents import SETUP, Script
from tests.support.helpers import judge_for, problem, space_of

CPU = torch.device("cpu")
LAYER = "def run(x, up, down):\n    return (x @ up.T).relu() @ down.T + x"
INPUTS = {"x": ["m", 16], "up": [32, 16], "down": [16, 32]}
COLD = {"thin_matmul", "dependent_launch", "hopper_gemm", "cuda_graph"}  # the first two are for 8 rows
[STRATEGY] = [strategy for strategy in built_in_strategies() if strategy.name == "default"]


@pytest.fixture(scope="module")
def space():
    return space_of(problem(LAYER, INPUTS, [{"m": 8}, {"m": 24}], dtype="float16"), CPU, described_target(90))[1]


class Bench:
    """A campaign whose shapes take a second each."""

    def __init__(self, folder, space):
        self.script = Script(folder, space)
        self.ledger = self.script.ledger
        self.ledger.budget.seconds = 600
        self.ledger.setup = SETUP.model_copy(update={"bytes_per_second": 1e6})
        self.default = DefaultAgent(STRATEGY, space, 0, site_tuning.kernel_table(self.ledger))
        self.agent = SiteAgent(self.default.sites, space, {0: 1.0, 1: 1.0}, 0.01)
        self.judge = SimpleNamespace(lock=DeviceLock(CPU), pool=SimpleNamespace(size=4))
        self.judge_pool = SimpleNamespace(
            judge=self.judge, size=1, acquire=lambda **_: contextlib.nullcontext(), cancel=list, resume=list
        )
        self.tries = []

    def timer(self, judge, kernel, plain, site, to_beat, cost):
        """The CUDA kernel wins where there is an activation, and cuBLASLt elsewhere."""
        self.tries.append(site.label)
        source = kernel.files["solution.py"]
        if "triton_gemm.matmul" in source:
            raise Fault("INCORRECT_NUMERICAL", "scripted")
        winner = "hopper.matmul" if "relu" in site.label else "cublaslt.matmul"
        if winner not in source:
            return 0.3
        return 0.08 if "overlap=False" in source else 0.1

    def tune(self, timer=None):
        SiteTuner(self.judge_pool, self.ledger, self.default.sites, threading.Event(), timer or self.timer).run()

    def notes(self):
        return " ".join(event.text for event in self.ledger.store.events(self.ledger.setup_id))


@pytest.fixture
def bench(space, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELARC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("KERNELARC_CPU_LOCK", "site-tuning")
    return Bench(tmp_path / "first", space)


def test_winners_reach_the_leader_and_then_the_next_campaign_s_first_candidate(bench, space, tmp_path):
    cold = bench.default.first_line().base
    assert set(cold) == COLD
    bench.script.record("default", cold, 0.5)
    line = bench.agent.first_line()
    assert not bench.agent.propose(line, bench.ledger.view("sites", 0))

    bench.tune()
    [proposal] = bench.agent.propose(line, bench.ledger.view("sites", 0))
    assert set(proposal.recipe) == {"sites", "cuda_graph"}
    source = proposal.candidate.files["solution.py"]
    assert [source.count(call) for call in ("hopper.matmul(", "overlap=False", "cublaslt.matmul(")] == [2, 2, 2]
    bench.script.record("sites", proposal.recipe, 0.3)
    assert not bench.agent.propose(line, bench.ledger.view("sites", 0))

    warm = Bench(tmp_path / "second", space)
    first_line = warm.default.first_line()
    [first] = warm.default.propose(first_line, warm.ledger.view("default", 0))
    assert first.recipe == proposal.recipe

    shape = ShapeResult(choice="", times={"ours": 0.3, "eager": 1.0}, wall_times={"ours": 0.3, "eager": 1.0})
    [shape, _] = with_sites(warm.judge, warm.ledger, space, [first.recipe] * 2, [shape] * 2)
    assert [(site.kernel, site.seconds) for site in shape.sites] == [("cublaslt", 0.1), ("hopper_gemm", 0.08)]
    summary = ShapeSummary(**shape.model_dump(), label="m=8", workloads=(0,), roofline_share=0.5)
    site = json.loads(summary.model_dump_json())["sites"][0]
    assert site["roofline_share"] == pytest.approx(2 * (8 * 32 + 16 * 32 + 2 * 8 * 16) / 1e6 / 0.1)
    console = Console(file=io.StringIO(), width=200)
    print_summary(console, Summary(problem="layer", folder="", shapes=[summary]))
    printed = " ".join(console.file.getvalue().split())
    assert "8x16x32 float16, add cublaslt 100.0 ms 33% 2%" in printed
    assert "everything else 120.0 ms 40%" in printed

    shutil.rmtree(tmp_path / "cache")
    stored = list(bench.ledger.store.attempts(bench.ledger.setup_id))[-1].recipe
    assert space.render(stored).id == proposal.candidate.id


def test_every_site_gets_a_winner_and_then_time_goes_to_the_furthest_above_its_roofline(bench):
    bench.judge.pool.size = 1
    slow = "8x32x16 float16, relu"

    def timer(judge, kernel, plain, site, to_beat, cost):
        bench.tries.append((site.label, all(search.best for search in bench.default.sites.searches())))
        if sum(has_winners for _, has_winners in bench.tries) > 8:
            raise RuntimeError("enough")
        return 0.5 if site.label == slow else 0.01

    bench.tune(timer)
    assert {label for label, has_winners in bench.tries if has_winners} == {slow}
    assert "sites are tuned no further: RuntimeError: enough" in bench.notes()


def test_the_table_gets_no_site_on_which_a_family_has_had_no_try(bench):
    def timer(*arguments):
        if len(bench.tries) == 2:
            raise RuntimeError("enough")
        return bench.timer(*arguments)

    bench.judge.pool.size = 1
    bench.tune(timer)
    assert not bench.default.sites.table.times(search.site.key for search in bench.default.sites.searches())
    assert "sites" not in bench.default.first_line().base


def test_tuning_ends_when_every_try_fails(bench):
    def timer(*_):
        bench.tries.append(None)
        raise Fault("RUNTIME_ERROR", "scripted")

    bench.tune(timer)
    assert len(bench.tries) < 16
    assert "tries in a row have failed" in bench.notes()
    assert "sites" not in bench.default.first_line().base


def test_tuning_keeps_to_its_share_of_the_device_and_of_the_budget(bench):
    def timer(judge, kernel, plain, site, to_beat, cost):
        cost.device_seconds += 1000
        return bench.timer(judge, kernel, plain, site, to_beat, cost)

    bench.judge.pool.size = 1
    bench.ledger.standings.times = {0: 1e-4, 1: 1e-4}
    bench.default.sites.searches()
    bench.ledger.budget.seconds = bench.ledger.budget.spent + 1
    bench.tune(timer)
    assert len(bench.tries) == 1


def test_the_default_plan_is_judged_first_and_a_fault_in_sites_ends_no_campaign(bench, monkeypatch):
    def try_out(judge_pool, ledger, agent, line, proposal, rank):
        time.sleep(0.3 if agent == "default" and ledger.attempts == 1 else 0)
        return bench.script.record(agent, proposal.recipe, 0.5)

    def broken(*_):
        raise ValueError("scripted")

    monkeypatch.setattr(coordinator, "try_out", try_out)
    monkeypatch.setattr("kernelarc.agents.site_search.searches_of", broken)
    agents = [bench.script.agents["layout"], bench.default, bench.agent]
    search = coordinator.Coordinator(bench.judge_pool, bench.ledger, agents, Settings(candidates=6), threading.Event())
    assert search.search(lambda: 0.0) == "the candidate limit"
    first = bench.ledger.store.attempt(bench.ledger.setup_id, 1)[0]
    assert (first.agent, set(first.recipe)) == ("default", COLD)
    assert "sites are tuned no further: ValueError: scripted" in bench.notes()


@pytest.mark.parametrize(("versions", "judged"), [({"cuda": "13"}, ["default"]), ({}, [])])
def test_on_a_gpu_the_default_plan_is_judged_even_if_starting_took_the_budget(versions, judged, bench, monkeypatch):
    def try_out(judge_pool, ledger, agent, line, proposal, rank):
        time.sleep(0.3)
        return ledger.standings.candidates or bench.script.record(agent, proposal.recipe, 0.5)

    monkeypatch.setattr(coordinator, "try_out", try_out)
    bench.ledger.setup = SETUP.model_copy(update={"versions": versions})
    bench.ledger.budget.seconds = 0
    agents = [bench.script.agents["layout"], bench.default, bench.agent]
    search = coordinator.Coordinator(bench.judge_pool, bench.ledger, agents, Settings(), threading.Event())
    assert search.search(lambda: 0.0) == "the time limit"
    assert [agent for agent, _ in bench.ledger.standings.outcomes if agent != "baseline"] == judged


def test_the_guard_times_a_site_and_refuses_wrong_values(device):
    posed = problem(LAYER, INPUTS, [{"m": 8}])
    site, program = space_of(posed, device)[1].sites({}, 0)[1]
    search = SiteSearch(site, program)
    plain = search.render(PLAIN)
    with judge_for(posed, device) as judge:
        assert 0 < time_site(judge, search.render(choice_text({"addmm": {}})), plain, site, math.inf, Cost()) < 1
        for wrong in ("a @ w.T", "a.half().float() @ w.T + x", "(a @ w.T + x) * float('nan')"):
            kernel = Candidate(files={"solution.py": f"def run(w, a, x):\n    return ({wrong},)"})
            with pytest.raises(Fault, match="differs from the plain calls"):
                time_site(judge, kernel, plain, site, math.inf, Cost())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_every_kernel_of_a_convolution_and_of_attention_passes_alone(dtype):
    device = torch.device("cuda:0")
    source = """def run(x, w, b, q):
    y = F.batch_norm(F.conv2d(x.sin(), w / 24, padding=1), b, b * b + 1, b, b).relu().sin()
    future = torch.ones(256, 256, dtype=torch.bool, device=q.device).triu(1)
    p = (q @ q.cos().mT / 8).masked_fill(future, -torch.inf).softmax(-1) @ q.sin()
    return y, p, F.scaled_dot_product_attention(q, q.cos(), q.sin())"""
    posed = problem(source, {"x": [8, 64, 28, 28], "w": [64, 64, 3, 3], "b": [64], "q": [2, 4, 256, 64]}, dtype=dtype)
    searches = [SiteSearch(*found) for found in space_of(posed, device)[1].sites({}, 0)]
    assert [search.site.label.split()[0] for search in searches] == ["conv", "attention", "attention"]
    with judge_for(posed, device) as judge:
        for search in searches:
            for _, kernel in iter(search.start_next, None):
                assert 0 < time_site(judge, kernel, search.render(PLAIN), search.site, math.inf, Cost()) < 1
