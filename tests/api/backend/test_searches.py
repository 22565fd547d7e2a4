"""The backend with a budget: what is searched, and what is remembered."""

import copy
import os
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kernelarc
from kernelarc.api.backend import known_plans, planning, routes
from tests.support.backend import Block, compiled, taken
from tests.support.planning import planned_for

pytestmark = pytest.mark.filterwarnings("error:KernelArc runs")


def judged(agent, candidates):
    return types.SimpleNamespace(name=agent, candidates=candidates)


@pytest.fixture
def searches(monkeypatch):
    """Each search ends at once with the traced graph, and has used its seconds."""
    seen = []
    clock = types.SimpleNamespace(monotonic=lambda: sum(settings.budget for _, settings in seen))

    def run_search(capture, problem, settings, folder):
        seen.append((problem, settings))
        source = planned_for(capture, problem).result().source
        shape = types.SimpleNamespace(choice="inductor", sites=(), times={"ours": 1e-3, "eager": 2e-3})
        return source, types.SimpleNamespace(shapes=[shape], agents=[judged("default", 1)])

    monkeypatch.setattr(planning, "run_search", run_search)
    monkeypatch.setattr(routes, "time", clock)
    return seen


def test_a_search_is_remembered_for_its_graph_alone(inductor, searches, monkeypatch, tmp_path):
    monkeypatch.setenv("SOME_TOKEN", "made-up-value")
    block = Block()
    x = torch.randn(4, 8)

    def kinds(model, x=x, **settings):
        torch.compiler.reset()
        fast = compiled(model, **settings)
        assert_close(fast(x), model(x))
        return [kind for kind, _ in taken(fast)]

    assert kinds(block, options={"budget": "1m"}) == ["searched plan"]
    [(problem, settings)] = searches
    assert 50 < settings.budget < 60  # less the time to save its inputs
    assert [spec.kind for spec in problem.workloads[0].inputs] == ["example", "weights"]

    class Renamed(nn.Module):
        def __init__(self):
            super().__init__()
            self.other = nn.Linear(8, 8)

        def forward(self, hidden):
            return (self.other(hidden) * 1.0 * 1.0).tanh() + hidden

    assert kinds(Renamed()) == kinds(block, options={"budget": 60}) == ["known plan"]
    edited = copy.deepcopy(block)
    edited.settings.scale = 2.0
    assert kinds(edited) == kinds(block, x[:2]) == ["default plan"]
    assert kinds(block, options={"budget": "2m"}) == ["searched plan"]

    [stored] = (tmp_path / "cache" / known_plans.FOLDER).glob("*.plan")
    assert not list((tmp_path / "cache" / "searches").glob("*/*"))
    assert "made-up-value" not in stored.read_text()
    assert os.getcwd() not in stored.read_text()
    stored.write_text(stored.read_text().replace("tanh", "sinh"))
    assert kinds(block) == ["default plan"]


def test_a_symbolic_graph_is_searched_at_its_first_sizes_only(inductor, searches):
    def function(x):
        return x.reshape(x.shape[0], 2, -1).sin().sum(1) + x.shape[0]

    fast = compiled(function, dynamic=True, options={"budget": "1m"})
    for rows in (5, 7, 5, 9):
        x = torch.randn(rows, 8)
        assert_close(fast(x), function(x))
    assert taken(fast) == [("searched plan", 2), ("default plan", 2)]


def test_graphs_share_the_budget(inductor, searches):
    class Broken(nn.Sequential):
        def forward(self, x):
            x = self[0](x).tanh()
            torch._dynamo.graph_break()
            x = x.sin() + 1
            torch._dynamo.graph_break()
            return self[1](x).tanh()

    model = Broken(nn.Linear(8, 8), nn.Linear(8, 24))
    fast = compiled(model, options={"budget": 90})
    x = torch.randn(4, 8)
    assert_close(fast(x), model(x))
    assert [settings.budget for _, settings in searches] == pytest.approx([30, 60], abs=10)
    assert taken(fast) == [("searched plan", 1), ("default plan", 1), ("searched plan", 1)]
    assert "ends at a graph break" in str(kernelarc.explain(fast))


def test_a_search_that_never_judged_the_default_plan_leaves_it_and_is_forgotten(inductor, monkeypatch, tmp_path):
    summary = types.SimpleNamespace(agents=[judged("default", 0), judged("library", 1)])
    monkeypatch.setattr(planning, "run_search", lambda *_: (None, summary))
    fast = compiled(Block(), options={"budget": "1m"})
    with pytest.warns(UserWarning, match="too few to judge"):
        fast(torch.randn(4, 8))
    assert not list(tmp_path.rglob("*.plan"))
    assert taken(fast) == [("default plan", 1)]


@pytest.mark.gpu
def test_on_a_gpu_a_search_is_remembered():
    block = nn.Sequential(*(Block() for _ in range(8))).cuda()
    x = torch.randn(4, 8, device="cuda")
    for kind, options in [("searched plan", {"budget": "40s"}), ("known plan", None)]:
        torch.compiler.reset()
        assert_close(compiled(block, options=options)(x), block(x))
        assert taken(block) == [(kind, 1)]
