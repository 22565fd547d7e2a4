// A 64 x 64 tile in the registers of one warpgroup, and its products on the tensor cores.
//
// The accumulator holds the tile transposed, so that a thread has two columns and 16 rows of each. A product's
// result is then the left operand of the next product with no shuffle between.
#pragma once
#include "hardware.cuh"

constexpr int WIDTH = 64;
constexpr int PADDED = WIDTH + 4;  // a row length that spreads rows over the banks

struct Tile {
    float at[32];
};

// A tile as the sum of two FP16 tiles: 22 bits.
struct Halves {
    unsigned high[16], low[16];
};

// The same in memory: a 128-byte line for each column, swizzled.
struct Staged {
    unsigned high[WIDTH * WIDTH / 2], low[WIDTH * WIDTH / 2];
};

// A tile in shared memory, in the order of the registers.
struct Parked {
    float4 quads[8][128];
};

// And row by row.
using Square = float[WIDTH][PADDED];

DEVICE int group_lane() { return threadIdx.x % 128; }
DEVICE int quad_lane() { return threadIdx.x % 4; }
DEVICE constexpr int side_of(int index) { return index / 2 % 2; }
DEVICE int own_column(int side) { return group_lane() / 32 * 16 + group_lane() % 32 / 4 + 8 * side; }
DEVICE int column_of(int index) { return own_column(side_of(index)); }
DEVICE int row_of(int index) { return index / 4 * 8 + index % 2 + 2 * quad_lane(); }

DEVICE float4 quad_of(const Tile& tile, int quad) {
    return make_float4(tile.at[4 * quad], tile.at[4 * quad + 1], tile.at[4 * quad + 2], tile.at[4 * quad + 3]);
}

DEVICE void park(const Tile& tile, Parked& parked) {
#pragma unroll
    for (int quad = 0; quad < 8; ++quad) parked.quads[quad][group_lane()] = quad_of(tile, quad);
}

DEVICE Tile fetch(const Parked& parked) {
    Tile tile;
#pragma unroll
    for (int quad = 0; quad < 8; ++quad) {
        const float4 four = parked.quads[quad][group_lane()];
        tile.at[4 * quad] = four.x, tile.at[4 * quad + 1] = four.y;
        tile.at[4 * quad + 2] = four.z, tile.at[4 * quad + 3] = four.w;
    }
    return tile;
}

DEVICE void park(const Tile& tile, Square& square) {
#pragma unroll
    for (int index = 0; index < 32; ++index) square[row_of(index)][column_of(index)] = tile.at[index];
}

DEVICE Tile fetch(const Square& square) {
    Tile tile;
#pragma unroll
    for (int index = 0; index < 32; ++index) tile.at[index] = square[row_of(index)][column_of(index)];
    return tile;
}

// Rows 2 `pair` and the next, of one column. Within eight columns, the next one's are this many pairs further on.
constexpr int NEXT_COLUMN = 8;

DEVICE const float2& pair_of(const Parked& parked, unsigned pair, unsigned column) {
    const float4* four = &parked.quads[pair / 4][column / 16 * 32 + column % 8 * 4 + pair % 4];
    return reinterpret_cast<const float2*>(four)[column / 8 % 2];
}

DEVICE float diagonal_of(const Parked& parked, unsigned k) { return (&pair_of(parked, k / 2, k).x)[k % 2]; }

DEVICE void scale_columns(Tile& tile, const float (&factors)[2]) {
#pragma unroll
    for (int index = 0; index < 32; ++index) tile.at[index] *= factors[side_of(index)];
}

DEVICE void sum_over_quad(float (&sides)[2]) {
#pragma unroll
    for (int flip = 1; flip < 4; flip *= 2)
        sides[0] += __shfl_xor_sync(~0u, sides[0], flip), sides[1] += __shfl_xor_sync(~0u, sides[1], flip);
}

DEVICE void split(float first, float second, unsigned& high, unsigned& low) {
    const float2 rounded = from_halves(high = to_halves(first, second));
    low = to_halves(first - rounded.x, second - rounded.y);
}

DEVICE Halves split(const Tile& tile, float factor = 1) {
    Halves halves;
#pragma unroll
    for (int pair = 0; pair < 16; ++pair)
        split(tile.at[2 * pair] * factor, tile.at[2 * pair + 1] * factor, halves.high[pair], halves.low[pair]);
    return halves;
}

// The same, by whoever parks a quad rather than by all who fetch it. Each quad then holds the bits of four pairs.
DEVICE float4 split(float4 quad, float factor) {
    unsigned high[2], low[2];
    split(quad.x * factor, quad.y * factor, high[0], low[0]);
    split(quad.z * factor, quad.w * factor, high[1], low[1]);
    return make_float4(__uint_as_float(high[0]), __uint_as_float(high[1]), __uint_as_float(low[0]),
                       __uint_as_float(low[1]));
}

DEVICE Halves fetch_halves(const Parked& parked) {
    const Tile bits = fetch(parked);
    Halves halves;
#pragma unroll
    for (int pair = 0; pair < 16; ++pair) {
        halves.high[pair] = __float_as_uint(bits.at[pair / 2 * 4 + pair % 2]);
        halves.low[pair] = __float_as_uint(bits.at[pair / 2 * 4 + pair % 2 + 2]);
    }
    return halves;
}

// The warpgroup must meet at a barrier before anything reads it.
DEVICE void stage(const Halves& halves, Staged& staged) {
#pragma unroll
    for (int pair = 0; pair < 16; ++pair) {
        const int column = own_column(pair % 2), word = column * 32 + (pair / 2 ^ column % 8) * 4 + quad_lane();
        staged.high[word] = halves.high[pair];
        staged.low[word] = halves.low[pair];
    }
    fence_shared_proxy();
}

enum class Form { PLAIN, TRANSPOSED };

// sum += left right, or left' right. The tensor cores cut every term to the precision of the sum so far, towards
// zero, so the small terms go first. With 11 BITS, the low halves are left out.
template <Form LEFT, int BITS = 22>
DEVICE void multiply_add(Tile& sum, const Staged& left, Halves& right) {
    constexpr bool ACROSS_LINES = LEFT == Form::PLAIN;
    constexpr int STEP = (ACROSS_LINES ? 16 * 128 : 16 * 2) / 16;
    const unsigned high = operand_address(left.high), low = high + sizeof(left.high) / 16;
#pragma unroll
    for (int index = 0; index < 16; ++index) {
        pin(right.high[index]);
        if constexpr (BITS > 11) pin(right.low[index]);
    }
#pragma unroll
    for (int index = 0; index < 32; ++index) pin(sum.at[index]);
    begin_products();
#pragma unroll
    for (int step = 0; step < 4 && BITS > 11; ++step) {
        add_product<ACROSS_LINES>(sum.at, right.low + 4 * step, high + step * STEP);
        add_product<ACROSS_LINES>(sum.at, right.high + 4 * step, low + step * STEP);
    }
#pragma unroll
    for (int step = 0; step < 4; ++step) add_product<ACROSS_LINES>(sum.at, right.high + 4 * step, high + step * STEP);
    finish_products();
#pragma unroll
    for (int index = 0; index < 32; ++index) pin(sum.at[index]);
}
