"""The operator of casts that run together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernelarc.ops.operators import Operator


def _definition(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [tensor.to(dtype, memory_format=torch.contiguous_format, copy=True) for tensor in tensors]


CAST_ALL = Operator("cast_all", _definition)
