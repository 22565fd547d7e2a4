// The activations of an epilogue. The macros ACTIVATION and GATED choose one.
#pragma once
#include "../cuda/pairs.cuh"

enum Activation { none, relu, relu6, hardswish, gelu, gelu_tanh, quick_gelu, silu };

DEVICE float sigmoid(float x) { return reciprocal(1 + power_of_two(-1.44269504f * x)); }
DEVICE float times_sigmoid(float x, float of) { return x * sigmoid(of); }

// The normal distribution function, to a twentieth of FP16's rounding error, in a third of the instructions of `erff`.
// The polynomial is a minimax fit to the logarithm of its tail.
DEVICE float normal_share_below(float x) {
    const float size = fabsf(x);
    float exponent = -4.17115109e-4f;
    exponent = exponent * size + 6.69441000e-3f;
    exponent = exponent * size - 5.09390533e-2f;
    exponent = exponent * size - 4.60707307e-1f;
    exponent = exponent * size - 1.15069246f;
    const float tail = power_of_two(exponent * size - 1);
    return x < 0 ? tail : 1 - tail;
}

// Comparisons pass NaN on, as a maximum would not.
DEVICE float from_0_to_6(float x) { return x < 0 ? 0 : x > 6 ? 6 : x; }

DEVICE float activated(float x) {
    if constexpr (ACTIVATION == relu) return x < 0 ? 0 : x;
    if constexpr (ACTIVATION == relu6) return from_0_to_6(x);
    if constexpr (ACTIVATION == hardswish) return x * from_0_to_6(x + 3) * (1.f / 6);
    if constexpr (ACTIVATION == gelu) return x * normal_share_below(x);
    if constexpr (ACTIVATION == gelu_tanh) return times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x));
    if constexpr (ACTIVATION == quick_gelu) return times_sigmoid(x, 1.702f * x);
    if constexpr (ACTIVATION == silu) return times_sigmoid(x, x);
    return x;
}

// Of a smooth activation. Each is `x` times a share, which is a sigmoid for all but GELU.
DEVICE float slope(float x) {
    if constexpr (ACTIVATION == gelu)
        return normal_share_below(x) + 0.398942280f * x * power_of_two(-0.721347520f * x * x);
    const float linear = ACTIVATION == gelu_tanh ? 1.59576912f : ACTIVATION == quick_gelu ? 1.702f : 1;
    const float share = sigmoid(ACTIVATION == gelu_tanh ? x * (linear + 0.0713548163f * x * x) : linear * x);
    const float inner_slope = ACTIVATION == gelu_tanh ? linear + 0.214064449f * x * x : linear;
    return share + (share - share * share) * x * inner_slope;
}

DEVICE Pair activated(Pair pair) {
    const float2 wide = widened(pair);
    return ACTIVATION == none ? pair : rounded(activated(wide.x), activated(wide.y));
}

DEVICE Pair joined(Pair gate, Pair up) { return GATED ? times(activated(gate), up) : activated(gate); }

DEVICE Pair activated_sum(Pair a, Pair b) { return activated(plus(a, b)); }
