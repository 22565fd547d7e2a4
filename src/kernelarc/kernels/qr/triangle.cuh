// A panel's triangle T, the inverse of diag(1 / tau) plus the strict upper triangle of V'V. Nothing divides by tau.
#pragma once
#include "reflect.cuh"

// A thread makes one row of a 16 x 16 diagonal block.
DEVICE void invert_diagonal_blocks(Shared& shared) {
    const int row = threadIdx.x, base = row / 16 * 16;
    float t[16] = {};
#pragma unroll
    for (int k = 0; k < 16; ++k) {
        t[k] = shared.tau[base + k] * (base + k == row ? 1 : -t[k]);
#pragma unroll
        for (int later = k + 1; later < 16; ++later) t[later] += t[k] * shared.overlaps[base + k][base + later];
    }
#pragma unroll
    for (int k = 0; k < 16; ++k) shared.t[row][base + k] = t[k];
}

// A warp's operand as the sum of two TF32 operands.
template <int COUNT>
struct Fragments {
    unsigned high[COUNT], low[COUNT];

    DEVICE void set(int index, float value) {
        constexpr unsigned HALF_UNIT = 1 << 12;
        high[index] = (__float_as_uint(value) + HALF_UNIT) & -(2 * HALF_UNIT);
        low[index] = __float_as_uint(value - __uint_as_float(high[index])) + HALF_UNIT;
    }
};

// to = sign left right, for square blocks. A warp makes the part of 16 x 8 with this index.
template <int SIZE>
DEVICE void multiply_blocks(float* to, const float* left, const float* right, float sign, int part) {
    const int line = threadIdx.x % 32 / 4, row = part / (SIZE / 8) * 16 + line, left_column = part % (SIZE / 8) * 8;
    float sum[4] = {};
#pragma unroll
    for (int first = 0; first < SIZE; first += 8) {
        const int k = first + quad_lane();
        Fragments<4> across;
        Fragments<2> down;
#pragma unroll
        for (int at = 0; at < 4; ++at) across.set(at, left[(row + at % 2 * 8) * PADDED + k + at / 2 * 4]);
#pragma unroll
        for (int at = 0; at < 2; ++at) down.set(at, right[(k + 4 * at) * PADDED + left_column + line]);
        float product[4] = {};
        add_small_product(product, across.low, down.high);
        add_small_product(product, across.high, down.low);
        add_small_product(product, across.high, down.high);
#pragma unroll
        for (int at = 0; at < 4; ++at) sum[at] += sign * product[at];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        float* place = to + (row + 8 * half) * PADDED + left_column + 2 * quad_lane();
        *reinterpret_cast<float2*>(place) = make_float2(sum[2 * half], sum[2 * half + 1]);
    }
}

// Joins diagonal blocks in pairs: T12 = -T11 (V1'V2) T22.
template <int SIZE>
DEVICE void join_blocks(Shared& shared) {
    constexpr int PARTS = SIZE * SIZE / (16 * 8);
    const unsigned warp = uniform(threadIdx.x / 32), pair = warp / PARTS, part = warp % PARTS;
    const unsigned first = 2 * SIZE * pair, second = first + SIZE;
    float* corner = shared.corner[SIZE * pair % (WIDTH / 2)];
    if (first < WIDTH)
        multiply_blocks<SIZE>(corner, &shared.overlaps[first][second], &shared.t[second][second], 1, part);
    __syncthreads();
    if (first < WIDTH) multiply_blocks<SIZE>(&shared.t[first][second], &shared.t[first][first], corner, -1, part);
    __syncthreads();
}

// From V'V in shared.total, to shared.triangle.
DEVICE void make_triangle(Team& team) {
    Shared& shared = team.shared;
    if (team.group == 0) {
        const Tile gram = fetch(shared.total);
#pragma unroll
        for (int index = 0; index < 32; ++index)
            shared.overlaps[row_of(index)][column_of(index)] = gram.at[index] / (REFLECTOR_SCALE * REFLECTOR_SCALE);
    } else {
#pragma unroll 1
        for (int index = group_lane(); index < WIDTH * PADDED / 4; index += 128)
            reinterpret_cast<float4*>(shared.t)[index] = make_float4(0, 0, 0, 0);
    }
    __syncthreads();
    if (threadIdx.x < WIDTH) invert_diagonal_blocks(shared);
    __syncthreads();
    join_blocks<16>(shared);
    join_blocks<32>(shared);
    if (team.group == 0) stage(split(fetch(shared.t), TRIANGLE_SCALE), shared.triangle);
    else fence_shared_proxy();  // as `stage` does: the copy engine is next to write where `t` is
    team.meet_group();
}

// After they were sent. The strips on the right can project on them while the triangle is still being made.
DEVICE void publish_tiles(const Team& team, const Panels& panels) {
    if (team.leads_group()) count_copies_out(panels.progress, 1);
    __syncwarp();
}

// With V'V in shared.total.
DEVICE void publish_triangle(Team& team, const Panels& panels, int panel) {
    if (team.rank != 0) return;
    make_triangle(team);
    if (threadIdx.x == 0) {
        copy_out(panels.triangle(panel), &team.shared.triangle, sizeof(Staged));
        count_copies_out(panels.progress, ONE_TRIANGLE);
    }
    __syncwarp();
}
