"""The operators of the convolution kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelarc.kernels.convolution import epilogue as fused
from kernelarc.kernels.convolution import phases as phase_kernels
from kernelarc.kernels.convolution import relayout
from kernelarc.kernels.convolution.fp32 import launch
from kernelarc.ops.operators import Operator


def _convolution(source: Tensor, weight: Tensor, form: tuple[Any, ...]) -> Tensor:
    return torch.convolution(source, weight, None, *form)


def _with_epilogue(
    source: Tensor,
    weight: Tensor,
    form: tuple[Any, ...],
    shape: tuple[int, ...],
    extras: Sequence[Tensor],
    epilogue: Callable[..., Tensor],
) -> Tensor:
    stride, padding, dilation, is_transposed = form
    added = [0] * len(stride)
    if is_transposed:
        axes = zip(shape[2:], source.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
        added = [out - (size - 1) * step + 2 * pad - gap * (taps - 1) - 1 for out, size, taps, step, pad, gap in axes]
    sums = torch.convolution(source, weight, None, stride, padding, dilation, is_transposed, added, 1)
    return epilogue([sums], extras).contiguous()


def _mended(phases: Tensor, witness: Tensor, source: Tensor, weight: Tensor, axes: Sequence[Any]) -> Tensor:
    return phase_kernels.mend_phases(phases.clone(), witness, source, weight, axes)


CONVOLUTION = Operator("convolution", _convolution)
CONVOLUTION_WITH_EPILOGUE = Operator("convolution_with_epilogue", _with_epilogue)
MEND_PHASES = Operator("mend_phases", _mended, fake=lambda phases, *_: torch.empty_like(phases))
CHANNELS_LAST_CONVOLUTION = Operator("channels_last_convolution", fused.plain)
FP32_CONVOLUTION = Operator("fp32_convolution", launch.plain)
LAY_OUT_WEIGHTS = Operator("lay_out_weights", relayout.plain)
