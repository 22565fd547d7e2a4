"""Mends a transposed convolution that was computed as a direct one, whose added zeros turn an infinity into NaN."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def mend_phases(
    phases: Tensor, witness: Tensor, source: Tensor, weight: Tensor, axes: Sequence[tuple[int, int, int]]
) -> Tensor:
    """Overwrites `phases` with the transposed convolution itself, unless `witness` is finite.

    `phases` has samples, channels, and then the steps and phases of each spatial axis. For each of those, `axes` has
    the size of the output, the padding, and where among the steps and phases the output starts.
    """
    if witness.isfinite():
        return phases
    strides = phases.shape[3::2]
    ones = [1] * len(axes)
    zeros = [0] * len(axes)
    uncut = torch.convolution(source, weight, None, strides, zeros, ones, True, zeros, 1)
    margins: list[int] = []
    for axis, (_, padding, start) in enumerate(axes):
        before = start - padding
        after = phases.shape[2 + 2 * axis] * strides[axis] - before - uncut.shape[2 + axis]
        margins = [before, after, *margins]
    return phases.copy_(F.pad(uncut, margins).reshape(phases.shape))
