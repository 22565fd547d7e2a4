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
import json, pathlib, torch
from kernelarc.agents.strategy import built_in_strategies
from tests.support.helpers import load, problem, space_of

_, space = space_of(problem("def run(doubling):\\n    return doubling * 2", {"doubling": [4]}), torch.device("cpu"))
candidate = space.render({"doubling": space.priors["doubling"][0]})
module = load(candidate, pathlib.Path.cwd())
print(json.dumps({
    "strategies": [strategy.name for strategy in built_in_strategies() if "doubling" in strategy.moves],
    "files": [path.partition("/kernels/")[2] for path in candidate.files if "/kernels/" in path],
    "source": candidate.files["solution.py"],
    "result": module.plan_0(torch.arange(4.0)).tolist(),
}))
"""


def test_the_family_in_the_manual_joins_the_search_by_its_files_alone(tmp_path):
    package = shutil.copytree(Path(kernelarc.__file__).parent, tmp_path / "kernelarc")
    section = (REPOSITORY / "docs/extending.md").read_text().partition("## A kernel family")[2]
    kernel, family = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    files = {
        "families/doubling.py": family,
        "kernels/scaling/doubling.py": f"from . import helper\n{kernel}",
        "kernels/scaling/helper.py": "SOURCE = 'doubling.cu'\n",
        "kernels/scaling/doubling.cu": '#include "../cuda/ptx.cuh"\n',
        "kernels/scaling/unused.py": "",
    }
    for path, text in files.items():
        (package / path).parent.mkdir(exist_ok=True)
        (package / path).write_text(text)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(REPOSITORY)])}
    finished = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
    found = json.loads(finished.stdout)
    assert found["strategies"] == ["fusion"]
    assert found["files"] == ["cuda/ptx.cuh", "scaling/doubling.cu", "scaling/doubling.py", "scaling/helper.py"]
    assert "doubling.double(" in found["source"]
    assert found["result"] == [0, 2, 4, 6]


def test_a_convolution_carries_the_helpers_that_its_epilogue_may_import():
    assert f"{PACKAGE}/kernels/gemm/triton_gemm.py" in bundled_files({"kernels.convolution.implicit"})


def test_every_cuda_file_is_carried_by_some_kernel():
    """One whose name is computed would be missing from exports."""
    root = Path(kernelarc.__file__).parent
    modules = {".".join(path.relative_to(root).with_suffix("").parts) for path in root.glob("kernels/*/[!_]*.py")}
    cuda = {f"{PACKAGE}/{path.relative_to(root)}" for path in root.glob("kernels/*/*.cu*")}
    assert cuda <= bundled_files(modules).keys()
