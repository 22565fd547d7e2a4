// One warpgroup's asynchronous product on the tensor cores, whose left operand lies in registers. The macro TYPE names
// the operands' type.
//
// A thread holds rows lane / 4 and 8 further of its warp's 16. Of the sums it has, for each 8 columns, two columns of
// the first row and then two of the second.
#pragma once
#include "warps.cuh"

// The instruction lists every register. The first eight columns' are operands 6 to 9.
#define SUMS_64(F)                                                                                                     \
    F(10, 11, 12, 13) F(14, 15, 16, 17) F(18, 19, 20, 21) F(22, 23, 24, 25) F(26, 27, 28, 29) F(30, 31, 32, 33)        \
    F(34, 35, 36, 37)
#define SUMS_80(F) SUMS_64(F) F(38, 39, 40, 41) F(42, 43, 44, 45)
#define SUMS_96(F) SUMS_80(F) F(46, 47, 48, 49) F(50, 51, 52, 53)
#define SUMS_128(F) SUMS_96(F) F(54, 55, 56, 57) F(58, 59, 60, 61) F(62, 63, 64, 65) F(66, 67, 68, 69)
#define NAMES(i, j, k, l) ", %" #i ", %" #j ", %" #k ", %" #l
#define OPERANDS(i, j, k, l) , "+f"(sums[i - 6]), "+f"(sums[j - 6]), "+f"(sums[k - 6]), "+f"(sums[l - 6])
#define PRODUCT(N, TRANSPOSED)                                                                                         \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %5, 0;"                                                         \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TEXT(TYPE) "." TEXT(TYPE)                           \
                 " {%6, %7, %8, %9" SUMS_##N(NAMES) "}, {%0, %1, %2, %3}, %4, adds, 1, 1, " #TRANSPOSED "; }"          \
                 : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), "+r"(adds)                                 \
                   OPERANDS(6, 7, 8, 9) SUMS_##N(OPERANDS))

// 64, 80, 96 or 128 columns gain 16 terms. A transposed `b` has a row for each term, and whole panels.
template <bool TRANSPOSED, int COUNT>
DEVICE void multiply(float (&sums)[COUNT], Pair (&a)[4], unsigned long long b, int adds) {
    static_assert(COUNT == 32 || COUNT == 64 || ((COUNT == 40 || COUNT == 48) && !TRANSPOSED));
    if constexpr (COUNT == 32 && TRANSPOSED) PRODUCT(64, 1);
    else if constexpr (COUNT == 32) PRODUCT(64, 0);
    else if constexpr (COUNT == 40) PRODUCT(80, 0);
    else if constexpr (COUNT == 48) PRODUCT(96, 0);
    else if constexpr (TRANSPOSED) PRODUCT(128, 1);
    else PRODUCT(128, 0);
}

// The right operand lies in rows of 128 bytes. In each, the 16-byte unit u is at u ^ (row % 8).
DEVICE Address swizzled(int row, int unit) { return row * 128 + (unit ^ row % 8) * 16; }

// Those rows stand in panels of PANEL bytes, one for each 64 numbers of the operand's own rows.
template <bool TRANSPOSED, int PANEL, int COUNT, int SLICES>
DEVICE void queue_product(float (&sums)[COUNT], Pair (&left)[SLICES][4], Address right, bool adds) {
    constexpr unsigned long long swizzle = 1ull << 62, block = 1024ull / 16 << 32;
    const auto described = swizzle | block | (((TRANSPOSED ? PANEL / 16 : 1) << 16) + (right & 0x3ffff) / 16);
    pin(sums), pin(left);
    begin_products();
    UNROLL for (int slice = 0; slice < SLICES; ++slice) {
        const int offset = TRANSPOSED ? slice * 16 * 128 : slice / 4 * PANEL + slice % 4 * 32;
        multiply<TRANSPOSED>(sums, left[slice], described + offset / 16, slice || adds);
    }
    commit_products();
}
