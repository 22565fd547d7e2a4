// The two passes of nvfp4.py, for Hopper. A warp has 16 queries of one head, and a block's warps share a key head.
// Arithmetic on the weights bounds both, so there is no producer: whichever warp leaves a stage last has it refilled.
#include "nvfp4_tiles.cuh"

// Small blocks fall out of step, and so fill each other's waits.
constexpr int WARPS = 4, STAGES = 2, BLOCKS = IS_SECOND ? 3 : 4;
constexpr int STAGE = (1 + IS_SECOND) * OPERAND, STAGING = STAGES * STAGE, BARRIERS = STAGING + IS_SECOND * PANEL;
constexpr float LOG2_E = 1.4426950408889634f, UNDERFLOW = 110;  // so far under the peak, a weight is zero in FP32
constexpr Pair HIDDEN = 0xff80ff80;

using Rows = Block[2];  // a thread's share of 64 columns

struct Ring {
    const char* tiles;
    int count;

    DEVICE Address keys(unsigned tile) const { return shared_memory() + tile % STAGES * STAGE; }
    DEVICE Address full(unsigned tile) const { return shared_memory() + BARRIERS + tile % STAGES * 16; }
    DEVICE unsigned* left(unsigned tile) const {
        return reinterpret_cast<unsigned*>(shared_bytes + BARRIERS + tile % STAGES * 16 + 8);
    }

    DEVICE void fill(int tile) const {
        if (tile >= count) return;
        expect_bytes(full(tile), STAGE);
        load_bytes(keys(tile), tiles + 2ll * OPERAND * tile, STAGE, full(tile));
    }

    DEVICE void start() const {
        if (threadIdx.x < STAGES) init_barrier(full(threadIdx.x), 1), *left(threadIdx.x) = 0, fill(threadIdx.x);
        __syncthreads();
    }

    DEVICE void leave(int tile) const {
        if (threadIdx.x % 32 == 0 && atomicInc(left(tile), WARPS - 1) == WARPS - 1) fill(tile + STAGES);
        __syncwarp();
    }
};

DEVICE void as_left_operand(Pair (*slices)[4], const Rows& rows) {
    UNROLL for (int i = 0; i < 16; ++i) slices[i / 4][i % 4] = rows[i % 2][i / 2];
}

// Through shared memory, so that each store fills whole lines. `to` is this lane's place in the first four rows.
DEVICE void store(const Rows& rows, char* to, long long stride, int row_count, int column_count) {
    const int lane = threadIdx.x % 32;
    const Address staging = shared_memory() + STAGING + threadIdx.x / 32 * (PANEL / WARPS);
    __syncwarp();
    UNROLL for (int i = 0; i < 4; ++i)
        store_shared(staging + swizzled(lane / 4, lane % 4 * 2 + i % 2) + i / 2 * 1024, &rows[i / 2][i % 2 * 4]);
    __syncwarp();
    UNROLL for (int row = 0; row < 16; row += 4) {
        const uint4 four = load_shared(staging + swizzled(row + lane / 8, lane % 8));
        if (row + lane / 8 < row_count && lane % 8 * 8 < column_count) __stcs((uint4*)(to + row * stride), four);
    }
}

DEVICE float exponential(float x) { return power_of_two(x * LOG2_E); }

// The peak of some of a row's scores, and the sum of their exponentials below it.
struct Statistics {
    float peak = MINUS_INFINITY, total = 0;

    DEVICE float raise(float other) {
        const float last = peak, level = (peak = fmaxf(peak, other)) == MINUS_INFINITY ? 0 : peak;
        total *= exponential(last - level);
        return level;
    }

    DEVICE void add(const Block& scores) {
        const float level = raise(largest(scores));
        UNROLL for (int i = 0; i < 8; ++i)
            total += exponential(first(scores[i]) - level) + exponential(second(scores[i]) - level);
    }

    DEVICE void join_row() {
        raise(largest_in_quad(peak));
        total = sum_in_quad(total);
    }
};

extern "C" __global__ __launch_bounds__(32 * WARPS, BLOCKS) void pass(const __grid_constant__ Arguments given) {
    // Heads come before queries, so that neighbouring warps read the same part of the mask.
    const int lane = threadIdx.x % 32, blocks = ((given.queries + 15) / 16 * given.group + WARPS - 1) / WARPS;
    const int kv_plane = blockIdx.x / blocks, own = blockIdx.x % blocks * WARPS + uniform(threadIdx.x / 32);
    const int plane = kv_plane * given.group + own % given.group, heads = given.kv_heads * given.group;
    const int first_row = own / given.group * 16, row_count = given.queries - first_row;
    const long long first_place = (long long)plane * given.queries;
    const auto own_row = [&](int row) { return min(first_row + lane / 4 + 8 * row, given.queries - 1); };
    const Ring ring{given.tiles + 2ll * OPERAND * kv_plane * given.across(), given.across()};
    ring.start();

    Rows read[PANELS];
    UNROLL for (int i = 0; i < 2 * PANELS; ++i) {
        const int column = i / 2 * 64 + lane % 4 * 16;
        load_block(read[i / 2][i % 2], given.q.row(plane, heads, own_row(i % 2)) + 2 * column, column < SIZE);
    }
    const char* mask_start = given.mask.row(plane, heads, own_row(0)) + lane % 4 * 32;
    const int mask_stride = (own_row(1) - own_row(0)) * given.mask.strides[2];
    Rows mask;
    const auto load_mask = [&](int tile) {
        const bool exists = tile * KEYS + lane % 4 * 16 < given.keys;
        const Pair otherwise = exists && !MASKED ? 0 : HIDDEN;
        UNROLL for (int row = 0; row < 2; ++row)
            load_block(mask[row], mask_start + 2 * KEYS * tile + row * mask_stride, MASKED && exists, otherwise);
    };
    load_mask(0);
    float2 found[2];
    if (IS_SECOND) UNROLL for (int row = 0; row < 2; ++row) found[row] = given.statistics[first_place + own_row(row)];
    const float largest_weight = given.largest_of(P, plane), largest_key = given.largest_of(K, kv_plane);
    const TensorScales q_scales = given.largest_of(Q, plane), p_scales = IS_SECOND ? largest_weight : 1;
    const float decode = q_scales.product_factor(largest_key);
    const float any_score = 1.05f * SIZE * 2688 * 2688 * fabsf(decode * given.scale);  // none is larger
    Pair queries[4 * PANELS][4];
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
        UNROLL for (int row = 0; row < 2; ++row) quantise<false>(read[panel][row], q_scales);
        as_left_operand(queries + 4 * panel, read[panel]);
    }

    char* weights = given.weights + (first_place + first_row + lane / 8) * given.keys * 2 + lane % 8 * 16;
    Statistics statistics[2];
    float sums[32 * PANELS] = {};
    _Pragma("unroll 1") for (int tile = 0; tile < ring.count; ++tile, weights += 2 * KEYS) {
        float products[KEYS / 2];
        await(ring.full(tile), tile / STAGES % 2);
        queue_product<false, PANEL>(products, queries, ring.keys(tile), false);
        bool is_hidden = MASKED;  // every weight is zero, whatever the products are
        UNROLL for (int row = 0; row < 2; ++row) {
            const float top = largest(mask[row]) + any_score;
            const float peak = IS_SECOND ? found[row].x + 0 * found[row].y : statistics[row].peak;  // a NaN stays
            is_hidden &= fmaxf(top * 0.99f, top * 1.01f) < peak - UNDERFLOW;
        }
        is_hidden = __all_sync(WARP, is_hidden);
        await_products<0>();
        pin(products);
        if (!IS_SECOND) ring.leave(tile);
        Rows rows = {};  // scores, or in the second pass weights
        if (is_hidden) load_mask(tile + 1);
        else {
            const auto score = [&](int i) { return as_bf16(as_bf16(products[i]) * decode) * given.scale; };
            UNROLL for (int i = 0; i < 16; ++i)
                rows[i % 2][i / 2] = plus(rounded(score(2 * i), score(2 * i + 1)), mask[i % 2][i / 2]);
            load_mask(tile + 1);
            UNROLL for (int row = 0; row < 2; ++row) {
                const auto weight = [&](float score) { return exponential(score - found[row].x) * found[row].y; };
                if (!IS_SECOND) statistics[row].add(rows[row]);
                else UNROLL for (Pair& pair : rows[row]) pair = rounded(weight(first(pair)), weight(second(pair)));
            }
        }
        if constexpr (IS_SECOND) {
            store(rows, weights, 2ll * given.keys, row_count, given.keys - tile * KEYS);
            if (!is_hidden) UNROLL for (int row = 0; row < 2; ++row) quantise<true>(rows[row], p_scales);
            Pair operand[4][4];
            as_left_operand(operand, rows);
            queue_product<true, PANEL>(sums, operand, ring.keys(tile) + OPERAND, true);
            await_products<0>();
            pin(sums), pin(operand);
            ring.leave(tile);
        }
    }

    if constexpr (IS_SECOND) {
        const float factor = p_scales.product_factor(given.largest_of(V, kv_plane));
        char* out = given.out + (first_place + first_row + lane / 8) * SIZE * 2 + lane % 8 * 16;
        UNROLL for (int panel = 0; panel < PANELS; ++panel) {
            Rows rows;
            UNROLL for (int i = 0; i < 16; ++i) {
                const float* two = sums + 32 * panel + 2 * i;
                rows[i % 2][i / 2] = rounded(as_bf16(two[0]) * factor, as_bf16(two[1]) * factor);
            }
            store(rows, out + 128 * panel, 2 * SIZE, row_count, SIZE - 64 * panel);
        }
    } else {
        unsigned top = 0;
        UNROLL for (int row = 0; row < 2; ++row) {
            statistics[row].join_row();
            const float share = __frcp_rn(statistics[row].total);
            if (lane % 4 == 0 && lane / 4 + 8 * row < row_count)
                given.statistics[first_place + own_row(row)] = {statistics[row].peak, share};
            top = max(top, __float_as_uint(as_bf16(share)) & 0x7fffffff);
        }
        raise_largest(given.largest_of(P, plane), largest_weight, row_count > 0 ? top : 0);
    }
}
