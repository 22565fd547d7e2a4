// Latent attention in tiles, for prefill and for many heads: a compressed row of the cache is both key and value.
//
// A tile's sums are too wide for one warpgroup, so each of two owns half of the columns. The first also scores and
// weighs each block of keys, and hands the weights to the second. Shared memory holds the queries and two such blocks.
#include "paged_warpgroups.cuh"

#undef NAMES
#undef OPERANDS
#define MMA_N 64
#define A_TRANSPOSED 0
#define B_TRANSPOSED 0
#include "../cuda/products.cuh"

static_assert(ROWS == 64 && SIZE % 256 == 0 && ROTARY <= 64 && KV_HEADS == 1);
constexpr int PANELS = SIZE / 64;  // and then a rotary one
constexpr int SLOT = (PANELS + 1) * PANEL;
constexpr int STRIPS = SIZE / 256;  // of 128 columns, that a warpgroup sums
constexpr int WEIGHTS = 3 * SLOT, FACTORS = WEIGHTS + PANEL, BARRIERS = FACTORS + 32 * 16, TILE = BARRIERS + 4 * 16;
static_assert(TILE + sizeof(Tile) <= NUMBERS);

DEVICE Tile& told_tile() { return *reinterpret_cast<Tile*>(shared_bytes + TILE); }

// One use of a buffer. Buffers 0 and 1 are the keys', 2 the queries' and 3 the weights'.
struct Turn {
    int buffer, parity;

    static DEVICE Turn of_keys(int block) { return {block & 1, block >> 1 & 1}; }
    static DEVICE Turn of_queries(int tile) { return {2, tile & 1}; }
    static DEVICE Turn of_weights(int block) { return {3, block & 1}; }

    DEVICE Address rows() const { return shared_memory() + buffer * SLOT; }
    DEVICE Address full() const { return shared_memory() + BARRIERS + 16 * buffer; }
    DEVICE Address empty() const { return full() + 8; }
    DEVICE void await_full() const { await(full(), parity); }
    DEVICE void await_empty() const { await(empty(), parity ^ 1); }
};

DEVICE void arrive_as_a_warp(Address barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(barrier);
}

DEVICE void produce(const Arguments& given) {
    // Eight neighbours copy four rows together. Each finds the start of one of those, and tells the others.
    const int thread = threadIdx.x - CONSUMERS, unit = thread % 8, first_row = thread / 8;
    const int own_row = first_row + unit % 4 * 16;
    const auto gather = [&](Turn turn, const uint4* start, const uint4* rotary_start, uint2 own_offsets) {
        const Address to = unit_of(turn.rows(), first_row, unit);
        turn.await_empty();
        UNROLL for (int i = 0; i < 4; ++i) {
            const unsigned offset = __shfl_sync(WARP, own_offsets.x, i, 8);
            const unsigned rotary_offset = __shfl_sync(WARP, own_offsets.y, i, 8);
            const uint4* row = start + offset + unit;
            const Address place = to + i * 16 * 128;
            UNROLL for (int panel = 0; panel < PANELS; ++panel)
                copy_unit(place + panel * PANEL, row + 8 * panel, offset != MISSING);
            const bool has_rotary_unit = offset != MISSING && unit < ROTARY / 8;
            copy_unit(place + PANELS * PANEL, rotary_start + rotary_offset + unit, has_rotary_unit);
        }
        arrive_when_copied(turn.full());
    };
    const auto tell = [&](Turn turn, const Tile& tile) {
        if (thread != 0) return;
        told_tile() = tile;
        arrive(turn.full());
    };
    Walk walk{given};
    int blocks = 0, tiles = 0;
    for (Queue queue;; queue.advance(given), ++tiles) {
        const Part part = walk.find(queue.number);
        const Tile& tile = part.tile;
        const Turn queries = Turn::of_queries(tiles);
        if (!tile.keys) {
            queries.await_empty();
            arrive(queries.full());
            tell(queries, tile);
            return await_copies();
        }
        Integer page = part.listed(given, own_row);
        queue.ask_ahead(given);
        _Pragma("unroll 1") for (int key = own_row; key - own_row < tile.keys; key += ROWS, ++blocks) {
            const unsigned known = page_at(given, page);
            const int place = part.first_key + key;
            FalsePage::set_if(!is_page(given, page));
            page = part.listed(given, key + ROWS);
            const unsigned offset = key < tile.keys ? given.k.of_key(known, place, 0) : MISSING;
            const Turn keys = Turn::of_keys(blocks);
            gather(keys, given.k.start, given.k_rotary.start, {offset, given.k_rotary.of_key(known, place, 0)});
            if (thread == 0) arrive(keys.full());
            if (key != own_row) continue;
            // The queries come second, since the last tile frees their buffer later.
            const int query = tile.query(own_row), head = tile.head(own_row);
            const unsigned q_offset = query < tile.end ? given.q.of_query(query, head) : MISSING;
            gather(queries, given.q.start, given.q_rotary.start, {q_offset, given.q_rotary.of_query(query, head)});
            tell(queries, tile);
        }
    }
}

template <bool IS_FIRST> struct Consumer : Rows {
    float sums[STRIPS][64];

    // A thread hands its own registers to the same thread of the second warpgroup.
    DEVICE Address handed_weights(int slice) const {
        return shared_memory() + WEIGHTS + (slice * 128 + threadIdx.x % 128) * 16;
    }
    DEVICE Address handed_factors() const { return shared_memory() + FACTORS + threadIdx.x % 128 / 4 * 16; }

    DEVICE void score(Turn queries, Turn keys) {
        const auto described = [](Address rows) {
            return 1ull << 62 | 1024ull / 16 << 32 | (1 << 16) + (rows & 0x3ffff) / 16;
        };
        const auto left = described(queries.rows()), right = described(keys.rows());
        pin(scores);
        begin_products();
        UNROLL for (int slice = 0; slice < SIZE / 16 + (ROTARY + 15) / 16; ++slice) {
            const int offset = (slice / 4 * PANEL + slice % 4 * 32) / 16;
            multiply(scores, left + offset, right + offset, slice > 0);
        }
        commit_products();
        await_products<0>();
        pin(scores);
        if (given.scale < 0) UNROLL for (float& score : scores) score = -score;
    }

    DEVICE void hand_over(Turn turn) {
        const float factors[4] = {softmax.kept[0], softmax.kept[1], shares[0], shares[1]};
        turn.await_empty();
        UNROLL for (int slice = 0; slice < ROWS / 16; ++slice) store_shared(handed_weights(slice), weights[slice]);
        if (lane % 4 == 0) store_shared(handed_factors(), factors);
        arrive_as_a_warp(turn.full());
    }

    DEVICE void take_over(Turn turn) {
        turn.await_full();
        UNROLL for (int slice = 0; slice < ROWS / 16; ++slice) {
            const uint4 unit = load_shared(handed_weights(slice));
            const Pair pairs[4] = {unit.x, unit.y, unit.z, unit.w};
            UNROLL for (int i = 0; i < 4; ++i) weights[slice][i] = pairs[i];
        }
        const uint4 factors = load_shared(handed_factors());
        softmax.kept[0] = __uint_as_float(factors.x);
        softmax.kept[1] = __uint_as_float(factors.y);
        shares[0] = __uint_as_float(factors.z);
        shares[1] = __uint_as_float(factors.w);
        arrive_as_a_warp(turn.empty());
    }

    DEVICE int first_column(int strip) const { return (IS_FIRST ? 0 : SIZE / 2) + 128 * strip; }
    DEVICE Address values_of(Turn keys, int strip) const { return keys.rows() + first_column(strip) / 64 * PANEL; }

    DEVICE void add_values(Turn keys, bool adds) {
        if (adds) UNROLL for (int strip = 0; strip < STRIPS; ++strip) follow_levels(sums[strip]);
        pin(sums);
        UNROLL for (int strip = 0; strip < STRIPS; ++strip)
            queue_product<true, PANEL>(sums[strip], weights, values_of(keys, strip), adds);
        await_products<0>();
        pin(sums), pin(weights);
    }

    // Through the warpgroup's own columns of the last keys, once all its warps have read them.
    DEVICE void store(Turn keys) {
        sync_at(IS_FIRST ? 2 : 3, 128);
        UNROLL for (int strip = 0; strip < STRIPS; ++strip)
            store_rows<128>(tile, sums[strip], values_of(keys, strip), first_column(strip) / 8);
    }

    DEVICE void operator()() {
        _Pragma("unroll 1") for (int tiles = 0, blocks = 0;; ++tiles) {
            const Turn queries = Turn::of_queries(tiles);
            queries.await_full();
            tile = told_tile();
            softmax = {};
            if (!__any_sync(WARP, tile.keys > 0)) return;
            if (!IS_FIRST) arrive_as_a_warp(queries.empty());
            bool is_last = false;
            _Pragma("unroll 1") for (int first_key = 0; !is_last; first_key += ROWS, ++blocks) {
                is_last = __any_sync(WARP, first_key + ROWS >= tile.keys);
                const Turn keys = Turn::of_keys(blocks);
                keys.await_full();
                show_to_engines();
                if constexpr (IS_FIRST) {
                    score(queries, keys);
                    if (is_last) arrive_as_a_warp(queries.empty());
                    weigh(first_key);
                    round_weights();
                    if (is_last) close_softmax();
                    hand_over(Turn::of_weights(blocks));
                } else {
                    take_over(Turn::of_weights(blocks));
                }
                add_values(keys, first_key > 0);
                if (is_last) store(keys);
                arrive_as_a_warp(keys.empty());
            }
        }
    }
};

template <bool IS_FIRST> DEVICE void consume(const Arguments& given) {
    clear_empty_queries(given, blockIdx.x * CONSUMERS + threadIdx.x, gridDim.x * CONSUMERS);
    Consumer<IS_FIRST>{{given}}();
    sync_at(4, CONSUMERS);  // a repair writes both halves of a row
    if (uniform(Marks::is_set())) repair_marked_rows(given);
}

extern "C" __global__ __launch_bounds__(CONSUMERS + PRODUCERS, 1) void attend(const __grid_constant__ Arguments given) {
    if (threadIdx.x < 4) {
        const Turn turn = {int(threadIdx.x)};
        const bool is_gathered = turn.buffer < 3;
        init_barrier(turn.full(), is_gathered ? PRODUCERS + 1 : 4);
        init_barrier(turn.empty(), is_gathered ? CONSUMERS / 32 : 4);
    }
    clear_flags();
    __syncthreads();
    const int warpgroup = uniform(threadIdx.x / 128);
    if (warpgroup == 2) {
        give_registers<56>();
        produce(given);
    } else if (warpgroup == 0) {
        take_registers<224>();
        consume<true>(given);
    } else {
        take_registers<224>();
        consume<false>(given);
    }
}
