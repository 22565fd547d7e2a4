// What follows a 16-bit convolution in its kernel: `activation((sum + bias) * scale + shift) + residual`, where the
// residual may also come first. Each step is rounded, as each of PyTorch's operators rounds.
// epilogue.py defines the macros: TYPE, BIASED, SCALED, ACTIVATION, RESIDUAL and RESIDUAL_FIRST.
#pragma once
#define GATED 0
#include "../gemm/pairs.cuh"

using Element = unsigned short;

// The commonest activations need no FP32. Unlike a plain maximum and minimum, these pass NaN on.
DEVICE Pair quickly_activated(Pair x) {
    if constexpr (ACTIVATION != relu && ACTIVATION != relu6) return activated(x);
    asm("max.NaN." TEXT(TYPE) "x2 %0, %0, %1;" : "+r"(x) : "r"(0));
    if constexpr (ACTIVATION == relu6) asm("min.NaN." TEXT(TYPE) "x2 %0, %0, %1;" : "+r"(x) : "r"(rounded(6, 6)));
    return x;
}

// A number for each channel, in 16 bits or in FP32. It may be absent.
struct Vector {
    const void* numbers;
    long long is_wide;

    DEVICE float at(int channel, float otherwise) const {
        // Neither load is behind a branch, so that those of all vectors are in flight together.
        const float wide = numbers && is_wide ? static_cast<const float*>(numbers)[channel] : otherwise;
        const Element narrow = numbers && !is_wide ? static_cast<const Element*>(numbers)[channel] : 0;
        return numbers && !is_wide ? widened(narrow).x : wide;
    }

    DEVICE void prefetch(int channel) const {
        if (numbers) ::prefetch(static_cast<const Element*>(numbers) + (channel << is_wide));
    }
};

// Of two neighbouring channels.
struct alignas(16) Folded {
    float2 scale, shift, bias;
};

// A bias, and then `(x - mean) / sqrt(variance + epsilon) * scale + shift`.
struct Affine {
    Vector bias, mean, variance, scale, shift;
    double epsilon;

    DEVICE Folded folded(int first) const {
        Folded both = {};
        fold(first, both.scale.x, both.shift.x, both.bias.x);
        fold(first + 1, both.scale.y, both.shift.y, both.bias.y);
        return both;
    }

    // Into L2, which is safe even while an earlier kernel may still write them.
    DEVICE void prefetch(int channel) const {
        if constexpr (BIASED) bias.prefetch(channel);
        if constexpr (SCALED)
            mean.prefetch(channel), variance.prefetch(channel), scale.prefetch(channel), shift.prefetch(channel);
    }

  private:
    DEVICE void fold(int channel, float& factor, float& offset, float& addend) const {
        if constexpr (BIASED) addend = bias.at(channel, 0);
        if constexpr (SCALED) {
            const float centre = mean.at(channel, 0), spread = variance.at(channel, 1), last = shift.at(channel, 0);
            factor = scale.at(channel, 1) * (variance.numbers ? rsqrtf(spread + float(epsilon)) : 1);
            offset = last - centre * factor;
        }
    }
};

DEVICE Pair finished(float first, float second, const Folded& both, Pair residual) {
    Pair x = BIASED ? rounded(first + both.bias.x, second + both.bias.y) : rounded(first, second);
    if constexpr (SCALED) {
        const float2 wide = widened(x);
        x = rounded(wide.x * both.scale.x + both.shift.x, wide.y * both.scale.y + both.shift.y);
    }
    if constexpr (!RESIDUAL) return quickly_activated(x);
    return RESIDUAL_FIRST ? quickly_activated(plus(x, residual)) : plus(quickly_activated(x), residual);
}
