"""A problem: a reference, its workloads, and what counts as correct."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from kernelarc.problem.errors import InputError


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class Tolerance(Record):
    atol: float = 0.01
    rtol: float = 0.01
    matched_ratio: float = 0.99
    error_cap: float | None = None
    allow_negative_inf: bool = False
    # With `none`, the numbers above mean nothing, and a candidate must be as accurate as the reference.
    source: Literal["stated", "none"] = "stated"

    @property
    def described(self) -> str:
        if self.source == "none":
            return "as accurate as the reference"
        return f"atol {self.atol:g}, rtol {self.rtol:g} on {self.matched_ratio:.0%}"


class Input(Record):
    """How one argument is made. A `custom` one comes from the problem's generator, and may be nested."""

    name: str
    kind: Literal["random", "scalar", "safetensors", "custom", "example", "weights"]
    shape: tuple[int, ...] | None = None  # None is a Python scalar
    dtype: str = "float32"
    description: str = ""
    value: bool | int | float | None = None
    path: str = ""  # of the safetensors file, as the workload gives it
    key: str = ""
    digest: str = ""  # of the safetensors file; `Problem.files` says where it is
    layout: Any = None  # of an `example`, which is varied for each call, or of `weights`: see examples.py


class Workload(Record):
    id: str
    label: str
    axes: dict[str, int]
    given_axes: tuple[str, ...] = ()  # those that the workload itself sets
    inputs: tuple[Input, ...]
    tolerance: Tolerance = Tolerance()
    timed: bool = True
    # The lowest and highest values of some axes. A timed workload's plan serves them all, and the check-only
    # workloads with the same `span` and the same other axes are samples of it.
    span: dict[str, tuple[int, int]] = {}


class Problem(Record):
    name: str
    description: str = ""
    reference: str  # Python source that defines `run`, and the generator and checker if any
    outputs: dict[str, str]  # name -> dtype
    workloads: tuple[Workload, ...]
    generator: str | None = None
    checker: str | None = None  # replaces the tolerances
    updates: tuple[str, ...] = ()  # inputs that are updated in place
    op_type: str = ""
    origin: Literal["folder", "function", "kernelbench"] = "folder"
    trains: bool = False  # its last input holds the gradients of the outputs: see docs/production.md
    flags: dict[str, Any] = {}  # torch's global flags, as a function's caller had them: see runtime/flags.py
    notes: tuple[str, ...] = Field(default=(), exclude=True)
    files: dict[str, Path] = Field(default={}, exclude=True)  # digest -> safetensors file

    @property
    def input_names(self) -> list[str]:
        return [argument.name for argument in self.workloads[0].inputs]

    def select(self, indices: list[int]) -> "Problem":
        count = len(self.workloads)
        if wrong := [index for index in indices if not 0 <= index < count]:
            raise InputError(f"{self.name} has workloads 0 to {count - 1}, and no workload {wrong[0]}")
        chosen = tuple(self.workloads[index] for index in sorted(set(indices)))
        if not any(workload.timed for workload in chosen):
            raise InputError("every chosen workload is check-only, so there is nothing to time")
        digests = {argument.digest for workload in chosen for argument in workload.inputs}
        files = {digest: path for digest, path in self.files.items() if digest in digests}
        return self.model_copy(update={"workloads": chosen, "files": files})
