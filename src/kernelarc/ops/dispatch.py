"""Whether a call may go straight to a kernel."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

HALVES = (torch.float16, torch.bfloat16)


def is_transformed() -> bool:
    """By `torch.func` or forward-mode differentiation, for which PyTorch's operators have rules."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_watched(A: Tensor) -> bool:
    """By a compiler or by autograd. Only then is the dispatcher worth its time, which exceeds a small kernel's."""
    is_plain = type(A) in (Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()
    return not is_plain or (A.requires_grad and torch.is_grad_enabled()) or torch._C._len_torch_dispatch_stack() > 0
