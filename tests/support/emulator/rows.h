// What kernels/rows/instructions.cuh gives, beyond hopper.h.
#pragma once

#define UNROLL
#define shared_bytes emulator::block().memory
#define shared_memory() 0u
#define MINUS_INFINITY (-INFINITY)

using Address = unsigned;
constexpr unsigned WARP = -1;

inline void let_next_kernel_start() {}
inline void await_previous_kernel() {}

// Numbers.

inline float maximum(float a, float b) { return a > b || a != a ? a : b; }
inline float minimum(float a, float b) { return a < b || a != a ? a : b; }
inline float from_float16(unsigned short bits) { return std::bit_cast<_Float16>(bits); }
inline unsigned to_float16(float first, float second) { return to_halves(first, second); }

inline unsigned to_bfloat16(float first, float second) {
    const auto narrowed = [](float x) -> unsigned {
        const unsigned bits = std::bit_cast<unsigned>(x);
        return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return narrowed(first) | narrowed(second) << 16;
}

// Clusters.

inline auto* barrier_at(Address place) { return reinterpret_cast<unsigned long long*>(shared_bytes + place); }
inline void init_barrier(Address barrier, int) { init_arrival(barrier_at(barrier)); }
inline void expect_bytes(Address barrier, int bytes) { expect_bytes(barrier_at(barrier), bytes); }
inline void await(Address barrier, int parity) { await_bytes(barrier_at(barrier), parity); }
inline void cluster_arrive() {}
inline void cluster_wait() { cluster_barrier(); }

inline void send_to(int rank, Address place, float number, Address barrier) {
    send(rank, reinterpret_cast<float*>(shared_bytes + place), number, barrier_at(barrier));
}
