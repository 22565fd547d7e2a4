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

// to = sign left right, for square blocks. A thread makes SIZE / 8 neighbours in one row.
template <int SIZE>
DEVICE void multiply_blocks(float* to, const float* left, const float* right, float sign) {
    constexpr int EACH = SIZE / 8;
    struct alignas(4 * EACH) Run {
        float at[EACH];
    };
    const int row = threadIdx.x / 8 % SIZE, column = threadIdx.x % 8 * EACH;
    Run sum = {};
#pragma unroll 2
    for (int k = 0; k < SIZE; k += 4) {
        const float4 four = *reinterpret_cast<const float4*>(left + row * PADDED + k);
        const float across[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int step = 0; step < 4; ++step) {
            const Run run = *reinterpret_cast<const Run*>(right + (k + step) * PADDED + column);
#pragma unroll
            for (int each = 0; each < EACH; ++each) sum.at[each] += sign * across[step] * run.at[each];
        }
    }
    *reinterpret_cast<Run*>(to + row * PADDED + column) = sum;
}

// Joins diagonal blocks in pairs: T12 = -T11 (V1'V2) T22.
template <int SIZE>
DEVICE void join_blocks(Shared& shared) {
    const int pair = threadIdx.x / (8 * SIZE), first = 2 * SIZE * pair, second = first + SIZE;
    float* corner = shared.corner[SIZE * pair];
    multiply_blocks<SIZE>(corner, &shared.overlaps[first][second], &shared.t[second][second], 1);
    __syncthreads();
    multiply_blocks<SIZE>(&shared.t[first][second], &shared.t[first][first], corner, -1);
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
    if (team.group == 0) {
        stage(split(fetch(shared.t), TRIANGLE_SCALE), shared.triangle);
    }
    team.meet_group();
}

// The strips on the right can project on a panel's tiles while its triangle is still being made.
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
