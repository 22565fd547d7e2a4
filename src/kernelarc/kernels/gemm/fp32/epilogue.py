"""What follows an FP32 product, in PyTorch and as epilogue.cuh takes it."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..hopper import ACTIVATIONS

TYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
BATCH_AXES = 3  # that the kernels can address
_MATRIX = struct.Struct(f"Q{BATCH_AXES + 2}q")
_NO_MATRIX = bytes(_MATRIX.size)


class Ending(NamedTuple):
    """The part of an epilogue for which a kernel is built."""

    activation: str | None = None
    gated: bool = False
    residual: bool = False
    residual_first: bool = False
    dtype: torch.dtype = torch.float32

    def macros(self) -> dict[str, int | str]:
        return {
            "ACTIVATION": self.activation or "none",
            "GATE": self.gated,
            "RESIDUAL": self.residual,
            "RESIDUAL_FIRST": self.residual_first,
            "OUTPUT": TYPES[self.dtype],
        }


class Epilogue(NamedTuple):
    """`activation((y + bias) * factor * scale + shift) * gate + residual`, in FP32, and then rounded to `dtype`.

    `gate` and `residual` broadcast to the shape of `y`, and the other tensors are [N].
    """

    bias: Tensor | None = None
    factor: float | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    activation: str | None = None
    gate: Tensor | None = None
    residual: Tensor | None = None
    residual_first: bool = False  # it is added before the activation
    dtype: torch.dtype = torch.float32

    @property
    def ending(self) -> Ending:
        has_residual = self.residual is not None
        is_gated = self.gate is not None
        return Ending(self.activation, is_gated, has_residual, has_residual and self.residual_first, self.dtype)

    @property
    def is_portable(self) -> bool:
        """Whether it has no more than the Triton kernel does: a bias, a factor and the rounding."""
        return all(step is None for step in (self.scale, self.shift, self.activation, self.gate, self.residual))

    def after(self, y: Tensor) -> Tensor:
        """Returns it as PyTorch computes it."""
        if self.bias is not None:
            y = y + self.bias
        for multiplier in (self.factor, self.scale):
            if multiplier is not None:
                y = y * multiplier
        if self.shift is not None:
            y = y + self.shift
        if self.residual is not None and self.residual_first:
            y = y + self.residual
        y = ACTIVATIONS[self.activation](y)
        if self.gate is not None:
            y = y * self.gate
        if self.residual is not None and not self.residual_first:
            y = y + self.residual
        return y.to(self.dtype).contiguous()

    def laid_out(self, shape: Sequence[int], folded: Sequence[int]) -> "Epilogue":
        """Returns it with dense vectors, and with matrices of the shape `folded`, which is a reshape of `shape`."""
        bias, scale, shift = (None if x is None else x.contiguous() for x in (self.bias, self.scale, self.shift))
        gate, residual = (None if x is None else x.expand(shape).reshape(folded) for x in (self.gate, self.residual))
        return self._replace(bias=bias, scale=scale, shift=shift, gate=gate, residual=residual)

    def of(self, member: tuple[int, ...]) -> "Epilogue":
        """Returns that of one member of a batch, once it is `laid_out`."""
        gate, residual = (None if x is None else x[member] for x in (self.gate, self.residual))
        return self._replace(gate=gate, residual=residual)

    def packed(self, out: Tensor) -> bytes:
        """Returns `Results`, for an epilogue that is `laid_out` as the dense `out` is."""
        m, n = out.shape[-2:]
        matrices = (self.gate, self.residual)
        is_aligned = n % 4 == 0 and all(matrix is None or is_in_units(matrix, -1) for matrix in matrices)
        addresses = [0 if x is None else x.data_ptr() for x in (out, self.bias, self.scale, self.shift)]
        factor = 1.0 if self.factor is None else self.factor
        packed = [_NO_MATRIX if matrix is None else packed_matrix(matrix) for matrix in matrices]
        return b"".join([struct.pack("4Q", *addresses), *packed, struct.pack("iifi", m, n, factor, is_aligned)])


def packed_matrix(matrix: Tensor) -> bytes:
    return _MATRIX.pack(matrix.data_ptr(), *[0] * (BATCH_AXES + 2 - matrix.ndim), *matrix.stride())


def is_in_units(matrix: Tensor, axis: int) -> bool:
    """Whether each of its lines along this axis is dense, and starts at a multiple of 16 bytes."""
    return matrix.data_ptr() % 16 == 0 and _has_lines_in_units(matrix.shape, matrix.stride(), axis, matrix.itemsize)


@functools.lru_cache(4096)
def _has_lines_in_units(shape: tuple[int, ...], strides: tuple[int, ...], axis: int, itemsize: int) -> bool:
    others = [stride for at, stride in enumerate(strides) if at != axis % len(shape) and shape[at] > 1]
    return (strides[axis] == 1 or shape[axis] == 1) and math.gcd(*others) * itemsize % 16 == 0
