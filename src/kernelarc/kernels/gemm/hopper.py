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
from .launch import TYPES, Launch, Operand, Tilings, choose
from .tilings import Form, Tiling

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
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu6": torch.nn.functional.relu6,
    "hardswish": torch.nn.functional.hardswish,
}
MOST_PARTS = 3
_LONGEST_SIDE = 1 << 30  # the kernel counts rows and columns in 32 bits
_NOTHING_ADDED = (None, None, None)


def may_run(a: Tensor, b: Tensor) -> bool:
    k, n = b.shape
    fits = 0 < k < _LONGEST_SIDE and 0 < n < _LONGEST_SIDE and 0 < a.numel() < k * _LONGEST_SIDE
    return fits and a.dtype in TYPES and has_hopper(a)


def unfused(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    up: Tensor | None = None,
    up_bias: Tensor | None = None,
    residual: Tensor | None = None,
    product: Callable[[Tensor, Tensor], Tensor] = torch.matmul,
    *,
    factor: float | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    residual_first: bool = False,
) -> Tensor:
    result = _plus(product(a, b), bias)
    result = _plus(_times(_times(result, factor), scale), shift)
    if residual_first:
        return ACTIVATIONS[activation](_plus(result, residual))
    result = ACTIVATIONS[activation](result)
    if up is not None:
        result = result * _plus(product(a, up), up_bias)
    return _plus(result, residual)


def _plus(tensor: Tensor, other: Tensor | None) -> Tensor:
    return tensor if other is None else tensor + other


def _times(tensor: Tensor, other: Tensor | float | None) -> Tensor:
    return tensor if other is None else tensor * other


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    factor: float | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: str | None = None,
    up: Tensor | None = None,
    up_bias: Tensor | None = None,
    residual: Tensor | None = None,
    residual_first: bool = False,
    tiling: Tilings = None,
) -> Tensor:
    """Returns `activation((a @ b + bias) * factor * scale + shift) * (a @ up + up_bias) + residual`.

    `a` is [..., K], `b` and `up` are [K, N], `residual` is [..., N], and the other tensors are [N]. All have one dtype
    and device, and any strides. With `residual_first`, the residual is added before the activation. That, `factor`,
    `scale` and `shift` do not go with `up`. A `tiling` that the operands' layout rules out gives way to the default.
    """
    if not may_run(a, b):
        more: dict[str, Any] = {"factor": factor, "scale": scale, "shift": shift, "residual_first": residual_first}
        return unfused(a, b, bias, activation, up, up_bias, residual, **more).contiguous()
    out = a.new_empty((*a.shape[:-1], b.shape[1]))
    added = (scale, shift, residual)
    if up is None:
        _multiply(a, (b,), (out,), (bias,), (factor,), tiling, activation, added, residual_first)
    else:
        _multiply(a, (b, up), (out, None), (bias, up_bias), (None, None), tiling, activation, added)
    return out


def projections(
    a: Tensor,
    bs: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    factors: Sequence[float | None] | None = None,
    tiling: Tilings = None,
) -> list[Tensor]:
    """Returns `(a @ b + bias) * factor` for up to `MOST_PARTS` matrices, by one launch. They stay where they are."""
    factors = factors or [None] * len(bs)
    if not all(may_run(a, b) for b in bs):
        return [matmul(a, b, bias=bias, factor=factor) for b, bias, factor in zip(bs, biases, factors, strict=True)]
    leading = a.shape[:-1]
    outs = [a.new_empty((*leading, b.shape[1])) for b in bs]
    _multiply(a, bs, outs, biases, tuple(factors), tiling)
    return outs


def keeping(
    a: Tensor, bs: Sequence[Tensor], biases: Sequence[Tensor | None], activation: str, tiling: Tilings = None
) -> list[Tensor]:
    """`activation(first)`, times `second` if `bs` are two; and then those projections, which a backward pass needs."""
    if not may_run(a, bs[0]):
        first, *second = kept = projections(a, bs, biases)
        return [math.prod(second, start=ACTIVATIONS[activation](first)), *kept]
    out, *kept = (a.new_empty((*a.shape[:-1], bs[0].shape[1])) for _ in range(1 + len(bs)))
    outs = (out, None)[: len(bs)]
    _multiply(a, bs, outs, biases, (None,) * len(bs), tiling, activation, kept=(*kept, None)[:2])
    return [out, *kept]


def inner_axis(matrix: Tensor, k_axis: int) -> int:
    """The one that has the unit stride, or would best have it in a copy."""
    strides = matrix.stride()
    return 1 - k_axis if strides[1 - k_axis] == 1 != strides[k_axis] else k_axis


def addressable(matrix: Tensor, inner: int) -> Tensor:
    """Returns the matrix, or else a copy that the copy engine can address, with the unit stride on axis `inner`."""
    strides = matrix.stride()
    outer = strides[1 - inner]
    length = matrix.shape[inner]
    if strides[inner] == 1 and outer % 8 == 0 and outer >= length and matrix.data_ptr() % 16 == 0:
        return matrix
    room = matrix.new_empty((matrix.shape[1 - inner], length + -length % 64))[:, :length]
    return (room if inner else room.T).copy_(matrix)


def _multiply(
    a: Tensor,
    bs: Sequence[Tensor],
    outs: Sequence[Tensor | None],
    biases: Sequence[Tensor | None],
    factors: tuple[float | None, ...],
    tiling: Tilings,
    activation: str | None = None,
    added: Sequence[Tensor | None] = _NOTHING_ADDED,
    residual_first: bool = False,
    kept: Sequence[Tensor | None] = (None, None),
) -> None:
    """The second of a gated pair has no output. `added` are the scale, the shift and the residual."""
    if (device := a.get_device()) != current_device():
        with torch.cuda.device(device):
            return _multiply(a, bs, outs, biases, factors, tiling, activation, added, residual_first, kept)
    k = a.shape[-1]
    if a.is_contiguous() and k % 8 == 0 and a.data_ptr() % 16 == 0:  # the usual case needs no view
        left = (a.numel() // k, k, k, False)
    else:
        a = a.reshape(-1, k)
        inner = inner_axis(a, 1)
        a = addressable(a, inner)
        left = (len(a), k, a.stride(1 - inner), inner == 0)
    inner = inner_axis(bs[0], 0)
    bs = [addressable(b, inner) for b in bs]
    rights = tuple([(b.shape[1], k, b.stride(1 - inner), inner == 1) for b in bs])
    read = [tensor if tensor is None else tensor.contiguous() for tensor in (*biases, *added)]
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*outs, *read, *kept)]
    given = tuple(map(bool, addresses))
    aligned = math.gcd(*addresses) % 16 == 0
    thread = threading.get_ident()
    launch = _launch(a.dtype, left, rights, given, aligned, factors, activation, residual_first, tiling, device, thread)
    launch([tensor.data_ptr() for tensor in (a, *bs)], addresses)


@functools.lru_cache(4096)
def _launch(
    dtype: torch.dtype,
    left: tuple[int, int, int, bool],
    rights: tuple[tuple[int, int, int, bool], ...],
    given: tuple[bool, ...],
    aligned: bool,
    factors: tuple[float | None, ...],
    activation: str | None,
    residual_first: bool,
    tiling: Tilings,
    device: int,
    thread: int,
) -> Launch:
    """`given` says which of the launch's other addresses are not null."""
    a = Operand(*left)
    bs = [Operand(*right) for right in rights]
    parts = len(bs)
    widths = tuple(b.rows for b in bs)
    scale, shift, residual, keeps, _ = given[2 * parts :]
    form = Form(
        dtype,
        a.is_transposed,
        bs[0].is_transposed,
        parts,
        aligned=aligned and math.gcd(*widths) % 8 == 0,
        bias=any(given[parts : 2 * parts]),
        activation=activation,
        gated=not given[parts - 1],
        residual=residual,
        keeps=keeps,
        factor=any(factor is not None for factor in factors),
        scale=scale,
        shift=shift,
        residual_first=residual_first and residual,
    )
    chosen = choose(tiling, form, a.rows, widths, a.k, device)
    return Launch(form, chosen, a, bs, [1.0 if factor is None else factor for factor in factors])
