// nvfp4_format.py for a thread that holds a whole block. BY_RECIPROCAL and BF16_FACTOR are macros.
#pragma once
#include "../cuda/from_registers.cuh"

constexpr float LARGEST_FP32 = 3.4028234663852886e38f;
constexpr Pair SIXES = 0x40c040c0;

using Block = Pair[8];

DEVICE float first(Pair pair) { return __uint_as_float(pair << 16); }
DEVICE float second(Pair pair) { return __uint_as_float(pair & 0xffff0000); }
DEVICE float as_bf16(float x) { return __uint_as_float(rounded(0, x)); }

#define PAIRWISE(name, instruction)                                                                                    \
    DEVICE Pair name(Pair a, Pair b) {                                                                                 \
        asm(instruction ".bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));                                                     \
        return a;                                                                                                      \
    }
PAIRWISE(larger, "max.NaN")
PAIRWISE(clamped, "min.xorsign.abs")

template <bool OF_MAGNITUDES = false> DEVICE float largest(const Block& block) {
    constexpr Pair kept = OF_MAGNITUDES ? 0x7fff7fff : -1;
    Pair top = block[0] & kept;
    UNROLL for (int i = 1; i < 8; ++i) top = larger(top, block[i] & kept);
    return first(larger(top, __byte_perm(top, 0, 0x1032)));
}

struct TensorScales {
    float encode, decode;

    DEVICE TensorScales(float largest) {
        encode = BY_RECIPROCAL ? __frcp_rn(largest) * (448 * 6) : __fdiv_rn(448 * 6, largest);
        if (encode > LARGEST_FP32) encode = LARGEST_FP32;
        if (encode == 0) encode = 1;  // an infinite entry saturates
        decode = __frcp_rn(encode);
    }

    DEVICE float product_factor(TensorScales other) const {
        return BF16_FACTOR ? as_bf16(decode * other.decode) : decode * other.decode;
    }
};

template <int FRACTION_BITS> DEVICE float nearest(float x, float least_normal) {
    constexpr float larger = 1.5f * (1 << (23 - FRACTION_BITS));
    const float binade = fmaxf(__uint_as_float(__float_as_uint(x) & 0x7f800000), least_normal);
    return fmaf(binade, -larger, fmaf(binade, larger, x));
}

// What __frcp_rn does away from the ends of FP32's range. Zero, which would take its slow path, gives NaN.
DEVICE float reciprocal_of_normal(float x) {
    const float near = reciprocal(x);
    return fmaf(near, -fmaf(x, near, -1), near);
}

// Each number becomes its e2m1 value times the block's scale. Weights are not negative, and their scales are normal.
template <bool ARE_WEIGHTS> DEVICE void quantise(Block& block, TensorScales tensor) {
    const float sixth = as_bf16(largest<!ARE_WEIGHTS>(block) * (1.0f / 6));
    const float scale = nearest<3>(fminf(tensor.encode * sixth, 448), 1.0f / 64), step = scale * tensor.decode;
    const float factor = fminf(ARE_WEIGHTS ? reciprocal_of_normal(step) : __frcp_rn(step), LARGEST_FP32);
    const auto number = [&](float x) {
        const float scaled = x * factor;  // if it is infinite, `nearest` would lose its sign
        return nearest<1>(ARE_WEIGHTS ? scaled : fminf(fmaxf(scaled, -6), 6), 1);
    };
    UNROLL for (int i = 0; i < 8; ++i) {
        const Pair numbers = rounded(number(first(block[i])), number(second(block[i])));
        block[i] = times(ARE_WEIGHTS ? clamped(numbers, SIXES) : numbers, rounded(scale, scale));
    }
}
