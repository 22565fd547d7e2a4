// 16-bit attention for Hopper, with a soft cap, sinks, and a band or a mask. One warp fetches operands into a ring in
// shared memory. Two warpgroups have 64 rows each, and weigh one block's scores while the tensor cores add the values
// of the block before.
//
// MASK_ROWS is 0 without a mask, 1 if all queries share a row of it, and else POSITIONS. It is added, unless it FILLS:
// then a score is `fill` wherever the mask is not zero. With ROUNDS, the sum has 16 bits. CAP is 0 without a soft cap,
// 1 for the instruction for tanh, which errs by as much as rounding to FP16 does, and 2 for a closer tanh.
// With BALANCES, each tile has a block of its own, and one with few keys also takes some of another's.
#include "scored_producer.cuh"

constexpr int UNITS = VALUE_SIZE / 8;
constexpr int PART = VALUE_ROOM == 64 ? 64 : 128, PARTS = VALUE_ROOM / PART;  // columns that one product gives
constexpr float LOG2_E = 1.4426950408889634f;

DEVICE float tangent(float x) {
    if constexpr (CAP == 2) return 1 - 2 * reciprocal(power_of_two(2 * LOG2_E * x) + 1);
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

// As `queue_product`, for 64 keys and for queries that lie in shared memory.
DEVICE void queue_wide_scores(float* sums, Address queries, Address keys) {
    constexpr unsigned long long layout = 1ull << 62 | 1024ull / 16 << 32 | 1 << 16;
    begin_products();
    UNROLL for (int slice = 0; slice < KEY_ROOM / 16; ++slice) {
        auto a = layout | ((queries & 0x3ffff) + slice / 4 * PANEL + slice % 4 * 32) / 16;
        auto b = layout | ((keys & 0x3ffff) + slice / 4 * KEY_PANEL + slice % 4 * 32) / 16;
        int adds = slice, spare[3] = {};  // the lists of operands start at the seventh
        asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %2, 0;"
                     "wgmma.mma_async.sync.aligned.m64n64k16.f32." TEXT(TYPE) "." TEXT(TYPE)
                     " {%6, %7, %8, %9" SUMS_64(NAMES) "}, %0, %1, adds, 1, 1, 0, 0; }"
                     : "+l"(a), "+l"(b), "+r"(adds), "+r"(spare[0]), "+r"(spare[1]), "+r"(spare[2])
                       OPERANDS(6, 7, 8, 9) SUMS_64(OPERANDS));
    }
    commit_products();
}

// The running softmax of a thread's two rows.
struct Softmax {
    static constexpr float HEADROOM = 5.5;  // weights up to 256 are safe in FP16
    float level[2], total[2], kept[2];

    // A level is raised only when a score is far over it, so that the sums seldom need scaling. It is subtracted
    // before any factor, which cancels it exactly however large it is.
    DEVICE void weigh(float (&scores)[KEYS / 2]) {
        float base[2];
        UNROLL for (int row = 0; row < 2; ++row) {
            float peaks[2] = {scores[2 * row], scores[2 * row + 1]};
            UNROLL for (int i = 2; i < KEYS / 4; ++i)
                peaks[i % 2] = fmaxf(peaks[i % 2], scores[i / 2 * 4 + 2 * row + i % 2]);
            const float peak = largest_in_quad(fmaxf(peaks[0], peaks[1]));
            const float raised = peak - level[row] > HEADROOM ? peak : level[row];
            base[row] = raised == MINUS_INFINITY ? 0 : raised;
            kept[row] = power_of_two((level[row] - base[row]) * LOG2_E);
            level[row] = raised;
            total[row] *= kept[row];
        }
        UNROLL for (int i = 0; i < KEYS / 2; ++i)
            total[i / 2 % 2] += scores[i] = power_of_two(__fsub_rn(scores[i], base[i / 2 % 2]) * LOG2_E);
    }
};

struct Consumer {
    const Arguments& given;
    const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
    const int strip = warp * 16 % POSITIONS;  // the warp's first query, within the tile
    Pair queries[KEY_ROOM / 16][4], weights[KEYS / 16][4];
    float scores[KEYS / 2], sums[PARTS][PART / 2], shares[2];
    Ring ring;
    int2 place;  // the warp's first query, and its head over the whole batch
    int questions = 0, tiles = 0;
    Softmax softmax;

    DEVICE void answer(Address own, float limit) {
        float sizes[2] = {};
        _Pragma("unroll 1") for (int slice = 0; slice < KEY_ROOM / 16; ++slice) {
            Pair pairs[4];
            load_blocks(pairs, in_slice(own, slice));
            UNROLL for (int i = 0; i < 4; ++i) sizes[i % 2] += fabsf(widened(pairs[i]).x) + fabsf(widened(pairs[i]).y);
        }
        ++questions;
        if (fmaxf(sum_in_quad(sizes[0]), sum_in_quad(sizes[1])) >= limit) last_excess() = questions;
        __syncwarp();
        if (lane == 0) arrive(verdict_barrier());
    }

    DEVICE void take_tile(Ring slot) {
        const Note note = slot.note();
        place = {note.first + strip, note.head + warp * 16 / POSITIONS};
        if constexpr (IS_WIDE) {
            slot = {SLOTS, tiles % 2};
            if (tiles++) slot.release();
            slot.await_rows();
        }
        const Address own = slot.rows() + swizzled(warp * 16 + lane % 16, lane / 16);
        if constexpr (!IS_WIDE) UNROLL for (int slice = 0; slice < KEY_ROOM / 16; ++slice)
            load_blocks(queries[slice], in_slice(own, slice));
        if (__any_sync(WARP, note.limit < INFINITE)) answer(own, note.limit);
        const float sink = SINKS ? __ldcg(given.sinks + place.y % given.heads) : MINUS_INFINITY;
        UNROLL for (int row = 0; row < 2; ++row) {
            softmax.level[row] = sink;
            softmax.total[row] = sink != MINUS_INFINITY && lane % 4 == 0;
        }
    }

    DEVICE void score(Ring keys) {
        pin(scores);
        const Address held = shared_memory() + HELD_QUERIES + warp / 4 * 64 * 128;
        if constexpr (IS_WIDE) queue_wide_scores(scores, held, keys.rows());
        else queue_product<false, KEY_PANEL>(scores, queries, keys.rows(), false);
    }

    DEVICE void add_values(Ring values, bool adds) {
        UNROLL for (int part = 0; part < PARTS; ++part)
            queue_product<true, KEY_PANEL>(sums[part], weights, values.rows() + part * 2 * KEY_PANEL, adds);
    }

    DEVICE void apply_mask(float factor) {
        const Ring slot = ring.take();
        const Address own = slot.rows() + swizzled(MASK_ROWS > 1 ? strip + lane % 16 : 0, lane / 16);
        slot.await_rows();
        UNROLL for (int slice = 0; slice < KEYS / 16; ++slice) {
            Pair pairs[4];
            load_blocks(pairs, in_slice(own, slice));
            UNROLL for (int i = 0; i < 4; ++i) {
                float* two = scores + 8 * slice + 2 * i;
                float2 masked = widened(pairs[i]);
                if constexpr (FILLS) {
                    masked.x = pairs[i] & 0xffff ? given.fill : two[0] * factor;
                    masked.y = pairs[i] >> 16 ? given.fill : two[1] * factor;
                } else if constexpr (ROUNDS) {
                    masked = widened(plus(rounded(two[0] * factor, two[1] * factor), pairs[i]));
                } else {
                    masked = {fmaf(two[0], factor, masked.x), fmaf(two[1], factor, masked.y)};
                }
                two[0] = masked.x;
                two[1] = masked.y;
            }
        }
        __syncwarp();
        slot.release();
    }

    // Hides the keys that do not exist, and those outside the band.
    DEVICE void cut(int first_key) {
        UNROLL for (int row = 0; row < 2; ++row) {
            const int query = place.x + lane / 4 + 8 * row, own = first_key + lane % 4 * 2;
            const int first = query + given.band_first - own;
            const int last = min(query + given.band_last, given.length - 1) - own;
            UNROLL for (int i = 0; i < KEYS / 4; ++i) {
                const int column = i / 2 * 8 + i % 2;
                if (column < first || column > last) scores[i / 2 * 4 + 2 * row + i % 2] = MINUS_INFINITY;
            }
        }
    }

    DEVICE void weigh(int kind, int first_key) {
        const float factor = CAP ? given.cap : given.scale;
        if constexpr (CAP) UNROLL for (int i = 0; i < KEYS / 2; ++i) scores[i] = tangent(scores[i] * given.scale);
        if (MASK_ROWS && __any_sync(WARP, kind & Note::MASKED)) apply_mask(factor);
        else UNROLL for (int i = 0; i < KEYS / 2; ++i) scores[i] *= factor;
        if (__any_sync(WARP, kind & Note::CUT)) cut(first_key);
        softmax.weigh(scores);
    }

    DEVICE void round_weights() {
        UNROLL for (int i = 0; i < KEYS / 4; ++i) weights[i / 4][i % 4] = rounded(scores[2 * i], scores[2 * i + 1]);
    }

    DEVICE void close_softmax() {
        UNROLL for (int row = 0; row < 2; ++row) {
            const float total = sum_in_quad(softmax.total[row]);
            shares[row] = total == 0 ? given.hidden_row : reciprocal(total);
            const int query = place.x + lane / 4 + 8 * row;
            if (BALANCES && lane % 4 == 0 && query < given.queries)
                given.levels[row_of(given, place.y, query)] = {softmax.level[row], total};
        }
    }

    // Through the warp's own rows of a slot, so that whole rows are written together.
    DEVICE void store(int2 done, Ring staging) {
        constexpr int PART_UNITS = PART / 8;
        int lane = this->lane;
        asm volatile("" : "+r"(lane));  // or its addresses would each hold a register throughout
        const Address own = staging.rows() + swizzled(warp * 16 + lane % 16, lane / 16);
        const int unit = lane % PART_UNITS;
        uint4* out = given.out + row_of(given, done.y, done.x) * UNITS + unit;
        UNROLL for (int part = 0; part < PARTS; ++part) {
            __syncwarp();
            UNROLL for (int slice = 0; slice < PART / 16; ++slice) {
                Pair pairs[4];
                UNROLL for (int i = 0; i < 4; ++i) {
                    const float* two = sums[part] + 8 * slice + 2 * i;
                    pairs[i] = rounded(two[0] * shares[i % 2], two[1] * shares[i % 2]);
                }
                store_blocks(in_slice(own, slice), pairs);
            }
            __syncwarp();
            UNROLL for (int turn = 0; turn < PART_UNITS / 2; ++turn) {
                const int row = (turn * 32 + lane) / PART_UNITS;
                const uint4 numbers = load_shared(unit_of(staging.rows(), warp * 16 + row, unit));
                if (done.x + row < given.queries && part * PART_UNITS + unit < UNITS)
                    store_global(out + row * given.heads * UNITS + part * PART_UNITS, numbers);
            }
        }
        show_to_engines();
        __syncwarp();
        staging.release();
    }

    // The warpgroups take turns at the tensor cores, so that one weighs while the other multiplies.
    DEVICE void await_turn() const { sync_at(1 + warp / 4, CONSUMERS); }
    DEVICE void end_turn() const { pass_by(2 - warp / 4, CONSUMERS); }

    DEVICE Ring next_slot() {
        const Ring slot = ring.take();
        slot.await_rows();
        return slot;
    }

    // One stream of blocks: a tile's last values are added while the next tile's first keys are weighed.
    DEVICE void operator()() {
        Ring staging = next_slot();
        take_tile(staging);
        __syncwarp();
        staging.release();
        Ring keys = next_slot();
        Note note = keys.note();
        score(keys);
        await_products<0>();
        pin(scores);
        keys.release();
        weigh(note.kind, note.first);
        round_weights();
        Ring values = next_slot();
        int2 done;
        bool adds = false;
        if (warp >= 4) end_turn();
        _Pragma("unroll 1") while (true) {
            keys = next_slot();
            note = keys.note();
            const bool is_new = __any_sync(WARP, note.kind >= Note::QUERIES);
            if (is_new) {
                close_softmax();
                done = place;
                staging = keys;
                if (__any_sync(WARP, note.kind == Note::END)) break;
                take_tile(keys);
                keys = next_slot();
                note = keys.note();
            }
            pin(sums), pin(weights);
            await_turn();
            score(keys);
            add_values(values, adds);
            end_turn();
            await_products<PARTS>();
            pin(scores);
            keys.release();
            weigh(note.kind, note.first);
            // No total is negative. Unless a wait depends on them, ptxas awaits the products before it weighs.
            const Ring next_values = ring.take();
            await(next_values.full(), next_values.parity ^ (softmax.total[0] + softmax.total[1] < 0));
            await_products<0>();
            pin(sums), pin(weights);
            values.release();
            values = next_values;
            adds = !is_new;
            round_weights();
            if (is_new) store(done, staging);
            else if (__any_sync(WARP, softmax.kept[0] != 1 || softmax.kept[1] != 1))
                UNROLL for (int i = 0; i < VALUE_ROOM / 2; ++i)
                    sums[i / (PART / 2)][i % (PART / 2)] *= softmax.kept[i / 2 % 2];
        }
        if (warp < 4) await_turn();
        add_values(values, adds);
        await_products<0>();
        pin(sums);
        store(done, staging);
    }
};

extern "C" __global__ __launch_bounds__(CONSUMERS + PRODUCERS, 1) void attend(const __grid_constant__ Arguments given) {
    if (threadIdx.x <= SLOTS) {
        const Ring ring{int(threadIdx.x)};
        init_barrier(ring.full(), 1);
        init_barrier(ring.empty(), CONSUMERS / 32);
    } else if (threadIdx.x == 32) {
        init_barrier(verdict_barrier(), CONSUMERS / 32);
        last_excess() = 0;
        prefetch(given.q), prefetch(given.k), prefetch(given.v);
    }
    __syncthreads();
    await_previous_kernel();
    if (uniform(threadIdx.x) >= CONSUMERS) {
        give_registers<40>();
        if (uniform(threadIdx.x) == CONSUMERS) Producer{given}();
    } else {
        take_registers<232>();
        Consumer{given}();
    }
}
