// As much of a Hopper GPU as the QR kernels use, on a CPU: what kernels/qr/hardware.cuh gives, and CUDA's own words.
//
// Each thread is a fiber that runs until it must wait. Their order is shuffled, so a missing barrier shows as a
// wrong answer. Shared memory starts as NaN, and the tensor cores' sums round towards zero, as the real ones do.
#pragma once
#undef _FORTIFY_SOURCE  // it forbids jumps between stacks
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#define EMULATED
#define DEVICE inline
#define __global__
#define __launch_bounds__(...)
#define __cluster_dims__(...)

using std::max, std::min;

struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct Index {
    unsigned x;
};
inline Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

struct Barrier {
    int arrived = 0;
    unsigned round = 0;
};
struct Arrival {
    int bytes;
    unsigned short expecting, phase;
};

struct Product {
    float* sum[32];
    unsigned left[32][4], right;
    bool transposed;
};

struct Warp {
    Barrier barrier;
    unsigned words[2][32];
    Product products[12];
};

struct Block {
    alignas(1024) char memory[SHARED_BYTES];
    Barrier barriers[16], cluster_barrier;
    Warp warps[32];
    int exited = 0;  // threads
};

struct Fiber {
    char stack[1 << 16];
    jmp_buf place;
    unsigned thread, block, exchanges = 0, products = 0;
    bool done = false;
};

inline Block* blocks;
inline Fiber* current;
inline jmp_buf scheduler;
inline int block_size, cluster_size;
inline long events;  // stays the same over a pass only in a deadlock

inline Block& block() { return blocks[blockIdx.x]; }
inline Block& peer(int rank) { return blocks[blockIdx.x / cluster_size * cluster_size + rank]; }
inline Warp& warp() { return block().warps[threadIdx.x / 32]; }

[[gnu::noinline]] inline void pause() {
    if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}

template <typename Last>
void meet(Barrier& barrier, int threads, Last last) {
    ++events;
    const unsigned round = barrier.round;
    if (++barrier.arrived == threads) last(), barrier.arrived = 0, ++barrier.round;
    while (barrier.round == round) pause();
}

inline void meet(Barrier& barrier, int threads) {
    meet(barrier, threads, [] {});
}

inline const unsigned* exchange(unsigned word) {
    unsigned* words = warp().words[current->exchanges++ % 2];
    words[threadIdx.x % 32] = word;
    meet(warp().barrier, 32);
    return words;
}

inline void count_bytes(void* barrier, int bytes) {
    Arrival& arrival = *static_cast<Arrival*>(barrier);
    ++events, arrival.bytes += bytes;
    if (arrival.expecting && !arrival.bytes) arrival.expecting = 0, arrival.phase ^= 1;
}

inline float widen(unsigned short half) {
    return std::bit_cast<float>((half & 0x8000u) << 16 | (half & 0x7fffu) << 13 |
                                ((half & 0x7c00) == 0x7c00 ? 0x7f800000u : 0)) *
           0x1p112f;
}

inline float leading_bit(float value) { return std::bit_cast<float>(std::bit_cast<unsigned>(value) & 0x7f800000); }

// The 16 products and the sum so far are cut to 25 bits below the largest exponent, added, and cut to FP32.
inline void multiply(const Product& product) {
    float left[16][16], right[16][64];
    for (int lane = 0; lane < 32; ++lane)
        for (int at = 0; at < 8; ++at)
            left[lane / 4 + at / 2 % 2 * 8][lane % 4 * 2 + at % 2 + at / 4 * 8] =
                widen(product.left[lane][at / 2] >> at % 2 * 16);
    for (int k = 0; k < 16; ++k)
        for (int n = 0; n < 64; ++n) {
            const unsigned address = product.right + (product.transposed ? 128 * k + 2 * n : 128 * n + 2 * k);
            right[k][n] =
                widen(*reinterpret_cast<unsigned short*>(block().memory + (address ^ (address >> 7 & 7) << 4)));
        }
    for (int m = 0; m < 16; ++m) {
        const auto sum = [&](int n) -> float& {
            return product.sum[m % 8 * 4 + n % 8 / 2][n / 8 * 4 + m / 8 * 2 + n % 2];
        };
        float before[64], largest[64], per_unit[64];
        double units[64];
        for (int n = 0; n < 64; ++n) before[n] = sum(n), largest[n] = max(leading_bit(before[n]), 0x1p-100f);
        for (int k = 0; k < 16; ++k)
            for (int n = 0; n < 64; ++n)
                largest[n] = max(largest[n], leading_bit(left[m][k]) * leading_bit(right[k][n]));
        for (int n = 0; n < 64; ++n) per_unit[n] = 0x1p25f / largest[n], units[n] = std::trunc(before[n] * per_unit[n]);
        for (int k = 0; k < 16; ++k)
            for (int n = 0; n < 64; ++n) units[n] += std::trunc(left[m][k] * right[k][n] * per_unit[n]);
        for (int n = 0; n < 64; ++n)
            sum(n) =
                std::bit_cast<double>(std::bit_cast<unsigned long long>(units[n] * largest[n] * 0x1p-25) >> 29 << 29);
    }
}

inline void (*body)();

inline void begin_fiber() {
    pause();
    body();
    ++events, ++block().exited, current->done = true;
    _longjmp(scheduler, 1);
}

[[gnu::noinline]] inline void resume(Fiber* fiber, ucontext_t* start = nullptr) {
    current = fiber, threadIdx.x = fiber->thread, blockIdx.x = fiber->block;
    if (_setjmp(scheduler)) return;
    if (start) setcontext(start);
    _longjmp(fiber->place, 1);
}

// All blocks are resident. Gives false on a deadlock.
inline bool run(int grid, int threads, int cluster, unsigned seed, void (*kernel)()) {
    const std::unique_ptr<Block[]> all_blocks(blocks = new Block[grid]);
    const std::unique_ptr<Fiber[]> fibers(new Fiber[grid * threads]);
    gridDim.x = grid, blockDim.x = block_size = threads, cluster_size = cluster, body = kernel;
    std::vector<Fiber*> warps;
    ucontext_t start;
    getcontext(&start);
    for (int index = 0; index < grid * threads; ++index) {
        Fiber& fiber = fibers[index];
        fiber.thread = index % threads, fiber.block = index / threads;
        if (fiber.thread == 0) std::memset(blocks[fiber.block].memory, 0xff, SHARED_BYTES);
        if (index % 32 == 0) warps.push_back(&fiber);
        start.uc_stack = {.ss_sp = fiber.stack, .ss_flags = 0, .ss_size = sizeof(fiber.stack)};
        makecontext(&start, begin_fiber, 0);
        resume(&fiber, &start);
    }
    for (std::mt19937 random(seed); !warps.empty();) {
        const long before_pass = events;
        std::shuffle(warps.begin(), warps.end(), random);
        for (Fiber* lanes : warps) {
            // A warp runs as far ahead of the others as it can.
            for (long before = -1; before != events;) {
                before = events;
                for (unsigned lane = 0, flip = random() % 32; lane < 32; ++lane)
                    if (!lanes[lane ^ flip].done) resume(&lanes[lane ^ flip]);
            }
        }
        if (events == before_pass) return false;
        std::erase_if(
            warps, [](Fiber* lanes) { return std::all_of(lanes, lanes + 32, [](Fiber& lane) { return lane.done; }); });
    }
    return true;
}

}  // namespace emulator

// CUDA's own.

inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
template <typename T>
void __stcs(T* place, T value) {
    *place = value;
}
inline unsigned atomicAdd(unsigned* counter, unsigned step) { return (*counter += step) - step; }
inline void __syncthreads() { emulator::meet(emulator::block().barriers[0], emulator::block_size); }
inline void __syncwarp() { emulator::meet(emulator::warp().barrier, 32); }

template <typename T>
T __shfl_sync(unsigned, T value, int lane) {
    return std::bit_cast<T>(emulator::exchange(std::bit_cast<unsigned>(value))[lane]);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int flip) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ flip);
}

inline int __reduce_min_sync(unsigned, int value) {
    const int* words = reinterpret_cast<const int*>(emulator::exchange(value));
    return *std::min_element(words, words + 32);
}

inline unsigned __reduce_max_sync(unsigned, unsigned value) {
    const unsigned* words = emulator::exchange(value);
    return *std::max_element(words, words + 32);
}

inline unsigned __reduce_or_sync(unsigned, unsigned value) {
    const unsigned* words = emulator::exchange(value);
    return std::accumulate(words, words + 32, 0u, std::bit_or());
}

inline unsigned __vmaxu4(unsigned a, unsigned b) {
    unsigned largest = 0;
    for (unsigned byte = 255; byte; byte <<= 8) largest |= max(a & byte, b & byte);
    return largest;
}

// hardware.cuh.

inline char* shared_memory() { return emulator::block().memory; }
inline unsigned shared_address(const void* pointer) { return static_cast<const char*>(pointer) - shared_memory(); }
inline unsigned operand_address(const void* pointer) { return shared_address(pointer) / 16; }
inline void store_if(bool wanted, float* place, float value) {
    if (wanted) *place = value;
}
inline void share_if(bool wanted, float* place, float value) { store_if(wanted, place, value); }
inline float reciprocal(float x) { return 1 / x; }
inline float reciprocal_root(float x) { return 1 / std::sqrt(x); }
inline float2 from_halves(unsigned pair) { return {emulator::widen(pair), emulator::widen(pair >> 16)}; }
inline void named_barrier(int name, int threads) { emulator::meet(emulator::block().barriers[name], threads); }

inline float load_if(bool wanted, const char* first, int index, int stride) {
    return wanted ? *reinterpret_cast<const float*>(first + (long long)index * stride) : 0;
}

inline unsigned to_halves(float first, float second) {
    return std::bit_cast<unsigned short>(_Float16(first)) | unsigned(std::bit_cast<unsigned short>(_Float16(second)))
                                                                << 16;
}

inline void init_arrival(unsigned long long* barrier) { *barrier = 0; }

inline void expect_bytes(unsigned long long* barrier, unsigned bytes) {
    if (reinterpret_cast<emulator::Arrival*>(barrier)->expecting++) std::abort();
    emulator::count_bytes(barrier, bytes);
}

inline void await_bytes(unsigned long long* barrier, unsigned parity) {
    while (reinterpret_cast<volatile emulator::Arrival*>(barrier)->phase == parity) emulator::pause();
}

inline int cluster_rank() { return blockIdx.x % emulator::cluster_size; }
inline void cluster_barrier() {
    emulator::meet(emulator::peer(0).cluster_barrier, emulator::cluster_size * emulator::block_size);
}

inline void tell_peer(int rank, float* place, float value) {
    std::memcpy(emulator::peer(rank).memory + shared_address(place), &value, sizeof(value));
}

template <typename T>
void send(int rank, T* place, T value, unsigned long long* barrier) {
    std::memcpy(emulator::peer(rank).memory + shared_address(place), &value, sizeof(T));
    emulator::count_bytes(emulator::peer(rank).memory + shared_address(barrier), -int(sizeof(T)));
}

inline void copy_in(void* to, const void* from, unsigned bytes, unsigned long long* barrier) {
    std::memcpy(to, from, bytes);
    emulator::count_bytes(barrier, -int(bytes));
}

inline void copy_across(int rank, void* place, unsigned bytes, unsigned long long* barrier) {
    std::memcpy(emulator::peer(rank).memory + shared_address(place), place, bytes);
    emulator::count_bytes(emulator::peer(rank).memory + shared_address(barrier), -int(bytes));
}

inline void copy_out(void* to, const void* from, unsigned bytes) { std::memcpy(to, from, bytes); }
inline void count_copies_out(unsigned* counter, unsigned step) { ++emulator::events, *counter += step; }
inline unsigned read_count(const unsigned* counter) {
    return emulator::pause(), *static_cast<const volatile unsigned*>(counter);
}
inline void fence_shared_proxy() {}
template <typename T>
void pin(T&) {}
inline void begin_products() {}

template <bool TRANSPOSED>
void add_product(float (&sum)[32], const unsigned* left, unsigned right) {
    emulator::Product& product = emulator::warp().products[emulator::current->products++];
    product.sum[threadIdx.x % 32] = sum, product.right = 16 * right, product.transposed = TRANSPOSED;
    std::copy_n(left, 4, product.left[threadIdx.x % 32]);
}

inline void finish_products() {
    emulator::meet(emulator::warp().barrier, 32,
                   [] { std::for_each_n(emulator::warp().products, emulator::current->products, emulator::multiply); });
    emulator::current->products = 0;
}
