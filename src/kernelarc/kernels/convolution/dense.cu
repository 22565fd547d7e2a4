// A dense 16-bit convolution for Hopper, as a product of pixels by output channels. Its output has the channels last.
//
// One thread has the copy engine fill a ring of stages, each with BLOCK_K input channels of one tap, and warpgroups
// multiply out of it. A tile ends with stages that bring its residual, in which its output then waits to be stored.
// A block keeps to one column of tiles, so it folds the batch norm once, and with KEEPS_WEIGHTS loads its weights once.
//
// dense.py defines those macros, and BLOCK_M, BLOCK_N and BLOCKS (for each multiprocessor). A source with too few
// channels for the copy engine is gathered by the warpgroups instead, GATHERS numbers a load, whatever its strides.
//
// With GROUPED, each group has MMA_N inputs and outputs. A tile's 64 outputs then need only the same 64 inputs, and
// each group has products of its own. Otherwise MMA_N is BLOCK_N.
#define A_TRANSPOSED 0
#define B_TRANSPOSED 0
#include "../cuda/products.cuh"
#include "epilogue.cuh"

constexpr int CONSUMERS = 2 * BLOCK_M, ROW_BYTES = 2 * BLOCK_K;
constexpr int A_BYTES = BLOCK_M * ROW_BYTES, B_BYTES = BLOCK_N * ROW_BYTES;
// A chunk is 64 columns of the output.
constexpr int CHUNKS = BLOCK_N / 64, CHUNK_ROW_BYTES = 128, CHUNK_BYTES = BLOCK_M * CHUNK_ROW_BYTES;
constexpr int STAGE_BYTES = KEEPS_WEIGHTS || A_BYTES + B_BYTES < CHUNK_BYTES ? CHUNK_BYTES : A_BYTES + B_BYTES;
constexpr int CHUNKS_A_STAGE = STAGE_BYTES / CHUNK_BYTES;
constexpr int OUTPUT_STAGES = (CHUNKS + CHUNKS_A_STAGE - 1) / CHUNKS_A_STAGE;
constexpr int BARRIER_BYTES = 256;
constexpr unsigned ABSENT = 1u << 31;  // a term that only fills a step

struct Axis {
    int length, size;  // of the input and of the output
    int taps, stride, padding, dilation;
    int pitch;  // of a source that is gathered
};

struct Arguments {
    TensorMap source, weight, residual, out;
    Affine affine;
    const char* weights;
    const Element* gathered;
    long long sample_pitch;
    Axis y, x;
    int channel_pitch;
    int pixels, inputs, outputs;
    int stages, prefetched_bytes;
    int is_pointwise;  // the source is a plain matrix
    int is_reversed;   // it starts with the last pixels, which are in L2 if the previous kernel ended with them

    DEVICE int terms() const { return inputs * y.taps * x.taps; }
    DEVICE int steps_a_tap() const { return ((GATHERS ? terms() : inputs) + BLOCK_K - 1) / BLOCK_K; }
    DEVICE int steps() const { return steps_a_tap() * (GATHERS ? 1 : y.taps * x.taps); }
    DEVICE int columns() const { return (outputs + BLOCK_N - 1) / BLOCK_N; }
    DEVICE int first_output() const { return blockIdx.x % columns() * BLOCK_N; }

    // Shared memory has the ring, kept weights, barriers, the columns' vectors, and where each gathered term lies.
    DEVICE int operand_bytes() const { return stages * STAGE_BYTES + (KEEPS_WEIGHTS ? steps() * B_BYTES : 0); }
    DEVICE Folded* folded() const { return (Folded*)(shared_bytes + operand_bytes() + BARRIER_BYTES); }
    DEVICE uint2* places() const { return (uint2*)(folded() + BLOCK_N / 2); }
};

struct Ring {
    const int stages;
    const Address barriers;
    int stage = 0, parity = 0;

    DEVICE Ring(const Arguments& given) : stages(given.stages), barriers(shared_memory() + given.operand_bytes()) {}

    DEVICE Address a() const { return shared_memory() + stage * STAGE_BYTES; }
    DEVICE Address full() const { return barriers + 16 * stage; }
    DEVICE Address empty() const { return full() + 8; }

    DEVICE Address b(int step) const {
        return KEEPS_WEIGHTS ? shared_memory() + stages * STAGE_BYTES + step * B_BYTES : a() + A_BYTES;
    }

    DEVICE void advance() {
        if (++stage == stages) stage = 0, parity ^= 1;
    }
};

// Where a pixel's window starts, which may be on the padding.
struct Corner {
    int sample, y, x;

    DEVICE Corner(const Arguments& given, unsigned pixel) {
        const unsigned row = pixel / given.x.size;
        sample = row / given.y.size;
        y = (row - sample * given.y.size) * given.y.stride - given.y.padding;
        x = (pixel - row * given.x.size) * given.x.stride - given.x.padding;
    }
};

// Calls `work` with the first pixel of each of this block's tiles.
template <class Work> DEVICE void for_each_tile(const Arguments& given, Work work) {
    const int rows = (given.pixels + BLOCK_M - 1) / BLOCK_M, workers = gridDim.x / given.columns();
    for (int row = blockIdx.x / given.columns(); row < rows; row += workers)
        work((given.is_reversed ? rows - 1 - row : row) * BLOCK_M);
}

// The copy engine reads zeros for what lies outside a tensor, and stores nothing there.

DEVICE void load_rows(Address to, const TensorMap& map, int column, int row, Address barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier) : "memory");
}

// One tap of BLOCK_M consecutive windows, across the ends of rows and samples.
DEVICE void load_windows(Address to, const TensorMap& map, int input, Corner first, short y, short x, Address barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};"
                 ::"r"(to), "l"(&map), "r"(input), "r"(first.x), "r"(first.y), "r"(first.sample), "r"(barrier),
                 "h"(x), "h"(y) : "memory");
}

DEVICE void store_rows(const TensorMap& map, int column, int row, Address from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 ::"l"(&map), "r"(column), "r"(row), "r"(from) : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Each block brings its share of the weights into L2, which is safe even while an earlier kernel may still write them.
DEVICE void prefetch_weights(const Arguments& given) {
    const int share = (given.prefetched_bytes / 16 + gridDim.x - 1) / gridDim.x * 16, first = blockIdx.x * share;
    if (first < given.prefetched_bytes)
        prefetch_range(given.weights + first, min(share, given.prefetched_bytes - first));
}

DEVICE void produce(const Arguments& given) {
    const int output = given.first_output(), steps = given.steps(), steps_a_tap = given.steps_a_tap();
    int weight_bytes = min(BLOCK_N, given.outputs) * ROW_BYTES;
    Ring ring(given);
    await_previous_kernel(), let_next_kernel_start();
    for_each_tile(given, [&](int pixel) {
        const Corner corner(given, pixel);
        int part = 0, tap = 0, y = 0, x = 0;
        _Pragma("unroll 1") for (int step = 0; step < steps; ++step, ring.advance()) {
            await(ring.empty(), ring.parity ^ 1);
            if (is_elected()) {
                const int input = GROUPED ? output : part * BLOCK_K;
                expect_bytes(ring.full(), (GATHERS ? 0 : A_BYTES) + weight_bytes);
                if (weight_bytes) load_box(ring.b(step), given.weight, part * BLOCK_K, tap, output, ring.full());
                if (!GATHERS && given.is_pointwise) load_rows(ring.a(), given.source, input, pixel, ring.full());
                if (!GATHERS && !given.is_pointwise)
                    load_windows(ring.a(), given.source, input, corner, y * given.y.dilation, x * given.x.dilation,
                                 ring.full());
            }
            if (++part < steps_a_tap) continue;
            part = 0, ++tap;
            if (++x == given.x.taps) x = 0, ++y;
        }
        if constexpr (KEEPS_WEIGHTS) weight_bytes = 0;
        UNROLL for (int first = 0; first < CHUNKS; first += CHUNKS_A_STAGE, ring.advance()) {
            const int column = output + 64 * first, left = (given.outputs - column + 63) / 64;
            const int count = RESIDUAL ? max(0, min(left, min(CHUNKS_A_STAGE, CHUNKS - first))) : 0;
            await(ring.empty(), ring.parity ^ 1);
            if (is_elected()) {
                expect_bytes(ring.full(), count * CHUNK_BYTES);
                for (int chunk = 0; chunk < count; ++chunk)
                    load_rows(ring.a() + chunk * CHUNK_BYTES, given.residual, column + 64 * chunk, pixel, ring.full());
            }
        }
    });
}

// A chunk lies in rows of 128 bytes, whose units of 16 bytes are swizzled within 8 rows.
DEVICE int swizzled(int row, int unit) { return row * CHUNK_ROW_BYTES + 16 * (unit ^ row % 8); }

// An operand is swizzled across the whole of its rows. `slice` counts 16 terms.
DEVICE unsigned long long describe(Address tile, int slice) {
    constexpr unsigned long long swizzle = BLOCK_K == 64 ? 1 : BLOCK_K == 32 ? 2 : 3, block = 8 * ROW_BYTES / 16;
    return swizzle << 62 | block << 32 | (1 << 16) + (tile & 0x3ffff) / 16 + 2 * slice;
}

// Each term's offset from a window's corner, and a bit for its tap along each axis. Only padding needs those.
DEVICE void list_places(const Arguments& given) {
    for (int term = threadIdx.x; term < given.steps() * BLOCK_K; term += blockDim.x) {
        const int row = term / given.x.taps, x = term % given.x.taps, y = row % given.y.taps;
        const int offset = row / given.y.taps * given.channel_pitch + y * given.y.dilation * given.y.pitch +
                           x * given.x.dilation * given.x.pitch;
        const unsigned bits = (y < 15 ? 1 << 16 + y : 0) | (x < 15 ? 1 << x : 0);
        given.places()[term] = term < given.terms() ? uint2{unsigned(offset), bits} : uint2{0, ABSENT};
    }
}

// A thread gathers half of one pixel's terms. Neighbouring lanes have neighbouring pixels.
class Gatherer {
  public:
    DEVICE Gatherer(const Arguments& given, int first_pixel) : places(given.places() + 32 * half) {
        const Corner corner(given, min(first_pixel + row, given.pixels - 1));
        start = given.gathered + corner.sample * given.sample_pitch;
        start += corner.y * given.y.pitch + corner.x * given.x.pitch;
        asm("" : "+l"(start));  // or the compiler adds the parts up again for each term
        outside = ABSENT | on_padding(given.y, corner.y) << 16 | on_padding(given.x, corner.x);
    }

    // Loads bound this, even those that are masked. So units that lie wholly beyond the last term are skipped.
    DEVICE void load(int step, int terms) {
        UNROLL for (unsigned& word : words) word = 0;
        UNROLL for (int unit = 0; unit < 4; ++unit)
            if (GATHERS > 1 || step * BLOCK_K + 32 * half + 8 * unit < terms)
                UNROLL for (int term = 0; term < 8; term += GATHERS ? GATHERS : 8) load_at(step, 8 * unit + term);
    }

    DEVICE void put(Address tile) const {
        UNROLL for (int unit = 0; unit < 4; ++unit) {
            Pair pairs[4];
            UNROLL for (int at = 0; at < 4; ++at) {
                const int pair = 4 * unit + at;
                pairs[at] = GATHERS == 1 ? __byte_perm(words[2 * pair], words[2 * pair + 1], 0x5410) : words[pair];
            }
            store_shared(tile + swizzled(row, 4 * half + unit), pairs);
        }
        show_to_engines();
        sync_at(2 + threadIdx.x / 128, 128);
    }

  private:
    const int row = threadIdx.x / 128 * 64 + threadIdx.x % 64, half = uniform(threadIdx.x / 64 % 2);
    const uint2* places;
    const Element* start;
    unsigned outside;
    alignas(16) unsigned words[32];  // one term each if they are loaded singly, and otherwise two

    DEVICE void load_at(int step, int term) {
        const uint4 two = reinterpret_cast<const uint4*>(places + step * BLOCK_K)[term / 2];
        const unsigned offset = term % 2 ? two.z : two.x, bits = term % 2 ? two.w : two.y;
        const Element* place = start + offset;
        unsigned* to = words + (GATHERS == 1 ? term : term / 2);
        if constexpr (GATHERS == 1)
            asm volatile("{ .reg .pred inside; setp.eq.b32 inside, %2, 0; @inside ld.global.u16 %0, [%1]; }"
                         : "+r"(*to) : "l"(place), "r"(bits & outside));
        if constexpr (GATHERS == 2) copy_if<unsigned>(!(bits & outside), to, place);
        if constexpr (GATHERS == 4) copy_if<uint2>(!(bits & outside), to, place);
        if constexpr (GATHERS == 8) copy_if<uint4>(!(bits & outside), to, place);
    }

    template <class Unit> static DEVICE void copy_if(bool exists, unsigned* to, const Element* from) {
        *reinterpret_cast<Unit*>(to) = exists ? __ldca(reinterpret_cast<const Unit*>(from)) : Unit{};
    }

    // A bit for each tap.
    static DEVICE unsigned on_padding(const Axis& axis, int corner) {
        unsigned bits = 0;
        if (corner < 0 || corner + (axis.taps - 1) * axis.dilation >= axis.length)
            _Pragma("unroll 1") for (int tap = 0; tap < axis.taps; ++tap)
                bits |= (unsigned(corner + tap * axis.dilation) >= axis.length) << tap;
        return bits;
    }
};

// Turns a warp's 16 rows of one chunk into the output, in the place of their residual.
DEVICE void finish_chunk(const float* sums, const Folded* folded, Address rows) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int unit = 0; unit < 8; unit += 2) {
        const Address place = rows + swizzled(lane % 16, unit + lane / 16);
        Pair pairs[4] = {};
        if constexpr (RESIDUAL)
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(place));
        UNROLL for (int at = 0; at < 4; ++at) {
            const Folded both = folded[4 * (unit + at / 2) + lane % 4];
            pairs[at] = finished(sums[4 * unit + 2 * at], sums[4 * unit + 2 * at + 1], both, pairs[at]);
        }
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(place), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]));
    }
    show_to_engines();
    __syncwarp();
}

DEVICE void consume(const Arguments& given, int warp) {
    const int output = given.first_output(), steps = given.steps();
    const bool is_leader = threadIdx.x % 32 == 0;
    await_previous_kernel(), let_next_kernel_start();
    for (int pair = threadIdx.x; pair < BLOCK_N / 2; pair += CONSUMERS)
        given.folded()[pair] = given.affine.folded(min(output + 2 * pair, given.outputs - 2));
    sync_threads(CONSUMERS);
    Ring ring(given);
    Address storing[OUTPUT_STAGES] = {};  // the barriers of the last tile's output
    for_each_tile(given, [&](int pixel) {
        float sums[BLOCK_N / 2];
        Gatherer gatherer(given, pixel);
        Address in_use;
        _Pragma("unroll 1") for (int step = 0; step < steps; ++step, ring.advance()) {
            if constexpr (GATHERS) gatherer.load(step, given.terms());
            await(ring.full(), ring.parity);
            if constexpr (GATHERS) gatherer.put(ring.a());
            begin_products();
            UNROLL for (int slice = 0; slice < BLOCK_K / 16; ++slice) {
                const int column = GROUPED ? 16 * slice / MMA_N * MMA_N : 0, within = slice - column / 16;
                multiply(sums + column / 2, describe(ring.a() + warp / 4 * 64 * ROW_BYTES, slice),
                         describe(ring.b(step) + column * ROW_BYTES, within), step + within);
            }
            commit_products();
            await_products<1>();
            if (is_leader && step > 0) arrive(in_use);
            if (is_leader && step == 0 && storing[0]) {
                await_stored_bytes();
                UNROLL for (const Address empty : storing) arrive(empty);
            }
            in_use = ring.empty();
        }
        await_products<0>();
        UNROLL for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");  // not to be read before that wait
        if (is_leader) arrive(in_use);
        UNROLL for (int stage = 0; stage < OUTPUT_STAGES; ++stage, ring.advance()) {
            await(ring.full(), ring.parity);
            UNROLL for (int within = 0; within < CHUNKS_A_STAGE; ++within) {
                const int chunk = stage * CHUNKS_A_STAGE + within, column = output + 64 * chunk;
                const Address rows = ring.a() + within * CHUNK_BYTES + warp * 16 * CHUNK_ROW_BYTES;
                if (chunk >= CHUNKS || column >= given.outputs) continue;
                finish_chunk(sums + 32 * chunk, given.folded() + 32 * chunk, rows);
                if (is_leader) store_rows(given.out, column, pixel + 16 * warp, rows);
            }
            storing[stage] = ring.empty();
        }
    });
    if (is_leader) await_stored_bytes();
}

extern "C" __global__ __launch_bounds__(CONSUMERS + 32, BLOCKS) void convolve(const __grid_constant__ Arguments given) {
    if (threadIdx.x < given.stages) {
        Ring ring(given);
        ring.stage = threadIdx.x;
        init_barrier(ring.full(), 1);
        init_barrier(ring.empty(), CONSUMERS / 32);
    } else if (threadIdx.x == CONSUMERS) {
        prefetch(given.weight), prefetch(given.out);
        if constexpr (!GATHERS) prefetch(given.source);
        if constexpr (RESIDUAL) prefetch(given.residual);
        prefetch_weights(given);
    }
    if (blockIdx.x < given.columns() && threadIdx.x < BLOCK_N / 8)
        given.affine.prefetch(min(given.first_output() + 8 * threadIdx.x, given.outputs - 1));
    if constexpr (GATHERS) list_places(given);
    __syncthreads();
    const int warp = uniform(threadIdx.x / 32);
    if (warp < CONSUMERS / 32) consume(given, warp);
    else produce(given);
}
