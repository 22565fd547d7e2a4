"""Collects a result's built kernels for a package, by running it once on each workload in a process of its own."""

import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import torch

from kernelarc.compiler.codegen.decorators import AHEAD
from kernelarc.guard.compiler_caches import INDUCTOR
from kernelarc.problem.cache import private_cache
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError, MachineError
from kernelarc.problem.model import Problem
from kernelarc.problem.reference import Reference
from kernelarc.runtime.built import ARCHIVE, BUILT, GROUP, inductor_member
from kernelarc.runtime.imports.unpacking import unpacked
from kernelarc.runtime.plans import import_anew
from kernelarc.store.folder import read_campaign

_NEEDED_BY_TRITON = (".cubin", ".json", ".so")  # the others are steps on the way


def campaign_kernels(result: Candidate, folder: Path) -> dict[str, bytes]:
    """Returns the built kernels of a campaign's result. If that cannot run here, it warns and returns none."""
    try:
        with read_campaign(folder) as store:
            problem = store.problem()
            is_gpu = store.setups()[store.setting("setup")].is_gpu
        assert problem
        return built_kernels(result, problem, "cuda" if is_gpu else "cpu")
    except (InputError, MachineError) as error:
        warnings.warn(f"the package carries no built kernels, so its first call compiles: {error}", stacklevel=2)
        return {}


def built_kernels(result: Candidate, problem: Problem, device: str) -> dict[str, bytes]:
    """Returns a result's built kernels, by their paths beside its files."""
    if device == "cpu" and not any(name.endswith(f"{AHEAD.replace('.', '/')}.py") for name in result.files):
        return {}  # any other code for a CPU is found again only by asking the C++ compiler
    if device == "cuda" and not torch.cuda.is_available():
        raise MachineError("they are built on a GPU, and there is none here")
    with tempfile.TemporaryDirectory(dir=private_cache("exports")) as scratch:
        environment = {"TORCHINDUCTOR_CACHE_DIR": str(private_cache(INDUCTOR))} | dict(os.environ)
        environment |= {"TRITON_CACHE_DIR": f"{scratch}/triton", "PYTHONPATH": os.pathsep.join(sys.path)}
        request = pickle.dumps((result, problem, device, torch.get_num_threads(), Path(scratch)))
        done = subprocess.run([sys.executable, "-m", __name__], input=request, env=environment, capture_output=True)
        if done.returncode:
            lines = done.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {done.returncode}"]
            raise MachineError(f"the result does not run here ({lines[-1][:300]})")
        files = [path for path in sorted(Path(scratch, BUILT).rglob("*")) if path.is_file()]
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in files}


def _collect(result: Candidate, problem: Problem, device: str, threads: int, scratch: Path) -> None:
    torch.set_num_threads(threads)
    reference = Reference(problem, torch.device(device))
    folder = unpacked(result.files)
    sys.path.insert(0, str(folder))
    run = getattr(import_anew(folder / result.entry), result.function)
    with torch.no_grad():
        for workload in problem.workloads:
            run(*reference.draw(workload))
    built = scratch / BUILT
    built.mkdir()
    modules = [vars(module) for name, module in sys.modules.items() if name.endswith((".aoti", "nvrtc", "_cuda"))]
    for entry in {entry for names in modules for entry in names.get("USED_ENTRIES", ()) if entry.exists()}:
        (built / entry.parent.name).mkdir(exist_ok=True)
        copy = shutil.copytree if entry.is_dir() else shutil.copyfile
        copy(entry, built / entry.parent.name / entry.name)
    members = _triton_files(scratch / "triton")
    if device == "cuda" and (artefacts := torch.compiler.save_cache_artifacts()):
        members[inductor_member()] = artefacts[0]
    if members:
        (built / ARCHIVE).write_bytes(_zipped(members))


def _triton_files(cache: Path) -> dict[str, bytes]:
    """Returns what Triton needs of its cache. A kernel's list of files keeps only their names, not their paths."""
    members = {}
    for path in sorted(cache.glob("*/*")):
        name = path.relative_to(cache).as_posix()
        if path.name.startswith(GROUP):
            files = json.loads(path.read_bytes())["child_paths"]
            members[name] = json.dumps([file for file in files if file.endswith(_NEEDED_BY_TRITON)]).encode()
        elif path.suffix in _NEEDED_BY_TRITON:
            members[name] = path.read_bytes()
    return members


def _zipped(members: dict[str, bytes]) -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # without the date
    return data.getvalue()


if __name__ == "__main__":
    _collect(*pickle.load(sys.stdin.buffer))
