// Householder steps on a panel, from its Gram matrix G and its top 64 rows alone.
//
// Step k reflects column x onto beta e_k, where beta^2 = G[k][k]. Row k of R is then G[k] / beta, and G loses that
// row's outer product. Below row k, the step only subtracts multiples of x from the later columns. So the top rows
// can be kept up to date, and the subtractions collected in one matrix, the mixture, for all other rows at once.
//
// G is rounded, and cancellation magnifies that. So the steps stop before the first column whose error has grown
// past a limit, and the caller goes on from a new G. The first step never cancels, so there is always progress.
//
// Each warp keeps a band of eight rows. It follows the steps of the warps above it as they are announced, takes its
// own eight, and then makes its band of the mixture. No warp waits for one below it before it has taken its steps.
#pragma once
#include "team.cuh"

DEVICE int lane() { return threadIdx.x % 32; }

// A lane has two neighbouring columns.
struct Band {
    float2 rows[BAND];

    DEVICE float entry(int row, int pair, int odd) const {
        return __shfl_sync(~0u, odd ? rows[row].y : rows[row].x, pair);
    }

    DEVICE void subtract(int row, float factor, float2 other) {
        rows[row].x -= factor * other.x;
        rows[row].y -= factor * other.y;
    }

    DEVICE void subtract_column(int pair, int odd, float2 multiples, int first_row = 0) {
#pragma unroll
        for (int row = first_row; row < BAND; ++row) subtract(row, entry(row, pair, odd), multiples);
    }
};

DEVICE float2& own_pair(float* row) { return reinterpret_cast<float2*>(row)[lane()]; }

struct Elimination {
    Shared& shared;
    const unsigned parity;  // of the announcements
    const int first;
    int end;  // the first step not to take, as far as this warp knows
    const int own_first = uniform(threadIdx.x / 32 * BAND);
    float squares[BAND];  // of the columns on this band's diagonal, before any step

    // A bit for each of this band's steps that has anything to reflect. The others are idle: tau = 0, as in LAPACK.
    // A column is zero below the diagonal if neither it nor one on its left reaches further.
    DEVICE unsigned find_reaching() const {
        const auto steps_before = [&](int k) { return (1u << min(max(k - own_first, 0), BAND)) - 1; };
        unsigned reaching = 0;
#pragma unroll
        for (int k = lane(); k < WIDTH; k += 32)
            if (k >= first) reaching |= steps_before(shared.reach[k]) & ~steps_before(k);
        return __reduce_or_sync(~0u, reaching);
    }

    // Over the steps of each announcement from `from` until `until`, as a pair of columns and which of the two.
    template <typename Body>
    DEVICE void for_announced(int from, int until, Body body) {
#pragma unroll 1
        for (int run = max(from, first) / RUN; run * RUN < min(until, end); ++run) {
            await_bytes(&shared.announcements[run], parity);
            end = min(end, uniform(shared.ends[run]));
#pragma unroll
            for (int step = 0; step < RUN; ++step) body(run * RUN / 2 + step / 2, step % 2);
        }
    }

    DEVICE void follow(Band& gram, Band& top) {
        for_announced(0, own_first, [&](int pair, int odd) {
            float* r = shared.r[2 * pair + odd];
            top.subtract_column(pair, odd, own_pair(shared.multiples[2 * pair + odd]));
#pragma unroll
            for (int row = 0; row < BAND; row += 4) {
                const float4 four = *reinterpret_cast<const float4*>(r + own_first + row);
                const float down[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
                for (int each = 0; each < 4; ++each) gram.subtract(row + each, down[each], own_pair(r));
            }
        });
    }

    // It has no branches, which would take as long as its arithmetic. A column must keep `least_share` of its square:
    // a cheap sign of what first_untrusted finds.
    DEVICE void lead(Band& gram, Band& top, unsigned reaching, float least_share) {
        float pivot = gram.entry(0, own_first / 2, 0);
#pragma unroll
        for (int step = 0; step < BAND; ++step) {
            const int k = own_first + step, pair = own_first / 2 + step / 2, odd = step % 2;
            const float alpha = top.entry(step, pair, odd);
            const bool has_work = (reaching >> step & 1) && squares[step] != 0;
            if (has_work && pivot < squares[step] * least_share) end = min(end, k);
            const bool reflects = has_work && k < end;

            const float square = reflects ? pivot : 1, root = reciprocal_root(square);
            const float2 head = top.rows[step], row = reflects ? gram.rows[step] : head;
            const float2 r = make_float2(row.x * root, row.y * root);
            const float sign = reflects ? -copysignf(1, alpha) : 1;
            const float to_reflector = reciprocal(alpha + copysignf(square * root, alpha));
            const float2 multiples =
                make_float2((reflects && 2 * lane() > k ? head.x - sign * r.x : 0) * to_reflector,
                            (reflects && 2 * lane() + 1 > k ? head.y - sign * r.y : 0) * to_reflector);
#pragma unroll
            for (int later = step + 1; later < BAND; ++later) {
                const int its_pair = own_first / 2 + later / 2;
                const float down = __shfl_sync(~0u, later % 2 ? row.y : row.x, its_pair) * root;
                // Every lane works out the next pivot, which is sooner than a shuffle could bring it.
                if (later == step + 1) pivot = gram.entry(later, its_pair, later % 2) - down * down;
                gram.subtract(later, down, r);
            }
            top.subtract_column(pair, odd, multiples, step + 1);

            own_pair(shared.r[k]) = make_float2(sign * r.x, sign * r.y);
            own_pair(shared.multiples[k]) = multiples;
            share_if(lane() == 0 && k >= first, &shared.to_reflector[k], reflects ? to_reflector : 0);
            if (step % RUN == RUN - 1) announce(k / RUN);
        }
    }

    DEVICE void announce(int run) const {
        share_if(lane() == 0, &shared.ends[run], end);
        __syncwarp();
        arrive_if(lane() == 0, &shared.announcements[run]);
    }

    DEVICE void take_steps(float least_share) {
        Band gram, top;
#pragma unroll
        for (int row = 0; row < BAND; ++row) {
            gram.rows[row] = pair_of(shared.total, lane(), own_first + row);  // it is symmetric
            top.rows[row] = own_pair(shared.top[own_first + row]);
            squares[row] = diagonal_of(shared.total, own_first + row);
        }
        const unsigned reaching = find_reaching();
        follow(gram, top);
        if (first < own_first + BAND && own_first < end) {
            lead(gram, top, reaching, least_share);
            end = uniform(end);
        } else {
#pragma unroll
            for (int step = 0; step < BAND; step += RUN) announce((own_first + step) / RUN);  // to keep the parity
        }
    }

    // Column k has become the sum over i of mixture[i][k] times column i. The squares of those terms are summed too.
    DEVICE void make_mixture() {
        Band mixture;
#pragma unroll
        for (int row = 0; row < BAND; ++row)
            mixture.rows[row] = make_float2(own_first + row == 2 * lane(), own_first + row == 2 * lane() + 1);
        for_announced(own_first, WIDTH, [&](int pair, int odd) {
            const float2 multiples = own_pair(shared.multiples[2 * pair + odd]);
            mixture.subtract_column(pair, odd, 2 * pair + odd < end ? multiples : make_float2(0, 0));
        });
        float2 terms = {};
#pragma unroll
        for (int row = 0; row < BAND; ++row) {
            const float2 entries = own_pair(shared.mixture[own_first + row]) = mixture.rows[row];
            terms.x += entries.x * entries.x * squares[row];
            terms.y += entries.y * entries.y * squares[row];
        }
        own_pair(shared.terms[own_first / BAND]) = terms;
    }

    // A column's terms, over its own square, tell how much G's rounding has grown in it.
    DEVICE int first_untrusted(float growth) const {
        int untrusted = end;
#pragma unroll
        for (int k = lane(); k < WIDTH; k += 32) {
            float terms = 0;
#pragma unroll
            for (int band = 0; band < WIDTH / BAND; ++band) terms += shared.terms[band][k];
            const float beta = shared.r[k][k];
            if (first < k && k < untrusted && shared.to_reflector[k] != 0 && terms > growth * beta * beta) untrusted = k;
        }
        return __reduce_min_sync(~0u, untrusted);
    }
};

// From shared.total (G), top and reach, makes shared.r, to_reflector and mixture. Gives the first step not taken.
DEVICE int eliminate(Team& team, int first, int limit, float growth) {
    Elimination elimination = {team.shared, team.next_parity(ANNOUNCEMENTS), first, limit};
    // On random columns, growth goes as the inverse square of the share that is kept.
    elimination.take_steps(fminf(reciprocal_root(growth / 2), 0.5f));
    fence_shared_proxy();  // the copy engine is next to write where the multiples are
    while (true) {
        elimination.make_mixture();
        __syncthreads();
        const int trusted = elimination.first_untrusted(growth);
        if (trusted == elimination.end) return trusted;
        elimination.end = trusted;
        __syncthreads();
    }
}
