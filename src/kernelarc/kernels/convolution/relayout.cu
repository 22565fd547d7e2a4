// Lays out many weights in one launch: [outer, inner, taps] becomes [outer, taps, inner], in rows of `pitch`.
// FP32 weights are rounded on the way, if TYPE has 16 bits. relayout.py defines TYPE, ELEMENT, THREADS, MOST_WEIGHTS
// and STAGED, the elements that a block holds.
#include "../cuda/ptx.cuh"

using Element = ELEMENT;
constexpr int UNIT = 16 / sizeof(Element);

struct Weight {
    const void* from;
    Element* to;
    int filters;  // outer times inner
    int inner, taps, pitch;
    int is_wide;
};

struct Arguments {
    Weight weights[MOST_WEIGHTS];
    int ends[MOST_WEIGHTS];  // of each weight's blocks
};

DEVICE void stage(Element* staged, const Element* from, int count) {
    const int in_units = reinterpret_cast<unsigned long long>(from) % 16 ? 0 : count / UNIT * UNIT;
    for (int at = UNIT * threadIdx.x; at < in_units; at += UNIT * THREADS)
        copy_unit(Address(__cvta_generic_to_shared(staged + at)), from + at, true);
    for (int at = in_units + threadIdx.x; at < count; at += THREADS) staged[at] = from[at];
    await_copies();
}

DEVICE void stage(short* staged, const float* from, int count) {
    _Pragma("unroll 12") for (int at = threadIdx.x; at < count; at += THREADS)
        asm("cvt.rn." TEXT(TYPE) ".f32 %0, %1;" : "=h"(staged[at]) : "f"(__ldcs(from + at)));
}

extern "C" __global__ __launch_bounds__(THREADS) void lay_out(const __grid_constant__ Arguments given) {
    __shared__ __align__(16) Element staged[STAGED];
    int which = 0;
    while (blockIdx.x >= given.ends[which]) ++which;
    const Weight& weight = given.weights[which];
    const int share = STAGED / weight.taps / 8 * 8, first = (blockIdx.x - (which ? given.ends[which - 1] : 0)) * share;
    const int filters = min(share, weight.filters - first), count = filters * weight.taps;
    await_previous_kernel(), let_next_kernel_start();
    if (weight.is_wide) stage(staged, static_cast<const float*>(weight.from) + first * weight.taps, count);
    else stage(staged, static_cast<const Element*>(weight.from) + first * weight.taps, count);
    __syncthreads();
    for (int filter = threadIdx.x; filter < filters; filter += THREADS) {
        const unsigned outer = unsigned(first + filter) / weight.inner, inner = first + filter - outer * weight.inner;
        Element* to = weight.to + outer * weight.taps * weight.pitch + inner;
        for (int tap = 0; tap < weight.taps; ++tap) to[tap * weight.pitch] = staged[filter * weight.taps + tap];
    }
}
