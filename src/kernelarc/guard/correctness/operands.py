"""Walks over an operator's arguments and results. A pytree's walk takes several times as long as a small operator."""

import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.cache
def operator_name(func: Any) -> str:
    return str(func.__name__).partition(".")[0].removesuffix("_")


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """The same lists, tuples and dictionaries, with each leaf changed."""
    if isinstance(value, tuple):
        return tuple([mapped(change, item) for item in value])
    if isinstance(value, list):
        return [mapped(change, item) for item in value]
    if isinstance(value, dict):
        return {key: mapped(change, item) for key, item in value.items()}
    return change(value)
