"""Quantisers and products for FP8 and FP4, and the operators of their kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelarc.kernels.quantised import fp4_weights, quantiser, scaled_gemm, standard_formats
from kernelarc.kernels.quantised.quantiser import MOST_ELEMENTS, Spread
from kernelarc.kernels.quantised.standard_formats import FP4_BLOCKS
from kernelarc.ops.arguments import Arguments
from kernelarc.ops.dispatch import is_watched
from kernelarc.ops.operators import Operator

FP8_CAPABILITY = 89  # the first whose instructions convert FP8
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_FP4_FORMATS = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.float8_e8m0fnu}
_SIDES = (128, 64, 32)  # of the blocks that a product takes


class Fp8(NamedTuple):
    """A tensor is its `numbers`, each times the scale of its block."""

    numbers: Tensor
    scales: Tensor


class Fp4(NamedTuple):
    """A tensor is its e2m1 numbers, each times the scale of its block, and all times the `factor`."""

    codes: Tensor  # two a byte, the first in the low half
    scales: Tensor
    factor: Tensor


def quantise_fp8(x: Tensor, block: tuple[int | None, int | None] = (1, 128)) -> Fp8:
    """Quantises matrices [..., rows, terms] to e4m3, with the FP32 scale `largest magnitude / 448` for each block.

    The block is rows by terms, and None is a whole side: (1, None) scales each row, and (None, None) each matrix.
    """
    _require_matrices("quantise_fp8", x)
    is_pair = isinstance(block, tuple | list) and len(block) == 2
    if not (is_pair and block[0] in (1, *_SIDES, None) and block[1] in (*_SIDES, None)):
        raise ValueError(
            f"quantise_fp8 takes a block whose sides are in {_SIDES} or None, or one row of that: {block!r}"
        )
    arguments = (_as_batch(x.detach()), block[0] or 0, block[1] or 0)
    numbers, scales = _TO_FP8(*arguments) if is_watched(x) else _to_fp8(*arguments)
    return Fp8(numbers.view(x.shape), scales.view(*x.shape[:-2], *scales.shape[1:]))


def quantise_fp4(x: Tensor, format: str = "nvfp4") -> Fp4:
    """Quantises matrices [..., rows, terms] to e2m1, with ties to even.

    "nvfp4" has an e4m3 scale for each 16 terms, and "mxfp4" a power of two for each 32.
    """
    _require_matrices("quantise_fp4", x)
    if format not in tuple(_FP4_FORMATS):
        raise ValueError(f"quantise_fp4's format is one of {tuple(_FP4_FORMATS)}, not {format!r}")
    scale_dtype = _FP4_FORMATS[format]
    if x.shape[-1] % FP4_BLOCKS[scale_dtype]:
        raise ValueError(f"{format} has blocks of {FP4_BLOCKS[scale_dtype]} terms, and a row has {x.shape[-1]}")
    codes, scales, factor = (_TO_FP4 if is_watched(x) else _to_fp4)(_as_batch(x.detach()), scale_dtype)
    return Fp4(codes.view(*x.shape[:-1], -1), scales.view(*x.shape[:-1], -1), factor)


def fp8_matmul(
    a: Fp8, b: Fp8, *, bias: Tensor | None = None, dtype: torch.dtype = torch.bfloat16, precise: bool = False
) -> Tensor:
    """`a @ b.T + bias`, for `a` [..., M, K] and `b` [N, K]. The shapes of their scales tell their blocks.

    FP8 tensor cores keep 14 bits of a sum. A `precise` product, or one in FP32, runs on the 16-bit ones.
    """
    arguments = Arguments("fp8_matmul")
    a_numbers, a_scales = _parts("fp8_matmul", "a", a, Fp8)
    b_numbers, b_scales = _parts("fp8_matmul", "b", b, Fp8)
    arguments.require("a.numbers", a_numbers, None, _FP8)
    arguments.require("b.numbers", b_numbers, "N, K", _FP8)
    arguments.require("a.scales", a_scales, None, [torch.float32])
    arguments.require("b.scales", b_scales, None, [torch.float32])
    _require_product(arguments, "fp8_matmul", a_numbers, b_numbers, bias, dtype)
    a_block = _block_of("a", a_numbers, a_scales)
    b_block = _block_of("b", b_numbers, b_scales)
    m, k = a_numbers.shape[-2:]
    terms = min(a_block[1], b_block[1])
    a_scales = scaled_gemm.in_blocks(a_scales, a_block, (m, k), (1, terms)).flatten(0, -2)
    b_scales = scaled_gemm.in_blocks(b_scales, b_block, (len(b_numbers), k), (b_block[0], terms))
    operands = (a_numbers.flatten(0, -2), b_numbers, a_scales, b_scales, b_block[0], terms, dtype, bias)
    product = _SCALED if _is_any_watched(operands) else _scaled
    result: Tensor = product(*operands, precise or dtype == torch.float32)
    return result.view(*a_numbers.shape[:-1], -1)


def fp4_matmul(a: Fp4, b: Fp4, *, bias: Tensor | None = None, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """`a @ b.T + bias`, for `a` [..., M, K] and `b` [N, K]. It runs on BF16 tensor cores, and rounds no operand."""
    arguments = Arguments("fp4_matmul")
    a = _checked_fp4(arguments, "a", a)
    b = _checked_fp4(arguments, "b", b)
    arguments.require("b.codes", b.codes, "N, K / 2", [torch.uint8])
    _require_product(arguments, "fp4_matmul", a.codes, b.codes, bias, dtype)
    decode, product = (_FROM_FP4, FP4_MATMUL) if _is_any_watched((*a, *b, bias)) else (_from_fp4, _by_fp4)
    left = decode(a.codes.flatten(0, -2)[None], a.scales.flatten(0, -2)[None])[0]
    result: Tensor = product(left, b.codes, b.scales, a.factor, b.factor, dtype, bias)
    return result.view(*a.codes.shape[:-1], -1)


def _require_matrices(function: str, x: Tensor) -> None:
    Arguments(function).require("x", x, None, _FLOATS)
    if x.ndim < 2 or not x.numel():
        raise ValueError(f"{function} takes x as [..., rows, terms] with at least one element, not {list(x.shape)}")


def _parts(function: str, name: str, given: Any, kind: Any) -> Any:
    if not isinstance(given, tuple | list) or len(given) != len(kind._fields):
        raise TypeError(f"{function} takes {name} as ({', '.join(kind._fields)}), not a {type(given).__name__}")
    return kind(*given)


def _checked_fp4(arguments: Arguments, name: str, given: Any) -> Fp4:
    codes, scales, factor = _parts("fp4_matmul", name, given, Fp4)
    arguments.require(f"{name}.codes", codes, None, [torch.uint8, torch.float4_e2m1fn_x2])
    arguments.require(f"{name}.scales", scales, None, list(FP4_BLOCKS))
    arguments.require(f"{name}.factor", factor, None, [torch.float32])
    block = FP4_BLOCKS[scales.dtype]
    if codes.ndim < 2 or (*codes.shape[:-1], 2 * codes.shape[-1] / block) != scales.shape or factor.numel() != 1:
        shapes = f"codes {list(codes.shape)}, scales {list(scales.shape)} and a factor {list(factor.shape)}"
        raise ValueError(
            f"fp4_matmul takes one scale for each {block // 2} bytes of a row and one factor. {name} has {shapes}"
        )
    return Fp4(codes.view(torch.uint8), scales, factor)


def _require_product(
    arguments: Arguments, function: str, a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> None:
    if a.ndim < 2 or a.shape[-1] != b.shape[-1] or not (a.numel() and b.numel()):
        raise ValueError(f"{function} cannot multiply {list(a.shape)} by the transpose of {list(b.shape)}")
    if dtype not in _FLOATS:
        raise TypeError(f"{function} gives {' or '.join(map(str, _FLOATS))}, not {dtype}")
    if bias is not None:
        arguments.require("bias", bias, "N", _FLOATS)


def _block_of(name: str, numbers: Tensor, scales: Tensor) -> tuple[int, int]:
    rows, terms = numbers.shape[-2:]
    if scales.shape[:-2] == numbers.shape[:-2] and scales.ndim == numbers.ndim:
        heights = [side for side in (1, rows, *_SIDES) if -(-rows // side) == scales.shape[-2]]
        widths = [side for side in (terms, *_SIDES) if -(-terms // side) == scales.shape[-1]]
        if heights and widths:
            return heights[0], widths[0]
    raise ValueError(
        f"fp8_matmul takes scales for each row or each matrix, or for blocks with sides of {_SIDES}. "
        f"{name} is {list(numbers.shape)}, and its scales are {list(scales.shape)}"
    )


def _as_batch(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])


def _is_any_watched(arguments: Sequence[Any]) -> bool:
    return any(is_watched(given) for given in arguments if isinstance(given, Tensor))


def _has_kernels(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.get_device_capability(x.device) >= divmod(FP8_CAPABILITY, 10)


def _to_fp8(x: Tensor, rows: int, terms: int) -> tuple[Tensor, Tensor]:
    is_whole = rows == terms == 0 and len(x) == 1
    fits = rows > 0 and rows * (terms or 1 << (x.shape[2] - 1).bit_length()) <= MOST_ELEMENTS
    quantise = standard_formats.to_fp8 if _has_kernels(x) and (is_whole or fits) else standard_formats.plain_fp8
    return quantise(x, rows, terms)


def _to_fp4(x: Tensor, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    return (standard_formats.to_fp4 if _has_kernels(x) else standard_formats.plain_fp4)(x, scale_dtype)


def _from_fp4(codes: Tensor, scales: Tensor) -> Tensor:
    return (standard_formats.from_fp4 if _has_kernels(codes) else standard_formats.plain_from_fp4)(codes, scales)


def _by_fp4(x: Tensor, *others: Any) -> Tensor:
    return (fp4_weights.matmul if _has_kernels(x) else fp4_weights.unfused)(x, *others)


def _plain_scaled(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    rows: int,
    terms: int,
    dtype: torch.dtype,
    bias: Tensor | None,
    precise: bool,
) -> Tensor:
    return scaled_gemm.unfused(a, b, a_scales, b_scales, (rows, terms), dtype, bias)


def _scaled(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    rows: int,
    terms: int,
    dtype: torch.dtype,
    bias: Tensor | None,
    precise: bool,
) -> Tensor:
    if not _has_kernels(a):
        return scaled_gemm.unfused(a, b, a_scales, b_scales, (rows, terms), dtype, bias)
    return scaled_gemm.matmul(a, b, a_scales, b_scales, (rows, terms), dtype, bias, precise=precise)


def _for_each_element(source: Tensor, spread: Spread, shape: Sequence[int]) -> Tensor:
    if spread.is_packed:
        source = torch.stack([source & 15, source >> 4], -1).flatten(2)
        spread = Spread(spread.rows, 1)
    for axis, shared in ((1, spread.rows), (2, spread.terms)):
        if shared > 1:
            entries = torch.arange(shape[axis], device=source.device) // shared
            source = source.index_select(axis, entries)
    return source[:, : shape[1], : shape[2]].expand(*shape)


def _apply_rule(
    sources: Sequence[Tensor],
    spreads: Sequence[Spread],
    rule: Callable[..., Any],
    shape: Sequence[int],
    block: Spread,
    dtypes: Sequence[torch.dtype],
    out_spreads: Sequence[Spread],
) -> list[Tensor]:
    results = rule([_for_each_element(*both, shape) for both in zip(sources, spreads, strict=True)])
    return [
        result.expand(*shape)[:, :: spread.rows or shape[1], :: spread.terms or shape[2]].clone(
            memory_format=torch.contiguous_format
        )
        for result, spread in zip(results, out_spreads, strict=True)
    ]


def _rule_shapes(
    sources: Sequence[Tensor], spreads: Any, rule: Any, shape: Any, block: Any, dtypes: Any, out_spreads: Any
) -> list[Tensor]:
    return quantiser.empty_results(sources[0], shape, dtypes, out_spreads)


def _largest(x: Tensor) -> Tensor:
    return x.abs().max().float()


RULE = Operator("apply_rule", _apply_rule, fake=_rule_shapes)
LARGEST = Operator("largest", _largest)
SCALED_MATMUL = Operator("scaled_matmul", scaled_gemm.unfused)
FP4_MATMUL = Operator("fp4_matmul", fp4_weights.unfused, usual=_by_fp4)
_TO_FP8 = Operator("quantise_fp8", standard_formats.plain_fp8, usual=_to_fp8)
_TO_FP4 = Operator("quantise_fp4", standard_formats.plain_fp4, usual=_to_fp4)
_FROM_FP4 = Operator("dequantise_fp4", standard_formats.plain_from_fp4, usual=_from_fp4)
_SCALED = Operator("quantised_matmul", _plain_scaled, usual=_scaled)
