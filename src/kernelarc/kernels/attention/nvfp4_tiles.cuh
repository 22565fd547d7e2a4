// What a launch tells the NVFP4 kernels, and how keys and values lie in their tiles.
//
// Of each 64 columns, a product gives a thread every fourth pair. Keys and features are stored in the order that makes
// those 16 neighbours: a block to quantise with no other thread's help, and 32 bytes of the mask or of a result.
//
// nvfp4_hopper.py defines the macros: TYPE, SIZE, PER_HEAD, BY_RECIPROCAL and BF16_FACTOR; and for a pass IS_SECOND
// and MASKED.
#pragma once
#include "nvfp4_format.cuh"

constexpr int KEYS = 64, PANEL = KEYS * 128, PANELS = (SIZE + 63) / 64, OPERAND = PANELS * PANEL;  // in bytes
enum Operand { Q, K, V, P, OPERAND_COUNT };

struct Strided {
    const char* start;
    long long strides[3];  // in bytes

    DEVICE const char* row(int plane, int heads, int row) const {
        return start + plane / heads * strides[0] + plane % heads * strides[1] + row * strides[2];
    }
};

struct Arguments {
    Strided q, k, v, mask;
    char* tiles;  // for each key head and each KEYS keys: the keys, and then the values
    float* largest;
    float2* statistics;  // each row's peak, and its weight
    char *out, *weights;
    int batch, kv_heads, group, queries, keys;
    float scale;

    DEVICE int across() const { return (keys + KEYS - 1) / KEYS; }
    DEVICE float& largest_of(Operand operand, int plane) const {
        return largest[operand + (PER_HEAD ? plane * OPERAND_COUNT : 0)];
    }
};

// By a whole warp. Magnitudes sort as their bits do, with NaN on top. An earlier reading spares most of the atomics.
DEVICE void raise_largest(float& largest, float earlier, unsigned bits) {
    bits = __reduce_max_sync(WARP, bits);
    if (threadIdx.x % 32 == 0 && bits > __float_as_uint(earlier))
        atomicMax(reinterpret_cast<unsigned*>(&largest), bits);
}

DEVICE void load_block(Block& block, const char* from, bool exists, Pair otherwise = 0) {
    UNROLL for (int half = 0; half < 2; ++half) {
        uint4 four = {otherwise, otherwise, otherwise, otherwise};
        if (exists) four = __ldg(reinterpret_cast<const uint4*>(from) + half);
        Pair* to = block + 4 * half;
        to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    }
}
