"""Whether a tensor suits the kernels for Hopper."""

import functools
import math

import torch
from torch import Tensor


def has_hopper(tensor: Tensor) -> bool:
    return tensor.is_cuda and _is_hopper(tensor.get_device())


@functools.cache
def _is_hopper(device: int) -> bool:
    return torch.cuda.get_device_capability(device) == (9, 0)


@functools.cache
def multiprocessors(device: int) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def is_in_units(tensor: Tensor) -> bool:
    """Its rows can be read 16 bytes at a time."""
    *outer, inner = tensor.stride()
    return inner == 1 and math.gcd(*outer, tensor.shape[-1]) * tensor.itemsize % 16 == tensor.data_ptr() % 16 == 0
