"""The `projection` problem: cuBLASLt's heuristics, a table from its whole space, and the Hopper GEMM."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernelarc import ops
from kernelarc.bench.products import OURS, UNTUNED, Call, ProductCase, ProductReport, Timer, require_hopper
from kernelarc.device import cublaslt_search
from kernelarc.kernels.gemm import hopper
from kernelarc.problem.locate import load_problem
from kernelarc.problem.reference import Reference
from kernelarc.runtime.cuda import cublaslt

_HEURISTIC = "best heuristic"
_TABLE = "cuBLASLt table"
_HEURISTICS = 8


def _case(timer: Timer, x: Tensor, weight: Tensor, residual: Tensor) -> ProductCase:
    n, k = weight.shape
    device = x.get_device()
    product = cublaslt.Product(x.numel() // k, n, k, x.dtype, (False, k), (True, k), False, True, None)

    def library(algorithm: cublaslt.Algorithm) -> Tensor:
        return cublaslt.matmul(x, weight.T, residual=residual, algorithm=algorithm, tuned_on=cublaslt.platform(device))

    suggested = map(cublaslt.read_algorithm, cublaslt.Descriptors(product, device).heuristics(_HEURISTICS))
    entry = heuristic = timer.fastest(list(suggested), library)
    for field in cublaslt_search.FIELDS:
        entry = timer.fastest([entry, *cublaslt_search.alternatives(product, device, entry, field)], library)
    tiling = timer.tuned(x, weight, residual)
    calls: dict[str, Call] = {
        "eager": lambda: x @ weight.T + residual,
        _HEURISTIC: lambda: library(heuristic),
        _TABLE: lambda: library(entry),
        UNTUNED: lambda: ops.matmul(x, weight.T, residual=residual),
        OURS: lambda: hopper.matmul(x, weight.T, residual=residual, tiling=tiling),
    }
    label = f"{x.shape[0]} x {x.shape[1]}"
    expected = x.float() @ weight.float().T + residual
    return timer.case(label, calls, expected, {_HEURISTIC: heuristic, _TABLE: entry, OURS: tiling})


def measure_projection(device: torch.device, tell: Callable[[str], None]) -> ProductReport:
    require_hopper(device)
    reference = Reference(load_problem("projection"), device)
    cases = []
    with torch.cuda.device(device):
        torch.manual_seed(0)
        timer = Timer()
        for workload in reference.problem.workloads:
            tell(workload.label)
            cases.append(_case(timer, *reference.draw(workload)))
        return timer.report(_HEURISTIC, cases, [])
