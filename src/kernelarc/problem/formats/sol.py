"""Reads a SOL-ExecBench folder: `definition.json` and `workload.jsonl`."""

import ast
import functools
import hashlib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, model_validator

from kernelarc.problem.errors import InputError
from kernelarc.problem.files import read_json, read_json_values, read_text, validate
from kernelarc.problem.formats import expression
from kernelarc.problem.fp4 import with_emulation
from kernelarc.problem.gathering import parse
from kernelarc.problem.keys import Written, likely_meant
from kernelarc.problem.model import Input, Problem, Tolerance, Workload
from kernelarc.problem.order import in_order_of_run

MAX_AXES = 200
_DTYPES = {"float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn_x2"}
_DTYPES |= {"int64", "int32", "int16", "int8", "uint8", "bool"}
_ALIASES = {"fp64": "float64", "double": "float64", "fp32": "float32", "float": "float32", "fp16": "float16"}
_ALIASES |= {"half": "float16", "bf16": "bfloat16", "float4_e2m1": "float4_e2m1fn_x2", "long": "int64"}
_RATIO_IS_IGNORED = "`required_match_ratio` is ignored, as in NVIDIA's harness: the key is `required_matched_ratio`"
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}
_TOLERANCES = {
    r"toleran|[ar]tol|(^|_)tols?($|_)|match(ed)?_?ratio|error_?cap|negative_?inf": (
        'each workload has its own, as in "tolerance": {"max_atol": 0.001, "max_rtol": 0.001}'
    )
}
_OF_THE_DEFINITION = {r"^(updates|checker_entrypoint|custom_inputs_entrypoint)$": "it belongs in definition.json"}


def _dtype(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in _DTYPES:
        raise ValueError(f"unknown dtype {text!r}")
    return name


class _Axis(Written):
    type: Literal["var", "const", "expr"]
    value: NonNegativeInt | None = None
    expression: str = ""


class _Tensor(Written):
    misplaced = _TOLERANCES | {"^value$": "a scalar's value belongs in each workload"}

    shape: list[str | NonNegativeInt] | None = None
    dtype: Annotated[str, AfterValidator(_dtype)]
    description: str | None = None


class _Definition(Written):
    unused = ("hf_id", "tags", "constraints", "type")
    misplaced = _TOLERANCES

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


class _Source(Written):
    misplaced = _TOLERANCES | {"^(shape|dtype)$": "an input's shape and dtype belong in definition.json"}

    type: Literal["random", "scalar", "safetensors", "custom"] = "random"
    value: bool | int | float | str | None = None
    path: str = ""
    tensor_key: str = ""

    @model_validator(mode="after")
    def _settle_type(self) -> "_Source":
        if self.type == "random" and (self.value is not None or self.path):
            implied: Literal["safetensors", "scalar"] = "safetensors" if self.path else "scalar"
            if "type" in self.model_fields_set:
                raise ValueError(f'a random input has no value or path; did you mean "type": "{implied}"?')
            self.type = implied
        return self


class _Tolerance(Written):
    is_closed = True

    max_atol: NonNegativeFloat = 0.01
    max_rtol: NonNegativeFloat = 0.01
    required_matched_ratio: float = Field(default=0.99, ge=0, le=1)
    required_match_ratio: float | None = None
    max_error_cap: NonNegativeFloat | None = None
    allow_negative_inf: bool = False


class _Workload(Written):
    misplaced = _TOLERANCES | _OF_THE_DEFINITION

    uuid: str | int | None = None
    axes: dict[str, NonNegativeInt] = {}
    inputs: dict[str, _Source] = {}
    tolerance: _Tolerance | None = None
    timed: bool = True


class _Trace(Written):
    """flashinfer-bench wraps each workload in one."""

    unused = ("definition", "solution", "evaluation")
    misplaced = _TOLERANCES | {"^(timed|axes|inputs)$": 'it belongs inside "workload"'}

    workload: _Workload


def read_folder(folder: Path) -> Problem:
    notes: list[str] = []
    definition, reference = _read_definition(folder, notes)
    files: dict[Path, str] = {}
    workloads: list[Workload] = []
    for place, value in read_json_values(folder / "workload.jsonl"):
        if isinstance(value, dict) and "workload" in value:
            written = validate(_Trace, value, place, notes).workload
        else:
            written = validate(_Workload, value, place, notes)
        try:
            workloads.append(_workload(written, len(workloads), definition, folder, files))
        except ValueError as error:
            raise InputError(f"{place}: {error}") from error
        if written.tolerance and written.tolerance.required_match_ratio is not None:
            notes.append(_RATIO_IS_IGNORED)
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
        notes=tuple(dict.fromkeys(notes)),
        files={digest: path for path, digest in files.items()},
    )


def _read_definition(folder: Path, notes: list[str]) -> tuple[_Definition, str]:
    """The definition, with its inputs and outputs in the reference's order, and that reference."""
    path = folder / "definition.json"
    beside = folder / "reference.py"
    definition = read_json(_Definition, path, notes)
    reference = definition.reference or read_text(beside)
    try:
        tree = parse(reference)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{path}: field reference: not valid Python: {error}") from error
    if definition.reference and beside.is_file() and not _is_same_code(tree, beside):
        notes.append("reference.py is not used: it differs from the `reference` field of definition.json, which is")
    if unknown := [name for name in definition.updates if name not in definition.inputs]:
        raise InputError(f"{path}: field updates: {unknown[0]!r} is not an input")
    try:
        inputs, outputs = in_order_of_run(tree, list(definition.inputs), list(definition.outputs))
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    if (inputs, outputs) != (list(definition.inputs), list(definition.outputs)):
        notes.append(
            f"definition.json has another order than the reference, whose order is used: "
            f"run({', '.join(inputs)}) returns {', '.join(outputs)}"
        )
        definition.inputs = {name: definition.inputs[name] for name in inputs}
        definition.outputs = {name: definition.outputs[name] for name in outputs}
    return definition, reference


def _is_same_code(tree: ast.Module, path: Path) -> bool:
    try:
        return ast.dump(tree) == ast.dump(parse(read_text(path)))
    except (InputError, SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def _scalar(value: Any, name: str, dtype: str) -> Any:
    """A value in quotes is read as the input's dtype."""
    if not isinstance(value, str):
        return value
    try:
        if dtype == "bool":
            return _TRUTHS[value.strip().lower()]
        return int(value) if "int" in dtype else float(value)
    except (KeyError, ValueError):
        raise ValueError(f"field inputs.{name}.value: {value!r} is not a value of type {dtype}") from None


def _check_input_names(written: _Workload, definition: _Definition) -> None:
    """Real workloads have spare inputs. But an input that a workload seems to leave out is drawn at random."""
    absent = [name for name in definition.inputs if name not in written.inputs]
    for name, source in written.inputs.items():
        if name in definition.inputs or not absent or source.type == "random":
            continue
        meant = likely_meant(name, absent) or absent[0]
        raise ValueError(f"field inputs: the definition has no input {name!r}; did you mean {meant!r}?")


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
    _check_input_names(written, definition)
    axes = _axes(written, definition)

    def size(axis: str) -> int:
        if axis not in axes:
            raise ValueError(f"field axes: no value for axis {axis!r}")
        return axes[axis]

    inputs = []
    for name, tensor in definition.inputs.items():
        source = written.inputs.get(name, _Source())
        digest = ""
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
                value=_scalar(source.value, name, tensor.dtype),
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
    parts = Path(written).parts
    start = folder.resolve()
    for skipped in range(len(parts)):
        is_bare_name = 0 < skipped == len(parts) - 1  # further up, that could be any other data set's file
        for root in [start] if is_bare_name else [start, *start.parents]:
            if (path := root.joinpath(*parts[skipped:])).is_file():
                return path
    raise ValueError(f"safetensors file {written!r} is not in {folder} or a folder above it")


def _digest(path: Path, files: dict[Path, str]) -> str:
    if path not in files:
        with path.open("rb") as file:
            files[path] = hashlib.file_digest(file, "sha256").hexdigest()
    return files[path]
