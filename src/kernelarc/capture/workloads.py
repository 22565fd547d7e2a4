"""A problem's workloads, and the one file that holds their tensors."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

from kernelarc.capture.sizes import Sample
from kernelarc.problem import examples
from kernelarc.problem.errors import MachineError
from kernelarc.problem.model import Input, Tolerance, Workload
from kernelarc.runtime.interface import Interface


class Row(NamedTuple):
    """A workload whose tensors are not yet in a file."""

    sample: Sample
    kind: int  # rows of one kind differ only in their sizes
    label: str
    layouts: dict[str, Any]  # of each input; None for one that is generated

    def workload(self, index: int, weights: str, digest: str, tolerance: Tolerance) -> Workload:
        """`weights` names the input that holds them."""
        inputs = [
            Input(name=name, kind="weights" if name == weights else "example", digest=digest, layout=layout)
            if layout
            else Input(name=name, kind="custom", digest=digest)
            for name, layout in self.layouts.items()
        ]
        return Workload(
            id=str(index),
            label=self.label,
            axes={"example": self.kind} | self.sample.sizes,
            inputs=tuple(inputs),
            tolerance=tolerance,
            timed=self.sample.timed,
            span=self.sample.bucket,
        )


class Draft(NamedTuple):
    """A problem, before the user's own generator and checker are added."""

    head: str  # the reference's text before the runtime's helpers
    tail: str  # and after them
    rows: list[Row]
    interface: Interface
    outline: Any  # see `traces.Signature`
    taken: dict[int, tuple[int, str]]  # see `source.generator`


class TensorFile:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.weights: dict[str, Any] = {}  # the layout of each, by name

    def add(self, value: Any, weight: str | None = None) -> Any:
        """Returns its layout. A weight is saved once."""
        if weight is None:
            return examples.lay_out(value, self.tensors)
        if weight not in self.weights:
            self.weights[weight] = examples.lay_out(value, self.tensors)
        return self.weights[weight]

    def add_text(self, text: str) -> str:
        """Returns the key of its bytes."""
        layout = self.add(torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8))
        return str(layout["tensor"])

    def write(self, path: Path) -> str:
        """Returns the file's digest."""
        try:
            safetensors.torch.save_file(self.tensors, path)
        except safetensors.SafetensorError as error:
            raise MachineError(f"cannot write to {path}: {error}") from error
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def label_of(sample: Sample, tensors: Sequence[Any]) -> str:
    shapes = ["x".join(map(str, tensor.shape)) or "()" for tensor in tensors if isinstance(tensor, torch.Tensor)]
    label = ", ".join([*shapes[:3], "..."] if len(shapes) > 3 else shapes) or f"example {sample.example}"
    sizes = ", ".join(f"{name}={size}" for name, size in sample.sizes.items())
    return f"{sizes}: {label}" if sizes else label


def unlike(names: Sequence[str], wish: str) -> str:
    return wish + "_" * max((len(name) for name in names if name.startswith(wish)), default=0)
