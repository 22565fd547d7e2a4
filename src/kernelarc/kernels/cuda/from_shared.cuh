// Beside from_registers.cuh: a product whose left operand lies in shared memory too, and sums added to global memory.
#pragma once
#include "from_registers.cuh"

#define SHARED_PRODUCT(N, TRANSPOSED)                                                                                  \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %2, 0;"                                                         \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TEXT(TYPE) "." TEXT(TYPE)                           \
                 " {%6, %7, %8, %9" SUMS_##N(NAMES) "}, %0, %1, adds, 1, 1, " #TRANSPOSED ", " #TRANSPOSED "; }"       \
                 : "+l"(a), "+l"(b), "+r"(adds), "+r"(spare[0]), "+r"(spare[1]), "+r"(spare[2])                        \
                   OPERANDS(6, 7, 8, 9) SUMS_##N(OPERANDS))

// 64 or 128 columns of sums, of SLICES times 16 terms. Those run along both operands' rows, from panel to panel, or,
// if TRANSPOSED, down the rows of one panel.
template <bool TRANSPOSED, int SLICES, int LEFT_PANEL = 0, int RIGHT_PANEL = 0, int COUNT>
DEVICE void queue_shared_product(float (&sums)[COUNT], Address left, Address right) {
    static_assert(COUNT == 32 || (COUNT == 64 && !TRANSPOSED));
    const auto described = [](Address rows, int slice, int panel) {
        const int offset = TRANSPOSED ? slice * 16 * 128 : slice / 4 * panel + slice % 4 * 32;
        return 1ull << 62 | 1024ull / 16 << 32 | ((rows & 0x3ffff) / 16 + ((1 << 16) + offset / 16));
    };
    begin_products();
    UNROLL for (int slice = 0; slice < SLICES; ++slice) {
        auto a = described(left, slice, LEFT_PANEL), b = described(right, slice, RIGHT_PANEL);
        int adds = slice, spare[3] = {};  // the list of sums starts at the seventh operand
        if constexpr (TRANSPOSED) SHARED_PRODUCT(64, 1);
        else if constexpr (COUNT == 32) SHARED_PRODUCT(64, 0);
        else SHARED_PRODUCT(128, 0);
    }
    commit_products();
}

DEVICE void add_global(float* place, const float* four) {
    asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 ::"l"(place), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]) : "memory");
}

// As `store_bytes`, but the FP32 numbers are added to those in memory.
DEVICE void add_bytes(float* to, Address from, int bytes) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                 "cp.async.bulk.commit_group;" ::"l"(to), "r"(from), "r"(bytes) : "memory");
}

// As `__byte_perm`, but a choice of 8 or more fills its byte with the sign of the byte that it names.
DEVICE unsigned permuted(unsigned low, unsigned high, unsigned choices) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(choices));
    return low;
}
