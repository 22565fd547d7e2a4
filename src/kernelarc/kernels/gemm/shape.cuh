// What one build of the kernel is, what a launch tells it, and the order of its tiles.
//
// launch.py defines the macros. Knobs: BLOCK_M, BLOCK_N, STAGES, CLUSTER_M, CLUSTER_N, SPLIT_K, and from those
// MMA_N, A_BOX, B_BOX and HELD. Operands: TYPE, A_TRANSPOSED, B_TRANSPOSED, PARTS, SUMMED, ALIGNED.
// Epilogue: BIAS, FACTOR, SCALE, SHIFT, ACTIVATION, GATED, RESIDUAL, RESIDUAL_FIRST, KEEPS. For FP32: SHORT_SUMS.
// For a backward pass: SAVED, COLUMN_SUMS, ROUNDS.
#pragma once
#include "../cuda/ptx.cuh"

using Element = unsigned short;

constexpr int BLOCK_K = 64, ROW_BYTES = BLOCK_K * sizeof(Element);
constexpr int GROUPS = BLOCK_M == 256 ? 2 : BLOCK_M / 64;  // warpgroups that multiply
constexpr int SLABS = BLOCK_M / 64 / GROUPS;               // of 64 rows, for each of them
constexpr int CONSUMERS = 128 * GROUPS;
constexpr int HALVES = GATED ? 2 : 1;  // a gated tile has the gate's columns, and then as many of the other matrix
constexpr int OUT_N = BLOCK_N / HALVES;
constexpr int SHARERS = CLUSTER_M * CLUSTER_N, CLUSTER = SHARERS * SPLIT_K;

using Sums = float[SLABS][BLOCK_N / 2];

// One right operand. Several lie side by side in the grid of tiles, wherever they lie in memory.
struct Part {
    int n, first_column;  // of tiles
    float factor;         // with FACTOR
};

// The copy engine is slow to fill rows that lie outside a matrix, so the last, short box has a map of its own.
struct Operand {
    TensorMap whole, edge;
};

// The sums may be those of SUMMED products, whose operands then follow each other along K.
struct Term {
    Operand a, b[PARTS];
};

#ifndef HAS_OWN_EPILOGUE
struct EpilogueTensors {
    const Element *scale, *shift, *residual;
    Element* kept[2];  // with KEEPS, for each half as it is before the activation
};
#endif

struct Arguments {
    Term terms[SUMMED];
    void* outs[PARTS];
    const void* biases[PARTS];  // each may be null
    EpilogueTensors epilogue;
#ifdef OPERAND_BYTES
    const float* block_scales[1 + PARTS];  // of a and of each b, for scaled.cu
#endif
    Part parts[PARTS];
    int m, steps;       // of BLOCK_K
    int rows, columns;  // of clusters' tiles
    int turns;          // of all clusters: for those, and for the tiles that are left over below them
    int band;
    int is_a_streamed, is_b_streamed;  // L2 evicts it first
#if SUMMED > 1
    int starts[SUMMED + 1];  // each term's first step, and then `steps`
#endif
};

// A block's place in its cluster.
struct Seat {
    int rank = blockIdx.x % CLUSTER;
    int down = rank % CLUSTER_M, across = rank / CLUSTER_M % CLUSTER_N, split = rank / SHARERS;

    DEVICE int first_step(int steps) const { return steps * split / SPLIT_K; }
    DEVICE int end_step(int steps) const { return steps * (split + 1) / SPLIT_K; }
};

struct Tile {
    int row, column, part;
    bool ends_band;     // this block's next tile lies in another
    bool is_left_over;  // its row is too near the bottom to fill a cluster, whose blocks then share nothing
};

// Tiles are taken down the columns of a band of rows, so those that run together form a patch whose operands stay in
// L2. Every other band runs backwards, and so starts on the columns that were read last.
DEVICE Tile locate(const Arguments& given, Seat seat, unsigned turn) {
    const int beyond = turn - given.rows * given.columns;
    const bool is_left_over = CLUSTER_M > 1 && CLUSTER_N == 1 && beyond >= 0;
    const unsigned in_band = given.band * given.columns;
    int row, column, part = 0;
    if (is_left_over) {
        const unsigned index = beyond * CLUSTER_M + seat.down;
        row = given.rows * CLUSTER_M + index / given.columns, column = index % given.columns;
    } else {
        const unsigned band = turn / in_band, rest = turn % in_band;
        const unsigned top = band * given.band, height = min(given.band, given.rows - top), along = rest / height;
        row = (top + rest % height) * CLUSTER_M + seat.down;
        column = (band % 2 ? given.columns - 1 - along : along) * CLUSTER_N + seat.across;
    }
    UNROLL for (int later = HALVES; later < PARTS; ++later) part += column >= given.parts[later].first_column;
    const bool ends_band = turn % in_band + gridDim.x / CLUSTER >= in_band;
    return {row * BLOCK_M, (column - given.parts[part].first_column) * OUT_N, part, ends_band, is_left_over};
}

// The grid is persistent. Calls `work(tile, is_last)`.
template <class Work> DEVICE void for_each_tile(const Arguments& given, Seat seat, Work work) {
    const int clusters = gridDim.x / CLUSTER;
    for (int turn = blockIdx.x / CLUSTER; turn < given.turns; turn += clusters)
        work(locate(given, seat, turn), SPLIT_K > 1 || turn + clusters >= given.turns);
}
