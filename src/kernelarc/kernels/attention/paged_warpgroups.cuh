// What the tiled kernels share. In each, one warpgroup gathers rows into shared memory, and two compute.
#pragma once
#include "../cuda/from_registers.cuh"
#include "paged_rows.cuh"
#include "paged_tiles.cuh"

constexpr int PRODUCERS = 128, CONSUMERS = 256;
constexpr int PANEL = ROWS * 128;  // 64 columns of a slot
constexpr int NUMBERS = SHARED_BYTES - 16;  // two of the queue, and two flags

DEVICE Address unit_of(Address slot, int row, int unit) { return slot + unit / 8 * PANEL + swizzled(row, unit % 8); }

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

DEVICE void clear_flags() {
    FalsePage::set_if(threadIdx.x == 0, 0);
    Marks::set_if(threadIdx.x == 0, 0);
}

// The producers' tiles: the block's own, and then those that it takes from a counter, or else is dealt.
struct Queue {
    int number = blockIdx.x, round = 0, later;

    DEVICE void ask(const Arguments& given) {
        later = threadIdx.x == CONSUMERS && given.taken ? atomicAdd(given.taken, 1) : 0;
    }

    // That hides the wait for the counter. But parts are few and long, and must go to the blocks that are free first.
    DEVICE void ask_ahead(const Arguments& given) {
        if (!SPLITS) ask(given);
    }

    DEVICE void advance(const Arguments& given) {
        if (SPLITS) ask(given);
        int& next = reinterpret_cast<int*>(shared_bytes + NUMBERS)[round];
        if (threadIdx.x == CONSUMERS) next = given.taken ? gridDim.x + later : number + gridDim.x;
        sync_threads(PRODUCERS);
        number = next;
        round ^= 1;
    }
};

// The running softmax of a thread's two rows, in base 2.
struct Softmax {
    static constexpr float HEADROOM = 8;  // weights up to 256 are safe in FP16
    float level[2] = {LOWEST, LOWEST}, total[2] = {}, kept[2];

    // A level is raised only when a score is far over it, so that the sums seldom need scaling.
    DEVICE void weigh(float (&scores)[ROWS / 2], float factor) {
        UNROLL for (int row = 0; row < 2; ++row) {
            float peaks[2] = {scores[2 * row], scores[2 * row + 1]};
            // This changes no peak. It holds the second row back, to run beside the first row's exponentials.
            if (row) UNROLL for (float& peak : peaks) peak = fmaxf(peak, level[0] + MINUS_INFINITY);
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

// A consumer's two rows of a tile. Where a tile has only 64 rows, both warpgroups hold them.
struct Rows {
    const Arguments& given;
    const int lane = threadIdx.x % 32, warp = uniform(ROWS == 64 ? threadIdx.x / 32 % 4 : threadIdx.x / 32);
    const int own_row = warp * 16 + lane / 4;
    // A row's peak is taken before scaling, and hidden scores are infinite, so the factor must be positive.
    const float factor = fmaxf(fabsf(given.scale), 1e-30f);
    Pair weights[ROWS / 16][4];
    float scores[ROWS / 2], shares[2];
    Tile tile;
    Softmax softmax;

    DEVICE void weigh(int first_key) {
        if (first_key + ROWS - 1 > tile.last_seen(warp * 16)) UNROLL for (int row = 0; row < 2; ++row) {
            const int last_seen = tile.last_seen(own_row + 8 * row) - first_key - lane % 4 * 2;
            UNROLL for (int i = 0; i < ROWS / 4; ++i)
                if (i / 2 * 8 + i % 2 > last_seen) scores[i / 2 * 4 + 2 * row + i % 2] = MINUS_INFINITY;
        }
        softmax.weigh(scores, factor);
    }

    DEVICE void round_weights() {
        UNROLL for (int i = 0; i < ROWS / 4; ++i) weights[i / 4][i % 4] = rounded(scores[2 * i], scores[2 * i + 1]);
    }

    template <int COUNT> DEVICE void follow_levels(float (&sums)[COUNT]) const {
        if (__any_sync(WARP, softmax.kept[0] != 1 || softmax.kept[1] != 1))
            UNROLL for (int i = 0; i < COUNT; ++i) sums[i] *= softmax.kept[i / 2 % 2];
    }

    DEVICE void close_softmax() {
        UNROLL for (int row = 0; row < 2; ++row) {
            const float total = sum_in_quad(softmax.total[row]), lse = softmax.level[row] + __log2f(total);
            const bool is_trusted = (fabsf(softmax.level[row]) < LARGEST_LEVEL) & !FalsePage::is_set();
            shares[row] = __fdividef(1, is_trusted ? total : NOT_A_NUMBER);
            if (tile.query(own_row + 8 * row) < tile.end && lane % 4 == 0)
                tile.lse(given, own_row + 8 * row) = tile.is_partial() ? lse : lse * given.lse_factor;
        }
    }

    template <int COUNT> DEVICE void mark_doubtful_rows(const Tile& done, const float (&sums)[COUNT]) const {
        float parts[4] = {};
        UNROLL for (int i = 0; i < COUNT; ++i) parts[i % 4] += sums[i];
        UNROLL for (int row = 0; row < 2; ++row) {
            const float whole = sum_in_quad(parts[2 * row] + parts[2 * row + 1]) * shares[row];
            const bool is_marked = !isfinite(whole) & (done.query(own_row + 8 * row) < done.end) & (lane % 4 == 0);
            Marks::set_if(is_marked);
            if (is_marked) done.lse(given, own_row + 8 * row) = __uint_as_float(own_mark());
        }
    }

    // Through the warp's own rows of `staging`, so that neighbouring lanes write neighbouring numbers.
    template <int COLUMNS>
    DEVICE void store_rows(const Tile& done, const float (&sums)[COLUMNS / 2], Address staging, int first_unit) const {
        constexpr int ROW_UNITS = COLUMNS / 8;
        mark_doubtful_rows(done, sums);
        pin(staging);  // or its addresses are worked out ahead, and take the registers of the sums
        __syncwarp();
        UNROLL for (int slice = 0; slice < COLUMNS / 16; ++slice) {
            Pair pairs[4];
            UNROLL for (int i = 0; i < 4; ++i) {
                const float* two = sums + 8 * slice + 2 * i;
                pairs[i] = rounded(two[0] * shares[i % 2], two[1] * shares[i % 2]);
            }
            store_blocks(unit_of(staging, warp * 16 + lane % 16, 2 * slice + lane / 16), pairs);
        }
        __syncwarp();
        const auto row_in = [&](int turn) { return warp * 16 + (turn * 32 + lane) / ROW_UNITS; };
        const int unit = lane % ROW_UNITS;
        uint4 units[ROW_UNITS / 2];
        UNROLL for (int turn = 0; turn < ROW_UNITS / 2; ++turn)
            units[turn] = load_shared(unit_of(staging, row_in(turn), unit));
        UNROLL for (int turn = 0; turn < ROW_UNITS / 2; ++turn)
            if (done.query(row_in(turn)) < done.end && first_unit + unit < UNITS)
                store_global(done.out(given, row_in(turn)) + first_unit + unit, units[turn]);
    }
};
