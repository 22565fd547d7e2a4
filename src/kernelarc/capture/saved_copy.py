"""The user's function, as a campaign keeps it for `load`. No export, brief, report or request holds it."""

from collections.abc import Callable
from typing import Any

import safetensors
import torch

from kernelarc.capture.naming import Holdings
from kernelarc.capture.serialize import serialize
from kernelarc.capture.workloads import TensorFile
from kernelarc.problem import examples
from kernelarc.problem.errors import InputError, one_line
from kernelarc.problem.model import Problem
from kernelarc.runtime.bridge import thawed


def save(function: Callable[..., Any], holdings: Holdings, file: TensorFile) -> dict[str, Any]:
    """Returns it as JSON, and adds its tensors to `file`. Only `load` needs it, so a failure is noted, not raised."""
    tensors: dict[str, torch.Tensor] = {}

    def name_of(tensor: torch.Tensor) -> str:
        if unusual := examples.first_unusual(tensor):
            raise TypeError(f"it holds {unusual}")
        tensors[holdings.name(tensor)] = tensor
        return holdings.name(tensor)

    try:
        saved = serialize(function, "the function", name_of, is_shared=False)
    except InputError as cause:
        return {"unsaved": str(cause)}
    described = {
        name: {
            "layout": file.add(tensor, name),
            "is_on_the_host": tensor.is_cpu,
            "is_parameter": isinstance(tensor, torch.nn.Parameter),
            "requires_grad": tensor.requires_grad,
        }
        for name, tensor in tensors.items()
    }
    return {"version": saved.version, "text": saved.text, "tensors": described}


def load(saved: dict[str, Any], problem: Problem, device: str) -> Callable[..., Any]:
    if "unsaved" in saved:
        raise InputError(f"{saved['unsaved']}. Export a package instead, and apply that to your function")
    tensors: dict[str, torch.Tensor] = {}
    if saved["tensors"]:
        [path] = problem.files.values()
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: _tensor(described, file, device) for name, described in saved["tensors"].items()}
    try:
        function: Callable[..., Any] = thawed(saved["version"], saved["text"], tensors.__getitem__)
    except Exception as error:
        raise InputError(f"the campaign's function cannot be loaded here: {one_line(error)}") from error
    return function


def _tensor(described: dict[str, Any], file: Any, device: str) -> torch.Tensor:
    place = "cpu" if described["is_on_the_host"] else device
    tensor: torch.Tensor = examples.rebuild(described["layout"], lambda key: file.get_tensor(key).to(place))
    if described["is_parameter"]:
        return torch.nn.Parameter(tensor, described["requires_grad"])
    return tensor.requires_grad_(described["requires_grad"])
