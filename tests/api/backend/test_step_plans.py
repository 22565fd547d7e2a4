"""Training with and without a search: dropout, checkpoints, batch norm, autocast, frozen weights and lengths."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import kernelarc
from kernelarc.api.backend.training import step_plans
from tests.support.backend import compiled, taken
from tests.support.steps import BUDGET, LoraLayer, accumulated, without_searching

pytestmark = pytest.mark.filterwarnings("error:KernelArc runs")


@pytest.fixture
def searches(fresh, inductor, graphs, monkeypatch):
    with torch.enable_grad():
        yield without_searching(monkeypatch)


def assert_trains_alike(model, batches, around=lambda call: call, tolerance=None, **settings):
    twin = copy.deepcopy(model)
    fast = compiled(model, **settings)
    found = accumulated(around(fast), model, batches)
    assert_close(found, accumulated(around(twin), twin, batches), **tolerance or {})
    return taken(fast)


@pytest.mark.parametrize(
    ("options", "route", "checkpoints"),
    [(None, "Inductor", True), (BUDGET, "searched plan", False), (BUDGET, "searched plan", True)],
)
def test_masks_have_their_rate_change_and_are_the_same_in_both_passes(options, route, checkpoints, searches):
    def dropped(x):
        return nn.functional.dropout(x.exp(), 0.25).square()

    def function(x):
        return checkpoint(dropped, x, use_reentrant=False) if checkpoints else dropped(x)

    fast = compiled(function, options=options)
    x = torch.zeros(50, 80, requires_grad=True)
    first, second = fast(x), fast(x)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.25**2, abs=0.02)
    for output in (first, second):
        assert (output == 0).float().mean() == pytest.approx(0.25, abs=0.03)
        assert_close(output.unique(), torch.tensor([0, 1 / 0.75**2]))
        assert_close(torch.autograd.grad(output.sum(), x)[0], 2 * output)
    assert (route, 2) in taken(fast)
    for problem in searches:
        assert "torch.bool" in problem.reference
        assert "dropout" not in problem.reference


def test_a_searched_step_is_eager_code_s_and_is_remembered(searches, device):
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Tanh(), LoraLayer(checkpoints=True), LoraLayer(checkpoints=True))
    model.to(device)
    batches = torch.randn(2, 6, 8, device=device).unbind()
    assert assert_trains_alike(model, batches, options=BUDGET) == [("Inductor", 0), ("searched plan", 2)]
    [problem] = searches
    assert len(problem.workloads) == 2  # the norm, and both layers
    torch.compiler.reset()
    assert assert_trains_alike(model, batches) == [("Inductor", 0), ("known plan", 2)]


def test_layers_that_are_compiled_one_by_one_share_a_graph_and_a_search(searches):
    model = nn.Sequential(*(LoraLayer() for _ in range(3)))
    twin = copy.deepcopy(model)
    fast = nn.Sequential(*(compiled(layer, options=BUDGET) for layer in model))
    batches = [torch.randn(6, 8, requires_grad=True)]
    cast = torch.autocast("cpu")
    found = accumulated(cast(lambda x: fast(x.bfloat16())), model, batches)
    assert_close(found, accumulated(cast(lambda x: twin(x.bfloat16())), twin, batches), atol=0.05, rtol=0.02)
    assert taken(model) == [("Inductor", 0), ("searched plan", 3)]
    assert len(searches) == 1


@pytest.mark.parametrize(("is_reentrant", "kinds"), [(False, ["searched plan"]), (True, ["Inductor", "Inductor"])])
def test_both_passes_of_a_checkpoint_around_the_call_draw_alike(is_reentrant, kinds, searches):
    def around(call):
        return lambda x: checkpoint(call, x, use_reentrant=is_reentrant)

    routes = assert_trains_alike(LoraLayer(), [torch.randn(6, 8, requires_grad=True)], around, options=BUDGET)
    assert [kind for kind, calls in routes if calls] == kinds


def test_other_lengths_get_inductor(searches):
    batches = [torch.randn(2, length, 8) for length in (5, 7, 5, 9)]
    routes = assert_trains_alike(LoraLayer(), batches, options=BUDGET, dynamic=True)
    assert routes == [("Inductor", 2), ("searched plan", 2)]


def test_a_plan_that_loses_to_inductor_is_dropped_for_good(searches, monkeypatch):
    monkeypatch.setattr(step_plans, "confirmed_loss", lambda timed_pair: 0.5)
    model = nn.Linear(8, 8)
    for _ in range(2):
        torch.compiler.reset()
        assert assert_trains_alike(model, [torch.randn(6, 8)], options=BUDGET) == [("Inductor", 1)]
    assert "a search found nothing faster" in str(kernelarc.explain(model))
    assert len(searches) == 1


def test_a_plan_with_a_wrong_gradient_gives_way_to_inductor(searches, inductor):
    inductor.scripts += [lambda outputs: outputs, lambda outputs: [1.01 * output for output in outputs]]
    with pytest.warns(UserWarning, match="with Inductor: a plan is wrong .*the gradient of"):
        routes = assert_trains_alike(nn.Linear(8, 8), [torch.randn(6, 8)], options=BUDGET)
    assert routes == [("Inductor", 1)]


def test_a_checkpoint_keeps_its_masks_when_its_graph_runs_eagerly(searches, monkeypatch):
    monkeypatch.setattr(torch._inductor, "compile", None)
    with pytest.warns(UserWarning, match="eagerly: Inductor failed"):
        assert_trains_alike(LoraLayer(checkpoints=True), [torch.randn(6, 8)])
