// Householder steps on a panel, from its Gram matrix G and its top 64 rows alone.
//
// Step k reflects column x onto beta e_k, where beta^2 = G[k][k]. Row k of R is then G[k] / beta, and G loses that
// row's outer product. Below row k, the step only subtracts multiples of x from the later columns. So the top rows
// can be kept up to date, and the subtractions collected in one matrix, the mixture, for all other rows at once.
//
// G is rounded, and cancellation magnifies that. So the steps stop before the first column whose error has grown
// past a limit, and the caller goes on from a new G. The first step never cancels, so there is always progress.
//
// The warps take bands of four rows in turn. A warp follows the steps of the bands above as they are announced, and
// then takes its band's own four. So no step needs a barrier, and only the next band's warp is in a hurry.
#pragma once
#include "team.cuh"

constexpr int WARPS = THREADS / 32;
constexpr float IDLE_PIVOT = 0x1p100f;  // so large that an idle step is always trusted

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE float2& own_pair(float* row) { return reinterpret_cast<float2*>(row)[lane()]; }

DEVICE void subtract(float2& from, float factor, float2 other) {
    from.x -= factor * other.x;
    from.y -= factor * other.y;
}

// A step on rows of which each lane has two neighbouring columns.
template <int ROWS>
DEVICE void subtract_column(float2 (&rows)[ROWS], int band, int step, float2 multiples) {
#pragma unroll
    for (float2& row : rows)
        subtract(row, __shfl_sync(~0u, step % 2 ? row.y : row.x, band * BAND / 2 + step / 2), multiples);
}

// A band's row: its four columns on the diagonal, of which every lane has a copy, and then the lane's own two.
struct Row {
    float at[BAND + 2];

    DEVICE void read(const float* corner, float2 own = {}) {
        const float4 four = *reinterpret_cast<const float4*>(corner);
        *this = {four.x, four.y, four.z, four.w, own.x, own.y};
    }

    DEVICE float2 own() const { return make_float2(at[BAND], at[BAND + 1]); }
};

// Through the band's rows of `scratch`.
DEVICE void share_corner(Square& scratch, int band, const float2 (&own)[BAND], Row (&rows)[BAND]) {
#pragma unroll
    for (int row = 0; row < BAND; ++row) own_pair(scratch[band * BAND + row]) = own[row];
    __syncwarp();
#pragma unroll
    for (int row = 0; row < BAND; ++row) rows[row].read(&scratch[band * BAND + row][band * BAND], own[row]);
}

struct Elimination {
    Shared& shared;
    const unsigned parity;  // of the announcements
    const float growth;
    const int first;
    int end;  // the first step not to take, as far as this warp knows
    // On random columns, growth goes as the inverse square of the share of its square that a column keeps.
    const float least_share = fminf(reciprocal_root(growth / 2), 0.5f);

    // A bit for each of a band's steps that reflects. The others are idle: tau = 0, as in LAPACK. A column is zero
    // below the diagonal if it is all zeros, or if neither it nor one on its left reaches further.
    DEVICE unsigned find_reflecting(int band, const Row& squares) const {
        const auto steps_before = [&](int k) { return (1u << min(max(k - band * BAND, 0), BAND)) - 1; };
        unsigned reaching = 0, nonzero = 0;
#pragma unroll
        for (int k = lane(); k < WIDTH; k += 32)
            reaching |= steps_before(shared.reach[k]) & ~steps_before(k < first ? WIDTH : k);
#pragma unroll
        for (int step = 0; step < BAND; ++step) nonzero |= unsigned(squares.at[step] != 0) << step;
        return __reduce_or_sync(~0u, reaching) & nonzero & steps_before(end);
    }

    template <typename Body>
    DEVICE void follow(int band, Body take_step) {
        await_bytes(&shared.arrivals[ANNOUNCEMENTS + band], parity);
        end = min(end, shared.ends[band]);
#pragma unroll
        for (int step = 0; step < BAND; ++step) take_step(band, step, band * BAND + step);
    }

    // It has no shuffles and no branches, which would take as long as its arithmetic. A column must keep a share of its
    // square, or the steps end there. The rest of the band is then rubbish, and is not used.
    template <bool ALL_REFLECT>
    DEVICE void lead(int band, Row (&gram)[BAND], Row (&top)[BAND], const Row& squares, unsigned reflecting) {
        // Only its sign counts. One that all lanes shared would go to the warp's common registers, which are slower.
        float least_margin = band * BAND < end ? lane() : -1;
        __syncwarp();  // all lanes have read the rows that this writes
        Step taken[BAND];
        int trusted = band * BAND;
#pragma unroll
        for (int step = 0; step < BAND; ++step) {
            const int k = band * BAND + step;
            const bool reflects = ALL_REFLECT || reflecting >> step & 1;
            const float pivot = gram[step].at[step], alpha = top[step].at[step];
            const float root = reciprocal_root(pivot), over_beta = -copysignf(root, alpha);
            const float to_reflector = reflects ? reciprocal(alpha - pivot * over_beta) : 0;
            Row r, multiples;
#pragma unroll
            for (int each = step + 1; each < BAND + 2; ++each) {
                r.at[each] = reflects ? gram[step].at[each] * over_beta : top[step].at[each];
                multiples.at[each] = (top[step].at[each] - r.at[each]) * to_reflector;
#pragma unroll
                for (int later = step + 1; later < BAND; ++later) {
                    if (each >= later) gram[later].at[each] -= r.at[later] * r.at[each];
                    top[later].at[each] -= top[later].at[step] * multiples.at[each];
                }
            }

            if (reflects) least_margin = fminf(least_margin, pivot - squares.at[step] * least_share);
            unsigned has_ended = __float_as_int(least_margin) >> 31;
            pin(has_ended);  // as bits: a predicate is slower
            trusted += 1 + has_ended;
            const int column = 2 * lane() | has_ended;
            own_pair(shared.r[k]) = r.own();
            own_pair(shared.multiples[k]) =
                make_float2(column > k ? multiples.own().x : 0, column >= k ? multiples.own().y : 0);
            taken[step] = {to_reflector, reflects ? pivot : IDLE_PIVOT};
        }
        announce(band, min(end, least_margin < 0 ? trusted : WIDTH));
#pragma unroll
        for (int step = 0; step < BAND; ++step) {
            const int k = band * BAND + step;
            if (lane() == 0 && (ALL_REFLECT || k >= first)) shared.steps[k] = taken[step];
        }
    }

    DEVICE void announce(int band, int known_end) const {
        if (lane() == 0) shared.ends[band] = known_end;
        arrive(&shared.arrivals[ANNOUNCEMENTS + band]);  // every lane: racecheck does not let one speak for its warp
    }

    DEVICE void take_steps(int band) {
        const int own_first = band * BAND;
        float2 gram[BAND], top[BAND];
        Row squares;
#pragma unroll
        for (int row = 0; row < BAND; ++row) {
            gram[row] = (&pair_of(shared.total, lane(), own_first))[NEXT_COLUMN * row];  // it is symmetric
            top[row] = own_pair(shared.top[own_first + row]);
            squares.at[row] = __shfl_sync(~0u, row % 2 ? gram[row].y : gram[row].x, band * BAND / 2 + row / 2);
        }
        const unsigned reflecting = find_reflecting(band, squares);
        const auto take_step = [&](int above, int step, int k) {
            subtract_column(top, above, step, own_pair(shared.multiples[k]));
            Row down;
            down.read(&shared.r[k][own_first]);
#pragma unroll
            for (int row = 0; row < BAND; ++row) subtract(gram[row], down.at[row], own_pair(shared.r[k]));
        };

#pragma unroll 1
        for (int above = first / BAND; above < band && above * BAND < end; ++above) follow(above, take_step);
        if (own_first >= end || own_first + BAND <= first) {
            announce(band, end);  // to keep its parity
            return;
        }
        Row gram_rows[BAND], top_rows[BAND];
        share_corner(shared.r, band, gram, gram_rows);
        share_corner(shared.top, band, top, top_rows);
        if (reflecting == (1 << BAND) - 1) lead<true>(band, gram_rows, top_rows, squares, reflecting);
        else lead<false>(band, gram_rows, top_rows, squares, reflecting);
    }

    // Column k has become the sum over i of mixture[i][k] times column i. The squares of those terms are summed too.
    DEVICE void make_mixture(int warp) {
        constexpr int ROWS = WIDTH / WARPS;
        const int own_first = warp * ROWS;
        float2 rows[ROWS], terms = {};
        const float own_square = diagonal_of(shared.total, own_first + lane() % ROWS);
#pragma unroll
        for (int row = 0; row < ROWS; ++row)
            rows[row] = make_float2(own_first + row == 2 * lane(), own_first + row == 2 * lane() + 1);
        const auto take_step = [&](int band, int step, int k) {
            subtract_column(rows, band, step, own_pair(shared.multiples[k]));
        };
#pragma unroll 1
        for (int band = max(own_first, first) / BAND; band * BAND < end; ++band) follow(band, take_step);
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
            const float square = __shfl_sync(~0u, own_square, row);
            own_pair(shared.mixture[own_first + row]) = rows[row];
            terms.x += rows[row].x * rows[row].x * square;
            terms.y += rows[row].y * rows[row].y * square;
        }
        own_pair(shared.terms[warp]) = terms;
    }

    // A column's terms, over its own square, tell how much G's rounding has grown in it.
    DEVICE int first_untrusted() const {
        int untrusted = end;
#pragma unroll
        for (int k = lane(); k < WIDTH; k += 32) {
            float terms = 0;
#pragma unroll
            for (int warp = 0; warp < WARPS; ++warp) terms += shared.terms[warp][k];
            untrusted = min(untrusted, terms > growth * shared.steps[k].pivot && first < k ? k : WIDTH);
        }
        return __reduce_min_sync(~0u, untrusted);
    }
};

// From shared.total (G), top and reach, makes shared.r, steps and mixture. Gives the first step not taken.
DEVICE int eliminate(Team& team, int first, int limit, float growth) {
    Elimination elimination = {team.shared, team.next_parity(ANNOUNCEMENTS), growth, first, limit};
    const int warp = uniform(threadIdx.x / 32);
#pragma unroll 1
    for (int band = warp; band < WIDTH / BAND; band += WARPS) elimination.take_steps(band);
    while (true) {
        elimination.make_mixture(warp);
        __syncthreads();
        const int trusted = elimination.first_untrusted();
        if (trusted == elimination.end) return trusted;
        elimination.end = trusted;  // and the steps that share its band must subtract nothing
        if (const int k = trusted + threadIdx.x / WIDTH; k < WIDTH) team.shared.multiples[k][threadIdx.x % WIDTH] = 0;
        __syncthreads();
    }
}
