// What kernels/thin/instructions.cuh gives, beyond hopper.h.
//
// A thread's own copies happen only once it waits for them, so a missing wait shows as a wrong answer.
#pragma once
#include <deque>
#include <map>

#define UNROLL
#define shared_bytes emulator::block().memory

using Address = unsigned;
using Pair = unsigned;
constexpr unsigned WARP = -1;
enum Activation { none, relu, silu };
enum Type { bf16, f16 };

inline int uniform(int value) { return value; }
inline bool is_elected() { return threadIdx.x % 32 == 0; }
inline void sync_threads(int count) { named_barrier(1, count); }
inline void let_next_kernel_start() {}
inline void await_previous_kernel() {}
inline void prefetch(const void*) {}
inline void prefetch_range(const void*, int) {}

inline uint4 load_global(const void* place) { return *static_cast<const uint4*>(place); }
inline void store_global(void* place, uint4 four) { *static_cast<uint4*>(place) = four; }
inline void store_shared(Address place, const unsigned* four) { std::memcpy(shared_bytes + place, four, 16); }

// Numbers.

inline unsigned narrowed(float x) {
    if (TYPE == f16) return std::bit_cast<unsigned short>(_Float16(x));
    const unsigned bits = std::bit_cast<unsigned>(x);
    return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float widened_half(unsigned short half) {
    return TYPE == f16 ? float(std::bit_cast<_Float16>(half)) : std::bit_cast<float>(unsigned(half) << 16);
}

inline Pair rounded(float first, float second) { return narrowed(first) | narrowed(second) << 16; }
inline float2 widened(Pair pair) { return {widened_half(pair), widened_half(pair >> 16)}; }
inline Pair plus(Pair a, Pair b) { return rounded(widened(a).x + widened(b).x, widened(a).y + widened(b).y); }
inline Pair times(Pair a, Pair b) { return rounded(widened(a).x * widened(b).x, widened(a).y * widened(b).y); }
inline Pair times_number(Pair a, float factor) { return rounded(widened(a).x * factor, widened(a).y * factor); }

inline Pair activated(Pair pair) {
    const float x = widened(pair).x;
    return rounded(ACTIVATION == relu ? max(x, 0.f) : ACTIVATION == silu ? x / (1 + std::exp(-x)) : x, 0);
}

// Barriers.

#include "phases.h"

// Copies.

inline void stream_bytes(Address to, const void* from, int bytes, Address barrier) {
    if ((to | bytes | reinterpret_cast<size_t>(from)) % 16) std::abort();
    std::memcpy(shared_bytes + to, from, bytes);
    phases(barrier).count(-bytes, 0);
}

struct Copies {
    std::vector<std::pair<Address, const void*>> open;
    std::deque<decltype(open)> groups;
};
inline std::map<emulator::Fiber*, Copies> copies;

inline void copy_unit(Address to, const void* from, bool) { copies[emulator::current].open.push_back({to, from}); }
inline void commit_copies() { copies[emulator::current].groups.push_back(std::move(copies[emulator::current].open)); }

template <int STILL_RUNNING> void await_copy_groups() {
    for (auto& groups = copies[emulator::current].groups; groups.size() > STILL_RUNNING; groups.pop_front())
        for (const auto [to, from] : groups.front()) std::memcpy(shared_bytes + to, from, 16);
}

// The tensor cores.

inline void load_blocks(unsigned (&four)[4], Address row) {
    const unsigned* rows = emulator::exchange(row);
    const int lane = threadIdx.x % 32;
    for (int at = 0; at < 4; ++at) std::memcpy(four + at, shared_bytes + rows[8 * at + lane / 4] + lane % 4 * 4, 4);
}

inline void add_product(float (&sums)[4], uint4 left, uint2 right) {
    const unsigned own[6] = {left.x, left.y, left.z, left.w, right.x, right.y};
    unsigned words[6][32];
    for (int at = 0; at < 6; ++at) std::copy_n(emulator::exchange(own[at]), 32, words[at]);
    const int lane = threadIdx.x % 32;
    for (int at = 0; at < 4; ++at)
        for (int pair = 0; pair < 8; ++pair) {
            const float2 a = widened(words[at / 2 + pair / 4 * 2][lane / 4 * 4 + pair % 4]);
            const float2 b = widened(words[4 + pair / 4][(lane % 4 * 2 + at % 2) * 4 + pair % 4]);
            sums[at] += a.x * b.x + a.y * b.y;
        }
}
