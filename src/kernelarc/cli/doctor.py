"""What this machine has, found by trying it."""

import os
import platform
import shutil
import tempfile
from collections.abc import Callable
from typing import Literal

import torch
import triton

from kernelarc.device.target import present_target
from kernelarc.guard import devices
from kernelarc.guard.check import check
from kernelarc.guard.judge.evaluation import Rules, eager_submission
from kernelarc.guard.runner import clocks
from kernelarc.problem.cache import cache_folder, private_cache, writing_to
from kernelarc.problem.errors import MachineError, one_line
from kernelarc.problem.locate import load_problem
from kernelarc.problem.model import Record
from kernelarc.runtime.cuda import cublaslt, nvrtc


class Finding(Record):
    subject: str
    state: Literal["ok", "limited", "broken"]
    detail: str


def _compiler(variable: str, default: str) -> str:
    if not (found := shutil.which(os.environ.get(variable, default))):
        raise MachineError(f"no {os.environ.get(variable, default)} on the PATH; install it (apt install {default})")
    return found


def _gpu(device: torch.device) -> str:
    if device.type != "cuda":
        raise MachineError(devices.unusable_gpu() or "none in use, so only the moves for a CPU apply")
    devices.require_shareable(device)
    target = present_target(device)
    return f"{target.name} (sm_{target.capability}), CUDA {torch.version.cuda}"


def _cupti() -> str:
    if not clocks.has_cupti():
        raise MachineError(f"none was found for CUDA {torch.version.cuda}, so CUDA events do the timing")
    return "times the device's own activity"


def _nvrtc() -> str:
    wanted = str(torch.version.cuda).partition(".")[0]
    advice = f"pip install 'cuda-bindings=={wanted}.*'"
    try:
        major, minor = nvrtc.version()
    except Exception as error:
        raise MachineError(f"{one_line(error)}; for torch's own, {advice}") from error
    if str(major) != wanted:
        raise MachineError(f"it is of CUDA {major}, and torch of CUDA {wanted}: remove the other NVRTC, and {advice}")
    return f"CUDA {major}.{minor}"


def _cache() -> str:
    folder = private_cache("references")
    with writing_to(folder), tempfile.TemporaryFile(dir=folder) as file:
        file.write(b"?")
    return str(cache_folder())


def _guard(device: torch.device) -> str:
    problem = load_problem("demo").select([0])
    report = check(problem, eager_submission(problem).candidate, device, Rules())
    if report.status != "PASSED":
        raise MachineError(report.reason)
    return f"judged a candidate on {report.device}, by {report.clock}"


def examine(device: torch.device) -> list[Finding]:
    software = f"Python {platform.python_version()}, torch {torch.__version__}, Triton {triton.__version__}"
    probes: list[tuple[str, Callable[[], str], Literal["limited", "broken"]]] = [
        ("software", lambda: software, "broken"),
        ("GPU", lambda: _gpu(device), "limited"),
        ("cache", _cache, "broken"),
    ]
    if device.type == "cuda":
        probes += [("CUPTI", _cupti, "limited"), ("cuBLASLt", lambda: cublaslt.platform(device.index), "limited")]
        probes += [("NVRTC", _nvrtc, "limited")]
        probes += [("C compiler, for Triton", lambda: _compiler("CC", "gcc"), "limited")]
    else:
        probes += [("C++ compiler, for torch.compile", lambda: _compiler("CXX", "g++"), "limited")]
    findings = []
    for subject, probe, otherwise in [*probes, ("guard", lambda: _guard(device), "broken")]:
        try:
            findings.append(Finding(subject=subject, state="ok", detail=probe()))
        except Exception as error:
            detail = str(error) if isinstance(error, MachineError) else one_line(error)
            findings.append(Finding(subject=subject, state=otherwise, detail=detail))
    return findings
