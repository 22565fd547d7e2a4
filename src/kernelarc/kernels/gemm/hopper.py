"""BF16 and FP16 products with their epilogues: by hopper.cu on a Hopper GPU, and by PyTorch anywhere else."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.torch_compat.core import current_device
from ..cuda.hopper import has_hopper
from .launch import TYPES, Launch, Operand
from .ranking import ranked
from .tilings import Form, Tiling, is_possible

__all__ = [
    "ACTIVATIONS",
    "MOST_PARTS",
    "Tiling",
    "has_hopper",
    "keeping",
    "matmul",
    "may_run",
    "projections",
    "unfused",
]

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    "silu": torch.nn.functional.silu,
}
MOST_PARTS = 3
_LONGEST_SIDE = 1 << 30  # the kernel counts rows and columns in 32 bits


def may_run(a: Tensor, b: Tensor) -> bool:
    k, n = b.shape
    return a.dtype in TYPES and has_hopper(a) and min(k, n, a.numel()) > 0 and max(k, n, a.numel() // k) < _LONGEST_SIDE


def unfused(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    activation: str | None,
    up: Tensor | None,
    up_bias: Tensor | None,
    residual: Tensor | None,
    product: Callable[[Tensor, Tensor], Tensor] = torch.matmul,
) -> Tensor:
    def biased(weight: Tensor, added: Tensor | None) -> Tensor:
        return product(a, weight) if added is None else product(a, weight) + added

    result = ACTIVATIONS[activation](biased(b, bias))
    result = result if up is None else result * biased(up, up_bias)
    return result if residual is None else result + residual


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    up: Tensor | None = None,
    up_bias: Tensor | None = None,
    residual: Tensor | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """`activation(a @ b + bias) * (a @ up + up_bias) + residual`, all of one dtype and device, with any strides.

    `a` is [..., K], `b` and `up` are [K, N], biases are [N], and `residual` is [..., N]. A `tiling` that the
    operands' layout rules out gives way to the default.
    """
    if not may_run(a, b):
        return unfused(a, b, bias, activation, up, up_bias, residual).contiguous()
    out = a.new_empty((*a.shape[:-1], b.shape[1]))
    bs, biases = ([b], [bias]) if up is None else ([b, up], [bias, up_bias])
    _multiply(a, bs, [out], biases, activation, residual, tiling)
    return out


def projections(
    a: Tensor, bs: Sequence[Tensor], biases: Sequence[Tensor | None], tiling: Tiling | None = None
) -> list[Tensor]:
    """`a @ b + bias` for each of up to `MOST_PARTS` matrices, in one launch. They stay where they are."""
    if not all(may_run(a, b) for b in bs):
        return [matmul(a, b, bias=bias) for b, bias in zip(bs, biases, strict=True)]
    outs = [a.new_empty((*a.shape[:-1], b.shape[1])) for b in bs]
    _multiply(a, bs, outs, biases, None, None, tiling)
    return outs


def keeping(
    a: Tensor, bs: Sequence[Tensor], biases: Sequence[Tensor | None], activation: str, tiling: Tiling | None = None
) -> list[Tensor]:
    """`activation(first)`, times `second` if `bs` are two; and then those projections, which a backward pass needs."""
    if not may_run(a, bs[0]):
        first, *second = kept = projections(a, bs, biases)
        return [math.prod(second, start=ACTIVATIONS[activation](first)), *kept]
    out, *kept = (a.new_empty((*a.shape[:-1], bs[0].shape[1])) for _ in range(1 + len(bs)))
    _multiply(a, bs, [out], biases, activation, None, tiling, kept)
    return [out, *kept]


def _is_addressable(matrix: Tensor, inner: int) -> bool:
    """By the copy engine, with the unit stride on axis `inner`."""
    strides = matrix.stride()
    outer = strides[1 - inner]
    return strides[inner] == 1 and outer % 8 == 0 and outer >= matrix.shape[inner] and matrix.data_ptr() % 16 == 0


def _padded(matrix: Tensor, inner: int) -> Tensor:
    rows = matrix.shape[1 - inner]
    length = matrix.shape[inner]
    room = matrix.new_empty((rows, length + -length % 64))[:, :length]
    return (room if inner else room.T).copy_(matrix)


def inner_axis(matrix: Tensor, k_axis: int) -> int:
    """The one that has the unit stride, or would best have it in a copy."""
    return 1 - k_axis if matrix.stride(1 - k_axis) == 1 != matrix.stride(k_axis) else k_axis


def _multiply(
    a: Tensor,
    bs: Sequence[Tensor],
    outs: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    activation: str | None,
    residual: Tensor | None,
    tiling: Tiling | None,
    kept: Sequence[Tensor] = (),
) -> None:
    """Two matrices with one output are a gated pair."""
    if (device := a.get_device()) != current_device():
        with torch.cuda.device(device):
            return _multiply(a, bs, outs, biases, activation, residual, tiling, kept)
    a = a if a.ndim == 2 else a.reshape(-1, a.shape[-1])
    a_inner = inner_axis(a, 1)
    b_inner = inner_axis(bs[0], 0)
    a = a if _is_addressable(a, a_inner) else _padded(a, a_inner)
    bs = [b if _is_addressable(b, b_inner) else _padded(b, b_inner) for b in bs]
    *biases, residual = [None if added is None else added.contiguous() for added in (*biases, residual)]
    aligned = not any(added.data_ptr() % 16 for added in (*biases, residual) if added is not None)
    form = (
        a.dtype,
        a_inner == 0,
        b_inner == 1,
        len(bs),
        aligned and not any(b.shape[1] % 8 for b in bs),
        any(bias is not None for bias in biases),
        activation,
        len(outs) < len(bs),
        residual is not None,
        bool(kept),
    )
    sizes = (*a.shape, a.stride(1 - a_inner)), *((b.shape[1], b.shape[0], b.stride(1 - b_inner)) for b in bs)
    launch = _launch(form, sizes, tiling, device, threading.get_ident())
    launch([a.data_ptr(), *(b.data_ptr() for b in bs)], outs, biases, [residual, *kept])


@functools.lru_cache(4096)
def _launch(
    fields: tuple[Any, ...], sizes: tuple[tuple[int, int, int], ...], tiling: Tiling | None, device: int, thread: int
) -> Launch:
    form = Form(*fields)
    a = Operand(*sizes[0], form.a_transposed)
    bs = [Operand(*size, form.b_transposed) for size in sizes[1:]]
    if tiling is None or not is_possible(tiling, form, a.k):
        multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        tiling = ranked(form, a.rows, tuple(b.rows for b in bs), a.k, multiprocessors)[0]
    return Launch(form, tiling, a, bs, torch.empty(1, device="cuda").data_ptr())
