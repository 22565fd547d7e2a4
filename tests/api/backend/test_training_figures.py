"""Tiny versions of benchmarks/training.py: models of Transformers, PEFT and the Trainer."""

import importlib
import io
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("error:KernelArc runs")


@pytest.fixture
def training(fresh, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    monkeypatch.setattr("sys.stdin", io.StringIO())  # every turn is ours
    benchmark = importlib.import_module("training")
    monkeypatch.setattr(benchmark, "ROUNDS", 1)
    with torch.enable_grad():
        yield benchmark


def measure(training, name, label):
    return training.measure(name, label, training.read_options(["--tiny", "--device", "cpu", "--steps", "30"]))


@pytest.mark.parametrize("name", ["llama-accuracy", "gpt2-accuracy"])
def test_gradients_are_as_accurate_as_eager_s_and_the_loss_follows(name, training, inductor, capsys):
    ours = measure(training, name, "kernelarc")
    ratios, gap = training.beside_eager(ours, measure(training, name, "eager"))
    assert max(ratios) < 1.25 and gap < 0.01
    assert min(ours["losses"][-5:]) < ours["losses"][0] - 0.3
    assert ours["eager calls"] == 0
    assert "cross-entropy are fused" in capsys.readouterr().err


def test_the_trainer_takes_the_backend_s_name_and_lora_is_one_graph(training, inductor, capsys):
    from accelerate.state import AcceleratorState
    from accelerate.utils import DynamoBackend

    try:
        assert measure(training, "qwen-lora", "kernelarc")["eager calls"] == 0
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    said = capsys.readouterr().err
    assert "1 graph, 0 eager calls" in said
    assert "Inductor, 6 calls" in said
    assert "cross-entropy are fused" in said
    assert "UNHEARD-OF" not in DynamoBackend


def test_a_model_with_batch_norms_never_runs_eagerly(training, inductor):
    assert measure(training, "resnet", "kernelarc")["eager calls"] == 0
