// What paged_staged.cu uses of kernels/cuda/from_registers.cuh, on a CPU. A product is done as soon as it is queued.
#pragma once
#include "warps.cuh"

template <int> void await_products() {}
inline void show_to_engines() {}
inline void prefetch(const void*) {}
inline void sync_at(int barrier, int threads) { named_barrier(barrier, threads); }
inline long long clock64() {
    static long long cycles;
    return cycles += 1000;
}
inline void* __cvta_shared_to_generic(Address place) { return shared_memory() + place; }
inline uint4 load_shared(Address place) { return *reinterpret_cast<uint4*>(shared_memory() + place); }
inline Address swizzled(int row, int unit) { return row * 128 + (unit ^ row % 8) * 16; }

inline void pass_by(int name, int threads) {
    emulator::Barrier& barrier = emulator::block().named_barriers[name];
    ++barrier.arrived;
    emulator::open_if_full(barrier, threads);
}

template <class Step> uint4 each_pair(Step step, uint4 a, uint4 b) {
    return {step(a.x, b.x), step(a.y, b.y), step(a.z, b.z), step(a.w, b.w)};
}

inline void store_blocks(Address row, const unsigned (&blocks)[4]) {
    const unsigned* rows = emulator::exchange(row);
    const int lane = threadIdx.x % 32;
    for (int i = 0; i < 4; ++i) std::memcpy(shared_memory() + rows[8 * i + lane / 4] + lane % 4 * 4, blocks + i, 4);
}

template <bool TRANSPOSED, int PANEL, int COUNT, int SLICES>
void queue_product(float (&sums)[COUNT], Pair (&left)[SLICES][4], Address right, bool adds) {
    const auto number = [&](int row, int column) {
        const char* unit = shared_memory() + right + column / 64 * PANEL + swizzled(row, column / 8 % 8);
        return first_of(reinterpret_cast<const unsigned short*>(unit)[column % 8]);
    };
    if (!adds) std::fill_n(sums, COUNT, 0);
    for (int block = 0; block < 4 * SLICES; ++block) {
        const unsigned* pairs = emulator::exchange(left[block / 4][block % 4]) + threadIdx.x % 32 / 4 * 4;
        for (int i = 0; i < COUNT / 2; ++i)
            for (int k = 0; k < 8; ++k) {
                const int term = block / 2 * 8 + k, column = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
                const float factor = TRANSPOSED ? number(term, column) : number(column, term);
                sums[i / 2 * 4 + block % 2 * 2 + i % 2] += first_of(pairs[k / 2] >> k % 2 * 16) * factor;
            }
    }
}
