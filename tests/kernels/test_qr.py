"""The QR kernels, through `kernelarc.ops`. Without a GPU, their own source runs in an emulator."""

import re
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from kernelarc import ops
from kernelarc.agents.authors.intake import make_proposal
from kernelarc.device.target import described_target
from kernelarc.kernels.qr import householder, huge, medium, narrow, small, stacked, strips, tall, tuning
from kernelarc.kernels.qr.table import TABLE
from kernelarc.problem.candidate import Candidate, load_candidate
from kernelarc.runtime.cuda.nvrtc import Kernel
from tests.support.emulation import EmulatedKernel
from tests.support.hard_matrices import KINDS, compact_errors, errors, hard_batch
from tests.support.helpers import load, problem, space_of

FP32_SHARE = 1 / 20  # of the contest's limits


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
    for cached in (small._built, small._plan, medium._built, narrow._built, stacked._built, strips._built):
        cached.cache_clear()


@pytest.fixture
def gpu(place):
    if place != "cuda":
        pytest.skip("too large for the emulator, or about CUDA itself")


@pytest.fixture
def no_medium(monkeypatch):
    """So that the strips and `narrow.cu` get sizes that are quick to emulate."""
    monkeypatch.setattr(medium, "LONGEST_SIDE", 0)


@pytest.fixture(params=["small", "medium", "strips"])
def size(request):
    if request.param == "strips":
        request.getfixturevalue("no_medium")
    return 8 if request.param == "small" else 70


def drawn(place, *shape):
    return torch.randn(shape, generator=torch.Generator(place).manual_seed(sum(shape)), device=place)


def assert_like_torch(matrices, modes=("reduced",), tolerance=3e-4):
    """A well-conditioned matrix has one factorisation, given LAPACK's signs."""
    on_cpu = matrices.cpu()
    pairs = [(ops.geqrf(matrices), torch.geqrf(on_cpu))]
    pairs += [(ops.qr(matrices, mode), torch.linalg.qr(on_cpu, mode)) for mode in modes]
    for ours, theirs in pairs:
        assert type(ours) is type(theirs) and ours[0].device == ours[1].device == matrices.device
        torch.testing.assert_close(tuple(ours), tuple(theirs), atol=tolerance, rtol=tolerance, check_device=False)
        for mine, its in zip(ours, theirs, strict=True):
            assert mine.numel() == 0 or mine.is_contiguous() == its.is_contiguous()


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


@pytest.mark.parametrize("spread", [1, 3])  # four tiles a warpgroup; a cluster that does not divide a sum evenly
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


def assert_accurate(matrices):
    exact = torch.geqrf(matrices.cpu())  # LAPACK scales its norms, and so is right at every scale
    theirs = compact_errors(matrices, *(result.to(matrices.device) for result in exact))
    for precision, allowed in (
        ("fp32", (10 * theirs).clamp_min(FP32_SHARE)),
        ("fast", (10 * theirs).where(theirs > 1, 1)),
    ):
        compact = compact_errors(matrices, *ops.geqrf(matrices, precision))
        for found in (compact, errors(matrices, *ops.qr(matrices, precision=precision))):
            failed = {
                kind: share.tolist()
                for kind, share, most in zip(KINDS, found, allowed, strict=True)
                if not (share <= most).all()
            }
            assert not failed, precision


@pytest.mark.parametrize("shape", [(8, 8), (32, 32), (64, 40), (7, 30), (70, 6), (66, 66), (128, 100)], ids=str)
def test_hard_matrices(place, shape):
    for seed in range(4 if place == "cuda" else 1):
        assert_accurate(hard_batch(*shape, seed).to(place))


def test_hard_matrices_in_strips(place, no_medium):
    for seed in range(4 if place == "cuda" else 1):
        assert_accurate(hard_batch(128, 100, seed).to(place))


@pytest.mark.parametrize("shape", [(176, 176), (257, 257), (352, 500), (512, 512), (1024, 768), (2048, 300)], ids=str)
def test_large_hard_matrices(gpu, shape):
    for seed in range(2):
        assert_accurate(hard_batch(*shape, seed, "cuda"))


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


@pytest.mark.parametrize(
    "shape",
    [
        (40_000, 5),
        (5, 40_000, 5),
        (13_000, 64),
        (800_000, 1),
        (1_000_000, 17),
        (2, 20_000, 200),
        (8192, 100),
        (8300, 1100),
    ],
    ids=str,
)
def test_many_rows(gpu, shape):
    matrices = drawn("cuda", *shape)
    theirs = errors(matrices, *torch.linalg.qr(matrices))
    assert (errors(matrices, *ops.qr(matrices)) <= (10 * theirs).clamp_min(FP32_SHARE)).all()
    assert_like_torch(matrices, tolerance=2e-3)


@pytest.mark.parametrize("size", [2304, 4096])
def test_large_squares(gpu, size):
    matrices = hard_batch(size, size, 1, "cuda", ["dense", "arrow", "banded", "graded rows"])
    assert compact_errors(matrices, *ops.geqrf(matrices)).max() < FP32_SHARE


@pytest.mark.parametrize("size", [32, 128])
def test_more_than_two_to_the_31_elements(gpu, size):
    few = drawn("cuda", 3, size, size)
    factors, tau = ops.geqrf(few.repeat(2**31 // few.numel() + 2, 1, 1))
    assert factors.numel() > 2**31 and all(map(torch.equal, (factors[-3:], tau[-3:]), ops.geqrf(few)))


@pytest.mark.parametrize(
    "shape",
    [(300, 512, 512), (40, 1024, 1024), (8192, 100, 5), (8192, 5, 100), (4000, 66, 66), (2, 100_000, 70), (8300, 1100)],
    ids=str,
)
def test_a_full_gpu_gives_the_same_bits_within_its_workspace(gpu, shape):
    matrices = drawn("cuda", *shape)
    torch.cuda.reset_peak_memory_stats()
    first = ops.qr(matrices)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= max(2 * matrices.nbytes, 64 << 20)
    assert errors(matrices, *first).max() < FP32_SHARE
    for lookahead in tuning.KNOBS["lookahead"]:
        assert all(map(torch.equal, householder.qr(matrices, lookahead=lookahead), first))


@pytest.mark.parametrize("size", [32, 1024])
def test_in_a_graph_and_on_another_thread_and_stream(gpu, size):
    matrices = drawn("cuda", 3, size, size)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = ops.qr(matrices)
    assert all(map(torch.equal, ThreadPoolExecutor().submit(ops.qr, matrices).result(), ops.qr(matrices)))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a launch on any other stream would see the old input
        matrices.normal_()
        direct = ops.qr(matrices)
        for _ in range(2):
            graph.replay()
            assert all(map(torch.equal, captured, direct))


SANITIZED = """
import torch, kernelarc
thin = (5, 7, 5), (9, 33, 3), (2, 100, 19), (5, 20000, 3), (2, 2050, 19)
for shape in (*thin, (2, 5, 70), (2, 32, 32), (2, 99, 99), (2, 131, 131), (70, 200), (700, 130)):
    assert kernelarc.ops.qr(torch.randn(shape).cuda()).Q.cpu().isfinite().all()
"""


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(gpu, tool, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # or an overrun would stay inside the allocator's pool
    # cuda.bindings probes for functions that the driver lacks, which would count as errors.
    options = ["--tool", tool, "--error-exitcode", "9", *(["--report-api-errors", "no"] if tool == "memcheck" else [])]
    command = ["compute-sanitizer", *options, sys.executable, "-c", SANITIZED]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, (finished.stdout + finished.stderr)[:4000]


@pytest.mark.parametrize(("name", "cluster"), [("factor", 8), ("form_q", 7)])
def test_the_kernels_compile_and_fit_the_instruction_cache(name, cluster):
    path = Path(strips.__file__).with_name(f"{name}.cu")
    macros = {"SHARED_BYTES": strips._SHARED_BYTES, "PROJECTION_BITS": 22, "UPDATE_BITS": 22}
    kernel = Kernel(path, name, CLUSTER=cluster, SLOTS=tuning.MOST_SLOTS, **macros)
    assert 0 < code_bytes(kernel.build("sm_90a").binary) < 128 << 10


def code_bytes(elf):
    (table,) = struct.unpack_from("Q", elf, 0x28)
    size, count = struct.unpack_from("HH", elf, 0x3A)
    sections = [struct.unpack_from("8xQ16xQ", elf, table + index * size) for index in range(count)]
    return sum(length for flags, length in sections if flags & 4)


def test_a_matrix_in_one_block_stays_in_its_registers(monkeypatch):
    monkeypatch.setattr(medium, "Kernel", Kernel)
    assert int(re.search(r"(\d+) bytes stack frame", medium._built.__wrapped__(4, 4)[0].resources)[1]) < 32


def test_every_height_has_a_team_that_holds_it():
    for rows in range(1, tuning.MOST_ROWS + 1, 7):
        for spread in tuning.KNOBS["spread"]:
            cluster, slots = tuning.team_for(rows, spread)
            assert slots <= tuning.MOST_SLOTS and 2 * cluster * slots * tuning.WIDTH >= rows


BOTH_KINDS = """
def run(x):
    return torch.geqrf(x * 2)[0].triu() + torch.linalg.qr(x, mode="complete").R
"""


def test_the_move_finds_qr_by_structure_and_carries_its_kernels(device, tmp_path):
    example = problem(BOTH_KINDS, {"x": [3, 20, 20]})
    assert "householder_qr" not in space_of(example, device, described_target(80))[1].knobs
    reference, space = space_of(example, device, None if device.type == "cuda" else described_target(90))
    rendered = space.render({"householder_qr": space.priors["householder_qr"][0] | {"precision": "fast"}})
    assert (
        "householder.exact_geqrf(" in rendered.files["solution.py"]
        and "mode='complete'" in rendered.files["solution.py"]
    )
    solution = load(rendered, tmp_path)
    x = torch.randn(3, 20, 20, device=device)
    torch.testing.assert_close(solution.plan_0(x), reference.function(x), atol=1e-3, rtol=1e-3)
    assert "registers" in solution.householder.small._built(8, 8, True, True)[0].resources
    assert "registers" in solution.householder.medium._built(3, 1)[0].resources
    assert "registers" in solution.householder.stacked._built().resources
    assert "registers" in solution.householder.narrow._built("lengthen").resources
    resubmitted = load_candidate(tmp_path / rendered.id)  # as an outside agent that builds on it would
    for files in (rendered.files, resubmitted.files):
        assert {path.name for path in Path(strips.__file__).parent.glob("*.cu*")} <= {Path(name).name for name in files}


def test_an_edited_copy_of_the_kernels_is_not_taken_for_the_original(device, tmp_path):
    space = space_of(problem(BOTH_KINDS, {"x": [3, 20, 20]}), device, described_target(90))[1]
    original = space.render({"householder_qr": space.priors["householder_qr"][0]})
    assert make_proposal(original, "").candidate == original
    assert load(original, tmp_path).householder.narrow.WIDEST == 64
    for width in (63, 62):
        files = {path: re.sub(r"WIDEST = 6\d", f"WIDEST = {width}", text) for path, text in original.files.items()}
        original = make_proposal(Candidate(files=files), "").candidate
        assert width == load(original, tmp_path).householder.narrow.WIDEST


def test_strict_precision_keeps_the_lossy_knobs_out_of_the_search(device):
    example = problem("def run(x):\n    return torch.geqrf(x)[0]", {"x": [3, 20, 20]})
    free, strict = (space_of(example, device, described_target(90), strict=on)[1] for on in (False, True))
    assert "inductor" not in free.knobs  # it would only call the same library
    lossy = [prior for prior in free.priors["householder_qr"] if free.loses_precision({"householder_qr": prior})]
    assert len(lossy) == len(tuning.LOSSY)
    assert strict.priors["householder_qr"] == [prior for prior in free.priors["householder_qr"] if prior not in lossy]
    assert all(len(strict.knobs["householder_qr"][name]) == 1 for name in tuning.LOSSY)


def test_the_table_holds_only_what_is_searched_and_safe():
    for (batch, size), knobs in TABLE.items():
        assert all(value in tuning.KNOBS[name] and name not in tuning.LOSSY for name, value in knobs.items())
        assert tuning.knobs_for((batch, size - 1, size), precision="fast") == tuning.Knobs(**knobs, precision="fast")
        assert tuning.knobs_for((batch + 1, size, size)) == tuning.knobs_for((1, size, 2)) == tuning.Knobs()
