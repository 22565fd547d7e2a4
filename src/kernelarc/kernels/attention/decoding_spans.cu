// For each row of a mask, the first key that may get a weight, and the end of those. A step's layers share the answer.
#include "decoding_mask.cuh"

constexpr int THREADS = 512;
constexpr int EACH = 16 / sizeof(Entry);  // entries of a unit

struct Search {
    GivenMask mask;
    int2* spans;
    int heads, length;
    float gap;  // no score can lift a key that the mask puts this far below another
};

struct Found {
    float top = MINUS_INFINITY;  // the largest entry
    int begin = 0x7fffffff;
    int end = 0;

    DEVICE void add(Found other) {
        top = fmaxf(top, other.top);
        begin = min(begin, other.begin);
        end = max(end, other.end);
    }
};

DEVICE Found of_warp(Found own) {
    UNROLL for (int other = 1; other < 32; other *= 2) {
        const auto theirs = [&](auto value) { return __shfl_xor_sync(WARP, value, other); };
        own.add({theirs(own.top), theirs(own.begin), theirs(own.end)});
    }
    return own;
}

DEVICE Found of_block(Found own) {
    Found* of_warps = reinterpret_cast<Found*>(shared_bytes);
    own = of_warp(own);
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
    __syncthreads();
    return of_warp(of_warps[threadIdx.x % (THREADS / 32)]);
}

// Finds the keys that count if the largest entry is `top`. Rounding to 16 bits may narrow the gap to it.
DEVICE Found scan(const Search& search, const Entry* row, float top) {
    const float limit = top - fabsf(top) / 128 - search.gap;
    Found found;
    const auto note = [&](int key, unsigned entry) {
        const float number = search.mask.number(entry);
        const bool is_hidden = number == MINUS_INFINITY || number + fabsf(number) / 128 < limit;  // a NaN is not
        found.add(is_hidden ? Found{number} : Found{number, key, key + 1});
    };
    // A row may start anywhere. The entries outside its whole units are read one by one.
    const int lead = min(int(-size_t(row) % 16 / sizeof(Entry)), search.length);
    const int units = (search.length - lead) / EACH;
    const int single = threadIdx.x < lead ? threadIdx.x : units * EACH + threadIdx.x;
    const unsigned entry = single < search.length ? __ldcg(row + single) : 0;
    const auto read = [&](int unit) {
        return unit < units ? __ldcg(reinterpret_cast<const uint4*>(row + lead) + unit) : uint4{};
    };
    uint4 next = read(threadIdx.x);
    _Pragma("unroll 1") for (int unit = threadIdx.x; unit < units; unit += THREADS) {
        const unsigned words[4] = {next.x, next.y, next.z, next.w};
        next = read(unit + THREADS);
        UNROLL for (int i = 0; i < EACH; ++i) {
            const int bit = i * 8 * sizeof(Entry);
            note(lead + unit * EACH + i, Entry(words[bit / 32] >> bit % 32));
        }
    }
    if (single < search.length) note(single, entry);
    return of_block(found);
}

extern "C" __global__ __launch_bounds__(THREADS) void find_spans(const __grid_constant__ Search search) {
    let_next_kernel_start();
    await_previous_kernel();
    Found all;
    for (int head = 0; head < search.heads; ++head) {
        // Hiding is relative: a row that a finite mask hides wholly attends to every key. Most peak at zero, though.
        const Entry* row = search.mask.at(blockIdx.x, head);
        const Found found = scan(search, row, 0);
        all.add(found.top == 0 ? found : scan(search, row, found.top));
    }
    if (threadIdx.x == 0) search.spans[blockIdx.x] = {min(all.begin, all.end), all.end};
}
