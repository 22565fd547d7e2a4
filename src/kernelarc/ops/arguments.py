"""Checks a call's tensors against the names of their axes, since a kernel reads whatever it is told is there."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

INDICES = (torch.int32, torch.int64)
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Arguments:
    """An axis has the size, and the call has the device, of the first tensor that shows it."""

    def __init__(self, function: str) -> None:
        self._function = function
        self._device: torch.device | None = None
        self.sizes: dict[str, int] = {}

    def require(self, name: str, tensor: Any, axes: str | None, dtypes: Sequence[torch.dtype]) -> None:
        """`axes` is like "tokens, heads"; None allows any shape."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{self._function} takes a tensor as {name}, not a {type(tensor).__name__}")
        if tensor.dtype not in dtypes:
            raise TypeError(f"{self._function} takes {name} as {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
        self._device = self._device or tensor.device
        if tensor.device != self._device:
            raise ValueError(f"{self._function} has {name} on {tensor.device}, and other tensors on {self._device}")
        if axes is None:
            return
        names = axes.split(", ")
        found = dict(zip(names, tensor.shape, strict=False))
        if tensor.ndim != len(names) or any(self.sizes.get(axis, size) != size for axis, size in found.items()):
            wanted = ", ".join(f"{axis}={self.sizes[axis]}" if axis in self.sizes else axis for axis in names)
            raise ValueError(f"{self._function} takes {name} as [{wanted}], not {list(tensor.shape)}")
        self.sizes |= found

    def require_groups(self) -> None:
        heads = self.sizes["heads"]
        kv_heads = self.sizes["kv_heads"]
        if not kv_heads or heads % kv_heads:
            raise ValueError(f"{self._function} cannot share {kv_heads} heads of keys among {heads} of queries")
