// What kernels/cuda/from_shared.cuh and its includes give, on a CPU.
//
// A product, and a copy out of shared memory, reads its operands only when it is awaited. So memory that is given
// back too early shows as a wrong answer.
#pragma once
#include <cassert>
#include <functional>

#include "warps.h"

// Here a shared address is an offset, as on a GPU.
#undef shared_bytes
#define shared_bytes emulator::block().memory
#define shared_memory() 0u

inline float2 widened(Pair pair) { return {first_of(pair), first_of(pair >> 16)}; }
inline bool is_elected() { return threadIdx.x % 32 == 0; }
inline void show_to_engines() {}
template <int COUNT> void give_registers() {}
template <int COUNT> void take_registers() {}
inline Address swizzled(int row, int unit) { return row * 128 + (unit ^ row % 8) * 16; }

inline unsigned short& in_panel(Address panel, int row, int column) {
    assert(panel % 1024 == 0);
    return *reinterpret_cast<unsigned short*>(shared_bytes + panel + swizzled(row, column / 8) + column % 8 * 2);
}

inline void store_shared(Address place, const float* four) { std::memcpy(shared_bytes + place, four, 16); }

inline uint4 load_shared(Address place) { return *reinterpret_cast<uint4*>(shared_bytes + place); }

inline void store_blocks(Address row, const unsigned (&blocks)[4]) {
    const unsigned* rows = emulator::exchange(row);
    const int lane = threadIdx.x % 32;
    for (int at = 0; at < 4; ++at) std::memcpy(shared_bytes + rows[8 * at + lane / 4] + lane % 4 * 4, blocks + at, 4);
}

#define __log2f log2f

inline unsigned permuted(unsigned low, unsigned high, unsigned choices) {
    unsigned result = 0;
    for (int at = 0; at < 4; ++at, choices >>= 4) {
        const signed char byte = (size_t(high) << 32 | low) >> choices % 8 * 8;
        result |= ((choices & 8 ? byte >> 7 : byte) & 255u) << 8 * at;
    }
    return result;
}

// Barriers, which count arrivals. Those of warps.h do not.

#define init_barrier init_phases
#define expect_bytes expect_in_phase
#define await await_phase

#include "phases.h"

// The copy engine.

struct alignas(64) TensorMap {  // as `warpgroup_emulation.tensor_map` packs it
    const unsigned short* start;
    long long sizes[4], strides[3], box[4], spare[4];
};

inline void prefetch(const TensorMap&) {}

inline void load_box(Address to, const TensorMap& map, int column, int row, int third, int fourth, Address barrier) {
    assert(map.box[0] == 64 && map.box[2] == 1 && map.box[3] == 1 && third < map.sizes[2] && fourth < map.sizes[3]);
    const unsigned short* matrix = map.start + third * map.strides[1] + fourth * map.strides[2];
    for (int down = 0; down < map.box[1]; ++down)
        for (int along = 0; along < 64; ++along) {
            const bool exists = row + down < map.sizes[1] && column + along < map.sizes[0];
            in_panel(to, down, along) = exists ? matrix[(row + down) * map.strides[0] + column + along] : 0;
        }
    phases(barrier).count(-128 * map.box[1], 0);
}

inline void load_bytes(Address to, const void* from, int bytes, Address barrier) {
    assert((to | bytes | size_t(from)) % 16 == 0);
    std::memcpy(shared_bytes + to, from, bytes);
    phases(barrier).count(-bytes, 0);
}

using Queue = std::deque<std::function<void()>>;
inline std::map<emulator::Fiber*, Queue> stores, products;

inline void run_until(Queue& queue, size_t left) {
    for (; queue.size() > left; queue.pop_front()) queue.front()();
}

inline void add_global(float* place, const float* four) {
    for (int i = 0; i < 4; ++i) place[i] += four[i];
}

inline void add_bytes(float* to, Address from, int bytes) {
    stores[emulator::current].push_back([=] {
        for (int at = 0; at < bytes; at += 16)
            add_global(to + at / 4, reinterpret_cast<float*>(shared_bytes + from + at));
    });
}

inline void await_stored_bytes() { run_until(stores[emulator::current], 0); }

// Tensor cores. Each thread computes its own sums, from `left(half, term)` of its two rows.

template <bool TRANSPOSED, int PANEL> float operand(Address rows, int index, int term) {
    const int row = TRANSPOSED ? term : index, column = TRANSPOSED ? index : term;
    return first_of(in_panel(rows + column / 64 * PANEL, row, column % 64));
}

template <bool TRANSPOSED, int PANEL, int TERMS, int COUNT>
void multiply(float (&sums)[COUNT], auto left, Address right, bool adds) {
    float rows[2][TERMS];
    for (int term = 0; term < 2 * TERMS; ++term) rows[term % 2][term / 2] = left(term % 2, term / 2);
    for (int i = 0; i < COUNT / 2; ++i) {
        float* own = sums + i / 2 * 4 + i % 2;
        if (!adds) own[0] = own[2] = 0;
        for (int term = 0; term < TERMS; ++term) {
            const float number = operand<TRANSPOSED, PANEL>(right, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, term);
            own[0] += rows[0][term] * number;
            own[2] += rows[1][term] * number;
        }
    }
}

template <bool TRANSPOSED, int PANEL, int COUNT, int SLICES>
void queue_product(float (&sums)[COUNT], Pair (&left)[SLICES][4], Address right, bool adds) {
    static Pair of_all_warps[1 << 8][32][SLICES][4];
    auto& lanes = of_all_warps[(emulator::current - emulator::fibers) / 32];
    struct {
        Pair pairs[4][SLICES][4];
    } quad;
    std::memcpy(lanes[threadIdx.x % 32], left, sizeof(left));
    __syncwarp();
    std::memcpy(&quad, lanes[threadIdx.x % 32 / 4 * 4], sizeof(quad));
    __syncwarp();
    const auto number = [quad](int half, int term) {
        return first_of(quad.pairs[term % 8 / 2][term / 16][term / 8 % 2 * 2 + half] >> term % 2 * 16);
    };
    products[emulator::current].push_back(
        [=, &sums] { multiply<TRANSPOSED, PANEL, 16 * SLICES>(sums, number, right, adds); });
}

template <bool TRANSPOSED, int SLICES, int LEFT_PANEL = 0, int RIGHT_PANEL = 0, int COUNT>
void queue_shared_product(float (&sums)[COUNT], Address left, Address right) {
    const auto number = [left](int half, int term) {
        return operand<TRANSPOSED, LEFT_PANEL>(left, threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * half, term);
    };
    products[emulator::current].push_back(
        [=, &sums] { multiply<TRANSPOSED, RIGHT_PANEL, 16 * SLICES>(sums, number, right, false); });
}

template <int STILL_RUNNING> void await_products() {
    run_until(products[emulator::current], STILL_RUNNING);
    __syncwarp();
}
