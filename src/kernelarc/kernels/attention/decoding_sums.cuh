// Attention over some of a row's keys, and how such partial sums become its result.
//
// decoding_launch.py defines the macros: TYPE, SIZE, KV_HEADS and GROUP.
#pragma once
#include "../cuda/warps.cuh"

constexpr int HEADS = KV_HEADS * GROUP;
constexpr int FOURS = SIZE / 4;  // a thread merges four numbers of a head
constexpr float LOWEST = -0x1.fffffep127f;  // a peak to start from, which a score of -inf can be taken from
constexpr float LOG2_E = 1.4426950408889634f;

// The difference comes first, so that a huge score cancels against its peak exactly.
DEVICE float weight_of(float score, float peak) { return power_of_two((score - peak) * LOG2_E); }

struct Partial {
    float4 sums = {};
    float2 level = {LOWEST, 0};  // the largest score, and the sum of the weights
};

template <int COUNT, typename Read> DEVICE Partial merged(Read read) {
    Partial each[COUNT];
    Partial all;
    UNROLL for (int i = 0; i < COUNT; ++i) {
        each[i] = read(i);
        all.level.x = fmaxf(all.level.x, each[i].level.x);
    }
    UNROLL for (int i = 0; i < COUNT; ++i) {
        const float weight = weight_of(each[i].level.x, all.level.x);
        all.level.y += weight * each[i].level.y;
        all.sums.x += weight * each[i].sums.x;
        all.sums.y += weight * each[i].sums.y;
        all.sums.z += weight * each[i].sums.z;
        all.sums.w += weight * each[i].sums.w;
    }
    return all;
}

// A row's keys fall into parts, each of which a cluster takes. Each part has a slot for its partial sums.
struct Part {
    int row, first_slot, index, count;
};

struct Results {
    uint2* out;      // [rows, heads, fours]
    float* lse;      // [rows, heads], or null
    float4* sums;    // [slots, heads, fours]. This and the next two are null if no row can have several parts
    float2* levels;  // [slots, heads]
    int2* slots;     // each row's first, and their count
    float hidden_row;  // the result where no key has a weight
    float lse_factor;

    DEVICE void finish(int row, int head, int four, Partial all) const {
        const size_t place = size_t(row) * HEADS + head;
        const float share = all.level.y == 0 ? hidden_row : __fdividef(1, all.level.y);
        const float4 sums = all.sums;
        out[place * FOURS + four] = {rounded(sums.x * share, sums.y * share), rounded(sums.z * share, sums.w * share)};
        if (lse && four == 0) lse[place] = (all.level.x + __logf(all.level.y)) * lse_factor;
    }

    DEVICE void store(Part part, int head, int four, Partial partial) const {
        if (slots && part.index == 0 && head == 0 && four == 0) slots[part.row] = {part.first_slot, part.count};
        if (part.count == 1) return finish(part.row, head, four, partial);
        const size_t place = size_t(part.first_slot + part.index) * HEADS + head;
        sums[place * FOURS + four] = partial.sums;
        if (four == 0) levels[place] = partial.level;
    }
};
