"""Outputs that fill the device are compared a part at a time, since two whole sets would not fit."""

from typing import Any, NamedTuple

import torch

from kernelarc.runtime.torch_compat.core import pytree

_slice = torch.ops.aten.slice.Tensor  # taken before a candidate could replace it


class Part(NamedTuple):
    """Every `of`th row, from row `first`, of each tensor that has at least `least` elements; other tensors whole."""

    first: int
    of: int
    least: int

    def cut(self, outputs: Any) -> Any:
        """Views."""
        return pytree.tree_map(self._rows, outputs)

    def _rows(self, value: Any) -> Any:
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.numel() < self.least or not value.ndim:
            return value
        outer = [axis for axis, size in enumerate(value.shape[:-1]) if size >= self.of]
        return _slice(value, max(outer or range(value.ndim), key=value.size), self.first, None, self.of)
