"""Private names that tell where in a checkpoint a call is made."""

import torch

from .core import bindings


def has_saved_tensor_hooks() -> bool:
    return bindings._autograd._top_saved_tensors_default_hooks(False) is not None


def is_reentrant_first_pass() -> bool:
    """Whether this is the `forward` of an autograd Function, as the first pass of a reentrant checkpoint is."""
    return not (bindings._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_reentrant_recomputation() -> bool:
    """Whether a backward pass has made this call. The other kind of checkpoint does so under hooks of its own."""
    return bindings._current_autograd_node() is not None and not has_saved_tensor_hooks()
