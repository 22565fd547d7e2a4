"""A check's verdict as SOL-ExecBench traces: JSON Lines, one a workload."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kernelarc.export.writing import write_file
from kernelarc.guard.check import CheckReport
from kernelarc.problem.model import Input, Problem, Workload
from kernelarc.store.names import EAGER, OURS


def _source(spec: Input) -> dict[str, Any]:
    details = {"scalar": {"value": spec.value}, "safetensors": {"path": spec.path, "tensor_key": spec.key}}
    return {"type": spec.kind, **details.get(spec.kind, {})}  # type: ignore[dict-item]


def _workload(workload: Workload) -> dict[str, Any]:
    limits = workload.tolerance
    return {
        "axes": {name: workload.axes[name] for name in workload.given_axes},
        "inputs": {spec.name: _source(spec) for spec in workload.inputs},
        "uuid": workload.id,
        "tolerance": {
            "max_atol": limits.atol,
            "max_rtol": limits.rtol,
            "required_matched_ratio": limits.matched_ratio,
            "max_error_cap": limits.error_cap,
            "allow_negative_inf": limits.allow_negative_inf,
        },
    }


def _evaluation(report: CheckReport, index: int) -> dict[str, Any]:
    """A verdict is about the whole candidate, so a rejection stands in every line. Its log names the workload."""
    correctness: dict[str, Any] | None = None
    performance = None
    if report.status == "PASSED":
        precision = report.precisions[index]
        correctness = precision.model_dump(include={"max_absolute_error", "max_relative_error"})
        correctness["extra"] = {"precision": precision.label, "error_multiple": precision.multiple}
        performance = {}  # a check-only workload has no times
        for times in (shape.times for shape in report.shapes if index in shape.workloads):
            performance = {"latency_ms": times[OURS] * 1e3, "reference_latency_ms": times[EAGER] * 1e3}
            performance["speedup_factor"] = times[EAGER] / times[OURS]
    elif report.status == "INCORRECT_NUMERICAL":
        correctness = {"extra": {"reason": report.reason}}
    return {
        "status": report.status,
        "environment": {"hardware": report.device, "libs": report.versions},
        "timestamp": datetime.now(UTC).isoformat(),
        "log": report.reason,
        "correctness": correctness,
        "performance": performance,
    }


def write_traces(problem: Problem, solution: str, report: CheckReport, path: Path, *, force: bool = False) -> None:
    traces = [
        {
            "definition": problem.name,
            "workload": _workload(workload),
            "solution": solution,
            "evaluation": _evaluation(report, index),
        }
        for index, workload in enumerate(problem.workloads)
    ]
    write_file(path, "".join(json.dumps(trace) + "\n" for trace in traces), force=force)
