"""A norm of each row, as the kernels that fuse one describe it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Norm(NamedTuple):
    """An RMS norm or a layer norm of each row, in FP32. Its weight and its bias are given beside it."""

    epsilon: float
    is_centred: bool = False  # a layer norm
    offset: float = 0.0  # is added to the weight
    rounds_first: bool = False  # the weight and the bias are applied in 16 bits


def normalised(a: Tensor, norm: Norm | None, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    if norm is None:
        return a
    x = a.to(torch.promote_types(a.dtype, torch.float32))
    if norm.is_centred:
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon)
    if norm.rounds_first:
        x = x.to(a.dtype)
    if weight is not None:
        x = x * (weight.to(x.dtype) + norm.offset if norm.offset else weight)
    if bias is not None:
        x = x + bias
    return x.to(a.dtype)
