"""`ops.geqrf` and `ops.qr` beside PyTorch, timed as GPU Mode's qr_v2 times its entries.

That is the mean time between two CUDA events, around calls on as many inputs as fill 256 MB, after 8 GB have been
written to empty the L2 cache. The host launches meanwhile, so little of its time counts. For the awkward shapes the
flush is short, and the host's time counts wherever it is the longer.
"""

import functools
import math
from collections.abc import Callable, Sequence
from statistics import fmean, geometric_mean
from typing import Any

import torch
from torch import Tensor

from kernelarc import ops
from kernelarc.bench.products import require_hopper
from kernelarc.kernels.qr import huge
from kernelarc.kernels.qr.tuning import PRECISIONS
from kernelarc.problem.locate import load_problem
from kernelarc.problem.model import Record, Workload
from kernelarc.problem.reference import Reference

_INPUT_BYTES = 256 << 20
_MOST_INPUTS = 50
_FLUSH_BYTES = 8 << 30
_SHORT_FLUSH_BYTES = 256 << 20
_ENOUGH_SECONDS = 0.1
_MOST_ROUNDS = 200
_OTHER_SHAPES = ((100, 100), (257, 257), (768, 768), (1280, 1280), (3072, 3072), (2048, 512))
# Where PyTorch comes closest: on both sides of each change of kernel, and where it has a batched one of its own.
_AWKWARD_SHAPES = (
    (8192, 32, 32),
    (8192, 33, 5),
    (8192, 64, 64),
    (2048, 65, 65),
    (2048, 129, 49),
    (8192, 100, 5),
    (8192, 5, 100),
    (1, 8, 8),
    (1, 513, 25),
    (1, 1025, 25),
    (1, 8000, 5),
    (1, 8193, 49),
    (1, 8193, 65),
    (1, 40_000, 5),
    (1, 50_000, 1),
    (1, 1_000_000, 1),
    (1, 5, 100_000),
    (1, 20_000, 2048),
)


class RankedCase(Record):
    case: str
    torch_seconds: float
    seconds: dict[str, float]  # by precision
    error: dict[str, float]  # by precision: the worst residual or loss of orthogonality, over the contest's limit


class OtherCase(Record):
    case: str
    torch_seconds: float
    seconds: float
    predicted_seconds: float | None = None  # from the contest's sizes on either side, at the same batch


class QrReport(Record):
    device: str
    ranked: list[RankedCase]
    speedup: dict[str, float]  # by precision, in geometric mean
    other_sizes: list[OtherCase]
    awkward_shapes: list[OtherCase]
    with_q: list[OtherCase]


def mean_seconds(function: Callable[[Tensor], Any], inputs: Sequence[Tensor], flush_bytes: int = _FLUSH_BYTES) -> float:
    function(inputs[0][:2])  # compiles, without spending seconds on PyTorch's whole batch
    rounds: list[float] = []
    while sum(rounds) < _ENOUGH_SECONDS and len(rounds) <= _MOST_ROUNDS:
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        inputs[0].new_empty(flush_bytes // 8, dtype=torch.int64).fill_(1)
        start.record()
        results = [function(matrices) for matrices in inputs]
        end.record()
        end.synchronize()
        del results
        rounds.append(start.elapsed_time(end) / 1e3)
    return fmean(rounds[1:] or rounds) / len(inputs)  # the first round also fills the allocator's cache


def _several(draw: Callable[[], Tensor]) -> list[Tensor]:
    first = draw()
    return [first, *(draw() for _ in range(min(_INPUT_BYTES // first.nbytes, _MOST_INPUTS) - 1))]


def _error(matrices: Tensor, factors: Tensor, tau: Tensor) -> float:
    """Returns the worst residual or loss of orthogonality, over the contest's limit."""
    n = matrices.shape[-1]
    matrices = matrices.double()
    q = huge.form_q(factors.double(), tau, n)  # far quicker on a large batch than `householder_product`
    norm = functools.partial(torch.linalg.matrix_norm, ord=1)
    residual = norm(factors.triu() - q.mT @ matrices) / norm(matrices) / 20
    loss = norm(q.mT @ q - torch.eye(n, device=q.device)) / 100
    return float(torch.maximum(residual, loss).max()) / (n * torch.finfo(torch.float32).eps)


def _ranked(reference: Reference, workload: Workload) -> RankedCase:
    inputs = _several(lambda: reference.draw(workload)[0])
    ours = {precision: functools.partial(ops.geqrf, precision=precision) for precision in PRECISIONS}
    kind = next((axis for axis in workload.axes if axis not in ("batch", "n", "decades")), "dense")
    return RankedCase(
        case=f"{workload.axes['batch']} x {workload.axes['n']}, {kind}",
        torch_seconds=mean_seconds(torch.geqrf, inputs),
        seconds={precision: mean_seconds(function, inputs) for precision, function in ours.items()},
        error={precision: _error(inputs[0], *function(inputs[0])) for precision, function in ours.items()},
    )


def _other_size(rows: int, columns: int, batches: dict[int, int]) -> OtherCase:
    """Times a size that the contest lacks, and predicts its time by a power law between the nearest contest sizes.

    A rectangle counts as the square that takes as much arithmetic.
    """
    size = (1.5 * rows * columns**2 - 0.5 * columns**3) ** (1 / 3)
    below = max(n for n in batches if n < size)
    above = min(n for n in batches if n > size)

    def inputs(*shape: int) -> list[Tensor]:
        return _several(lambda: torch.randn(batches[above], *shape, device="cuda"))

    low, high = (mean_seconds(ops.geqrf, inputs(n, n)) for n in (below, above))
    own = inputs(rows, columns)
    return OtherCase(
        case=f"{batches[above]} x {rows}" + (f" x {columns}" if rows != columns else ""),
        torch_seconds=mean_seconds(torch.geqrf, own[:1]),
        seconds=mean_seconds(ops.geqrf, own),
        predicted_seconds=low * (high / low) ** math.log(size / below, above / below),
    )


def _awkward(shape: tuple[int, int, int]) -> OtherCase:
    inputs = _several(lambda: torch.randn(shape, device="cuda"))
    theirs, ours = (mean_seconds(function, inputs, _SHORT_FLUSH_BYTES) for function in (torch.geqrf, ops.geqrf))
    return OtherCase(case=" x ".join(map(str, shape)), torch_seconds=theirs, seconds=ours)


def _with_q(batch: int, n: int) -> OtherCase:
    inputs = _several(lambda: torch.randn(batch, n, n, device="cuda"))
    theirs = mean_seconds(torch.linalg.qr, inputs[:1])
    return OtherCase(case=f"{batch} x {n}", torch_seconds=theirs, seconds=mean_seconds(ops.qr, inputs))


def measure_qr(device: torch.device, tell: Callable[[str], None]) -> QrReport:
    require_hopper(device)
    reference = Reference(load_problem("qr"), device)
    workloads = [workload for workload in reference.problem.workloads if workload.timed]
    batches = {workload.axes["n"]: workload.axes["batch"] for workload in workloads}
    with torch.cuda.device(device):
        torch.manual_seed(0)
        tell("The contest's cases. Each new size is compiled first.")
        ranked = [_ranked(reference, workload) for workload in workloads]
        tell("Other sizes.")
        other_sizes = [_other_size(rows, columns, batches) for rows, columns in _OTHER_SHAPES]
        awkward = [_awkward(shape) for shape in _AWKWARD_SHAPES]
        tell("With Q.")
        with_q = [_with_q(batch, n) for n, batch in batches.items()]
    speedup = {name: geometric_mean(case.torch_seconds / case.seconds[name] for case in ranked) for name in PRECISIONS}
    return QrReport(
        device=torch.cuda.get_device_name(device),
        ranked=ranked,
        speedup=speedup,
        other_sizes=other_sizes,
        awkward_shapes=awkward,
        with_q=with_q,
    )
