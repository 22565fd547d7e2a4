"""`kernelarc.optimize_model`, and the examples on a Llama. Only the last test runs a campaign."""

import copy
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


class Slow(nn.Module):
    """A traced plan leaves the pause out, and so wins on any machine."""

    def __init__(self, pause=0.02, power=1):
        super().__init__()
        self.linear = nn.Linear(6, 6)
        self.pause = pause
        self.power = power

    def forward(self, x):
        time.sleep(self.pause)
        return x + self.linear(x).tanh() ** self.power


class Head(Slow):
    pass


class Net(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.first = nn.Linear(6, 6)
        self.layers = nn.ModuleList(layers)
        self.head = Head()

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def pretend_faster(monkeypatch):
    timed_pair = model_api._timed_pair
    monkeypatch.setattr(model_api, "_timed_pair", lambda *arguments: timed_pair(*arguments) and (2.0, 1.0))


def installed(model):
    return [name for name, module in model.named_modules() if "forward" in vars(module)]


def test_identical_layers_share_a_campaign_and_the_budget_follows_the_time(searches, tmp_path, monkeypatch):
    model, x = Net(Slow(), Slow(), Slow(power=2), Slow(), Slow()).eval(), torch.randn(3, 6)
    original = copy.deepcopy(model)
    run = torch.no_grad()(lambda model: model(x))
    result = kernelarc.optimize_model(model, run, budget=120)
    assert (
        result.spots[0].names == ["layers.0", "layers.1", "layers.3", "layers.4"]
        and "little" in result.spots[-1].outcome
    )
    budgets = [settings.budget for _, settings in searches]
    assert len(budgets) == 3 and sum(budgets) == pytest.approx(120) and budgets[0] > 2 * max(budgets[1:])
    assert result.speedup > 2 and len(installed(model)) == 6
    torch.testing.assert_close(run(model), run(original))
    assert not result.fallbacks
    with pytest.raises(kernelarc.InputError, match="optimised already"):
        kernelarc.optimize_model(model, run)
    result.undo()
    assert not installed(model)

    monkeypatch.syspath_prepend(result.export(tmp_path / "fast_net").parent)
    package = importlib.import_module("fast_net")
    torch.testing.assert_close(run(package.apply(model)), run(original))
    assert len(installed(model)) == 6 and not package.fallbacks()
    with pytest.raises(ValueError, match="not the model that was optimised"):
        package.apply(Net(Slow()))


def test_layers_that_would_differ_only_at_other_sizes_are_not_identical(searches):
    class Windowed(Slow):
        def __init__(self, number, window):
            super().__init__()
            self.number = number
            self.window = window

        def forward(self, x):
            return super().forward(x) * (1 + (len(x) > self.window))

    model = Net(Windowed(0, 10), Windowed(1, 20), Windowed(2, 10)).eval()
    result = kernelarc.optimize_model(model, torch.no_grad()(lambda: model(torch.ones(3, 6) / 3)))
    assert result.spots[0].names == ["layers.0", "layers.2"]


def test_a_spot_that_spoils_or_slows_the_whole_is_undone(searches, monkeypatch):
    model = Net(Slow(), Slow()).eval()
    x = torch.randn(3, 6)
    search = model_api.search

    def spoiled(capture, *arguments):
        solution = (result := search(capture, *arguments)).kernel.plans.solution
        right = solution.run
        is_head = isinstance(capture.function.__self__, Head)
        solution.run = lambda *inputs: (time.sleep(0.1) or right(*inputs)) if is_head else right(*inputs) * 1.001
        return result

    monkeypatch.setattr(model_api, "search", spoiled)
    result = kernelarc.optimize_model(model, torch.no_grad()(lambda: model(x)))
    assert "output 0 is off as a whole" in result.spots[0].outcome and "x as fast" in result.spots[1].outcome
    assert not installed(model) and result.speedup == 1


def test_a_training_step_is_optimised_around_dropout_and_leaves_no_trace(searches):
    model, x = Net(*(nn.Sequential(Slow(), nn.Dropout(0.5), nn.BatchNorm1d(6)) for _ in range(2))), torch.randn(9, 6)
    original = copy.deepcopy(model)

    def step(model):
        (model(x) * x).sum().backward()

    result = kernelarc.optimize_model(model, step)
    assert "in parts, since the answer is random, since dropout is on in 1" in str(result)
    assert {"layers.0.0", "layers.1.0", "head"} <= set(installed(model)), str(result)
    assert all(problem.trains for problem, _ in searches)
    torch.testing.assert_close(model.state_dict(), original.state_dict())
    assert model.first.weight.grad is None
    for one in (model, original):
        torch.manual_seed(1), step(one)
    torch.testing.assert_close(*([p.grad for p in one.parameters()] for one in (model, original)), atol=1e-4, rtol=1e-3)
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


def test_the_example_that_generates(example, searches, monkeypatch):
    pretend_faster(monkeypatch)  # uncompiled plans gain nothing
    result, error = example("generate")
    assert result.spots[0].names == ["model.layers.0", "model.layers.1"] and len(result.spots[0].kernels) == 2
    assert [one.span for one in searches[0][0].workloads if one.timed] == [{}, {"size_0": (7, 17)}]
    assert error < 1e-5 and not result.fallbacks


@pytest.mark.parametrize("use", ["a static cache", "checkpoints"])
def test_a_llama_s_layers_are_optimised_with(use, example, searches, monkeypatch):
    pretend_faster(monkeypatch)
    model = importlib.import_module("common").Setting("", ["--tiny"]).model()
    ids = torch.randint(3, 90, (2, 5))
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}

    def run():
        if model.training:
            return model(ids, labels=ids).loss.backward()
        return model.generate(ids, cache_implementation="static", disable_compile=True, **options).logits

    if use == "checkpoints":
        model.train().gradient_checkpointing_enable()
    result = kernelarc.optimize_model(model, run)
    run()
    assert len(result.spots[0].kernels) == 2 and not result.spots[0].kernels[0].fallbacks, str(result)


def test_the_example_that_trains(example, searches):
    result, losses, gap = example("train")
    assert "differentiable(" in result.source.files["solution.py"] and not result.kernel.fallbacks
    assert losses[-1] < 0.99 * losses[0] and gap < 1e-4


def test_the_example_on_lengths(example, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # a minute of it
    with torch.compiler.set_stance("force_eager"):
        result, error = example("lengths", "--candidates", "2")
    assert result.candidates == 2 and error < 1e-5
