"""FP8 in blocks, NVFP4 and MXFP4 by their usual recipes: as rules of quantiser.py, and in plain PyTorch.

Tensors are [members, rows, terms].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import number_formats
from .quantiser import Spread, apply_rule, largest

FP4_BLOCKS = {torch.float8_e4m3fn: 16, torch.float8_e8m0fnu: 32}  # by the type of their scales
FP4_SCALES = {terms: dtype for dtype, terms in FP4_BLOCKS.items()}
_EACH = Spread(1, 1)
_ALL = Spread(0, 0)
_PAIRS = Spread(1, 2, is_packed=True)
_E4M3_TOP = tl.constexpr(448.0)
_E2M1_TOP = tl.constexpr(6.0)
_LEAST_SCALE = tl.constexpr(2.0**-100)  # so that zeros are never divided by zero
_LEAST_E4M3 = tl.constexpr(2.0**-9)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@triton.jit
def _at_least(x: tl.tensor, least: tl.constexpr) -> tl.tensor:
    return tl.maximum(x, least, tl.PropagateNan.ALL)


@triton.jit
def _to_fp8(x: tl.tensor, top: tl.tensor) -> tl.tuple:
    scale = _at_least(top * (1 / _E4M3_TOP), _LEAST_SCALE)
    return number_formats.to_fp8(tl.div_rn(x.to(tl.float32), scale), tl.float8e4nv), scale


@triton.jit
def _fp8_by_rows(sources: tl.tuple, inside: tl.tensor) -> tl.tuple:
    return _to_fp8(sources[0], number_formats.largest(sources[0], 2))


@triton.jit
def _fp8_by_blocks(sources: tl.tuple, inside: tl.tensor) -> tl.tuple:
    return _to_fp8(sources[0], number_formats.largest(number_formats.largest(sources[0], 2), 0))


@triton.jit
def _fp8_by_tensor(sources: tl.tuple, inside: tl.tensor) -> tl.tuple:
    return _to_fp8(sources[0], sources[1])


@triton.jit
def _to_nvfp4(sources: tl.tuple, inside: tl.tensor) -> tl.tuple:
    x = sources[0].to(tl.float32)
    factor = _at_least(sources[1] * (1 / (_E4M3_TOP * _E2M1_TOP)), _LEAST_SCALE)
    scale = tl.div_rn(number_formats.largest(x, 2) * (1 / _E2M1_TOP), factor)
    scale = number_formats.to_fp8(_at_least(scale, _LEAST_E4M3), tl.float8e4nv)
    numbers = number_formats.nearest_e2m1(x * tl.div_rn(1.0, scale.to(tl.float32) * factor))
    return number_formats.e2m1_code(numbers), scale, factor


@triton.jit
def _to_mxfp4(sources: tl.tuple, inside: tl.tensor) -> tl.tuple:
    x = sources[0].to(tl.float32)
    exponent = number_formats.largest(x, 2).to(tl.int32, bitcast=True) >> 23
    scale = tl.where(exponent == 255, 255, tl.maximum(exponent - 2, 0))
    numbers = number_formats.nearest_e2m1(x * tl.div_rn(1.0, number_formats.e8m0_number(scale)))
    return number_formats.e2m1_code(numbers), scale.to(tl.uint8)


@triton.jit
def _from_fp4(sources: tl.tuple, inside: tl.tensor) -> tl.tuple:
    scale = number_formats.e8m0_number(sources[1]) if sources[1].dtype == tl.uint8 else sources[1].to(tl.float32)
    return ((number_formats.e2m1_number(sources[0]) * scale).to(tl.bfloat16),)


def _fp8_scale(top: Tensor) -> Tensor:
    return torch.clamp(top.float() * (1 / _E4M3_TOP.value), min=_LEAST_SCALE.value)


def plain_fp8(x: Tensor, rows: int, terms: int) -> tuple[Tensor, Tensor]:
    """A side of zero is the whole matrix's."""
    _, m, k = x.shape
    rows = rows or m
    terms = terms or k
    padded = torch.nn.functional.pad(x.float(), (0, -k % terms, 0, -m % rows))
    blocks = padded.unflatten(2, (-1, terms)).unflatten(1, (-1, rows))
    scales = _fp8_scale(blocks.abs().amax((2, 4), keepdim=True))
    numbers = (blocks / scales).reshape(padded.shape)[:, :m, :k]
    return numbers.to(torch.float8_e4m3fn).contiguous(), scales[:, :, 0, :, 0].contiguous()


def to_fp8(x: Tensor, rows: int, terms: int) -> tuple[Tensor, Tensor]:
    """Takes one whole matrix, or a block that `apply_rule` takes."""
    dtypes = [torch.float8_e4m3fn, torch.float32]
    if rows == 0:
        sources = [x, largest(x).view(1, 1, 1)]
        numbers, scales = apply_rule(sources, [_EACH, _ALL], _fp8_by_tensor, x.shape, _EACH, dtypes, [_EACH, _ALL])
    else:
        block = Spread(rows, terms)
        rule = _fp8_by_rows if rows == 1 else _fp8_by_blocks
        numbers, scales = apply_rule([x], [_EACH], rule, x.shape, block, dtypes, [_EACH, block])
    return numbers, scales


def _nvfp4_factor(top: Tensor) -> Tensor:
    return torch.clamp(top.float() * (1 / (_E4M3_TOP.value * _E2M1_TOP.value)), min=_LEAST_SCALE.value)


def _packed(quotients: Tensor) -> Tensor:
    size = quotients.abs().nan_to_num(_E2M1_TOP.value).clamp(max=_E2M1_TOP.value)
    codes = torch.where(size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    codes = (codes + 8 * ((quotients < 0) & (codes > 0))).to(torch.uint8).flatten(2)
    return codes[..., ::2] | codes[..., 1::2] << 4


def plain_fp4(x: Tensor, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the codes, two a byte, the scales of their blocks, and one factor for all."""
    blocks = x.float().unflatten(2, (-1, FP4_BLOCKS[scale_dtype]))
    top = blocks.abs().amax(3, keepdim=True)
    if scale_dtype == torch.float8_e4m3fn:
        factor = _nvfp4_factor(top.max())
        scales = (top * (1 / _E2M1_TOP.value) / factor).clamp(min=_LEAST_E4M3.value).to(scale_dtype)
    else:
        factor = top.new_ones(())
        exponent = top.view(torch.int32) >> 23 & 255
        scales = torch.where(exponent == 255, 255, (exponent - 2).clamp(min=0)).to(torch.uint8).view(scale_dtype)
    return _packed(blocks * (scales.float() * factor).reciprocal()).contiguous(), scales[..., 0].contiguous(), factor


def to_fp4(x: Tensor, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    block = Spread(1, FP4_BLOCKS[scale_dtype])
    dtypes = [torch.uint8, scale_dtype]
    spreads = [_PAIRS, block]
    if scale_dtype == torch.float8_e8m0fnu:
        codes, scales = apply_rule([x], [_EACH], _to_mxfp4, x.shape, block, dtypes, spreads)
        return codes, scales, x.new_ones((), dtype=torch.float32)
    sources = [x, largest(x).view(1, 1, 1)]
    results = ([*dtypes, torch.float32], [*spreads, _ALL])
    codes, scales, factors = apply_rule(sources, [_EACH, _ALL], _to_nvfp4, x.shape, block, *results)
    return codes, scales, factors[0, 0, 0]


def plain_from_fp4(codes: Tensor, scales: Tensor) -> Tensor:
    """Returns each number times its block's scale, which BF16 holds exactly."""
    table = torch.tensor([*_E2M1, *(-number for number in _E2M1)], device=codes.device)
    numbers = table[torch.stack([codes & 15, codes >> 4], -1).long()].reshape(*scales.shape, -1)
    return (numbers * scales.float()[..., None]).flatten(2).to(torch.bfloat16)


def from_fp4(codes: Tensor, scales: Tensor) -> Tensor:
    members, m, pairs = codes.shape
    spreads = [_PAIRS, Spread(1, FP4_BLOCKS[scales.dtype])]
    return apply_rule([codes, scales], spreads, _from_fp4, (members, m, 2 * pairs), _EACH, [torch.bfloat16], [_EACH])[0]
