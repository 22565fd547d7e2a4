// What LoRA's kernels share. Each warp keeps 32 columns of the adapters, and of their gradients, in registers, and
// walks down the rows of the wide tensors 16 at a time. The columns of its products are so ordered that a lane's
// results are eight neighbours: 16 bytes of a row, which that lane alone fetches and stores.
//
// Macros: TYPE; WEIGHT, the adapters' own type; CHUNKS of 16 ranks; STAGES; and DROPS, if there is dropout.
#pragma once
#include "../cuda/warps.cuh"

using Element = unsigned short;
constexpr int ROWS = 16, WARPS = 8, THREADS = 32 * WARPS, PADDED_RANK = 16 * CHUNKS, MOST = 3;

struct Arguments {
    const Element *wides[MOST], *lows[MOST];  // [height, width] and [height, PADDED_RANK]
    const WEIGHT* weights[MOST];
    Element* outs[MOST];
    const unsigned* seeds;  // two for each mask
    float* room;
    long long low_parts[MOST], weight_parts[MOST];  // where in it they start: one for each strip, or for each span
    int widths[MOST];                               // of the tensors whose strips lie side by side in the grid
    int strips, height, span, rank;
    unsigned threshold;
};

// Sixteen rows of a warp's columns. A lane has four pairs in each of two rows that lie 8 apart.
struct Tile {
    alignas(16) Pair pairs[2][4];

    DEVICE float at(int half, int index) const { return first_of(pairs[half][index / 2] >> index % 2 * 16); }
};

// The same before rounding, as the tensor cores hold it.
struct Sums {
    float fours[4][4] = {};

    DEVICE float& at(int half, int index) { return fours[index / 2][2 * half + index % 2]; }

    DEVICE Tile tile() {
        Tile result;
        UNROLL for (int half = 0; half < 2; ++half) UNROLL for (int pair = 0; pair < 4; ++pair)
            result.pairs[half][pair] = rounded(at(half, 2 * pair), at(half, 2 * pair + 1));
        return result;
    }
};

template <class Work> DEVICE void for_each_element(Work work) {
    UNROLL for (int index = 0; index < 8; ++index) UNROLL for (int half = 0; half < 2; ++half) work(half, index);
}

DEVICE Sums unrounded(const Tile& tile) {
    Sums sums;
    for_each_element([&](int half, int index) { sums.at(half, index) = tile.at(half, index); });
    return sums;
}

// Where a thread works. A block has a strip of THREADS columns, and a span of rows.
struct Place {
    const Arguments& given;
    const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32, line = lane / 4;
    const int span = blockIdx.x / given.strips, top = span * given.span, bottom = min(top + given.span, given.height);
    int tensor = 0, strip = blockIdx.x % given.strips, width, column;

    DEVICE Place(const Arguments& given) : given(given) {
        for (; strip * THREADS >= given.widths[tensor]; ++tensor) strip -= (given.widths[tensor] - 1) / THREADS + 1;
        width = given.widths[tensor];
        column = strip * THREADS + 32 * warp + lane % 4 * 8;
    }

    DEVICE bool has(int row, int half) const { return column < width && row + 8 * half + line < bottom; }
    DEVICE long long offset(int row, int half) const { return 1ll * (row + 8 * half + line) * width + column; }

    DEVICE void store(Element* out, int row, const Tile& tile) const {
        UNROLL for (int half = 0; half < 2; ++half) {
            const Pair* pairs = tile.pairs[half];
            if (has(row, half)) store_global(out + offset(row, half), {pairs[0], pairs[1], pairs[2], pairs[3]});
        }
    }
};

// Each row and each column has an odd key, and an element is dropped if their product wraps to less than a threshold.
// Odd numbers are a group, so the products along a row or a column are as independent and uniform as the keys are.
struct Mask {
    unsigned threshold, row_seed, column_keys[8], row_keys[2];

    static DEVICE unsigned key(unsigned counter) {  // Wellons's lowbias32
        counter = (counter ^ counter >> 16) * 0x7feb352d;
        counter = (counter ^ counter >> 15) * 0x846ca68b;
        return (counter ^ counter >> 16) | 1;
    }

    DEVICE void set_up(const Place& place, int index) {
        if constexpr (!DROPS) return;
        const unsigned* seeds = place.given.seeds + 2 * index;
        threshold = place.given.threshold;
        row_seed = seeds[0] + place.line;
        UNROLL for (int at = 0; at < 8; ++at) column_keys[at] = key(seeds[1] + place.column + at);
    }

    DEVICE void move_to(int row) {
        UNROLL for (int half = 0; DROPS && half < 2; ++half) row_keys[half] = key(row_seed + row + 8 * half);
    }

    DEVICE bool keeps(int half, int index) const { return !DROPS || row_keys[half] * column_keys[index] >= threshold; }

    DEVICE Tile operator()(Tile tile) const {
        for_each_element([&](int half, int index) {
            if (!keeps(half, index)) tile.pairs[half][index / 2] &= index % 2 ? 0xffff : 0xffff0000;
        });
        return tile;
    }
};

// Sixteen rows of a thin tensor in shared memory, as the address that this lane gives to `load_blocks`.
struct Low {
    Address place;

    template <bool TRANSPOSED> DEVICE uint4 operand(int chunk) const {
        Pair blocks[4];
        load_blocks<TRANSPOSED>(blocks, place + chunk * 512);
        return {blocks[0], blocks[TRANSPOSED ? 2 : 1], blocks[TRANSPOSED ? 1 : 2], blocks[3]};
    }
};

enum Side { DOWN, UP };  // [rank, width] and [width, rank]

// A warp's columns of one of an adapter's matrices, and of its gradient. What a kernel does not use takes no registers.
template <Side SIDE> class Weight {
  public:
    DEVICE void load(const Place& place, int index) {
        const WEIGHT* matrix = place.given.weights[index];
        UNROLL for (int eighth = 0; eighth < 2 * CHUNKS; ++eighth) UNROLL for (int pair = 0; pair < 4; ++pair) {
            const int rank = 8 * eighth + place.line;
            const bool exists = rank < place.given.rank && place.column < place.width;
            const auto number = [&](int at) { return exists ? wide(matrix[offset(place, rank, 2 * pair + at)]) : 0.f; };
            by_rank[eighth][pair] = rounded(number(0), number(1));
            by_column[eighth][pair] = transposed_block(by_rank[eighth][pair]);
        }
    }

    // Adds the product of a thin tile with these columns.
    DEVICE Sums spread(Low low, Sums sums = {}) const {
        UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            const uint4 left = low.operand<false>(chunk);
            UNROLL for (int pair = 0; pair < 4; ++pair)
                add_product(sums.fours[pair], left, {by_column[2 * chunk][pair], by_column[2 * chunk + 1][pair]});
        }
        return sums;
    }

    // Leaves these columns' terms of a thin tile in this lane's `share`.
    DEVICE void gather(const Tile& tile, float4* share) const {
        const Pair *upper = tile.pairs[0], *lower = tile.pairs[1];
        UNROLL for (int eighth = 0; eighth < 2 * CHUNKS; ++eighth) {
            float sums[4] = {};
            UNROLL for (int pair = 0; pair < 4; pair += 2)
                add_product(sums, {upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]},
                            {by_rank[eighth][pair], by_rank[eighth][pair + 1]});
            share[eighth * THREADS] = {sums[0], sums[1], sums[2], sums[3]};
        }
    }

    DEVICE void add_to_gradient(Low low, const Tile& tile) {
        uint2 rights[4];
        UNROLL for (int pair = 0; pair < 4; ++pair)
            rights[pair] = {transposed_block(tile.pairs[0][pair]), transposed_block(tile.pairs[1][pair])};
        UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            const uint4 left = low.operand<true>(chunk);
            UNROLL for (int pair = 0; pair < 4; ++pair) add_product(gradient[chunk].fours[pair], left, rights[pair]);
        }
    }

    DEVICE void store_gradient(const Place& place, int index) {
        float* part = place.given.room + place.given.weight_parts[index];
        part += 1ll * place.span * place.width * place.given.rank;
        UNROLL for (int eighth = 0; eighth < 2 * CHUNKS; ++eighth) {
            const int rank = 8 * eighth + place.line;
            if (rank >= place.given.rank || place.column >= place.width) continue;
            const auto sum = [&](int at) { return gradient[eighth / 2].at(eighth % 2, at); };
            UNROLL for (int at = 0; at < 8; at += SIDE == UP ? 1 : 4) {
                float* to = part + offset(place, rank, at);
                if constexpr (SIDE == UP) *to = sum(at);
                else *reinterpret_cast<float4*>(to) = {sum(at), sum(at + 1), sum(at + 2), sum(at + 3)};
            }
        }
    }

  private:
    // Blocks of 8 by 8 for each eight ranks and each pair of a lane's columns. A line is a rank, or a column.
    Pair by_rank[2 * CHUNKS][4], by_column[2 * CHUNKS][4];
    Sums gradient[CHUNKS];  // its rows are ranks

    static DEVICE float wide(float number) { return number; }
    static DEVICE float wide(Element number) { return first_of(number); }

    static DEVICE int offset(const Place& place, int rank, int at) {
        return SIDE == UP ? (place.column + at) * place.given.rank + rank : rank * place.width + place.column + at;
    }
};

// A block's way down its span. It reads WIDES wide tensors and LOWS thin ones, and gathers GATHERED thin ones.
template <int WIDES, int LOWS, int GATHERED> class Walk : public Place {
  public:
    int row = top;

    DEVICE Walk(const Arguments& given) : Place(given) {
        await_previous_kernel();
        for (int ahead = 0; ahead < STAGES - 1; ++ahead) fetch(ahead);
    }

    template <class Step> DEVICE void run(Step work) {
        for (;; row += ROWS, ++step) {
            await_copy_groups<STAGES - 2>();
            __syncthreads();
            if (step > 0) store_gathered();
            if (row >= bottom) break;
            fetch(STAGES - 1);
            work();
        }
        await_copy_groups<0>();  // none may land in the next block's memory
        let_next_kernel_start();
    }

    DEVICE Tile wide(int index) const {
        const uint4 upper = *reinterpret_cast<uint4*>(shared_bytes + unit_at(step, index, 0));
        const uint4 lower = *reinterpret_cast<uint4*>(shared_bytes + unit_at(step, index, 1));
        return {{{upper.x, upper.y, upper.z, upper.w}, {lower.x, lower.y, lower.z, lower.w}}};
    }

    DEVICE Low low(int index) const { return {chunk_at(step, index * CHUNKS)}; }
    DEVICE float4* share(int index) const { return shares(step) + index * 2 * CHUNKS * THREADS + threadIdx.x; }

  private:
    static constexpr int WIDE_BYTES = WIDES * 2 * THREADS * 16, STAGE_BYTES = WIDE_BYTES + LOWS * CHUNKS * 512;
    static constexpr int EIGHTHS = GATHERED * 2 * CHUNKS;
    int step = 0;

    DEVICE int unit_at(int step, int index, int half) const {
        return step % STAGES * STAGE_BYTES + ((2 * index + half) * THREADS + threadIdx.x) * 16;
    }

    DEVICE Address chunk_at(int step, int chunk) const {
        return shared_memory() + step % STAGES * STAGE_BYTES + WIDE_BYTES + chunk * 512 + 16 * lane;
    }

    DEVICE float4* shares(int step) const {
        return reinterpret_cast<float4*>(shared_bytes + STAGES * STAGE_BYTES) + step % 2 * EIGHTHS * THREADS;
    }

    // What lies outside the span is zeros.
    DEVICE void fetch(int ahead) const {
        const int first = row + ahead * ROWS, own = first + lane % ROWS;
        UNROLL for (int index = 0; index < WIDES; ++index) UNROLL for (int half = 0; half < 2; ++half)
            copy_unit(shared_memory() + unit_at(step + ahead, index, half),
                      given.wides[tensor + index] + offset(first, half), has(first, half));
        for (int chunk = WARPS - 1 - warp; chunk < LOWS * CHUNKS; chunk += WARPS) {  // the first warps store
            const Element* rows = given.lows[tensor + chunk / CHUNKS] + chunk % CHUNKS * 16 + lane / ROWS * 8;
            copy_unit(chunk_at(step + ahead, chunk), rows + 1ll * own * PADDED_RANK, own < bottom);
        }
        commit_copies();
    }

    // Adds up the warps' shares of the last step.
    DEVICE void store_gathered() const {
        for (int eighth = warp; eighth < EIGHTHS; eighth += WARPS) {
            float2 sums[2] = {};
            UNROLL for (int other = 0; other < WARPS; ++other) {
                const float4 terms = shares(step - 1)[eighth * THREADS + 32 * other + lane];
                sums[0].x += terms.x, sums[0].y += terms.y, sums[1].x += terms.z, sums[1].y += terms.w;
            }
            float* part = given.room + given.low_parts[tensor + eighth / (2 * CHUNKS)];
            part += 1ll * strip * given.height * PADDED_RANK + eighth % (2 * CHUNKS) * 8 + lane % 4 * 2;
            UNROLL for (int half = 0; half < 2; ++half)
                if (const long long own = row - ROWS + 8 * half + line; own < bottom)
                    *reinterpret_cast<float2*>(part + own * PADDED_RANK) = sums[half];
        }
    }
};
