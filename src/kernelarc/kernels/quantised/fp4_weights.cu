// A product of a few BF16 rows with NVFP4 or MXFP4 weights, for Hopper. The weights are read as they are stored.
//
// They are the left operand, which tensor cores take from registers. A block has 64 features, and its warpgroups take
// the steps in turn, so that some decode while another has the tensor cores. Each refills its own ring of stages.
// Every block reads all of `x`, which strains L2 if that has many rows. Then two blocks each fetch half of it for both.
//
// fp4_weights.py defines the macros: BLOCK_N rows of `x`, GROUPS warpgroups, STAGES of each, RESIDENT blocks of a
// multiprocessor, one or two SHARERS of the rows, SCALED terms that share a scale, and the type of the BIAS. BLOCK_M is
// 64, and TERMS is 128.
#include "../gemm/fp32/epilogue.cuh"
#include "../gemm/fp32/layouts.cuh"

constexpr int SLICES = TERMS / 16;
constexpr int CODE_BYTES = TERMS / 2, SCALE_BYTES = TERMS / SCALED;  // of a feature, in a step

using Rows = Layout<BLOCK_N, 2, false>;
constexpr int CODES = Rows::BYTES, STAGE_BYTES = CODES + BLOCK_M * CODE_BYTES;
constexpr int BARRIERS = GROUPS * STAGES * STAGE_BYTES;

// At the end the sums take the rings' place: first as the output has them, and then the other warpgroups' shares.
constexpr int PITCH = 4 * BLOCK_M + 16, SHARES = BLOCK_N * PITCH, SHARE_BYTES = 4 * BLOCK_M * BLOCK_N;
static_assert(SHARES + (GROUPS - 1) * SHARE_BYTES <= BARRIERS);

// Of a feature, in a step.
struct alignas(SCALE_BYTES) Scales {
    unsigned fours[SCALE_BYTES / 4];
};

struct Arguments {
    TensorMap x, codes;
    Results results;
    const Scales* scales;     // dense
    const float* factors[2];  // of the whole product. These and the bias may be null
    const void* bias;
    int steps;
    int step_bytes;  // the boxes of a small matrix are short. What lies beyond them reaches no sum that is stored
    int split_k;     // blocks of a cluster that sum one tile, a power of two. It is 1 if there are two SHARERS
};

// A warpgroup's share of a tile: every GROUPS-th step from the first.
struct Work {
    int group, rank, sharer, row, feature, first_step, end_step;

    // Tiles that share weights run together.
    DEVICE Work(const Arguments& given) {
        const int cluster = blockIdx.x / (given.split_k * SHARERS);
        const int down = (given.results.m + BLOCK_N - 1) / BLOCK_N;
        group = uniform(threadIdx.x / 128);
        rank = blockIdx.x % given.split_k;
        sharer = blockIdx.x % SHARERS;
        row = cluster % down * BLOCK_N;
        feature = (cluster / down * SHARERS + sharer) * BLOCK_M;
        first_step = given.steps * rank / given.split_k + group;
        end_step = given.steps * (rank + 1) / given.split_k;
    }

    DEVICE unsigned place(int stage) const { return (group * STAGES + stage) * STAGE_BYTES; }
    DEVICE Address full(int stage) const { return shared_memory() + BARRIERS + 8 * (group * STAGES + stage); }
    DEVICE Address left(int stage) const { return full(stage) + 8 * GROUPS * STAGES; }  // by the other sharer
};

// One of a lane's two features, in its tile.
DEVICE unsigned own_feature(int side) { return own_row() % BLOCK_M + 8 * side; }

DEVICE void fetch(const Arguments& given, const Work& work, int step, int stage) {
    if (threadIdx.x % 128 > 0 || step >= work.end_step) return;
    const Address to = shared_memory() + work.place(stage), full = work.full(stage);
    const auto policy = cache_policy(false);
    expect_bytes(full, given.step_bytes);
    load_box<false>(to + CODES, given.codes, step * CODE_BYTES / 2, work.feature, full, 0, policy);
    UNROLL for (int panel = 0; panel < TERMS / 64; ++panel) {
        const Address place = to + panel * Rows::PANEL;
        const int term = step * TERMS + 64 * panel;
        if (SHARERS == 1) load_box<false>(place, given.x, term, work.row, full, 0, policy);
        else if (panel == work.sharer) load_box<true>(place, given.x, term, work.row, full, 0b11, policy);
    }
}

// A fetch overwrites the other sharer's stage too, so that must have left it.
DEVICE void refill(const Arguments& given, const Work& work, int step, int stage, int parity) {
    if (SHARERS > 1 && threadIdx.x % 128 == 0 && step < work.end_step) {
        arrive_in(1 - work.sharer, work.left(stage));
        await(work.left(stage), parity);
    }
    fetch(given, work, step, stage);
}

// Their rows are too short for the copy engine. L2 fetches those of later steps along with them.
DEVICE void load_scales(Scales (&scales)[2], const Arguments& given, const Work& work, int step) {
    UNROLL for (int side = 0; side < 2; ++side) {
        const int feature = min(work.feature + int(own_feature(side)), given.results.n - 1);
        const Scales* const row = given.scales + 1ll * feature * given.steps;
        scales[side] = row[min(step, given.steps - 1)];
        prefetch(row + min(step + 4 * GROUPS, given.steps - 1));
    }
}

// A code's bits go where BF16 has the end of its exponent, so code 1 is subnormal in both formats, and each number is
// 2^126 times too small. An e4m3 scale has room to make up for all but 2^8 of that, which the sums then do.
constexpr float SHORTFALL = SCALED == 16 ? 0x1p8f : 1;

DEVICE unsigned two_numbers(unsigned byte) {
    constexpr unsigned TWO_TO_126 = 0x7e807e80;
    const unsigned tiny = (byte * 0x40040 & 0x01c001c0) | (byte * 0x1001000 & 0x80008000);
    return SCALED == 16 ? tiny : times_bf16(tiny, TWO_TO_126);
}

// Returns it twice, as BF16.
DEVICE unsigned scale_of(const Scales& scales, int block) {
    const unsigned four = scales.fours[block / 4];
    if constexpr (SCALED == 16) {
        const float2 two = from_e4m3(four >> block / 2 % 2 * 16);
        return __byte_perm(__float_as_uint((block % 2 ? two.y : two.x) * 0x1p118f), 0, 0x3232);
    } else {  // code 0 is 2^-127, which is subnormal, and code 255 is NaN
        const unsigned code = four >> 8 * block & 255;
        return (code << 7 | (code == 0 || code == 255) << 6) * 0x10001;
    }
}

using Sums = float[BLOCK_N / 2];
using Fragments = unsigned[SLICES][4];

// A word has eight terms, so each of four lanes takes one of its bytes. BF16 holds a number times its scale exactly.
DEVICE void decode(Fragments& fragments, unsigned stage, const Scales (&scales)[2]) {
    UNROLL for (int side = 0; side < 2; ++side) UNROLL for (int unit = 0; unit < 4; ++unit) {
        const unsigned feature = own_feature(side), swizzled = unit ^ feature / 2 % 4;
        const uint4 codes = shared<uint4>(stage + CODES + feature * CODE_BYTES + 16 * swizzled);
        const unsigned words[4] = {codes.x, codes.y, codes.z, codes.w};
        UNROLL for (int word = 0; word < 4; ++word) {
            const int slice = 2 * unit + word / 2;
            const unsigned numbers = two_numbers(__byte_perm(words[word], 0, 0x4440 + threadIdx.x % 4));
            fragments[slice][word % 2 * 2 + side] = times_bf16(numbers, scale_of(scales[side], 16 * slice / SCALED));
        }
    }
}

DEVICE void add_up(Sums& sums, const Arguments& given, const Work& work) {
    Scales scales[2];
    load_scales(scales, given, work, work.first_step);
    UNROLL for (int stage = 0; stage < STAGES; ++stage) fetch(given, work, work.first_step + stage * GROUPS, stage);
    unsigned turn = 0;
    _Pragma("unroll 1") for (int step = work.first_step; step < work.end_step; step += GROUPS, ++turn) {
        const int stage = turn % STAGES;
        const Scales present[2] = {scales[0], scales[1]};
        load_scales(scales, given, work, step + GROUPS);
        await(work.full(stage), turn / STAGES % 2);
        Fragments fragments;
        decode(fragments, work.place(stage), present);
        pin(fragments);
        pin(sums);
        begin_products();
        UNROLL for (int slice = 0; slice < SLICES; ++slice) {
            const Address panel = shared_memory() + work.place(stage) + slice / 4 * Rows::PANEL;
            multiply_fragment(sums, fragments[slice], Rows::describe(panel, slice % 4), true);
        }
        commit_products();
        await_products<0>();
        pin(sums);
        sync_warpgroup();
        refill(given, work, step + STAGES * GROUPS, stage, turn / STAGES % 2);
        __syncwarp();
    }
}

// The first warpgroup gains the others' sums, in a fixed order.
DEVICE void join_groups(Sums& sums, int own_group) {
    const auto share = [](int group, int sum) -> float4& {
        return shared<float4>(SHARES + (group - 1) * SHARE_BYTES + 4 * (128 * sum + threadIdx.x % 128 * 4));
    };
    __syncthreads();  // until all have left their rings
    UNROLL for (int sum = 0; sum < BLOCK_N / 2; sum += 4)
        if (own_group > 0) share(own_group, sum) = {sums[sum], sums[sum + 1], sums[sum + 2], sums[sum + 3]};
    __syncthreads();
    if (own_group == 0) {
        UNROLL for (int group = 1; group < GROUPS; ++group) UNROLL for (int sum = 0; sum < BLOCK_N / 2; sum += 4) {
            const float4 theirs = share(group, sum);
            sums[sum] += theirs.x, sums[sum + 1] += theirs.y, sums[sum + 2] += theirs.z, sums[sum + 3] += theirs.w;
        }
    }
    __syncthreads();  // the others exit only once their shares have been read
}

DEVICE float bias_of(const Arguments& given, int feature) {
    if (!given.bias || feature >= given.results.n) return -0.f;
    if constexpr (BIAS == f32) return static_cast<const float*>(given.bias)[feature];
    const unsigned bits = static_cast<const unsigned short*>(given.bias)[feature];
    return BIAS == f16 ? from_f16(bits).x : __uint_as_float(bits << 16);
}

extern "C" __global__ __launch_bounds__(128 * GROUPS, RESIDENT) void gemm(const __grid_constant__ Arguments given) {
    const Work work(given);
    if (const int stage = threadIdx.x % 128; stage < STAGES) {
        init_barrier(work.full(stage), 1);
        init_barrier(work.left(stage), 1);
    }
    if (threadIdx.x == 0) prefetch(given.x), prefetch(given.codes);
    __syncthreads();
    if (SHARERS > 1) {
        cluster_arrive();
        cluster_wait();
    }
    await_previous_kernel();  // all before this overlaps its end
    float factors[2], bias[2];
    UNROLL for (int at = 0; at < 2; ++at) {
        factors[at] = given.factors[at] ? *given.factors[at] : 1;
        bias[at] = work.rank == 0 ? bias_of(given, work.feature + own_feature(at)) : -0.f;
    }
    Sums sums = {};
    add_up(sums, given, work);
    let_next_kernel_start();
    join_groups(sums, work.group);
    if (work.group > 0) return;
    UNROLL for (int sum = 0; sum < BLOCK_N / 2; ++sum) {
        const int row = sum / 4 * 8 + own_pair() + sum % 2, side = sum / 2 % 2;
        const float product = sums[sum] * SHORTFALL * (factors[0] * factors[1]);
        shared<float>(row * PITCH + 4 * own_feature(side)) = product + bias[side];
    }
    __syncwarp();
    const Slab<BLOCK_N, BLOCK_M, PITCH> slab = {{}, work.row, work.feature, 0, work.rank, given.split_k};
    slab.finish(given.results);
    if (given.split_k * SHARERS > 1) {  // the others may still be reading its sums, or awaiting its rows
        if (SHARERS > 1) cluster_arrive();
        else cluster_publish();
        cluster_wait();
    }
}
