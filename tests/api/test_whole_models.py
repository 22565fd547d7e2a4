"""`kernelarc.optimize_model`, and the examples on a Llama. Only the last test runs a campaign."""

import copy
import functools
import importlib
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import kernelarc
from kernelarc.api import model as model_api
from tests.support.planning import instead_of_searching

pytestmark = pytest.mark.filterwarnings("ignore:KernelArc runs the original")


@pytest.fixture
def searches(monkeypatch, tmp_path):
    torch.manual_seed(0)
    instead_of_searching(monkeypatch, tmp_path / "campaign", found := [])
    with torch.compiler.set_stance("force_eager"):
        yield found


class Layer(nn.Module):
    def __init__(self, power=1):
        super().__init__()
        self.linear = nn.Linear(6, 6)
        self.power = power

    def forward(self, x):
        return x + self.linear(x).tanh() ** self.power


@pytest.fixture
def faster(monkeypatch):
    """Uncompiled plans gain nothing."""
    timed_pair = model_api._timed_pair
    monkeypatch.setattr(model_api, "_timed_pair", lambda *arguments: timed_pair(*arguments) and (2.0, 1.0))


def installed(model):
    return [name for name, module in model.named_modules() if "forward" in vars(module)]


def test_a_model_is_one_graph_over_the_axes_that_are_named(searches, faster, tmp_path, monkeypatch):
    model = nn.Sequential(Layer(), Layer(power=2)).eval()
    original = copy.deepcopy(model)
    x = torch.randn(6, 6)
    run = torch.no_grad()(lambda model, rows=6: model(x[:rows]))
    with pytest.raises(kernelarc.InputError, match="axes names 'y'"):
        kernelarc.optimize_model(model, run, dynamic={"rows": (2, 9)}, axes={"y": {0: "rows"}})
    result = kernelarc.optimize_model(model, run, budget=120, dynamic={"rows": (2, 9)}, axes={"input": {0: "rows"}})
    [(problem, settings)] = searches
    assert 50 < settings.budget < 108 and problem.input_names == ["input", "weights"] and installed(model) == [""]
    torch.testing.assert_close(run(model, 3), run(original, 3))
    assert not result.fallbacks and "searched plan" in str(kernelarc.explain(model))
    with pytest.raises(kernelarc.InputError, match="optimised already"):
        kernelarc.optimize_model(model, run)
    result.undo()
    assert not installed(model)

    monkeypatch.syspath_prepend(result.export(tmp_path / "fast_net").parent)
    package = importlib.import_module("fast_net")
    torch.testing.assert_close(run(package.apply(model)), run(original))
    assert installed(model) == [""] and not package.fallbacks()


@pytest.mark.parametrize(("lengths", "timed"), [((4, 5, 6, 7), 1), ((4, 5), 2), ((4, 6, 8), 3)])
def test_a_size_that_grows_by_one_is_a_range(lengths, timed, searches, faster):
    x = torch.randn(8, 6)
    kernelarc.optimize_model(Layer().eval(), torch.no_grad()(lambda model: [model(x[:rows]) for rows in lengths]))
    [(problem, _)] = searches
    assert sum(workload.timed for workload in problem.workloads) == timed


def test_modules_that_the_run_calls_itself_share_a_campaign_and_the_budget_follows_the_time(searches, faster):
    model = nn.ModuleList([Layer(), Layer(), Layer(power=2), nn.LayerNorm(6), nn.Linear(6, 6)]).eval()
    for module, pause in zip(model, (0.04, 0.04, 0.04, 0.04, 0), strict=True):
        getattr(module, "linear", module).register_forward_hook(
            torch.compiler.disable(lambda *_, s=pause: time.sleep(s))
        )
    x = torch.randn(3, 6)
    run = torch.no_grad()(lambda: functools.reduce(lambda h, module: module(h), model, x))
    expected = run()
    result = kernelarc.optimize_model(model, run, budget=120)
    assert result.spots[0].names == ["0", "1", "2"] and "little" in result.spots[-1].outcome
    assert searches[0][1].budget > 50
    torch.testing.assert_close(run(), expected)
    assert [kernel.fallbacks for kernel in result.spots[0].kernels] == [0, 0, 1]


@pytest.mark.parametrize("fault", ["is off as a whole", "x as fast"])
def test_a_result_that_spoils_or_slows_the_whole_is_undone(fault, searches, monkeypatch):
    model = nn.Sequential(Layer(), Layer()).eval()
    x = torch.randn(3, 6)
    search = model_api.search

    def spoiled(capture, *arguments):
        result = search(capture, *arguments)
        solution = result.kernel.plans.solution
        right = solution.run
        solution.run = lambda *inputs: right(*inputs) * 1.001 if "off" in fault else time.sleep(0.05) or right(*inputs)
        return result

    monkeypatch.setattr(model_api, "search", spoiled)
    result = kernelarc.optimize_model(model, torch.no_grad()(lambda: model(x)))
    assert fault in result.spots[0].outcome and not installed(model) and result.speedup == 1


def test_a_training_step_is_optimised_around_dropout_and_leaves_no_trace(searches, faster):
    model = nn.Sequential(Layer(), nn.Dropout(0.5), nn.BatchNorm1d(6), Layer())
    x = torch.randn(9, 6)
    original = copy.deepcopy(model)

    def step(model):
        (model(x) * x).sum().backward()

    result = kernelarc.optimize_model(model, step)
    [(problem, _)] = searches
    assert problem.trains and len(problem.workloads) == 1 and installed(model), str(result)
    torch.testing.assert_close(model.state_dict(), original.state_dict())
    assert model[0].linear.weight.grad is None
    for one in (model, original):
        torch.manual_seed(1)
        step(one)
    torch.testing.assert_close(*([p.grad for p in one.parameters()] for one in (model, original)), atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(model.state_dict(), original.state_dict())
    assert not result.fallbacks


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (None, "a function that runs it"),
        (lambda model: model(torch.ones(2)), "`run` fails: RuntimeError"),
        (lambda: torch.ones(2), "calls no part of the model"),
        (lambda model: model(torch.ones(6)) is None or None, "returns no tensor"),
        (lambda model: (model(torch.ones(6)), time.time_ns()), "does not repeat itself"),
    ],
)
def test_a_run_that_cannot_be_used_is_named(run, words):
    with pytest.raises(kernelarc.InputError, match=words):
        kernelarc.optimize_model(nn.Linear(6, 6), run)


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "llama")
    return lambda name, *arguments: importlib.import_module(name).main(["--tiny", *arguments])


def test_the_example_that_generates(example, searches, faster):
    result, error = example("generate")
    assert result.spots[0].names == [""] and result.spots[0].kernels, str(result)
    assert [one.span for one in searches[0][0].workloads if one.timed] == [{}, {"size_0": (7, 17)}]
    assert error < 1e-5 and not result.fallbacks


def test_a_llama_s_layers_are_optimised_with_checkpoints(example, searches, faster):
    model = importlib.import_module("common").Setting("", ["--tiny"]).model()
    model.train().gradient_checkpointing_enable()
    ids = torch.randint(3, 90, (2, 5))

    def run():
        return model(ids, labels=ids).loss.backward()

    result = kernelarc.optimize_model(model, run)
    run()
    assert result.spots[0].kernels and not result.fallbacks, str(result)


def test_the_example_that_trains(example, searches):
    result, losses, gap = example("train")
    assert "differentiable(" in result.source.files["solution.py"] and not result.kernel.fallbacks
    assert losses[-1] < 0.99 * losses[0] and gap < 1e-4


def test_the_example_on_lengths(example, without_inductor):
    with torch.compiler.set_stance("force_eager"):
        result, error = example("lengths", "--candidates", "2")
    assert result.candidates == 2 and error < 1e-5
