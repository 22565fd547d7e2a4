// Paged attention for Hopper. One warpgroup gathers queries, keys and values into a ring in shared memory. Two more
// have 64 rows each, and weigh one block's scores while the tensor cores add the values of the block before.
#include "../cuda/from_registers.cuh"
#include "paged_rows.cuh"
#include "paged_tiles.cuh"

constexpr int ROOM = SIZE <= 64 ? 64 : 128, ROOM_UNITS = ROOM / 8, PRODUCERS = 128, CONSUMERS = 256;
constexpr int PANEL = ROWS * 128, SLOT = ROOM / 64 * PANEL, SLOTS = 6;  // a panel is 64 columns of a slot
constexpr int STAGING = SLOTS * SLOT, BARRIERS = STAGING + SLOT, TILES = BARRIERS + 16 * SLOTS;
constexpr int NUMBERS = TILES + sizeof(Tile) * SLOTS;
constexpr int PRODUCER_REGISTERS = ROOM == 64 ? 56 : 40, CONSUMER_REGISTERS = ROOM == 64 ? 224 : 232;
constexpr unsigned MISSING = -1;  // the offset of a row that reads as zeros

// A block's flag in shared memory. It has no branch, which would cost the products their uniform registers.
template <int OFFSET> struct Flag {
    static DEVICE void set_if(bool condition, int to = 1) {
        asm volatile("{ .reg .pred sets; setp.ne.b32 sets, %1, 0; @sets st.shared.b32 [%0], %2; }"
                     ::"r"(shared_memory() + OFFSET), "r"(int(condition)), "r"(to) : "memory");
    }

    static DEVICE bool is_set() {
        int value;
        asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(shared_memory() + OFFSET) : "memory");
        return value;
    }
};
using FalsePage = Flag<NUMBERS + 8>;  // after a page that does not exist, all the block's rows are in doubt
using Marks = Flag<NUMBERS + 12>;

DEVICE Address unit_of(Address slot, int row, int unit) { return slot + unit / 8 * PANEL + swizzled(row, unit % 8); }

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

DEVICE void produce(const Arguments& given) {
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
    for (int number = blockIdx.x, round = 0;; round ^= 1) {
        const Tile tile = walk.find(number);
        const auto listed = [&](int key) {
            return key < tile.keys ? __ldg(given.kv_indices + tile.first_page + key / PAGE) : 0;
        };
        Index page = listed(own_row);
        const int later = thread == 0 && given.taken ? atomicAdd(given.taken, 1) : 0, query = tile.query(own_row);
        gather(given.q.start, query < tile.end ? given.q.of_query(query, tile.head(own_row)) : MISSING, &tile);
        if (!tile.keys) return await_copies();
        _Pragma("unroll 1") for (int key = own_row; key - own_row < tile.keys; key += ROWS) {
            const unsigned known = page_at(given, page);
            FalsePage::set_if(!is_page(given, page));
            page = listed(key + ROWS);
            gather(given.k.start, key < tile.keys ? given.k.of_key(known, key, tile.kv_head) : MISSING);
            gather(given.v.start, key < tile.keys ? given.v.of_key(known, key, tile.kv_head) : MISSING);
        }
        int& next = reinterpret_cast<int*>(shared_bytes + NUMBERS)[round];
        if (thread == 0) next = given.taken ? gridDim.x + later : 0x7fffffff;
        sync_threads(PRODUCERS);
        number = next;
    }
}

// The running softmax of a thread's two rows, in base 2.
struct Softmax {
    static constexpr float HEADROOM = 8;  // weights up to 256 are safe in FP16
    static constexpr float LARGEST_LEVEL = 1 << 20;  // beyond it, the level's rounding shows in the weights
    float level[2] = {LOWEST, LOWEST}, total[2] = {}, kept[2];

    // A level is raised only when a score is far over it, so that the sums seldom need scaling.
    DEVICE void weigh(float (&scores)[ROWS / 2], float factor) {
        UNROLL for (int row = 0; row < 2; ++row) {
            float peaks[2] = {scores[2 * row], scores[2 * row + 1]};
            UNROLL for (int i = 2; i < ROWS / 4; ++i)
                peaks[i % 2] = fmaxf(peaks[i % 2], scores[i / 2 * 4 + 2 * row + i % 2]);
            const float peak = largest_in_quad(fmaxf(peaks[0], peaks[1])) * factor;
            const float raised = peak > level[row] + HEADROOM ? peak : level[row];
            kept[row] = power_of_two(level[row] - raised), level[row] = raised, total[row] *= kept[row];
        }
        UNROLL for (int i = 0; i < ROWS / 2; ++i)
            total[i / 2 % 2] += scores[i] = power_of_two(fmaf(scores[i], factor, -level[i / 2 % 2]));
    }
};

struct Consumer {
    const Arguments& given;
    const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32), own_row = warp * 16 + lane / 4;
    // A row's peak is taken before scaling, and hidden scores are infinite, so the factor must be positive.
    const float factor = fmaxf(fabsf(given.scale), 1e-30f);
    Pair queries[ROOM / 16][4], weights[ROWS / 16][4];
    float scores[ROWS / 2], sums[ROOM / 2], shares[2];
    Ring ring;
    Tile tile;
    Softmax softmax;

    DEVICE bool take_tile() {
        const Ring slot = ring.take();
        await(slot.full(), slot.parity);
        tile = slot.tile(), softmax = {};
        UNROLL for (int slice = 0; slice < ROOM / 16; ++slice)
            load_blocks(queries[slice], unit_of(slot.rows(), warp * 16 + lane % 16, 2 * slice + lane / 16));
        if (given.scale < 0) UNROLL for (int i = 0; i < ROOM / 4; ++i) queries[i / 4][i % 4] ^= 0x80008000;
        __syncwarp();
        slot.release();
        return __any_sync(WARP, tile.keys > 0);
    }

    DEVICE void score(Ring keys) { queue_product<false, PANEL>(scores, queries, keys.rows(), false); }
    DEVICE void add_values(Ring values, bool adds) { queue_product<true, PANEL>(sums, weights, values.rows(), adds); }

    DEVICE void weigh(int first_key) {
        if (first_key + ROWS - 1 > tile.query(warp * 16) + tile.lag) UNROLL for (int row = 0; row < 2; ++row) {
            const int last_seen = tile.query(own_row + 8 * row) + tile.lag - first_key - lane % 4 * 2;
            UNROLL for (int i = 0; i < ROWS / 4; ++i)
                if (i / 2 * 8 + i % 2 > last_seen) scores[i / 2 * 4 + 2 * row + i % 2] = MINUS_INFINITY;
        }
        softmax.weigh(scores, factor);
    }

    DEVICE void round_weights() {
        UNROLL for (int i = 0; i < ROWS / 4; ++i) weights[i / 4][i % 4] = rounded(scores[2 * i], scores[2 * i + 1]);
    }

    DEVICE void close_softmax() {
        UNROLL for (int row = 0; row < 2; ++row) {
            const float total = sum_in_quad(softmax.total[row]), lse = softmax.level[row] + __log2f(total);
            const bool is_trusted = (fabsf(softmax.level[row]) < Softmax::LARGEST_LEVEL) & !FalsePage::is_set();
            shares[row] = __fdividef(1, is_trusted ? total : NOT_A_NUMBER);
            if (const int query = tile.query(own_row + 8 * row); query < tile.end && lane % 4 == 0)
                given.lse[query * HEADS + tile.head(own_row + 8 * row)] = lse * given.lse_factor;
        }
    }

    DEVICE void mark_doubtful_rows(const Tile& done) {
        float parts[4] = {};
        UNROLL for (int i = 0; i < ROOM / 2; ++i) parts[i % 4] += sums[i];
        UNROLL for (int row = 0; row < 2; ++row) {
            const float whole = sum_in_quad(parts[2 * row] + parts[2 * row + 1]) * shares[row];
            const int query = done.query(own_row + 8 * row);
            const bool is_marked = !isfinite(whole) & (query < done.end) & (lane % 4 == 0);
            Marks::set_if(is_marked);
            if (is_marked) given.lse[query * HEADS + done.head(own_row + 8 * row)] = __uint_as_float(own_mark());
        }
    }

    // Through the warp's own rows of a spare slot, so that whole rows are written together.
    DEVICE void store(const Tile& done) {
        const Address staging = shared_memory() + STAGING;
        mark_doubtful_rows(done);
        __syncwarp();
        UNROLL for (int slice = 0; slice < ROOM / 16; ++slice) {
            Pair pairs[4];
            UNROLL for (int i = 0; i < 4; ++i) {
                const float* two = sums + 8 * slice + 2 * i;
                pairs[i] = rounded(two[0] * shares[i % 2], two[1] * shares[i % 2]);
            }
            store_blocks(unit_of(staging, warp * 16 + lane % 16, 2 * slice + lane / 16), pairs);
        }
        __syncwarp();
        const auto row_in = [&](int turn) { return warp * 16 + (turn * 32 + lane) / ROOM_UNITS; };
        const int unit = lane % ROOM_UNITS;
        uint4 units[ROOM_UNITS / 2];
        UNROLL for (int turn = 0; turn < ROOM_UNITS / 2; ++turn)
            units[turn] = load_shared(unit_of(staging, row_in(turn), unit));
        UNROLL for (int turn = 0; turn < ROOM_UNITS / 2; ++turn)
            if (const int query = done.query(row_in(turn)); query < done.end && unit < UNITS)
                store_global(given.out + size_t(query * HEADS + done.head(row_in(turn))) * UNITS + unit, units[turn]);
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
        _Pragma("unroll 1") for (int first_key = ROWS;; first_key += ROWS) {
            const bool is_new = __any_sync(WARP, first_key >= tile.keys);
            if (is_new) {
                close_softmax(), done = tile, first_key = 0;
                if (!take_tile()) break;
            }
            keys = ring.take();
            keys.await_rows();
            pin(sums), pin(weights);
            score(keys), add_values(values, adds);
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
            else if (__any_sync(WARP, softmax.kept[0] != 1 || softmax.kept[1] != 1))
                UNROLL for (int i = 0; i < ROOM / 2; ++i) sums[i] *= softmax.kept[i / 2 % 2];
        }
        values.await_rows();
        add_values(values, adds);
        await_products<0>();
        pin(sums);
        store(done);
    }
};

extern "C" __global__ __launch_bounds__(CONSUMERS + PRODUCERS, 1) void attend(const __grid_constant__ Arguments given) {
    if (threadIdx.x < SLOTS) {
        const Ring ring{int(threadIdx.x)};
        init_barrier(ring.full(), PRODUCERS + 1), init_barrier(ring.empty(), CONSUMERS / 32);
    }
    FalsePage::set_if(threadIdx.x == 0, 0);
    Marks::set_if(threadIdx.x == 0, 0);
    __syncthreads();
    if (uniform(threadIdx.x) >= CONSUMERS) {
        give_registers<PRODUCER_REGISTERS>();
        produce(given);
    } else {
        take_registers<CONSUMER_REGISTERS>();
        clear_empty_queries(given, blockIdx.x * CONSUMERS + threadIdx.x, gridDim.x * CONSUMERS);
        Consumer{given}();
        __syncwarp();
        if (uniform(Marks::is_set())) repair_marked_rows(given);
    }
}
