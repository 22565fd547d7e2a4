// The passes before and after backward_hopper.cu. Each has a block for each tile of sums.
#include "backward_hopper_memory.cuh"

constexpr int THREADS = 256;

// Neighbouring blocks take the heads of the same rows, which usually lie together.
struct Tile {
    int batch, head, first_row;
    int number;  // among its gradient's sums

    DEVICE Tile(unsigned block, unsigned heads, unsigned tiles) {
        batch = block / heads / tiles;
        head = block % heads;
        first_row = block / heads % tiles * 64;
        number = (batch * heads + head) * tiles + first_row / 64;
    }

    DEVICE uint4& unit(const Heads& heads, int row, int column) const {
        return *reinterpret_cast<uint4*>(heads.row(batch, head, row) + column);
    }
};

DEVICE float dot(Pair a, Pair b) { return widened(a).x * widened(b).x + widened(a).y * widened(b).y; }

// Four lanes share a query.
DEVICE void write_statistics(const Arguments& given, Tile tile) {
    const int query = tile.first_row + threadIdx.x / 4;
    const bool exists = query < given.queries;
    uint4 outs[2 * PANELS] = {}, gradients[2 * PANELS] = {};
    UNROLL for (int i = 0; i < 2 * PANELS; ++i) {
        const int column = 32 * i + threadIdx.x % 4 * 8;
        if (exists && column < SIZE) {
            outs[i] = tile.unit(given.out, query, column);
            gradients[i] = tile.unit(given.gradient, query, column);
        }
    }
    const size_t row = size_t(tile.batch * given.heads + tile.head) * given.queries + query;
    const float level = exists ? given.log_sums[row] * LOG2_E : -MINUS_INFINITY;
    float delta = 0;
    UNROLL for (int i = 0; i < 2 * PANELS; ++i) {
        const uint4 a = outs[i], b = gradients[i];
        delta += dot(a.x, b.x) + dot(a.y, b.y) + dot(a.z, b.z) + dot(a.w, b.w);
    }
    delta = sum_in_quad(delta);
    if (threadIdx.x % 4 == 0) {
        given.statistics[tile.number].levels[place_of_query(threadIdx.x / 4)] = level;
        given.statistics[tile.number].deltas[place_of_query(threadIdx.x / 4)] = delta;
    }
}

// It runs backwards, so that L2 still holds what the first jobs need.
extern "C" __global__ __launch_bounds__(THREADS) void prepare(const __grid_constant__ Arguments given) {
    const int block = gridDim.x - 1 - blockIdx.x;
    await_previous_kernel();
    let_next_kernel_start();
    if (block < given.all_query_tiles()) write_statistics(given, Tile(block, given.heads, given.query_tiles()));
    float4* sums = reinterpret_cast<float4*>(given.sums + size_t(block) * TILE_SUMS);
    UNROLL for (int i = 0; i < TILE_SUMS / 4; i += THREADS) sums[i + threadIdx.x] = {};
    if (block == 0 && threadIdx.x == 0) *given.tickets = 0;
}

// A thread takes what four lanes held: eight columns of two rows.
DEVICE void round_tile(const Heads& out, const float* sums, Tile tile, int length, float factor) {
    const int warp = threadIdx.x / 64, line = threadIdx.x / 8 % 8, unit = threadIdx.x % 8;
    sums += size_t(tile.number) * TILE_SUMS + place_of_sums(warp, unit, 4 * line);
    Pair pairs[PANELS][2][4];
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
        UNROLL for (int i = 0; i < 4; ++i) {
            const float4 four = reinterpret_cast<const float4*>(sums + panel * PANEL_SUMS)[i];
            pairs[panel][0][i] = rounded(four.x * factor, four.y * factor);
            pairs[panel][1][i] = rounded(four.z * factor, four.w * factor);
        }
    }
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
        UNROLL for (int half = 0; half < 2; ++half) {
            const int row = tile.first_row + 16 * warp + 8 * half + line, column = 64 * panel + 8 * unit;
            const Pair* own = pairs[panel][half];
            if (row < length && column < SIZE) tile.unit(out, row, column) = {own[0], own[1], own[2], own[3]};
        }
    }
}

// It runs backwards too, since L2 still holds what the last jobs added.
extern "C" __global__ __launch_bounds__(THREADS) void finish(const __grid_constant__ Arguments given) {
    const int block = gridDim.x - 1 - blockIdx.x, beyond = block - given.all_query_tiles();
    await_previous_kernel();
    let_next_kernel_start();
    if (beyond < 0) {
        const Tile tile(block, given.heads, given.query_tiles());
        round_tile(given.of_queries, given.sums, tile, given.queries, given.scale);
    } else {
        const bool is_value = beyond >= given.all_key_tiles();
        const int skipped = given.all_query_tiles() + is_value * given.all_key_tiles();
        const Tile tile(block - skipped, given.key_heads, 2 * given.key_blocks());
        round_tile(is_value ? given.of_values : given.of_keys, given.sums + size_t(skipped) * TILE_SUMS, tile,
                   given.keys, is_value ? given.keep_scale : given.scale);
    }
}
