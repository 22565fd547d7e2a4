// The instructions that halo.cu needs beyond those of ptx.cuh. Tests put an emulation in this file's place.
#pragma once
#ifndef EMULATED
#define IN_TF32
#include "../../cuda/products.cuh"

// The copy engine rounds to TF32, and reads zeros for what lies outside a tensor.

DEVICE void load_box(Address to, const TensorMap& map, int input, int tap, int output, Address barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 ::"r"(to), "l"(&map), "r"(input), "r"(tap), "r"(output), "r"(barrier) : "memory");
}

DEVICE void load_box(Address to, const TensorMap& map, int channel, int x, int y, int sample, Address barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6];"
                 ::"r"(to), "l"(&map), "r"(channel), "r"(x), "r"(y), "r"(sample), "r"(barrier) : "memory");
}

// To the nearest, since tensor cores would truncate.
DEVICE unsigned as_tf32(float x) {
    unsigned bits;
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
    return bits;
}

// Unlike a plain maximum, this passes NaN on.
DEVICE float larger(float one, float other) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(one) : "f"(other));
    return one;
}
#endif
