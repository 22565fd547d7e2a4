"""Products of Triton tiles at FP32's accuracy, on BF16 tensor cores."""

import triton
import triton.language as tl

_ROUNDED = tl.constexpr(False)


@triton.jit
def _leading(values: tl.tensor, CUTS: tl.constexpr) -> tl.tensor:
    if CUTS:
        values = (values.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    return values.to(tl.bfloat16)


@triton.jit
def thirds(tile: tl.tensor, CUTS: tl.constexpr = _ROUNDED) -> tl.tuple:
    """Three BF16 tiles with that sum, from the largest. Rounded ones are more accurate, and cut ones never overflow."""
    whole = tile.to(tl.float32)
    high = _leading(whole, CUTS)
    rest = whole - high.to(tl.float32)
    middle = _leading(rest, CUTS)
    return high, middle, (rest - middle.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def product(left: tl.tensor, right: tl.tensor, CUTS: tl.constexpr = _ROUNDED) -> tl.tensor:
    """Tensor cores truncate their sums. So they add up only one step, and its smallest products first."""
    if left.dtype == right.dtype and left.dtype != tl.float32:
        sums = tl.dot(left, right)
    elif right.dtype == tl.bfloat16:
        a = thirds(left, CUTS)
        sums = tl.dot(a[0], right, tl.dot(a[1], right, tl.dot(a[2], right)))
    elif left.dtype == tl.bfloat16:
        b = thirds(right, CUTS)
        sums = tl.dot(left, b[0], tl.dot(left, b[1], tl.dot(left, b[2])))
    else:
        a = thirds(left, CUTS)
        b = thirds(right, CUTS)
        sums = tl.dot(a[2], b[0])
        sums = tl.dot(a[0], b[2], sums)
        sums = tl.dot(a[1], b[1], sums)
        sums = tl.dot(a[1], b[0], sums)
        sums = tl.dot(a[0], b[1], sums)
        sums = tl.dot(a[0], b[0], sums)
    return sums
