"""The products of a backward pass on Hopper: sums of several, results in FP32, and an activation's derivative."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.torch_compat.core import current_device
from .hopper import ACTIVATIONS, addressable, inner_axis, may_run
from .launch import Launch, Operand, Tilings, choose
from .tilings import BLOCK_K, Form, Tiling

__all__ = ["MOST_TERMS", "SMOOTH", "Tiling", "derivative", "fp32_sums", "launch_terms", "slope", "summed"]

MOST_TERMS = 4
SMOOTH = ("gelu", "gelu_tanh", "quick_gelu", "silu")
_WARP_ROWS = 16  # that make one row of a derivative's partial column sums
_Term = tuple[tuple[int, int, int, bool], ...]


def plain_summed(
    lefts: Sequence[Tensor], rights: Sequence[Tensor], bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    products = [a @ b for a, b in zip(lefts, rights, strict=True)]
    addends = [tensor for tensor in (*products, bias, residual) if tensor is not None]
    return functools.reduce(torch.add, addends).contiguous()


def summed(
    lefts: Sequence[Tensor],
    rights: Sequence[Tensor],
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    tiling: Tilings = None,
) -> Tensor:
    """Returns the sum of up to `MOST_TERMS` products of matrices, plus `bias` and `residual`. Each has its own K."""
    if not all(map(may_run, lefts, rights)):
        return plain_summed(lefts, rights, bias, residual)
    out = _empty_result(lefts, rights)
    bias, residual = (None if tensor is None else tensor.contiguous() for tensor in (bias, residual))
    tensors = (out, bias, None, None, residual, None, None)
    launch_terms(lefts, rights, tensors, tiling, bias=bias is not None, residual=residual is not None)
    return out


def plain_fp32_sums(a: Tensor, b: Tensor) -> Tensor:
    return (a @ b).float().contiguous()


def fp32_sums(a: Tensor, b: Tensor, tiling: Tilings = None) -> Tensor:
    """Returns the product of two 16-bit matrices, cast to FP32."""
    if not may_run(a, b):
        return plain_fp32_sums(a, b)
    out = a.new_empty((len(a), b.shape[1]), dtype=torch.float32)
    launch_terms([a], [b], (out, None, None), tiling, epilogue="fp32_sums", rounds=True)
    return out


def slope(activation: str, x: Tensor) -> Tensor:
    """Returns the derivative of a `SMOOTH` activation."""
    if activation.startswith("gelu"):
        approximate = "tanh" if activation == "gelu_tanh" else "none"
        return torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate=approximate)  # type: ignore[no-any-return]
    inner = 1.702 * x if activation == "quick_gelu" else x
    share = inner.sigmoid()
    return share * (1 + inner * (1 - share))


def plain_derivative(
    lefts: Sequence[Tensor],
    rights: Sequence[Tensor],
    saved: Sequence[Tensor],
    activation: str,
    column_sums: bool = False,
) -> list[Tensor]:
    gradient = plain_summed(lefts, rights)
    first, *second = saved
    outer = math.prod(second, start=gradient.float())
    results = [(outer * slope(activation, first.float())).to(first.dtype).contiguous()]
    if second:
        results.append((gradient * ACTIVATIONS[activation](first)).contiguous())
    if column_sums:
        results.append(results[0].float().sum(0))
    return results


def derivative(
    lefts: Sequence[Tensor],
    rights: Sequence[Tensor],
    saved: Sequence[Tensor],
    activation: str,
    column_sums: bool = False,
    tiling: Tilings = None,
) -> list[Tensor]:
    """Returns the gradients of `saved`, given that of `activation(saved[0]) * saved[1]` as a sum of products.

    The second factor is optional. With `column_sums`, a last result is the first one's sum over its rows, in FP32.
    """
    if not all(map(may_run, lefts, rights)):
        return plain_derivative(lefts, rights, saved, activation, column_sums)
    outs = [_empty_result(lefts, rights) for _ in saved]
    m, n = outs[0].shape
    sums = outs[0].new_empty((-(-m // _WARP_ROWS), n), dtype=torch.float32) if column_sums else None
    first, second = (*(tensor.contiguous() for tensor in saved), None)[:2]
    tensors = (outs[0], None, first, second, (*outs, None)[1], sums)
    form: dict[str, Any] = {"activation": activation, "saved": len(saved), "column_sums": column_sums}
    launch_terms(lefts, rights, tensors, tiling, epilogue="derivative", **form)
    return outs if sums is None else [*outs, sums.sum(0)]


def _empty_result(lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> Tensor:
    return lefts[0].new_empty((len(lefts[0]), rights[0].shape[1]))


def launch_terms(
    lefts: Sequence[Tensor],
    rights: Sequence[Tensor],
    tensors: Sequence[Tensor | None],
    tiling: Tilings,
    factor: float = 1.0,
    **form: Any,
) -> None:
    """`tensors` are the output, the bias and the `EpilogueTensors`. `form` has what the operands do not tell of a Form.

    An operand that is laid out otherwise than the first on its side is copied.
    """
    if (device := lefts[0].get_device()) != current_device():
        with torch.cuda.device(device):
            return launch_terms(lefts, rights, tensors, tiling, factor, **form)
    a_inner = inner_axis(lefts[0], 1)
    b_inner = inner_axis(rights[0], 0)
    pairs = [(addressable(a, a_inner), addressable(b, b_inner)) for a, b in zip(lefts, rights, strict=True)]
    terms = tuple(
        (
            (a.shape[0], a.shape[1], a.stride(1 - a_inner), a_inner == 0),
            (b.shape[1], b.shape[0], b.stride(1 - b_inner), b_inner == 1),
        )
        for a, b in pairs
    )
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    form.setdefault("aligned", math.gcd(*addresses) % 16 == 0 and rights[0].shape[1] % 8 == 0)
    launch = _launch(lefts[0].dtype, terms, len(tensors), factor, tiling, device, threading.get_ident(), **form)
    launch([operand.data_ptr() for pair in pairs for operand in pair], addresses)


def depth_of(depths: Sequence[int]) -> int:
    """Returns the K of one product that takes as many steps as these together."""
    return sum(k + -k % BLOCK_K for k in depths)


@functools.lru_cache(4096)
def _launch(
    dtype: torch.dtype,
    terms: tuple[_Term, ...],
    tensors: int,
    factor: float,
    tiling: Tilings,
    device: int,
    thread: int,
    **fields: Any,
) -> Launch:
    (a, b), *later = operands = [[Operand(*operand) for operand in term] for term in terms]
    form = Form(dtype, a.is_transposed, b.is_transposed, terms=len(terms), **fields)
    chosen = choose(tiling, form, a.rows, (b.rows,), depth_of([left.k for left, _ in operands]), device)
    return Launch(form, chosen, a, [b], [factor], others=tensors - 2, later_terms=later)
