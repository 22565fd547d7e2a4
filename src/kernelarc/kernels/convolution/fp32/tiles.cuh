// The tiles of halo.cu, and their places in shared memory.
#pragma once
#include "epilogue.cuh"
#include "instructions.cuh"

constexpr int CHUNK = 32, ROW_BYTES = 4 * CHUNK, CHUNKS = (INPUTS + CHUNK - 1) / CHUNK, TAPS = TAPS_Y * TAPS_X;
constexpr int ROWS = MMA_N / 8, BANDS = BLOCK_M / 64;
constexpr int TILE_Y = IS_LINE ? 1 : ROWS, TILE_X = IS_LINE ? MMA_N : 8;
constexpr int DOWN = (SIZE_Y + TILE_Y - 1) / TILE_Y, ACROSS = (SIZE_X + TILE_X - 1) / TILE_X;
constexpr int DEEP = (OUTPUTS + BLOCK_M - 1) / BLOCK_M, FILTERS = OUTPUTS < BLOCK_M ? OUTPUTS : BLOCK_M;
constexpr bool STREAMS = SHARE == 0;
// A patch has a plane for each phase of the horizontal stride, in which a run's 8 pixels are neighbours.
constexpr int PATCH_BYTES = PLANES * PLANE_PIXELS * ROW_BYTES, WEIGHT_BYTES = BLOCK_M * ROW_BYTES;
constexpr int RUN_BYTES = (IS_LINE ? 8 : STRIDE_Y * PATCH_X) * ROW_BYTES;

// Shared memory has patches, weights, barriers, and each warp's results on their way out.
constexpr int WEIGHTS_AT = PATCH_STAGES * PATCH_BYTES, BARRIERS_AT = WEIGHTS_AT + WEIGHT_STAGES * WEIGHT_BYTES;
constexpr int STAGED_AT = BARRIERS_AT + 16 * (PATCH_STAGES + WEIGHT_STAGES), STAGED_PITCH = MMA_N + 8;

struct Arguments {
    TensorMap source, weight;
    Tensors tensors;
};

template <int STAGES, int BYTES, int AT, int FIRST_BARRIER> struct Ring {
    int stage, parity;

    DEVICE Ring(unsigned passed = 0) : stage(passed % STAGES), parity(passed / STAGES % 2) {}

    DEVICE Address numbers() const { return shared_memory() + AT + stage * BYTES; }
    DEVICE Address full() const { return shared_memory() + BARRIERS_AT + 16 * (FIRST_BARRIER + stage); }
    DEVICE Address empty() const { return full() + 8; }

    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

using Patches = Ring<PATCH_STAGES, PATCH_BYTES, 0, 0>;
using Weights = Ring<WEIGHT_STAGES, WEIGHT_BYTES, WEIGHTS_AT, PATCH_STAGES>;

// The first output of the tile that a block has in one turn.
struct Tile {
    int sample, channel, y, x;

    static DEVICE int total(const Tensors& given) { return given.samples * (DOWN * ACROSS * DEEP); }

    static DEVICE bool exists(const Tensors& given, int turn) {
        return STREAMS ? blockIdx.x + turn * gridDim.x < total(given) : turn < SHARE;
    }

    // The last channels overlap those before them, since the copy engine is slow to fill a box with zeros.
    DEVICE Tile(const Tensors& given, int turn) {
        const unsigned count = STREAMS ? blockIdx.x + turn * gridDim.x : blockIdx.x * SHARE + turn;
        const unsigned index = given.is_reversed ? total(given) - 1 - count : count;
        channel = min(int(index % DEEP * BLOCK_M), OUTPUTS - FILTERS);
        x = index / DEEP % ACROSS * TILE_X;
        y = index / (DEEP * ACROSS) % DOWN * TILE_Y;
        sample = index / (DEEP * ACROSS * DOWN);
    }

    DEVICE int top() const { return y * STRIDE_Y - PADDING_Y; }
    DEVICE int left() const { return x * STRIDE_X - PADDING_X; }
};
