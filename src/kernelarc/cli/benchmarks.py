"""Each benchmark, and its report in the terminal."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console

from kernelarc.bench.ablation.plot import draw
from kernelarc.bench.ablation.study import AblationReport, ArmResult, measure_ablation
from kernelarc.bench.decoder_layer import measure_decoder_layer
from kernelarc.bench.families import FamilyReport, measure_family
from kernelarc.bench.gemm import measure_gemm
from kernelarc.bench.guard import NoiseReport, measure_noise
from kernelarc.bench.products import OURS, ProductReport
from kernelarc.bench.projection import measure_projection
from kernelarc.bench.qr import OtherCase, QrReport, measure_qr
from kernelarc.campaign.wording import duration
from kernelarc.cli.live import Progress
from kernelarc.cli.options import Benchmark
from kernelarc.export.writing import check_file
from kernelarc.guard.devices import choose_device
from kernelarc.problem.errors import InputError
from kernelarc.problem.model import Record
from kernelarc.report.tables import make_console, print_summary, say, table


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


def print_products(console: Console, report: ProductReport) -> None:
    names = list(report.cases[0].seconds)
    rows = [
        [case.case, *(f"{case.seconds[name] * 1e6:.1f}" for name in names), f"{case.speedup(report.baseline):.3f}x"]
        for case in report.cases
    ]
    rows.append(["speed-up", *(f"{report.speedup[name]:.3f}x" for name in names), ""])
    console.print(table(["us", *names, "ours, tuned"], rows), "")
    if report.fp32:
        names = list(report.fp32[0].seconds)
        rows = [
            [case.case, *(f"{duration(case.seconds[name])}, {case.error[name]:.1e}" for name in names)]
            for case in report.fp32
        ]
        console.print(table(["FP32: time, error", *names], rows), "")
    say(console, f"On {report.device}, by {report.clock}. Speed-ups are over {report.baseline}, in geometric mean.")


def print_family(console: Console, report: FamilyReport) -> None:
    print_summary(console, report.campaign)
    rows = [
        [
            case.case,
            duration(ours := case.seconds[OURS]),
            f"{rival}: {duration(seconds)}",
            f"{seconds / ours:.2f}x",
            duration(case.floor_seconds),
            f"{case.extra_bytes / 1e6:.0f} MB",
        ]
        for case in report.cases
        for rival, seconds in case.seconds.items()
        if rival != OURS
    ]
    console.print("", table(["shape", OURS, "rival", "speed-up", "every byte once", "extra memory"], rows))


def print_ablation(console: Console, report: AblationReport) -> None:
    def needed(arm: ArmResult) -> str:
        value, low, high = (
            f">{report.candidates}" if count > report.candidates else f"{count:g}"
            for count in (arm.median.value, arm.median.low, arm.median.high)
        )
        return f"{value} ({low} to {high})"

    ratios = {
        arm: f"{found.value:.2f} ({found.low:.2f} to {found.high:.2f})" for arm, found in report.full_over.items()
    }
    rows = [
        [arms[0].arm, *map(needed, arms), ratios.get(arms[0].arm, "")]
        for arms in zip(*(problem.arms for problem in report.problems), strict=True)
    ]
    names = [problem.problem + (" (held out)" if problem.is_held_out else "") for problem in report.problems]
    console.print(table(["arm", *names, "the full method needs"], rows), "")
    say(
        console,
        f"Candidates to come within 2% of the best time: medians of {report.seeds} seeds, with 95% intervals. "
        f"This is {report.timings}.",
    )


def _progress(text: str) -> None:
    print(text, file=sys.stderr)


def _ablation(plot: Path, force: bool) -> AblationReport:
    if plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir():
        raise InputError(f"--plot is a .png, .svg or .pdf file in a folder that exists, not {plot}")
    check_file(plot, force=force)
    report = measure_ablation(_progress)
    draw(report, plot, force=force)
    _progress(f"Wrote {plot}")
    return report


def measure(
    name: Benchmark, device: str | None, plot: Path, force: bool
) -> tuple[Record, Callable[[Console, Any], None]]:
    """The report, and what prints it."""
    match name:
        case Benchmark.ABLATION:
            return _ablation(plot, force), print_ablation
        case Benchmark.DECODER_LAYER:
            return measure_decoder_layer(choose_device(device), Progress(make_console(stderr=True))), print_summary
        case Benchmark.MOE_BACKWARD | Benchmark.NVFP4_ATTENTION | Benchmark.PAGED_PREFILL:
            return measure_family(name, choose_device(device), Progress(make_console(stderr=True))), print_family
        case Benchmark.GEMM:
            return measure_gemm(choose_device(device), _progress), print_products
        case Benchmark.PROJECTION:
            return measure_projection(choose_device(device), _progress), print_products
        case Benchmark.GUARD:
            return measure_noise(choose_device(device), _progress), print_noise
        case Benchmark.QR:
            return measure_qr(choose_device(device), _progress), print_qr
