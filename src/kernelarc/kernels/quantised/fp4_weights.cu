// A product of a few BF16 rows with NVFP4 or MXFP4 weights, for Hopper. The weights are read as they are stored.
//
// They are the left operand, which tensor cores take from registers. One warpgroup fills a ring of stages. Two more
// each decode 64 features' weights and multiply, so that one decodes while the other has the tensor cores.
//
// fp4_weights.py defines the macros: BLOCK_N rows of `x`, STAGES, RESIDENT blocks of a multiprocessor, SCALED terms
// that share a scale, and the type of the BIAS. BLOCK_M features and TERMS terms make a step, and are both 128.
#include "../gemm/fp32/epilogue.cuh"
#include "../gemm/fp32/stages.cuh"

constexpr int CONSUMERS = 2 * BLOCK_M, SLICES = TERMS / 16;
constexpr int CODE_BYTES = TERMS / 2, SCALE_BYTES = TERMS / SCALED;  // of a feature, in a step

using Rows = Layout<BLOCK_N, 2, false>;
constexpr int CODES = Rows::BYTES, SCALES = CODES + BLOCK_M * CODE_BYTES, STAGE_BYTES = SCALES + 1024;
using Copies = Ring<STAGES, 0, STAGE_BYTES, STAGES * STAGE_BYTES>;

constexpr int PITCH = 4 * 64 + 16;  // of the sums' rows, which at the end take the ring's place
static_assert(2 * BLOCK_N * PITCH <= STAGES * STAGE_BYTES);

// All matrices are dense.
struct Arguments {
    Results results;
    const char *x, *codes, *scales;
    const float* factors[2];  // of the whole product. These and the bias may be null
    const void* bias;
    int k;
    int split_k;  // blocks of a cluster, a power of two
};

struct Tile {
    int rank, row, feature, first_step, end_step;

    // Those that share weights run together.
    DEVICE Tile(const Arguments& given) {
        const int index = blockIdx.x / given.split_k, down = (given.results.m + BLOCK_N - 1) / BLOCK_N;
        rank = blockIdx.x % given.split_k;
        row = index % down * BLOCK_N;
        feature = index / down * BLOCK_M;
        first_step = given.k / TERMS * rank / given.split_k;
        end_step = given.k / TERMS * (rank + 1) / given.split_k;
    }
};

// A unit is 16 bytes. The swizzle puts those of eight features in different banks.
DEVICE unsigned place_of_codes(unsigned feature, unsigned unit) {
    return CODES + feature * CODE_BYTES + (unit ^ feature / 2 % 4) * 16;
}

DEVICE void copy_operands(const Arguments& given, const Tile& tile) {
    const int thread = threadIdx.x % 128, rows = given.results.m - tile.row, features = given.results.n - tile.feature;
    const long long k = given.k;
    const Runs<Rows, 8> runs;
    Copies copies;
    _Pragma("unroll 1") for (int term = tile.first_step * TERMS; term < tile.end_step * TERMS; term += TERMS) {
        const Address stage = shared_memory() + copies.place();
        const char* const codes = given.codes + (tile.feature * k + term) / 2 + thread % 4 * 16;
        const char* const scales = given.scales + ((tile.feature + thread) * k + term) / SCALED;
        const char* const x = given.x + 2 * ((tile.row + runs.line) * k + term + runs.along);
        await(copies.empty(), copies.parity ^ 1);
        UNROLL for (int pass = 0; pass < 4; ++pass) {
            const int feature = 32 * pass + thread / 4;
            const int bytes = feature < features ? 16 : 0;
            copy_some<16>(stage + place_of_codes(feature, thread % 4), codes + feature * (k / 2), bytes);
        }
        UNROLL for (int at = 0; at < SCALE_BYTES; at += 4)
            copy_some<4>(stage + SCALES + thread * SCALE_BYTES + at, scales + at, thread < features ? 4 : 0);
        UNROLL for (int i = 0; i < runs.TOTAL; ++i) {
            const int bytes = int(runs.line + runs.lines_to(i)) < rows ? 16 : 0;
            copy_some<16>(stage + runs.place<Rows>(i), x + 2 * (runs.lines_to(i) * k + runs.numbers_to(i)), bytes);
        }
        arrive_when_copied(copies.full());
        copies.advance();
    }
    await_copies();
    let_next_kernel_start();
}

// A code's bits go where BF16 has the end of its exponent, so code 1 is subnormal in both formats.
DEVICE unsigned two_numbers(unsigned byte) {
    constexpr unsigned TWO_TO_126 = 0x7e807e80;
    return times_bf16((byte * 0x40040 & 0x01c001c0) | (byte * 0x1001000 & 0x80008000), TWO_TO_126);
}

// Returns one of a feature's scales in a step, twice, as BF16.
DEVICE unsigned scale_of(unsigned place, int block) {
    const unsigned four = shared<unsigned>(place + block / 4 * 4);
    if constexpr (SCALED == 16) {
        const float2 two = from_e4m3(four >> block / 2 % 2 * 16);
        return __byte_perm(__float_as_uint(block % 2 ? two.y : two.x), 0, 0x3232);
    } else {  // code 0 is 2^-127, which is subnormal, and code 255 is NaN
        const unsigned code = four >> 8 * block & 255;
        return (code << 7 | (code == 0 || code == 255) << 6) * 0x10001;
    }
}

using Sums = float[BLOCK_N / 2];
using Fragments = unsigned[SLICES][4];

// A word has eight terms, so each of four lanes takes one of its bytes. BF16 holds a number times its scale exactly.
DEVICE void decode(Fragments& fragments, unsigned stage) {
    UNROLL for (int side = 0; side < 2; ++side) UNROLL for (int unit = 0; unit < 4; ++unit) {
        const unsigned feature = own_row() + 8 * side;
        const uint4 codes = shared<uint4>(stage + place_of_codes(feature, unit));
        const unsigned words[4] = {codes.x, codes.y, codes.z, codes.w};
        UNROLL for (int word = 0; word < 4; ++word) {
            const int slice = 2 * unit + word / 2;
            const unsigned numbers = two_numbers(__byte_perm(words[word], 0, 0x4440 + threadIdx.x % 4));
            const unsigned scale = scale_of(stage + SCALES + feature * SCALE_BYTES, 16 * slice / SCALED);
            fragments[slice][word % 2 * 2 + side] = times_bf16(numbers, scale);
        }
    }
}

DEVICE float bias_of(const Arguments& given, int feature) {
    if (!given.bias || feature >= given.results.n) return -0.f;
    if constexpr (BIAS == f32) return static_cast<const float*>(given.bias)[feature];
    const unsigned bits = static_cast<const unsigned short*>(given.bias)[feature];
    return BIAS == f16 ? from_f16(bits).x : __uint_as_float(bits << 16);
}

DEVICE void consume(const Arguments& given, const Tile& tile, int group) {
    float factors[2], bias[2];
    UNROLL for (int at = 0; at < 2; ++at) {
        factors[at] = given.factors[at] ? *given.factors[at] : 1;
        bias[at] = tile.rank == 0 ? bias_of(given, tile.feature + own_row() + 8 * at) : -0.f;
    }
    Sums sums = {};
    Copies copies;
    _Pragma("unroll 1") for (int step = tile.first_step; step < tile.end_step; ++step, copies.advance()) {
        Fragments fragments;
        await(copies.full(), copies.parity);
        decode(fragments, copies.place());
        show_to_engines();
        pin(fragments);
        pin(sums);
        begin_products();
        UNROLL for (int slice = 0; slice < SLICES; ++slice) {
            const Address panel = shared_memory() + copies.place() + slice / 4 * Rows::PANEL;
            multiply_fragment(sums, fragments[slice], Rows::describe(panel, slice % 4), true);
        }
        commit_products();
        await_products<0>();
        pin(sums);
        arrive_as_warp(copies.empty());
    }
    sync_at(1, CONSUMERS);  // until the other warpgroup has left the ring too
    const unsigned staged = group * BLOCK_N * PITCH;
    UNROLL for (int sum = 0; sum < BLOCK_N / 2; ++sum) {
        const int row = sum / 4 * 8 + own_pair() + sum % 2, side = sum / 2 % 2;
        const float result = sums[sum] * (factors[0] * factors[1]) + bias[side];
        shared<float>(staged + row * PITCH + 4 * (own_row() % 64 + 8 * side)) = result;
    }
    __syncwarp();
    const Slab<BLOCK_N, 64, PITCH> slab = {{}, tile.row, tile.feature + 64 * group, staged, tile.rank, given.split_k};
    slab.finish(given.results);
    if (given.split_k > 1) {  // the cluster's other blocks may still be reading this one's sums
        cluster_publish();
        cluster_wait();
    }
}

extern "C" __global__ __launch_bounds__(CONSUMERS + 128, RESIDENT) void gemm(const __grid_constant__ Arguments given) {
    if (threadIdx.x < STAGES) {
        const Copies copies = {int(threadIdx.x)};
        init_barrier(copies.full(), 128);
        init_barrier(copies.empty(), CONSUMERS / 32);
    }
    const Tile tile(given);
    __syncthreads();
    await_previous_kernel();  // all before this overlaps its end
    const int group = uniform(threadIdx.x / 128);
    if (group < 2) consume(given, tile, group);
    else copy_operands(given, tile);
}
