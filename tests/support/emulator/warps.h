// What the decoding kernels use of kernels/cuda, on a CPU. A copy lands only when it is awaited.
#pragma once
#include <cassert>
#include <deque>
#include <map>
#include <set>

#define UNROLL
#define QUOTED(word) #word
#define TEXT(macro) QUOTED(macro)
#define MINUS_INFINITY (-INFINITY)
#define shared_bytes shared_memory()
#define __ldcg load_once_awaited

using Address = unsigned;
using Pair = unsigned;
constexpr unsigned WARP = -1;
constexpr bool IS_BF16 = TEXT(TYPE)[0] == 'b';

// Until a thread has awaited the previous kernel, every other block reads rubbish.
inline std::set<emulator::Fiber*> have_awaited;
inline void let_next_kernel_start() { have_awaited.erase(emulator::current); }
inline void await_previous_kernel() { have_awaited.insert(emulator::current); }

template <typename T>
T load_once_awaited(const T* place) {
    T found = *place;
    if (blockIdx.x % 2 && !have_awaited.contains(emulator::current)) std::memset(&found, 0x55, sizeof(T));
    return found;
}

inline void store_global(void* place, uint4 unit) { *static_cast<uint4*>(place) = unit; }

template <typename T>
T* settled(T* pointer) {
    return pointer;
}
inline int uniform(int value) { return value; }
inline void prefetch_range(const void* start, int bytes) { assert(bytes > 0 && (size_t(start) | bytes) % 16 == 0); }
inline float power_of_two(float x) { return std::exp2(x); }

inline float first_of(Pair pair) { return IS_BF16 ? std::bit_cast<float>(pair << 16) : emulator::widen(pair); }

inline Pair rounded(float first, float second) {
    const auto narrow = [](float number) {
        const unsigned bits = std::bit_cast<unsigned>(number);
        return number != number ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return IS_BF16 ? narrow(first) | narrow(second) << 16 : to_halves(first, second);
}

inline Pair times(Pair a, Pair b) { return rounded(first_of(a) * first_of(b), first_of(a >> 16) * first_of(b >> 16)); }
inline Pair plus(Pair a, Pair b) { return rounded(first_of(a) + first_of(b), first_of(a >> 16) + first_of(b >> 16)); }

inline float largest_in_quad(float value) {
    for (int other : {1, 2}) value = std::fmax(value, __shfl_xor_sync(WARP, value, other));
    return value;
}

inline float sum_in_quad(float value) {
    for (int other : {1, 2}) value += __shfl_xor_sync(WARP, value, other);
    return value;
}

// Copies.

struct Copy {
    char* to;  // null at the end of a group
    uint4 unit;
};
inline std::map<emulator::Fiber*, std::deque<Copy>> copies;

inline int cache_policy(bool) { return 0; }

inline void copy_unit(Address to, const void* from, bool exists, int policy = 0) {
    assert(to % 16 == 0 && to < SHARED_BYTES && size_t(from) % 16 == 0);
    copies[emulator::current].push_back({shared_memory() + to, exists ? *static_cast<const uint4*>(from) : uint4{}});
    std::memset(shared_memory() + to, 0xff, 16);
}

inline void commit_copies() { copies[emulator::current].push_back({}); }

template <int STILL_RUNNING>
void await_copy_groups() {
    std::deque<Copy>& own = copies[emulator::current];
    for (auto groups = std::ranges::count(own, nullptr, &Copy::to); groups > STILL_RUNNING; own.pop_front()) {
        if (own.front().to) std::memcpy(own.front().to, &own.front().unit, 16);
        else --groups;
    }
}

// Tensor cores.

template <bool TRANSPOSED = false> void load_blocks(unsigned (&blocks)[4], Address row) {
    const unsigned* rows = emulator::exchange(row);
    const int lane = threadIdx.x % 32;
    char* numbers = reinterpret_cast<char*>(blocks);
    for (int i = 0; i < 8; ++i) {
        const unsigned* block = rows + i / 2 * 8;
        const int line = lane / 4, term = lane % 4 * 2 + i % 2;
        const Address place = TRANSPOSED ? block[term] + 2 * line : block[line] + 2 * term;
        std::memcpy(numbers + 2 * i, shared_memory() + place, 2);
    }
}

inline void add_product(float (&sums)[4], uint4 a, uint2 b) {
    const int lane = threadIdx.x % 32;
    const Pair own[6] = {a.x, a.y, a.z, a.w, b.x, b.y};
    const unsigned turn = emulator::current->exchanges % 2;
    auto& left = emulator::tensor_cores().products[turn].left;
    auto& right = emulator::tensor_cores().products[2 + turn].left;
    std::copy_n(own, 4, left[lane]);
    std::copy_n(own + 4, 2, right[lane]);
    emulator::exchange(0);
    for (int i = 0; i < 4; ++i)
        for (int k = 0; k < 16; ++k) {
            const Pair of_row = left[lane / 4 * 4 + k % 8 / 2][i / 2 + k / 8 * 2];
            const Pair of_column = right[(lane % 4 * 2 + i % 2) * 4 + k % 8 / 2][k / 8];
            sums[i] += first_of(of_row >> k % 2 * 16) * first_of(of_column >> k % 2 * 16);
        }
}

// Clusters.

inline unsigned long long* barrier_at(Address place) {
    return reinterpret_cast<unsigned long long*>(shared_memory() + place);
}
inline void init_barrier(Address barrier, int) { init_arrival(barrier_at(barrier)); }
inline void expect_bytes(Address barrier, int bytes) { expect_bytes(barrier_at(barrier), bytes); }
inline void await(Address barrier, int parity) { await_bytes(barrier_at(barrier), parity); }
inline void cluster_arrive() {}
inline void cluster_wait() { cluster_barrier(); }

template <typename T>
void send_to(int rank, Address place, T value, Address barrier) {
    assert(place % sizeof(T) == 0);
    send(rank, reinterpret_cast<T*>(shared_memory() + place), value, barrier_at(barrier));
}
