"""The products of a backward pass, against FP64."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kernelarc.kernels.gemm import backward, hopper, launch
from kernelarc.kernels.gemm.ranking import ranked
from kernelarc.kernels.gemm.tilings import Form
from tests.support.helpers import spilled_bytes


@pytest.fixture
def card():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return "cuda"


def random_case(seed):
    """Each epilogue in turn, with any tiling that it allows, at sizes that are ragged, tiny, or several waves."""
    rng = random.Random(seed)
    m = rng.choice([2, 131, 777, 4100])
    n = rng.choice([35, 264, 1000, 3000])
    depths = [rng.choice([3, 16, 72, 333]) for _ in range(rng.randint(1, backward.MOST_TERMS))]
    form = Form(rng.choice([torch.bfloat16, torch.float16]), rng.random() < 0.3, rng.random() < 0.5, aligned=n % 8 == 0)
    if seed % 4 == 0:
        form = form._replace(bias=rng.random() < 0.5, residual=rng.random() < 0.5)
    elif seed % 4 == 1:
        form = form._replace(epilogue="fp32_sums", rounds=True)
        depths = [rng.choice([3, 333, 1096])]
    else:
        more = {"saved": rng.randint(1, 2), "column_sums": rng.random() < 0.5}
        form = form._replace(epilogue="derivative", activation=rng.choice(backward.SMOOTH), **more)
    form = form._replace(terms=len(depths))
    return form, rng.choice(ranked(form, m, (n,), backward.depth_of(depths))), m, n, depths


def assert_right(form, tiling, m, n, depths, device):
    def drawn(rows, columns, transposed=False, scale=1.0):
        matrix = (torch.randn(rows, columns, device=device) * scale).to(form.dtype)
        return matrix.T.contiguous().T if transposed else matrix

    torch.manual_seed(0)
    lefts = [drawn(m, k, form.a_transposed) for k in depths]
    rights = [drawn(k, n, not form.b_transposed, sum(depths) ** -0.5) for k in depths]
    product = sum(a.double() @ b.double() for a, b in zip(lefts, rights, strict=True))
    limit = 4 * torch.finfo(form.dtype).eps
    if form.epilogue == "fp32_sums":
        results = [backward.fp32_sums(*lefts, *rights, tiling)]
        expected = [product]
    elif form.epilogue == "derivative":
        saved = [drawn(m, n, scale=2.0), drawn(m, n, scale=0.5)][: form.saved]
        results = backward.derivative(lefts, rights, saved, form.activation, form.column_sums, tiling)
        first, *second = exact = [one.double().requires_grad_() for one in saved]
        forward = hopper.ACTIVATIONS[form.activation](first) * (second[0] if second else 1)
        expected = torch.autograd.grad(forward, exact, product)
        if form.column_sums:
            torch.testing.assert_close(results.pop(), results[0].float().sum(0), atol=1e-3, rtol=1e-4)
    else:
        bias = drawn(1, n)[0] if form.bias else None
        residual = drawn(m, n) if form.residual else None
        results = [backward.summed(lefts, rights, bias, residual, tiling)]
        expected = [sum((one for one in (bias, residual) if one is not None), product)]
    for result, right in zip(results, expected, strict=True):
        assert result.is_contiguous()
        torch.testing.assert_close(result.double(), right, atol=2 * limit, rtol=limit)


@pytest.mark.gpu
@pytest.mark.parametrize("seeds", [range(start, start + 16) for start in (0, 16, 32)], ids=str)
def test_any_form_size_and_tiling(card, seeds):
    cases = [random_case(seed) for seed in seeds]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda case: launch.kernel(*case[:2]), cases))
    for case in cases:
        print(*case)
        assert_right(*case, card)


@pytest.mark.parametrize("seed", range(8))
def test_the_definitions(seed):
    form, tiling, _, _, depths = random_case(seed)
    assert_right(form, tiling, 37, 24, depths, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("activation", backward.SMOOTH)
def test_a_slope_is_right_on_every_number(card, activation):
    x = torch.arange(-(1 << 15), 1 << 15, device=card).to(torch.int16).view(torch.bfloat16).view(256, 256)
    ones = torch.ones_like(x)
    [found] = backward.derivative([ones / 256], [ones], [x], activation)
    is_ordinary = x.abs() < 1e18  # beyond that PyTorch's square overflows too
    expected = backward.slope(activation, x.double())
    torch.testing.assert_close(found[is_ordinary].double(), expected[is_ordinary], atol=3e-5, rtol=2**-8)
    assert found[x.isnan()].isnan().all()


@pytest.mark.parametrize(
    ("fields", "sizes"),
    [
        ({"epilogue": "derivative", "activation": "silu", "saved": 2, "b_transposed": True}, (8192, (8192,), 2048)),
        ({"epilogue": "fp32_sums", "rounds": True, "a_transposed": True, "b_transposed": True}, (768, (768,), 8192)),
        ({"epilogue": "exponentials"}, (8192, (50257,), 768)),
        ({"terms": 3}, (200, (64,), 512)),
    ],
)
def test_the_chosen_kernel_compiles_and_hardly_spills(fields, sizes):
    form = Form(torch.bfloat16, **fields)
    assert spilled_bytes(launch.kernel(form, ranked(form, *sizes)[0])) <= 16  # a few numbers, once for each tile
