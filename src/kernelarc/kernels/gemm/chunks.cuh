// The pieces in which a warp takes its share of a tile to memory. Every epilogue of main_loop.cuh is made of these.
//
// All blocks end their tiles at about the same time, and the tensor cores would idle while L2 took that burst of
// stores. So the first HELD chunks of a finished tile are only rounded, into half as many registers, and leave one at
// a time during the next tile's products.
#pragma once
#include "../cuda/pairs.cuh"
#include "shape.cuh"

// A chunk is a warp's 16 rows of a slab, by four units. A unit is 8 columns: 16 bytes of a row.
constexpr int UNITS = 4, CHUNKS_ACROSS = (OUT_N / 8 + UNITS - 1) / UNITS, CHUNKS = SLABS * CHUNKS_ACROSS;

// As the tensor cores leave it: a lane has two columns of each unit, in two rows that lie 8 apart.
struct Scattered {
    Pair pairs[HALVES][2][UNITS];
};

// As memory wants it: a lane has one whole unit in each of those rows.
struct Rows {
    uint4 units[2];
};

// Where a lane's first unit of a tile lies, and how much of the matrix lies beyond it.
struct Window {
    long long offset = 0;
    int rows = 0, columns = 0, part = 0;
};

// Which of a lane's sums belong to a chunk. The last chunk of a slab may be short.
constexpr DEVICE int slab_of(int chunk) { return chunk / CHUNKS_ACROSS; }
constexpr DEVICE int unit_of(int chunk, int unit) { return chunk % CHUNKS_ACROSS * UNITS + unit; }
constexpr DEVICE bool has_unit(int chunk, int unit) { return 8 * unit_of(chunk, unit) < OUT_N; }
constexpr DEVICE int sum_of(int chunk, int half, int unit) { return half * OUT_N / 2 + 4 * unit_of(chunk, unit); }

// With SPLIT_K, the blocks that share a tile take its chunks in turn.
DEVICE bool owns(Seat seat, int chunk) { return chunk % SPLIT_K == seat.split; }

// Of two lanes that lie `distance` apart, the lower trades its `second` for the upper's `first`.
DEVICE void trade(Pair& first, Pair& second, int distance) {
    const bool is_upper = threadIdx.x % 32 & distance;
    const Pair received = __shfl_xor_sync(~0u, is_upper ? first : second, distance);
    first = is_upper ? received : first, second = is_upper ? second : received;
}

// Four lanes transpose their pairs. Going through shared memory would be no quicker, and can cost a stage.
template <class PairAt> DEVICE Rows gathered(PairAt pair_at) {
    Rows result;
    UNROLL for (int row = 0; row < 2; ++row) {
        Pair own[UNITS];
        UNROLL for (int unit = 0; unit < UNITS; ++unit) own[unit] = pair_at(row, unit);
        trade(own[0], own[1], 1), trade(own[2], own[3], 1), trade(own[0], own[2], 2), trade(own[1], own[3], 2);
        result.units[row] = {own[0], own[1], own[2], own[3]};
    }
    return result;
}

DEVICE Rows plain(const Scattered& scattered, int half = 0) {
    return gathered([&](int row, int unit) { return scattered.pairs[half][row][unit]; });
}

template <class Step> DEVICE Rows each(const Rows& a, const Rows& b, Step step) {
    return {{each_pair(step, a.units[0], b.units[0]), each_pair(step, a.units[1], b.units[1])}};
}

DEVICE Scattered rounded(const Sums& sums, int chunk) {
    Scattered result = {};
    UNROLL for (int unit = 0; unit < UNITS; ++unit) UNROLL for (int row = 0; row < 2; ++row) {
        const float* two = &sums[slab_of(chunk)][sum_of(chunk, 0, unit) + 2 * row];
        if (has_unit(chunk, unit)) result.pairs[0][row][unit] = rounded(two[0], two[1]);
    }
    return result;
}

// Knows where this tile and the last lie, in any matrix that is laid out as the output. Rows are padded to a multiple
// of ROW_UNIT elements.
template <int ROW_UNIT = 1> class Chunks {
  public:
    // Exchanges come evenly, but so that what the last one loads comes in time.
    static DEVICE int steps_before(int exchange, int steps) { return exchange * steps / (CHUNKS + 2); }

  protected:
    const Arguments& given;
    const EpilogueTensors& tensors = given.epilogue;
    const Seat seat;
    const int lane = threadIdx.x % 32;
    Window previous, current;

    DEVICE Chunks(const Arguments& given, Seat seat) : given(given), seat(seat) {}

    DEVICE int stride(int part) const { return (given.parts[part].n + ROW_UNIT - 1) / ROW_UNIT * ROW_UNIT; }

    DEVICE void move_to(Tile tile) {
        const int warp = threadIdx.x / 32, n = given.parts[tile.part].n;
        const int row = tile.row + warp / 4 * 64 * SLABS + warp % 4 * 16 + lane / UNITS, column = lane % UNITS * 8;
        previous = current;
        current = {1ll * row * stride(tile.part) + tile.column + column,
                   given.m - row, min(OUT_N, n - tile.column) - column, tile.part};
    }

    // Calls `access(index, place, count)` for each of the lane's units that has `count` elements in the matrix.
    template <class T, class Access>
    DEVICE void for_each_unit(T* matrix, int chunk, const Window& window, Access access) const {
        UNROLL for (int index = 0; index < 2; ++index) {
            const int row = 64 * slab_of(chunk) + 8 * index, column = 8 * unit_of(chunk, 0);
            T* start = matrix + window.offset + 1ll * row * stride(window.part);
            asm("" : "+l"(start));  // or the compiler keeps an address for each chunk, where a constant offset would do
            if (row < window.rows && column < window.columns) access(index, start + column, window.columns - column);
        }
    }

    DEVICE void ask_for(const Element* matrix, int chunk, const Window& window) const {
        for_each_unit(matrix, chunk, window, [](int, const Element* place, int) { prefetch(place); });
    }

    DEVICE Rows load(const Element* matrix, int chunk, const Window& window) const {
        Rows loaded = {};
        for_each_unit(matrix, chunk, window, [&](int index, const Element* place, int count) {
            if constexpr (ALIGNED) {
                loaded.units[index] = __ldcs(reinterpret_cast<const uint4*>(place));
            } else {
                Pair pairs[4] = {};
                UNROLL for (int at = 0; at < 8; ++at) if (at < count) pairs[at / 2] |= place[at] << at % 2 * 16;
                loaded.units[index] = {pairs[0], pairs[1], pairs[2], pairs[3]};
            }
        });
        return loaded;
    }

    // L2 evicts what is STREAMED first, and so keeps the operands.
    template <bool STREAMED = false>
    DEVICE void store(Element* matrix, int chunk, const Window& window, const Rows& values) const {
        for_each_unit(matrix, chunk, window, [&](int index, Element* place, int count) {
            const uint4 unit = values.units[index];
            if constexpr (ALIGNED && STREAMED) {
                __stcs(reinterpret_cast<uint4*>(place), unit);
            } else if constexpr (ALIGNED) {
                store_global(place, unit);
            } else {
                const Pair pairs[4] = {unit.x, unit.y, unit.z, unit.w};
                UNROLL for (int at = 0; at < 8; ++at) if (at < count) place[at] = pairs[at / 2] >> at % 2 * 16;
            }
        });
    }
};
