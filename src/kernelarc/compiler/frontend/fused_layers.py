"""Traces the fused call of `nn.TransformerEncoderLayer` as its products, so that moves can see those."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ARGUMENTS = 20  # with which `torch.nn` makes the fused call
_KEY_PADDING = 1  # a type of mask, which has one row for each sequence


def _attention(x: Tensor, heads: int, weights: Any, mask: Tensor | None, mask_type: int | None) -> Tensor:
    """Any value but 0 in the mask hides its key."""
    packed, packed_bias, out, out_bias = weights
    q, k, v = (
        part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in F.linear(x, packed, packed_bias).chunk(3, -1)
    )
    if mask is not None:
        mask = mask[:, None, None] == 0 if mask_type == _KEY_PADDING else mask == 0
    return F.linear(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2), out, out_bias)


def _encoder_layer(x: Tensor, width: int, heads: int, *args: Any) -> Tensor:
    *weights, is_gelu, is_norm_first, epsilon = args[:7]
    scale_1, shift_1, scale_2, shift_2, up, up_bias, down, down_bias, mask, mask_type = args[7:]

    def attend(h: Tensor) -> Tensor:
        return _attention(h, heads, weights, mask, mask_type)

    def feed_forward(h: Tensor) -> Tensor:
        h = F.linear(h, up, up_bias)
        h = F.gelu(h, approximate="tanh" if h.is_cuda else "none") if is_gelu else h.relu()  # as cuBLASLt has it
        return F.linear(h, down, down_bias)

    for step, scale, shift in ((attend, scale_1, shift_1), (feed_forward, scale_2, shift_2)):
        if is_norm_first:
            x = x + step(F.layer_norm(x, [width], scale, shift, epsilon))
        else:
            x = F.layer_norm(x + step(x), [width], scale, shift, epsilon)
    return x


class AsPlainCalls(TorchFunctionMode):
    """A module avoids its fused call under a trace, but a graph from Dynamo has made it already."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_fused_layer = getattr(function, "__name__", "") == "_transformer_encoder_layer_fwd"
        plain = _encoder_layer if is_fused_layer and len(args) == _ARGUMENTS else function
        return plain(*args, **kwargs or {})
