"""What `inspect` prints."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kernelarc.problem.model import Input, Problem
from kernelarc.report.tables import make_console, say, table

if TYPE_CHECKING:
    from kernelarc.cli.portability import MoveReport


def moves_on(problem: Problem, architecture: str) -> "Sequence[MoveReport]":
    from kernelarc.cli import portability  # loads torch

    return portability.report_moves(problem, portability.parse_architecture(architecture))


def as_json(problem: Problem, moves: "Sequence[MoveReport] | None") -> dict[str, Any]:
    described = problem.model_dump(mode="json", exclude={"reference"}) | {"notes": problem.notes}
    return described if moves is None else described | {"moves": [move.model_dump() for move in moves]}


def _input(spec: Input) -> str:
    if spec.kind == "scalar":
        return f"{spec.name}={spec.value}"
    if spec.layout is not None:
        return f"{spec.name}: saved"
    if spec.kind == "custom" and spec.shape is None:
        return f"{spec.name}: from the generator"
    return f"{spec.name}: {spec.dtype}{'' if spec.shape is None else list(spec.shape)}"


def print_problem(problem: Problem, moves: "Sequence[MoveReport] | None") -> None:
    console = make_console()
    say(console, f"{problem.name}: {problem.description}" if problem.description else problem.name)
    rows = []
    for index, workload in enumerate(problem.workloads):
        rule = problem.checker or workload.tolerance.described
        label = workload.label if workload.timed else f"{workload.label} (check only)"
        rows.append([str(index), label, ", ".join(map(_input, workload.inputs)), rule])
    console.print(table(["", "workload", "inputs", "correct by"], rows, left=(1, 2, 3)))
    say(console, f"Outputs: {', '.join(f'{name}: {dtype}' for name, dtype in problem.outputs.items()) or 'none'}")
    if problem.updates:
        say(console, f"Updated in place: {', '.join(problem.updates)}")
    for note in problem.notes:
        say(console, f"Note: {note}")
    if moves is not None:
        rows = [[move.move, move.state, move.detail or move.summary] for move in moves]
        console.print("", table(["move", "state", ""], rows, left=(0, 1, 2)))
    console.print()
