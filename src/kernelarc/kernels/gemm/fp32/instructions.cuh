// The instructions that the FP32 and FP4 kernels need beyond those of ptx.cuh. Tests put an emulation in this file's place.
#pragma once
#ifndef EMULATED
#include "../../cuda/ptx.cuh"

// Without waiting. Only the first `bytes` are read, and zeros take the place of the rest.
template <int SIZE> DEVICE void copy_some(Address to, const void* from, int bytes) {
    if constexpr (SIZE == 16)
        asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
    else
        asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes));
}

// Two numbers in one register, the first in its lower half.
DEVICE unsigned as_bf16(float first, float second) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}

DEVICE unsigned as_f16(float first, float second) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}

DEVICE float2 from_f16(unsigned pair) {
    float2 wide;
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(wide.x), "=f"(wide.y) : "r"(pair));
    return wide;
}

// Of the two lowest bytes.
DEVICE float2 from_e4m3(unsigned bytes) {
    unsigned pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)bytes));
    return from_f16(pair);
}

DEVICE unsigned times_bf16(unsigned pair, unsigned other) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
    return pair;
}

#ifdef BLOCK_N
// The instruction lists every register. The first eight columns' are operands 6 to 9.
#define SUMS_16(F) F(10, 11, 12, 13)
#define SUMS_32(F) SUMS_16(F) F(14, 15, 16, 17) F(18, 19, 20, 21)
#define SUMS_48(F) SUMS_32(F) F(22, 23, 24, 25) F(26, 27, 28, 29)
#define SUMS_64(F) SUMS_48(F) F(30, 31, 32, 33) F(34, 35, 36, 37)
#define SUMS_80(F) SUMS_64(F) F(38, 39, 40, 41) F(42, 43, 44, 45)
#define SUMS_96(F) SUMS_80(F) F(46, 47, 48, 49) F(50, 51, 52, 53)
#define SUMS_112(F) SUMS_96(F) F(54, 55, 56, 57) F(58, 59, 60, 61)
#define SUMS_128(F) SUMS_112(F) F(62, 63, 64, 65) F(66, 67, 68, 69)
#define SUMS_OF_WIDTH(n, F) SUMS_##n(F)
#define SUMS(n, F) SUMS_OF_WIDTH(n, F)
#define SUM_NAMES(i, j, k, l) ", %" #i ", %" #j ", %" #k ", %" #l
#define SUM_OPERANDS(i, j, k, l) , "+f"(sums[i - 6]), "+f"(sums[j - 6]), "+f"(sums[k - 6]), "+f"(sums[l - 6])

// 64 x BLOCK_N sums gain 16 terms, with `a` in registers. Neither is to be touched until `await_products`.
DEVICE void multiply_fragment(float (&sums)[BLOCK_N / 2], unsigned (&a)[4], unsigned long long b, int adds) {
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %5, 0;"
                 "wgmma.mma_async.sync.aligned.m64n" TEXT(BLOCK_N) "k16.f32." TEXT(TYPE) "." TEXT(TYPE)
                 " {%6, %7, %8, %9" SUMS(BLOCK_N, SUM_NAMES) "}, {%0, %1, %2, %3}, %4, adds, 1, 1, "
                 TEXT(B_TRANSPOSED) "; }"
                 : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), "+r"(adds)
                   SUM_OPERANDS(6, 7, 8, 9) SUMS(BLOCK_N, SUM_OPERANDS));
}
#endif
#endif

template <class T> DEVICE T& shared(unsigned offset) { return *reinterpret_cast<T*>(shared_bytes + offset); }
