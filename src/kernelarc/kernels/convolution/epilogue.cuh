// What follows a 16-bit convolution in its kernel: `activation((sum + bias) * scale + shift) + residual`, where the
// residual may also come first. Each step is rounded, as each of PyTorch's operators rounds.
// epilogue.py defines the macros: TYPE, ACTIVATION, RESIDUAL, RESIDUAL_FIRST, and the bytes of a number in each of
// BIAS, MEAN, VARIANCE, SCALE and SHIFT.
#pragma once
#define GATED 0
#include "../gemm/activations.cuh"

using Element = unsigned short;

// The commonest activations need no FP32. Unlike a plain maximum and minimum, these pass NaN on.
DEVICE Pair quickly_activated(Pair x) {
    if constexpr (ACTIVATION != relu && ACTIVATION != relu6) return activated(x);
    asm("max.NaN." TEXT(TYPE) "x2 %0, %0, %1;" : "+r"(x) : "r"(0));
    if constexpr (ACTIVATION == relu6) asm("min.NaN." TEXT(TYPE) "x2 %0, %0, %1;" : "+r"(x) : "r"(rounded(6, 6)));
    return x;
}

constexpr bool SCALED = MEAN || VARIANCE || SCALE || SHIFT;

// A number for each channel, in 16 bits or in FP32. It is absent if it has no BYTES.
template <int BYTES> struct Vector {
    const char* numbers;

    DEVICE float at(int channel, float otherwise) const {
        if constexpr (BYTES == 4) return reinterpret_cast<const float*>(numbers)[channel];
        if constexpr (BYTES == 2) return widened(reinterpret_cast<const Element*>(numbers)[channel]).x;
        return otherwise;
    }

    DEVICE void prefetch(int channel) const {
        if constexpr (BYTES) ::prefetch(numbers + BYTES * channel);
    }
};

// Of two neighbouring channels.
struct alignas(16) Folded {
    float2 scale, shift, bias;
};

// A bias, and then `(x - mean) / sqrt(variance + epsilon) * scale + shift`.
struct Affine {
    Vector<BIAS> bias;
    Vector<MEAN> mean;
    Vector<VARIANCE> variance;
    Vector<SCALE> scale;
    Vector<SHIFT> shift;
    double epsilon;

    DEVICE Folded folded(int first) const {
        Folded both = {};
        fold(first, both.scale.x, both.shift.x, both.bias.x);
        fold(first + 1, both.scale.y, both.shift.y, both.bias.y);
        return both;
    }

    // Into L2, which is safe even while an earlier kernel may still write them.
    DEVICE void prefetch(int channel) const {
        bias.prefetch(channel), mean.prefetch(channel), variance.prefetch(channel);
        scale.prefetch(channel), shift.prefetch(channel);
    }

  private:
    DEVICE void fold(int channel, float& factor, float& offset, float& addend) const {
        addend = widened(rounded(bias.at(channel, 0), 0)).x;  // as autocast rounds an FP32 one
        factor = scale.at(channel, 1) * (VARIANCE ? rsqrtf(variance.at(channel, 1) + float(epsilon)) : 1);
        offset = MEAN ? shift.at(channel, 0) - mean.at(channel, 0) * factor : shift.at(channel, 0);
    }
};

DEVICE Pair finished(float first, float second, const Folded& both, Pair residual) {
    Pair x = BIAS ? rounded(first + both.bias.x, second + both.bias.y) : rounded(first, second);
    if constexpr (SCALED) {
        const float2 wide = widened(x);
        x = rounded(wide.x * both.scale.x + both.shift.x, wide.y * both.scale.y + both.shift.y);
    }
    if constexpr (!RESIDUAL) return quickly_activated(x);
    return RESIDUAL_FIRST ? quickly_activated(plus(x, residual)) : plus(quickly_activated(x), residual);
}
