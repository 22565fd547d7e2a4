"""CUDA C++ through NVRTC: compiled anywhere, and launched where there is a GPU."""

import re
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from kernelarc.device import facts
from kernelarc.runtime.cuda.nvrtc import CompilationError, Kernel

SOURCE = """
#include <cuda_bf16.h>
#include "offset.cuh"
struct Pair { int a; float b; };

template <typename T> __global__ void axpy(const T* x, float* y, long long n, float scale, Pair pair, bool negate) {
    extern __shared__ float staged[];
    long long i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    staged[20000 + threadIdx.x] = float(x[i]) * scale + pair.a + pair.b + OFFSET + EXTRA;
    y[i] = negate ? -staged[20000 + threadIdx.x] : staged[20000 + threadIdx.x];
}

__global__ void rank(int* ranks) { asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(ranks[blockIdx.x])); }
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "offset.cuh").write_text("constexpr int OFFSET = 1;")
    (tmp_path / "kernel.cu").write_text(SOURCE)
    return tmp_path / "kernel.cu"


def test_it_compiles_for_cards_that_are_not_here_and_follows_changes_to_a_header(path):
    before = Kernel(path, "axpy<__nv_bfloat16>", EXTRA=2)
    assert re.match(r"\d+ registers.* 0 bytes spill stores", before.resources)
    assert before.build("sm_90a").binary.startswith(b"\x7fELF") and before.build("sm_100a") != before.build("sm_90a")
    path.with_name("offset.cuh").write_text("constexpr int OFFSET = 5;")
    assert Kernel(path, "axpy<__nv_bfloat16>", EXTRA=2).build("sm_90a") != before.build("sm_90a")


@pytest.mark.gpu  # NVRTC has a cache of its own only where there is a driver
def test_a_second_compilation_reports_its_resources_too(path, monkeypatch):
    for name in ("first", "second"):
        monkeypatch.setenv("KERNELARC_CACHE", str(path.parent / name))
        assert "registers" in Kernel(path, "rank", EXTRA=0).resources


def test_an_error_names_its_file_and_line(path):
    with pytest.raises(CompilationError, match=r'kernel.cu\(10\): error.*"EXTRA" is undefined'):
        Kernel(path, "axpy<float>")


@pytest.mark.gpu
def test_every_kind_of_argument_arrives_from_any_thread_and_in_a_graph(path):
    kernel = Kernel(path, "axpy<__nv_bfloat16>", EXTRA=2)
    x = torch.randn(1000, device="cuda").bfloat16()
    y = torch.zeros(1000, device="cuda")

    def launch(*arguments):
        kernel(8, 128, *arguments, shared=100_000)

    arguments = (x, y, 1000, 0.5, struct.pack("if", 3, 0.25), True)
    ThreadPoolExecutor().submit(launch, *arguments).result()
    torch.testing.assert_close(y, -(x.float() * 0.5 + 6.25))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        launch(*arguments)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, -(x.float() * 0.5 + 6.25))
    with pytest.raises(TypeError, match="takes 6 arguments"):
        launch(x, y)
    with pytest.raises(TypeError, match=r"argument 1 of .* is a tensor on cpu"):
        launch(x.cpu(), *arguments[1:])


@pytest.mark.gpu
def test_clusters(path):
    kernel = Kernel(path, "rank", EXTRA=0)
    sms = torch.cuda.get_device_properties().multi_processor_count
    assert 0 < kernel.resident_clusters(32, 16, shared=200_000) <= sms // 16
    kernel(32, 1, ranks := torch.zeros(32, dtype=torch.int32, device="cuda"), cluster=16)
    assert ranks.tolist() == [*range(16)] * 2


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_the_kernel_that_measures_clusters_compiles(target):
    assert Kernel(Path(facts.__file__).with_name("empty.cu"), "empty").build(target).binary.startswith(b"\x7fELF")
