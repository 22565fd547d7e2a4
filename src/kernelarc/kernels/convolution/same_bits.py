"""A convolution with its channels last, which gives the bits that PyTorch gives with them first.

For channels that come first, cuDNN usually transposes both operands, runs the same kernel, and transposes the result.
"""

from typing import Any

import torch
from torch import Tensor

_is_same: dict[Any, bool] = {}  # by all that decides cuDNN's kernels


def _channels_first(source: Tensor, weight: Tensor, form: tuple[Any, ...]) -> Tensor:
    return torch.convolution(source.contiguous(), weight.contiguous(), None, *form)


def _gives_the_same_bits(source: Tensor, weight: Tensor, form: tuple[Any, ...]) -> bool:
    """On random numbers, any other order of a sum or rounding of an operand shows."""
    generator = torch.Generator(source.device)
    source, weight = (torch.empty_like(operand).normal_(generator=generator) for operand in (source, weight))
    return torch.equal(torch.convolution(source, weight, None, *form), _channels_first(source, weight, form))


def convolve(source: Tensor, weight: Tensor, *form: Any) -> Tensor:
    """The first call at a shape compares the two layouts. `form` is what `torch.convolution` takes after the bias."""
    precision = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    layouts = source.shape, source.stride(), weight.shape, weight.stride()
    key = source.device, source.dtype, layouts, repr(form), precision
    if key not in _is_same:
        _is_same[key] = _gives_the_same_bits(source, weight, form)
    result = torch.convolution(source, weight, None, *form) if _is_same[key] else _channels_first(source, weight, form)
    return result.contiguous(memory_format=torch.channels_last)
