// `a @ weight.T` for at most 16 rows, with the norm before it and the epilogue after it.
//
// Each weight is read once, so all that counts is to keep HBM busy. One warp has the copy engine stream the weights
// through a ring, and does not wait for the previous kernel: the ring is full by the time that the input exists.
//
// A tile is COLUMNS columns of the result, which are whole rows of a weight, so no two blocks share a sum. A stage of
// the ring is a chunk of DEPTH numbers from each of those rows. Eight warps divide each chunk among them. The weights
// are the tensor cores' 16 rows, and the input's rows are their 8 columns.
#include "norms.cuh"

constexpr int HALVES = 1 + GATED, HEIGHT = HALVES * COLUMNS;  // a gated tile has rows of both weights
constexpr int CHUNKS = (K + DEPTH - 1) / DEPTH;
constexpr int SLICE = DEPTH / WARPS;  // a warp's share of a chunk
constexpr int PITCH = 2 * DEPTH + 16;  // so that eight rows lie in different banks
constexpr int OCTETS = (ROWS + 7) / 8;
// The input has SLOTS chunks of shared memory. If it needs more, it is streamed too, once for every TILES tiles.
constexpr bool HOLDS_INPUT = SLOTS == CHUNKS;
static_assert(HEIGHT <= 16 && K % 16 == 0 && SLICE % 32 == 0 && (HOLDS_INPUT || !NORM));

struct Part {
    const Element* weight;
    const Element* bias;  // or null
    Element* out;
    long long stride;  // of the weight's rows
    int n;
    float factor;
};

struct Arguments {
    Input input;
    const Element* scale;
    const Element* shift;
    const Element* residual;
    Part parts[PARTS];
    int rows;
    int passes;  // in each, a block takes TILES tiles
    int ahead;  // stages beyond the ring that L2 fetches at the start
};

struct Shared {
    char ring[STAGES][HEIGHT][PITCH];
    char input[SLOTS][ROWS][PITCH];
    float sums[WARPS][ROWS][20];  // 16, and a gap against bank conflicts
    Scratch scratch;
    unsigned long long full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_bytes); }
DEVICE Address address_of(const void* place) { return Address(__cvta_generic_to_shared(place)); }

struct Ring {
    int stage = 0, parity = 0;

    DEVICE Address full() const { return address_of(&shared().full[stage]); }
    DEVICE Address empty() const { return address_of(&shared().empty[stage]); }
    DEVICE Address row(int index) const { return address_of(shared().ring[stage][index]); }
    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

struct Tile {
    int part, first;
    int columns;  // not positive beyond the last tile
};

// The tiles of one part follow those of another. Neighbouring blocks read neighbouring memory.
DEVICE Tile locate(const Arguments& given, int turn) {
    int part = 0, first = (turn * gridDim.x + blockIdx.x) * COLUMNS;
    UNROLL for (int earlier = 0; earlier < PARTS - HALVES; ++earlier) {
        const int n = given.parts[earlier].n;
        if (part == earlier && first >= n) ++part, first -= (n + COLUMNS - 1) / COLUMNS * COLUMNS;
    }
    return {part, first, min(COLUMNS, given.parts[part].n - first)};
}

// Blocks start at different chunks, or all would ask the same few channels of memory at once. `step` counts the chunks
// of all passes.
DEVICE int chunk_at(int step) { return (step + blockIdx.x) % CHUNKS; }
DEVICE int slot_at(int step) { return HOLDS_INPUT ? chunk_at(step) : step % SLOTS; }
DEVICE int length_of(int chunk) { return K % DEPTH && chunk == CHUNKS - 1 ? K % DEPTH : DEPTH; }

// What a block loads in one step. It takes each chunk from all tiles of a pass, before the next chunk.
struct Stage {
    Tile tile;
    int chunk;

    DEVICE Stage(const Arguments& given, int step)
        : tile(locate(given, step / (TILES * CHUNKS) * TILES + step % TILES)), chunk(chunk_at(step / TILES)) {}

    DEVICE int row_bytes() const { return 2 * length_of(chunk); }
    DEVICE int bytes() const { return HALVES * max(tile.columns, 0) * row_bytes(); }

    template <class Visit> DEVICE void for_each_row(const Arguments& given, Visit visit) const {
        UNROLL for (int half = 0; half < HALVES; ++half) {
            const Part& part = given.parts[tile.part + half];
            const Element* from = part.weight + tile.first * part.stride + chunk * DEPTH;
            _Pragma("unroll 4") for (int row = 0; row < tile.columns; ++row, from += part.stride)
                visit(half * COLUMNS + row, from);
        }
    }
};

DEVICE void prefetch_stages(const Arguments& given, int first, int end) {
    _Pragma("unroll 1") for (int step = first; step < end; ++step) {
        const Stage stage(given, step);
        stage.for_each_row(given, [&](int, const Element* from) { prefetch_range(from, stage.row_bytes()); });
    }
}

// By one thread. Its addresses are in uniform registers, so a copy takes only a few instructions.
DEVICE void stream_weights(const Arguments& given) {
    const int steps = given.passes * CHUNKS * TILES;
    Ring ring;
    _Pragma("unroll 1") for (int step = 0; step < steps; ++step, ring.advance()) {
        if (step == STAGES) prefetch_stages(given, step, min(steps, step + given.ahead));
        const Stage stage(given, step);
        await(ring.empty(), ring.parity ^ 1);
        expect_bytes(ring.full(), stage.bytes());
        stage.for_each_row(given, [&](int row, const Element* from) {
            stream_bytes(ring.row(row), from, stage.row_bytes(), ring.full());
        });
    }
}

// A warp copies its own slice of the input, so it waits for no other.
DEVICE void copy_input(const Arguments& given, int step) {
    constexpr int ACROSS = SLICE / 8;
    const int chunk = chunk_at(step);
    UNROLL for (int first = 0; first < ROWS * ACROSS; first += 32) {
        const int unit = first + threadIdx.x % 32;
        const int row = unit / ACROSS, at = threadIdx.x / 32 * SLICE + unit % ACROSS * 8;
        if (row < given.rows && at < length_of(chunk) && step < given.passes * CHUNKS)
            copy_unit(address_of(&shared().input[slot_at(step)][row][2 * at]),
                      given.input.a + row * K + chunk * DEPTH + at, true);
    }
    commit_copies();
}

// Every block normalises the input for itself, which is quicker than a launch that does it once.
DEVICE void normalise_input(const Arguments& given) {
    Share rows[ROWS];
    normalise(given.input, 0, given.rows, blockIdx.x == gridDim.x - 1, rows, shared().scratch);
    UNROLL for (int row = 0; row < ROWS; ++row) UNROLL for (int index = 0; index < SHARE; ++index) {
        const int at = 8 * unit_at(index);
        if (has_unit(index))
            store_shared(address_of(&shared().input[at / DEPTH][row][at % DEPTH * 2]), rows[row].pairs[index]);
    }
    sync_threads(THREADS);
}

// Even and odd steps have sums of their own, which halves the chain of dependent products.
using Sums = float[OCTETS][2][4];

// Rows that a tile or the input lacks repeat others or hold anything. Their sums are never stored.
DEVICE void add_chunk(const Arguments& given, Sums (&sums)[TILES], Ring& ring, int step) {
    const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * SLICE, length = length_of(chunk_at(step));
    if constexpr (!HOLDS_INPUT) await_copy_groups<SLOTS - 1>();
    __syncwarp();
    unsigned input[OCTETS][SLICE / 32][4];
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) UNROLL for (int at = 0; at < SLICE / 32; ++at) {
        const char* row = shared().input[slot_at(step)][min(8 * octet + lane % 8, given.rows - 1)];
        load_blocks(input[octet][at], address_of(row + 2 * (first + 32 * at + lane / 8 * 8)));
    }
    const int row = GATED ? lane / 8 % 2 * COLUMNS + min(lane % 8, COLUMNS - 1) : min(lane % 16, COLUMNS - 1);
    UNROLL for (int tile = 0; tile < TILES; ++tile, ring.advance()) {
        await(ring.full(), ring.parity);
        unsigned weights[SLICE / 16][4];
        UNROLL for (int at = 0; at < SLICE / 16; ++at)
            load_blocks(weights[at], ring.row(row) + 2 * (first + 16 * at + lane / 16 * 8));
        UNROLL for (int at = 0; at < SLICE / 16; ++at) UNROLL for (int octet = 0; octet < OCTETS; ++octet)
            if (K % DEPTH == 0 || first + 16 * at < length) {
                const unsigned* left = weights[at];
                const unsigned* right = input[octet][at / 2] + at % 2 * 2;
                add_product(sums[tile][octet][at % 2], {left[0], left[1], left[2], left[3]}, {right[0], right[1]});
            }
        arrive(ring.empty());  // by every lane: racecheck does not follow one lane that speaks for its warp
    }
    if constexpr (!HOLDS_INPUT) copy_input(given, step + SLOTS);
}

// One number of the result, in the low half of each pair. Its operands are loaded while the tile's products run.
class Result {
  public:
    DEVICE void begin(const Arguments& given, int turn) {
        const Tile tile = locate(given, turn);
        const int column = tile.first + within();
        const long long offset = 1ll * row() * given.parts[tile.part].n + column;
        out = within() < tile.columns && row() < given.rows ? given.parts[tile.part].out + offset : nullptr;
        if (!out) return;
        UNROLL for (int half = 0; half < HALVES; ++half) {
            const Element* vector = given.parts[tile.part + half].bias;
            bias[half] = BIAS && vector ? vector[column] : 0;
        }
        if constexpr (FACTOR) factor = given.parts[tile.part].factor;
        if constexpr (SCALE) scale = given.scale[column];
        if constexpr (SHIFT) shift = given.shift[column];
        if constexpr (RESIDUAL) residual = given.residual[offset];
    }

    // The warps' sums are added in a fixed order, so every run gives the same bits.
    DEVICE void end(const Sums& sums) const {
        const int lane = threadIdx.x % 32;
        sync_threads(THREADS);
        UNROLL for (int octet = 0; octet < OCTETS; ++octet) UNROLL for (int at = 0; at < 4; ++at) {
            const int row = 8 * octet + lane % 4 * 2 + at % 2;
            if (row < ROWS)
                shared().sums[threadIdx.x / 32][row][at / 2 * 8 + lane / 4] = sums[octet][0][at] + sums[octet][1][at];
        }
        sync_threads(THREADS);
        if (!out) return;
        Pair value = linear(0);
        if constexpr (FACTOR) value = times_number(value, factor);
        if constexpr (SCALE) value = times(value, scale);
        if constexpr (SHIFT) value = plus(value, shift);
        if constexpr (RESIDUAL && RESIDUAL_FIRST) value = plus(value, residual);
        value = activated(value);
        if constexpr (GATED) value = times(value, linear(HALVES - 1));
        if constexpr (RESIDUAL && !RESIDUAL_FIRST) value = plus(value, residual);
        *out = value;
    }

  private:
    Element* out;  // null for a thread that has no number
    float factor;
    Pair bias[HALVES], scale, shift, residual;

    static DEVICE int row() { return threadIdx.x / 16; }
    static DEVICE int within() { return threadIdx.x % 16; }

    DEVICE Pair linear(int half) const {
        float sum = 0;
        UNROLL for (int warp = 0; warp < WARPS; ++warp) sum += shared().sums[warp][row()][8 * half + within()];
        return rounded(BIAS ? sum + widened(bias[half]).x : sum, 0);
    }
};

DEVICE void prefetch_biases(const Arguments& given) {
    const Tile tile = locate(given, threadIdx.x);
    UNROLL for (int half = 0; half < HALVES; ++half)
        if (const Element* bias = given.parts[tile.part + half].bias; bias && tile.columns > 0)
            prefetch(bias + tile.first), prefetch(bias + tile.first + tile.columns - 1);
}

// Their numbers do not exist yet, but their addresses can be translated.
DEVICE void prefetch_activations(const Arguments& given) {
    if (threadIdx.x >= 32) return;
    prefetch(given.input.a);
    if constexpr (RESIDUAL) prefetch(given.residual);
    prefetch(given.parts[0].out);
}

DEVICE void consume(const Arguments& given) {
    if constexpr (NORM) prefetch_vectors(given.input);
    if constexpr (BIAS) prefetch_biases(given);
    prefetch_activations(given);
    await_previous_kernel();
    if constexpr (!NORM) _Pragma("unroll 4") for (int step = 0; step < SLOTS; ++step) copy_input(given, step);
    else normalise_input(given);
    Ring ring;
    _Pragma("unroll 1") for (int pass = 0; pass < given.passes; ++pass) {
        Result results[TILES];
        UNROLL for (int tile = 0; tile < TILES; ++tile) results[tile].begin(given, pass * TILES + tile);
        if constexpr (HOLDS_INPUT && !NORM) await_copy_groups<0>();
        Sums sums[TILES] = {};
        _Pragma("unroll 1") for (int chunk = 0; chunk < CHUNKS; ++chunk)
            add_chunk(given, sums, ring, pass * CHUNKS + chunk);
        UNROLL for (int tile = 0; tile < TILES; ++tile) results[tile].end(sums[tile]);
    }
}

// Two blocks fit a multiprocessor: one of this kernel, and one of the next.
__global__ void __launch_bounds__(THREADS + 32, 2) thin_matmul(const __grid_constant__ Arguments given) {
    let_next_kernel_start();
    const int warp = uniform(threadIdx.x / 32);
    if (is_elected())
        for (int stage = warp; stage < STAGES; stage += WARPS + 1) {
            init_barrier(address_of(&shared().full[stage]), 1);
            init_barrier(address_of(&shared().empty[stage]), THREADS);
        }
    __syncthreads();
    if (warp < WARPS) consume(given);
    else if (is_elected()) stream_weights(given);
}
