// 16-bit attention for Hopper, with a soft cap, sinks, and a band or a mask. One warp fetches operands into a ring in
// shared memory. Two warpgroups have 64 rows each, and weigh one block's scores while the tensor cores add the values
// of the block before.
//
// MASK_ROWS is 0 without a mask, 1 if all queries share a row of it, and else POSITIONS. It is added, unless it FILLS:
// then a score is `fill` wherever the mask is not zero. With ROUNDS, the sum has 16 bits. CAP is 0 without a soft cap,
// 1 for the instruction for tanh, which errs by as much as rounding to FP16 does, and 2 for a closer tanh.
#include "scored_producer.cuh"

constexpr int UNITS = SIZE / 8, ROOM_UNITS = ROOM / 8;
constexpr float LOG2_E = 1.4426950408889634f;

DEVICE float tangent(float x) {
    if constexpr (CAP == 2) return 1 - 2 * reciprocal(power_of_two(2 * LOG2_E * x) + 1);
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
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
    Pair queries[ROOM / 16][4], weights[KEYS / 16][4];
    float scores[KEYS / 2], sums[ROOM / 2], shares[2];
    Ring ring;
    int2 place;  // the warp's first query, and its head over the whole batch
    int questions = 0;
    Softmax softmax;

    DEVICE void answer(float limit) {
        float sizes[2] = {};
        UNROLL for (int i = 0; i < ROOM / 4; ++i) {
            const float2 two = widened(queries[i / 4][i % 4]);
            sizes[i % 2] += fabsf(two.x) + fabsf(two.y);
        }
        ++questions;
        if (fmaxf(sum_in_quad(sizes[0]), sum_in_quad(sizes[1])) >= limit) last_excess() = questions;
        __syncwarp();
        if (lane == 0) arrive(verdict_barrier());
    }

    DEVICE void take_tile(Ring slot) {
        const Note note = slot.note();
        place = {note.first + strip, note.head + warp * 16 / POSITIONS};
        const Address own = slot.rows() + swizzled(warp * 16 + lane % 16, lane / 16);
        UNROLL for (int slice = 0; slice < ROOM / 16; ++slice) load_blocks(queries[slice], in_slice(own, slice));
        if (__any_sync(WARP, note.limit < INFINITE)) answer(note.limit);
        __syncwarp();
        slot.release();
        const float sink = SINKS ? __ldcg(given.sinks + place.y % given.heads) : MINUS_INFINITY;
        UNROLL for (int row = 0; row < 2; ++row) {
            softmax.level[row] = sink;
            softmax.total[row] = sink != MINUS_INFINITY && lane % 4 == 0;
        }
    }

    DEVICE void score(Ring keys) { queue_product<false, PANEL>(scores, queries, keys.rows(), false); }
    DEVICE void add_values(Ring values, bool adds) { queue_product<true, PANEL>(sums, weights, values.rows(), adds); }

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
        }
    }

    // Through the warp's own rows of a spare slot, so that whole rows are written together.
    DEVICE void store(int2 done) {
        int lane = this->lane;
        asm volatile("" : "+r"(lane));  // or its addresses would each hold a register throughout
        const Address staging = shared_memory() + STAGING;
        const Address own = staging + swizzled(warp * 16 + lane % 16, lane / 16);
        __syncwarp();
        UNROLL for (int slice = 0; slice < ROOM / 16; ++slice) {
            Pair pairs[4];
            UNROLL for (int i = 0; i < 4; ++i) {
                const float* two = sums + 8 * slice + 2 * i;
                pairs[i] = rounded(two[0] * shares[i % 2], two[1] * shares[i % 2]);
            }
            store_blocks(in_slice(own, slice), pairs);
        }
        __syncwarp();
        const int unit = lane % ROOM_UNITS;
        const size_t first_row = size_t(done.y / given.heads) * given.queries + done.x;
        uint4* out = given.out + (first_row * given.heads + done.y % given.heads) * UNITS + unit;
        UNROLL for (int turn = 0; turn < ROOM_UNITS / 2; ++turn) {
            const int row = (turn * 32 + lane) / ROOM_UNITS;
            const uint4 numbers = load_shared(unit_of(staging, warp * 16 + row, unit));
            if (done.x + row < given.queries && unit < UNITS) store_global(out + row * given.heads * UNITS, numbers);
        }
    }

    // The warpgroups take turns at the tensor cores, so that one weighs while the other multiplies.
    DEVICE void await_turn() const {
        if constexpr (TAKES_TURNS) sync_at(1 + warp / 4, CONSUMERS);
    }

    DEVICE void end_turn() const {
        if constexpr (TAKES_TURNS) pass_by(2 - warp / 4, CONSUMERS);
    }

    DEVICE Ring next_slot() {
        const Ring slot = ring.take();
        slot.await_rows();
        return slot;
    }

    // One stream of blocks: a tile's last values are added while the next tile's first keys are weighed.
    DEVICE void operator()() {
        take_tile(next_slot());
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
            await_products<1>();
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
            if (is_new) store(done);
            else if (__any_sync(WARP, softmax.kept[0] != 1 || softmax.kept[1] != 1))
                UNROLL for (int i = 0; i < ROOM / 2; ++i) sums[i] *= softmax.kept[i / 2 % 2];
        }
        if (warp < 4) await_turn();
        add_values(values, adds);
        await_products<0>();
        pin(sums);
        store(done);
    }
};

extern "C" __global__ __launch_bounds__(CONSUMERS + PRODUCERS, 1) void attend(const __grid_constant__ Arguments given) {
    if (threadIdx.x < SLOTS) {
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
