// Rows that the tensor cores may have got wrong, computed again one key at a time.
//
// A tile multiplies the values of later keys by zero, which does not hide a NaN. And it cannot cancel a huge score
// against its peak exactly. So a warp marks such a row in `lse`, with a NaN of its own, and returns to it at the end.
#pragma once
#include "paged_batch.cuh"

constexpr int COLUMNS_A_LANE = (SIZE + 31) / 32;
constexpr float LARGEST_LEVEL = 1 << 20;  // beyond it, the rounding of a row's level shows in the weights

DEVICE unsigned own_mark() { return 0x7fc00001 + blockIdx.x * 32 + threadIdx.x / 32; }

DEVICE float number_at(const uint4* row, int column, int columns = SIZE) {
    return column < columns ? first_of(reinterpret_cast<const unsigned short*>(row)[column]) : 0;
}

// By a whole warp.
DEVICE void attend_alone(const Arguments& given, int query, int head) {
    const int lane = threadIdx.x % 32;
    Span span = {};
    for (int request = 0; !(span.first <= query && query < span.end); ++request) {
        if (request == given.requests) return;
        span = span_of(given, request);
    }
    const uint4* q = given.q.start + given.q.of_query(query, head);
    float peak = LOWEST, total = 0, sums[COLUMNS_A_LANE] = {};
    _Pragma("unroll 1") for (int key = 0; key < span.keys - span.hidden_from(query); ++key) {
        const Integer listed = listed_page(given, span.first_page + key / PAGE);
        const uint4* k = given.k.start + given.k.of_key(page_at(given, listed), key, head / GROUP);
        const uint4* v = given.v.start + given.v.of_key(page_at(given, listed), key, head / GROUP);
        float score = is_page(given, listed) ? 0 : NOT_A_NUMBER;
        UNROLL for (int i = 0; i < COLUMNS_A_LANE; ++i)
            score += number_at(q, lane + 32 * i) * number_at(k, lane + 32 * i);
        UNROLL for (int column = 0; column < ROTARY; column += 32) {
            const uint4* q_rotary = given.q_rotary.start + given.q_rotary.of_query(query, head);
            const uint4* k_rotary = given.k_rotary.start + given.k_rotary.of_key(page_at(given, listed), key, 0);
            score += number_at(q_rotary, column + lane, ROTARY) * number_at(k_rotary, column + lane, ROTARY);
        }
        UNROLL for (int other = 1; other < 32; other *= 2) score += __shfl_xor_sync(WARP, score, other);
        score = __fmul_rn(score, given.scale);
        const float last_peak = peak;
        peak = fmaxf(peak, score);
        const float kept = power_of_two(last_peak - peak), weight = power_of_two(score - peak);
        total = total * kept + weight;
        UNROLL for (int i = 0; i < COLUMNS_A_LANE; ++i) sums[i] = sums[i] * kept + weight * number_at(v, lane + 32 * i);
    }
    const size_t place = size_t(query) * HEADS + head;
    unsigned short* out = reinterpret_cast<unsigned short*>(given.out + place * UNITS);
    UNROLL for (int i = 0; i < COLUMNS_A_LANE; ++i)
        if (lane + 32 * i < SIZE) out[lane + 32 * i] = rounded(__fdividef(sums[i], total), 0);
    if (lane == 0) given.lse[place] = (peak + __log2f(total)) * given.lse_factor;
}

DEVICE void repair_marked_rows(const Arguments& given) {
    _Pragma("unroll 1") for (int first = 0; first < given.queries * HEADS; first += 32) {
        const int place = first + threadIdx.x % 32;
        const bool is_marked = place < given.queries * HEADS && __float_as_uint(given.lse[place]) == own_mark();
        for (unsigned marked = __ballot_sync(WARP, is_marked); marked; marked &= marked - 1) {
            const int row = first + __ffs(marked) - 1;
            attend_alone(given, row / HEADS, row % HEADS);
        }
    }
}
