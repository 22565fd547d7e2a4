import pytest
import torch

from kernelarc.agents import default_plan
from kernelarc.agents.strategy import built_in_strategies
from kernelarc.device.target import described_target
from tests.support.helpers import problem, space_of

LAYERS = (
    "def run(x, w):\n    for layer in range(12):\n        x = ((x @ w + x).cumsum(-1) + {}).softmax(-1)\n    return x"
)


@pytest.mark.parametrize(("addend", "is_compiled"), [("1", True), ("layer", False)])
def test_a_repeated_layer_counts_once_against_the_limit_on_compiling(addend, is_compiled, monkeypatch):
    monkeypatch.setattr(default_plan, "_MOST_COMPILED_NODES", 20)
    posed = problem(LAYERS.format(addend), {"x": [64, 64], "w": [64, 64]}, dtype="bfloat16")
    _, space = space_of(posed, torch.device("cpu"), described_target(90))
    [strategy] = [strategy for strategy in built_in_strategies() if strategy.name == "default"]
    recipe = default_plan.untuned_recipe(strategy, space)
    assert "hopper_gemm" in recipe
    assert ("inductor" in recipe) == is_compiled
