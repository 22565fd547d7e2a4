"""Without a GPU, the kernel runs in Triton's interpreter."""

import random
import subprocess
import sys

import pytest
import torch

from kernelarc.agents.default_plan import untuned_recipe
from kernelarc.agents.strategy import built_in_strategies
from kernelarc.kernels.attention import short
from tests.cli.test_cli import COMPILING
from tests.compiler.test_moves import assert_equivalent
from tests.families.test_hopper_moves import WHERE
from tests.support.helpers import problem, space_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float16, torch.bfloat16] if DEVICE == "cuda" else [torch.float16]  # the interpreter has no BF16
MASKS = ("none", "keys", "bias", "turned", "hidden rows")
ATTEND = "F.scaled_dot_product_attention"


def mask_of(kind, batch, heads, queries, keys):
    if kind == "keys":
        return torch.where(torch.rand(batch, 1, 1, keys) < 0.7, 0.0, -1e4).index_fill(3, torch.tensor(keys - 1), 0)
    if kind == "turned":
        return torch.randn(keys, queries, heads).permute(2, 1, 0)
    if kind == "hidden rows":  # and rows whose first blocks are hidden
        return torch.where(torch.arange(keys) >= torch.randint(2 * keys, (queries, 1)), 0.0, -torch.inf)
    return torch.randn(batch, heads, queries, keys)


@pytest.mark.parametrize("seed", range(10))
def test_random_sizes_and_masks_give_the_written_out_result(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice(DTYPES)
    queries = rng.choice([9, 49, 130])
    keys = rng.choice([1, 49, 64, 197, 128])
    size = rng.choice([8, 32, 40, 64])
    group = rng.choice([1, 2])
    query = torch.randn(2, queries, 2, size, device=DEVICE, dtype=dtype).transpose(1, 2)
    key, value = torch.randn(2, keys, 2, 2 // group, size, device=DEVICE, dtype=dtype).permute(2, 0, 3, 1, 4)
    kind = MASKS[seed % len(MASKS)]
    mask = None if kind == "none" else mask_of(kind, 2, 2, queries, keys).to(DEVICE, dtype)
    config = short.Config(rng.choice([32, 64, 128]), rng.choice([32, 64, 128]))
    found = short.attention(query, key, value, mask, scale=0.2, config=config)
    scores = query.double() @ key.double().repeat_interleave(group, 1).mT * 0.2 + (0 if mask is None else mask)
    expected = scores.softmax(-1).nan_to_num(0) @ value.double().repeat_interleave(group, 1)
    torch.testing.assert_close(found.double(), expected, atol=4 * torch.finfo(dtype).eps, rtol=torch.finfo(dtype).eps)


def test_it_compiles_for_hopper_with_and_without_a_mask():
    script = """
import torch
from kernelarc.device.offline_triton import compile_only, refills_a_tile_in_use
from kernelarc.kernels.attention import short
x = torch.empty(1, 1, 80, 32, dtype=torch.bfloat16)
with compile_only(90) as kernels:
    for mask in (None, x[..., :1]):
        short.attention(x, x, x, mask, scale=1.0, config=short.Config())
print(["wgmma" in kernel.asm["ptx"] and not refills_a_tile_in_use(kernel) for kernel in kernels])
"""
    finished = subprocess.run([sys.executable, "-c", script], env=COMPILING, capture_output=True, text=True)
    assert finished.stdout == "[True, True]\n", finished.stderr


def space_for(body, keys=20):
    inputs = {"q": [2, 2, 10, 16], "k": [2, 2, keys, 16], "v": [2, 2, keys, 16], "m": [2, 10, keys]}
    return space_of(problem(f"def run(q, k, v, m):\n    return {body}", inputs, dtype="float16"), *WHERE)


@pytest.mark.parametrize("body", [f"{ATTEND}(q, k, v, m, scale=0.3)", f"{ATTEND}(q, k, v).transpose(1, 2).flatten(2)"])
def test_a_model_s_call_gets_the_kernel(body, tmp_path):
    reference, space = space_for(body)
    assert_equivalent(reference, space, {"short_attention": space.priors["short_attention"][0]}, tmp_path, "float16")


@pytest.mark.parametrize(
    ("body", "keys"),
    [
        (f"{ATTEND}(q, k, v)", 209),
        (f"{ATTEND}(q, k, v, is_causal=True)", 20),
        (f"{ATTEND}(q, k, v[..., :8])", 20),
        (f"{ATTEND}(q, k[:1], v[:1])", 20),
    ],
)
def test_other_calls_stay_with_the_library(body, keys):
    assert "short_attention" not in space_for(body, keys)[1].knobs


def test_a_campaign_s_default_plan_has_it_under_a_boolean_mask(tmp_path):
    """Or a search would end with a slower plan than the backend's own."""
    reference, space = space_for(f"{ATTEND}(q, k, v, m > -1)")
    [default] = [strategy for strategy in built_in_strategies() if strategy.name == "default"]
    assert {"plain_attention", "short_attention"} <= untuned_recipe(default, space).keys()
    alone = {"short_attention": space.priors["short_attention"][0]}
    assert not space.is_valid(alone)
    assert_equivalent(reference, space, space.with_needs(alone), tmp_path, "float16")
