// What the FP32 convolutions share: their tensors, and `activation((sum + bias) * scale + shift) + residual`.
//
// launch.py defines the macros. Sizes and strides are among them, which makes most of an address part of its
// instruction: INPUTS and OUTPUTS, the strides of SOURCE, ADDED and OUT, and for each axis LENGTH, SIZE, TAPS, STRIDE,
// PADDING and DILATION. Those of the epilogue are as in ../epilogue.cuh.
#pragma once
#define GATE 0
#define OUTPUT f32
#include "../../gemm/fp32/epilogue.cuh"

constexpr bool SCALED = MEAN || VARIANCE || SCALE || SHIFT;

// The offset of an element in one of the three tensors.
#define PLACE(TENSOR, sample, channel, y, x) \
    ((sample) * (long long)TENSOR##_N + ((channel) * TENSOR##_C + (y) * TENSOR##_Y + (x) * TENSOR##_X))

// The epilogue of one channel.
struct Channel {
    float bias, scale, shift;

    DEVICE float finished(float x, float residual) const {
        if constexpr (BIAS) x += bias;
        if constexpr (SCALED) x = x * scale + shift;
        if constexpr (!RESIDUAL) return activated(x);
        return RESIDUAL_FIRST ? activated(x + residual) : activated(x) + residual;
    }
};

struct Tensors {
    const float *source, *weight, *residual;
    float* out;
    const float *bias, *mean, *variance, *scale, *shift;
    double epsilon;
    int samples;
    int is_reversed;  // it starts with the last pixels, which are in L2 if the previous kernel ended with them

    DEVICE Channel channel(int at) const {
        const float factor = (SCALE ? scale[at] : 1) * (VARIANCE ? rsqrtf(variance[at] + float(epsilon)) : 1);
        const float offset = SHIFT ? shift[at] : 0;
        return {BIAS ? bias[at] : 0, factor, MEAN ? offset - mean[at] * factor : offset};
    }
};
