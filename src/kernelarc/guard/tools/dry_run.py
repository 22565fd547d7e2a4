"""Tries a candidate where its GPU is absent: compiles it for that GPU, and then runs it on the CPU.

It rejects only what is certainly broken or far off. Whatever else goes wrong may be for want of the GPU.
"""

import importlib
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kernelarc.device.target import SHARED_MEMORY
from kernelarc.guard.ipc.packing import by_name, tensors
from kernelarc.guard.tools.process import Job, imported, read_job, run_under
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import one_line
from kernelarc.problem.gathering import CUDA_HELPER
from kernelarc.problem.model import Problem, Record, Workload
from kernelarc.problem.reference import Reference
from kernelarc.store.records import Failure

SECONDS = 90.0  # for each of its two steps
_FAR_OFF = 0.1  # the RMS of the errors, as a share of the reference's
_CAPABILITY = "KERNELARC_DRY_RUN"  # in the environment
_INTERPRETS = "TRITON_INTERPRET"
_MARK = "KernelArc dry run: "
_LONGEST_REASON = 1500


class _Step(Record):
    failure: Failure | None = None
    obstacle: str = ""  # why it did not get to the end


class DryRun(NamedTuple):
    failure: Failure | None
    note: str  # how far it got


def _elements(workload: Workload) -> int:
    shapes = (spec.shape or (spec.layout or {}).get("shape", ()) for spec in workload.inputs)
    return sum(map(math.prod, shapes))


def _step(job: Job, capability: int, *, interprets: bool) -> _Step:
    """Each takes a process, since Triton chooses between compiler and interpreter as it is imported."""
    environment = {_CAPABILITY: str(capability), _INTERPRETS: str(int(interprets)), "CUDA_VISIBLE_DEVICES": ""}
    printed = run_under((), job, SECONDS, environment, module=__name__)
    if printed is None:
        return _Step(obstacle=f"it took over {SECONDS:.0f} s")
    _, mark, said = printed.rpartition(_MARK)
    return _Step.model_validate_json(said.partition("\n")[0]) if mark else _Step(obstacle="its process crashed")


def dry_run(problem: Problem, candidate: Candidate, capability: int) -> DryRun:
    """On the smallest workload."""
    smallest = min(range(len(problem.workloads)), key=lambda index: _elements(problem.workloads[index]))
    job = Job(problem, candidate, torch.device("cpu"), [smallest])
    compiled = _step(job, capability, interprets=False)
    if compiled.failure or compiled.obstacle:
        return DryRun(compiled.failure, f"not fully compiled here, and not run ({compiled.obstacle})")
    ran = _step(job, capability, interprets=True)
    label = problem.workloads[smallest].label
    outcome = f"but not checked ({ran.obstacle})" if ran.obstacle else f"and roughly right on the CPU at {label}"
    return DryRun(ran.failure, f"compiled for sm_{capability}, {outcome}")


def _patch_cuda_helper(candidate: Candidate, launch: Callable[..., None], capability: int) -> None:
    """Before the candidate is imported, since that may compile its kernels."""
    if CUDA_HELPER in candidate.files:
        candidate.write(Path.cwd())
        sys.path.insert(0, str(Path.cwd()))
        helper: Any = importlib.import_module(Path(CUDA_HELPER).stem)
        helper.Kernel.__call__ = launch
        helper.architecture = lambda: f"sm_{capability}{'a' if capability >= 90 else ''}"


def _is_a_compilers(error: BaseException) -> bool:
    return any(kind.__name__ in ("CompilationError", "PTXASError") for kind in type(error).__mro__)


def _compile(job: Job, inputs: list[Any], capability: int) -> _Step:
    from kernelarc.device.offline_triton import compile_only

    _patch_cuda_helper(job.candidate, lambda *_, **__: None, capability)
    try:
        with compile_only(capability) as kernels:
            imported(job.candidate)(*inputs)
    except Exception as error:
        if not (_is_a_compilers(error) or isinstance(error, NameError)):
            raise
        reason = f"{type(error).__name__}: {error}"[-_LONGEST_REASON:]
        return _Step(failure=Failure(status="COMPILE_ERROR", reason=reason))
    needed = max((kernel.metadata.shared for kernel in kernels), default=0)
    if needed > (room := SHARED_MEMORY.get(capability, math.inf)):
        reason = f"a kernel needs {needed:,} bytes of shared memory, and sm_{capability} has {room:,}"
        return _Step(failure=Failure(status="COMPILE_ERROR", reason=reason))
    return _Step()


def _difference(found: list[torch.Tensor], expected: list[torch.Tensor]) -> Failure | None:
    shapes = [[list(tensor.shape) for tensor in results] for results in (found, expected)]
    if shapes[0] != shapes[1]:
        return Failure(status="INCORRECT_SHAPE", reason=f"it returns shapes {shapes[0]}, and not {shapes[1]}")
    for position, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if ours.dtype != theirs.dtype:
            return Failure(status="INCORRECT_DTYPE", reason=f"result {position} is {ours.dtype}, not {theirs.dtype}")
        if theirs.is_floating_point() and theirs.itemsize > 1:  # ties may decide integers and quantised values
            finite = theirs.isfinite()
            wanted = theirs[finite].double()
            error = (ours[finite].double() - wanted).norm()
            if not error <= _FAR_OFF * wanted.norm():
                share = float(error / wanted.norm())
                reason = f"on the CPU, the errors in result {position} are {share:.0%} of its RMS"
                return Failure(status="INCORRECT_NUMERICAL", reason=f"{reason}; `--no-dry-run` queues it anyway")
    return None


def _interpret(job: Job, reference: Reference, inputs: list[Any], capability: int) -> _Step:
    from kernelarc.device import emulator
    from kernelarc.device.triton_interpreter import mended

    expected, _ = reference.run(job.problem.workloads[job.workloads[0]], inputs)
    _patch_cuda_helper(job.candidate, emulator.launch, capability)
    with mended():
        found = imported(job.candidate)(*inputs)
    if job.problem.checker:
        return _Step(obstacle="only the problem's checker can judge its answer")
    names = list(job.problem.outputs)
    return _Step(failure=_difference(tensors(by_name(found, names)), tensors(by_name(expected, names))))


def _main() -> None:
    job = read_job()
    try:
        reference = Reference(job.problem, job.device)
        inputs = reference.draw(job.problem.workloads[job.workloads[0]])
        capability = int(os.environ[_CAPABILITY])
        if os.environ[_INTERPRETS] == "1":
            step = _interpret(job, reference, inputs, capability)
        else:
            step = _compile(job, inputs, capability)
    except Exception as error:
        step = _Step(obstacle=one_line(error))
    print(f"\n{_MARK}{step.model_dump_json()}")


if __name__ == "__main__":
    _main()
