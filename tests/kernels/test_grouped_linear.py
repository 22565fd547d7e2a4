import random

import pytest
import torch

from kernelarc.kernels.moe import expert_choice, grouped_hopper, grouped_linear, grouped_outer, plain
from kernelarc.kernels.moe.grouped_linear import Tiles

BF16 = torch.bfloat16
FP8 = torch.float8_e4m3fn


def draw(
    device,
    tokens=21,
    choices=2,
    experts=5,
    features=72,
    terms=96,
    dtype=BF16,
    stored=None,
    gated=False,
    transposed=False,
    scales=None,
    is_sorted=False,
    **options,
):
    """One expert is empty, one has many rows, and some rows name none."""
    torch.manual_seed(0)
    indices = torch.randint(-1, experts + 1, (tokens * choices,), device=device)
    indices[indices == 1] = 2

    def matrix():
        drawn = (torch.randn(experts, features, terms, device=device) * terms**-0.5).to(stored or dtype)
        return drawn.mT.contiguous().mT if transposed else drawn

    order, offsets = plain.sort(indices, experts)
    arguments = {"x": torch.randn(tokens, terms, device=device).to(dtype), "weights": matrix(), "offsets": offsets}
    sources = torch.randint(-tokens, tokens, indices.shape, device=device)
    arguments |= {"x": arguments["x"][sources]} if is_sorted else {"order": order, "sources": sources}
    if gated:
        arguments |= {"up": matrix(), "activation": "silu"}
    for name in ["scales", "up_scales"][: 1 + gated] if scales else ():
        arguments[name] = torch.rand(experts, *scales, device=device) + 0.5
    return arguments | options


def error(result, arguments):
    """The largest, in units of the result's rounding."""
    wide = {**arguments, "x": arguments["x"].double(), "widens": False}
    exact = plain.linear(**wide)
    assert result.dtype == (torch.float32 if arguments.get("widens") else arguments["x"].dtype)
    assert torch.equal(result.any(1), exact.any(1))
    scale = exact.abs() + exact.square().mean().sqrt()
    return ((result - exact).abs() / scale).max().item() / torch.finfo(result.dtype).eps


def limit(arguments):
    return 64 if arguments.get("widens") or arguments["x"].dtype == torch.float32 else 3


CASES = [
    {},
    {"gated": True},
    {"gated": True, "transposed": True, "dtype": torch.float16, "activation": "gelu_tanh"},
    {"is_sorted": True, "activation": "relu", "features": 50, "terms": 41},
    {"gated": True, "widens": True},
    {"dtype": torch.float32, "stored": BF16},
    {"dtype": torch.float32, "gated": True, "activation": "gelu"},
    {"stored": FP8, "scales": (3, 3), "gated": True},
    {"stored": FP8, "scales": (72, 1), "dtype": torch.float32},
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_kind_of_product_agrees_with_fp64(case, kernel_device):
    arguments = draw(kernel_device, **case)
    assert error(grouped_linear.linear(**arguments, kernel="triton"), arguments) < limit(arguments)


def test_the_library_s_call_agrees_too(device):
    arguments = draw(device, gated=True)
    assert error(grouped_linear.linear(**arguments, kernel="library"), arguments) < limit(arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES[:6], ids=str)
def test_the_hopper_kernel_at_every_width_of_tile(case):
    for tokens, experts in [(1, 70), (37, 3), (700, 33), (1500, 9), (2900, 40)]:
        sizes = {"tokens": tokens, "experts": experts, "features": 328, "terms": 200, "choices": 3}
        arguments = draw("cuda", **case | sizes)
        result = grouped_linear.linear(**arguments)
        assert error(result, arguments) < limit(arguments)
        assert torch.equal(result, grouped_linear.linear(**arguments))


@pytest.mark.parametrize("kernel", ["triton", pytest.param("hopper", marks=pytest.mark.gpu)])
def test_nan_in_an_idle_expert_or_a_dropped_row_is_never_read(kernel, kernel_device):
    arguments = draw(kernel_device, is_sorted=True)
    expected = grouped_linear.linear(**arguments, kernel=kernel)
    arguments["weights"][1] = torch.nan
    arguments["x"][arguments["offsets"][-1] :] = torch.nan
    assert torch.equal(grouped_linear.linear(**arguments, kernel=kernel), expected)


@pytest.mark.parametrize("kernel", ["triton", pytest.param("hopper", marks=pytest.mark.gpu)])
def test_offsets_beyond_the_rows_are_cut(kernel, kernel_device):
    arguments = draw(kernel_device, is_sorted=True)
    arguments["offsets"] = torch.tensor([-3, 0, 7, 1000, 1 << 30], device=kernel_device)
    assert error(grouped_linear.linear(**arguments, kernel=kernel), arguments) < limit(arguments)


@pytest.mark.parametrize(("pairs", "experts"), [(1, 1), (31, 64), (100, 7), (1100, 31)])
def test_the_sort_is_stable_and_puts_rows_without_an_expert_last(pairs, experts, kernel_device):
    rng = random.Random(pairs)
    choices = [*range(-1, experts + 2), 1 << 32]
    indices = torch.tensor([rng.choice(choices) for _ in range(pairs)], device=kernel_device)
    torch.testing.assert_close(grouped_linear.sort(indices, experts), plain.sort(indices, experts))


def test_the_hopper_kernel_builds_without_spills():
    built = grouped_hopper.kernel(Tiles(), BF16, 1, False, torch.int64, "silu", True, False)
    assert " 0 bytes spill stores" in built.resources
    assert Tiles().stages(1) == 4


@pytest.mark.parametrize(("shape", "choices", "dtype"), [((9, 5), 5, BF16), ((2, 3, 160), 6, torch.float32)])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_top_k_takes_the_first_of_equal_scores(shape, choices, dtype, is_sorted, kernel_device):
    torch.manual_seed(0)
    scores = torch.randint(-9, 9, shape, device=kernel_device).to(dtype) + 0.5
    scores.view(-1)[::7] = -torch.inf
    scores.view(-1)[3] = torch.nan
    expected = plain.top_k(scores, choices, is_sorted)
    torch.testing.assert_close(expert_choice.top_k(scores, choices, is_sorted), expected, equal_nan=True)


@pytest.mark.parametrize(("dtype", "height"), [(BF16, 136), (torch.float32, 1)])
def test_each_expert_s_outer_products_are_summed(dtype, height, kernel_device):
    arguments = draw(kernel_device, tokens=70, experts=3)
    routing = (arguments["offsets"], arguments["order"])
    a, b = (torch.randn(140, width, device=kernel_device).to(dtype) for width in (height, 40))
    exact = plain.outer(a.double(), b.double(), *routing)
    result = grouped_outer.outer(a, b, *routing)
    assert not result[1].any()
    assert (result - exact).norm() < (1 if dtype == BF16 else 16) * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize(("stored", "least", "most"), [(torch.float32, 1e-4, 5e-4), (BF16, 1e-6, 2e-5)])
def test_tf32_rounds_and_does_not_truncate(stored, least, most, kernel_device):
    arguments = draw(kernel_device, dtype=torch.float32, stored=stored)
    exact = plain.linear(**arguments | {"x": arguments["x"].double()})
    result = grouped_linear.linear(**arguments, precision="tf32")
    assert least < (result - exact).norm() / exact.norm() < most
    assert abs((result * exact).sum() / exact.square().sum() - 1) < 1e-4
