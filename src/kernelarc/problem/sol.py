"""Reads a SOL-ExecBench folder: `definition.json` and `workload.jsonl`."""

import ast
import functools
import hashlib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, NonNegativeFloat, NonNegativeInt

from kernelarc.problem import expression
from kernelarc.problem.errors import InputError
from kernelarc.problem.files import read_json, read_json_values, read_text, validate
from kernelarc.problem.fp4 import with_emulation
from kernelarc.problem.model import Input, Problem, Tolerance, Workload

MAX_AXES = 200
_DTYPES = {"float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn_x2"}
_DTYPES |= {"int64", "int32", "int16", "int8", "uint8", "bool"}
_ALIASES = {"fp64": "float64", "double": "float64", "fp32": "float32", "float": "float32", "fp16": "float16"}
_ALIASES |= {"half": "float16", "bf16": "bfloat16", "float4_e2m1": "float4_e2m1fn_x2", "long": "int64"}


def _dtype(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in _DTYPES:
        raise ValueError(f"unknown dtype {text!r}")
    return name


class _Axis(BaseModel):
    type: Literal["var", "const", "expr"]
    value: NonNegativeInt | None = None
    expression: str = ""


class _Tensor(BaseModel):
    shape: list[str | NonNegativeInt] | None = None
    dtype: Annotated[str, AfterValidator(_dtype)]
    description: str | None = None


class _Definition(BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    op_type: str | None = None
    axes: dict[str, _Axis] = Field(default={}, max_length=MAX_AXES)
    inputs: dict[str, _Tensor]
    outputs: dict[str, _Tensor]
    reference: str | None = None
    custom_inputs_entrypoint: str | None = None
    checker_entrypoint: str | None = None
    updates: list[str] = []


class _Source(BaseModel):
    type: Literal["random", "scalar", "safetensors", "custom"] = "random"
    value: bool | int | float | None = None
    path: str = ""
    tensor_key: str = ""


class _Tolerance(BaseModel):
    max_atol: NonNegativeFloat = 0.01
    max_rtol: NonNegativeFloat = 0.01
    required_matched_ratio: float = Field(default=0.99, ge=0, le=1)
    required_match_ratio: float | None = None
    max_error_cap: NonNegativeFloat | None = None
    allow_negative_inf: bool = False


class _Workload(BaseModel):
    uuid: str | int | None = None
    axes: dict[str, NonNegativeInt] = {}
    inputs: dict[str, _Source] = {}
    tolerance: _Tolerance | None = None
    timed: bool = True


def read_folder(folder: Path) -> Problem:
    definition = read_json(_Definition, folder / "definition.json")
    reference = definition.reference or read_text(folder / "reference.py")
    _check_names(definition, reference, folder / "definition.json")
    files: dict[Path, str] = {}
    workloads: list[Workload] = []
    notes = set()
    for place, value in read_json_values(folder / "workload.jsonl"):
        if isinstance(value, dict) and "workload" in value:  # flashinfer-bench wraps each in a trace
            value = value["workload"]
        written = validate(_Workload, value, place)
        try:
            workloads.append(_workload(written, len(workloads), definition, folder, files))
        except ValueError as error:
            raise InputError(f"{place}: {error}") from error
        if written.tolerance and written.tolerance.required_match_ratio is not None:
            notes.add("`required_match_ratio` is ignored, as in NVIDIA's harness: the key is `required_matched_ratio`")
    if not any(workload.timed for workload in workloads):
        raise InputError(f"{folder / 'workload.jsonl'} has no timed workload")
    return Problem(
        name=definition.name,
        description=definition.description or "",
        reference=with_emulation(reference, *(tensor.dtype for tensor in definition.inputs.values())),
        outputs={name: output.dtype for name, output in definition.outputs.items()},
        workloads=tuple(workloads),
        generator=definition.custom_inputs_entrypoint,
        checker=definition.checker_entrypoint,
        updates=tuple(definition.updates),
        op_type=definition.op_type or "",
        notes=tuple(notes),
        files={digest: path for path, digest in files.items()},
    )


def _check_names(definition: _Definition, reference: str, path: Path) -> None:
    try:
        ast.parse(reference)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{path}: field reference: not valid Python: {error}") from error
    if unknown := [name for name in definition.updates if name not in definition.inputs]:
        raise InputError(f"{path}: field updates: {unknown[0]!r} is not an input")


def _axes(written: _Workload, definition: _Definition) -> dict[str, int]:
    values = {name: axis.value for name, axis in definition.axes.items() if axis.value is not None} | written.axes
    expressions = {name: axis.expression for name, axis in definition.axes.items() if axis.type == "expr"}
    pending: set[str] = set()

    @functools.cache
    def resolve(name: str) -> int:
        if name in pending:
            raise ValueError(f"axis {name!r} is defined in terms of itself")
        if name in expressions:
            pending.add(name)
            value = expression.evaluate(expressions[name], resolve)
            pending.remove(name)
            return value
        if name not in values:
            raise ValueError(f"field axes: no value for axis {name!r}")
        return values[name]

    return {name: resolve(name) for name in definition.axes | values}


def _workload(
    written: _Workload, index: int, definition: _Definition, folder: Path, files: dict[Path, str]
) -> Workload:
    axes = _axes(written, definition)

    def size(axis: str) -> int:
        if axis not in axes:
            raise ValueError(f"field axes: no value for axis {axis!r}")
        return axes[axis]

    inputs = []
    for name, tensor in definition.inputs.items():
        source, digest = written.inputs.get(name, _Source()), ""
        if source.type == "scalar" and source.value is None:
            raise ValueError(f"field inputs.{name}.value is missing")
        if source.type == "custom" and not definition.custom_inputs_entrypoint:
            raise ValueError(f"input {name!r} is custom, but the definition has no custom_inputs_entrypoint")
        if source.type == "safetensors":
            digest = _digest(_find(source.path, folder), files)
        sizes = [size(d) if d in axes else expression.evaluate(str(d), size) for d in map(str, tensor.shape or [])]
        inputs.append(
            Input(
                name=name,
                kind=source.type,
                shape=None if tensor.shape is None else tuple(sizes),
                dtype=tensor.dtype,
                description=tensor.description or "",
                value=source.value,
                path=source.path,
                key=source.tensor_key,
                digest=digest,
            )
        )
    limits = written.tolerance or _Tolerance()
    return Workload(
        id=str(index if written.uuid is None else written.uuid),
        label=" ".join(f"{name}={value}" for name, value in written.axes.items()) or f"workload {index}",
        axes=axes,
        given_axes=tuple(written.axes),
        inputs=tuple(inputs),
        tolerance=Tolerance(
            atol=limits.max_atol,
            rtol=limits.max_rtol,
            matched_ratio=limits.required_matched_ratio,
            error_cap=limits.max_error_cap,
            allow_negative_inf=limits.allow_negative_inf,
        ),
        timed=written.timed,
    )


def _find(written: str, folder: Path) -> Path:
    """Data sets give paths from their own root, which may lie above the problem or inside the path."""
    parts, start = Path(written).parts, folder.resolve()
    for skipped in range(len(parts)):
        for root in (start, *start.parents):
            if (path := root.joinpath(*parts[skipped:])).is_file():
                return path
    raise ValueError(f"safetensors file {written!r} is not in {folder} or a folder above it")


def _digest(path: Path, files: dict[Path, str]) -> str:
    if path not in files:
        with path.open("rb") as file:
            files[path] = hashlib.file_digest(file, "sha256").hexdigest()
    return files[path]
