// Adds up the parts that the blocks of adapters.cu have left, in a fixed order. Macros: TYPE and THREADS.
#include "../cuda/warps.cuh"

struct Total {
    long long start, fours;  // in the room, and in each part
    int parts_count, is_float;
    float factor;
    int end_block;  // of the grid
};

struct Arguments {
    void* outs[6];
    const float* room;
    Total totals[6];
};

extern "C" __global__ __launch_bounds__(THREADS) void add_up(const __grid_constant__ Arguments given) {
    int index = 0, first_block = 0;
    for (; blockIdx.x >= given.totals[index].end_block; ++index) first_block = given.totals[index].end_block;
    const Total& total = given.totals[index];
    const float4* room = reinterpret_cast<const float4*>(given.room + total.start);
    const long long four = 1ll * (blockIdx.x - first_block) * THREADS + threadIdx.x;
    await_previous_kernel();
    let_next_kernel_start();
    if (four >= total.fours) return;
    float4 sums = {};
    constexpr int TOGETHER = 8;  // loads, so that they wait for memory once
    for (int first = 0; first < total.parts_count; first += TOGETHER) {
        float4 parts[TOGETHER] = {};
        UNROLL for (int at = 0; at < TOGETHER; ++at)
            if (first + at < total.parts_count) parts[at] = room[(first + at) * total.fours + four];
        UNROLL for (const float4& part : parts) sums.x += part.x, sums.y += part.y, sums.z += part.z, sums.w += part.w;
    }
    sums = {sums.x * total.factor, sums.y * total.factor, sums.z * total.factor, sums.w * total.factor};
    if (total.is_float) static_cast<float4*>(given.outs[index])[four] = sums;
    else static_cast<uint2*>(given.outs[index])[four] = {rounded(sums.x, sums.y), rounded(sums.z, sums.w)};
}
