// What comes before a thin matmul: `norm(skip + inner_norm(a))`, of ROWS rows of K numbers, in a block's registers.
#pragma once
#include "instructions.cuh"

using Element = unsigned short;
constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int UNITS = K / 8;  // of 16 bytes, in a row
constexpr int SHARE = (UNITS + THREADS - 1) / THREADS;  // a thread's units of each row

// NORM and INNER_NORM are sums of these.
enum Trait { is_present = 1, is_centred = 2, has_weight = 4, has_bias = 8, has_offset = 16, rounds_first = 32 };

struct Norm {
    const Element* weight;
    const Element* bias;
    float epsilon;
    float offset;  // is added to the weight
};

struct Input {
    const Element* a;
    const Element* skip;
    Element* sum;  // this and the next are null unless the caller needs them
    Element* normed;
    Norm inner, outer;
};

// Each warp's share of each row's mean and variance, for both norms.
using Scratch = float[4][ROWS][WARPS];

DEVICE int unit_at(int index) { return threadIdx.x + index * THREADS; }
DEVICE bool has_unit(int index) { return UNITS % THREADS == 0 || unit_at(index) < UNITS; }

// A thread's share of a row, with zeros beyond its end.
struct Share {
    Pair pairs[SHARE][4];

    DEVICE void load(const Element* row) {
        UNROLL for (int index = 0; index < SHARE; ++index) {
            const uint4 unit = has_unit(index) ? load_global(row + 8 * unit_at(index)) : uint4{};
            pairs[index][0] = unit.x, pairs[index][1] = unit.y, pairs[index][2] = unit.z, pairs[index][3] = unit.w;
        }
    }

    DEVICE void store(Element* row) const {
        UNROLL for (int index = 0; index < SHARE; ++index) {
            const Pair* unit = pairs[index];
            if (has_unit(index)) store_global(row + 8 * unit_at(index), {unit[0], unit[1], unit[2], unit[3]});
        }
    }
};

template <class Term>
DEVICE void find_means(const Share (&rows)[ROWS], float (&means)[ROWS], float (&scratch)[ROWS][WARPS], Term term) {
    UNROLL for (int row = 0; row < ROWS; ++row) {
        float sum = 0;
        UNROLL for (int index = 0; index < SHARE; ++index) UNROLL for (const Pair pair : rows[row].pairs[index]) {
            const float2 wide = widened(pair);
            if (has_unit(index)) sum += term(row, wide.x) + term(row, wide.y);
        }
        UNROLL for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(WARP, sum, distance);
        means[row] = sum;
    }
    UNROLL for (int row = 0; row < ROWS; ++row)
        if (threadIdx.x % 32 == 0) scratch[row][threadIdx.x / 32] = means[row];
    sync_threads(THREADS);
    UNROLL for (int row = 0; row < ROWS; ++row) {
        float sum = 0;
        UNROLL for (const float part : scratch[row]) sum += part;
        means[row] = sum * (1.f / K);
    }
}

template <int TRAITS> class Normaliser {
  public:
    DEVICE Normaliser(const Norm& norm) : norm(norm) {
        if constexpr (TRAITS & has_weight) weight.load(norm.weight);
        if constexpr (TRAITS & has_bias) bias.load(norm.bias);
    }

    DEVICE void apply(Share (&rows)[ROWS], float (*scratch)[ROWS][WARPS]) const {
        if constexpr (TRAITS & is_present) {
            float means[ROWS] = {}, variances[ROWS];
            if constexpr (TRAITS & is_centred) find_means(rows, means, scratch[0], [](int, float x) { return x; });
            find_means(rows, variances, scratch[1], [&](int row, float x) {
                return (x - means[row]) * (x - means[row]);
            });
            UNROLL for (int row = 0; row < ROWS; ++row) {
                const float factor = rsqrtf(variances[row] + norm.epsilon);
                UNROLL for (int index = 0; index < SHARE; ++index) UNROLL for (int at = 0; at < 4; ++at) {
                    Pair& pair = rows[row].pairs[index][at];
                    const float2 wide = widened(pair);
                    pair = finished((wide.x - means[row]) * factor, (wide.y - means[row]) * factor, index, at);
                }
            }
        }
    }

  private:
    const Norm& norm;
    Share weight, bias;

    DEVICE Pair finished(float first, float second, int index, int at) const {
        if constexpr (TRAITS & rounds_first) {
            Pair pair = rounded(first, second);
            if constexpr (TRAITS & has_weight) pair = times(pair, weight.pairs[index][at]);
            if constexpr (TRAITS & has_bias) pair = plus(pair, bias.pairs[index][at]);
            return pair;
        }
        if constexpr (TRAITS & has_weight) {
            const float2 wide = widened(weight.pairs[index][at]);
            first *= TRAITS & has_offset ? wide.x + norm.offset : wide.x;
            second *= TRAITS & has_offset ? wide.y + norm.offset : wide.y;
        }
        if constexpr (TRAITS & has_bias) {
            const float2 wide = widened(bias.pairs[index][at]);
            first += wide.x;
            second += wide.y;
        }
        return rounded(first, second);
    }
};

// A layer's vectors have left L2 since the last step. This is safe while earlier kernels run.
DEVICE void prefetch_vectors(const Input& input) {
    const auto fetch = [](bool exists, const Element* vector) {
        if (exists && threadIdx.x == 0) prefetch_range(vector, 2 * K);
    };
    fetch(NORM & has_weight, input.outer.weight);
    fetch(NORM & has_bias, input.outer.bias);
    fetch(INNER_NORM & has_weight, input.inner.weight);
    fetch(INNER_NORM & has_bias, input.inner.bias);
}

// Gives `count` rows from `first` on, and repeats the last. All loads come first, so that they wait for L2 only once.
DEVICE void normalise(const Input& input, int first, int count, bool stores, Share (&rows)[ROWS], Scratch& scratch) {
    const auto start = [&](int row) { return 1ll * K * (first + min(row, count - 1)); };
    const auto store = [&](Element* matrix) {
        UNROLL for (int row = 0; row < ROWS; ++row)
            if (stores && matrix && row < count) rows[row].store(matrix + start(row));
    };
    Share skips[ROWS];
    UNROLL for (int row = 0; row < ROWS; ++row) {
        rows[row].load(input.a + start(row));
        if constexpr (SKIP) skips[row].load(input.skip + start(row));
    }
    const Normaliser<INNER_NORM> inner(input.inner);
    const Normaliser<NORM> outer(input.outer);
    inner.apply(rows, scratch);
    if constexpr (SKIP) {
        UNROLL for (int row = 0; row < ROWS; ++row) UNROLL for (int index = 0; index < SHARE; ++index)
            UNROLL for (int at = 0; at < 4; ++at)
                rows[row].pairs[index][at] = plus(rows[row].pairs[index][at], skips[row].pairs[index][at]);
        store(input.sum);
    }
    outer.apply(rows, scratch + 2);
    store(input.normed);
}
