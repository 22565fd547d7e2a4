// CUDA's own words, on the fibers. A kernel that uses more, such as inline PTX, does not compile here.
#pragma once
#include <bit>
#include <cmath>

#include "fibers.cuh"

// Numbers.

using std::isfinite, std::isinf, std::isnan;

auto min(auto a, auto b) { return b < a ? b : a; }
auto max(auto a, auto b) { return a < b ? b : a; }
float rsqrtf(auto x) { return 1 / std::sqrt(float(x)); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline int __ffs(int value) { return __builtin_ffs(value); }
inline int __popc(unsigned value) { return __builtin_popcount(value); }
#define __expf expf
#define __logf logf
#define __log2f log2f

namespace emulator {

// So that it is not contracted into a fused multiply-add.
template <class T> T rounded_now(T value) {
    const volatile T stored = value;
    return stored;
}

}  // namespace emulator

inline float __fadd_rn(float a, float b) { return emulator::rounded_now(a + b); }
inline float __fsub_rn(float a, float b) { return emulator::rounded_now(a - b); }
inline float __fmul_rn(float a, float b) { return emulator::rounded_now(a * b); }
inline double __dadd_rn(double a, double b) { return emulator::rounded_now(a + b); }
inline double __dsub_rn(double a, double b) { return emulator::rounded_now(a - b); }
inline double __dmul_rn(double a, double b) { return emulator::rounded_now(a * b); }

inline unsigned __vmaxu4(unsigned a, unsigned b) {
    unsigned largest = 0;
    for (unsigned byte = 255; byte; byte <<= 8) largest |= max(a & byte, b & byte);
    return largest;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
    unsigned result = 0;
    for (int at = 0; at < 4; ++at) result |= ((1ull * high << 32 | low) >> 8 * (choices >> 4 * at & 7) & 255) << 8 * at;
    return result;
}

inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned by) {
    return (1ull * high << 32 | low) << min(by, 32u) >> 32;
}

// Memory.

template <class T> T __ldg(const T* place) { return *place; }
template <class T> T __ldcg(const T* place) { return *place; }
template <class T> T __ldcs(const T* place) { return *place; }
template <class T> void __stcs(T* place, T value) { *place = value; }
template <class T> T atomicAdd(T* place, auto step) { return std::exchange(*place, *place + T(step)); }
template <class T> T atomicMax(T* place, auto value) { return std::exchange(*place, max(*place, T(value))); }
template <class T> T atomicMin(T* place, auto value) { return std::exchange(*place, min(*place, T(value))); }
inline void __threadfence() {}
inline void __nanosleep(unsigned) {}
inline void __trap() { std::abort(); }

inline unsigned __cvta_generic_to_shared(const void* place) {
    return static_cast<const char*>(place) - emulator::block().memory;
}

// Warps. All lanes that have not exited must take part, whatever the mask.

namespace emulator {

// Gives the value of the lane `source`, or the thread's own if that lies outside its group of `width` lanes.
template <class T> T from_lane(T value, unsigned source, unsigned width) {
    if (source / width != current->lane / width) source = current->lane;
    unsigned words[(sizeof(T) + 3) / 4];
    std::memcpy(words, &value, sizeof(T));
    for (unsigned& word : words) word = exchange(word)[source];
    std::memcpy(&value, words, sizeof(T));
    return value;
}

template <class T> T reduced(unsigned mask, T value, auto combine) {
    const unsigned* words = exchange(value);
    const unsigned* turns = warp().turns[current->exchanges % 2];
    for (unsigned lane = 0; lane < warpSize; ++lane) {
        const bool takes_part = mask >> lane & 1 && turns[lane] == current->exchanges;
        if (takes_part && lane != current->lane) value = combine(value, T(words[lane]));
    }
    return value;
}

}  // namespace emulator

inline void __syncwarp(unsigned = ~0u) { emulator::meet(emulator::warp().barrier, warpSize); }

template <class T> T __shfl_sync(unsigned, T value, unsigned lane, unsigned width = warpSize) {
    return emulator::from_lane(value, emulator::current->lane / width * width + lane % width, width);
}

template <class T> T __shfl_xor_sync(unsigned, T value, unsigned flip, unsigned width = warpSize) {
    return emulator::from_lane(value, emulator::current->lane ^ flip, width);
}

template <class T> T __shfl_down_sync(unsigned, T value, unsigned step, unsigned width = warpSize) {
    return emulator::from_lane(value, emulator::current->lane + step, width);
}

template <class T> T __shfl_up_sync(unsigned, T value, unsigned step, unsigned width = warpSize) {
    return emulator::from_lane(value, emulator::current->lane - step, width);
}

auto __reduce_add_sync(unsigned mask, auto value) {
    return emulator::reduced(mask, +value, [](unsigned a, unsigned b) { return a + b; });
}

auto __reduce_min_sync(unsigned mask, auto value) {
    return emulator::reduced(mask, +value, [](auto a, auto b) { return min(a, b); });
}

auto __reduce_max_sync(unsigned mask, auto value) {
    return emulator::reduced(mask, +value, [](auto a, auto b) { return max(a, b); });
}

inline unsigned __reduce_or_sync(unsigned mask, unsigned value) {
    return emulator::reduced(mask, value, [](unsigned a, unsigned b) { return a | b; });
}

inline unsigned __ballot_sync(unsigned mask, bool value) {
    return __reduce_or_sync(mask, unsigned(value) << emulator::current->lane);
}

inline bool __any_sync(unsigned mask, bool value) { return __ballot_sync(mask, value); }
inline bool __all_sync(unsigned mask, bool value) { return !__any_sync(mask, !value); }

// Blocks and clusters.

inline void __syncthreads() { emulator::meet(emulator::block().barrier, emulator::block_size); }

inline bool __syncthreads_or(bool value) {
    int& votes = emulator::block().votes;
    votes = 0;
    __syncthreads();
    votes |= value;
    __syncthreads();
    value = votes;
    __syncthreads();
    return value;
}

inline unsigned __clusterRelativeBlockRank() { return emulator::cluster_rank(); }
inline unsigned __clusterSizeInBlocks() { return emulator::cluster_size; }
inline void __cluster_barrier_arrive() {}
inline void __cluster_barrier_wait() { emulator::meet_cluster(); }

inline void* __cluster_map_shared_rank(const void* place, unsigned rank) {
    return emulator::peer(rank).memory + __cvta_generic_to_shared(place);
}

namespace cooperative_groups {

struct cluster_group {
    static void sync() { __cluster_barrier_wait(); }
    static unsigned block_rank() { return __clusterRelativeBlockRank(); }
    static unsigned num_blocks() { return __clusterSizeInBlocks(); }

    template <class T> static T* map_shared_rank(T* place, unsigned rank) {
        return static_cast<T*>(__cluster_map_shared_rank(place, rank));
    }
};

inline cluster_group this_cluster() { return {}; }

}  // namespace cooperative_groups
