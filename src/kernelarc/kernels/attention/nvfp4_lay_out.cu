// Quantises one tile of keys and values, and writes it as the passes want it in shared memory.
#include "nvfp4_tiles.cuh"

extern "C" __global__ __launch_bounds__(128 * PANELS) void lay_out(const __grid_constant__ Arguments given) {
    __shared__ __align__(16) char tile[2 * OPERAND];
    const int plane = blockIdx.x / given.across(), first_key = blockIdx.x % given.across() * KEYS;
    const auto place = [&](Operand operand, int key, int pair) -> Pair& {
        const int row = key / 2 % 8 * 8 + key / 16 * 2 + key % 2, panel = (operand == V) * PANELS + pair / 32;
        return *reinterpret_cast<Pair*>(tile + panel * PANEL + swizzled(row, pair % 8) + pair / 8 % 4 * 4);
    };
    // A thread takes one block of each of two keys, and two features' blocks of values.
    const int key = threadIdx.x / (4 * PANELS), block = threadIdx.x % (4 * PANELS);
    const int first_value = threadIdx.x / (32 * PANELS) * 16, pair = threadIdx.x % (32 * PANELS);
    Block keys[2], values[2];
    Pair rows[16] = {};
    UNROLL for (int i = 0; i < 2; ++i) {
        const int row = first_key + key + 32 * i;
        const bool exists = row < given.keys && 16 * block < SIZE;
        load_block(keys[i], given.k.row(plane, given.kv_heads, row) + 32 * block, exists);
    }
    if (const char* from = given.v.row(plane, given.kv_heads, first_key + first_value) + 4 * pair;
        first_key + first_value < given.keys && 2 * pair < SIZE)
        UNROLL for (int i = 0; i < 16; ++i)
            rows[i] = __ldg(reinterpret_cast<const Pair*>(from + i * given.v.strides[2]));
    const TensorScales k_scales = given.largest_of(K, plane), v_scales = given.largest_of(V, plane);
    UNROLL for (int i = 0; i < 2; ++i) {
        UNROLL for (int j = 0; j < 8; ++j) values[i][j] = halves(rows[2 * j], rows[2 * j + 1], i);
        quantise<false>(keys[i], k_scales), quantise<false>(values[i], v_scales);
        UNROLL for (int j = 0; j < 8; ++j) place(K, key + 32 * i, 8 * block + j) = keys[i][j];
    }
    UNROLL for (int i = 0; i < 16; ++i)
        place(V, first_value + i, pair) = halves(values[0][i / 2], values[1][i / 2], i % 2);
    __syncthreads();
    UNROLL for (int i = 0; i < 8; ++i) {
        const int unit = i * 128 * PANELS + threadIdx.x;
        store_global(given.tiles + 2ll * OPERAND * blockIdx.x + 16 * unit, reinterpret_cast<uint4*>(tile)[unit]);
    }
}
