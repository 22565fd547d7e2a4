"""What the 16-bit convolution kernels are given. Without a Hopper GPU, their calls go to PyTorch."""

import random
import re

import pytest
import torch
from torch import nn

from kernelarc.agents.site_search import PLAIN, SiteSearch
from kernelarc.api.backend import planning
from kernelarc.capture.graph import DynamoGraph, GraphCall
from kernelarc.compiler.sites import choice_text
from kernelarc.device.target import described_target
from kernelarc.guard.runner import sites
from tests.compiler.test_moves import assert_equivalent
from tests.families.test_hopper_moves import WHERE, pytestmark  # noqa: F401
from tests.support.helpers import load, problem, space_of

INPUTS = {"x": [2, 16, 9, 10], "w": [16, 16, 3, 3], "d": [16, 1, 3, 3], "p": [16, 16, 1, 1], "u": [16], "v": [16]}
RECIPE = {"hopper_convolution": {"tile": 0}}
CONV = "F.conv2d(x, w, padding=1)"
DEPTHWISE = "F.conv2d(x, d, u, padding=1, groups=16)"


def norm(of):
    return f"F.batch_norm({of}, u, variance, v, u)"


def space_for(body, dtype="float16"):
    source = f"def run({', '.join(INPUTS)}):\n    variance = v * v + 1; x = x / 8; {body}"
    return space_of(problem(source, INPUTS, dtype=dtype), *WHERE)


def plan_of(space, recipe):
    return space.render(recipe).files["solution.py"].partition("def plan_0")[2].partition("PLANS")[0]


@pytest.mark.parametrize(
    ("result", "left"),
    [
        (f"({norm(CONV)} + x).relu()", ""),
        (f"x + F.silu({norm(CONV)})", ""),
        (f"F.relu6({norm('F.conv2d(F.pad(x, (0, 1, 0, 1)), w, u, stride=2)')})", ""),
        (f"F.relu({CONV} * u[:, None, None] + v.view(1, -1, 1, 1))", ""),
        (f"F.hardswish({norm(DEPTHWISE)})", ""),
        (f"F.layer_norm({DEPTHWISE}.permute(0, 2, 3, 1), [16], u, v)", ""),
        ("F.gelu(F.conv1d(x.flatten(2), w[..., 0], u, stride=2, dilation=3))", ""),
        ("F.conv2d(x[:, :3], w[:, :3], stride=3).permute(0, 2, 3, 1).relu()", ""),
        (f"F.layer_norm({DEPTHWISE}.permute(0, 3, 2, 1), [16], u, v)", "layer_norm"),
        (norm(f"{CONV}.relu()"), "batch_norm"),
        (f"F.batch_norm({CONV}, None, None, u, v, training=True)", "batch_norm"),
        (f"{CONV} + u[:10]", " + "),
        (f"torch.add({CONV}, x, alpha=2)", "alpha"),
        ("F.conv2d(F.pad(x, (1, 1, 1, 1), value=1.0), w)", "pad"),
        ("F.conv2d(F.pad(x, (1, 1, 1, 1), mode='reflect'), w)", "pad"),
    ],
)
def test_a_kernel_takes_the_steps_that_it_computes_and_leaves_the_others(result, left, tmp_path):
    reference, space = space_for(f"return {result}")
    plan = plan_of(space, RECIPE).replace("v * v", "").replace(" + 1", "")
    assert plan.count(".convolution(") == 1
    steps = ("batch_norm", "layer_norm", " + ", "alpha", "pad", "relu(", "silu(", "gelu(", "sigmoid(", "hardswish(")
    assert [step for step in steps if step in plan] == ([left] if left else [])
    assert_equivalent(reference, space, RECIPE, tmp_path, "float16")


@pytest.mark.parametrize(
    "result",
    [
        "F.conv2d(x, w[:, :8], groups=2)",
        "F.conv2d(x, w[:5])",
        "F.conv_transpose2d(x, w)",
        "F.conv2d(x.float(), w.float())",
        "F.conv2d(x, p, stride=9)",
        "F.conv2d(x.mean((2, 3), keepdim=True), p)",
    ],
)
def test_what_no_kernel_supports_stays_with_the_library(result):
    assert "hopper_convolution" not in space_for(f"return {result}")[1].knobs


def test_a_network_keeps_its_channels_last_and_lays_out_its_weights_once():
    first = f"x = F.max_pool2d({norm(CONV)}.relu(), 3, 1, 1)"
    _, space = space_for(f"{first}; y = {DEPTHWISE}; return F.conv2d(y, p) + F.conv2d(x, w, padding=1)")
    plan = plan_of(space, RECIPE)
    assert "laid_out([w, d], ['dense', 'depthwise'], torch.float16)" in plan
    assert plan.count("permute(0, 2, 3, 1).contiguous()") == 2  # of the input, and of the pool


STEPS = (
    "F.conv2d({a}, w, padding=1)",
    "F.conv2d({a}, p, u)",
    "F.conv2d({a}, d, padding=2, dilation=2, groups=16)",
    "F.batch_norm({a}, u, variance, v, u)",
    "{a} + {b}",
    "{a}.relu()",
    "{a} * {a}.sigmoid()",
    "{a} + u.view(-1, 1, 1)",
)


@pytest.mark.parametrize("seed", range(3))
def test_random_networks_keep_their_results_with_any_kernel_on_each_site(seed, tmp_path):
    rng = random.Random(seed)
    lines = [f"w = w / 12; p = p / 4; d = d / 3; y0 = x; y1 = {CONV}"]
    for count in range(2, 12):
        a, b = (f"y{max(0, count - rng.choice([1, 1, 1, 2, 3]))}" for _ in range(2))
        lines.append(f"y{count} = {rng.choice(STEPS).format(a=a, b=b)}")
    reference, space = space_for("; ".join([*lines, "return y11 + y1 + y6"]))
    kernels = [PLAIN, choice_text({"channels_last": {"pad_channels": False}}), choice_text(RECIPE)]
    choices = {site.key: rng.choice(kernels) for site, _ in space.sites({}, 0) if rng.random() < 0.7}
    assert_equivalent(reference, space, RECIPE | {"sites": choices}, tmp_path, "float16")


def test_a_convolution_with_its_epilogue_is_a_site_that_runs_alone(tmp_path):
    _, space = space_for(f"return ({norm(CONV)} + x).relu().cos()")
    [(site, program)] = space.sites({}, 0)
    assert site.label == "conv 3x3 of 2x16x9x10 to 16 float16, batch_norm, add, relu"
    assert site.flop == 2 * (2 * 9 * 10) * 16 * (16 * 9)
    assert site.operands[0].strides == (1440, 1, 160, 16)
    search = SiteSearch(site, program)
    assert "contiguous()\n" not in search.render(choice_text(RECIPE)).files["solution.py"].partition("return")[0]
    kernel, plain = (load(search.render(choice), tmp_path).plan_0 for choice in (choice_text(RECIPE), PLAIN))
    [error] = sites.compare(kernel, plain, site.operands, torch.device(WHERE[0]))["errors"]
    assert error < 2**-8


@pytest.mark.parametrize(
    ("varying", "kernels", "dtype", "autocast"),
    [([0], 4, "float16", False), ([0], 4, "float32", True), ([0], 3, "float32", False), ([0, 2], 0, "float16", False)],
)
def test_one_plan_has_the_kernels_for_any_number_of_samples(varying, kernels, dtype, autocast):
    calls = []

    def planning_backend(module, inputs):
        graph = DynamoGraph(module, inputs)
        return lambda *given: calls.append(GraphCall(graph, given, is_open=True)) or [x]

    stem = (nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2))
    rest = (nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 32, 3, groups=2), nn.Conv2d(32, 8, 1))
    x = torch.zeros(17, 3, 20, 22, dtype=getattr(torch, dtype))
    torch._dynamo.mark_dynamic(x, varying)
    layers = nn.Sequential(*stem, *rest).eval().to(x.dtype)
    with torch.no_grad(), torch.autocast("cpu", torch.float16, enabled=autocast):
        torch.compile(lambda x: layers(x), backend=planning_backend)(x)
    source = planning.default_plan(calls[0], described_target(90)).source
    assert len(re.findall(r"(e\.|launch\.\w+_)convolution\(", source.files[source.entry])) == kernels
    if kernels:
        assert "batch_norm" not in source.files[source.entry]
        holds = calls[0].signature.open.guard_test()
        fewest = 16 if dtype == "float32" and not autocast else 2  # a CPU's own FP32 convolution guards on 16
        assert all(holds([samples]) for samples in (fewest, fewest + 1, 32, 1000))
        assert not holds([1 << 20])


def test_under_autocast_one_launch_casts_all_weights_and_batch_norms_are_fused(tmp_path):
    body = f"y = {norm('F.conv2d(x, w / 1, u)')}.relu(); return F.conv2d(F.conv2d(y, p, v), d, groups=16) / 16"
    source = f"""def run({", ".join(INPUTS)}):
    variance = v * v + 1; x = x / 64
    with torch.autocast(x.device.type, torch.float16):
        {body}"""
    reference, space = space_of(problem(source, INPUTS), *WHERE)
    plan = plan_of(space, RECIPE)
    assert "laid_out([p, d], ['dense', 'depthwise'], torch.float16)" in plan
    assert "batch_norm" not in plan
    assert plan.count("torch.float16") == 3  # also of the input, and of the weight that is computed
    assert_equivalent(reference, space, RECIPE, tmp_path, "float16")


def attended(of):
    return f"h = {of}; return F.scaled_dot_product_attention(h, h, h)"


@pytest.mark.parametrize(("last", "copies"), [("F.linear(y.permute(0, 2, 3, 1), p[:, :, 0, 0])", 0), ("y", 1)])
def test_convolutions_before_attention_copy_only_what_that_reads(last, copies, tmp_path):
    body = f"y = F.conv2d(x[:, :3], w[:, :3] / 4).relu(); y = F.conv2d(F.conv2d(y, p / 4), p / 4) + y; {attended(last)}"
    reference, space = space_for(body)
    plan = plan_of(space, RECIPE).rpartition("return")[0]
    assert plan.count(".convolution(") == 3
    assert plan.count(".contiguous()") == copies
    assert_equivalent(reference, space, RECIPE, tmp_path, "float16")


@pytest.mark.parametrize(("scaled", "is_left"), [(f"({CONV} + x) / 1.0", False), (f"({CONV} + x) / 2.0", True)])
def test_a_scale_of_one_is_no_call(scaled, is_left, tmp_path):
    reference, space = space_for(f"return {scaled}")
    assert ("convolution /" in plan_of(space, RECIPE)) == is_left
    assert_equivalent(reference, space, RECIPE, tmp_path, "float16")


@pytest.mark.parametrize(
    ("call", "x", "w", "is_taken"),
    [
        ("conv2d(x, w, b, 32)", [2, 3, 64, 70], [16, 3, 32, 32], True),
        ("conv3d(x, w, b, (2, 4, 4))", [2, 3, 4, 8, 8], [16, 3, 2, 4, 4], True),
        ("conv1d(x, w, b, padding=16, groups=2)", [2, 32, 21], [32, 16, 32], True),
        ("conv1d(x, w, None, groups=3)", [1, 48, 50], [60, 16, 33], True),
        ("conv1d(x, w, None, stride=3, groups=3)", [1, 48, 50], [60, 16, 33], False),
        ("conv2d(x, w, b, 16)", [2, 3, 32, 32], [16, 3, 16, 16], False),
        ("conv2d(x, w, b, 16)", [2, 3, 64, 64], [16, 3, 32, 32], False),
        ("conv1d(x, w, b, padding=32, dilation=2, groups=2)", [2, 32, 21], [32, 16, 32], False),
        ("conv1d(x, w, b, padding=16, groups=32)", [2, 32, 21], [32, 1, 32], False),
    ],
)
def test_large_patches_and_long_grouped_windows_become_matmuls(call, x, w, is_taken, tmp_path):
    source = f"def run(x, w, b):\n    return F.gelu(F.{call.replace('(x,', '(x / 8,')})"
    reference, space = space_of(problem(source, {"x": x, "w": w, "b": w[:1]}, dtype="float16"), *WHERE)
    assert ("unfolded_product" in space.knobs) == is_taken
    if is_taken:
        assert "conv" not in plan_of(space, {"unfolded_product": {}})
        assert_equivalent(reference, space, {"unfolded_product": {}}, tmp_path, "float16")


def test_an_infinite_tap_that_meets_only_padding_counts_for_nothing(tmp_path):
    source = "def run(x, w):\n    return F.conv1d(x, w, padding=16, groups=2)"
    reference, space = space_of(problem(source, {"x": [1, 32, 9], "w": [32, 16, 32]}, dtype="float16"), *WHERE)
    x, w = reference.draw(reference.problem.workloads[0])
    expected = reference.function(x, w)
    w[:, :, 0] = torch.inf
    found = load(space.render({"unfolded_product": {}}), tmp_path).plan_0(x, w)
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=2e-3)
