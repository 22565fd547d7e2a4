"""Whether a call may go straight to a kernel."""

import functools

import torch
from torch import Tensor

from kernelarc.device.target import present_target
from kernelarc.runtime.torch_compat.core import count_dispatch_modes

HALVES = (torch.float16, torch.bfloat16)


def is_watched(A: Tensor) -> bool:
    """By a compiler or by autograd. Only then is the dispatcher worth its time, which exceeds a small kernel's."""
    is_plain = type(A) in (Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()
    return not is_plain or (A.requires_grad and torch.is_grad_enabled()) or count_dispatch_modes() > 0


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def triton_shared_memory(tensor: Tensor) -> int:
    """What a block may use on the tensor's device; 0 where the Triton kernels do not run."""
    return _shared_memory(tensor.device) if tensor.is_cuda else 0


@functools.cache
def _shared_memory(device: torch.device) -> int:
    target = present_target(device)
    return target.shared_memory if target.has_bf16_cores else 0
