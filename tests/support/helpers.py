"""Small problems, written the way a user would, and ways to run what KernelArc makes of them."""

import contextlib
import importlib.util
import json
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import torch

from kernelarc.agents.space import Space
from kernelarc.compiler.frontend.graph_breaks.variables import Sampler
from kernelarc.device.target import present_target
from kernelarc.guard.check import check_with
from kernelarc.guard.ipc.client import Limits
from kernelarc.guard.judge.evaluation import Rules
from kernelarc.guard.judge.judge import open_judge
from kernelarc.guard.survey import take_survey
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.locate import load_problem
from kernelarc.problem.reference import Reference
from kernelarc.runtime.torch_compat.operators import keep_handles_alive
from tests.support import warm

COMMAND = [sys.executable, "-m", "kernelarc"]


def source(body):
    return "import math\n\nimport torch\nimport torch.nn.functional as F\n\n" + textwrap.dedent(body).lstrip()


def sleepy(ticks, answer="x * 2"):
    """Sleeping stands in for work, so that which source is faster does not depend on the machine."""
    return f"import time\ndef run(x):\n    time.sleep({ticks} * 4e-4)\n    return {answer}\n"


def candidate(body, **fields):
    return Candidate(files={"solution.py": source(body)}, **fields)


def write_problem(folder, reference, inputs, workloads=({},), outputs=("out",), dtype="float32", **definition):
    """An input is a shape, (shape, dtype), a Python scalar, or "custom". A workload holds its axes and other keys."""
    declared = {}
    sources = {}
    for name, spec in inputs.items():
        shape, kind = spec if isinstance(spec, tuple) else (spec, dtype)
        declared[name] = {"shape": shape if isinstance(shape, list) else None, "dtype": kind}
        is_scalar = isinstance(spec, int | float)
        sources[name] = {"type": "scalar", "value": spec} if is_scalar else {"type": "random"}
        if spec == "custom":
            sources[name] = {"type": "custom"}
            definition["custom_inputs_entrypoint"] = "generate"
    lines = []
    for index, workload in enumerate(workloads):
        keys = {key: workload[key] for key in ("tolerance", "timed") if key in workload}
        axes = {axis: size for axis, size in workload.items() if axis not in keys}
        lines.append({"uuid": f"w{index}", "axes": axes, "inputs": sources, **keys})
    written = {
        "name": "example",
        "axes": {axis: {"type": "var"} for axis in lines[0]["axes"]},
        "inputs": declared,
        "outputs": {name: {"shape": [], "dtype": dtype} for name in outputs},
        "reference": source(reference),
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "definition.json").write_text(json.dumps(written | definition, indent=1))
    (folder / "workload.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def resized(original, folder, constants):
    """A copy of a problem with other values for some constant axes. A CPU takes long over a real model's BF16."""
    shutil.copytree(original, folder)
    definition = json.loads((folder / "definition.json").read_text())
    for axis, size in constants.items():
        definition["axes"][axis]["value"] = size
    (folder / "definition.json").write_text(json.dumps(definition))
    return folder


def problem(*arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        return load_problem(str(write_problem(Path(folder), *arguments, **options)))


def space_of(problem, device, target=None, start=None, strict=False):
    reference = Reference(problem, device)
    survey = take_survey(reference)
    target = target or present_target(device)
    options = {"strict": strict, "sampler": Sampler(reference.module, survey.inputs.editable)}
    return reference, Space(problem, reference.function, survey.shapes, survey.gated, target, start, **options)


def load(candidate, folder):
    folder = folder / candidate.id
    candidate.write(folder)
    spec = importlib.util.spec_from_file_location(f"test_{candidate.id}", folder / candidate.entry)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    keep_handles_alive()
    spec.loader.exec_module(module)
    return module


def kernelarc(*arguments, cold=False, **options):
    """`cold` starts a new interpreter, as a user does. So does a machine with a GPU, which has the time."""
    if not (cold or torch.cuda.is_available()):
        return warm.run(list(map(str, arguments)), 600, **options)
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)


def json_of(*arguments, **options):
    finished = kernelarc(*arguments, "--json", **options)
    assert finished.returncode in (0, 1) and finished.stdout, finished.stderr
    return json.loads(finished.stdout)


@contextlib.contextmanager
def judge_for(problem, device, precision="tolerance", call_seconds=60):
    with open_judge(problem, device, Rules(precision=precision, limits=Limits(call_seconds))) as judge:
        yield judge


def assert_verdict(judge, body, status, *words, **fields):
    report = check_with(judge, candidate(body, **fields))
    assert report.status == status, report.reason
    assert all(word in report.reason for word in words), report.reason
    return report


def spilled_bytes(kernel):
    return int(re.search(r"(\d+) bytes spill stores", kernel.build("sm_90a").resources)[1])
