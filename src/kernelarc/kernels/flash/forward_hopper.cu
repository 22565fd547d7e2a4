// The forward pass for Hopper. One warp fetches the blocks of keys and values that any strip of the tile sees. Each of
// the other warpgroups has one strip, passes over the blocks that it does not see, and weighs one block's scores while
// the tensor cores add the values of the block before.
#include "forward_producer.cuh"

constexpr int WORDS = KEYS / 32, UNITS = SIZE / 8;
constexpr float LN_2 = 0.6931471805599453f;

// One block's bits for a thread's two rows. Each of the four lanes that share those rows holds one word of each.
struct Bits {
    unsigned rows[2];

    // With the thread's own first column in bit 0.
    DEVICE unsigned word(int row, int word) const {
        return __shfl_sync(WARP, rows[row], word, WORDS) >> threadIdx.x % 4 * 2;
    }
};

struct Consumer {
    const Arguments& given;
    const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
    float scores[KEYS / 2], sums[ROOM / 2];
    Pair weights[KEYS / 16][4];
    float level[2], total[2], kept[2];  // the running softmax of the thread's two rows, in powers of two
    Bits seen, keep;
    Ring ring;
    Address queries;
    Strip strip;

    DEVICE int own_query(int row) const { return strip.first + warp % 4 * 16 + lane / 4 + 8 * row; }

    DEVICE Bits read_bits(const unsigned* bits, int matrix, int block) const {
        const size_t word = (size_t(matrix) * given.blocks + block) * WORDS + lane % 4;
        const unsigned* own = bits + word * given.padded_queries + own_query(0);
        return {__ldcg(own), __ldcg(own + 8)};
    }

    // Awaits the next keys, and returns what they are to this strip.
    DEVICE int next_kind() const {
        ring.await_rows();
        return uniform(ring.note().kinds) >> warp / 4 * 2 & 3;
    }

    DEVICE void fetch_bits(int kind, int block) {
        if constexpr (DROPS) keep = read_bits(given.keep, strip.batch * given.heads + strip.head, block);
        if (kind == FULL) return;
        if constexpr (MASKS) seen = read_bits(given.bits, strip.batch * given.mask_step, block);
        else UNROLL for (int row = 0; row < 2; ++row) {
            const int count = stop_of(given, own_query(row)) - block * KEYS - lane % 4 * 32;
            seen.rows[row] = __funnelshift_lc(~0u, 0, max(count, 0));
        }
    }

    DEVICE void hide() {
        UNROLL for (int word = 0; word < WORDS; ++word) UNROLL for (int row = 0; row < 2; ++row) {
            const unsigned own = seen.word(row, word);
            UNROLL for (int i = 0; i < 8; ++i)
                if (!(own >> (i / 2 * 8 + i % 2) & 1)) scores[16 * word + i / 2 * 4 + 2 * row + i % 2] = MINUS_INFINITY;
        }
    }

    DEVICE void weigh(int kind) {
        pin(scores);
        if (kind != FULL) hide();
        float base[2];
        UNROLL for (int row = 0; row < 2; ++row) {
            float peaks[2] = {scores[2 * row], scores[2 * row + 1]};
            UNROLL for (int i = 2; i < KEYS / 4; ++i)
                peaks[i % 2] = fmaxf(peaks[i % 2], scores[i / 2 * 4 + 2 * row + i % 2]);
            const float raised = fmaxf(level[row], largest_in_quad(fmaxf(peaks[0], peaks[1])) * given.factor);
            base[row] = raised == MINUS_INFINITY ? 0 : raised;
            kept[row] = power_of_two(level[row] - base[row]);
            level[row] = raised;
            total[row] *= kept[row];
        }
        UNROLL for (int i = 0; i < KEYS / 2; ++i)
            total[i / 2 % 2] += scores[i] = power_of_two(fmaf(scores[i], given.factor, -base[i / 2 % 2]));
    }

    DEVICE void round_weights() {
        UNROLL for (int i = 0; i < KEYS / 4; ++i) weights[i / 4][i % 4] = rounded(scores[2 * i], scores[2 * i + 1]);
        if constexpr (DROPS) UNROLL for (int word = 0; word < WORDS; ++word) UNROLL for (int row = 0; row < 2; ++row) {
            // A pair's two bits move to the top of their byte, from where one instruction spreads each over 16 bits.
            const unsigned own = keep.word(row, word);
            UNROLL for (int byte = 0; byte < 4; ++byte) {
                const Pair stays = permuted(own << 7, own << 6, 0xcc88 + 0x1111 * byte);
                weights[2 * word + byte / 2][byte % 2 * 2 + row] &= stays;
            }
        }
    }

    DEVICE void score(Ring keys) {
        pin(scores);
        queue_shared_product<false, ROOM / 16, STRIP_PANEL, KEY_PANEL>(scores, queries, keys.rows());
    }

    DEVICE void add_values(Ring values) { queue_product<true, KEY_PANEL>(sums, weights, values.rows(), true); }

    DEVICE void rescale() {
        UNROLL for (int i = 0; i < ROOM / 2; ++i) sums[i] *= kept[i / 2 % 2];
    }

    // Takes blocks until the strip does not see one, and returns how many are then left.
    DEVICE int take_run(int kind, int left) {
        Ring keys = ring.take();
        score(keys);
        fetch_bits(kind, keys.note().block);
        await_products<0>();
        keys.release();
        weigh(kind);
        rescale();
        round_weights();
        Ring values = ring.take();
        values.await_rows();
        _Pragma("unroll 1") while (--left && (kind = next_kind()) != EMPTY) {
            keys = ring.take();
            pin(sums), pin(weights);
            score(keys);
            add_values(values);
            fetch_bits(kind, keys.note().block);
            await_products<1>();
            keys.release();
            weigh(kind);
            // No total is negative. Unless a wait depends on them, ptxas awaits the products before it weighs.
            const Ring next_values = ring.take();
            await(next_values.full(), next_values.parity ^ (total[0] + total[1] < 0));
            await_products<0>();
            pin(sums), pin(weights);
            values.release();
            values = next_values;
            rescale();
            round_weights();
        }
        add_values(values);
        await_products<0>();
        pin(sums);
        values.release();
        return left;
    }

    DEVICE void pass_block() {
        UNROLL for (int slot = 0; slot < 2; ++slot) {
            ring.await_rows();
            __syncwarp();
            ring.take().release();
        }
    }

    // Through the warp's own rows of the queries, so that whole rows are written together.
    DEVICE void store() {
        constexpr int ROW_UNITS = ROOM / 8;
        unsigned lane = this->lane;
        pin(lane);  // or its addresses would each hold a register throughout
        float shares[2];
        UNROLL for (int row = 0; row < 2; ++row) {
            const float sum = sum_in_quad(total[row]);
            shares[row] = sum == 0 ? 0 : given.keep_scale / sum;
            if (lane % 4 == 0 && own_query(row) < given.queries)
                given.log_sums[size_t(strip.batch * given.heads + strip.head) * given.queries + own_query(row)] =
                    sum == 0 ? -MINUS_INFINITY : (level[row] + __log2f(sum)) * LN_2;
        }
        const int first = warp % 4 * 16;
        UNROLL for (int slice = 0; slice < ROOM / 16; ++slice) {
            Pair pairs[4];
            UNROLL for (int i = 0; i < 4; ++i) {
                const float* two = sums + 8 * slice + 2 * i;
                pairs[i] = rounded(two[0] * shares[i % 2], two[1] * shares[i % 2]);
            }
            store_blocks(own_unit(first + lane % 16, 2 * slice + lane / 16), pairs);
        }
        __syncwarp();
        const int unit = lane % ROW_UNITS;
        const size_t position = size_t(strip.batch) * given.queries + strip.first;
        uint4* out = given.out + (position * given.heads + strip.head) * UNITS;
        UNROLL for (int turn = 0; turn < ROW_UNITS / 2; ++turn) {
            const int row = first + (turn * 32 + lane) / ROW_UNITS;
            const uint4 numbers = load_shared(own_unit(row, unit));
            if (strip.first + row < given.queries && unit < UNITS)
                store_global(out + row * given.heads * UNITS + unit, numbers);
        }
        show_to_engines();
        __syncwarp();
    }

    DEVICE Address own_unit(int row, int unit) const {
        return queries + unit / 8 * STRIP_PANEL + swizzled(row, unit % 8);
    }

    DEVICE void operator()() {
        _Pragma("unroll 1") for (int round = 0; tile_of(round) < given.tiles; ++round) {
            const Ring held = queries_of(round);
            held.await_rows();
            strip = strip_note(round, warp / 4);
            queries = held_rows(round, warp / 4);
            UNROLL for (int row = 0; row < 2; ++row) level[row] = MINUS_INFINITY, total[row] = 0;
            UNROLL for (int i = 0; i < ROOM / 2; ++i) sums[i] = 0;
            _Pragma("unroll 1") for (int left = uniform(strip.blocks); left;) {
                if (const int kind = next_kind(); kind == EMPTY) pass_block(), --left;
                else left = take_run(kind, left);
            }
            store();
            held.release();
        }
    }
};

extern "C" __global__ __launch_bounds__(CONSUMERS + PRODUCERS, 1) void attend(const __grid_constant__ Arguments given) {
    if (threadIdx.x < SLOTS + 2) {
        const Ring ring{int(threadIdx.x)};
        init_barrier(ring.full(), 1);
        init_barrier(ring.empty(), CONSUMERS / 32);
    } else if (threadIdx.x == 32) {
        prefetch(given.q), prefetch(given.k), prefetch(given.v);
    }
    __syncthreads();
    await_previous_kernel();
    if (uniform(threadIdx.x) >= CONSUMERS) {
        give_registers<STRIPS == 3 ? 32 : 40>();
        if (uniform(threadIdx.x / 32) == CONSUMERS / 32) Producer{given}();
    } else {
        take_registers<STRIPS == 3 ? 160 : 232>();
        Consumer{given}();
    }
}
