"""Submissions that are tried without their GPU, and the parts that a brief offers."""

import re

import pytest
import torch

from kernelarc.agents.authors.brief import prompt
from kernelarc.api import parts
from kernelarc.device import emulator
from kernelarc.device.target import described_target
from kernelarc.guard.tools import dry_run
from kernelarc.kernels.gemm import hopper, launch
from kernelarc.problem.candidate import Candidate
from kernelarc.runtime.cuda import nvrtc
from tests.support.helpers import load, problem

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")

TRITON = """
import triton
import triton.language as tl

@triton.jit
def scale(x, out, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) * 3, at < count)

def run(x):
    scale[(1,)](x, out := x.new_empty(x.shape), len(x), {block})
    return out
"""
CUDA = """
#include <cuda_bf16.h>
template <int WARPS> __global__ void __launch_bounds__(64) sums(const __nv_bfloat16* x, float* out, float factor) {
    extern __shared__ float partial[];
    float sum = __bfloat162float(x[blockIdx.y * blockDim.x + threadIdx.x]);
    for (int flip = 16; flip; flip /= 2) sum += __shfl_xor_sync(~0u, sum, flip);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
    if (BARRIER) __syncthreads();
    if (threadIdx.x == 0) out[blockIdx.y] = (partial[0] + partial[WARPS - 1]) * factor;
}
"""
CLUSTERS = """
extern __shared__ double numbers[];
__global__ void swapped(const double* x, double* out, int* counts, int count) {
    if (threadIdx.x >= count) return;
    numbers[threadIdx.x] = __shfl_xor_sync(~0u, x[blockIdx.x * count + threadIdx.x], 1);
    atomicAdd(counts + blockIdx.x, __popc(__ballot_sync(~0u, true)));
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
    const void* theirs = __cluster_map_shared_rank(numbers, __clusterRelativeBlockRank() ^ 1);
    out[blockIdx.x * count + threadIdx.x] = static_cast<const double*>(theirs)[threadIdx.x];
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
}
"""


def test_what_does_not_compile_or_is_far_off_is_rejected():
    doubling = problem("def run(x):\n    return x * 2", {"x": ["n"]}, [{"n": 500}, {"n": 5}], dtype="bfloat16")
    broken, wrong = (
        dry_run.dry_run(doubling, Candidate(files={"solution.py": TRITON.format(block=block)}), 90) for block in (7, 8)
    )
    assert broken.failure.status == "COMPILE_ERROR" and "power of 2" in broken.failure.reason
    assert "errors in result 0 are 50%" in wrong.failure.reason


@pytest.mark.parametrize("has_barrier", [True, False])
def test_the_emulator_runs_plain_cuda_and_shows_a_missing_barrier(tmp_path, has_barrier):
    (tmp_path / "sums.cu").write_text(CUDA)
    kernel = nvrtc.Kernel(tmp_path / "sums.cu", "sums<2>", BARRIER=has_barrier)
    x = torch.arange(192.0).reshape(3, 64).bfloat16()
    emulator.launch(kernel, (1, 3), 64, x, out := torch.empty(3), 0.5, shared=8)
    assert torch.equal(out, x.float().sum(1) / 2) == has_barrier


def test_the_emulator_runs_clusters_in_which_some_threads_exit_early(tmp_path):
    (tmp_path / "swapped.cu").write_text(CLUSTERS)
    kernel = nvrtc.Kernel(tmp_path / "swapped.cu", "swapped")
    x = torch.arange(4 * 38).double().reshape(2, 2, 19, 2) / 7
    counts = torch.zeros(4, dtype=torch.int32)
    emulator.launch(kernel, 4, 45, x, out := torch.empty_like(x), counts, 38, cluster=2, shared=38 * 8)
    assert torch.equal(out, x.flip(1, 3)) and counts.tolist() == [32 * 32 + 6 * 6] * 4
    (tmp_path / "sums.cu").write_text("__global__ void sums() { __shared__ float sum; }")
    with pytest.raises(emulator.NotEmulated, match="only dynamic shared memory"):
        emulator.launch(nvrtc.Kernel(tmp_path / "sums.cu", "sums"), 2, 32, cluster=2)


def test_each_example_of_the_brief_is_right_and_compiles_for_hopper(tmp_path, monkeypatch):
    sources = re.findall(r"(?s)```python\n(.*?)```", prompt("parts"))
    product, gated, normed = (load(Candidate(files={"solution.py": source}), tmp_path).run for source in sources)
    torch.manual_seed(0)
    x, w = torch.randn(2, 256, 256).bfloat16()
    assert torch.equal(product(x, w), x @ w.T)
    assert torch.equal(gated(x, w, x, w), (torch.nn.functional.silu(x @ w.T) * (x @ x.T)) @ w.T + x)

    built = []
    monkeypatch.setattr(hopper, "has_hopper", lambda _: True)
    monkeypatch.setattr(hopper, "current_device", lambda: -1)
    monkeypatch.setattr(launch, "multiprocessors", lambda _: 132)
    monkeypatch.setattr(hopper, "_launch", hopper._launch.__wrapped__)
    monkeypatch.setattr(hopper, "Launch", lambda *given: lambda *_: built.append(launch.kernel(*given[:2])))
    product(x, w)
    gated(x, w, x, w)

    def import_for_an_absent_card(folder, module):
        plan = import_apart(folder, module)
        monkeypatch.setattr(plan.row_pass, "multiprocessors", lambda _: 132)
        monkeypatch.setattr(plan.row_pass.Launch, "__call__", lambda self, *_: built.append(self.kernel))
        return plan

    import_apart = parts.import_apart
    monkeypatch.setattr(parts, "import_apart", import_for_an_absent_card)
    monkeypatch.setattr(parts, "present_target", lambda _: described_target(90))
    assert [result.shape for result in normed(x, w, w[0])] == [x.shape] * 2
    assert len(built) == 4 and all("registers" in kernel.resources for kernel in built)
