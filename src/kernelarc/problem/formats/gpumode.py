"""Reads a GPU Mode task folder: `task.yml`, and a `reference.py` with its generator and checker."""

import os
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import BaseModel, Field, FiniteFloat

from kernelarc.problem.errors import InputError
from kernelarc.problem.files import read_text, validate
from kernelarc.problem.fp4 import all_with_emulation
from kernelarc.problem.gathering import MAX_FILES, gather, parse
from kernelarc.problem.keys import Written
from kernelarc.problem.model import Input, Problem, Workload
from kernelarc.problem.one_file import embedding

TASK = "task.yml"
MAX_CASES = 1000
_REFERENCE = "reference.py"
_MAX_CHARACTERS = 1 << 20
_NOTE = "GPU Mode's own timer counts the cost of launching too; if your calls are short, use --objective wall"
_ADAPTER = """
CASES = {cases}


def run(data):
    return task_reference.ref_kernel(data)


def generate(axes, device):
    import torch

    case = CASES[axes["case"]]
    fresh = {{"seed": int(torch.randint(1 << 30, ()))}} if "seed" in case else {{}}
    return {{"data": task_reference.generate_input(**case | fresh)}}


def verify(inputs, outputs):
    import copy

    # On a copy, since a check may run a reference that writes to its input.
    answer = task_reference.check_implementation(copy.deepcopy(inputs["data"]), outputs["output"])
    is_right, message = answer if isinstance(answer, tuple) else (answer is True or answer == "", answer)
    return None if is_right else str(message or "no reason given")
"""

_Scalar = bool | int | FiniteFloat | Annotated[str, Field(max_length=200)]
_Case = Annotated[dict[str, _Scalar | Annotated[list[_Scalar], Field(max_length=256)]], Field(max_length=32)]


class _File(BaseModel):
    name: str
    source: str


class _Task(Written):
    unused = ("templates", "gpus")

    files: list[_File] = Field(default=[], max_length=MAX_FILES)
    description: str | None = None
    tests: list[_Case] | None = Field(default=None, max_length=MAX_CASES)
    benchmarks: list[_Case] = Field(min_length=1, max_length=MAX_CASES)
    multi_gpu: bool = False


def read_folder(folder: Path) -> Problem:
    task = _read_task(folder / TASK)
    if task.multi_gpu:
        raise InputError(f"{folder / TASK} is a multi_gpu task, and KernelArc runs each call on one device")
    listed = {file.name: folder / file.source for file in task.files if not file.source.startswith("@")}

    def read(name: str) -> str | None:
        path = listed.get(name, folder / name)
        return read_text(path) if name in listed or name == _REFERENCE or os.path.isfile(path) else None

    files = gather(_REFERENCE, read)
    try:
        parse(files[_REFERENCE])
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{listed.get(_REFERENCE, folder / _REFERENCE)} is not valid Python: {error}") from error
    if missing := [n for n in ("generate_input", "ref_kernel", "check_implementation") if n not in files[_REFERENCE]]:
        raise InputError(f"the reference.py of {folder} defines no {missing[0]}")
    # A test that differs from a benchmark only by its seed adds nothing, since every call gets a new one.
    timed = set(map(_label, task.benchmarks))
    cases = dict[str, _Case]()
    for case in (*task.benchmarks, *(task.tests or ())):
        cases.setdefault(_label(case), case)
    inputs = (Input(name="data", kind="custom"),)
    listing = "[\n" + "".join(f"    {case!r},\n" for case in cases.values()) + "]"
    return Problem(
        name=folder.resolve().name,
        description=(task.description or "").strip(),
        reference=embedding(all_with_emulation(files), _REFERENCE, "task_reference") + _ADAPTER.format(cases=listing),
        outputs={"output": "any"},
        workloads=tuple(
            Workload(id=str(index), label=label, axes={"case": index}, inputs=inputs, timed=label in timed)
            for index, label in enumerate(cases)
        ),
        generator="generate",
        checker="verify",
        notes=(_NOTE,),
    )


def _read_task(path: Path) -> _Task:
    if len(text := read_text(path)) > _MAX_CHARACTERS:
        raise InputError(f"{path} is larger than the limit of {_MAX_CHARACTERS >> 20} MB")
    try:
        written = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        place = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise InputError(
            f"{path}{place}: not valid YAML ({getattr(error, 'problem', type(error).__name__)})"
        ) from error
    return validate(_Task, written if isinstance(written, dict) else {}, str(path))


def _label(case: _Case) -> str:
    return " ".join(f"{name}={value}" for name, value in case.items() if name != "seed") or "the only case"
