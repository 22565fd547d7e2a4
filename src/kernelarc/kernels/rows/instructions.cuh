// The instructions that only row kernels need.
#pragma once
#include "../cuda/ptx.cuh"

// Two floats, rounded to 16 bits each. The first goes into the low half.
DEVICE unsigned to_bfloat16(float first, float second) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}

DEVICE unsigned to_float16(float first, float second) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}

DEVICE float from_float16(unsigned short bits) {
    float number;
    asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(bits));
    return number;
}

// As PyTorch's, these pass NaN on.
DEVICE float maximum(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

DEVICE float minimum(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

// To a block of the cluster, whose barrier counts the bytes.
DEVICE void send_to(int rank, Address place, float number, Address barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
                 ::"r"(in_block(rank, place)), "f"(number), "r"(in_block(rank, barrier)) : "memory");
}
