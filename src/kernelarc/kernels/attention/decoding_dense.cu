// A decoding step's attention over a dense cache, to which it may first add the step's key and value.
//
// decoding.py defines the macros: those of the headers, and CAPS, ROUNDS, SHIFTS, POSITION (its type), and
// KEY_STRIDE and VALUE_STRIDE, the units from one row of a cache to the next.
// With SHIFTS the cache is a full sliding window: its rows move one place towards the start, and the new one is last.
#include "decoding_heads.cuh"
#include "decoding_mask.cuh"

struct Step {
    NewHeads heads;
    Heads caches[2];  // keys, and values
    GivenMask mask;
    Results results;
    const POSITION* position;
    const int2* spans;  // null if every key may count
    int span_stride, length, parts;
    int prefetched;  // keys of each warp
    float scale, under_tanh;
};

struct DenseCache {
    struct Place {};
    struct Mask {
        unsigned entries[4];
    };

    const Step& step;
    uint4* starts[2];  // the thread's unit in the first row that it copies
    const Entry* entries;
    int position = -1;  // of the new key, if that is inside the cache
    uint4 first_rows[2] = {};  // of a warp that shifts. They overwrite a row that another warp reads, so they wait

    DEVICE static long long stride(int half) { return half ? VALUE_STRIDE : KEY_STRIDE; }

    DEVICE DenseCache(const Step& step, const Team& team, int row) : step(step) {
        UNROLL for (int half = 0; half < 2; ++half) {
            uint4* head = const_cast<uint4*>(step.caches[half].at(row, team.kv_head));
            starts[half] = settled(head + copied_row() * stride(half) + copied_unit());
        }
        if (MASK != NONE) entries = settled(step.mask.at(row, team.head(weighed_head())) + weighed_key(0));
    }

    DEVICE uint4* at(int half, int key) const { return starts[half] + key * stride(half); }
    DEVICE Place find(int, int) const { return {}; }
    DEVICE int stored_end(int end) const { return SHIFTS ? min(end, step.length - 1) : end; }
    DEVICE int new_key() const { return position; }

    DEVICE const uint4* source(int half, Place, int key, int row) const {
        return at(half, key) + (row + SHIFTS) * stride(half);
    }

    DEVICE Mask read_mask(int key, int end) const {
        Mask mask = {};
        UNROLL for (int i = 0; i < 4; ++i) {
            const int further = i / 2 * 8 + i % 2;
            if (MASK != NONE && further < end - key - weighed_key(0)) mask.entries[i] = __ldcg(entries + key + further);
        }
        return mask;
    }

    DEVICE float score(float product, const Mask& mask, int i) const {
        const float score = __fmul_rn(CAPS ? tanhf(product * step.under_tanh) : product, step.scale);
        if (MASK == NONE) return score;
        if (MASK == FILLS) return mask.entries[i] ? score : step.mask.fill;
        const float added = step.mask.number(mask.entries[i]);
        // In 16 bits, a large mask swallows the score.
        return ROUNDS && added != 0 ? first_of(rounded(score + added, 0)) : score + added;
    }

    DEVICE void append() const {
        if (position < 0 || own_lane() >= UNITS || threadIdx.x / 32 != WARPS - 1) return;
        UNROLL for (int half = 0; half < 2; ++half) *at(half, position) = shared().heads[HELD + half][own_lane()];
    }

    DEVICE void pass_on(int half, const Row* tile, int key, Range range) {
        if (!SHIFTS || copied_unit() >= UNITS) return;
        UNROLL for (int row = 0; row < CHUNK; row += ROWS_AT_ONCE) {
            const int own = key + row + copied_row();
            const uint4* shifted = own == position ? shared().heads[HELD + half] : tile[row + copied_row()];
            const uint4 unit = shifted[copied_unit()];
            if (row == 0 && own == range.begin) first_rows[half] = unit;
            else if (own < range.end) at(half, key)[row * stride(half)] = unit;
        }
    }

    DEVICE void finish_shift(Range range) const {
        if constexpr (CLUSTER > 1) {
            cluster_arrive();
            cluster_wait();
        }
        if (range.begin >= range.end || own_lane() >= UNITS) return;
        UNROLL for (int half = 0; half < 2; ++half) *at(half, range.begin) = first_rows[half];
    }

    DEVICE void prefetch(Range range) const {
        const int keys = min(range.end - range.begin, step.prefetched);
        if (own_lane() != 0 || keys <= 0) return;
        UNROLL for (int half = 0; half < 2; ++half)
            if (stride(half) == UNITS) prefetch_range(at(half, range.begin), keys * UNITS * 16);
    }
};

DEVICE int2 span_of(const Step& step, int row) {
    return step.spans ? __ldcg(step.spans + row * step.span_stride) : int2{0, step.length};
}

// Whatever the span is, they lie in the cache.
DEVICE Range keys_in(int2 span, int length) {
    const int end = min(max(span.y, 0), length);
    return {min(max(span.x, 0), end), end};
}

extern "C" __global__ __launch_bounds__(THREADS, 2) IN_CLUSTERS void attend(const __grid_constant__ Step step) {
    let_next_kernel_start();
    const Team team;
    const int row = team.slot / step.parts;
    const Part part = {row, row * step.parts, team.slot % step.parts, step.parts};
    DenseCache cache(step, team, row);
    open_cluster();
    NewUnit units[TURNS];
    UNROLL for (int turn = 0; turn < TURNS; ++turn) units[turn].find(step.heads, team, row, turn);
    // The span may be unwritten as yet. It seldom is, so the keys are asked for while it is read again.
    const int2 guess = span_of(step, row);
    const Range guessed = share_of(keys_in(guess, step.length), part);
    cache.prefetch(guessed);
    await_previous_kernel();

    UNROLL for (int turn = 0; turn < TURNS; ++turn) units[turn].read();
    const long long position = APPENDS && !SHIFTS ? __ldcg(step.position) : -1;
    const int2 span = span_of(step, row);
    __syncwarp();  // or the compiler puts these reads behind the copies, though they are needed first
    Stream<DenseCache> stream = {cache};
    stream.start(guessed);
    UNROLL for (int turn = 0; turn < TURNS; ++turn) units[turn].share(step.heads.epsilon);
    if (span.x != guess.x || span.y != guess.y) stream.start_again(share_of(keys_in(span, step.length), part));
    if (APPENDS && -step.length <= position && position < step.length)
        cache.position = position < 0 ? position + step.length : position;
    __syncthreads();

    stream.attend();
    stream.leave_sums();
    if (APPENDS && !SHIFTS && part.index == 0 && blockIdx.x % (CLUSTER * OCTETS) == 0) cache.append();
    merge_sums(step.results, team, part);
    if (SHIFTS) cache.finish_shift(stream.range);
    const bool is_first = blockIdx.x == 0 && threadIdx.x == 0;  // one message is enough
    assert((!APPENDS || !is_first || cache.position >= 0) && "the position of the new key is outside the cache");
}
