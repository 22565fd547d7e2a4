"""What the FP32 convolution kernels are given. Without a Hopper GPU, their calls go to PyTorch."""

import pytest
import torch

from tests.compiler.test_moves import assert_equivalent
from tests.families.test_hopper_convolution import CONV, DEPTHWISE, norm, plan_of, space_for
from tests.families.test_hopper_moves import pytestmark  # noqa: F401

RECIPE = {"fp32_convolution": {"tile": 0}}
LINE = "x.flatten(2)"
ROUNDED = "float16" if torch.cuda.is_available() else "float32"  # TF32 has FP16's digits


@pytest.mark.parametrize(
    ("result", "kernel", "left"),
    [
        (f"({norm(CONV)} + x).relu()", "halo", ""),
        (f"F.max_pool2d({CONV}.relu(), kernel_size=2, stride=2)", "halo", ""),
        ("F.avg_pool2d(F.conv2d(F.pad(x, (0, 1, 0, 1)), p, u), (2, 2))", "halo", ""),
        (f"F.gelu(F.conv1d({LINE}, w[..., 0], u, stride=2)).permute(0, 2, 1)", "halo", ""),
        (f"F.conv_transpose1d({LINE}, w.flatten(2), stride=3, padding=2, output_padding=1)", "halo", ""),
        (f"F.silu({DEPTHWISE}).permute(0, 2, 3, 1)", "direct", ""),
        (f"F.silu(F.conv1d({LINE}, d[..., 0], u, padding=2, groups=16)[..., :90])", "direct", ""),
        (f"F.silu(F.conv1d({LINE}, d[..., 0], padding=3, dilation=2, groups=16)[:, :, :-2])", "direct", ""),
        (f"F.silu(F.conv1d({LINE}, d[..., 0], padding=2, groups=16)[..., 1:90])", "direct", "silu("),
        (f"F.silu(F.conv1d({LINE}, d[..., 0], padding=2, groups=16)[..., :80])", "direct", "silu("),
        ("F.max_pool2d(F.conv2d(x[:, :3], w[:, :3]), 2)", "direct", "pool2d("),
        (f"F.max_pool2d({CONV}, 2, ceil_mode=True)", "halo", "pool2d("),
        (f"F.max_pool2d({CONV}, 2, stride=1)", "halo", "pool2d("),
        (f"F.avg_pool2d({CONV}.transpose(1, 2), 2)", "halo", "pool2d("),
    ],
)
def test_a_kernel_takes_the_steps_that_it_computes_and_leaves_the_others(result, kernel, left, tmp_path):
    reference, space = space_for(f"return {result}", "float32")
    plan = plan_of(space, RECIPE)
    assert plan.count(f".{kernel}_convolution(") == 1
    steps = ("batch_norm", "pool2d(", "pool2d.default(", "pad", "relu(", "silu(", "gelu(")
    assert [step.replace(".default", "") for step in steps if step in plan] == ([left] if left else [])
    assert_equivalent(reference, space, RECIPE, tmp_path, ROUNDED)


@pytest.mark.parametrize(
    "result", ["F.conv2d(x, w[:, :8], groups=2)", f"F.conv_transpose1d({LINE}, w[..., 0], stride=2)"]
)
def test_what_no_kernel_supports_stays_with_the_library(result):
    assert "fp32_convolution" not in space_for(f"return {result}", "float32")[1].knobs


def test_without_tf32_only_the_short_sums_get_a_kernel():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        plan = plan_of(space_for(f"return {CONV}, {DEPTHWISE}", "float32")[1], RECIPE)
    assert "halo_convolution" not in plan
    assert "direct_convolution" in plan


def test_a_chain_has_its_channels_last_between_its_layers_and_copies_no_image(tmp_path):
    body = "y = F.conv2d(x[:, :3], w[:, :3] / 4).relu(); y = F.conv2d(y, w).relu(); return F.conv2d(y, p)"
    reference, space = space_for(body, "float32")
    calls = [node for node in space.rewritten(RECIPE)[0].nodes if node.name.startswith(("halo", "direct"))]
    assert [call.args[5] for call in calls] == [True, True, False]
    assert_equivalent(reference, space, RECIPE, tmp_path, ROUNDED)
