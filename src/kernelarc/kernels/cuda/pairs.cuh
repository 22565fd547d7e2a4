// Arithmetic on two 16-bit numbers in one register, whose type the macro TYPE names. Each result is rounded, as each of
// PyTorch's operators rounds.
#pragma once
#include "ptx.cuh"

using Pair = unsigned;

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

DEVICE float first_of(Pair pair) {
    float number;
    asm("cvt.f32." TEXT(TYPE) " %0, %1;" : "=f"(number) : "h"((unsigned short)pair));
    return number;
}

// The first numbers of two pairs, or their second ones.
DEVICE Pair halves(Pair a, Pair b, bool second) { return __byte_perm(a, b, second ? 0x7632 : 0x5410); }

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
