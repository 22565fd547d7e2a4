import pytest
import torch

from kernelarc.agents import default_plan
from kernelarc.agents.strategy import built_in_strategies
from kernelarc.device.target import described_target
from tests.support.helpers import problem, space_of

[DEFAULT] = [strategy for strategy in built_in_strategies() if strategy.name == "default"]
INPUTS = {"x": [64, 64], "w": [64, 64]}
LAYERS = (
    "def run(x, w):\n    for layer in range(12):\n        x = ((x @ w + x).cumsum(-1) + {}).softmax(-1)\n    return x"
)


@pytest.mark.parametrize(("addend", "is_compiled"), [("1", True), ("layer", False)])
def test_a_repeated_layer_counts_once_against_the_limit_on_compiling(addend, is_compiled, monkeypatch):
    monkeypatch.setattr(default_plan, "_MOST_COMPILED_NODES", 20)
    posed = problem(LAYERS.format(addend), INPUTS, dtype="bfloat16")
    _, space = space_of(posed, torch.device("cpu"), described_target(90))
    recipe = default_plan.untuned_recipe(DEFAULT, space)
    assert "hopper_gemm" in recipe
    assert ("inductor" in recipe) == is_compiled


@pytest.mark.parametrize(
    ("body", "counts_the_host", "expected"),
    [
        ("x @ w + x", True, {"cuda_graph"}),
        ("x @ w + x", False, set()),
        ("[(x + n).sin() @ w + x for n in range(3)]", False, {"cuda_graph", "branches"}),
        ("[(x + n).sin() @ w + x for n in range(30)]", False, {"cuda_graph"}),
    ],
)
def test_a_graph_is_for_many_launches_and_branches_for_a_short_program(body, counts_the_host, expected):
    reference = f"def run(x, w):\n    y = {body}\n    return y if hasattr(y, 'shape') else torch.cat(y)"
    posed = problem(f"import torch\n{reference}", INPUTS, dtype="bfloat16")
    _, space = space_of(posed, torch.device("cpu"), described_target(90))
    if not counts_the_host:
        space.ignore_the_host()
    assert default_plan.untuned_recipe(DEFAULT, space).keys() & {"cuda_graph", "branches"} == expected


@pytest.mark.parametrize(("body", "is_captured"), [("x.index_add(0, x[0].argsort() // 2, y)", False), ("x + y", True)])
def test_no_graph_is_made_that_would_copy_large_inputs_on_every_call(body, is_captured, monkeypatch):
    monkeypatch.setattr(default_plan, "_MOST_COPIED_BYTES", 1000)
    posed = problem(f"def run(x, w):\n    y = x @ w\n    return {body}", INPUTS)
    _, space = space_of(posed, torch.device("cpu"), described_target(90))
    assert ("cuda_graph" in default_plan.untuned_recipe(DEFAULT, space)) == is_captured


@pytest.mark.parametrize(("narrow", "is_quantised"), [("float8_e4m3fn", True), ("bfloat16", False)])
def test_an_fp8_product_needs_no_search(narrow, is_quantised):
    reference = f"""import torch
def rounded(x):
    scale = x.float().abs().amax(-1, keepdim=True) / 448
    return (x.float() / scale).to(torch.{narrow}).float() * scale
def run(x, w):
    return (rounded(x) @ rounded(w).T).bfloat16()
"""
    _, space = space_of(problem(reference, INPUTS, dtype="bfloat16"), torch.device("cpu"), described_target(90))
    assert ("quantised_gemm" in default_plan.untuned_recipe(DEFAULT, space)) == is_quantised
