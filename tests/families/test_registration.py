"""A new family needs no edit to any file that exists."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import kernelarc
from kernelarc.compiler.codegen.bundle import PACKAGE, bundled_files

REPOSITORY = Path(__file__).parents[2]
SCRIPT = """
import json, pathlib, runpy, torch
from kernelarc.agents.strategy import built_in_strategies
from kernelarc.device.target import described_target
from tests.support.helpers import load, problem, space_of

tests = [test for name, test in runpy.run_path("test_doubling.py").items() if name.startswith("test_")]
for test in tests:
    test()
posed = problem("def run(doubling):\\n    return doubling * 2", {"doubling": [4]})
_, space = space_of(posed, torch.device("cpu"), described_target(90))
candidate = space.render({"doubling": space.priors["doubling"][0]})
module = load(candidate, pathlib.Path.cwd())
print(json.dumps({
    "tests": len(tests),
    "strategies": [strategy.name for strategy in built_in_strategies() if "doubling" in strategy.moves],
    "files": [path.partition("/kernels/")[2] for path in candidate.files if "/kernels/" in path],
    "source": candidate.files["solution.py"],
    "result": module.plan_0(torch.arange(4.0, device="cuda" if torch.cuda.is_available() else "cpu")).tolist(),
}))
"""


def test_the_family_in_the_manual_joins_the_search_by_its_files_alone(tmp_path):
    """The fourth file is its page."""
    shutil.copytree(Path(kernelarc.__file__).parent, tmp_path / "kernelarc")
    section = (REPOSITORY / "docs/extending.md").read_text().partition("## A kernel family")[2]
    files = re.findall(r"`(\S+\.py)`:\n\n```python\n(.*?)```", section, re.DOTALL)
    assert len(files) == 3
    for path, text in files:
        place = tmp_path / path.removeprefix("src/").removeprefix("tests/families/")
        assert not place.exists()
        place.parent.mkdir(exist_ok=True)
        place.write_text(text)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(REPOSITORY)])}
    finished = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
    found = json.loads(finished.stdout)
    assert found["tests"] == 2
    assert found["strategies"] == ["fusion"]
    assert found["files"] == ["scaling/doubling.py"]
    assert "doubling.double(" in found["source"] and "ops.kernelarc" not in found["source"]
    assert found["result"] == [0, 2, 4, 6]


def test_a_kernel_carries_what_it_imports_names_and_includes_and_no_more():
    carried = {path.partition("/kernels/")[2] for path in bundled_files({"kernels.gemm.hopper"})}
    assert {"gemm/launch.py", "gemm/hopper.cu", "cuda/ptx.cuh"} <= carried
    assert "gemm/triton_gemm.py" not in carried


def test_a_convolution_carries_the_helpers_that_its_epilogue_may_import():
    assert f"{PACKAGE}/kernels/gemm/triton_gemm.py" in bundled_files({"kernels.convolution.implicit"})


def test_every_cuda_file_is_carried_by_some_kernel():
    """One whose name is computed would be missing from exports."""
    root = Path(kernelarc.__file__).parent
    modules = {".".join(path.relative_to(root).with_suffix("").parts) for path in root.glob("kernels/*/[!_]*.py")}
    cuda = {f"{PACKAGE}/{path.relative_to(root)}" for path in root.glob("kernels/*/*.cu*")}
    assert cuda <= bundled_files(modules).keys()
