"""Each benchmark, and its report in the terminal."""

from collections.abc import Callable
from typing import Any

from rich.console import Console

from kernelarc.bench.guard import NoiseReport, measure_noise
from kernelarc.bench.qr import OtherCase, QrReport, measure_qr
from kernelarc.campaign.wording import duration
from kernelarc.cli.options import Benchmark
from kernelarc.cli.tables import say, table


def print_noise(console: Console, report: NoiseReport) -> None:
    rows = [[row.candidates, row.processes, f"{row.kept} of {row.tried}"] for row in report.rows]
    console.print(table(["candidates", "processes", "kept"], rows, left=(0, 1)), "")
    say(
        console,
        f"On {report.device}, by {report.clock}: the incumbent takes {duration(report.incumbent_seconds)}, "
        f"the margin is {report.margin:.2%}, and the gain measures {report.true_gain:.2%} over a long run.",
    )


def print_qr(console: Console, report: QrReport) -> None:
    def beside_torch(case: OtherCase) -> list[str]:
        return [
            case.case,
            duration(case.torch_seconds),
            duration(case.seconds),
            f"{case.torch_seconds / case.seconds:.1f}x",
        ]

    precisions = list(report.speedup)
    ranked = [
        [case.case, duration(case.torch_seconds), *(duration(case.seconds[name]) for name in precisions)]
        + [f"{case.error[name]:.1%}" for name in precisions]
        for case in report.ranked
    ]
    headers = ["batch x n", "torch.geqrf", *precisions, *(f"{name} error" for name in precisions)]
    console.print(table(headers, ranked), "")
    others = [
        [*beside_torch(case), f"{case.seconds / (case.predicted_seconds or 1):.2f}"] for case in report.other_sizes
    ]
    console.print(table(["other sizes", "torch.geqrf", "fp32", "speedup", "over predicted"], others), "")
    awkward = map(beside_torch, report.awkward_shapes)
    console.print(table(["batch x rows x columns", "torch.geqrf", "fp32", "speedup"], awkward), "")
    console.print(table(["with Q", "torch.linalg.qr", "fp32", "speedup"], map(beside_torch, report.with_q)), "")
    speedups = ", ".join(f"{name} {speedup:.1f}x" for name, speedup in report.speedup.items())
    say(console, f"On {report.device}, in geometric mean: {speedups}. Errors are shares of the contest's limits.")


BY_NAME: dict[Benchmark, tuple[Callable[..., Any], Callable[[Console, Any], None]]] = {
    Benchmark.GUARD: (measure_noise, print_noise),
    Benchmark.QR: (measure_qr, print_qr),
}
