"""Builds and launches matmul.cu and norm.cu, on the current device."""

import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import multiprocessors
from ..gemm.launch import TYPES
from ..norms import Norm
from .plain import Vectors
from .tilings import THREADS, Knobs, scratch_bytes, tiling_of

_Macros = dict[str, int | str]
_LEAST_SHARED_BYTES = 77 << 10  # no third block then fits a multiprocessor


class Norms(NamedTuple):
    """What comes before the products. `thin.linears` describes these, and the `Stages`."""

    norm: Norm | None = None
    norm_vectors: Vectors = ()
    skip: Tensor | None = None
    inner_norm: Norm | None = None
    inner_vectors: Vectors = ()


class Stages(NamedTuple):
    """What comes after them."""

    biases: Vectors
    factors: Sequence[float | None]
    scale: Tensor | None
    shift: Tensor | None
    activation: str | None
    gated: bool
    residual: Tensor | None
    residual_first: bool


class Input(NamedTuple):
    """A dense `a` with its norms, and where to store the sum and the normed rows."""

    a: Tensor
    norms: Norms = Norms()
    total: Tensor | None = None
    normed: Tensor | None = None


def dense(tensor: Tensor) -> Tensor:
    """Returns the tensor, or a copy of it if it cannot be read 16 bytes at a time."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class _Struct:
    """A kernel's argument. It holds the copies that it points to."""

    def __init__(self) -> None:
        self.packed = b""
        self._tensors: list[Tensor] = []

    def add(self, layout: str, *numbers: float) -> None:
        self.packed += struct.pack(layout, *numbers)

    def add_tensors(self, *tensors: Tensor | None) -> None:
        for tensor in tensors:
            if tensor is not None:
                self._tensors.append(dense(tensor))
            self.add("Q", 0 if tensor is None else self._tensors[-1].data_ptr())

    def add_input(self, source: Input) -> None:
        norms = source.norms
        self.add_tensors(source.a, norms.skip, source.total, source.normed)
        for norm, vectors in ((norms.inner_norm, norms.inner_vectors), (norms.norm, norms.norm_vectors)):
            self.add_tensors(*_weight_and_bias(vectors))
            self.add("ff", norm.epsilon if norm else 0, norm.offset if norm else 0)


def _weight_and_bias(vectors: Vectors) -> Vectors:
    return (*vectors, None, None)[:2]


def _traits(norm: Norm | None, vectors: Vectors) -> str:
    """Returns a norm as the sum of its traits in norms.cuh."""
    if norm is None:
        return "0"
    weight, bias = _weight_and_bias(vectors)
    found = {
        "is_present": True,
        "is_centred": norm.is_centred,
        "has_weight": weight is not None,
        "has_bias": bias is not None,
        "has_offset": bool(norm.offset),
        "rounds_first": norm.rounds_first,
    }
    return f"({'+'.join(name for name, has in found.items() if has)})"


def _input_macros(source: Input) -> _Macros:
    norms = source.norms
    return {
        "TYPE": TYPES[source.a.dtype],
        "K": source.a.shape[-1],
        "NORM": _traits(norms.norm, norms.norm_vectors),
        "SKIP": norms.skip is not None,
        "INNER_NORM": _traits(norms.inner_norm, norms.inner_vectors),
    }


def _stage_macros(stages: Stages) -> _Macros:
    return {
        "PARTS": len(stages.biases),
        "BIAS": any(bias is not None for bias in stages.biases),
        "FACTOR": any(factor is not None for factor in stages.factors),
        "SCALE": stages.scale is not None,
        "SHIFT": stages.shift is not None,
        "ACTIVATION": stages.activation or "none",
        "GATED": stages.gated,
        "RESIDUAL": stages.residual is not None,
        "RESIDUAL_FIRST": stages.residual_first,
    }


@functools.cache
def _kernel(file: str, name: str, **macros: int | str) -> Kernel:
    return Kernel(Path(__file__).with_name(file), name, **macros)


def normalise(source: Input, early: bool) -> None:
    arguments = _Struct()
    arguments.add_input(source)
    kernel = _kernel("norm.cu", "norm_rows", ROWS=1, ACTIVATION="none", GATED=False, **_input_macros(source))
    rows = source.a.numel() // source.a.shape[-1]
    kernel(rows, THREADS, arguments.packed, shared=scratch_bytes(1), early=early)


def multiply(
    source: Input, weights: Sequence[Tensor], stages: Stages, knobs: Knobs, early: bool, ahead: int
) -> list[Tensor]:
    a = source.a
    k = a.shape[-1]
    rows = a.numel() // k
    widths = tuple(len(weight) for weight in (weights[:1] if stages.gated else weights))
    outs = [a.new_empty((*a.shape[:-1], width)) for width in widths]
    # Even one with no work holds its multiprocessor. A free one would take two blocks of the next kernel, and end late.
    blocks = multiprocessors(a.get_device())
    tiling = tiling_of(rows, widths, k, stages.gated, blocks, knobs)
    arguments = _Struct()
    arguments.add_input(source)
    arguments.add_tensors(stages.scale, stages.shift, stages.residual)
    for part, weight in enumerate(weights):
        out = 0 if stages.gated else part
        factor = stages.factors[out]
        arguments.add("Q", weight.data_ptr())
        arguments.add_tensors(stages.biases[part], outs[out])
        arguments.add("qif", weight.stride(0), len(weight), 1 if factor is None else factor)
    arguments.add("3i4x", rows, tiling.passes, (ahead << 10) // tiling.stage_bytes)
    kernel = _kernel(
        "matmul.cu",
        "thin_matmul",
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        DEPTH=tiling.depth,
        STAGES=tiling.stages,
        SLOTS=tiling.slots,
        TILES=tiling.tiles,
        SHARED_BYTES=tiling.shared_bytes,
        **_input_macros(source),
        **_stage_macros(stages),
    )
    kernel(blocks, THREADS + 32, arguments.packed, shared=max(tiling.shared_bytes, _LEAST_SHARED_BYTES), early=early)
    return outs
