// The instructions that halo.cu needs beyond those of ptx.cuh. Tests put an emulation in this file's place.
#pragma once
#ifndef EMULATED
#define IN_TF32
#include "../../cuda/products.cuh"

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
