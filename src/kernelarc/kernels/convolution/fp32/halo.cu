// A dense convolution in TF32 for Hopper, as a product of output channels by pixels.
//
// A tile's pixels are ROWS runs of 8, one below the other in an image and one after the other in a line. Shared memory
// gets their patch of the source, with its halo, once for each chunk of 32 channels. Every tap then multiplies the
// same patch from another start, so L2 is read a sixth as much as by a 3 x 3 im2col.
//
// Two warpgroups take tiles in turn, and one stores its results while the other multiplies. The copy engine brings
// the weights, and patches whose channels are last. With GATHERS, three more warps read patches of any layout.
//
// With SHARE, a block has only that many tiles, of the same pixels. Its warps first gather all their patches together.
// launch.py also defines BLOCK_M, MMA_N (the pixels), POOLING, and the fields of Layouts, Patch and Memory.
#include "gathering.cuh"
#include "strips.cuh"

// Each block brings its share into L2, which is safe even while an earlier kernel may still write them.
DEVICE void prefetch_weights(const float* weight) {
    const int count = min(OUTPUTS * TAPS * INPUTS, 1 << 20), share = (count / 4 + gridDim.x - 1) / gridDim.x * 4;
    const int first = blockIdx.x * share;
    if (first < count) prefetch_range(weight + first, 4 * min(share, count - first));
}

DEVICE void load_weights(const Arguments& given) {
    Weights ring;
    for (int turn = 0; Tile::exists(given.tensors, turn); ++turn) {
        const Tile tile(given.tensors, turn);
        _Pragma("unroll 1") for (int step = 0; step < CHUNKS * TAPS; ++step, ring.advance()) {
            await(ring.empty(), ring.parity ^ 1);
            if (!is_elected()) continue;
            expect_bytes(ring.full(), FILTERS * ROW_BYTES);
            load_box(ring.numbers(), given.weight, step / TAPS * CHUNK, step % TAPS, tile.channel, ring.full());
        }
    }
}

DEVICE void load_patches(const Arguments& given) {
    Patches ring;
    for (int turn = 0; Tile::exists(given.tensors, turn); ++turn) {
        const Tile tile(given.tensors, turn);
        _Pragma("unroll 1") for (int chunk = 0; chunk < CHUNKS; ++chunk, ring.advance()) {
            await(ring.empty(), ring.parity ^ 1);
            if (!is_elected()) continue;
            expect_bytes(ring.full(), PLANES * PATCH_Y * PATCH_X * ROW_BYTES);
            UNROLL for (int plane = 0; plane < PLANES; ++plane)
                load_box(ring.numbers() + plane * PLANE_PIXELS * ROW_BYTES, given.source, chunk * CHUNK,
                         tile.left() + plane, tile.top(), tile.sample, ring.full());
        }
    }
}

// Tensor cores swizzle by the bits of the final address, so an operand may start at any row.
DEVICE unsigned long long describe(Address start, unsigned long long run_bytes) {
    return 1ull << 62 | run_bytes / 16 << 32 | (1 << 16) + (start & 0x3ffff) / 16;
}

// A thread has two channels, 8 apart, of each band of 64. Of each run it has two neighbouring pixels.
using Sums = float[BANDS][4 * ROWS];

DEVICE void add_up(Sums& sums, const Tensors& given, int turn) {
    const bool is_leader = threadIdx.x % 32 == 0;
    Patches patches(turn * CHUNKS);
    Weights weights(turn * (CHUNKS * TAPS));
    Address last_patch, last_weights;
    if (turn > 0) sync_at(1 + turn % 2, 256);
    _Pragma("unroll 1") for (int chunk = 0; chunk < CHUNKS; ++chunk, patches.advance()) {
        if constexpr (STREAMS) await(patches.full(), patches.parity);
        _Pragma("unroll 1") for (unsigned tap = 0; tap < TAPS; ++tap, weights.advance()) {
            const unsigned down = tap / TAPS_X * DILATION_Y, across = tap % TAPS_X * DILATION_X;
            const unsigned pixel = across % STRIDE_X * PLANE_PIXELS + down * PATCH_X + across / STRIDE_X;
            const auto pixels = describe(patches.numbers() + pixel * ROW_BYTES, RUN_BYTES);
            const auto filters = describe(weights.numbers(), 8 * ROW_BYTES);
            await(weights.full(), weights.parity);
            begin_products();
            UNROLL for (int slice = 0; slice < 4; ++slice) UNROLL for (int band = 0; band < BANDS; ++band)
                multiply(sums[band], filters + band * 64 * ROW_BYTES / 16 + 2 * slice, pixels + 2 * slice,
                         chunk + tap + slice);
            commit_products();
            await_products<1>();
            if (is_leader && chunk + tap > 0) arrive(last_weights);
            if (STREAMS && is_leader && chunk > 0 && tap == 0) arrive(last_patch);
            last_weights = weights.empty();
        }
        last_patch = patches.empty();
    }
    if (Tile::exists(given, turn + 1)) pass_by(2 - turn % 2, 256);
    await_products<0>();
    pin(sums);
    if (is_leader) arrive(last_weights);
    if (STREAMS && is_leader) arrive(last_patch);
}

DEVICE void consume(const Tensors& given, int warp) {
    const int lane = threadIdx.x % 32;
    for (int turn = warp / 4; Tile::exists(given, turn); turn += 2) {
        Sums sums;
        const Tile tile(given, turn);
        const auto strip = [&](int index) {
            const int channel = tile.channel + index / 2 * 64 + warp % 4 * 16 + index % 2 * 8 + lane / 4;
            return Strip{sums[index / 2] + index % 2 * 2, tile.sample, channel, tile.y, tile.x + lane % 4 * 2};
        };
        Channel steps[2 * BANDS];
        UNROLL for (int index = 0; index < 2 * BANDS; ++index)
            steps[index] = given.channel(min(strip(index).channel, OUTPUTS - 1));
        add_up(sums, given, turn);
        UNROLL for (int index = 0; index < 2 * BANDS; ++index) strip(index).finish(given, steps[index]);
        UNROLL for (int index = 0; index < 2 * BANDS; ++index) {
            if constexpr (POOLING != unpooled) strip(index).store_pooled(given);
            else if constexpr (STAGES_LINES) strip(index).store_lines(given);
            else strip(index).store(given);
        }
    }
}

extern "C" __global__ __launch_bounds__(384, 1) void convolve(const __grid_constant__ Arguments given) {
    const int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x < PATCH_STAGES + WEIGHT_STAGES) {
        const Address full = shared_memory() + BARRIERS_AT + 16 * threadIdx.x;
        init_barrier(full, GATHERS && threadIdx.x < PATCH_STAGES ? 3 : 1);
        init_barrier(full + 8, 4);
    } else if (threadIdx.x == 352) {
        prefetch(given.weight);
        if constexpr (!GATHERS) prefetch(given.source);
        prefetch_weights(given.tensors.weight);
    }
    __syncthreads();
    await_previous_kernel(), let_next_kernel_start();
    if constexpr (!STREAMS) {
        if (warp == 11) return load_weights(given);
        gather<352, CHUNKS>(given.tensors, Tile(given.tensors, 0), 0, Patches(), threadIdx.x);
        sync_at(3, 352);
        if (warp < 8) consume(given.tensors, warp);
    } else if (warp < 8) {
        take_registers<GATHERS ? 184 : 232>();
        consume(given.tensors, warp);
    } else {
        give_registers<GATHERS ? 136 : 40>();
        if (warp == 11) load_weights(given);
        else if constexpr (GATHERS) gather_patches(given.tensors, threadIdx.x - 256);
        else if (warp == 8) load_patches(given);
    }
}
