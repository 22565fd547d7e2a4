// Finishes the rows whose keys were divided among several clusters.
#include "decoding_sums.cuh"

constexpr int THREADS = 128;
constexpr int BLOCKS_A_ROW = (HEADS * FOURS + THREADS - 1) / THREADS;
constexpr int AT_ONCE = 8;  // slots

extern "C" __global__ __launch_bounds__(THREADS) void merge_parts(const __grid_constant__ Results results) {
    let_next_kernel_start();
    const int row = blockIdx.x / BLOCKS_A_ROW;
    const int item = blockIdx.x % BLOCKS_A_ROW * THREADS + threadIdx.x;
    await_previous_kernel();
    const int2 slots = __ldcg(results.slots + row);
    if (slots.y == 1 || item >= HEADS * FOURS) return;
    const int head = item / FOURS;
    const int four = item % FOURS;
    Partial all;
    _Pragma("unroll 1") for (int first = 0; first < slots.y; first += AT_ONCE) {
        all = merged<AT_ONCE + 1>([&](int i) {
            if (i == AT_ONCE) return all;
            if (first + i >= slots.y) return Partial{};
            const size_t place = size_t(slots.x + first + i) * HEADS + head;
            return Partial{__ldcg(results.sums + place * FOURS + four), __ldcg(results.levels + place)};
        });
    }
    results.finish(row, head, four, all);
}
