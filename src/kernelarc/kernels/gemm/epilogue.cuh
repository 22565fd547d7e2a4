// From sums to the output: `activation((sums + bias) * scale + shift) * (other half + its bias) + residual`.
//
// All blocks end their tiles at about the same time, and the tensor cores would idle while L2 took that burst of
// stores. So the first HELD chunks of a finished tile are only rounded, into half as many registers, and leave one at
// a time during the next tile's products. The residual arrives meanwhile, in the registers that each chunk vacates.
#pragma once
#include "activations.cuh"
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

// A tile's share of a vector that has a number for each column. The warp has each pair of columns once.
struct Columns {
    Pair pairs[(OUT_N + 63) / 64];

    // A null vector is zeros.
    DEVICE void load(const void* vector, int first, int n) {
        n = vector ? n : 0;
        UNROLL for (int index = 0; 64 * index < OUT_N; ++index) {
            const int column = first + 64 * index + 2 * (threadIdx.x % 32);
            const Element* place = static_cast<const Element*>(vector) + column;
            if constexpr (ALIGNED) pairs[index] = column < n ? *reinterpret_cast<const Pair*>(place) : 0;
            else pairs[index] = (column < n ? place[0] : 0u) | (column + 1 < n ? place[1] : 0u) << 16;
        }
    }

    // This lane's two columns of a unit.
    DEVICE Pair of(int unit) const { return __shfl_sync(WARP, pairs[unit / 8], unit % 8 * 4 + threadIdx.x % 4); }
};

class Epilogue {
  public:
    DEVICE Epilogue(const Arguments& given, Seat seat) : given(given), seat(seat) {}

    DEVICE void begin(Tile tile) {
        const int warp = threadIdx.x / 32, n = given.parts[tile.part].n;
        const int row = tile.row + warp / 4 * 64 * SLABS + warp % 4 * 16 + lane / UNITS, column = lane % UNITS * 8;
        previous = current;
        current = {1ll * row * n + tile.column + column,
                   given.m - row, min(OUT_N, n - tile.column) - column, tile.part};
        UNROLL for (int half = 0; half < HALVES; ++half)
            if constexpr (BIAS) bias[half].load(given.biases[tile.part + half], tile.column, n);
        if constexpr (SCALE) scale.load(tensors.scale, tile.column, n);
        if constexpr (SHIFT) shift.load(tensors.shift, tile.column, n);
    }

    // Call it for each chunk, while this tile's products run.
    DEVICE void exchange(int chunk) {
        if (!owns(seat, chunk)) return;
        // Where nothing would be stored, an activation is skipped.
        const bool has_previous = ACTIVATION == none || RESIDUAL || __any_sync(WARP, previous.rows > 0);
        if (chunk < HELD && SPLIT_K == 1 && has_previous) put(chunk, previous);
        if (chunk < HELD && RESIDUAL) rows[chunk] = load_residual(chunk);
        else if (RESIDUAL)
            for_each_unit(tensors.residual, chunk, current, [](int, const Element* place, int) { prefetch(place); });
    }

    DEVICE void end(const Sums& sums, bool is_last) {
        UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk)
            if (owns(seat, chunk)) products[chunk] = round_chunk(sums, chunk);
        UNROLL for (int chunk = HELD; chunk < CHUNKS; ++chunk)
            if (RESIDUAL && owns(seat, chunk)) rows[chunk] = load_residual(chunk);
        UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            if (!owns(seat, chunk)) continue;
            if (RESIDUAL_FIRST) rows[chunk] = each(plain(products[chunk], 0), rows[chunk], activated_sum);
            else if (RESIDUAL) rows[chunk] = each(finished(products[chunk]), rows[chunk], plus);
            if (chunk >= HELD || is_last) put(chunk, current);
        }
    }

  private:
    const Arguments& given;
    const EpilogueTensors& tensors = given.epilogue;
    const Seat seat;
    const int lane = threadIdx.x % 32;
    Window previous, current;
    Scattered products[CHUNKS];  // what is held if there is no residual: the activation waits too
    Rows rows[CHUNKS];
    Columns bias[HALVES], scale, shift;

    DEVICE Scattered round_chunk(const Sums& sums, int chunk) const {
        Scattered result = {};
        UNROLL for (int half = 0; half < HALVES; ++half) UNROLL for (int unit = 0; unit < UNITS; ++unit) {
            if (!has_unit(chunk, unit)) continue;
            const float* four = &sums[slab_of(chunk)][sum_of(chunk, half, unit)];
            // Adding a negative zero changes nothing, and so compiles to nothing.
            const float2 added = BIAS ? widened(bias[half].of(unit_of(chunk, unit))) : float2{-0.f, -0.f};
            const Pair scales = SCALE ? scale.of(unit_of(chunk, unit)) : 0;
            const Pair shifts = SHIFT ? shift.of(unit_of(chunk, unit)) : 0;
            UNROLL for (int row = 0; row < 2; ++row) {
                Pair pair = rounded(four[2 * row] + added.x, four[2 * row + 1] + added.y);
                if (FACTOR) pair = times_number(pair, given.parts[current.part].factor);
                if (SCALE) pair = times(pair, scales);
                if (SHIFT) pair = plus(pair, shifts);
                result.pairs[half][row][unit] = pair;
            }
        }
        return result;
    }

    // Of two lanes that lie `distance` apart, the lower trades its `second` for the upper's `first`.
    DEVICE void trade(Pair& first, Pair& second, int distance) const {
        const bool is_upper = lane & distance;
        const Pair received = __shfl_xor_sync(~0u, is_upper ? first : second, distance);
        first = is_upper ? received : first, second = is_upper ? second : received;
    }

    // Four lanes transpose their pairs. Going through shared memory would be no quicker, and can cost a stage.
    template <class PairAt> DEVICE Rows gathered(PairAt pair_at) const {
        Rows result;
        UNROLL for (int row = 0; row < 2; ++row) {
            Pair own[UNITS];
            UNROLL for (int unit = 0; unit < UNITS; ++unit) own[unit] = pair_at(row, unit);
            trade(own[0], own[1], 1), trade(own[2], own[3], 1), trade(own[0], own[2], 2), trade(own[1], own[3], 2);
            result.units[row] = {own[0], own[1], own[2], own[3]};
        }
        return result;
    }

    DEVICE Rows plain(const Scattered& scattered, int half) const {
        return gathered([&](int row, int unit) { return scattered.pairs[half][row][unit]; });
    }

    DEVICE Rows finished(const Scattered& scattered) const {
        return gathered([&](int row, int unit) {
            return joined(scattered.pairs[0][row][unit], scattered.pairs[HALVES - 1][row][unit]);
        });
    }

    template <class Step> static DEVICE Rows each(const Rows& a, const Rows& b, Step step) {
        return {{each_pair(step, a.units[0], b.units[0]), each_pair(step, a.units[1], b.units[1])}};
    }

    DEVICE void put(int chunk, const Window& window) const {
        Element* const out = static_cast<Element*>(given.outs[window.part]);
        if constexpr (KEEPS) {  // a backward pass needs the halves too
            const Rows first = plain(products[chunk], 0), last = plain(products[chunk], HALVES - 1);
            store(tensors.kept[0], chunk, window, first);
            if (GATED) store(tensors.kept[1], chunk, window, last);
            store(out, chunk, window, each(first, last, joined));
        } else {
            store(out, chunk, window, RESIDUAL ? rows[chunk] : finished(products[chunk]));
        }
    }

    // Calls `access(index, place, count)` for each of the lane's units that has `count` elements in the matrix.
    template <class T, class Access>
    DEVICE void for_each_unit(T* matrix, int chunk, const Window& window, Access access) const {
        UNROLL for (int index = 0; index < 2; ++index) {
            const int row = 64 * slab_of(chunk) + 8 * index, column = 8 * unit_of(chunk, 0);
            T* start = matrix + window.offset + 1ll * row * given.parts[window.part].n;
            asm("" : "+l"(start));  // or the compiler keeps an address for each chunk, where a constant offset would do
            if (row < window.rows && column < window.columns) access(index, start + column, window.columns - column);
        }
    }

    DEVICE Rows load_residual(int chunk) const {
        Rows loaded = {};
        for_each_unit(tensors.residual, chunk, current, [&](int index, const Element* place, int count) {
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

    DEVICE void store(Element* matrix, int chunk, const Window& window, const Rows& values) const {
        for_each_unit(matrix, chunk, window, [&](int index, Element* place, int count) {
            const uint4 unit = values.units[index];
            if constexpr (ALIGNED) {
                store_global(place, unit);
            } else {
                const Pair pairs[4] = {unit.x, unit.y, unit.z, unit.w};
                UNROLL for (int at = 0; at < 8; ++at) if (at < count) place[at] = pairs[at / 2] >> at % 2 * 16;
            }
        });
    }
};
