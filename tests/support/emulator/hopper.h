// What kernels/qr/hardware.cuh gives, on the emulator's fibers. The other stand-ins build on it.
//
// The tensor cores' sums round towards zero, as the real ones do. This file is precompiled, with the standard headers
// that the others need, so it may not read a kernel's macros.
#include "built_ins.cuh"

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <vector>

#define EMULATED
#define DEVICE inline
#undef __shared__  // all blocks are resident

namespace emulator {

struct Arrival {
    int bytes;
    unsigned char expecting, phase, threads, arrived;
};

struct Product {
    float* sum[32];
    unsigned left[32][4], right;
    bool transposed;
};

struct TensorCores {
    Product products[12];
    int issued[warpSize];  // by each lane
};

inline TensorCores of_all_warps[1 << 13];

inline TensorCores& tensor_cores() { return of_all_warps[(current - fibers) / warpSize]; }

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

}  // namespace emulator

using emulator::cluster_rank;

inline char* shared_memory() { return emulator::block().memory; }
inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
inline unsigned operand_address(const void* pointer) { return shared_address(pointer) / 16; }
inline void store_if(bool wanted, float* place, float value) {
    if (wanted) *place = value;
}
inline float reciprocal(float x) { return 1 / x; }
inline float reciprocal_root(float x) { return 1 / std::sqrt(x); }
inline float2 from_halves(unsigned pair) { return {emulator::widen(pair), emulator::widen(pair >> 16)}; }
inline void named_barrier(int name, int threads) { emulator::meet(emulator::block().named_barriers[name], threads); }

inline float load_if(bool wanted, const char* first, int index, int stride) {
    return wanted ? *reinterpret_cast<const float*>(first + (long long)index * stride) : 0;
}

inline unsigned to_halves(float first, float second) {
    return std::bit_cast<unsigned short>(_Float16(first)) | unsigned(std::bit_cast<unsigned short>(_Float16(second)))
                                                                << 16;
}

inline void copy_quad_if(bool wanted, float4* to, const char* from) {
    if (size_t(from) % 16) std::abort();
    *to = wanted ? *reinterpret_cast<const float4*>(from) : float4{};
}
inline void await_quads() {}

inline void init_arrival(unsigned long long* barrier, unsigned threads = 1) {
    *reinterpret_cast<emulator::Arrival*>(barrier) = {.threads = (unsigned char)threads};
}

inline void expect_bytes(unsigned long long* barrier, unsigned bytes) {
    if (reinterpret_cast<emulator::Arrival*>(barrier)->expecting++) std::abort();
    emulator::count_bytes(barrier, bytes);
}

inline void arrive(unsigned long long* barrier) {
    emulator::Arrival& arrival = *reinterpret_cast<emulator::Arrival*>(barrier);
    ++emulator::events;
    if (++arrival.arrived == arrival.threads) arrival.arrived = 0, arrival.phase ^= 1;
}

inline void await_bytes(unsigned long long* barrier, unsigned parity) {
    while (reinterpret_cast<volatile emulator::Arrival*>(barrier)->phase == parity) emulator::pause();
}

inline void cluster_barrier() { emulator::meet_cluster(); }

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
inline void follow_previous_kernel() {}
inline void fence_shared_proxy() {}
template <typename T>
void pin(T&) {}
inline void begin_products() {}

template <bool TRANSPOSED>
void add_product(float (&sum)[32], const unsigned* left, unsigned right) {
    emulator::TensorCores& cores = emulator::tensor_cores();
    emulator::Product& product = cores.products[cores.issued[threadIdx.x % 32]++];
    product.sum[threadIdx.x % 32] = sum, product.right = 16 * right, product.transposed = TRANSPOSED;
    std::copy_n(left, 4, product.left[threadIdx.x % 32]);
}

// The first lane to go on multiplies for all.
inline void finish_products() {
    emulator::TensorCores& cores = emulator::tensor_cores();
    __syncwarp();
    std::for_each_n(cores.products, cores.issued[0], emulator::multiply);
    std::fill_n(cores.issued, warpSize, 0);
    __syncwarp();
}

inline void add_small_product(float (&sum)[4], const unsigned (&left)[4], const unsigned (&right)[2]) {
    const int lane = threadIdx.x % 32;
    emulator::Product* operands = emulator::tensor_cores().products + emulator::current->exchanges % 2 * 2;
    std::copy_n(left, 4, operands[0].left[lane]);
    std::copy_n(right, 2, operands[1].left[lane]);
    emulator::exchange(0);
    const auto cut = [](unsigned bits) -> double { return std::bit_cast<float>(bits >> 13 << 13); };
    for (int i = 0; i < 4; ++i) {
        double total = sum[i];
        for (int k = 0; k < 8; ++k)
            total += cut(operands[0].left[lane / 4 * 4 + k % 4][i / 2 + k / 4 * 2]) *
                     cut(operands[1].left[(lane % 4 * 2 + i % 2) * 4 + k % 4][k / 4]);
        sum[i] = std::bit_cast<double>(std::bit_cast<unsigned long long>(total) >> 29 << 29);
    }
}
