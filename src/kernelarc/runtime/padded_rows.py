"""`nn.TransformerEncoder`'s inference on nested tensors, which zeroes padded rows, in a form that Dynamo can trace.

Under a compiler, the module leaves those rows as its layers computed them.
"""

from typing import Any

import torch
from torch import Tensor


def would_nest(
    encoder: Any, src: Tensor, mask: Tensor | None = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> bool:
    """Whether eager code would use nested tensors for this call, provided that all padding is on the right."""
    if src_key_padding_mask is None or mask is not None or src.dim() != 3 or src.is_nested:
        return False
    # Without `mask_check`, the module makes nested tensors under a compiler too.
    if not (getattr(encoder, "use_nested_tensor", False) and getattr(encoder, "mask_check", True)):
        return False
    first = encoder.layers[0]
    if first.training or torch.is_autocast_enabled() or not torch.backends.mha.get_fastpath_enabled():
        return False
    tensors = (src, *first.parameters())
    needs_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return not (needs_gradients or torch.overrides.has_torch_function(tensors))


def as_if_nested(
    encoder: Any, src: Tensor, mask: Tensor | None = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Any:
    output = src
    for layer in encoder.layers:
        output = layer(output, src_mask=mask, is_causal=bool(is_causal), src_key_padding_mask=src_key_padding_mask)
    is_padding = src_key_padding_mask != 0
    has_a_gap = (is_padding[:, :-1] & ~is_padding[:, 1:]).any()
    output = output.masked_fill((is_padding & ~has_a_gap)[..., None], 0)
    return output if encoder.norm is None else encoder.norm(output)
