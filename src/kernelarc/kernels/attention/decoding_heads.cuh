// A step's query, key and value on their way into shared memory: their norm and their rotation, with eager's roundings.
//
// decoding.py defines the macros: APPENDS, NORM, NORM_OFFSET, NORM_ROUNDS, and ROTATED, the numbers that turn.
#pragma once
#include "decoding.cuh"

// Strides are in units.
struct Heads {
    const uint4* start;
    long long batch_stride, head_stride;

    DEVICE const uint4* at(int row, int head) const { return start + row * batch_stride + head * head_stride; }
};

struct NewHeads {
    Heads query, key, value, cos, sin;
    const uint4 *query_weight, *key_weight;
    float epsilon;
};

constexpr int NEW_ROWS = APPENDS ? HELD + 2 : HELD;
constexpr int TURNS = (NEW_ROWS * LANES + THREADS - 1) / THREADS;

struct alignas(16) Unit {
    Pair pairs[4];

    DEVICE float number(int i) const { return first_of(pairs[i / 2] >> i % 2 * 16); }
};

DEVICE Unit read_unit(const uint4* place) {
    const uint4 unit = __ldcg(place);
    return {unit.x, unit.y, unit.z, unit.w};
}

// A thread's eight numbers of one head. The last warps take them, since those are the last to be given keys.
struct NewUnit {
    int row;
    const uint4 *source, *weight_source, *cos_source, *sin_source;
    Unit given, weight, cos, sin;

    DEVICE void find(const NewHeads& heads, const Team& team, int batch, int turn) {
        row = (turn * WARPS + WARPS - 1 - own_warp()) * ROWS_AT_ONCE + copied_row();
        const uint4* start = heads.query.at(batch, team.head(row));
        if (APPENDS && row == HELD) start = heads.key.at(batch, team.kv_head);
        if (APPENDS && row > HELD) start = heads.value.at(batch, team.kv_head);
        source = settled(start + copied_unit());
        if (NORM) weight_source = settled((row < HELD ? heads.query_weight : heads.key_weight) + copied_unit());
        if (ROTATED) cos_source = settled(heads.cos.at(batch, 0) + copied_unit());
        if (ROTATED) sin_source = settled(heads.sin.at(batch, 0) + copied_unit());
    }

    DEVICE bool exists() const { return row < NEW_ROWS && copied_unit() < UNITS; }

    // Nothing waits for these before `share`.
    DEVICE void read() {
        given = weight = cos = sin = {};
        if (!exists()) return;
        given = read_unit(source);
        if (NORM) weight = read_unit(weight_source);
        if (copied_unit() < ROTATED / 8) {
            cos = read_unit(cos_source);
            sin = read_unit(sin_source);
        }
    }

    DEVICE Unit normalised(Unit unit, float epsilon) const {
        float squares = 0;
        UNROLL for (int i = 0; i < 8; ++i) squares += unit.number(i) * unit.number(i);
        UNROLL for (int other = 1; other < LANES; other *= 2) squares += __shfl_xor_sync(WARP, squares, other);
        const float factor = rsqrtf(squares * (1.f / SIZE) + epsilon);
        const auto scaled = [&](int i) {
            const float number = unit.number(i) * factor;
            if (NORM_ROUNDS) return number;
            return number * (NORM_OFFSET != 0 ? weight.number(i) + float(NORM_OFFSET) : weight.number(i));
        };
        Unit result;
        UNROLL for (int i = 0; i < 4; ++i) {
            const Pair pair = rounded(scaled(2 * i), scaled(2 * i + 1));
            result.pairs[i] = NORM_ROUNDS ? times(pair, weight.pairs[i]) : pair;
        }
        return result;
    }

    // x * cos + cat(-second half, first half) * sin
    DEVICE Unit rotated(Unit unit) const {
        const bool is_first = copied_unit() < ROTATED / 16;
        const int partner = (own_lane() + (is_first ? ROTATED / 16 : 32 - ROTATED / 16)) % 32;
        UNROLL for (int i = 0; i < 4; ++i) {
            const Pair other = __shfl_sync(WARP, unit.pairs[i], partner) ^ (is_first ? 0x80008000 : 0);
            const Pair turned = plus(times(unit.pairs[i], cos.pairs[i]), times(other, sin.pairs[i]));
            if (copied_unit() < ROTATED / 8) unit.pairs[i] = turned;
        }
        return unit;
    }

    DEVICE void share(float epsilon) const {
        if (row - copied_row() >= NEW_ROWS) return;  // a whole warp
        Unit unit = given;
        if (NORM) unit = normalised(unit, epsilon);
        if (ROTATED) unit = rotated(unit);
        if (row > HELD || !exists()) unit = given;
        if (row < NEW_ROWS && copied_unit() < 2 * SLICES)
            shared().heads[row][copied_unit()] = {unit.pairs[0], unit.pairs[1], unit.pairs[2], unit.pairs[3]};
    }
};
