// One Householder step in FP32, for the kernels that take their steps on whole columns.
#pragma once
#include "hardware.cuh"

// With a column's largest entry at 2^50, no sum of squares overflows, and one under 2^-100 is far below rounding.
constexpr int SCALED_EXPONENT = 127 + 50;
constexpr float NEGLIGIBLE = 0x1p-100f;

struct Scaling {
    float factor, inverse;

    DEVICE explicit Scaling(float largest) {
        const int shift = min(SCALED_EXPONENT - int(__float_as_uint(largest) >> 23), 126);
        factor = __int_as_float((127 + shift) << 23), inverse = __int_as_float((127 - shift) << 23);
    }
};

// I - tau v v' takes the column to beta. v is 1 on the diagonal, and the column times to_reflector below it.
struct Reflection {
    float beta, tau, to_reflector;
};

// From the diagonal entry and the sum of squares below it.
DEVICE Reflection reflection_of(float alpha, float below) {
    const float square = alpha * alpha + below;
    const bool idle = below == 0 || square < NEGLIGIBLE;  // tau = 0, as in LAPACK
    // One Newton step each: at these sizes an error in the last place shows.
    const float root = reciprocal_root(square), rough = square * root;
    const float beta = -copysignf(fmaf(fmaf(-rough, rough, square), root / 2, rough), alpha), gap = alpha - beta;
    const float inverse = reciprocal(gap), over_beta = -copysignf(root, alpha), ratio = -gap * over_beta;
    return {idle ? alpha : beta, idle ? 0 : fmaf(fmaf(-ratio, beta, -gap), over_beta, ratio),
            idle ? 0 : fmaf(fmaf(-gap, inverse, 1), inverse, inverse)};
}
