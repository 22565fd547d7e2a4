"""Without a GPU, PyTorch stands in for halves.cu, other CUDA runs in the emulator, and Triton is interpreted."""

import random

import pytest
import torch
import torch.nn.functional as F

from kernelarc import ops
from kernelarc.kernels.gemm import split
from kernelarc.kernels.gemm.fp32 import costs, halves, thirds
from kernelarc.kernels.gemm.fp32.epilogue import Ending, Epilogue
from kernelarc.kernels.gemm.hopper import ACTIVATIONS
from kernelarc.kernels.gemm.split import Portable, Thirds, Tiling
from tests.support.emulation import in_fp32_emulator
from tests.support.helpers import spilled_bytes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
SMALL = Thirds(64, 32)
METHODS = {"thirds": SMALL, "halves": Tiling(128, 96, 4), "portable": Portable(64, 32)}
pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU, or none"
)


def multiply_halves(a, b, k, epilogue, out, tiling):
    (a_high, a_low), (b_high, b_low) = (
        own.numbers.double().unflatten(1, (-1, 2, 32)).movedim(2, 0).flatten(2) for own in (a, b)
    )
    of_a = a.notes[:-1, None]
    of_b = b.notes[:-1]
    leading = a_high @ b_high.T
    crossed = a_high @ b_low.T + a_low @ b_high.T
    out[:] = epilogue.after((leading + crossed / 2048) * 2.0 ** ((of_a >> 1) + (of_b >> 1)).double())
    is_doubtful = (of_a | of_b) & 1 & ~(leading.abs() + crossed.abs() >= 16 * k)
    places = F.max_pool2d(is_doubtful[None].float(), 16, ceil_mode=True)[0].to(torch.int8)
    return thirds.Doubts(places, b.notes[-1:].add_(places.max()))


@pytest.fixture
def kernels(monkeypatch, kernel_device):
    if DEVICE == "cpu":
        monkeypatch.setattr(split, "has_hopper", lambda _: True)
        monkeypatch.setattr(split, "_IN_DOUBT", SMALL)
        monkeypatch.setattr(halves, "multiply", multiply_halves)
        monkeypatch.setattr(halves, "Kernel", in_fp32_emulator)
        monkeypatch.setattr(halves, "halving_kernel", halves.halving_kernel.__wrapped__)
        monkeypatch.setattr(thirds, "Kernel", in_fp32_emulator)
        monkeypatch.setattr(thirds, "_compiled", thirds._compiled.__wrapped__)
        monkeypatch.setattr(thirds, "multiprocessors", lambda _: 2)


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


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(67, 30, 333), (2, 3, 5), pytest.param(1024, 768, 4096, marks=pytest.mark.gpu)]
)
def test_the_error_is_that_of_fp32(method, kind, m, n, k, kernels):
    torch.manual_seed(0)
    a, b = scaled(kind, m, n, k)
    ours = errors(split.matmul(a, b, tiling=METHODS[method]), a, b)
    theirs = errors(a @ b, a, b)
    assert ours.max() <= max(2 * theirs.max(), 2**-21)  # two halves hold 22 bits at the least
    assert ours.mean() <= max(2 * theirs.mean(), 2**-23)


@pytest.mark.parametrize("method", METHODS)
def test_infinities_and_nan_go_where_they_do_in_fp32(method, kernels):
    torch.manual_seed(0)
    a, b = scaled("plain", 140, 40, 40)
    a[0, 0] = torch.inf
    a[135, 3] = torch.nan
    a[7] = 0
    a[70] *= 1e36  # too large for thirds
    b[5, 39] = -torch.inf
    bias = torch.randn(40, device=DEVICE)
    found = split.matmul(a, b, bias=bias, tiling=METHODS[method])
    sizes = a.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True).clamp(min=1)
    torch.testing.assert_close(found / sizes, (a @ b + bias) / sizes, equal_nan=True)


def test_subnormal_numbers_keep_their_bits(kernels):
    a = torch.arange(1, 65, dtype=torch.int32, device=DEVICE).mul(12345).view(FP32).view(2, 32)
    b = torch.eye(32, device=DEVICE) * 2.0**100
    for method in ("thirds", "portable"):
        assert torch.equal(split.matmul(a, b, tiling=METHODS[method]), a * 2.0**100)


@pytest.mark.parametrize(("kind", "is_shifted"), [("plain", False), ("rows and columns", False), ("along k", True)])
def test_equilibrating_k_keeps_every_bit(kind, is_shifted, kernels):
    torch.manual_seed(0)
    a, b = scaled(kind, 40, 30, 200)
    left, right = halves.of_both(a, b.T)
    assert bool(left.shifts.any()) == is_shifted and torch.equal(left.shifts, -right.shifts)
    assert (torch.cat([left.notes, right.notes]) & 1).sum() <= 1  # without the shifts, all of "along k" would lose some


@pytest.mark.parametrize("k", [5, 300, 4200])
def test_halves_add_up_to_each_entry(k, kernels):
    torch.manual_seed(0)
    a = torch.randn(35, k + 1, device=DEVICE)[:, 1:] * powers_of_ten(35, 1, decades=60)
    b = torch.randn(k, 6, device=DEVICE).T[::2]
    left, right = halves.of_both(a, b)
    for matrix, own in [(a, left), (b, right), (b.contiguous(), halves.of_another(b.contiguous(), right.shifts))]:
        high, low = own.numbers.double().unflatten(1, (-1, 2, 32)).movedim(2, 0).flatten(2)
        found = (high + low / 2048) * 2.0 ** ((own.notes[:-1, None] >> 1) - own.shifts).double()
        torch.testing.assert_close(found, F.pad(matrix.double(), (0, -k % 32)), rtol=2**-22, atol=0)
        assert high.abs().amax(1).min() >= 2**14 and own.notes[-1] == 0


def test_an_entry_that_a_shift_would_flush_to_zero_is_not_lost(kernels):
    a = torch.ones(64, 64, device=DEVICE)
    b = torch.ones(64, 8, device=DEVICE)
    a[:, 0] = 2.0**100
    b[0] = 2.0**-100
    a[1] = 0  # a row that is not sampled
    a[1, 0] = 2.0**-60
    left, _ = halves.of_both(a, b.T)
    assert left.shifts[0] < -90 and left.notes[1] & 1


def drawn(shape, dtype, is_transposed):
    matrix = torch.randn(shape, device=DEVICE).to(dtype)
    return matrix.mT.contiguous().mT if is_transposed else matrix


def assert_is_fused(a, b, tiling, activation, dtype=FP32):
    """With an activation, it has every other stage too."""
    n = b.shape[-1]
    bare = a.double() @ b.double()
    epilogue = Epilogue(dtype=dtype)
    if activation:
        bias, scale, shift = torch.randn(3, n, device=DEVICE)
        residual = torch.randn(bare.shape[-2:], device=DEVICE)
        epilogue = Epilogue(bias, 0.1, scale, shift, activation, None, residual, activation == "relu", dtype)
    given = epilogue._asdict()
    del given["gate"]
    found = split.matmul(a, b, **given, tiling=tiling)
    expected = epilogue._replace(dtype=torch.float64).after(bare)
    assert found.dtype == dtype and found.shape == expected.shape and found.is_contiguous()
    assert (found - expected).abs().max() <= (4 if dtype == FP32 else 1) * torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.parametrize(
    ("dtypes", "transposed", "tiling", "activation"),
    [
        ((FP32, FP32, FP32), (True, False), Thirds(128, 96, swapped=True), "gelu"),
        ((FP32, BF16, BF16), (False, False), Thirds(128, 16, terms=64), None),
        ((FP16, FP16, FP32), (True, True), Thirds(64, 32, terms=64), "relu"),
        ((BF16, FP32, FP16), (False, True), Portable(64, 32), "silu"),
        pytest.param(
            (FP32, FP32, FP32), (True, True), METHODS["halves"], "gelu_tanh", marks=pytest.mark.gpu, id="halves"
        ),
    ],
)
def test_batches_layouts_types_and_epilogues(dtypes, transposed, tiling, activation, kernels):
    torch.manual_seed(0)
    for of_a, of_b, m, n, k, split_k in [
        ((), (), 136, 100, 72, 1),
        ((2, 1), (2,), 21, 35, 45, 1),
        ((), (), 9, 8, 200, 4),
    ]:
        a = drawn((*of_a, m, k), dtypes[0], transposed[0])
        b = drawn((*of_b, k, n), dtypes[1], transposed[1])
        own = tiling._replace(split_k=split_k) if isinstance(tiling, Thirds) else tiling
        assert_is_fused(a, b, own, activation, dtypes[2])


@pytest.mark.parametrize("seed", range(10))
def test_any_batch_broadcasts_as_in_pytorch(seed, kernels):
    rng = random.Random(seed)
    batch = [rng.choice([1, 2, 3]) for _ in range(1 + seed % 4)]
    of_a, of_b = ([rng.choice([1, size, size]) for size in batch[rng.randrange(len(batch)) :]] for _ in range(2))
    a = torch.randn(*of_a, 3, 12, device=DEVICE)[..., :: rng.choice([1, 2]), rng.choice([0, 1]) :][..., :5]
    b = torch.randn(*of_b, 5, 4, device=DEVICE)
    assert_is_fused(a, b, METHODS["halves"] if seed % 3 == 1 else SMALL, None)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_any_size_and_tiling(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch = rng.choice([(), (), (3,), (2, 5)])
    m, n = rng.choices([1, 35, 131, 264, 777, 1500], k=2)
    k = rng.choice([7, 64, 520, 4101])
    dtypes = rng.choice([(FP32, FP32), (FP32, FP32), (FP32, BF16), (BF16, FP32), (BF16, BF16), (FP16, FP16)])
    a = drawn((*batch, m, k), dtypes[0], rng.random() < 0.5)
    b = drawn((*batch, k, n), dtypes[1], rng.random() < 0.5)
    tiling = rng.choice(costs.ranked(split.task_of(a, b)))
    assert_is_fused(a, b, tiling, rng.choice(list(ACTIVATIONS)), rng.choice([FP32, FP32, BF16, FP16]))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_halves_with_a_shared_input(seed):
    rng = random.Random(seed)
    m = rng.choice([2, 131, 777, 2500])
    k = rng.choice([7, 520, 8200])
    widths = [rng.choice([35, 264]), 3000]
    a, b = scaled(KINDS[seed], m, sum(widths), k)
    bs = b.split(widths, 1)
    bias = (a.abs() @ bs[1].abs()).amin(0)
    each = (costs.ranked(split.task_of(a, own)) for own in bs)
    tilings = [rng.choice([one for one in ranked if isinstance(one, Tiling)]) for ranked in each]
    first, second = split.projections(a, bs, [None, bias], [None, None], tilings)
    limit = max(2 * errors(a @ b, a, b).max(), 2**-21)
    assert errors(first, a, bs[0]).max() <= limit
    assert errors(second.double() - bias, a, bs[1]).max() <= limit + 2**-23
    assert_is_fused(torch.randn_like(a), torch.randn_like(bs[0]), tilings[0], "silu", rng.choice([FP32, BF16]))


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_a_gated_pair(method):
    a, residual = torch.randn(2, 300, 200, device=DEVICE)
    b, up = torch.randn(2, 200, 200, device=DEVICE) / 14
    found = split.matmul(a, b, activation="silu", up=up, up_bias=b[0], residual=residual, tiling=METHODS[method])
    torch.testing.assert_close(found, F.silu(a @ b) * (a @ up + b[0]) + residual)


@pytest.mark.parametrize(
    ("dtype", "tiling"),
    [(FP32, Thirds(128, 128, swapped=True)), (BF16, Thirds(128, 128, terms=64)), (FP32, METHODS["halves"])],
)
def test_the_cuda_kernels_compile_without_spills(dtype, tiling):
    task = split.task_of(torch.empty(512, 512).T, torch.empty(512, 512, dtype=dtype))
    builds = split.builds(task, Ending("gelu", gated=True, residual=True), tiling)
    assert {spilled_bytes(function(*arguments)) for function, arguments in builds} == {0}


@pytest.mark.parametrize("size", [8, pytest.param(600, marks=pytest.mark.gpu)])
def test_the_public_functions_and_their_gradients(size):
    a = torch.randn(6, size, size, device=DEVICE, requires_grad=True)
    b = (torch.randn(6, size, size, device=DEVICE) / size**0.5).requires_grad_()
    bias = torch.randn(size, device=DEVICE).bfloat16()
    weights = torch.randn_like(a)
    found = ops.matmul(a, b)
    torch.testing.assert_close(found, a @ b)
    ours, theirs = (torch.autograd.grad(y, [a, b], weights / size) for y in (found, a @ b))
    torch.testing.assert_close(ours, theirs)
    expected = F.gelu(a.bfloat16().float() @ b + bias).half()
    for keeps_gradients in (False, True):
        with torch.set_grad_enabled(keeps_gradients):
            found = ops.matmul_fp32(a.bfloat16(), b, bias=bias, activation="gelu", out_dtype=FP16)
        assert found.requires_grad == keeps_gradients
        torch.testing.assert_close(found, expected)
    with pytest.raises(TypeError, match=r"not of torch\.float64"):
        ops.matmul_fp32(a.double(), b)
    with pytest.raises(ValueError, match="out_dtype"):
        ops.matmul_fp32(a, b, out_dtype=torch.int32)
