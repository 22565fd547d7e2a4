// A strip: 64 whole columns of a matrix, which stay with one team from load to store.
//
// It is in registers while earlier panels are applied to it. Whatever runs once a strip then works on it in shared
// memory, in loops that are not unrolled: at 200 kB of code, warps spend 44% of their time waiting for instructions.
#pragma once
#include "team.cuh"

// Columns are scaled by powers of two until their largest entry is in [2^7, 2^8). With up to 8,192 rows, twice a
// column's norm then fits FP16, and that bounds every product's operands whatever reflections follow.
constexpr int SCALED_EXPONENT = 127 + 7, SMALLEST_EXPONENT = SCALED_EXPONENT - 126;
// These lift the low halves of reflectors and triangles clear of FP16's subnormal numbers.
constexpr float REFLECTOR_SCALE = 32, TRIANGLE_SCALE = 256;

struct Strip {
    Tile slots[SLOTS];
};

// The columns of a column-major result that belong to a strip.
struct Destination {
    float* first;
    int rows, columns;
};

DEVICE int tiles_for(int length) { return (length + WIDTH - 1) / WIDTH; }
DEVICE float power_of_two(int exponent) { return __int_as_float((127 + exponent) << 23); }
DEVICE unsigned exponent_byte(float magnitude) { return __float_as_uint(magnitude) >> 23; }

DEVICE void find_largest(const Tile& tile, float (&largest)[2]) {
#pragma unroll
    for (int index = 0; index < 32; ++index)
        largest[side_of(index)] = fmaxf(largest[side_of(index)], fabsf(tile.at[index]));
}

// Columns past the last repeat it, until equilibrate makes them zero.
DEVICE void load(const Team& team, Strip& strip, const float* first, int rows, int columns, int row_stride,
                 long long column_stride) {
    const int top = team.tile_in(0) * WIDTH + row_of(0), left = rows - top, row_bytes = row_stride * sizeof(float);
    const char* lines[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
        const float* line = first + (long long)top * row_stride + min(own_column(side), columns - 1) * column_stride;
        lines[side] = reinterpret_cast<const char*>(line);
    }
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
#pragma unroll
        for (int index = 0; index < 32; ++index) {
            const int row = slot * GROUPS * WIDTH + index / 4 * 8 + index % 2;
            strip.slots[slot].at[index] = load_if(row < left, lines[side_of(index)], row, row_bytes);
        }
    }
}

DEVICE int swizzled(int row, int quad) { return quad ^ (row & 6); }

// The same in two halves, through the slots, where rows are contiguous and start on 16 bytes.
DEVICE void request_rows(const Team& team, const float* first, int rows, int columns, int row_stride) {
    const int quad = group_lane() % 16, own_row = group_lane() / 16;
    const int held_rows = 4 * quad < columns ? rows - own_row : 0, row_bytes = row_stride * sizeof(float);
    const char* line = reinterpret_cast<const char*>(first + (long long)own_row * row_stride + 4 * quad);
    team.for_tiles(0, SLOTS * GROUPS, [&](int slot, int index) {
        const char* from = line + (long long)(index * WIDTH) * row_bytes;
#pragma unroll
        for (int row = 0; row < WIDTH; row += 8) {
            float4* to = &team.own(slot).rows[row + own_row][swizzled(own_row, quad)];
            copy_quad_if(row < held_rows - index * WIDTH, to, from + (long long)row * row_bytes);
        }
    });
}

DEVICE void receive_rows(const Team& team, Strip& strip) {
    await_quads();
    team.meet_group();
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
#pragma unroll
        for (int index = 0; index < 32; ++index) {
            const int quad = swizzled(row_of(0), column_of(index) / 4);
            strip.slots[slot].at[index] = (&team.own(slot).rows[row_of(index)][quad].x)[column_of(index) % 4];
        }
    }
    fence_shared_proxy();
    team.meet_group();
}

// Gives the factors that undo the scaling.
DEVICE void equilibrate(Team& team, Strip& strip, int columns, float (&unscale)[2]) {
    float largest[2] = {}, factors[2];
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) find_largest(strip.slots[slot], largest);
    const unsigned bytes = team.largest_bytes(exponent_byte(largest[0]) | exponent_byte(largest[1]) << 8);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
        const int shift = SCALED_EXPONENT - max(int(bytes >> 8 * side & 255), SMALLEST_EXPONENT);
        factors[side] = own_column(side) < columns ? power_of_two(shift) : 0, unscale[side] = power_of_two(-shift);
    }
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) scale_columns(strip.slots[slot], factors);
}

DEVICE void park(const Team& team, const Strip& strip, int first_tile) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot)
        if (team.tile_in(slot) >= first_tile) park(strip.slots[slot], team.own(slot).parked);
}

DEVICE void store(const Tile& tile, const Destination& to, int tile_index, bool lower_only = false) {
    const int left = to.rows - tile_index * WIDTH - row_of(0);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
        if (own_column(side) >= to.columns) continue;
        float* line = to.first + (long long)own_column(side) * to.rows + tile_index * WIDTH + row_of(0);
        const float* values = tile.at + 2 * side;
        if (left > 56 && to.rows % 2 == 0 && !lower_only) {
#pragma unroll
            for (int eighth = 0; eighth < 8; ++eighth)
                __stcs(reinterpret_cast<float2*>(line + 8 * eighth),
                       make_float2(values[4 * eighth], values[4 * eighth + 1]));
        } else {
            const int above = lower_only ? own_column(side) - row_of(0) : -1;
#pragma unroll
            for (int index = 0; index < 16; ++index) {
                const int row = index / 2 * 8 + index % 2;
                store_if(above < row && row < left, line + row, values[index / 2 * 4 + index % 2]);
            }
        }
    }
}

// By the group that holds the tile of this index.
DEVICE void store(const Team& team, const Strip& strip, const Destination& to, int index, const float (&unscale)[2]) {
    if (index % GROUPS != team.tile_in(0)) return;
    Tile tile = {};
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
        if (team.tile_in(slot) != index) continue;
        tile = strip.slots[slot];
        scale_columns(tile, unscale);
        pin(tile.at[0]);  // keeps the branch
    }
    store(tile, to, index);
}
