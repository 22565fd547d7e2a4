// A single warp's product on the tensor cores, and the reduction of its rows. The macro TYPE names the operands' type.
#pragma once
#include "pairs.cuh"

// Sixteen rows by eight columns gain 16 terms.
DEVICE void add_product(float (&sums)[4], uint4 a, uint2 b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TEXT(TYPE) "." TEXT(TYPE) ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// A block is 8 by 8 numbers. Each four neighbouring lanes have one of its lines.
DEVICE Pair transposed_block(Pair block) {
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(block));
    return block;
}

// Four neighbouring lanes share a row.
DEVICE float largest_in_quad(float value) {
    UNROLL for (int other = 1; other < 4; other *= 2) value = fmaxf(value, __shfl_xor_sync(WARP, value, other));
    return value;
}

DEVICE float sum_in_quad(float value) {
    UNROLL for (int other = 1; other < 4; other *= 2) value += __shfl_xor_sync(WARP, value, other);
    return value;
}
