// Householder steps on a panel, from its Gram matrix G and its top 64 rows alone.
//
// Step k reflects column x onto beta e_k, where beta^2 = G[k][k]. Row k of R is then G[k] / beta, and G loses that
// row's outer product. Below row k, the step only subtracts multiples of x from the later columns. So the top rows
// can be kept up to date, and the subtractions collected in one matrix, the mixture, for all other rows at once.
//
// G is rounded, and cancellation magnifies that. So the steps stop before the first column whose error has grown
// past a limit, and the caller goes on from a new G. The first step never cancels, so there is always progress.
#pragma once
#include "team.cuh"

// One group keeps G. The other keeps the top rows, and each row that it finishes makes room for one of the mixture.
enum class Role { GRAM, TOP };

// The steps to take, and a bit for each that reflects. The others are idle: tau = 0, as in LAPACK.
struct Round {
    int first, limit;
    unsigned long long reflecting;
    float least_share;  // of its square that a column must keep: a cheap sign of what check_growth finds
};

struct Reflection {
    float over_beta, to_reflector;

    DEVICE Reflection(float pivot, float alpha)
        : over_beta(-copysignf(reciprocal_root(pivot), alpha)), to_reflector(reciprocal(alpha - pivot * over_beta)) {}
};

DEVICE unsigned long long bits_below(int count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }

// A column is zero below the diagonal if it is all zeros, or if neither it nor one on its left reaches further.
DEVICE unsigned long long find_reflecting(const Shared& shared, int first) {
    unsigned long long reached = 0, nonzero = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int k = 32 * half + threadIdx.x % 32;
        if (k >= first) reached |= bits_below(shared.reach[k]) & ~bits_below(k);
        nonzero |= (unsigned long long)(shared.squares[k] != 0) << k;
    }
    const auto any = [](unsigned long long bits) {
        const unsigned long long low = __reduce_or_sync(~0u, unsigned(bits));
        const unsigned long long high = __reduce_or_sync(~0u, unsigned(bits >> 32));
        return low | high << 32;
    };
    return any(reached) & any(nonzero);
}

// A tile's registers, turned so that step k always finds its row and column in the same ones. Every eight steps the
// rows move up by eight, and the two columns change sides. Eight turns restore the order.
struct Turning {
    float at[2][16];
    int columns[2] = {own_column(0), own_column(1)}, first_row = 0;

    DEVICE explicit Turning(const Tile& tile) {
#pragma unroll
        for (int index = 0; index < 32; ++index) at[side_of(index)][index / 4 * 2 + index % 2] = tile.at[index];
    }

    DEVICE Tile tile() const {
        Tile tile;
#pragma unroll
        for (int index = 0; index < 32; ++index) tile.at[index] = at[side_of(index)][index / 4 * 2 + index % 2];
        return tile;
    }

    DEVICE void turn() {
        const Turning before = *this;
#pragma unroll
        for (int index = 0; index < 32; ++index)
            at[index / 16][index % 16] = before.at[1 - index / 16][(index + 2) % 16];
        columns[0] = before.columns[1], columns[1] = before.columns[0], first_row += 8;
    }

    // Rows in shared memory are turned likewise.
    DEVICE int place(int side) const { return (columns[side] - first_row) & (WIDTH - 1); }
};

DEVICE float r_entry(const Shared& shared, int row, int column) {
    return shared.r[row][(column - (row & ~7)) & (WIDTH - 1)];
}

// The two halves of a step, which give its pivot. They have no branches, which would take as long as their arithmetic.

DEVICE float downdate_gram(Shared& shared, Turning& gram, int pair, int odd, bool reflects) {
    float* row = shared.r[gram.first_row + 2 * pair + odd];
    if (reflects && quad_lane() == pair) row[gram.place(0)] = gram.at[0][odd], row[gram.place(1)] = gram.at[1][odd];
    named_barrier(3, THREADS);
    const float pivot = row[2 * pair + odd], weight = reflects ? reciprocal(pivot) : 1;
    const float across[2] = {row[gram.place(0)] * weight, row[gram.place(1)] * weight};
#pragma unroll
    for (int eighth = 0; eighth < 8; ++eighth) {
        const float2 down = *reinterpret_cast<const float2*>(row + row_of(4 * eighth));
#pragma unroll
        for (int side = 0; side < 2; ++side)
            gram.at[side][2 * eighth] -= down.x * across[side], gram.at[side][2 * eighth + 1] -= down.y * across[side];
    }
    return pivot;
}

// Changes no earlier row unless the step is `wanted` and its pivot is at least `least`.
DEVICE float reflect_top(Shared& shared, Turning& top, int pair, int odd, bool reflects, bool wanted, float least) {
    const int k = top.first_row + 2 * pair + odd;
    float *row = shared.top_row[odd], *to = reflects ? row : shared.r[k];
    float4* column = &shared.top_column[odd][quad_lane()];
    const bool holds_row = quad_lane() == pair, holds_column = top.columns[0] == k;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
        share_if(holds_row, to + top.place(side), top.at[side][odd]);
        top.at[side][odd] = holds_row ? side == 0 && holds_column : top.at[side][odd];
    }
    if (holds_column) {
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) {
            const float* four = top.at[0] + 4 * quarter;
            column[4 * quarter] = make_float4(four[0], four[1], four[2], four[3]);
        }
    }
    named_barrier(3, THREADS);
    const float pivot = shared.r[k][2 * pair + odd], alpha = row[2 * pair + odd];
    const Reflection reflection(pivot, alpha);
    float multiples[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
        float multiple =
            (row[top.place(side)] - shared.r[k][top.place(side)] * reflection.over_beta) * reflection.to_reflector;
        pin(multiple);  // or its loads would wait for the test
        multiples[side] = wanted && top.columns[side] > k && !(pivot < least) ? multiple : 0;
    }
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
        const float4 four = column[4 * quarter];
        const float down[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int index = 0; index < 8; ++index)
            top.at[index / 4][4 * quarter + index % 4] -= down[index % 4] * multiples[index / 4];
    }
    if (group_lane() == 0) shared.alphas[k] = alpha;
    return pivot;
}

// Gives the first step not taken. Steps go in pairs, so one more may pass at either end, and has no effect.
template <Role ROLE>
DEVICE int take_steps(Shared& shared, Tile& tile, const Round& round) {
    Turning own(tile);
    int end = round.limit;
#pragma unroll 1
    for (; own.first_row < WIDTH; own.turn()) {
        const unsigned reflecting = round.reflecting >> own.first_row;
#pragma unroll 4
        for (int pair = 0; pair < 4; ++pair) {
            const int even = own.first_row + 2 * pair;
            if (even + 1 < round.first || even >= end) continue;
            const float2 squares = *reinterpret_cast<const float2*>(shared.squares + even);
#pragma unroll
            for (int odd = 0; odd < 2; ++odd) {
                const bool reflects = reflecting >> (2 * pair + odd) & 1, wanted = reflects && even + odd < end;
                const float least = (odd ? squares.y : squares.x) * round.least_share;
                const float pivot = ROLE == Role::GRAM ? downdate_gram(shared, own, pair, odd, reflects)
                                                       : reflect_top(shared, own, pair, odd, reflects, wanted, least);
                if (wanted && pivot < least) end = even + odd;
            }
        }
    }
    tile = own.tile();
    return end;
}

// Parks the mixture and the steps' numbers. Column k has become the sum over i of mixture[i][k] times column i, so
// the squares of those terms, over its own square, tell how much G's rounding has grown in it.
DEVICE void check_growth(Team& team, Tile& top, const Round& round, float growth) {
    Shared& shared = team.shared;
    float terms[2] = {};
#pragma unroll
    for (int index = 0; index < 32; ++index) {
        if (row_of(index) >= min(column_of(index), round.limit)) top.at[index] = row_of(index) == column_of(index);
        terms[side_of(index)] += top.at[index] * top.at[index] * shared.squares[row_of(index)];
    }
    park(top, shared.mixture);
    team.meet_group();
    sum_over_quad(terms);
    const int side = quad_lane() % 2, k = own_column(side);
    int trusted = round.limit;
    if (quad_lane() < 2 && round.first <= k && k < round.limit) {
        const bool reflects = round.reflecting >> k & 1;
        const float pivot = r_entry(shared, k, k), alpha = shared.alphas[k];
        const Reflection reflection(pivot, alpha);
        shared.steps[k] = reflects ? Step{reflection.over_beta, reflection.to_reflector} : Step{1, 0};
        if (reflects && k > round.first && (side ? terms[1] : terms[0]) > growth * pivot) trusted = k;
    }
    trusted = __reduce_min_sync(~0u, trusted);
    if (group_lane() % 32 == 0) shared.trusted[group_lane() / 32] = trusted;
}

// From shared.total (G), top and reach, makes shared.r, steps and mixture. Gives the first step not taken.
DEVICE int eliminate(Team& team, int first, int limit, float growth) {
    Shared& shared = team.shared;
    if (threadIdx.x < WIDTH) shared.squares[threadIdx.x] = diagonal_of(shared.total, threadIdx.x);
    __syncthreads();
    // On random columns, growth goes as the inverse square of the share that is kept.
    Round round = {first, limit, find_reflecting(shared, first), fminf(reciprocal_root(growth / 2), 0.5f)};
    while (true) {
        Tile own = fetch(team.group ? shared.top : shared.total);
        if (team.group == 0) {
            round.limit = take_steps<Role::GRAM>(shared, own, round);
            team.meet_group();  // see for_tiles_meeting
        } else {
            round.limit = take_steps<Role::TOP>(shared, own, round);
            check_growth(team, own, round, growth);
        }
        __syncthreads();
        const int trusted = min(min(shared.trusted[0], shared.trusted[1]), min(shared.trusted[2], shared.trusted[3]));
        if (trusted == round.limit) return trusted;
        round.limit = trusted;
    }
}
