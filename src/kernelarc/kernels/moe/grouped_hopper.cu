// A grouped product for Hopper: each row of `x` times its expert's weights, with a gather before and a scatter after.
//
// An expert's rows are few, and their count is known only on the device. So the weights are the left operand, whose
// height is fixed at 64, and the rows are the right one, whose width each tile chooses in steps of 16.
//
// grouped_hopper.py defines the macros. Knobs: TILE, GROUPS, STAGES. Operands: TYPE, A_TRANSPOSED, PIECES, INDEX.
// Epilogue: ACTIVATION, GATED, WIDE.
#define MMA_N 16
#define B_TRANSPOSED 0
#include "../cuda/products.cuh"
#include "../gemm/activations.cuh"

constexpr int BLOCK_K = 64, ROW_BYTES = 128, SLAB_BYTES = 64 * ROW_BYTES;
constexpr int CONSUMERS = 128 * GROUPS;
// A warpgroup multiplies two slabs of 64 features: those of the gate and of the other matrix, or 128 of one matrix.
constexpr int OWN_FEATURES = GATED ? 64 : 128, FEATURES = GROUPS * OWN_FEATURES;
constexpr int WEIGHT_BYTES = 2 * GROUPS * SLAB_BYTES, PIECE_BYTES = TILE * ROW_BYTES;
constexpr int STAGE_BYTES = WEIGHT_BYTES + PIECES * PIECE_BYTES;
// Results are turned in shared memory, 16 rows at a time. The padding spreads them over the banks.
constexpr int TURNED_ROW_BYTES = 2 * 128 + 16, TURNED_BYTES = 16 * TURNED_ROW_BYTES;
constexpr int TURNED = STAGES * STAGE_BYTES, BARRIERS = TURNED + 2 * GROUPS * TURNED_BYTES;

struct Arguments {
    TensorMap weights[2];
    const uint4* x;
    char* out;
    const int *offsets, *order;  // without an order, each slot is its own row
    const INDEX* sources;        // without these, each row has its own row of `x`
    long long piece_units;       // a unit is 16 bytes
    int row_units, tokens, slots, experts, features, terms;
};

struct Ring {
    int stage = 0, parity = 0;

    DEVICE Address weights() const { return shared_memory() + stage * STAGE_BYTES; }
    DEVICE Address rows() const { return weights() + WEIGHT_BYTES; }
    DEVICE Address full() const { return shared_memory() + BARRIERS + 16 * stage; }
    DEVICE Address empty() const { return full() + 8; }

    DEVICE void advance() {
        if (++stage < STAGES) return;
        stage = 0;
        parity ^= 1;
    }
};

struct Tile {
    int expert, feature, slot, count;
    int steps;      // none for the slots after the last expert's, which get zeros
    bool is_alone;  // no other tile reads its weights
};

// Each warp finds its block's tiles for itself, by going through the experts 32 at a time.
class Walk {
  public:
    DEVICE bool next(const Arguments& given, Tile& tile) {
        const int blocks = (given.features + FEATURES - 1) / FEATURES, index = turn / blocks;
        while (index >= __shfl_sync(WARP, tiles_through, 31)) {
            if ((window += 32) > given.experts) return false;
            look(given);
        }
        const int owner = __popc(__ballot_sync(WARP, tiles_through <= index));
        const int count = __shfl_sync(WARP, own_count, owner), tiles = (count + TILE - 1) / TILE;
        // The tiles that share weights run together, and have equally many rows.
        const int place = turn - (__shfl_sync(WARP, tiles_through, owner) - tiles) * blocks;
        const int each = ((count + tiles - 1) / tiles + 15) / 16 * 16, before = place % tiles * each;
        tile.expert = uniform(window + owner);
        tile.feature = place / tiles * FEATURES;
        tile.slot = __shfl_sync(WARP, own_start, owner) + before;
        tile.count = uniform(min(each, count - before));
        tile.steps = tile.expert < given.experts ? (given.terms + BLOCK_K - 1) / BLOCK_K : 0;
        tile.is_alone = tiles == 1;
        turn += gridDim.x;
        return true;
    }

  private:
    int turn = blockIdx.x, window = -32;
    int own_start = 0, own_count = 0, tiles_through = 0;  // of this lane's expert

    DEVICE static int end_of(const Arguments& given, int expert) {
        if (expert < 0) return 0;
        return expert < given.experts ? max(0, min(given.offsets[expert], given.slots)) : given.slots;
    }

    DEVICE void look(const Arguments& given) {
        const int lane = threadIdx.x % 32, earlier = __shfl_sync(WARP, tiles_through, 31);
        own_start = end_of(given, window + lane - 1);
        own_count = max(0, end_of(given, window + lane) - own_start);
        int sum = (own_count + TILE - 1) / TILE;
        UNROLL for (int distance = 1; distance < 32; distance *= 2) {
            const int other = __shfl_up_sync(WARP, sum, distance);
            if (lane >= distance) sum += other;
        }
        tiles_through = earlier + sum;
    }
};

// Returns -1 beyond the tile's slots.
DEVICE int row_at(const Arguments& given, const Tile& tile, int place) {
    if (place >= tile.count) return -1;
    return given.order ? given.order[tile.slot + place] : tile.slot + place;
}

DEVICE void load_slab(Address to, const TensorMap& map, int term, int feature, int expert, Address barrier,
                      unsigned long long policy) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 ::"r"(to), "l"(&map), "r"(A_TRANSPOSED ? feature : term), "r"(A_TRANSPOSED ? term : feature),
                 "r"(expert), "r"(barrier), "l"(policy) : "memory");
}

// As `copy_unit`, but L2 fetches the next step's terms of the row along with these.
DEVICE void copy_terms(Address to, const void* from, bool exists) {
    asm volatile("{ .reg .pred none; setp.eq.b32 none, %2, 0;"
                 "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, none; }"
                 ::"r"(to), "l"(from), "r"(int(exists)) : "memory");
}

// The copy engine fetches the weights. It cannot gather, so eight threads copy each row of `x`.
DEVICE void produce(const Arguments& given) {
    const int thread = threadIdx.x - CONSUMERS, first_row = thread / 8, unit = thread % 8;
    const Address own_place = first_row * ROW_BYTES + (unit ^ first_row % 8) * 16;
    Ring ring;
    Walk walk;
    Tile tile;
    while (walk.next(given, tile)) {
        int tokens[TILE / 16];
        UNROLL for (int i = 0; i < TILE / 16; ++i) tokens[i] = row_at(given, tile, first_row + 16 * i);
        UNROLL for (int i = 0; i < TILE / 16; ++i) {
            if (!given.sources || tokens[i] < 0) continue;
            const int token = given.sources[tokens[i]];
            tokens[i] = max(0, min(token < 0 ? token + given.tokens : token, given.tokens - 1));
        }
        const auto policy = cache_policy(tile.is_alone);
        _Pragma("unroll 1") for (int step = 0; step < tile.steps; ++step, ring.advance()) {
            await(ring.empty(), ring.parity ^ 1);
            if (thread == 0) {
                expect_bytes(ring.full(), WEIGHT_BYTES);
                UNROLL for (int slab = 0; slab < 2 * GROUPS; ++slab)
                    load_slab(ring.weights() + slab * SLAB_BYTES, given.weights[GATED ? slab % 2 : 0], step * BLOCK_K,
                              tile.feature + 64 * (GATED ? slab / 2 : slab), tile.expert, ring.full(), policy);
            }
            const bool exists = step * BLOCK_K + 8 * unit < given.terms;
            UNROLL for (int piece = 0; piece < PIECES; ++piece) {
                const uint4* column = given.x + piece * given.piece_units + (exists ? 8 * step + unit : 0);
                // What lies in the place of a missing row reaches no sum that is stored.
                UNROLL for (int i = 0; i < TILE / 16; ++i)
                    if (tokens[i] >= 0)
                        copy_terms(ring.rows() + piece * PIECE_BYTES + own_place + 16 * i * ROW_BYTES,
                                   column + (long long)tokens[i] * given.row_units, exists);
            }
            arrive_when_copied(ring.full());
        }
    }
    let_next_kernel_start();
    await_copies();
}

// An operand lies in rows of 128 bytes, swizzled in blocks of 8 rows. Its description counts in units.
template <bool TRANSPOSED> DEVICE unsigned long long describe(Address tile) {
    constexpr unsigned long long swizzle = 1ull << 62, block = 1024ull / 16 << 32;
    constexpr unsigned across = (TRANSPOSED ? SLAB_BYTES / 16 : 1) << 16;
    return swizzle | block | (across + (tile & 0x3ffff) / 16);
}

constexpr int A_SLICE_UNITS = A_TRANSPOSED ? ROW_BYTES : 2, B_SLICE_UNITS = 2;  // from 16 terms to the next

template <int WIDTH> DEVICE void add_product(float* sums, unsigned long long a, unsigned long long b) {
    int adds = 1;
#define AT_WIDTH(N)                                                                                                    \
    if constexpr (WIDTH == N)                                                                                          \
        asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %2, 0;"                                                     \
                     "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TEXT(TYPE) "." TEXT(TYPE)                       \
                     " {%3, %4, %5, %6" COLUMNS(N, NAMES) "}, %0, %1, adds, 1, 1, " TEXT(A_TRANSPOSED) ", 0; }"        \
                     : "+l"(a), "+l"(b), "+r"(adds) OPERANDS(3, 4, 5, 6) COLUMNS(N, OPERANDS));
    AT_WIDTH(16) AT_WIDTH(32) AT_WIDTH(48) AT_WIDTH(64) AT_WIDTH(80)
    AT_WIDTH(96) AT_WIDTH(112) AT_WIDTH(128) AT_WIDTH(144) AT_WIDTH(160)
}

template <int WIDTH> using Sums = float[2][WIDTH / 2];

DEVICE void sync_group(int group) { sync_at(group + 1, 128); }

// A lane has two neighbouring rows of the result in each 8, for two features that lie 8 apart. Eight lanes fill a
// sector with FP32, so that is stored as it lies.
template <int WIDTH> DEVICE void store_wide(const Arguments& given, const Tile& tile, Sums<WIDTH>& sums, int group) {
    const int lane = threadIdx.x % 32;
    const int first = tile.feature + group * OWN_FEATURES + threadIdx.x % 128 / 32 * 16 + lane / 4;
    int rows[WIDTH / 4];
    UNROLL for (int i = 0; i < WIDTH / 4; ++i) rows[i] = row_at(given, tile, i / 2 * 8 + lane % 4 * 2 + i % 2);
    UNROLL for (int i = 0; i < WIDTH / 4; ++i) {
        float* place = reinterpret_cast<float*>(given.out) + (long long)rows[i] * given.features + first;
        UNROLL for (int part = 0; part < OWN_FEATURES / 32; ++part) {
            const int sum = i / 2 * 4 + part % 2 * 2 + i % 2, beyond = part / 2 * 64 + part % 2 * 8;
            const float result = GATED ? activated(sums[0][sum]) * sums[1][sum] : activated(sums[part / 2][sum]);
            if (rows[i] >= 0 && first + beyond < given.features) place[beyond] = result;
        }
    }
}

// 16-bit results are turned first, so that eight lanes store 128 bytes of a row.
template <int WIDTH>
DEVICE void store_narrow(const Arguments& given, const Tile& tile, Sums<WIDTH>& sums, int group, const int* rows) {
    const int lane = threadIdx.x % 32, thread = threadIdx.x % 128;
    const int written = (lane / 16 * 8 + lane % 8) * TURNED_ROW_BYTES + thread / 32 * 32 + lane / 8 % 2 * 16;
    const int read = thread / 8 * TURNED_ROW_BYTES + thread % 8 * 16;
    const int first = tile.feature + group * OWN_FEATURES + thread % 8 * 8;
    sync_group(group);  // until all have read the last tile's
    UNROLL for (int batch = 0; batch < WIDTH / 16; ++batch) {
        const Address turned = shared_memory() + TURNED + (2 * group + batch % 2) * TURNED_BYTES;
        UNROLL for (int slab = 0; slab < OWN_FEATURES / 64; ++slab) {
            Pair pairs[4];
            UNROLL for (int i = 0; i < 4; ++i) {
                const int sum = 8 * batch + 2 * i;
                const Pair up = rounded(sums[1][sum], sums[1][sum + 1]);
                pairs[i] = joined(rounded(sums[slab][sum], sums[slab][sum + 1]), up);
            }
            asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};"
                         ::"r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]),
                         "r"(turned + written + 128 * slab) : "memory");
        }
        sync_group(group);
        const int row = __shfl_sync(WARP, rows[batch / 8], batch % 8, 8);
        char* place = given.out + 2 * ((long long)row * given.features + first);
        UNROLL for (int slab = 0; slab < OWN_FEATURES / 64; ++slab) {
            const uint4 unit = load_shared(turned + read + 128 * slab);
            if (row >= 0 && first + 64 * slab < given.features) store_global(place + 128 * slab, unit);
        }
    }
}

template <int WIDTH> DEVICE void compute(const Arguments& given, const Tile& tile, Ring& ring, int group) {
    if constexpr (WIDTH > 16) {
        if (tile.count <= WIDTH - 16) return compute<WIDTH - 16>(given, tile, ring, group);
    }
    // The eight lanes that store a row of each batch read one batch's each, now, so that they have come in time.
    int rows[2] = {};
    UNROLL for (int i = 0; !WIDE && 128 * i < WIDTH; ++i)
        rows[i] = row_at(given, tile, 128 * i + threadIdx.x % 8 * 16 + threadIdx.x % 128 / 8);
    Sums<WIDTH> sums = {};
    pin(sums);
    Address in_use = 0;
    // One step's products are queued before the last one's are awaited, so the tensor cores never run dry.
    _Pragma("unroll 1") for (int step = 0; step < tile.steps; ++step, ring.advance()) {
        const Address stage = uniform(ring.weights());
        const auto a = describe<A_TRANSPOSED>(stage + 2 * group * SLAB_BYTES);
        const auto b = describe<false>(stage + WEIGHT_BYTES);
        await(ring.full(), ring.parity);
        show_to_engines();
        begin_products();
        UNROLL for (int piece = PIECES - 1; piece >= 0; --piece)
            UNROLL for (int slice = 0; slice < BLOCK_K / 16; ++slice)
                UNROLL for (int slab = 0; slab < 2; ++slab)
                    add_product<WIDTH>(sums[slab], a + slab * SLAB_BYTES / 16 + slice * A_SLICE_UNITS,
                                       b + piece * PIECE_BYTES / 16 + slice * B_SLICE_UNITS);
        commit_products();
        await_products<1>();
        if (step > 0 && threadIdx.x % 32 == 0) arrive(in_use);
        in_use = ring.empty();
    }
    await_products<0>();
    pin(sums);
    if (tile.steps > 0 && threadIdx.x % 32 == 0) arrive(in_use);
    if constexpr (WIDE) store_wide<WIDTH>(given, tile, sums, group);
    else store_narrow<WIDTH>(given, tile, sums, group, rows);
}

extern "C" __global__ __launch_bounds__(CONSUMERS + 128, 1) void grouped(const __grid_constant__ Arguments given) {
    if (threadIdx.x < STAGES) {
        const Ring ring = {int(threadIdx.x)};
        init_barrier(ring.full(), 128 + 1);
        init_barrier(ring.empty(), CONSUMERS / 32);
    } else if (threadIdx.x == CONSUMERS) {
        UNROLL for (const TensorMap& map : given.weights) prefetch(map);
    }
    __syncthreads();
    await_previous_kernel();  // all before this overlaps its end
    // A walk would wait for each line of the offsets in turn.
    if (32 * threadIdx.x < given.experts)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(given.offsets + 32 * threadIdx.x));
    const int group = uniform(threadIdx.x / 128);
    if (group < GROUPS) {
        if constexpr (GROUPS > 1) take_registers<224>();
        Ring ring;
        Walk walk;
        Tile tile;
        while (walk.next(given, tile)) compute<TILE>(given, tile, ring, group);
    } else {
        if constexpr (GROUPS > 1) give_registers<56>();
        produce(given);
    }
}
