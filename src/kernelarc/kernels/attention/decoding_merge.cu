// Finishes the rows whose keys were divided among several clusters.
//
// decoding_launch.py defines the macros: those of the header, and SHARERS, the lanes that divide a row's slots.
#include "decoding_sums.cuh"

constexpr int THREADS = 128;
constexpr int ITEMS_A_WARP = 32 / SHARERS;
constexpr int BLOCKS_A_ROW = (HEADS * FOURS * SHARERS + THREADS - 1) / THREADS;
constexpr int AT_ONCE = 8;  // slots

DEVICE Partial of_lane(Partial own, int flip) {
    const auto other = [&](float number) { return __shfl_xor_sync(WARP, number, flip); };
    return {{other(own.sums.x), other(own.sums.y), other(own.sums.z), other(own.sums.w)},
            {other(own.level.x), other(own.level.y)}};
}

extern "C" __global__ __launch_bounds__(THREADS) void merge_parts(const __grid_constant__ Results results) {
    let_next_kernel_start();
    const int row = blockIdx.x / BLOCKS_A_ROW;
    const int warp = (blockIdx.x % BLOCKS_A_ROW * THREADS + threadIdx.x) / 32;
    const int item = warp * ITEMS_A_WARP + threadIdx.x % ITEMS_A_WARP;
    const int sharer = threadIdx.x % 32 / ITEMS_A_WARP;
    await_previous_kernel();
    const int2 slots = __ldcg(results.slots + row);
    if (slots.y == 1) return;
    const int head = item / FOURS;
    const int four = item % FOURS;
    Partial all;
    _Pragma("unroll 1") for (int first = sharer; first < slots.y && head < HEADS; first += AT_ONCE * SHARERS) {
        all = merged<AT_ONCE + 1>([&](int i) {
            if (i == AT_ONCE) return all;
            if (first + i * SHARERS >= slots.y) return Partial{};
            const size_t place = size_t(slots.x + first + i * SHARERS) * HEADS + head;
            return Partial{__ldcg(results.sums + place * FOURS + four), __ldcg(results.levels + place)};
        });
    }
    UNROLL for (int flip = ITEMS_A_WARP; flip < 32; flip *= 2) {
        const Partial other = of_lane(all, flip);
        all = merged<2>([&](int i) { return i ? other : all; });
    }
    if (sharer == 0 && head < HEADS) results.finish(row, head, four, all);
}
