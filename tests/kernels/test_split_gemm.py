import pytest
import torch

from kernelarc.kernels.gemm import split

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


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
    torch.testing.assert_close(split.matmul(a, b), a @ b, equal_nan=True)
