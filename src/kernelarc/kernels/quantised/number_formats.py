"""FP8 and FP4 numbers and powers of two in registers, for the rules of quantiser.py. Floats are FP32."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """They sort as the magnitudes do, with NaN on top, where `tl.max` would drop it."""
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def largest(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Returns the largest magnitude along an axis, which stays."""
    return tl.max(magnitude_bits(x), AXIS, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def rounded_to(x: tl.tensor, LEAST_NORMAL: tl.constexpr, FRACTION_BITS: tl.constexpr) -> tl.tensor:
    """To the nearest, ties to even: in a sum that much larger, FP32 keeps only those bits of `x`."""
    binade = tl.maximum((x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), LEAST_NORMAL)
    larger = binade * (1.5 * (1 << (23 - FRACTION_BITS)))
    return (x + larger) - larger


@triton.jit
def to_fp8(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """It saturates. Before Hopper, Triton's cast goes by way of FP16, and so must be left nothing to round."""
    if not _IS_INTERPRETED and not cuda_capability_geq(9):
        x = tl.clamp(x, -57344.0, 57344.0, tl.PropagateNan.ALL)
        x = rounded_to(x, 2.0**-6, 3) if tl.float8e4nv == TYPE else rounded_to(x, 2.0**-14, 2)
    return x.to(TYPE)


@triton.jit
def nearest_integer(x: tl.tensor) -> tl.tensor:
    """Ties go to the even one."""
    larger = tl.where(x < 0, -8388608.0, 8388608.0)
    return tl.where(tl.abs(x) < 8388608.0, (x + larger) - larger, x)


@triton.jit
def nearest_e2m1(x: tl.tensor) -> tl.tensor:
    """Ties go to the even code, and what is too large to 6."""
    return rounded_to(tl.maximum(tl.minimum(x, 6.0), -6.0), 1.0, 1)


@triton.jit
def e2m1_number(code: tl.tensor) -> tl.tensor:
    """Its bits go where FP32 has the end of its exponent, so code 1 is subnormal in both formats."""
    code = code.to(tl.int32)
    return ((code & 7) << 22 | (code & 8) << 28).to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def e2m1_code(number: tl.tensor) -> tl.tensor:
    bits = (number * 2.0**-126).to(tl.int32, bitcast=True)
    return (bits >> 22 & 7 | bits >> 28 & 8).to(tl.uint8)


@triton.jit
def e8m0_number(code: tl.tensor) -> tl.tensor:
    """Code 0 is 2^-127, which is subnormal in FP32, and code 255 is NaN."""
    code = code.to(tl.int32)
    return (code << 23 | tl.where((code == 0) | (code == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)


@triton.jit
def e8m0_code(x: tl.tensor) -> tl.tensor:
    """As PyTorch's cast has it: without the sign, and from 1.5 times a power of two upwards."""
    bits = magnitude_bits(x)
    return tl.where(bits == 1 << 22, 0, (tl.minimum(bits, 255 << 23) + (1 << 22)) >> 23).to(tl.uint8)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """Of a whole number. Two factors reach the subnormal numbers, zero and infinity."""
    whole = tl.maximum(tl.minimum(exponent, 252.0), -252.0).to(tl.int32)
    first = ((whole >> 1) + 127 << 23).to(tl.float32, bitcast=True)
    second = (whole - (whole >> 1) + 127 << 23).to(tl.float32, bitcast=True)
    return tl.where(exponent != exponent, exponent, first * second)
