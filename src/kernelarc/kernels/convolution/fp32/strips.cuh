// How halo.cu finishes, pools and stores its sums.
#pragma once
#include "tiles.cuh"

enum Pooling { unpooled, max_pool2d, avg_pool2d };

// A thread's results of one channel: `at(run, 0)` and `at(run, 1)`.
struct Strip {
    float* sums;
    int sample, channel, y, x;

    static constexpr int RUN_Y = IS_LINE ? 0 : 1, RUN_X = IS_LINE ? 8 : 0;

    DEVICE float& at(int run, int side) const { return sums[4 * run + side]; }
    DEVICE bool has_channel() const { return OUTPUTS >= BLOCK_M || channel < OUTPUTS; }

    DEVICE bool has(int run, int side) const {
        const bool has_row = SIZE_Y % TILE_Y == 0 || y + run * RUN_Y < SIZE_Y;
        return has_channel() && has_row && (SIZE_X % TILE_X == 0 || x + run * RUN_X + side < SIZE_X);
    }

    DEVICE void finish(const Tensors& given, const Channel& steps) const {
        const float* const added = given.residual + PLACE(ADDED, sample, channel, y, x);
        UNROLL for (int run = 0; run < ROWS; ++run) UNROLL for (int side = 0; side < 2; ++side) {
            const bool adds = RESIDUAL && has(run, side);
            const float residual = adds ? added[PLACE(ADDED, 0, 0, run * RUN_Y, run * RUN_X + side)] : 0;
            at(run, side) = steps.finished(at(run, side), residual);
        }
    }

    DEVICE void store(const Tensors& given) const {
        float* const first = given.out + PLACE(OUT, sample, channel, y, x);
        UNROLL for (int run = 0; run < ROWS; ++run) {
            float* const pair = first + PLACE(OUT, 0, 0, run * RUN_Y, run * RUN_X);
            if constexpr (OUT_X == 1 && SIZE_X % 2 == 0) {
                if (has(run, 0)) *reinterpret_cast<float2*>(pair) = {at(run, 0), at(run, 1)};
            } else {
                UNROLL for (int side = 0; side < 2; ++side) if (has(run, side)) pair[side * OUT_X] = at(run, side);
            }
        }
    }

    static DEVICE float pooled(float one, float other) {
        return POOLING == avg_pool2d ? one + other : larger(one, other);
    }

    DEVICE void store_pooled(const Tensors& given) const {
        float* const first = given.out + PLACE(OUT, sample, channel, y / 2, x / 2);
        UNROLL for (int run = 0; run < ROWS; run += 2) {
            const float all = pooled(pooled(pooled(at(run, 0), at(run, 1)), at(run + 1, 0)), at(run + 1, 1));
            if (has(run + 1, 1)) first[run / 2 * OUT_Y] = POOLING == avg_pool2d ? all / 4 : all;
        }
    }

    // A line may start anywhere. So a warp stores its 8 lines one by one, in whole sectors of 32 bytes.
    DEVICE void store_lines(const Tensors& given) const {
        const int lane = threadIdx.x % 32, left = x - lane % 4 * 2, count = min(MMA_N, SIZE_X - left);
        float* const staged = &shared<float>(STAGED_AT) + threadIdx.x / 32 * 8 * STAGED_PITCH;
        float2* const own = reinterpret_cast<float2*>(staged + lane / 4 * STAGED_PITCH) + lane % 4;
        __syncwarp();
        UNROLL for (int run = 0; run < ROWS; ++run) own[4 * run] = {at(run, 0), at(run, 1)};
        __syncwarp();
        _Pragma("unroll 4") for (int line = 0; line < 8; ++line) {
            constexpr int STORES = (MMA_N + (SIZE_X % 8 ? 7 : 0) + 31) / 32;
            const int of = channel - lane / 4 + line;
            const long long start = PLACE(OUT, sample, of, 0, left);
            const int first = SIZE_X % 8 ? lane - (start & 7) : lane;
            const unsigned end = of < OUTPUTS ? count : 0;
            float* const to = settled(given.out + start + first);
            float results[STORES];
            UNROLL for (int at = 0; at < STORES; ++at) results[at] = staged[line * STAGED_PITCH + first + 32 * at];
            pin(results);
            UNROLL for (int at = 0; at < STORES; ++at) if (first + 32 * at < end) to[32 * at] = results[at];
        }
    }
};
