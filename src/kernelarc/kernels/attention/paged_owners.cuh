// How the kernels for few keys find their work without a scan.
//
// A listed key is the last that at most one query sees, which is its owner. A block is given OWNERS keys in a row, and
// eight heads. Further blocks zero the queries that see no key.
#pragma once
#include "paged_batch.cuh"

constexpr int OCTETS = (GROUP + 7) / 8;

struct Owner {
    int query, first_key;  // of its request
};

DEVICE int attending_blocks(const Arguments& given) {
    return (given.listed * PAGE + OWNERS - 1) / OWNERS * KV_HEADS * OCTETS;
}

// Of the keys from `first_last` on. `found` is shared memory, and stays as it is where a key has no owner.
template <int THREADS> DEVICE void find_owners(const Arguments& given, int first_last, Owner (&found)[OWNERS]) {
    _Pragma("unroll 1") for (int request = threadIdx.x; request < given.requests; request += THREADS) {
        const Span span = span_of(given, request);
        UNROLL for (int owner = 0; owner < OWNERS; ++owner) {
            const int query = span.end + first_last + owner - span.first_page * PAGE - span.keys;
            if (span.first <= query && query < span.end) found[owner] = {query, span.first_page * PAGE};
        }
    }
}

// Zeroes those of a block's queries, up to 32, that see no key. `found` is shared memory.
template <int WARPS, class Wait>
DEVICE void clear_share(const Arguments& given, int clearer, unsigned (&found)[WARPS], Wait hold_back) {
    constexpr int THREADS = 32 * WARPS;
    const int from = clearer * given.cleared, count = min(given.cleared, given.queries - from);
    const auto before = [&](int query) { return __funnelshift_lc(-1, 0, max(query - from, 0)); };  // a bit for each
    unsigned attending = 0;
    _Pragma("unroll 1") for (int request = threadIdx.x; request < given.requests; request += THREADS) {
        const Span span = span_of(given, request);
        attending |= before(span.end) & ~before(span.first);
    }
    attending = __reduce_or_sync(WARP, attending);
    if (threadIdx.x % 32 == 0) found[threadIdx.x / 32] = attending;
    __syncthreads();
    // The zeros would crowd out the other blocks' reads, so the first wave of them holds back.
    if (blockIdx.x < given.first_wave) hold_back();
    UNROLL for (int warp = 0; warp < WARPS; ++warp) attending |= found[warp];
    for (unsigned empty = before(from + count) & ~attending; empty; empty &= empty - 1) {
        const size_t place = size_t(from + __ffs(empty) - 1) * HEADS;
        UNROLL for (int unit = 0; unit < HEADS * UNITS; unit += THREADS)
            if (unit + threadIdx.x < HEADS * UNITS) store_global(given.out + place * UNITS + unit + threadIdx.x, {});
        UNROLL for (int head = 0; head < HEADS; head += THREADS)
            if (head + threadIdx.x < HEADS) given.lse[place + head + threadIdx.x] = MINUS_INFINITY;
    }
}
