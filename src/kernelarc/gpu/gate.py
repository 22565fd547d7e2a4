"""Shape gating: what a call looks like, never what its tensors hold."""

import functools
from collections.abc import Hashable
from typing import Any

import torch


@functools.cache
def _architecture(device: int) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"


def describe(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        if value.requires_grad and torch.is_grad_enabled():
            return "needs a gradient"
        if not value.is_cuda:
            place = "cpu" if value.is_cpu else value.device.type
        elif (device := value.get_device()) == torch._C._cuda_getDevice():  # `current_device`, less its overhead
            place = _architecture(device)
        else:
            place = "another GPU"
        described = (place, value.dtype, tuple(value.shape))
        return described if value.is_contiguous() else (*described, value.stride())
    if isinstance(value, (list, tuple)):
        return tuple(map(describe, value))
    if isinstance(value, dict):
        return tuple(zip(value, map(describe, value.values()), strict=True))
    return repr(value)  # tells 1 from 1.0 from True


def signature(*inputs: Any) -> Hashable:
    return tuple(map(describe, inputs))
