"""Each attention move gives the reference's value wherever that is finite, on values that no generator draws."""

import random

import pytest
import torch

from kernelarc.compiler.passes import scored_calls
from kernelarc.device.target import described_target
from tests.support.helpers import load, problem, space_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
HAS_GPU = torch.cuda.is_available()
CPU = torch.device("cpu")
PRELUDE = """
def run(q, k, v, keep, added):
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    lowest = torch.finfo(q.dtype).min
    s = q @ k.mT
"""
SCORES = {
    "no mask": "s / 4",
    "fill": "(s * 0.25).masked_fill(~keep, -1e4)",
    "lowest fill": "torch.where(keep, s / 4, lowest)",
    "infinite fill": "(s / 4).masked_fill(keep == 0, -torch.inf)",
    "fill before the scale": "s.float().masked_fill(~keep, -1e9) / 4",
    "added": "s / 4 + added",
    "added in FP32": "added.float() + s / 4",
    "added before the scale": "(s + added) / 4",
    "added, then filled": "(s / 4 + added).masked_fill(~keep, -1e4)",
    "filled, then added": "torch.where(~keep, -1e4, s / 4) + added",
    "two fills": "(s / 4).masked_fill(future, -torch.inf).masked_fill(~keep, -1e4)",
    "causal": "(s / 4).masked_fill(future, -torch.inf)",
    "causal fill": "(s / 4).masked_fill(future, -1e4)",
    "lowest causal fill": "(s / 4).masked_fill(future, lowest)",
    "causal, added": "s / 4 + future.to(q.dtype) * -1e4",
    "capped, filled": "((s / 16).tanh() * 4).masked_fill(~keep, -1e4)",
    "capped, added": "(s / 16).tanh() * 4 + added",
    "capped, both": "((s / 16).tanh() * 4 + added).masked_fill(future, -1e4)",
}
KINDS = ["ordinary", "hidden rows", "hidden NaN", "hidden infinity", "outweighed", "huge", "aliased"]


@pytest.fixture(autouse=True)
def spans_at_any_size(monkeypatch):
    monkeypatch.setattr(scored_calls, "_FEW_KEYS", 1)


def space_for(scores, dtype, device, target, length, size=16):
    text = f"{PRELUDE}    return ({scores}).softmax(-1, dtype=torch.float32).to(v.dtype) @ v"
    inputs = {name: [2, 1, length, size] for name in "qkv"}
    inputs |= {"keep": ([2, 1, length, length], "bool"), "added": [2, 1, length, length]}
    return space_of(problem(text, inputs, dtype=dtype), device, target)


def draw(kind, seed, dtype, length, size=16):
    """Scores are exact in each type, so that a reference's own rounding leaves little room."""
    rng = random.Random(f"{kind} {seed}")
    torch.manual_seed(rng.randrange(1 << 30))
    q, k = torch.randint(-1, 2, (2, 2, 1, length, size)).float()
    v = torch.randn(2, 1, length, size)
    keep = (torch.rand(2, 1, length, length) < 0.8).tril() | torch.eye(length, dtype=torch.bool)
    cut = length - rng.randrange(1, 6)
    if kind != "ordinary":
        keep[1, :, :, cut:] = False
    if kind in ("hidden rows", "hidden NaN"):
        keep[1, :, cut:] = False
        keep[0, :, :, :3] = False
    if kind == "hidden NaN":
        k[1, :, cut:, rng.randrange(size)] = torch.nan
        q[1, :, -1] = torch.nan
    if kind == "hidden infinity":
        k[1, :, cut:, 0] = torch.inf
        k[0, :, 0, 0] = -torch.inf  # the only key that the first query sees
        q[0, :, :, 0] = 1
    if kind == "outweighed":  # by the last key, which most queries do not see, or by the fill
        q[..., 0] = 256
        q[..., 1:] = 0
        k[0, ..., 0] = -192
        k[1, :, -1, 0] = 240
    if kind == "huge":
        q, k = (x * (32 if dtype == torch.float16 else 3 << 14) for x in (q, k))
    fill = -1e4 if kind == "outweighed" else rng.choice([torch.finfo(dtype).min, max(-1e9, torch.finfo(dtype).min)])
    q, k, v, added = (x.to(dtype) for x in (q, k, v, torch.where(keep, 0, fill)))
    return [q, q, q, keep, added] if kind == "aliased" else [q, k, v, keep, added]


def assert_exact(move, scores, dtype, device, target, length, folder, knobs=None, size=16, seeds=1):
    reference, space = space_for(SCORES[scores], dtype, device, target, length, size)
    module = load(space.render({move: space.priors[move][0] | (knobs or {})}), folder)
    tolerance = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}[dtype]
    for kind in KINDS:
        for seed in range(seeds):
            inputs = [x.to(device) for x in draw(kind, seed, getattr(torch, dtype), length, size)]
            expected = reference.function(*inputs)
            is_finite = expected.isfinite()
            found = module.plan_0(*inputs)
            assert is_finite.any()
            torch.testing.assert_close(
                found[is_finite], expected[is_finite], atol=tolerance, rtol=tolerance, msg=f"{kind}: {{}}".format
            )


UNCAPPED = [name for name in SCORES if not name.startswith("capped")]
MASKED = [name for name in SCORES if "causal" not in name and name != "no mask"]


@pytest.mark.parametrize("scores", UNCAPPED)
@pytest.mark.parametrize(("move", "knobs"), [("sdpa", {}), ("blocked_attention", {"block": 16})])
def test_on_a_cpu(move, knobs, scores, tmp_path):
    dtype = random.Random(move + scores).choice(["float32", "bfloat16", "float16"])
    assert_exact(move, scores, dtype, CPU, None, 37, tmp_path, knobs, seeds=2)


@pytest.mark.skipif(HAS_GPU, reason="with a GPU, the kernels run on it")
@pytest.mark.parametrize(
    ("move", "scores", "dtype"),
    [
        ("sdpa", "filled, then added", "float32"),
        ("scored_attention", "fill before the scale", "float32"),
        ("scored_attention", "added", "float32"),
        ("scored_attention", "causal fill", "float32"),
        ("masked_attention", "fill", "float16"),
        ("masked_attention", "added", "bfloat16"),
        ("masked_attention", "capped, both", "bfloat16"),
    ],
)
def test_in_the_interpreter(move, scores, dtype, kernel_device, tmp_path):
    length = 70 if move == "masked_attention" else 20
    assert_exact(move, scores, dtype, CPU, described_target(90), length, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("scores", UNCAPPED)
@pytest.mark.parametrize(
    ("dtype", "backend"),
    [("float32", "default"), ("float16", "default"), ("bfloat16", "default"), ("bfloat16", "efficient")],
)
def test_sdpa_on_a_gpu(dtype, backend, scores, tmp_path):
    assert_exact("sdpa", scores, dtype, torch.device("cuda:0"), None, 200, tmp_path, {"backend": backend}, 64, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("scores", ["no mask", "causal", "causal fill"])
@pytest.mark.parametrize("backend", ["cudnn", "flash"])
def test_each_causal_backend_on_a_gpu(backend, scores, tmp_path):
    assert_exact("sdpa", scores, "bfloat16", torch.device("cuda:0"), None, 200, tmp_path, {"backend": backend}, 64, 3)


@pytest.mark.gpu
@pytest.mark.skipif(HAS_GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU")
@pytest.mark.parametrize("scores", MASKED)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_masked_attention_on_a_gpu(dtype, scores, tmp_path):
    assert_exact("masked_attention", scores, dtype, torch.device("cuda:0"), None, 200, tmp_path, size=64, seeds=3)


@pytest.mark.gpu
@pytest.mark.parametrize("scores", SCORES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_scored_attention_on_a_gpu(dtype, scores, tmp_path):
    knobs = {"takes": "all"}
    assert_exact("scored_attention", scores, dtype, torch.device("cuda:0"), None, 200, tmp_path, knobs, 64, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("scores", ["causal", "lowest fill", "added", "capped, both"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_flex_attention_on_a_gpu(dtype, scores, tmp_path):
    knobs = {"takes": "all", "kernel": "flex"}
    assert_exact("scored_attention", scores, dtype, torch.device("cuda:0"), None, 200, tmp_path, knobs, 64, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["best", "triton", "flex"])
def test_a_mask_swallows_scores_in_16_bits(kernel, tmp_path):
    reference, space = space_for(SCORES["added"], "bfloat16", torch.device("cuda:0"), None, 200, 64)
    knobs = space.priors["scored_attention"][0] | {"takes": "all", "kernel": kernel}
    plan = load(space.render({"scored_attention": knobs}), tmp_path).plan_0
    inputs = [x.cuda() for x in draw("ordinary", 0, torch.bfloat16, 200, 64)]
    inputs[-1].fill_(-1e4)
    torch.testing.assert_close(plan(*inputs), reference.function(*inputs), atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    "body",
    [
        "return (s + added)[:, :, :0].softmax(-1) @ v",
        "return (q[..., :0] @ k[..., :0].mT + added).softmax(-1) @ v",
        "return (q @ k[:, :, :0].mT + added[..., :0]).softmax(-1) @ v[:, :, :0]",
        "return (s + added).softmax(-1) @ v[..., :0]",
        "return (s + added).softmax(-1).to(torch.float8_e4m3fn).to(v.dtype) @ v",
    ],
)
def test_empty_and_quantised_attention_is_left_alone(body):
    inputs = {name: [1, 1, 16, 16] for name in ("q", "k", "v", "keep", "added")}
    text = f"{PRELUDE}    {body.replace('return', 'return q,')}"
    _, space = space_of(problem(text, inputs, outputs=("q", "out"), dtype="float16"), CPU, described_target(90))
    assert space.programs[0].graph and not {"sdpa", "masked_attention", "scored_attention"} & set(space.knobs)
