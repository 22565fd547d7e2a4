"""Casts of many tensors, in a few launches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.torch_compat.core import foreach_copy


def cast_all(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Returns a contiguous copy of each, in that dtype."""
    casts = [tensor.new_empty(tensor.shape, dtype=dtype) for tensor in tensors]
    foreach_copy(casts, list(tensors))
    return casts
