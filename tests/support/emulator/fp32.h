// What thirds.cu, halving.cu and fp4_weights.cu need beyond hopper.h, and then the file that FP32_SOURCE names.
#define UNROLL
#define shared_bytes emulator::block().memory
#define shared_memory() 0u
#define TYPE_IS(word) (std::strcmp(word, TEXT(TYPE)) == 0)
#define QUOTED(word) #word
#define TEXT(macro) QUOTED(macro)

using Address = unsigned;
constexpr unsigned WARP = -1;

inline float2 from_f16(unsigned pair) { return from_halves(pair); }
inline int uniform(int value) { return value; }
template <int> void give_registers() {}
template <int> void take_registers() {}
template <int> void await_products() {}
inline void commit_products() {}
inline void show_to_engines() {}
inline void await_copies() {}
inline void await_stored_bytes() {}
inline void await_previous_kernel() {}
inline void let_next_kernel_start() {}
inline void cluster_publish() {}
inline void cluster_arrive() {}

inline void cluster_wait() { cluster_barrier(); }
inline void sync_at(int barrier, int threads) { named_barrier(barrier, threads); }

inline void pass_by(int name, int threads) {
    emulator::Barrier& barrier = emulator::block().named_barriers[name];
    ++barrier.arrived;
    emulator::open_if_full(barrier, threads);
}

struct Phases {
    unsigned char expected, parity;
    unsigned short arrived;
    int bytes;  // still to come
};

inline volatile Phases& phases_at(Address barrier, int rank = cluster_rank()) {
    return *reinterpret_cast<Phases*>(emulator::peer(rank).memory + barrier);
}

inline void init_barrier(Address barrier, int arrivals) { new (shared_bytes + barrier) Phases(arrivals, 0, 0, 0); }

inline void arrive_in(int rank, Address barrier) {
    volatile Phases& phases = phases_at(barrier, rank);
    ++emulator::events;
    phases.arrived = (phases.arrived + 1) % phases.expected;
    phases.parity = phases.parity ^ !phases.arrived;
}

inline void arrive(Address barrier) { arrive_in(cluster_rank(), barrier); }

// As tests encode it. Sizes count 16-bit elements.
struct alignas(64) TensorMap {
    const unsigned short* numbers;
    int columns, rows, stride, box_columns, box_rows;
    char unused[64];
};

inline void prefetch(const TensorMap&) {}
inline void prefetch(const void*) {}
inline unsigned long long cache_policy(bool) { return 0; }
inline void expect_bytes(Address barrier, int bytes) { phases_at(barrier).bytes = phases_at(barrier).bytes + bytes; }

// The barrier has one arrival, which counts with the last byte.
template <bool MULTICAST>
void load_box(Address to, const TensorMap& map, int left, int top, Address barrier, int receivers, unsigned long long) {
    for (int rank = 0; rank < emulator::cluster_size; ++rank) {
        if (MULTICAST ? !(receivers >> rank & 1) : rank != cluster_rank()) continue;
        for (int at = 0; at < map.box_rows * map.box_columns; ++at) {
            const int row = top + at / map.box_columns, column = left + at % map.box_columns, place = to + 2 * at;
            const bool exists = row < map.rows && column < map.columns;
            const unsigned short number = exists ? map.numbers[row * map.stride + column] : 0;
            std::memcpy(emulator::peer(rank).memory + (place ^ (place >> 3 & (2 * map.box_columns - 16))), &number, 2);
        }
        volatile Phases& phases = phases_at(barrier, rank);
        phases.bytes = phases.bytes - 2 * map.box_rows * map.box_columns;
        if (phases.bytes == 0) arrive_in(rank, barrier);
    }
}

inline void arrive_when_copied(Address barrier) { arrive(barrier); }

inline void await(Address barrier, int parity) {
    while (phases_at(barrier).parity == parity) emulator::pause();
}

template <int SIZE> void copy_some(Address to, const void* from, int bytes) {
    if (to % SIZE || (bytes && reinterpret_cast<size_t>(from) % SIZE)) std::abort();
    std::memset(shared_bytes + to, 0, SIZE);
    std::memcpy(shared_bytes + to, from, bytes);
}

inline void store_bytes(void* to, Address from, int bytes) {
    if ((reinterpret_cast<size_t>(to) | from | bytes) % 16) std::abort();
    std::memcpy(to, shared_bytes + from, bytes);
}

inline float4 load_from(int rank, Address place) {
    return *reinterpret_cast<float4*>(emulator::peer(rank).memory + place);
}

inline unsigned as_f16(float first, float second) { return to_halves(first, second); }

inline unsigned as_bf16(float first, float second) {
    const auto rounded = [](float x) {
        const unsigned bits = std::bit_cast<unsigned>(x);
        return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
    };
    return rounded(first) | rounded(second) << 16;
}

inline unsigned times_bf16(unsigned a, unsigned b) {
    const auto product = [&](int shift) { return __uint_as_float(a >> shift << 16) * __uint_as_float(b >> shift << 16); };
    return as_bf16(product(0), product(16));
}

inline float2 from_e4m3(unsigned bytes) {
    const auto number = [](unsigned byte) {
        return (byte & 127) == 127 ? NAN : __uint_as_float((byte & 128) << 24 | (byte & 127) << 20) * 0x1p120f;
    };
    return {number(bytes), number(bytes >> 8)};
}

inline unsigned half_at(Address place) { return *reinterpret_cast<unsigned short*>(shared_bytes + place); }

template <bool TRANSPOSED> void load_blocks(unsigned (&blocks)[4], Address row) {
    const unsigned* rows = emulator::exchange(row);
    const int line = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    for (int block = 0; block < 4; ++block, rows += 8) {
        const auto at = [&](int i) { return half_at(TRANSPOSED ? rows[i] + 2 * line : rows[line] + 2 * i); };
        blocks[block] = at(pair) | at(pair + 1) << 16;
    }
}

#ifdef BLOCK_N
// It reads the descriptor as the PTX manual has it, and truncates as `emulator::multiply` does.
inline void multiply_fragment(float (&sums)[BLOCK_N / 2], unsigned (&a)[4], unsigned long long b, int adds) {
    const auto widened = [](unsigned short half) -> double {
        return TYPE_IS("f16") ? emulator::widen(half) : std::bit_cast<float>(unsigned(half) << 16);
    };
    const auto leading_bit = [](double x) {
        return std::bit_cast<double>(std::bit_cast<unsigned long long>(x) & 0x7ffull << 52);
    };
    double left[2][16];
    for (int at = 0; at < 4; ++at) {
        const unsigned* words = emulator::exchange(a[at]) + threadIdx.x % 32 / 4 * 4;
        for (int term = 0; term < 8; ++term)
            left[at % 2][at / 2 * 8 + term] = widened(words[term / 2] >> term % 2 * 16);
    }
    const unsigned start = (b & 0x3fff) * 16, leading = (b >> 16 & 0x3fff) * 16, stride = (b >> 32 & 0x3fff) * 16;
    const unsigned width = 256 >> (b >> 62);
    for (int sum = 0; sum < BLOCK_N / 2; ++sum) {
        const unsigned column = sum / 4 * 8 + threadIdx.x % 4 * 2 + sum % 2;
        double terms[17] = {adds ? sums[sum] : 0}, largest = 0x1p-500, total = 0;
        for (unsigned k = 0; k < 16; ++k) {
            const unsigned place = start + (B_TRANSPOSED
                ? 2 * column / width * leading + 2 * column % width + k / 8 * stride + k % 8 * width
                : column / 8 * stride + column % 8 * width + 2 * k);
            terms[k + 1] = left[sum / 2 % 2][k] * widened(half_at(place ^ (place >> 3 & (width - 16))));
        }
        for (double term : terms) largest = max(largest, std::isfinite(term) ? leading_bit(term) : 0);
        for (double term : terms) total += std::trunc(term * (0x1p25 / largest));
        sums[sum] = std::bit_cast<double>(std::bit_cast<unsigned long long>(total * largest * 0x1p-25) >> 29 << 29);
    }
}
#endif

#include FP32_SOURCE
