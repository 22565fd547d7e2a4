"""A result finds the kernels that were built for it, where there is no compiler and no cache."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from kernelarc.export import building
from kernelarc.export.writing import write_folder
from kernelarc.problem.candidate import Candidate
from kernelarc.runtime import built
from kernelarc.runtime.cuda import nvrtc
from kernelarc.runtime.inductor import aoti
from tests.support.helpers import kernelarc, problem, source, space_of

LAYERS = """
import torch.nn.functional as F

def run(x, w_weight, v_weight, mask):
    for _ in range(4):
        q = F.linear(x, w_weight).view(8, 256, 4, 64).transpose(1, 2)
        attended = F.scaled_dot_product_attention(q, q, q, mask).transpose(1, 2).reshape(x.shape)
        x = F.layer_norm(x + F.linear(attended, v_weight), [256])
    return x
"""
SHAPES = {"x": [8, 256, 256], "w_weight": [256, 256], "v_weight": [256, 256], "mask": [256, 256]}
WITHOUT_COMPILERS = """
    import sys
    from pathlib import Path

    import torch
    from cuda.bindings import nvrtc
    from triton.backends.nvidia.compiler import CUDABackend

    from kernelarc.runtime.built import fill_caches

    nvrtc.nvrtcCreateProgram = CUDABackend.make_cubin = None
    fill_caches(Path.cwd())
    import solution

    inputs, expected = torch.load("../call.pt")
    solution.reference = None
    torch.testing.assert_close(solution.run(*inputs), expected, atol=0.05, rtol=0.05)
    print("torch._inductor.compile_fx" in sys.modules)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["direct", "ahead"])
def test_a_first_call_on_a_gpu_compiles_nothing(way, tmp_path):
    reference, space = space_of(problem(LAYERS, SHAPES, dtype="float16"), torch.device("cuda", 0))
    moves = [move for move in ("hopper_gemm", "masked_attention", "cuda_graph") if move in space.priors]
    result = space.render({move: space.priors[move][0] for move in moves} | {"inductor": {way: True}})
    write_folder(tmp_path / "plans", result.files | building.built_kernels(result, reference.problem, "cuda"), "export")
    inputs = reference.draw(reference.problem.workloads[0])
    torch.save((inputs, reference.function(*inputs)), tmp_path / "call.pt")
    caches = {name: str(tmp_path / name) for name in ("KERNELARC_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
    environment = os.environ | caches | {"CC": "false", "CXX": "missing", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    command = [sys.executable, "-c", source(WITHOUT_COMPILERS)]
    done = subprocess.run(command, cwd=tmp_path / "plans", env=environment, capture_output=True, text=True)
    assert done.stdout == f"{way == 'direct'}\n", done.stderr


def test_a_carried_cuda_kernel_is_not_compiled_again(tmp_path, monkeypatch):
    (path := tmp_path / "one.cu").write_text('extern "C" __global__ void one(int* x) { *x = 1; }')
    monkeypatch.setenv("KERNELARC_CACHE", str(tmp_path / built.BUILT))
    first = nvrtc.build(path, "one", ["-arch=sm_90"])
    monkeypatch.setenv("KERNELARC_CACHE", str(tmp_path / "empty"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(nvrtc, "_compile", lambda *_: b"compiled\n\nagain")
    assert nvrtc.build(path, "one", ["-arch=sm_90"]) == first
    assert nvrtc.build(path, "one", ["-arch=sm_80"]).symbol == b"compiled"


def test_a_carried_library_serves_its_own_torch_and_processor(tmp_path, monkeypatch):
    def build(*arguments):
        folder = arguments[-1]
        (folder / aoti._CODE).write_text("code")
        (folder / aoti._FACTS).write_text("facts")
        (folder / aoti._DIGEST).write_bytes(aoti._digest(folder))

    def call():
        return aoti.compiled_ahead()(lambda x: x)(torch.ones(1))

    monkeypatch.delenv("TORCH_COMPILE_DISABLE", raising=False)
    monkeypatch.setattr(aoti, "_build", build)
    monkeypatch.setattr(aoti._Library, "__init__", lambda library, folder, *_: vars(library).update(folder=folder))
    monkeypatch.setattr(aoti._Library, "__call__", lambda library, _: library.folder)
    monkeypatch.setenv("KERNELARC_CACHE", str(tmp_path / built.BUILT))
    carried = call()
    monkeypatch.setenv("KERNELARC_CACHE", str(tmp_path / "empty"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CXX", "missing")
    assert call() == carried
    monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    assert call() == carried
    for owner, name, other in ((torch, "__version__", "0.1"), (aoti, "_host", list)):
        with monkeypatch.context() as elsewhere, pytest.raises(RuntimeError, match="there is no C"):
            elsewhere.setattr(owner, name, other)
            call()


def test_triton_finds_a_carried_kernel_in_another_cache_unless_it_is_damaged(tmp_path, monkeypatch):
    from triton.runtime.cache import FileCacheManager

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "first"))
    cache = FileCacheManager("KEY")
    cache.put_group("a.json", {name: cache.put(name * 99, name) for name in ("a.ptx", "a.cubin", "a.json")})
    archive = building._zipped(building._triton_files(tmp_path / "first"))
    shutil.rmtree(tmp_path / "first")
    (tmp_path / built.BUILT).mkdir()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "second"))
    for damaged in (archive[:-30], archive[:45] + b"x" + archive[46:]):
        (tmp_path / built.BUILT / built.ARCHIVE).write_bytes(damaged)
        built.fill_caches(tmp_path)
        assert not (tmp_path / "second").exists()
    (tmp_path / built.BUILT / built.ARCHIVE).write_bytes(archive)
    built.fill_caches(tmp_path)
    group = json.loads((tmp_path / "second/KEY/__grp__a.json").read_text())["child_paths"]
    assert group == {name: str(tmp_path / "second/KEY" / name) for name in ("a.cubin", "a.json")}


def test_the_command_makes_a_package_only_of_a_function_s_campaign(campaign, tmp_path):
    done = kernelarc("export", campaign, "--format", "package", "-o", tmp_path / "fast")
    assert done.returncode == 2
    assert "--format python" in done.stderr
    assert not (tmp_path / "fast").exists()


def test_a_package_is_made_without_kernels_that_cannot_be_built(tmp_path):
    with pytest.warns(UserWarning, match="carries no built kernels.*not a campaign folder"):
        assert building.campaign_kernels(Candidate(files={"solution.py": ""}), tmp_path) == {}
