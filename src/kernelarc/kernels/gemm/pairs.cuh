// Arithmetic on two 16-bit numbers in one register. Each result is rounded, as each of PyTorch's operators rounds.
#pragma once
#include "shape.cuh"

using Pair = unsigned;
enum Activation { none, relu, gelu, gelu_tanh, silu };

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

template <class Step> DEVICE uint4 each_pair(Step step, uint4 a, uint4 b) {
    return {step(a.x, b.x), step(a.y, b.y), step(a.z, b.z), step(a.w, b.w)};
}

DEVICE float times_sigmoid(float x, float of) { return __fdividef(x, 1 + __expf(-of)); }

DEVICE float activated(float x) {
    if constexpr (ACTIVATION == relu) return x < 0 ? 0 : x;  // unlike a maximum, this passes NaN on
    if constexpr (ACTIVATION == gelu) return 0.5f * x * (1 + erff(x * 0.70710678f));
    if constexpr (ACTIVATION == gelu_tanh) return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
    if constexpr (ACTIVATION == silu) return times_sigmoid(x, x);
    return x;
}

DEVICE Pair activated(Pair pair) {
    const float2 wide = widened(pair);
    return ACTIVATION == none ? pair : rounded(activated(wide.x), activated(wide.y));
}

DEVICE Pair joined(Pair gate, Pair up) { return GATED ? times(activated(gate), up) : activated(gate); }
