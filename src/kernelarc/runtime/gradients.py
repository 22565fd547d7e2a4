"""A forward and a backward pass as one call, which the guard can judge. A reference that needs this holds a copy."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch


def with_tensors(change: Callable[[str, torch.Tensor], Any], value: Any, path: str) -> Any:
    """`change` gets each tensor with its path, such as `weights['bias']`."""
    if isinstance(value, torch.Tensor):
        return change(path, value)
    if isinstance(value, dict):
        return {key: with_tensors(change, item, f"{path}[{key!r}]") for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(with_tensors(change, item, f"{path}[{index}]") for index, item in enumerate(value))
    return value


def tensors_in(named: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    for name, value in named.items():
        with_tensors(found.setdefault, value, name)
    return found


def with_needs(inputs: Mapping[str, Any], paths: Collection[str]) -> dict[str, Any]:
    def leaf(path: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().requires_grad_() if path in paths else tensor

    return {name: with_tensors(leaf, value, name) for name, value in inputs.items()}


def differentiated(
    forward: Callable[..., Any], inputs: Mapping[str, Any], cotangents: Mapping[str, torch.Tensor]
) -> dict[str, Any]:
    """`cotangents` are the gradients of the outputs, by path."""
    with torch.enable_grad():
        outputs = tensors_in({"output": (returned := forward(*inputs.values()))})
        torch.autograd.backward([outputs[path] for path in cotangents], list(cotangents.values()))
    gradients = {f"gradient of {path}": leaf.grad for path, leaf in tensors_in(inputs).items() if leaf.requires_grad}
    return {"output": with_tensors(lambda _, tensor: tensor.detach(), returned, ""), **gradients}
