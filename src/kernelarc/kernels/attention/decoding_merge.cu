// Finishes the rows whose keys were divided among several clusters.
//
// decoding_launch.py defines the macros: those of the header, THREADS, SHARED_BYTES, and SHARERS, the warps that
// divide a row's slots.
#include "decoding_sums.cuh"

constexpr int ITEMS = THREADS / SHARERS;  // of a block
constexpr int BLOCKS_A_ROW = (HEADS * FOURS + ITEMS - 1) / ITEMS;
constexpr int AT_ONCE = 8;  // slots

extern "C" __global__ __launch_bounds__(THREADS) void merge_parts(const __grid_constant__ Results results) {
    let_next_kernel_start();
    const int row = blockIdx.x / BLOCKS_A_ROW;
    const int item = blockIdx.x % BLOCKS_A_ROW * ITEMS + threadIdx.x % ITEMS;
    const int sharer = threadIdx.x / ITEMS;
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
    if constexpr (SHARERS > 1) {
        static_assert(THREADS * sizeof(Partial) <= SHARED_BYTES);
        Partial* handed = reinterpret_cast<Partial*>(shared_bytes) + threadIdx.x;
        *handed = all;
        __syncthreads();
        if (sharer == 0) all = merged<SHARERS>([&](int other) { return handed[other * ITEMS]; });
    }
    if (sharer == 0 && head < HEADS) results.finish(row, head, four, all);
}
