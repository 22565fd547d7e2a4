// How a ragged batch falls into tiles, and the queries that no tile holds.
//
// A few tiles over a long cache would leave most of the card idle. So with SPLITS, a request whose tiles each hold more
// than a share of the batch's work has its keys divided into parts. paged_merge.cu joins their results.
#pragma once
#include "paged_batch.cuh"

constexpr int LEAST_SHARE = 256;  // keys. With two blocks or more in each part, every row sees a key there
static_assert(LEAST_SHARE >= 2 * ROWS);

// Its rows are the heads of a group, query after query, counted from the request's first query that sees a key.
struct Tile {
    int first_row, first, end, kv_head;
    int lag;  // from a query to the last key that it sees, counted from the part's first
    int keys;  // of the part, that any row sees; none, if there is no tile
    int slot;  // for its partial results, or -1 if it has all its keys

    DEVICE int query(int row) const { return first + unsigned(first_row + row) / GROUP; }
    DEVICE int head(int row) const { return kv_head * GROUP + unsigned(first_row + row) % GROUP; }
    DEVICE int last_seen(int row) const { return CAUSAL ? query(row) + lag : keys - 1; }
    DEVICE bool is_partial() const { return SPLITS && slot >= 0; }
    DEVICE int place(int row) const { return is_partial() ? slot * ROWS + row : query(row) * HEADS + head(row); }
    DEVICE float& lse(const Arguments& given, int row) const {
        return (is_partial() ? given.partial_lse : given.lse)[place(row)];
    }
    DEVICE uint4* out(const Arguments& given, int row) const {
        return (is_partial() ? given.partial_out : given.out) + size_t(place(row)) * UNITS;
    }
};

struct Part {
    Tile tile;
    int first_page, first_key;
    int index, count;
    int stride;  // from its slot back to that of the tile's next part

    // The listed page of one of its keys.
    DEVICE Integer listed(const Arguments& given, int key) const {
        return key < tile.keys ? listed_page(given, first_page + (first_key + key) / PAGE) : 0;
    }
};
static_assert(sizeof(Part) == 48);

DEVICE int tiles_of(const Span& span) { return ((span.end - span.first) * GROUP + ROWS - 1) / ROWS; }

DEVICE int parts_of(const Span& span, unsigned share) {
    return SPLITS ? max((span.keys - span.hidden_from(span.first)) / share, 1u) : 1;
}

// Returns the keys of a share, for whichever count of shares a block seems quickest. By a whole warp.
DEVICE int share_of_keys(const Arguments& given) {
    constexpr float PART_COST = 256;  // in keys, to store and merge one
    const auto keys_of = [](const Span& span) { return float(span.keys - span.hidden_from(span.first) / 2); };
    float work = 0;
    for (int request = threadIdx.x % 32; request < given.requests; request += 32) {
        const Span span = span_of(given, request);
        work += tiles_of(span) * keys_of(span);
    }
    UNROLL for (int other = 1; other < 32; other *= 2) work += __shfl_xor_sync(WARP, work, other);
    // Each block's work is rounded up generously, since the slots have room for only three shares each.
    work = __fdividef(work * (KV_HEADS * 1.001f), gridDim.x);
    // The lanes of a quad try no shares, one, two and three.
    const int shares = threadIdx.x % 4;
    const int share = max(int(shares ? fminf(__fdividef(work, shares), 1 << 30) : 1 << 30) + 1, LEAST_SHARE);
    float longest = 1;
    for (int request = threadIdx.x % 32 / 4; request < given.requests; request += 8) {
        const Span span = span_of(given, request);
        if (span.first < span.end) longest = fmaxf(longest, __fdividef(keys_of(span), parts_of(span, share)));
    }
    UNROLL for (int other = 4; other < 32; other *= 2) longest = fmaxf(longest, __shfl_xor_sync(WARP, longest, other));
    const float time = ceilf(__fdividef(work, longest)) * (longest + (shares ? PART_COST : 0));
    const unsigned are_quickest = __ballot_sync(WARP, time == -largest_in_quad(-time));
    return __shfl_sync(WARP, share, __ffs(are_quickest) - 1);
}

// One warp's walk through the requests, a lane for each. It is asked for parts in rising order.
struct Walk {
    const Arguments& given;
    const int share = SPLITS ? share_of_keys(given) : 0;
    int next_request = 0;
    long long counted = 0, until = 0;  // parts to the end of the warp's requests, and to the end of the lane's

    DEVICE Part find(int number) {
        if (number >= given.slots) return {};
        const int lane = threadIdx.x % 32, item = number / KV_HEADS;
        for (; counted <= item; next_request += 32) {
            if (next_request >= given.requests) return {};
            const Span own = span_of(given, next_request + lane);
            int items = tiles_of(own) * parts_of(own, share);
            UNROLL for (int reach = 1; reach < 32; reach *= 2)
                items += __shfl_up_sync(WARP, items, reach) * (lane >= reach);
            until = counted + items;
            counted = __shfl_sync(WARP, until, 31);
        }
        const int owner = __popc(__ballot_sync(WARP, until <= item));
        const Span span = span_of(given, next_request - 32 + owner);  // again, since a producer has few registers
        // A request's last queries have the most work, so they come first. Tiles that run together share their keys.
        const unsigned remaining = __shfl_sync(WARP, int(until - 1 - item), owner);
        const unsigned tiles = tiles_of(span), count = parts_of(span, share);
        const unsigned index = SPLITS ? remaining / tiles : 0;
        const int first_row = (remaining - index * tiles) * ROWS, lag = span.keys - span.end;
        const int seen = span.keys - max(span.hidden_from(span.first + (first_row + ROWS - 1) / GROUP), 0);
        const unsigned blocks = (seen + ROWS - 1) / ROWS;
        const int first_key = blocks * index / count * ROWS;
        const int keys = (SPLITS && index + 1 < count ? blocks * (index + 1) / count * ROWS : seen) - first_key;
        const Tile tile = {first_row, span.first, span.end, number % KV_HEADS, lag - first_key, keys,
                           count > 1 ? number : -1};
        const Part part = {tile, span.first_page, first_key, int(index), int(count), int(tiles * KV_HEADS)};
        if (tile.is_partial() && threadIdx.x % 128 == 0) given.parts[number] = part;
        return part;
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
