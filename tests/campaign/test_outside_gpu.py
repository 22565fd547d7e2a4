"""An outside agent's CUDA C++, from `submit` to its profile and its export."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support.helpers import json_of, kernelarc, write_problem

pytestmark = pytest.mark.gpu

SOLUTION = """
import torch
from kernelarc_cuda import Kernel

double = Kernel("kernel.cu", "twice", SLOTS=64)

def run(x):
    y = torch.empty_like(x)
    double(len(x) // 128, 128, x, y, 5, shared=512)
    return y
"""
KERNEL = """
__global__ void twice(const float* x, float* y, int slot) {
    volatile float local[SLOTS];
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    local[slot] = x[i];
    y[i] = 2 * local[slot];
}
"""
USES_THE_EXPORT = """
import runpy, sys, torch
sys.modules["kernelarc"] = None
solution, x = runpy.run_path(sys.argv[1]), torch.randn(4096, device="cuda")
assert solution["signature"](x) in solution["PLANS"] and torch.equal(solution["run"](x), 2 * x)
"""


def test_cuda_is_judged_profiled_and_exported(tmp_path):
    problem = write_problem(tmp_path / "problem", "def run(x):\n    return x[x.isfinite()] * 2", {"x": [4096]})
    json_of("optimize", problem, "--out", campaign := tmp_path / "campaign", "--candidates", 0)
    (tmp_path / "mine.py").write_text(SOLUTION)
    (tmp_path / "kernel.cu").write_text(KERNEL)
    assert json_of("submit", campaign, tmp_path / "mine.py", "--agent", "a")["outcome"] == "keep"
    brief = kernelarc("brief", campaign, "--agent", "a").stdout
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in brief.splitlines() if "| twice |" in line]
    assert rows[0][4:6] == ["32", "128"] and 0 < int(rows[0][6]) <= 32 and rows[0][7:] == ["256", "512"], brief
    assert re.search(r"\(#2\) \| \d\S* \|", brief), brief  # the best, and then a copy's time
    assert len(rows) == 2 or not shutil.which("ncu"), brief
    kernelarc("export", campaign, "-o", tmp_path / "out")
    subprocess.run([sys.executable, "-c", USES_THE_EXPORT, tmp_path / "out" / "solution.py"], check=True)
