"""What the CUDA kernels share: their geometry, their epilogue, and the same arithmetic as plain PyTorch calls."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..gemm import launch
from ..gemm.hopper import ACTIVATIONS

TYPES = launch.TYPES | {torch.float32: "f32"}


class Axis(NamedTuple):
    """A spatial axis. Its padding is zeros."""

    stride: int = 1
    before: int = 0
    after: int = 0
    dilation: int = 1

    def size(self, length: int, taps: int) -> int:
        return (length + self.before + self.after - self.dilation * (taps - 1) - 1) // self.stride + 1


class Epilogue(NamedTuple):
    """`activation((sum + bias - mean) / sqrt(variance + epsilon) * scale + shift) + residual`.

    Each part may be absent. The first five have a number for each channel, in the source's dtype or in FP32.
    """

    bias: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    epsilon: float = 0.0
    activation: str | None = None
    residual: Tensor | None = None
    residual_first: bool = False  # it comes before the activation

    def macros(self, dtype: torch.dtype) -> dict[str, Any]:
        vectors = zip(self._fields, self[:5], strict=False)
        widths = {name.upper(): 0 if vector is None else vector.itemsize for name, vector in vectors}
        residual = {"RESIDUAL": self.residual is not None, "RESIDUAL_FIRST": self.residual_first}
        return {"TYPE": TYPES[dtype], "ACTIVATION": self.activation or "none", **widths, **residual}

    def dense(self) -> "Epilogue":
        """Returns it with its tensors as the kernels read them."""
        named = zip(self._fields, self[:5], strict=False)
        vectors: dict[str, Any] = {name: vector.contiguous() for name, vector in named if vector is not None}
        return self._replace(residual=None if self.residual is None else channels_last(self.residual), **vectors)

    def affine(self) -> bytes:
        """Returns the `Affine` of epilogue.cuh."""
        return struct.pack("5Qd", *map(address, self[:5]), self.epsilon)

    def applied(self, sums: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the epilogue of FP32 sums, by plain calls."""
        bias, mean, variance, scale, shift = (
            None if vector is None else vector.float().view(-1, *[1] * (sums.ndim - 2)) for vector in self[:5]
        )
        x = (sums if bias is None else sums + bias.to(dtype)).to(dtype)
        x = x if mean is None else x - mean
        x = x if variance is None else x * (variance + self.epsilon).rsqrt()
        x = x if scale is None else x * scale
        x = (x if shift is None else x + shift).to(dtype)
        activated = ACTIVATIONS[self.activation]
        if self.residual is None:
            return activated(x)
        return activated(x + self.residual) if self.residual_first else activated(x) + self.residual


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def aligned(tensor: Tensor) -> Tensor:
    """Returns it contiguous, and starting on 16 bytes. It is a copy only if it must be."""
    dense = tensor.contiguous()
    return dense.clone() if dense.data_ptr() % 16 else dense


def channels_last(tensor: Tensor) -> Tensor:
    return aligned(tensor.movedim(1, -1)).movedim(-1, 1)


def new_output(source: Tensor, weight: Tensor, axes: Sequence[Axis]) -> Tensor:
    sizes = map(Axis.size, axes, source.shape[2:], weight.shape[2:])
    return source.new_empty((len(source), *sizes, len(weight))).movedim(-1, 1)


def as_plane(sizes: Sequence[Any], filler: Any = 1) -> tuple[Any, ...]:
    """Returns the values of both spatial axes. A line is a plane of one row."""
    return (filler, *sizes)[-2:]


def plain(
    source: Tensor,
    weight: Tensor,
    axes: Sequence[tuple[int, int, int, int]],
    parts: dict[str, Any],
    norm: tuple[Tensor, Tensor, float] | None = None,
) -> Tensor:
    """Returns what the kernels compute, on any device."""
    strides, before, after, dilations = zip(*axes, strict=True)
    margins = [side for sides in zip(before[::-1], after[::-1], strict=True) for side in sides]
    padded = F.pad(source.float(), margins)
    zeros = [0] * len(axes)
    groups = source.shape[1] // weight.shape[1]
    sums = torch.convolution(padded, weight.float(), None, strides, zeros, dilations, False, zeros, groups)
    rows = Epilogue(**parts).applied(sums, source.dtype).movedim(1, -1).contiguous()
    return (rows if norm is None else F.layer_norm(rows, norm[0].shape, *norm)).movedim(-1, 1)
