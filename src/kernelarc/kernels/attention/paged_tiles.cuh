// How a ragged batch falls into tiles, and the queries that no tile holds.
#pragma once
#include "paged_batch.cuh"

constexpr int ROWS = 128;

// Its rows are the heads of a group, query after query, counted from the request's first query that sees a key.
struct Tile {
    int first_row, first, end, kv_head, first_page;
    int lag;  // from a query to the last key that it sees
    int keys;  // that any row sees; none, if there is no tile

    DEVICE int query(int row) const { return first + unsigned(first_row + row) / GROUP; }
    DEVICE int head(int row) const { return kv_head * GROUP + unsigned(first_row + row) % GROUP; }
};

// One warp's walk through the requests, a lane for each. It is asked for tiles in rising order.
struct Walk {
    const Arguments& given;
    int next_request = 0;
    long long counted = 0, until = 0;  // tiles to the end of the warp's requests, and to the end of the lane's
    Span own;

    DEVICE Tile find(int number) {
        const int lane = threadIdx.x % 32, tile = number / KV_HEADS;
        for (; counted <= tile; next_request += 32) {
            if (next_request >= given.requests) return {};
            own = span_of(given, next_request + lane);
            int tiles = ((own.end - own.first) * GROUP + ROWS - 1) / ROWS;
            UNROLL for (int reach = 1; reach < 32; reach *= 2)
                tiles += __shfl_up_sync(WARP, tiles, reach) * (lane >= reach);
            until = counted + tiles, counted = __shfl_sync(WARP, until, 31);
        }
        const auto owners = [owner = __popc(__ballot_sync(WARP, until <= tile))](int value) {
            return __shfl_sync(WARP, value, owner);
        };
        // A request's last queries have the most work, so they come first.
        const int first_row = owners(until - 1 - tile) * ROWS, first = owners(own.first), end = owners(own.end);
        const int keys = owners(own.keys), seen = min(keys - end + first + (first_row + ROWS - 1) / GROUP + 1, keys);
        return {first_row, first, end, number % KV_HEADS, owners(own.first_page), keys - end, seen};
    }
};

// The queries that see no key, or that no request holds. Each of `threads` clears its share of every gap.
DEVICE void clear_empty_queries(const Arguments& given, int thread, int threads) {
    const auto fill = [&](auto* whole, int from, int to, long long each, auto value) {
        // Gaps start at different threads, or short ones would all fall to the first.
        const int own = (thread + unsigned(from) * 1024 % threads) % threads;
        for (long long place = from * each + own; place < to * each; place += threads) whole[place] = value;
    };
    for (int request = threadIdx.x % 32; request / 32 <= given.requests / 32; request += 32) {
        const int from = request > 0 && request <= given.requests ? span_of(given, request - 1).end : 0;
        const int to = request == given.requests ? given.queries : span_of(given, request).first;
        for (unsigned gaps = __ballot_sync(WARP, from < to); gaps; gaps &= gaps - 1) {
            const int start = __shfl_sync(WARP, from, __ffs(gaps) - 1), end = __shfl_sync(WARP, to, __ffs(gaps) - 1);
            fill(given.out, start, end, HEADS * UNITS, uint4{});
            fill(given.lse, start, end, HEADS, MINUS_INFINITY);
        }
    }
}
