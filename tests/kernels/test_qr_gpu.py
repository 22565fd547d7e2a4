"""The QR kernels on what the emulator cannot do: large matrices, CUDA graphs, streams and the sanitizer."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kernelarc import ops
from kernelarc.kernels.qr import householder, tuning
from tests.support.hard_matrices import compact_errors, errors, hard_batch
from tests.support.qr import FP32_SHARE, assert_accurate, assert_like_torch, drawn

IS_OTHER_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(IS_OTHER_GPU, reason="needs a Hopper GPU")]


@pytest.mark.parametrize("shape", [(176, 176), (257, 257), (352, 500), (512, 512), (1024, 768), (2048, 300)], ids=str)
def test_large_hard_matrices(shape):
    for seed in range(2):
        assert_accurate(hard_batch(*shape, seed, "cuda"))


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
def test_many_rows(shape):
    matrices = drawn("cuda", *shape)
    theirs = errors(matrices, *torch.linalg.qr(matrices))
    assert (errors(matrices, *ops.qr(matrices)) <= (10 * theirs).clamp_min(FP32_SHARE)).all()
    assert_like_torch(matrices, tolerance=2e-3)


@pytest.mark.parametrize("size", [2304, 4096])
def test_large_squares(size):
    matrices = hard_batch(size, size, 1, "cuda", ["dense", "arrow", "banded", "graded rows"])
    assert compact_errors(matrices, *ops.geqrf(matrices)).max() < FP32_SHARE


@pytest.mark.parametrize("size", [32, 128])
def test_more_than_two_to_the_31_elements(size):
    few = drawn("cuda", 3, size, size)
    factors, tau = ops.geqrf(few.repeat(2**31 // few.numel() + 2, 1, 1))
    assert factors.numel() > 2**31 and all(map(torch.equal, (factors[-3:], tau[-3:]), ops.geqrf(few)))


@pytest.mark.parametrize(
    "shape",
    [(300, 512, 512), (40, 1024, 1024), (8192, 100, 5), (8192, 5, 100), (4000, 66, 66), (2, 100_000, 70), (8300, 1100)],
    ids=str,
)
def test_a_full_gpu_gives_the_same_bits_within_its_workspace(shape):
    matrices = drawn("cuda", *shape)
    torch.cuda.reset_peak_memory_stats()
    first = ops.qr(matrices)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= max(2 * matrices.nbytes, 64 << 20)
    assert errors(matrices, *first).max() < FP32_SHARE
    for lookahead in tuning.KNOBS["lookahead"]:
        assert all(map(torch.equal, householder.qr(matrices, lookahead=lookahead), first))


@pytest.mark.parametrize("size", [32, 1024])
def test_in_a_graph_and_on_another_thread_and_stream(size):
    matrices = drawn("cuda", 3, size, size)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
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
def test_the_sanitizer_finds_nothing(tool, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # or an overrun would stay inside the allocator's pool
    # cuda.bindings probes for functions that the driver lacks, which would count as errors.
    options = ["--tool", tool, "--error-exitcode", "9", *(["--report-api-errors", "no"] if tool == "memcheck" else [])]
    command = ["compute-sanitizer", *options, sys.executable, "-c", SANITIZED]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, (finished.stdout + finished.stderr)[:4000]
