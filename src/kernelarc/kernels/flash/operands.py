"""Operands of [batch, heads, length, size], as the kernels read and write them."""

import torch
from torch import Tensor

from ..cuda.tensor_maps import tensor_map

TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
UNIT = 8  # numbers in 16 bytes
_PANEL = 64  # columns that the copy engine fetches at once


def empty_heads(like: Tensor) -> Tensor:
    """Its memory is laid out as [batch, length, heads, size]."""
    batch, heads, length, size = like.shape
    return like.new_empty((batch, length, heads, size)).transpose(1, 2)


def aligned(tensor: Tensor) -> Tensor:
    """The kernels read rows that are dense and start at multiples of 16 bytes."""
    strides = [stride for size, stride in zip(tensor.shape[:3], tensor.stride(), strict=False) if size > 1]
    if tensor.stride(3) == 1 and tensor.data_ptr() % 16 == 0 and all(one > 0 and one % UNIT == 0 for one in strides):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def heads_map(tensor: Tensor, rows: int) -> bytes:
    """For Hopper's copy engine, to fetch so many rows of one head."""
    strides = tuple(tensor.stride(axis) if tensor.shape[axis] > 1 else UNIT for axis in (2, 1, 0))
    return tensor_map(tensor.data_ptr(), tuple(tensor.shape)[::-1], strides, (_PANEL, rows, 1, 1))
