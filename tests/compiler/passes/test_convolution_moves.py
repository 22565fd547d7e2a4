import random

import pytest
import torch

from kernelarc.agents.default_plan import DefaultAgent
from kernelarc.agents.space import Space
from kernelarc.agents.strategy import built_in_strategies
from kernelarc.device.target import described_target
from kernelarc.guard.survey import take_survey
from kernelarc.store.kernel_table import KernelTable
from tests.compiler.test_moves import assert_equivalent, valid_openings
from tests.support.helpers import problem, space_of

FORMS = ("direct_convolution", "patch_product", "channels_last")


def space_for(body, inputs, device):
    """In float64 on a GPU, where FP32 convolutions round to TF32."""
    dtype = "float32" if device.type == "cpu" else "float64"
    return space_of(problem(f"def run({', '.join(inputs)}):\n    {body}", inputs, dtype=dtype), device)


def assert_forms_agree(body, inputs, expected, device, folder):
    reference, space = space_for(body, inputs, device)
    assert set(FORMS).intersection(space.knobs) == expected
    recipes = list(valid_openings(space, expected))
    joined = {move: space.priors[move][-1] for move in expected}
    for recipe in [*recipes, *filter(space.is_valid, [joined] if joined else [])]:
        assert_equivalent(reference, space, recipe, folder)


@pytest.mark.parametrize("seed", range(9))
def test_random_transposed_convolutions(seed, device, tmp_path):
    rng = random.Random(seed)
    axes = 1 + seed % 3
    window, stride = ([rng.randint(1, most) for _ in range(axes)] for most in (5, 3))
    padding = [rng.randint(0, 3) for _ in window]
    extra = [rng.randrange(step) for step in stride]
    inputs = {"x": [2, 3, *(rng.randint(7, 9) for _ in window)], "w": [3, 2, *window], "b": [2]}
    body = f"return F.conv_transpose{axes}d(x, w, {rng.choice(['b', 'None'])}, {stride}, {padding}, {extra}) * b[0]"
    assert_forms_agree(body, inputs, {"direct_convolution", *(["channels_last"] if axes > 1 else [])}, device, tmp_path)


@pytest.mark.parametrize(
    ("body", "weight", "expected"),
    [
        ("return F.conv2d(x, w, b, (4, 3)).flatten(2).mT", [4, 6, 4, 3], {"patch_product", "channels_last"}),
        ("return F.conv2d(x, w, padding='same') + b[0]", [4, 6, 1, 1], {"patch_product", "channels_last"}),
        ("return F.conv1d(x[:, :, 0], w, b, 2)", [4, 6, 2], {"patch_product"}),
        ("return F.conv2d(x, w, b, padding='same', dilation=2)", [4, 6, 3, 2], {"channels_last"}),
        ("return F.conv2d(x, w, b, 2, 1)", [4, 6, 2, 2], {"channels_last"}),  # padded patches
        ("return F.conv2d(x, w, b, 2, groups=2)", [4, 3, 2, 2], {"channels_last"}),
        ("return F.conv_transpose2d(x, w, b, 2, groups=2)", [6, 2, 3, 3], {"channels_last"}),
        ("return F.conv_transpose2d(x, w, b, 2, dilation=2)", [6, 4, 3, 3], {"channels_last"}),
        ("y = F.conv2d(x, w, b); y.view(-1)[::7] = 0; return y", [4, 6, 3, 3], {"channels_last"}),
        ("return F.conv2d(x[0], w, b)", [4, 6, 1, 1], set()),  # no batch
        ("return F.conv2d(x, w, b, padding='same')", [4, 6, 2, 2], set()),  # more padding on one side
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_each_form_takes_only_what_it_computes(body, weight, expected, device, tmp_path):
    assert_forms_agree(body, {"x": [2, 6, 9, 11], "w": weight, "b": [4]}, expected, device, tmp_path)


@pytest.mark.parametrize("body", ["F.conv2d(x, w, b, 2, 1)", "F.conv_transpose2d(x, w, None, 2, 1, 1, dilation=2)"])
def test_a_searched_convolution_leaves_torch_s_switches_alone(body, device, tmp_path):
    inputs = {"x": [2, 6, 9, 11], "w": [6, 6, 3, 2], "b": [6]}
    target = None if device.index == 0 else described_target(90)
    reference, space = space_of(
        problem(f"def run(x, w, b):\n    return {body}", inputs, dtype="float64"), device, target
    )
    for beside in ({}, {"channels_last": space.priors["channels_last"][0]}):
        recipe = beside | {"cudnn_search": {}}
        assert "cudnn.searched(" in space.render(recipe).files["solution.py"]
        assert_equivalent(reference, space, recipe, tmp_path)
    assert not (torch.backends.cudnn.benchmark or torch.backends.cudnn.deterministic)


def test_a_deterministic_search_times_none_of_cudnn_s_kernels():
    reference, _ = space_for("return F.conv1d(x, w)", {"x": [1, 2, 9], "w": [2, 2, 3]}, torch.device("cpu"))
    survey = take_survey(reference)
    given = reference.problem, reference.function, survey.shapes, survey.gated, described_target(90)
    assert ["cudnn_search" in Space(*given, deterministic=on).knobs for on in (False, True)] == [True, False]


def test_the_forms_under_inductor_are_tried_right_after_the_default_plan():
    body = "return F.conv_transpose3d(x, w, stride=2).relu()"
    inputs = {"x": [2, 3, 4, 4, 4], "w": [3, 2, 3, 3, 3]}
    _, space = space_for(body, inputs, torch.device("cpu"))
    [strategy] = [strategy for strategy in built_in_strategies() if strategy.name == "default"]
    agent = DefaultAgent(strategy, space, 0, KernelTable("none"))
    ideas = [set(idea.recipe) for idea in agent._openings(agent.first_line(), 0)]
    assert ideas == [{"inductor"}, {"direct_convolution", "channels_last", "inductor"}]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")
def test_patches_get_the_moves_of_a_product(tmp_path):
    patches = problem(
        "def run(x, w, b):\n    return F.conv2d(x, w, b, 4)", {"x": [2, 3, 16, 16], "w": [32, 3, 4, 4], "b": [32]}
    )
    reference, space = space_of(patches, torch.device("cpu"), described_target(90))
    recipe = space.with_needs({"split_fp32": space.priors["split_fp32"][1]})
    assert list(recipe) == ["patch_product", "split_fp32"] and space.is_valid(recipe)
    assert_equivalent(reference, space, recipe, tmp_path)
