// A row's statistics on their way from the threads of one_pass.cuh to all blocks of its matrix.
#pragma once
#include "one_pass_memory.cuh"

#define MINUS_INFINITY __uint_as_float(0xff800000)

// What some of a row's keys give. With a softmax, the sum and the weights' total are relative to the peak.
struct Row {
    float numbers[ROW_NUMBERS];
};
enum { SUM, PEAK, TOTAL };

DEVICE float weight_of(float score, float peak) { return __expf(score - (peak == MINUS_INFINITY ? 0 : peak)); }

// It adds in a fixed order.
template <int COUNT> DEVICE Row merged(const Row (&parts)[COUNT]) {
    Row row = {};
    if constexpr (SOFTMAX) {
        row.numbers[PEAK] = MINUS_INFINITY;
        UNROLL for (const Row& part : parts) row.numbers[PEAK] = fmaxf(row.numbers[PEAK], part.numbers[PEAK]);
        UNROLL for (const Row& part : parts) {
            const float weight = weight_of(part.numbers[PEAK], row.numbers[PEAK]);
            row.numbers[SUM] += weight * part.numbers[SUM];
            row.numbers[TOTAL] += weight * part.numbers[TOTAL];
        }
    } else {
        UNROLL for (const Row& part : parts) row.numbers[SUM] += part.numbers[SUM];
    }
    return row;
}

// Eight lanes share eight queries. Each round halves both, until a lane has the warp's part of query `lane / 4`.
template <bool IS_PEAK> DEVICE float across_lanes(float (&parts)[8], unsigned lane) {
    UNROLL for (int width = 4; width; width /= 2) UNROLL for (int i = 0; i < width; ++i) {
        const bool is_upper = lane & 4 * width;
        const float traded = __shfl_xor_sync(WARP, is_upper ? parts[i] : parts[i + width], 4 * width);
        const float own = is_upper ? parts[i + width] : parts[i];
        parts[i] = IS_PEAK ? fmaxf(own, traded) : own + traded;
    }
    return parts[0];
}

// A number is its own flag, so there is no fence. Zero is posted as -0.
DEVICE void post(float* place, Row part) {
    UNROLL for (int number = 0; number < ROW_NUMBERS; ++number) {
        const unsigned bits = part.numbers[number] == 0 ? 0x80000000 : __float_as_uint(part.numbers[number]);
        asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(place + number * STEPS * STEP), "r"(bits) : "memory");
    }
}

// Waits until so many blocks have posted.
template <int COUNT> DEVICE Row gather(const float* first) {
    constexpr int PATIENCE = 1 << 25;  // about a minute
    for (int tries = 0; tries < PATIENCE; ++tries) {
        Row parts[COUNT];
        UNROLL for (int block = 0; block < COUNT; ++block) UNROLL for (int number = 0; number < ROW_NUMBERS; ++number)
            asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];"
                         : "=f"(parts[block].numbers[number])
                         : "l"(first + block * POSTED + number * STEPS * STEP) : "memory");
        bool has_all = true;
        UNROLL for (const Row& part : parts) UNROLL for (float number : part.numbers)
            has_all &= __float_as_uint(number) != 0;
        if (__all_sync(WARP, has_all)) return merged(parts);
    }
    __trap();
}

// One warp's job. This block's own part is among those that it waits for. So it cannot overtake the readers of a slot.
DEVICE void collect_sums(const Arguments& given) {
    constexpr int AT_ONCE = SOFTMAX ? (IS_LONG ? 12 : 8) : (IS_LONG ? 32 : 16);
    constexpr int LAST = (BLOCKS - 1) / AT_ONCE * AT_ONCE;
    const Course course;
    const int lane = threadIdx.x % 32;
    _Pragma("unroll 1") for (int tile = 0; tile < course.count; ++tile) {
        const float* parts = course.parts(given, tile);
        Row row = gather<BLOCKS - LAST>(parts + LAST * POSTED);
        _Pragma("unroll 1") for (int block = 0; block < LAST; block += AT_ONCE) {
            const Row both[] = {row, gather<AT_ONCE>(parts + block * POSTED)};
            row = merged(both);
        }
        if constexpr (SOFTMAX) {  // from here on, the total's place holds the peak's share
            row.numbers[TOTAL] = quotient(1, row.numbers[TOTAL]);
            row.numbers[SUM] *= row.numbers[TOTAL];
        }
        UNROLL for (int number = 0; number < ROW_NUMBERS; ++number)
            at<float>(sums_of(tile, number) + 4 * lane) = row.numbers[number];
        arrive(sums_barrier(tile));
        const int query = course.query(tile) + lane;
        if (given.sums && course.block == 0 && query < QUERIES)
            given.sums[size_t(course.matrix(tile)) * QUERIES + query] = row.numbers[SUM];
    }
}
