"""What the commands share: options, exit statuses and JSON output."""

import contextlib
import enum
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

REJECTED = 1
UNUSABLE_INPUT = 2
MACHINE_FAULT = 3
INTERRUPTED = 130


def _library(text: str) -> Path:
    if not text:  # such as an unset variable. As a path, it would be the current folder
        raise typer.BadParameter("it is empty")
    return Path(text)


class Objective(enum.StrEnum):
    DEVICE = "device"
    WALL = "wall"


class Precision(enum.StrEnum):
    TOLERANCE = "tolerance"
    STRICT = "strict"


class Effort(enum.StrEnum):
    NONE = "none"
    MINIMAL = "minimal"
    LOW = "low"
    MEDIUM = "medium"
    HIGH = "high"
    XHIGH = "xhigh"
    MAX = "max"


class Benchmark(enum.StrEnum):
    ABLATION = "ablation"
    DECODER_LAYER = "decoder-layer"
    GEMM = "gemm"
    GUARD = "guard"
    MOE_BACKWARD = "moe-backward"
    NVFP4_ATTENTION = "nvfp4-attention"
    PAGED_PREFILL = "paged-prefill"
    PROJECTION = "projection"
    QR = "qr"


class Format(enum.StrEnum):
    PYTHON = "python"
    PACKAGE = "package"
    SOL = "sol"
    GPUMODE = "gpumode"
    KERNELBENCH = "kernelbench"


ProblemArgument = Annotated[
    str,
    typer.Argument(
        help="A SOL-ExecBench or GPU Mode folder, a KernelBench file; or demo, gemm, projection, decoder-layer or qr."
    ),
]
FolderArgument = Annotated[Path, typer.Argument(metavar="DIR", help="A campaign folder.")]
DeviceOption = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default the first GPU, if any.")]
WorkloadsOption = Annotated[str | None, typer.Option(help="Only these workloads, such as 0,3,7.")]
ObjectiveOption = Annotated[Objective | None, typer.Option(help="Time on the device (the default), or per call.")]
PrecisionOption = Annotated[Precision | None, typer.Option(help="strict rejects what the default only labels reduced.")]
SanitizeOption = Annotated[bool, typer.Option("--sanitize", help="Also run the result under compute-sanitizer.")]
CandidateArgument = Annotated[Path, typer.Argument(help="A .py file with `run(*inputs)`, or a solution.json.")]
BaselinesOption = Annotated[Path | None, typer.Option(help="Baseline times, as CSV or traces: adds a SOL score.")]
LibraryOption = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="DIR",
        parser=_library,
        help="A library of kernels, whose code you trust. By default $KERNELARC_LIBRARY.",
    ),
]
ForceOption = Annotated[bool, typer.Option("--force", help="Overwrite files that you wrote or edited.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Put JSON alone on standard output.")]


def print_json(value: Any) -> None:
    print(json.dumps(value), flush=True)


def stdout_reserved(reserved: bool) -> contextlib.AbstractContextManager[Any]:
    """A reference may print, and that must not land in the JSON."""
    return contextlib.redirect_stdout(sys.stderr) if reserved else contextlib.nullcontext()
