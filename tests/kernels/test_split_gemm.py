"""Without a GPU, the Triton kernels run in the interpreter, and PyTorch stands in for split.cu between them."""

import random

import pytest
import torch
import torch.nn.functional as F

from kernelarc.kernels.gemm import split
from kernelarc.kernels.gemm.ranking import ranked

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def multiply_halves(a, b, k, bias, out, tiling):
    (a_high, a_low), (b_high, b_low) = (
        halves.numbers.double().unflatten(1, (-1, 2, 32)).movedim(2, 0).flatten(2) for halves in (a, b)
    )
    leading = a_high @ b_high.T
    crossed = a_high @ b_low.T + a_low @ b_high.T
    out[:] = (leading + crossed / 2048) * 2.0 ** ((a.notes[:, None] >> 1) + (b.notes >> 1)).double()
    out += 0 if bias is None else bias
    is_doubtful = (a.notes[:, None] | b.notes) & 1 & ~(leading.abs() + crossed.abs() >= 16 * k)
    return F.max_pool2d(is_doubtful[None].float(), (16, 96), ceil_mode=True)[0].int(), 96


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(split, "has_hopper", lambda _: True)
        monkeypatch.setattr(split, "_multiply", multiply_halves)
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU, or none")


def powers_of_ten(*shape, decades):
    return 10 ** ((torch.rand(shape, device=DEVICE) - 0.5) * decades)


def scaled(kind, m, n, k):
    a = torch.randn(m, k, device=DEVICE)
    b = torch.randn(k, n, device=DEVICE)
    inner = powers_of_ten(k, decades=30)
    return {
        "plain": (a, b),
        "positive": (a.abs(), b.abs()),  # truncated sums drift one way
        "rows and columns": (a * powers_of_ten(m, 1, decades=30), b * powers_of_ten(n, decades=30)),
        "along k": (a * inner, b / inner[:, None]),  # no scale of a row or a column can mend this
        "each entry": (a * powers_of_ten(m, k, decades=24), b * powers_of_ten(k, n, decades=24)),
        "picks small entries": (torch.eye(m, k, device=DEVICE), b * inner[:, None]),
        "ends of the range": (a * 1e-36, b * 1e37),
    }[kind]


def errors(result, a, b):
    """Each as a share of the sum of its terms' sizes, so that small results count as much as large ones."""
    a = a.double()
    b = b.double()
    return ((result - a @ b) / (a.abs() @ b.abs()).clamp(min=1e-300)).abs()


KINDS = ["plain", "positive", "rows and columns", "along k", "each entry", "picks small entries", "ends of the range"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(131, 70, 333), (1, 3, 5), pytest.param(1024, 768, 4096, marks=pytest.mark.gpu)]
)
def test_the_error_is_that_of_fp32(kind, m, n, k):
    torch.manual_seed(0)
    a, b = scaled(kind, m, n, k)
    for left, right in [(a, b), (a.T.contiguous().T, b.T.contiguous().T)]:
        ours = errors(split.matmul(left, right), a, b)
        theirs = errors(a @ b, a, b)
        assert ours.max() <= max(2 * theirs.max(), 2**-21)  # two halves hold 22 bits at the least
        assert ours.mean() <= max(2 * theirs.mean(), 2**-23)


def test_infinities_and_nan_go_where_they_do_in_fp32():
    torch.manual_seed(0)
    a, b = scaled("plain", 140, 130, 40)
    a[0, 0] = torch.inf
    a[135, 3] = torch.nan
    a[7] = 0
    b[5, 129] = -torch.inf
    bias = torch.randn(130, device=DEVICE)
    torch.testing.assert_close(split.matmul(a, b, bias), a @ b + bias, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
def test_any_size_and_tiling_with_a_shared_input(seed):
    rng = random.Random(seed)
    m = rng.choice([1, 131, 777, 2500])
    k = rng.choice([7, 520, 8200])
    widths = [rng.choice([35, 264]), 3000]
    a, b = scaled(rng.choice(KINDS[:4]), m, sum(widths), k)
    bs = b.split(widths, 1)
    bias = (a.abs() @ bs[1].abs()).amin(0)
    tilings = [rng.choice(ranked(split.form_of(n, k), m, (n,), k)) for n in widths]
    first, second = split.projections(a, bs, [None, bias], tilings)
    limit = max(2 * errors(a @ b, a, b).max(), 2**-21)
    assert errors(first, a, bs[0]).max() <= limit
    assert errors(second.double() - bias, a, bs[1]).max() <= limit + 2**-23
