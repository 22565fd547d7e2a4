"""Each row times its expert's weights. This chooses the kernel, and the host never waits."""

import torch
from torch import Tensor

from . import grouped_hopper, grouped_triton, plain, routing
from .grouped_hopper import Tiles
from .grouped_triton import Blocks

__all__ = ["KERNELS", "SCALED_TERMS", "Blocks", "Tiles", "linear", "sort"]

KERNELS = ("hopper", "triton", "library")  # one that cannot take a call leaves it to Triton
SCALED_TERMS = 16  # the kernels take a scale for a multiple of so many terms, or for all
_HALVES = (torch.bfloat16, torch.float16)
_PIECES = {"fp32": 3, "tf32": 2}  # of FP32 rows, beside narrower weights


def sort(indices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Returns the row in each slot, and the end of each expert's slots. Rows that name no expert come last."""
    if experts > routing.MOST_EXPERTS or not 0 < indices.numel() < routing.MOST_PAIRS:
        return plain.sort(indices, experts)
    return routing.sort(indices, experts)


def _is_readable(weights: Tensor) -> bool:
    """Triton converts E4M3 only on Ada and newer cards."""
    if weights.dtype == torch.float8_e4m3fn:
        return not weights.is_cuda or torch.cuda.get_device_capability(weights.device) >= (8, 9)
    return weights.dtype in (*_HALVES, torch.float32, torch.float8_e5m2)


def _operand(x: Tensor, weights: Tensor, precision: str) -> Tensor:
    """Returns [pieces, tokens, terms], in a type that holds the weights exactly."""
    if x.dtype == torch.float32 and (weights.dtype == torch.bfloat16 or weights.itemsize == 1):
        return grouped_triton.in_pieces(x, _PIECES[precision])
    if x.dtype != weights.dtype and weights.itemsize > 1:
        x = x.float()
    return (x if x.stride(1) == 1 else x.contiguous())[None]


def _suits_the_library(x: Tensor, matrices: list[Tensor], dtype: torch.dtype) -> bool:
    stored = [matrix if matrix.stride(2) == 1 else matrix.mT for matrix in matrices]
    is_aligned = all(map(grouped_hopper.is_in_units, stored)) and all(size % 8 == 0 for size in matrices[0].shape[1:])
    return x.dtype == matrices[0].dtype == dtype == torch.bfloat16 and is_aligned and len(matrices[0]) < 1024


def _by_library(
    x: Tensor,
    matrices: list[Tensor],
    offsets: Tensor,
    order: Tensor | None,
    sources: Tensor | None,
    activation: str | None,
) -> Tensor:
    if order is not None:
        sources = order if sources is None else sources[order]
    rows = x.contiguous() if sources is None else x[sources]
    products = [torch.nn.functional.grouped_mm(rows, matrix.mT, offs=offsets) for matrix in matrices]
    result = plain.joined(products, activation)
    result.masked_fill_(torch.arange(len(rows), device=x.device)[:, None] >= offsets[-1], 0)
    return result if order is None else torch.empty_like(result).index_put_((order,), result)


def linear(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    order: Tensor | None = None,
    sources: Tensor | None = None,
    up: Tensor | None = None,
    activation: str | None = None,
    scales: Tensor | None = None,
    up_scales: Tensor | None = None,
    widens: bool = False,
    precision: str = "fp32",
    *,
    kernel: str = "hopper",
    tiles: Tiles | None = None,
    blocks: Blocks | None = None,
) -> Tensor:
    """Returns the result of `plain.linear`. `precision="tf32"` lets FP32 operands be rounded."""
    experts, features, terms = weights.shape
    slots = len(x if sources is None else sources)
    dtype = torch.float32 if widens else x.dtype
    matrices = [weights] if up is None else [weights, up]
    all_scales = [given for given in (scales, up_scales) if given is not None]
    has_sizes = x.numel() > 0 and weights.numel() > 0 and 0 < slots < routing.MOST_PAIRS
    has_types = x.dtype in (*_HALVES, torch.float32) and _is_readable(weights)
    has_steps = scales is None or scales.shape[2] == 1 or terms // scales.shape[2] % SCALED_TERMS == 0
    if not (has_sizes and has_types and has_steps and experts <= routing.MOST_EXPERTS):
        return plain.linear(x, weights, offsets, order, sources, up, activation, scales, up_scales, widens)
    offsets = offsets.to(torch.int32).contiguous()
    if kernel == "library" and scales is None and _suits_the_library(x, matrices, dtype):
        return _by_library(x, matrices, offsets, order, sources, activation)
    out = x.new_empty((slots, features), dtype=dtype)
    x = _operand(x, weights, precision)
    order = None if order is None else order.to(torch.int32).contiguous()
    routed = (offsets, order, None if sources is None else sources.contiguous())
    if kernel == "hopper" and scales is None and grouped_hopper.covers(x, matrices, out, activation):
        grouped_hopper.multiply(x, matrices, out, routed, activation, tiles)
    else:
        blocks = blocks or grouped_triton.usual_blocks(slots / experts, x, len(matrices), scales is not None)
        grouped_triton.multiply(x, matrices, all_scales, out, routed, activation, precision, blocks)
    return out
