"""A convolution on the quickest of cuDNN's kernels, without `torch.backends.cudnn.benchmark` for the whole process."""

from typing import Any

import torch
from torch import Tensor


def searched(source: Tensor, weight: Tensor, *form: Any) -> Tensor:
    """The first call at a shape times them. `form` is what `torch.convolution` takes after the bias.

    Torch remembers one choice for each shape and set of flags, however it was made. Asking for a deterministic kernel
    keeps this choice apart from the one that the rest of the program gets.
    """
    may_round = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    stride, padding, dilation, is_transposed, output_padding, groups = form
    return torch._convolution(
        source, weight, None, stride, padding, dilation, is_transposed, output_padding, groups,
        benchmark=True, deterministic=True, cudnn_enabled=torch.backends.cudnn.enabled, allow_tf32=may_round,
    )  # fmt: skip
