"""The QR kernels, through `kernelarc.ops`. Without a GPU, their own source runs in an emulator."""

import pytest
import torch

from kernelarc import ops
from kernelarc.kernels.qr import householder, huge, medium, narrow, small, stacked, strips, tall, tuning
from tests.support.emulation import EmulatedKernel
from tests.support.hard_matrices import KINDS, compact_errors, errors, hard_batch
from tests.support.qr import FP32_SHARE, assert_accurate, assert_like_torch, drawn


@pytest.fixture(scope="module", params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "cuda":
        if torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs a Hopper GPU")
        yield "cuda"
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(householder, "may_run", lambda matrices: matrices.dtype == torch.float32)
        patch.setattr(householder, "_is_hopper", lambda _: True)
        for module in (small, medium, narrow, stacked, strips):
            patch.setattr(module, "Kernel", EmulatedKernel)
        yield "cpu"
    for cached in (small._built, small._launcher, medium._built, narrow._built, stacked._built, strips._built):
        cached.cache_clear()


@pytest.fixture
def no_medium(monkeypatch):
    """So that the strips and `narrow.cu` get sizes that are quick to emulate."""
    monkeypatch.setattr(medium, "LONGEST_SIDE", 0)


@pytest.fixture(params=["small", "medium", "strips"])
def size(request):
    if request.param == "strips":
        request.getfixturevalue("no_medium")
    return 8 if request.param == "small" else 70


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1),
        (2, 3, 7, 5),  # four matrices a warp, and the last warp is part empty
        (3, 19, 32),
        (11, 33, 3),  # fewer threads than rows
        (3, 64, 9),
        (2, 50, 61),  # two warps a matrix
        (3, 65, 65),  # a panel of one column, and odd rows
        (2, 128, 70),
        (2, 70, 200),  # strips with no diagonal
        (3, 3, 130),  # further groups of columns, in several parts
        (2, 100, 5),  # a warp a column
        (1, 131, 19),
        (1, 70, 37),  # more columns than warps
    ],
    ids=str,
)
def test_results_are_pytorch_s(place, shape, no_medium):
    assert_like_torch(drawn(place, *shape), ("reduced", "complete", "r"))


@pytest.mark.parametrize("shape", [(2, 65, 65), (128, 128), (2, 97, 25), (70, 127)], ids=str)
def test_matrices_that_fit_one_block(place, shape):
    matrices = drawn(place, *shape)
    assert torch.equal(ops.geqrf(matrices).tau.flatten(), medium.factor(householder._flat(matrices))[1].flatten())
    assert_like_torch(matrices, ("reduced", "complete"))


@pytest.mark.parametrize("spread", [1, 2, 3])  # four tiles a warpgroup; a pair; a cluster that divides a sum unevenly
def test_strips_of_many_tiles(place, spread):
    matrices = drawn(place, 2, 449, 200)
    assert compact_errors(matrices, *householder.geqrf(matrices, spread=spread)).max() < FP32_SHARE / 4
    assert errors(matrices, *householder.qr(matrices, spread=spread)).max() < FP32_SHARE / 4


@pytest.mark.parametrize(
    ("knobs", "least", "most"),
    [
        ({"panel": 32}, 0, FP32_SHARE),
        ({"projection_bits": 11, "update_bits": 11}, FP32_SHARE, 5),
    ],
    ids=str,
)
def test_other_knobs(place, knobs, least, most, no_medium):
    matrices = drawn(place, 2, 100, 100)
    assert least < compact_errors(matrices, *householder.geqrf(matrices, **knobs)).max() < most


def test_every_mapping_gives_the_same_factors(place):
    matrices = drawn(place, 2, 32, 32)
    usual, *others = (householder.geqrf(matrices, mapping=mapping) for mapping in tuning.KNOBS["mapping"])
    for other in others:
        torch.testing.assert_close(other, usual, atol=3e-4, rtol=3e-4)
        assert not torch.equal(other[0], usual[0])


def test_q_is_not_short(place):
    q = ops.qr(drawn(place, 449, 200)).Q.double()
    assert abs(q.square().sum(0).mean() - 1) < 1e-6


@pytest.mark.parametrize("shape", [(8, 8), (32, 32), (64, 40), (7, 30), (70, 6), (66, 66), (128, 100)], ids=str)
def test_hard_matrices(place, shape):
    for seed in range(4 if place == "cuda" else 1):
        assert_accurate(hard_batch(*shape, seed).to(place))


def test_hard_matrices_in_strips(place, no_medium):
    for seed in range(4 if place == "cuda" else 1):
        assert_accurate(hard_batch(128, 100, seed).to(place))


def test_columns_that_need_no_reflection_get_none(place, size):
    dense = drawn(place, size, size)
    for matrix in (torch.eye(size, device=place), dense.triu(), 0 * dense):
        factors, tau = ops.geqrf(matrix)
        assert torch.equal(factors, matrix) and not tau.any()
    assert_like_torch(torch.block_diag(dense[:3, :3], dense[3:, 3:]))


@pytest.mark.parametrize("scale", [2.0**123, 2.0**-120, 2.0**-128])
def test_the_ends_of_the_range(place, size, scale):
    matrices = (drawn(place, 2, size, size) * 8).round() / 8  # exact at every scale, even among subnormal numbers
    q, r = ops.qr((matrices.double() * scale).float())
    expected_q, expected_r = torch.linalg.qr(matrices)
    torch.testing.assert_close(q, expected_q, atol=3e-4, rtol=0)
    torch.testing.assert_close(r.double() / scale, expected_r.double(), atol=3e-4, rtol=0)


@pytest.mark.parametrize("shape", [(12, 7), (6, 10), (70, 9)])
def test_a_plan_is_finite_wherever_lapack_is(place, shape):
    matrices = drawn(place, 3, *shape)
    matrices[0, 2, 4] = torch.nan
    matrices[2, 1, -1] = torch.inf
    found = [*householder.exact_geqrf(matrices)]
    expected = [*torch.geqrf(matrices.cpu())]
    for mode in ("reduced", "r") if shape[0] > 64 else ("reduced", "complete"):
        found += householder.exact_qr(matrices, mode)
        expected += torch.linalg.qr(matrices.cpu(), mode)
    assert expected[0][0, :, :4].isfinite().all() and not found[0][0, :, 4].isfinite().all()
    for mine, theirs in zip(found, expected, strict=True):
        finite = theirs.isfinite()
        torch.testing.assert_close(mine.cpu()[finite], theirs[finite], atol=1e-4, rtol=0)


def test_a_matrix_that_is_not_finite_spoils_itself_alone(place, size):
    matrices = drawn(place, 6, size, size)
    clean = ops.qr(matrices)
    matrices[1, 5, 0] = torch.nan
    matrices[2, 0, -1] = torch.inf
    matrices[4] = torch.nan
    q, r = ops.qr(matrices)
    assert r.isfinite().all((1, 2)).tolist() == [True, False, False, True, False, True]
    assert torch.equal(q[[0, 3, 5]], clean.Q[[0, 3, 5]]) and torch.equal(r[[0, 3, 5]], clean.R[[0, 3, 5]])


def test_views_give_the_same_bits_and_are_left_alone(place, size):
    whole = drawn(place, 2, 3, 2 * size + 1, 2 * size)
    before = whole.clone()
    corner = whole[0, :1, :size, :size]
    negated = torch.complex(corner, corner).conj().imag
    for view in (
        whole[:, 1, 1::2, ::2],
        corner.mT,
        corner.expand(2, -1, -1),
        whole[:, ::2, 1 : size + 1, :size],
        negated,
    ):
        assert all(map(torch.equal, ops.geqrf(view), ops.geqrf(view.clone(memory_format=torch.contiguous_format))))
    assert torch.equal(whole, before)


def test_rows_give_the_same_bits_wherever_they_start(place, no_medium):
    whole = drawn(place, 2, 100, 76)
    for first in (0, 1, 4):  # on 16 bytes, they are copied four entries at a time
        view = whole[..., first : first + 72]
        assert all(map(torch.equal, ops.geqrf(view), ops.geqrf(view.mT.contiguous().mT)))


@pytest.mark.parametrize("shape", [(1, 0, 2, 4, 5), (3, 0), (0, 3), (2, 0, 0)], ids=str)
def test_empty_shapes(place, shape):
    assert_like_torch(drawn(place, *shape), ("reduced", "complete", "r"))


def test_other_types(place):
    matrices = drawn(place, 2, 7, 5)
    for dtype in (torch.bfloat16, torch.float16):
        for function in (ops.qr, ops.geqrf):
            wide = function(matrices.to(dtype).float())
            assert all(map(torch.equal, function(matrices.to(dtype)), (result.to(dtype) for result in wide)))
    for dtype in (torch.float64, torch.complex64):
        assert all(map(torch.equal, ops.qr(matrices.to(dtype)), torch.linalg.qr(matrices.to(dtype))))


def test_bad_arguments_are_named():
    for call, words in (
        (lambda: ops.geqrf(torch.ones(3)), "at least 2 dimensions"),
        (lambda: ops.geqrf([[1.0]]), "not a list"),
        (lambda: ops.geqrf(torch.ones(3, 3), "tf32"), "precision is one of .* not 'tf32'"),
        (lambda: ops.qr(torch.ones(3, 3), "raw"), "mode is one of .* not 'raw'"),
    ):
        with pytest.raises((TypeError, ValueError), match=words):
            call()


@pytest.mark.parametrize("shape", [(2, 7, 5), (2, 5, 7), (6, 6)], ids=str)
def test_gradients_are_pytorch_s(place, shape):
    def gradients(qr):
        matrices = drawn(place, *shape).requires_grad_()

        def loss(of):
            q, r = qr(of)
            return (q * 3).sin().sum() + r.cos().sum()

        [first] = torch.autograd.grad(loss(matrices), matrices, create_graph=True)
        [second] = torch.autograd.grad(first.sin().sum(), matrices)
        [of_r] = torch.autograd.grad(qr(matrices).R.sum(), matrices)
        return first, second, of_r, torch.func.grad(loss)(matrices)

    torch.testing.assert_close(gradients(ops.qr), gradients(torch.linalg.qr), atol=1e-3, rtol=1e-3)
    with pytest.raises(RuntimeError, match="no gradient in mode 'r'"):
        ops.qr(drawn(place, *shape).requires_grad_(), "r").R.sum().backward()


def test_it_compiles_as_one_graph(place):
    def both(matrices):
        return ops.qr(matrices * 2).Q + 1, ops.qr(matrices, "r").R, ops.geqrf(matrices).a.triu()

    compiled = torch.compile(both, fullgraph=True, backend="inductor" if place == "cuda" else "aot_eager")
    for shape in ((2, 7, 5), (3, 70, 66)):
        torch.testing.assert_close(compiled(drawn(place, *shape)), both(drawn(place, *shape)), atol=0, rtol=0)
    for mode in ("reduced", "complete", "r"):
        torch.library.opcheck(
            torch.ops.kernelarc.qr, (drawn(place, 2, 7, 5), mode, "fp32"), test_utils=("test_schema", "test_faketensor")
        )


def test_a_batch_in_parts_gives_the_same_bits(place, monkeypatch, no_medium):
    matrices = drawn(place, 5, 100, 50)
    whole = ops.qr(matrices)
    monkeypatch.setattr(strips, "_SMALLEST_PART", 100_000)
    assert all(map(torch.equal, ops.qr(matrices), whole))


@pytest.mark.parametrize("shape", [(2, 1100, 5), (2, 700, 15), (600, 70)], ids=str)
def test_more_rows_than_a_cluster_holds_with_a_smaller_cluster(place, shape, monkeypatch):
    for module in (householder, tall, huge):
        monkeypatch.setattr(module, "MOST_ROWS", 128)
    monkeypatch.setattr(narrow, "WIDEST", 10)
    monkeypatch.setattr(narrow, "_CHUNK_ROWS", 91)  # the last has fewer rows than columns
    monkeypatch.setattr(narrow, "holds", lambda rows, columns, forms_q: rows <= 91)
    monkeypatch.setattr(tall, "WIDEST", 20)
    monkeypatch.setattr(tall, "_HEIGHTS", (80, 80))
    monkeypatch.setattr(tall, "_WHOLE_BYTES", 10_000)
    assert_like_torch(drawn(place, *shape), ("reduced", "complete"))


@pytest.fixture
def small_stacks(place, monkeypatch):
    monkeypatch.setattr(stacked, "_LEAST_ROWS", 256)
    monkeypatch.setattr(stacked, "_MOST_MATRICES", len(KINDS))


@pytest.mark.parametrize("shape", [(2, 259, 1), (2, 300, 7), (600, 35)], ids=str)
def test_a_cluster_shares_the_rows_of_a_tall_matrix(place, shape, small_stacks, monkeypatch):
    monkeypatch.setattr(householder, "narrow_columns", lambda rows: 64)
    matrices = drawn(place, *shape)
    assert all(
        map(torch.equal, ops.geqrf(matrices), (x.squeeze(0) for x in stacked.factor(householder._flat(matrices))))
    )
    assert_like_torch(matrices)


def test_hard_matrices_with_their_rows_shared(place, small_stacks):
    assert_accurate(hard_batch(*((8193, 49) if place == "cuda" else (256, 3)), 0, place))


@pytest.mark.parametrize("flag", ["ieee", "tf32"])
def test_a_complete_q_of_few_reflectors_ignores_the_precision_flag(place, flag):
    matrices = drawn(place, 2, 600, 20)
    expected = torch.linalg.qr(matrices.double(), "complete").Q.float()
    with torch.backends.flags(fp32_precision=flag):
        torch.testing.assert_close(huge.form_q(*torch.geqrf(matrices), 600), expected, atol=2e-6, rtol=0)
