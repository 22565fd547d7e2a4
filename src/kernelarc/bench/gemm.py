"""The Hopper GEMM beside cuBLAS on the shapes of the `gemm` problem, and FP32 by split precision."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernelarc import ops
from kernelarc.bench.products import OURS, UNTUNED, Call, ProductCase, ProductReport, Timer, require_hopper
from kernelarc.kernels.gemm import hopper
from kernelarc.problem.locate import load_problem
from kernelarc.problem.reference import Reference
from kernelarc.runtime.cuda import cublaslt

_CUBLAS = "cuBLAS"
_FP32_SIDE = 4096
_FP32_ROUNDS = 11


def _sixteen_bits(timer: Timer, a: Tensor, weight: Tensor) -> ProductCase:
    tiling = timer.tuned(a, weight)
    calls: dict[str, Call] = {
        _CUBLAS: lambda: a @ weight.T,
        UNTUNED: lambda: ops.matmul(a, weight.T),
        OURS: lambda: hopper.matmul(a, weight.T, tiling=tiling),
    }
    label = f"{len(a)} x {len(weight)} x {a.shape[1]}"
    return timer.case(label, calls, a.float() @ weight.float().T, {OURS: tiling})


def _scalings() -> dict[str, tuple[Tensor, Tensor]]:
    def powers_of_ten(*shape: int, decades: int) -> Tensor:
        return 10 ** (decades * (torch.rand(shape, device="cuda") - 0.5))

    side = _FP32_SIDE
    a, weight = torch.randn(2, side, side, device="cuda")
    inner = powers_of_ten(side, decades=30)
    return {
        "normal": (a, weight),
        "all positive": (a.abs(), weight.abs()),
        "rows over 30 decades": (a * powers_of_ten(side, 1, decades=30), weight * powers_of_ten(side, 1, decades=30)),
        "entries over 12": (a * powers_of_ten(*a.shape, decades=12), weight * powers_of_ten(*a.shape, decades=12)),
        "K over 30": (a * inner, weight / inner),
    }


def _fp32(timer: Timer, label: str, a: Tensor, weight: Tensor) -> ProductCase:
    """The error is the largest of any entry, as a share of the sum of its terms' sizes."""
    calls: dict[str, Call] = {
        _CUBLAS: lambda: a @ weight.T,
        "cuBLAS, may emulate": lambda: cublaslt.matmul(a, weight.T, may_emulate=True),
        OURS: lambda: ops.matmul(a, weight.T),
    }
    if cublaslt.library().cublasLtGetVersion() < 120900:  # it cannot emulate FP32 yet
        del calls["cuBLAS, may emulate"]
    exact = a.double() @ weight.double().T
    sizes = a.double().abs() @ weight.double().abs().T
    error = {name: float(((call() - exact).abs() / sizes).max()) for name, call in calls.items()}
    return ProductCase(case=label, seconds=timer.medians(calls, _FP32_ROUNDS), error=error)


def measure_gemm(device: torch.device, tell: Callable[[str], None]) -> ProductReport:
    require_hopper(device)
    reference = Reference(load_problem("gemm"), device)
    cases = []
    with torch.cuda.device(device):
        torch.manual_seed(0)
        timer = Timer()
        for workload in reference.problem.workloads:
            tell(workload.label)
            cases.append(_sixteen_bits(timer, *reference.draw(workload)))
        tell("FP32")
        return timer.report(_CUBLAS, cases, [_fp32(timer, label, *pair) for label, pair in _scalings().items()])
