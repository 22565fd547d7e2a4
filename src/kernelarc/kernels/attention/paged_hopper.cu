// Paged attention for Hopper. One warpgroup gathers queries, keys and values into a ring in shared memory. Two more
// have 64 rows each, and weigh one block's scores while the tensor cores add the values of the block before.
//
// With BOXED, keys lie in order and each is a page. The copy engine then fetches all whole blocks, which leaves the
// instruction slots to the softmax. A request's last keys are still gathered, so that no other's NaN is read.
#include "paged_warpgroups.cuh"

constexpr int ROOM = SIZE <= 64 ? 64 : 128, ROOM_UNITS = ROOM / 8, SLICES = (SIZE + 15) / 16;
constexpr int SLOT = ROOM / 64 * PANEL, SLOTS = 6;
constexpr int STAGING = SLOTS * SLOT, BARRIERS = STAGING + SLOT, TILES = BARRIERS + 16 * SLOTS;
static_assert(TILES + sizeof(Tile) * SLOTS <= NUMBERS);
constexpr int PRODUCER_REGISTERS = ROOM == 64 ? 56 : 40, CONSUMER_REGISTERS = ROOM == 64 ? 224 : 232;
// The warpgroups then take turns at the tensor cores. With narrow heads the softmax takes longer, and turns only delay.
constexpr bool TAKES_TURNS = BOXED && ROOM == 128;

struct Launch {
#if BOXED
    TensorMap k, v;
#endif
    Arguments given;
};

// A tile takes one slot for its queries, and then two for each block of keys and values.
struct Ring {
    int slot = 0, parity = 0;

    DEVICE Address rows() const { return shared_memory() + slot * SLOT; }
    DEVICE Address full() const { return shared_memory() + BARRIERS + 16 * slot; }
    DEVICE Address empty() const { return full() + 8; }
    DEVICE Tile& tile() const { return reinterpret_cast<Tile*>(shared_bytes + TILES)[slot]; }

    DEVICE Ring take() {
        const Ring taken = *this;
        if (++slot == SLOTS) slot = 0, parity ^= 1;
        return taken;
    }

    DEVICE void await_rows() const {
        await(full(), parity);
        show_to_engines();
    }

    DEVICE void release() const {
        if (threadIdx.x % 32 == 0) arrive(empty());
    }
};

DEVICE void fetch_block(Ring slot, const TensorMap& map, int first_key, int kv_head) {
    await(slot.empty(), slot.parity ^ 1);
    arrive_when_copied(slot.full());
    if (threadIdx.x == CONSUMERS) {
        expect_bytes(slot.full(), SLOT);
        UNROLL for (int panel = 0; panel < ROOM / 64; ++panel)
            load_box(slot.rows() + panel * PANEL, map, 64 * panel, kv_head, first_key, slot.full());
    }
    __syncwarp();
}

DEVICE void produce(const Launch& launch) {
    const Arguments& given = launch.given;
    // Neighbours copy one row together. Each finds the start of one of their rows, and tells the others.
    constexpr int AT_ONCE = PRODUCERS / ROOM_UNITS;
    const int thread = threadIdx.x - CONSUMERS, unit = thread % ROOM_UNITS, first_row = thread / ROOM_UNITS;
    const int own_row = first_row + unit * AT_ONCE;
    Ring ring;
    const auto gather = [&](const uint4* start, unsigned own_offset, const Tile* told = nullptr) {
        const Ring slot = ring.take();
        const Address to = unit_of(slot.rows(), first_row, unit);
        start += unit;
        asm("" : "+l"(start));  // or the sum is made again for each row
        await(slot.empty(), slot.parity ^ 1);
        UNROLL for (int turn = 0; turn < ROOM_UNITS; ++turn) {
            const unsigned offset = __shfl_sync(WARP, own_offset, turn, ROOM_UNITS);
            copy_unit(to + turn * AT_ONCE * 128, start + offset, offset != MISSING && unit < UNITS);
        }
        arrive_when_copied(slot.full());
        if (thread == 0 && told) slot.tile() = *told;
        if (thread == 0) arrive(slot.full());
    };
    Walk walk{given};
    for (Queue queue;; queue.advance(given)) {
        const Part part = walk.find(queue.number);
        const Tile& tile = part.tile;
        Integer page = part.listed(given, own_row);
        queue.ask_ahead(given);
        const int query = tile.query(own_row);
        gather(given.q.start, query < tile.end ? given.q.of_query(query, tile.head(own_row)) : MISSING, &tile);
        if (!tile.keys) return await_copies();
        int fetched = 0;
#if BOXED
        _Pragma("unroll 1") for (; fetched + ROWS <= tile.keys; fetched += ROWS) {
            fetch_block(ring.take(), launch.k, part.first_page + part.first_key + fetched, tile.kv_head);
            fetch_block(ring.take(), launch.v, part.first_page + part.first_key + fetched, tile.kv_head);
        }
        page = part.listed(given, fetched + own_row);
#endif
        _Pragma("unroll 1") for (int key = fetched + own_row; key - own_row < tile.keys; key += ROWS) {
            const unsigned known = page_at(given, page);
            const int place = part.first_key + key;
            FalsePage::set_if(!is_page(given, page));
            page = part.listed(given, key + ROWS);
            gather(given.k.start, key < tile.keys ? given.k.of_key(known, place, tile.kv_head) : MISSING);
            gather(given.v.start, key < tile.keys ? given.v.of_key(known, place, tile.kv_head) : MISSING);
        }
    }
}

struct Consumer : Rows {
    Pair queries[SLICES][4];
    float sums[ROOM / 2];
    Ring ring;

    DEVICE bool take_tile() {
        const Ring slot = ring.take();
        await(slot.full(), slot.parity);
        tile = slot.tile(), softmax = {};
        UNROLL for (int slice = 0; slice < SLICES; ++slice)
            load_blocks(queries[slice], unit_of(slot.rows(), warp * 16 + lane % 16, 2 * slice + lane / 16));
        if (given.scale < 0) UNROLL for (int i = 0; i < 4 * SLICES; ++i) queries[i / 4][i % 4] ^= 0x80008000;
        __syncwarp();
        slot.release();
        return __any_sync(WARP, tile.keys > 0);
    }

    DEVICE void score(Ring keys) { queue_product<false, PANEL>(scores, queries, keys.rows(), false); }
    DEVICE void add_values(Ring values, bool adds) { queue_product<true, PANEL>(sums, weights, values.rows(), adds); }

    DEVICE void store(const Tile& done) { store_rows<ROOM>(done, sums, shared_memory() + STAGING, 0); }

    DEVICE void await_turn() const {
        if constexpr (TAKES_TURNS) sync_at(2 + warp / 4, CONSUMERS);
    }

    DEVICE void end_turn() const {
        if constexpr (TAKES_TURNS) pass_by(3 - warp / 4, CONSUMERS);
    }

    // One stream of blocks: a tile's last values are added while the next tile's first keys are weighed.
    DEVICE void operator()() {
        if (!take_tile()) return;
        Ring keys = ring.take(), values = ring.take();
        keys.await_rows();
        score(keys);
        await_products<0>();
        pin(scores);
        keys.release();
        weigh(0), round_weights();
        await(values.full(), values.parity);
        Tile done;
        bool adds = false;
        if (warp >= 4) end_turn();
        _Pragma("unroll 1") for (int first_key = ROWS;; first_key += ROWS) {
            const bool is_new = __any_sync(WARP, first_key >= tile.keys);
            if (is_new) {
                close_softmax(), done = tile, first_key = 0;
                if (!take_tile()) break;
            }
            keys = ring.take();
            keys.await_rows();
            pin(sums), pin(weights);
            await_turn();
            score(keys), add_values(values, adds);
            end_turn();
            await_products<1>();
            pin(scores);
            keys.release();
            weigh(first_key);
            // No total is negative. Unless a wait depends on them, ptxas awaits the products before it weighs.
            const Ring next_values = ring.take();
            await(next_values.full(), next_values.parity ^ (softmax.total[0] + softmax.total[1] < 0));
            await_products<0>();
            pin(sums), pin(weights);
            values.release(), values = next_values, adds = !is_new;
            round_weights();
            if (is_new) store(done);
            else follow_levels(sums);
        }
        if (warp < 4) await_turn();
        values.await_rows();
        add_values(values, adds);
        await_products<0>();
        pin(sums);
        store(done);
    }
};

extern "C" __global__ __launch_bounds__(CONSUMERS + PRODUCERS, 1) void attend(const __grid_constant__ Launch launch) {
    const Arguments& given = launch.given;
    if (threadIdx.x < SLOTS) {
        const Ring ring{int(threadIdx.x)};
        init_barrier(ring.full(), PRODUCERS + 1), init_barrier(ring.empty(), CONSUMERS / 32);
    }
    clear_flags();
    __syncthreads();
    if (uniform(threadIdx.x) >= CONSUMERS) {
        give_registers<PRODUCER_REGISTERS>();
        produce(launch);
    } else {
        take_registers<CONSUMER_REGISTERS>();
        clear_empty_queries(given, blockIdx.x * CONSUMERS + threadIdx.x, gridDim.x * CONSUMERS);
        Consumer{{given}}();
        __syncwarp();
        if (uniform(Marks::is_set())) repair_marked_rows(given);
    }
}
