"""SOL-ExecBench's score, against baseline times that the user gives. It loads without torch."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from kernelarc.campaign.summary import SolScore, Summary
from kernelarc.problem.errors import InputError
from kernelarc.problem.files import read_json_values, read_text, validate
from kernelarc.problem.keys import Written, likely_meant
from kernelarc.problem.model import Problem
from kernelarc.store.names import OURS

_Milliseconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_COLUMNS = ("definition", "uuid", "baseline_ms")
_TIMES = ("baseline_ms", "sol_ms")
_LINES_ABOVE_THE_HEADER = 50
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+")  # thousands, or else a decimal comma


class Baseline(Written):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    definition: str
    uuid: str
    baseline_ms: _Milliseconds
    sol_ms: _Milliseconds | None = None


Baselines = dict[tuple[str, str], Baseline]  # by problem and workload


def read_baselines(path: Path) -> Baselines:
    """Where a workload has several, the fastest is its baseline."""
    is_table = path.suffix.lower() in (".csv", ".tsv") or not read_text(path).lstrip().startswith(("{", "["))
    rows = _csv_rows(path) if is_table else read_json_values(path)
    found = [validate(Baseline, row, place) for place, value in rows if (row := _flattened(value)) is not None]
    if not found:
        raise InputError(f"{path} holds no baseline time")
    return {(one.definition, one.uuid): one for one in sorted(found, key=lambda one: -one.baseline_ms)}


def _column(header: str) -> str:
    """`Baseline (ms)` and `baselineMs` are `baseline_ms`."""
    return re.sub(r"^(baseline|sol)(?:time|latency)?ms$", r"\1_ms", re.sub(r"[\W_]", "", header.lower()))


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """Its index, delimiter and columns. A title or Excel's `sep=` line may stand above it."""
    readings = [
        (index, delimiter, [_column(cell) for cell in line.split(delimiter)])
        for index, line in enumerate(lines[:_LINES_ABOVE_THE_HEADER])
        for delimiter in ",;\t|"
    ]
    index, delimiter, names = max(readings, key=lambda reading: len(set(_COLUMNS) & set(reading[2])))
    place = f"{path}, line {index + 1}"
    if missing := [name for name in _COLUMNS if name not in names]:
        wanted = "the columns are definition, uuid, baseline_ms and, if you have it, sol_ms"
        raise InputError(f"{place}: the header has no column {missing[0]}; {wanted}")
    if repeated := [name for name in Baseline.model_fields if names.count(name) > 1]:
        raise InputError(f"{place}: the header has two columns {repeated[0]}")
    if "sol_ms" not in names and (alike := [name for name in names if likely_meant(name, ["sol_ms"])]):
        raise InputError(f"{place}: unknown column {alike[0]!r}; did you mean sol_ms, in milliseconds?")
    return index, delimiter, names


def _csv_rows(path: Path) -> Iterator[tuple[str, Any]]:
    lines = io.StringIO(read_text(path)).readlines()
    if not "".join(lines).strip():
        return
    start, delimiter, names = _find_header(lines, path)
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    rows = {}
    try:
        for written in reader:
            row = [cell.strip() for cell in written]
            if any(row[len(names) :]):
                raise csv.Error("it has more cells than the header")
            cells = {name: cell for name, cell in zip(names, row, strict=False) if cell}
            if cells:
                rows[f"{path}, line {start + 1 + reader.line_num}"] = cells
    except csv.Error as error:
        raise InputError(f"{path}, line {start + 1 + reader.line_num}: {error}") from error
    times = [cells[name] for cells in rows.values() for name in _TIMES if name in cells]
    has_decimal_commas = delimiter == ";" or any(_has_decimal_comma(time) for time in times)
    for place, cells in rows.items():
        known = {name: cell for name, cell in cells.items() if name in Baseline.model_fields}
        yield place, known | {name: _number(known[name], has_decimal_commas, place) for name in _TIMES if name in known}


def _has_decimal_comma(text: str) -> bool:
    return text.rfind(",") > text.rfind(".") and not _GROUPED.fullmatch(text)


def _number(text: str, has_decimal_commas: bool, place: str) -> str:
    """With a decimal point, and no separator of thousands."""
    if text.rfind(",") <= text.rfind("."):
        return text.replace(",", "")
    if not has_decimal_commas:
        raise InputError(f"{place}: the comma in {text!r} could mark decimals or thousands: write a decimal point")
    return text.replace(".", "").replace(",", ".")


def _flattened(value: Any) -> Any:
    """A trace as a row; None for one that has no time."""
    match value:
        case {"workload": {"uuid": uuid}, "evaluation": {"status": "PASSED", "performance": {"latency_ms": time}}}:
            return {
                "definition": value.get("definition"),
                "sol_ms": value.get("sol_ms"),
                "uuid": uuid,
                "baseline_ms": time,
            }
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
    scores = {}
    own_floors = 0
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
