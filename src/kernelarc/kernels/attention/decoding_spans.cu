// For each row of a mask, the first key that may get a weight, and the end of those. A step's layers share the answer.
#include "decoding_mask.cuh"

constexpr int THREADS = 512;
constexpr int AT_ONCE = 8;  // entries that a thread has on their way

struct Search {
    GivenMask mask;
    int2* spans;
    int heads, length;
    float gap;  // no score can lift a key that the mask puts this far below another
};

template <typename Use> DEVICE void for_each_key(const Search& search, int head, Use use) {
    _Pragma("unroll 1") for (int first = threadIdx.x; first < search.length; first += AT_ONCE * THREADS) {
        unsigned entries[AT_ONCE];
        const auto key = [&](int i) { return min(first + i * THREADS, search.length - 1); };
        UNROLL for (int i = 0; i < AT_ONCE; ++i) entries[i] = __ldcg(search.mask.at(blockIdx.x, head) + key(i));
        UNROLL for (int i = 0; i < AT_ONCE; ++i) use(key(i), search.mask.number(entries[i]));
    }
}

template <typename T> DEVICE T largest_in_block(T value) {
    T* of_warps = reinterpret_cast<T*>(shared_bytes);
    UNROLL for (int other = 1; other < 32; other *= 2) value = max(value, __shfl_xor_sync(WARP, value, other));
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    UNROLL for (int warp = 0; warp < THREADS / 32; ++warp) value = max(value, of_warps[warp]);
    return value;
}

extern "C" __global__ __launch_bounds__(THREADS) void find_spans(const __grid_constant__ Search search) {
    let_next_kernel_start();
    await_previous_kernel();
    int begin = search.length;
    int end = 0;
    for (int head = 0; head < search.heads; ++head) {
        // Hiding is relative: a row that a finite mask hides wholly attends to every key.
        float top = MINUS_INFINITY;
        for_each_key(search, head, [&](int, float number) { top = fmaxf(top, number); });
        top = largest_in_block(top);
        for_each_key(search, head, [&](int key, float number) {
            // Rounding to 16 bits may narrow the gap. A NaN counts, so that it reaches the result.
            const float below = (top - fabsf(top) / 128) - (number + fabsf(number) / 128);
            if (number == MINUS_INFINITY || below > search.gap) return;
            begin = min(begin, key);
            end = max(end, key + 1);
        });
    }
    begin = -largest_in_block(-begin);
    end = largest_in_block(end);
    if (threadIdx.x == 0) search.spans[blockIdx.x] = {min(begin, end), end};
}
