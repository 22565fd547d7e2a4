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

constexpr float ANY_TERMS = 0x1p127f;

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
    const float growth;
    const int first;
    int end;  // the first step not to take, as far as this warp knows
    const int own_first = (uniform(threadIdx.x / 32) & 7) * BAND;
    float squares[BAND];  // of the columns on this band's diagonal, before any step

    // A bit for each of this band's steps that has anything to reflect. The others are idle: tau = 0, as in LAPACK.
    // A column is zero below the diagonal if it is all zeros, or if neither it nor one on its left reaches further.
    DEVICE unsigned find_reflecting() const {
        const auto steps_before = [&](int k) { return (1u << min(max(k - own_first, 0), BAND)) - 1; };
        unsigned reaching = 0, nonzero = 0;
#pragma unroll
        for (int k = lane(); k < WIDTH; k += 32)
            if (k >= first) reaching |= steps_before(shared.reach[k]) & ~steps_before(k);
#pragma unroll
        for (int step = 0; step < BAND; ++step) nonzero |= unsigned(squares[step] != 0) << step;
        return __reduce_or_sync(~0u, reaching) & nonzero & steps_before(end);
    }

    // Over the steps of each announcement from `from` until `until`, as a pair of columns and which of the two.
    template <typename Body>
    DEVICE void for_announced(int from, int until, Body body) {
#pragma unroll 1
        for (int run = unsigned(max(from, first)) / RUN; run * RUN < min(until, end); ++run) {
            await_bytes(&shared.announcements[run], parity);
            end = min(end, shared.ends[run]);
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

    // It has no branches and few predicates, which would take as long as its arithmetic. A column must keep
    // `least_share` of its square, or the steps end there. The rest of the band is then rubbish, and is not used.
    template <bool ALL_REFLECT>
    DEVICE void lead(Band& gram, Band& top, unsigned reflecting, float least_share) {
        float pivot = gram.entry(0, own_first / 2, 0);
#pragma unroll
        for (int step = 0; step < BAND; ++step) {
            const int k = own_first + step, pair = own_first / 2 + step / 2, odd = step % 2;
            const bool reflects = ALL_REFLECT || reflecting >> step & 1;
            end = min(end, reflects & (pivot < squares[step] * least_share) ? k : WIDTH);

            const float square = reflects ? pivot : 1, root = reciprocal_root(square);
            const float2 head = top.rows[step], row = reflects ? gram.rows[step] : head;
            const float2 r = make_float2(row.x * root, row.y * root);
            const float alpha = top.entry(step, pair, odd), sign = reflects ? -copysignf(1, alpha) : 1;
            const float to_reflector = reciprocal(alpha + copysignf(square * root, alpha));
            const float2 multiples =
                make_float2((head.x - sign * r.x) * to_reflector, (head.y - sign * r.y) * to_reflector);
#pragma unroll
            for (int later = step + 1; later < BAND; ++later) {
                const int its_pair = own_first / 2 + later / 2;
                const float down = __shfl_sync(~0u, later % 2 ? r.y : r.x, its_pair);
                // Every lane works out the next pivot, which is sooner than a shuffle could bring it.
                if (later == step + 1) pivot = gram.entry(later, its_pair, later % 2) - down * down;
                gram.subtract(later, down, r);
            }
            top.subtract_column(pair, odd, multiples, step + 1);

            own_pair(shared.r[k]) = make_float2(sign * r.x, sign * r.y);
            const int reached = k < end ? 2 * lane() : -1;
            own_pair(shared.multiples[k]) = make_float2(reached > k ? multiples.x : 0, reached >= k ? multiples.y : 0);
            const Step taken = reflects ? Step{to_reflector, growth * pivot} : Step{0, ANY_TERMS};
            if (lane() == 0 && (ALL_REFLECT || k >= first)) shared.steps[k] = taken;
            if (step % RUN == RUN - 1) announce(own_first / RUN + step / RUN);
        }
    }

    DEVICE void announce(int run) const {
        if (lane() == 0) shared.ends[run] = end;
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
        const unsigned reflecting = find_reflecting();
        follow(gram, top);
        if (reflecting == (1 << BAND) - 1 && own_first < end) {
            lead<true>(gram, top, reflecting, least_share);
        } else if (first < own_first + BAND && own_first < end) {
            lead<false>(gram, top, reflecting, least_share);
        } else {
#pragma unroll
            for (int step = 0; step < BAND; step += RUN) announce(own_first / RUN + step / RUN);  // to keep the parity
        }
    }

    // Column k has become the sum over i of mixture[i][k] times column i. The squares of those terms are summed too.
    DEVICE void make_mixture() {
        Band mixture;
#pragma unroll
        for (int row = 0; row < BAND; ++row)
            mixture.rows[row] = make_float2(own_first + row == 2 * lane(), own_first + row == 2 * lane() + 1);
        for_announced(own_first, WIDTH, [&](int pair, int odd) {
            mixture.subtract_column(pair, odd, own_pair(shared.multiples[2 * pair + odd]));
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
    DEVICE int first_untrusted() const {
        int untrusted = end;
#pragma unroll
        for (int k = lane(); k < WIDTH; k += 32) {
            float terms = 0;
#pragma unroll
            for (int band = 0; band < WIDTH / BAND; ++band) terms += shared.terms[band][k];
            untrusted = min(untrusted, terms > shared.steps[k].most_terms && first < k ? k : WIDTH);
        }
        return __reduce_min_sync(~0u, untrusted);
    }
};

// From shared.total (G), top and reach, makes shared.r, steps and mixture. Gives the first step not taken.
DEVICE int eliminate(Team& team, int first, int limit, float growth) {
    Elimination elimination = {team.shared, team.next_parity(ANNOUNCEMENTS), growth, first, limit};
    // On random columns, growth goes as the inverse square of the share that is kept.
    elimination.take_steps(fminf(reciprocal_root(growth / 2), 0.5f));
    while (true) {
        elimination.make_mixture();
        __syncthreads();
        const int trusted = elimination.first_untrusted();
        if (trusted == elimination.end) return trusted;
        elimination.end = trusted;
        if (const int k = trusted + threadIdx.x / WIDTH; k < WIDTH) team.shared.multiples[k][threadIdx.x % WIDTH] = 0;
        __syncthreads();
    }
}
