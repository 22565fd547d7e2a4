// From sums to the output: `activation((sums + bias) * scale + shift) * (other half + its bias) + residual`.
//
// The residual arrives during a tile's products, in the registers that each chunk of the last tile vacates.
#pragma once
#include "activations.cuh"
#include "chunks.cuh"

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

class Epilogue : public Chunks<> {
  public:
    static constexpr int EXCHANGES = RESIDUAL ? CHUNKS : HELD;
    static constexpr bool HAS_EXTRA_TURN = ACTIVATION != none && !RESIDUAL && HELD > 0 && SPLIT_K == 1;

    DEVICE Epilogue(const Arguments& given, Seat seat) : Chunks(given, seat) {}

    DEVICE void begin(Tile tile) {
        const int n = given.parts[tile.part].n;
        move_to(tile);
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
        if (chunk < HELD && RESIDUAL) rows[chunk] = load(tensors.residual, chunk, current);
        else if (RESIDUAL) ask_for(tensors.residual, chunk, current);
    }

    DEVICE void end(const Sums& sums, bool is_last) {
        UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk)
            if (owns(seat, chunk)) products[chunk] = round_chunk(sums, chunk);
        UNROLL for (int chunk = HELD; chunk < CHUNKS; ++chunk)
            if (RESIDUAL && owns(seat, chunk)) rows[chunk] = load(tensors.residual, chunk, current);
        UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            if (!owns(seat, chunk)) continue;
            if (RESIDUAL_FIRST) rows[chunk] = each(plain(products[chunk], 0), rows[chunk], activated_sum);
            else if (RESIDUAL) rows[chunk] = each(finished(products[chunk]), rows[chunk], plus);
            if (chunk >= HELD || is_last) put(chunk, current);
        }
    }

  private:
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

    DEVICE Rows finished(const Scattered& scattered) const {
        return gathered([&](int row, int unit) {
            return joined(scattered.pairs[0][row][unit], scattered.pairs[HALVES - 1][row][unit]);
        });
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
};
