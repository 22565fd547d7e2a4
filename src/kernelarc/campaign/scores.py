"""SOL-ExecBench's score, against baseline times that the user gives. It loads without torch."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from kernelarc.campaign.summary import SolScore, Summary
from kernelarc.problem.errors import InputError
from kernelarc.problem.files import read_json_values, read_text, validate
from kernelarc.problem.model import Problem
from kernelarc.store.names import OURS

_Milliseconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Baseline(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    definition: str
    uuid: str
    baseline_ms: _Milliseconds
    sol_ms: _Milliseconds | None = None


Baselines = dict[tuple[str, str], Baseline]  # by problem and workload


def read_baselines(path: Path) -> Baselines:
    """Where a workload has several, the fastest is its baseline."""
    rows = _csv_rows(path) if path.suffix.lower() in (".csv", ".tsv") else read_json_values(path)
    found = [validate(Baseline, row, place) for place, value in rows if (row := _flattened(value)) is not None]
    if not found:
        raise InputError(f"{path} holds no baseline time")
    return {(one.definition, one.uuid): one for one in sorted(found, key=lambda one: -one.baseline_ms)}


def _csv_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """A spreadsheet that separates by semicolons or tabs may write decimal commas."""
    text = read_text(path)
    rows = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=text.lstrip().partition("\n")[0].count))
    filled = ([cell.strip() for cell in row] for row in rows if "".join(row).strip())
    try:
        names = [name.lower() for name in next(filled, [])]
        for row in filled:
            if any(row[len(names) :]):
                raise csv.Error("it has more cells than the header")
            cells = {name: cell for name, cell in zip(names, row, strict=False) if cell}
            times = {name: cell.replace(",", ".") for name, cell in cells.items() if name.endswith("_ms")}
            yield f"{path}, line {rows.line_num}", cells | times
    except csv.Error as error:
        raise InputError(f"{path}, line {rows.line_num}: {error}") from error


def _flattened(value: Any) -> Any:
    """A trace as a row; None for one that has no time."""
    match value:
        case {"workload": {"uuid": uuid}, "evaluation": {"status": "PASSED", "performance": {"latency_ms": time}}}:
            return value | {"uuid": uuid, "baseline_ms": time}
        case {"workload": dict(), "evaluation": _}:
            return None
    return value


def sol_score(ours: float, baseline: float, floor: float) -> float:
    """A half at the baseline's time, and 1 at the floor."""
    if ours <= floor:
        return 1.0
    return max(baseline - floor, 0) / (max(baseline - floor, 0) + ours - floor)


def scored(summary: Summary, problem: Problem, baselines: Baselines | None) -> Summary:
    """Only a closing measurement is scored."""
    if baselines is None or not (summary.setup and summary.shapes):
        return summary
    scores, own_floors = {}, 0
    for shape, facts in zip(summary.shapes, summary.setup.shapes, strict=True):
        for workload in (problem.workloads[index] for index in shape.workloads):
            if given := baselines.get((problem.name, workload.id)):
                floor = given.sol_ms / 1e3 if given.sol_ms else facts.floor
                scores[workload.id] = sol_score(shape.times[OURS], given.baseline_ms / 1e3, floor)
                own_floors += not given.sol_ms
    notes = list(summary.notes)
    if missing := sum(len(shape.workloads) for shape in summary.shapes) - len(scores):
        notes.append(f"--baselines has no time for {missing} of the workloads of {problem.name}, so they have no score")
    if own_floors:
        notes.append(f"{own_floors} workloads have no sol_ms, and are scored against this device's roofline")
    score = SolScore(mean=fmean(scores.values()), workloads=scores) if scores else None
    return summary.model_copy(update={"sol_score": score, "notes": notes})
