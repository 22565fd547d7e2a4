// What a thread of backward_hopper.cu does to its elements of a tile, between the products.
//
// A tile is [keys, queries]. A thread has 32 elements of it: for each unit of 8 queries, two queries of two keys.
#pragma once
#include "backward_hopper_memory.cuh"

// A level or a delta for each of a thread's queries.
struct Statistic {
    float4 slices[4];

    template <int FIRST, int END> DEVICE void read(int place) {
        UNROLL for (int slice = FIRST; slice < END; ++slice)
            slices[slice] = at<float4>(place + 64 * slice + threadIdx.x % 4 * 16);
    }

    DEVICE float of(int element) const {
        const float4 four = slices[element / 8];
        return element % 8 < 4 ? (element % 2 ? four.y : four.x) : (element % 2 ? four.w : four.z);
    }
};

struct Elements {
    const Arguments& given;
    const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;

    DEVICE int own_key() const { return 16 * warp + lane / 4; }  // the other is 8 further

    DEVICE void read_bits(bool (&bits)[4], int tile, int unit) const {
        const uint2 words = at<uint2>(tile + warp / 2 * 4 * STEP + 32 * unit + lane % 4 * 8);
        UNROLL for (int i = 0; i < 4; ++i) bits[i] = (i % 2 ? words.y : words.x) & (i / 2 ? 256 : 1) << own_key() % 32;
    }

    // Queries that do not exist need none of this, since their level is infinite.
    DEVICE void hide(float (&scores)[32], Stage stage, int first_query, int block) const {
        if constexpr (MASKS) {
            UNROLL for (int unit = 0; unit < 8; ++unit) {
                bool is_visible[4];
                read_bits(is_visible, stage.visible(), unit);
                UNROLL for (int i = 0; i < 4; ++i)
                    if (!is_visible[i]) scores[4 * unit + i] = MINUS_INFINITY;
            }
        } else {
            UNROLL for (int row = 0; row < 2; ++row) {
                const int key = block * KEPT + own_key() + 8 * row;
                const int hidden = key >= given.keys ? STEP : given.is_causal ? key - first_query - lane % 4 * 2 : 0;
                UNROLL for (int i = 0; i < 16; ++i)
                    if (i / 2 * 8 + i % 2 < hidden) scores[i / 2 * 4 + 2 * row + i % 2] = MINUS_INFINITY;
            }
        }
    }

    DEVICE void weigh(float (&scores)[32], const Statistic& levels) const {
        UNROLL for (int i = 0; i < 32; ++i) scores[i] = power_of_two(scores[i] * given.binary_scale - levels.of(i));
    }

    // Rounds the weights that dropout keeps, and the scores' gradient before its scale.
    DEVICE void differentiate(Pair (&for_values)[4][4], Pair (&for_keys)[4][4], const float (&weights)[32],
                              const float (&of_weights)[32], const Statistic& deltas, Stage stage) const {
        UNROLL for (int unit = 0; unit < 8; ++unit) {
            bool is_kept[4] = {true, true, true, true};
            if constexpr (DROPS) read_bits(is_kept, stage.kept(), unit);
            float kept[4], of_scores[4];
            UNROLL for (int i = 0; i < 4; ++i) {
                const int element = 4 * unit + i;
                const float gradient = DROPS ? of_weights[element] * given.keep_scale : of_weights[element];
                const float delta = deltas.of(element);
                of_scores[i] = weights[element] * (is_kept[i] ? gradient - delta : -delta);
                kept[i] = is_kept[i] ? weights[element] : 0;
            }
            UNROLL for (int row = 0; row < 2; ++row) {
                for_values[unit / 2][unit % 2 * 2 + row] = rounded(kept[2 * row], kept[2 * row + 1]);
                for_keys[unit / 2][unit % 2 * 2 + row] = rounded(of_scores[2 * row], of_scores[2 * row + 1]);
            }
        }
    }
};
