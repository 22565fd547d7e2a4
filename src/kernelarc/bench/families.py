"""Runs a campaign on paged prefill, NVFP4 attention or MoE backward, and times its export against a baseline."""

import functools
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelarc.bench.products import OURS, Timer, require_hopper
from kernelarc.campaign.opening import Observer
from kernelarc.campaign.run import optimize
from kernelarc.campaign.settings import Settings
from kernelarc.campaign.summary import Summary
from kernelarc.device import ceilings
from kernelarc.export.formats import export_python
from kernelarc.guard.ipc.packing import tensors
from kernelarc.problem.locate import load_problem
from kernelarc.problem.model import Record, Workload
from kernelarc.problem.reference import Reference
from kernelarc.runtime.imports.isolated import import_apart
from kernelarc.store.folder import read_campaign

Rivals = dict[str, Callable[[], Any]]
_ROUNDS = 15


class FamilyCase(Record):
    case: str
    seconds: dict[str, float]
    floor_seconds: float  # to read each input and write each output once, at the speed of a copy
    extra_bytes: int  # at its peak, beyond inputs and outputs


class FamilyReport(Record):
    campaign: Summary
    cases: list[FamilyCase]


def _dense_attention(reference: Reference, workload: Workload, inputs: list[Any]) -> Rivals:
    """Returns dense attention as the baseline. For ragged batches with few keys, it returns a write of the outputs."""
    q, k_cache, v_cache, _, _, pages, scale = inputs
    if workload.axes.get("ragged"):
        return {"writing the outputs": q.new_empty(q.nbytes + 4 * q[..., 0].numel(), dtype=torch.uint8).zero_}
    requests = workload.axes["requests"]
    dense = [x.view(requests, -1, *x.shape[-2:]).transpose(1, 2) for x in (q, k_cache[pages], v_cache[pages])]

    def attend() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.MATH):
            return F.scaled_dot_product_attention(
                dense[0], dense[1], dense[2], is_causal=True, scale=scale, enable_gqa=True
            )

    return {"dense cuDNN": attend}


def _compiled(reference: Reference, workload: Workload, inputs: list[Any]) -> Rivals:
    """Returns `torch.compile` as the baseline, even if it misses the tolerance, which a campaign would not allow."""
    torch.compiler.reset()
    return {"torch.compile": functools.partial(torch.compile(reference.function, dynamic=False), *inputs)}


def _eager(reference: Reference, workload: Workload, inputs: list[Any]) -> Rivals:
    return {"eager": functools.partial(reference.function, *inputs)}


# Each problem's budget in seconds, and its rivals.
_BENCHMARKS = {
    "paged-prefill": (60, _dense_attention),
    "nvfp4-attention": (60, _compiled),
    "moe-backward": (180, _eager),
}


def _bytes_used(call: Callable[[], Any], device: torch.device) -> tuple[int, int]:
    """Returns the bytes of a call's outputs, and its peak memory beyond them."""
    if device.type != "cuda":
        return sum(tensor.nbytes for tensor in tensors(call())), 0
    torch.cuda.reset_peak_memory_stats(device)
    outputs = call()
    extra = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    return sum(tensor.nbytes for tensor in tensors(outputs)), extra


def measure_beside_rivals(reference: Reference, kernel: Callable[..., Any], rounds: int = _ROUNDS) -> list[FamilyCase]:
    rivals = _BENCHMARKS[reference.problem.name][1]
    speed = ceilings.bytes_per_second(reference.device)
    # Tracing would slow the thousands of launches of an eager loop.
    timer = Timer(on_gpu=reference.device.type == "cuda", traces=rivals is not _eager)

    def case(workload: Workload, inputs: Sequence[Any]) -> FamilyCase:
        ours = functools.partial(kernel, *inputs)
        seconds = timer.medians({OURS: ours, **rivals(reference, workload, list(inputs))}, rounds)
        written, extra = _bytes_used(ours, reference.device)
        moved = written + sum(tensor.nbytes for tensor in tensors(inputs))
        return FamilyCase(case=workload.label, seconds=seconds, floor_seconds=moved / speed, extra_bytes=extra)

    return [case(workload, reference.draw(workload)) for workload in reference.problem.workloads if workload.timed]


def measure_family(name: str, device: torch.device, observer: Observer) -> FamilyReport:
    require_hopper(device)
    problem = load_problem(name)
    settings = Settings(budget=_BENCHMARKS[name][0], is_budget_firm=False, device=str(device))
    with tempfile.TemporaryDirectory() as folder, torch.cuda.device(device):
        campaign = Path(folder, "campaign")
        exported = Path(folder, "export")
        summary = optimize(problem, campaign, settings, observer, time.monotonic())
        with read_campaign(campaign) as store:
            kernel = import_apart(exported, export_python(store, exported).path.stem).run
        return FamilyReport(campaign=summary, cases=measure_beside_rivals(Reference(problem, device), kernel))
