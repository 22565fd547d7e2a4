"""NVFP4 in registers: an e2m1 number an element, an e4m3 scale for each 16, and an FP32 scale for the tensor.

Every step rounds as the format's definition does, so quotients are exact and no product is fused into a sum.
"""

import triton
import triton.language as tl

from ..quantised.number_formats import rounded_to

BLOCK = tl.constexpr(16)
_E2M1 = tl.constexpr("e2m1")
_LARGEST_E2M1 = tl.constexpr(6.0)
_LARGEST_E4M3 = tl.constexpr(448.0)
_LARGEST_FP32 = tl.constexpr(3.4028234663852886e38)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def as_bf16(x: tl.tensor) -> tl.tensor:
    """FP32, rounded to BF16 and still FP32. Two casts would take the slow instruction that converts one number."""
    if _IS_INTERPRETED:
        return x.to(tl.bfloat16).to(tl.float32)
    else:
        return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", [x], tl.float32, True, 1)


@triton.jit
def tensor_scales(largest_bits: tl.tensor, BY_RECIPROCAL: tl.constexpr) -> tl.tuple:
    """The factor that encodes a tensor, and the one that decodes it.

    PyTorch divides a number by a tensor by way of its reciprocal. That moves a last bit, and with it every tie.
    """
    largest = largest_bits.to(tl.float32, bitcast=True)
    one = tl.full((), 1.0, tl.float32)
    top = one * (_LARGEST_E4M3 * _LARGEST_E2M1)
    encode = tl.div_rn(one, largest) * top if BY_RECIPROCAL else tl.div_rn(top, largest)
    encode = tl.where(encode > _LARGEST_FP32, _LARGEST_FP32, encode)
    encode = tl.where(encode == 0, 1.0, encode)  # an infinite entry saturates
    return encode, tl.div_rn(one, encode)


@triton.jit
def product_factor(left: tl.tuple, right: tl.tuple, BF16_FACTOR: tl.constexpr) -> tl.tensor:
    """What decodes a product of two tensors with these scales."""
    factor = left[1] * right[1]
    if BF16_FACTOR:
        factor = factor.to(tl.bfloat16).to(tl.float32)
    return factor


@triton.jit
def _packed(numbers: tl.tensor) -> tl.tensor:
    """Two e2m1 codes a byte, the first in the low half."""
    size = tl.abs(numbers)
    codes = tl.where(size < 1, (2 * size).to(tl.int32), (size.to(tl.int32, bitcast=True) >> 22) - 252)
    low, high = tl.split((codes + 8 * (numbers < 0)).reshape(numbers.shape[0], numbers.shape[1] // 2, 2))
    return (low + 16 * high).to(tl.uint8)


@triton.jit
def quantised(x: tl.tensor, scales: tl.tuple, NATIVE: tl.constexpr, SIGNED: tl.constexpr = True) -> tl.tuple:
    """A tile of BF16 values held as FP32, along its rows: the operand of `product`, and the blocks' scales.

    Unless it is native, the operand is each number times its scale, which BF16 holds exactly.
    """
    blocks = x.reshape(x.shape[0], x.shape[1] // BLOCK, BLOCK)
    # No quotient of a BF16 number by 6 is near enough to a tie for the reciprocal to round it otherwise.
    sixth = as_bf16(tl.max(tl.abs(blocks) if SIGNED else blocks, 2) * (1 / _LARGEST_E2M1))
    scale = rounded_to(tl.minimum(scales[0] * sixth, _LARGEST_E4M3), 2.0**-6, 3)
    factor = tl.minimum(tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale * scales[1]), _LARGEST_FP32)
    clamped = tl.minimum(blocks * factor[:, :, None], _LARGEST_E2M1)
    numbers = rounded_to(tl.maximum(clamped, -_LARGEST_E2M1) if SIGNED else clamped, 1.0, 1)
    if NATIVE:
        return _packed(numbers.reshape(x.shape)), scale.to(tl.float8e4nv)
    else:
        return (numbers * scale[:, :, None]).reshape(x.shape).to(tl.bfloat16), scale


@triton.jit
def product(a: tl.tuple, b: tl.tuple, total: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """`total + a @ b.T`. The native instruction is Blackwell's: it is compiled for, and has never been run."""
    if NATIVE:
        return tl.dot_scaled(a[0], a[1], _E2M1, b[0].T, b[1], _E2M1, total)
    else:
        return tl.dot(a[0], b[0].T, total)
