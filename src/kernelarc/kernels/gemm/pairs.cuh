// Arithmetic on two 16-bit numbers in one register. Each result is rounded, as each of PyTorch's operators rounds.
#pragma once
#include "../cuda/ptx.cuh"

using Pair = unsigned;
enum Activation { none, relu, relu6, hardswish, gelu, gelu_tanh, quick_gelu, silu };

DEVICE Pair rounded(float first, float second) {
    Pair pair;
    asm("cvt.rn." TEXT(TYPE) "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}

DEVICE float2 widened(Pair pair) {
    float2 wide;
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32." TEXT(TYPE) " %0, a; cvt.f32." TEXT(TYPE) " %1, b; }"
        : "=f"(wide.x), "=f"(wide.y) : "r"(pair));
    return wide;
}

DEVICE Pair plus(Pair a, Pair b) {
    asm("add.rn." TEXT(TYPE) "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE Pair times(Pair a, Pair b) {
    asm("mul.rn." TEXT(TYPE) "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE Pair times_number(Pair pair, float factor) {
    const float2 wide = widened(pair);
    return rounded(wide.x * factor, wide.y * factor);
}

template <class Step> DEVICE uint4 each_pair(Step step, uint4 a, uint4 b) {
    return {step(a.x, b.x), step(a.y, b.y), step(a.z, b.z), step(a.w, b.w)};
}

DEVICE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float times_sigmoid(float x, float of) { return x * reciprocal(1 + power_of_two(-1.44269504f * of)); }

// The normal distribution function, to a twentieth of FP16's rounding error, in a third of the instructions of `erff`.
// The polynomial is a minimax fit to the logarithm of its tail.
DEVICE float normal_share_below(float x) {
    const float size = fabsf(x);
    float exponent = -4.17115109e-4f;
    exponent = exponent * size + 6.69441000e-3f;
    exponent = exponent * size - 5.09390533e-2f;
    exponent = exponent * size - 4.60707307e-1f;
    exponent = exponent * size - 1.15069246f;
    const float tail = power_of_two(exponent * size - 1);
    return x < 0 ? tail : 1 - tail;
}

// Comparisons pass NaN on, as a maximum would not.
DEVICE float from_0_to_6(float x) { return x < 0 ? 0 : x > 6 ? 6 : x; }

DEVICE float activated(float x) {
    if constexpr (ACTIVATION == relu) return x < 0 ? 0 : x;
    if constexpr (ACTIVATION == relu6) return from_0_to_6(x);
    if constexpr (ACTIVATION == hardswish) return x * from_0_to_6(x + 3) * (1.f / 6);
    if constexpr (ACTIVATION == gelu) return x * normal_share_below(x);
    if constexpr (ACTIVATION == gelu_tanh) return times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x));
    if constexpr (ACTIVATION == quick_gelu) return times_sigmoid(x, 1.702f * x);
    if constexpr (ACTIVATION == silu) return times_sigmoid(x, x);
    return x;
}

DEVICE Pair activated(Pair pair) {
    const float2 wide = widened(pair);
    return ACTIVATION == none ? pair : rounded(activated(wide.x), activated(wide.y));
}

DEVICE Pair joined(Pair gate, Pair up) { return GATED ? times(activated(gate), up) : activated(gate); }

DEVICE Pair activated_sum(Pair a, Pair b) { return activated(plus(a, b)); }
