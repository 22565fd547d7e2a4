// What one build of one_pass.cuh is, what a launch tells it, and where things lie in shared memory.
//
// one_pass.py defines the macros. Sizes: QUERIES, KEYS, VALUE_SIZE, KEY_SIZE, HEADS, SPLITS, STAGES and LAG.
// Results: OF_VALUES, OF_KEYS, OF_QUERIES, OF_OUTPUT and OF_SCORES, each 0 or the bytes of its elements.
// Operands: TYPE. So many numbers of it stand for one in the output's gradient, and in the tiles of each matmul:
// GRADIENT_PARTS, OF_VALUES_PARTS, OF_KEYS_PARTS and ADDED_PARTS.
// Weights: SCORES if it multiplies queries and keys, and SOFTMAX if it finds their statistics too.
// Loads: LOAD_COUNT, and TILE_BYTES for a tile of each. STASH_BYTES hold what a tile needs later.
#pragma once
#include "../cuda/from_registers.cuh"

constexpr int KEPT = 128, STEP = 32;  // keys of a block, and queries of a tile
constexpr int BLOCKS = (KEYS + KEPT - 1) / KEPT, STEPS = (QUERIES + STEP - 1) / STEP;  // for each matrix
constexpr int CONSUMERS = 256, COPIERS = 96;
constexpr int ROW_NUMBERS = SOFTMAX ? 3 : 1, POSTED = ROW_NUMBERS * STEPS * STEP;  // by a block, for each matrix
constexpr bool IS_LONG = BLOCKS * ROW_NUMBERS > 32;  // the warp that collects the parts then needs more registers
constexpr bool KEEPS_KEYS = OF_QUERIES || SCORES, LATE_VALUES = OF_VALUES && SOFTMAX;

// One axis along which a batch of matrices moves. Consecutive matrices repeat if `divisor` is over 1.
struct Axis {
    int divisor, size;
    long long bytes;

    DEVICE constexpr int index(int matrix) const { return unsigned(matrix) / divisor % size; }
};

struct Batch {
    Axis outer, middle, inner;

    DEVICE constexpr long long offset(int matrix) const {
        return outer.index(matrix) * outer.bytes + middle.index(matrix) * middle.bytes +
               inner.index(matrix) * inner.bytes;
    }
};

// A tensor that broadcasts to [queries, keys]. A tile of it keeps each row's distance from a multiple of 16 bytes.
struct Load {
    Batch batch;
    long long row_bytes;
    int key_bytes;    // 0 if all keys share an element
    bool is_aligned;  // that distance is always 0
    int place;        // among a stage's tiles

    DEVICE constexpr int pitch() const { return KEPT * key_bytes + 16; }
};

constexpr int MOST_LOADS = 4;

struct Arguments {
    TensorMap gradient[GRADIENT_PARTS], value, query, key, late_query, of_queries, of_output;
    const char* loads[MOST_LOADS];
    char *of_values, *of_keys, *of_scores;
    float* sums;
    float* parts;  // [matrices, BLOCKS, POSTED], and zero at first
};

// The tiles that a block passes over: those of HEADS matrices in turn, or one of SPLITS runs of a matrix's.
struct Course {
    const int block = blockIdx.x % BLOCKS, own = blockIdx.x / BLOCKS;
    const int begin = own % SPLITS * STEPS / SPLITS;
    const int count = HEADS * ((own % SPLITS + 1) * STEPS / SPLITS - begin);
    const int lag = min(LAG, count);

    DEVICE int matrix(unsigned tile) const { return own / SPLITS * HEADS + (HEADS > 1 ? tile / STEPS : 0); }
    DEVICE int query(unsigned tile) const { return (HEADS > 1 ? tile % STEPS : begin + tile) * STEP; }
    DEVICE int key() const { return block * KEPT; }

    DEVICE float* parts(const Arguments& given, int tile) const {
        return given.parts + size_t(matrix(tile)) * (BLOCKS * POSTED) + query(tile) + threadIdx.x % 32;
    }
};

// Operands lie in panels of swizzled rows, with 64 numbers in each.
constexpr int KEPT_PANEL = KEPT * 128, STEP_PANEL = STEP * 128;
constexpr int VALUE_PANELS = (VALUE_SIZE + 63) / 64, KEY_PANELS = (KEY_SIZE + 63) / 64;
constexpr int PART_BYTES = VALUE_PANELS * STEP_PANEL, GRADIENT_BYTES = GRADIENT_PARTS * PART_BYTES;
constexpr int OPENING_BYTES = GRADIENT_BYTES + SCORES * KEY_PANELS * STEP_PANEL;  // of a stage's operands
constexpr int OPERAND_BYTES = OPENING_BYTES + !!OF_KEYS * KEY_PANELS * STEP_PANEL + LATE_VALUES * GRADIENT_BYTES;
constexpr int TURNED_BYTES = 2 * STEP_PANEL;  // one part of a tile, as [queries, keys]
// The queries' gradient and the output are added to memory, by panels. Those of the output come second.
constexpr int QUERY_PANELS = OF_QUERIES ? KEY_PANELS : 0, ADDED_PANELS = QUERY_PANELS + (OF_OUTPUT ? VALUE_PANELS : 0);
constexpr int TURNED_OUTPUT = !!OF_QUERIES * ADDED_PARTS;  // the parts of a tile that come before those
constexpr int TURNED_SCORES = TURNED_OUTPUT + !!OF_OUTPUT * ADDED_PARTS;
constexpr int TURNED_PARTS = TURNED_SCORES + (OF_SCORES == 2);
constexpr int TURNED_TILES = TURNED_PARTS > 2 ? 1 : 2;  // a second spares a barrier
constexpr int SUM_SLOTS = 4;
static_assert(LAG < SUM_SLOTS);

constexpr int KEPT_KEYS = VALUE_PANELS * KEPT_PANEL;  // the values come first
constexpr int STAGED = KEPT_KEYS + KEEPS_KEYS * KEY_PANELS * KEPT_PANEL;
constexpr int TURNED = STAGED + STAGES * OPERAND_BYTES;
constexpr int OUTGOING = TURNED + TURNED_TILES * TURNED_PARTS * TURNED_BYTES;
constexpr int TILES = OUTGOING + (ADDED_PANELS > 1 ? 2 : ADDED_PANELS) * 2 * STEP_PANEL;
constexpr int STASH = TILES + STAGES * TILE_BYTES;
constexpr int WARP_PARTS = STASH + LAG * STASH_BYTES;
constexpr int SUMS = WARP_PARTS + 2 * ROW_NUMBERS * CONSUMERS * 4;
constexpr int BARRIERS = SUMS + SUM_SLOTS * ROW_NUMBERS * STEP * 4;
static_assert(BARRIERS + 8 * (2 * STAGES + SUM_SLOTS + 1) <= 227 << 10);

template <class T> DEVICE T& at(int place) { return *reinterpret_cast<T*>(shared_bytes + place); }

// Step n has the loads and the operands that open tile n, and the late ones that close tile n - lag.
struct Stage {
    int index = 0, parity = 0;

    DEVICE Address gradient() const { return shared_memory() + STAGED + index * OPERAND_BYTES; }
    DEVICE Address query() const { return gradient() + GRADIENT_BYTES; }
    DEVICE Address late_query() const { return gradient() + OPENING_BYTES; }
    DEVICE Address late_gradient() const { return late_query() + !!OF_KEYS * KEY_PANELS * STEP_PANEL; }
    DEVICE int tiles() const { return TILES + index * TILE_BYTES; }
    DEVICE Address full() const { return shared_memory() + BARRIERS + 16 * index; }
    DEVICE Address empty() const { return full() + 8; }

    DEVICE void advance() {
        if (++index == STAGES) index = 0, parity ^= 1;
    }
};

DEVICE int sums_of(unsigned tile, int number) { return SUMS + (tile % SUM_SLOTS * ROW_NUMBERS + number) * STEP * 4; }
DEVICE Address sums_barrier(unsigned tile) { return shared_memory() + BARRIERS + 16 * STAGES + tile % SUM_SLOTS * 8; }
DEVICE Address kept_barrier() { return sums_barrier(0) + SUM_SLOTS * 8; }

// For the generated steps.

DEVICE float as_bfloat16(float x) {
    asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(reinterpret_cast<unsigned&>(x)) : "f"(x));
    return x;
}

DEVICE float from_float16(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

DEVICE float as_float16(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return from_float16(bits);
}

// An exact quotient would be a call, across which no product may run.
DEVICE float quotient(float a, float b) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

DEVICE float read_float32(int place) { return at<float>(place); }
DEVICE float read_bfloat16(int place) { return __uint_as_float(at<unsigned short>(place) << 16); }
DEVICE float read_float16(int place) { return from_float16(at<unsigned short>(place)); }
DEVICE bool read_bool(int place) { return at<unsigned char>(place); }
