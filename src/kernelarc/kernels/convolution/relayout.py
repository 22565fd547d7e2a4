"""Weights in the memory order that the CUDA kernels read. One launch lays out all of a network's, on every call."""

import functools
import itertools
import math
import struct
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import has_hopper
from .epilogue import TYPES

# The orders, from the outermost axis to the innermost.
DENSE = "dense"  # outputs, taps, inputs
GATHERED = "gathered"  # outputs, inputs, taps; each output starts on 16 bytes
DEPTHWISE = "depthwise"  # inputs, taps, outputs

MOST_TAPS = 1024
_THREADS = 256
_MOST_WEIGHTS = 88  # their addresses are the launch's arguments
_STAGED = 8 * MOST_TAPS + 1024
_WEIGHT = struct.Struct("2Q5i4x")


def _pitch(count: int) -> int:
    return -(-count // 8) * 8


def order_for(inputs: int) -> str:
    """Returns the order that dense.cu reads, for so many input channels."""
    return GATHERED if inputs % 8 else DENSE


def strides_in(order: str, shape: Sequence[int]) -> tuple[int, ...]:
    outputs, inputs, *window = shape
    taps = math.prod(window)
    within = [math.prod(window[axis + 1 :]) for axis in range(len(window))]
    if order == DENSE:
        return (taps * inputs, 1, *(inputs * step for step in within))
    if order == GATHERED:
        return (_pitch(inputs * taps), taps, *within)
    return (1, outputs * taps, *(outputs * step for step in within))


def is_in(order: str, weight: Tensor) -> bool:
    axes = zip(weight.shape, weight.stride(), strides_in(order, weight.shape), strict=True)
    return all(size == 1 or stride == wanted for size, stride, wanted in axes)


def _empty_in(order: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.new_empty_strided(weight.shape, strides_in(order, weight.shape), dtype=dtype)


@functools.cache
def kernel(dtype: torch.dtype) -> Kernel:
    macros = {"THREADS": _THREADS, "MOST_WEIGHTS": _MOST_WEIGHTS, "STAGED": _STAGED}
    element = "float" if dtype == torch.float32 else "short"
    return Kernel(Path(__file__).with_name("relayout.cu"), "lay_out", TYPE=TYPES[dtype], ELEMENT=element, **macros)


def _launch(copies: Sequence[tuple[str, Tensor, Tensor]], dtype: torch.dtype) -> None:
    entries = []
    blocks = []
    for order, weight, out in copies:
        taps = 1 if order == GATHERED else math.prod(weight.shape[1 if order == DEPTHWISE else 2 :])
        inner = len(weight) if order == DEPTHWISE else weight[0].numel() // taps
        pitch = _pitch(inner) if order == GATHERED else inner
        filters = weight.numel() // taps
        entries.append(
            _WEIGHT.pack(weight.data_ptr(), out.data_ptr(), filters, inner, taps, pitch, weight.itemsize == 4)
        )
        blocks.append(-(-filters // (_STAGED // taps // 8 * 8)))
    ends = struct.pack(f"{len(blocks)}i", *itertools.accumulate(blocks))
    arguments = b"".join(entries).ljust(_MOST_WEIGHTS * _WEIGHT.size, b"\0") + ends.ljust(_MOST_WEIGHTS * 4, b"\0")
    kernel(dtype)(sum(blocks), _THREADS, arguments, early=True)


def plain(weights: Sequence[Tensor], orders: Sequence[str], dtype: torch.dtype) -> list[Tensor]:
    """Returns what `laid_out` does, on any device."""
    return [_empty_in(order, weight, dtype).copy_(weight) for weight, order in zip(weights, orders, strict=True)]


def laid_out(weights: Sequence[Tensor], orders: Sequence[str], dtype: torch.dtype) -> list[Tensor]:
    """Returns a copy of each weight with the strides of its order. A weight has `dtype`, or FP32."""
    if not has_hopper(weights[0]):
        return plain(weights, orders, dtype)
    pairs = zip(weights, orders, strict=True)
    copies = [(order, weight.contiguous(), _empty_in(order, weight, dtype)) for weight, order in pairs]
    with torch.cuda.device(weights[0].device):
        for first in range(0, len(copies), _MOST_WEIGHTS):
            _launch(copies[first : first + _MOST_WEIGHTS], dtype)
    return [out for _, _, out in copies]


def readable(weight: Tensor, order: str) -> Tensor:
    """Returns the weight in that order. It is a copy only if it must be."""
    if is_in(order, weight) and weight.data_ptr() % 16 == 0:
        return weight
    return laid_out([weight], [order], weight.dtype)[0]
