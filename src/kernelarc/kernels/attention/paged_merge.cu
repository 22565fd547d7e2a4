// Finishes the tiles whose keys were divided into parts. The block of each part takes an equal share of the rows.
#include "paged_rows.cuh"
#include "paged_tiles.cuh"

constexpr int THREADS = 512;
constexpr int AT_ONCE = 6;  // parts

// `first` is the row's place in the first part, and `stride` leads to the next. Returns false if a part has marked it.
DEVICE bool merge_unit(const Arguments& given, size_t place, int unit, int first, int stride, int count) {
    float peak = LOWEST, total = 0, sums[8] = {};
    _Pragma("unroll 1") for (int part = 0; part < count; part += AT_ONCE) {
        const float last_peak = peak;
        float levels[AT_ONCE];
        uint4 units[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; ++i) {
            const size_t row = first + (part + i) * stride;
            levels[i] = part + i < count ? __ldcg(given.partial_lse + row) : MINUS_INFINITY;
            units[i] = part + i < count ? __ldcg(given.partial_out + row * UNITS + unit) : uint4{};
        }
        UNROLL for (const float level : levels) peak = fmaxf(peak, level);
        const float kept = power_of_two(last_peak - peak);
        total *= kept;
        UNROLL for (float& sum : sums) sum *= kept;
        UNROLL for (int i = 0; i < AT_ONCE; ++i) {
            if (part + i >= count) break;
            const float weight = power_of_two(levels[i] - peak);
            const Pair pairs[4] = {units[i].x, units[i].y, units[i].z, units[i].w};
            total += weight;
            UNROLL for (int j = 0; j < 8; ++j) sums[j] += weight * first_of(pairs[j / 2] >> j % 2 * 16);
        }
    }
    if (total != total) return false;
    const float share = __fdividef(1, total);
    const auto pair = [&](int j) { return rounded(sums[2 * j] * share, sums[2 * j + 1] * share); };
    store_global(given.out + place * UNITS + unit, {pair(0), pair(1), pair(2), pair(3)});
    if (unit == 0) given.lse[place] = (peak + __log2f(total)) * given.lse_factor;
    return true;
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void merge_parts(const __grid_constant__ Arguments given) {
    await_previous_kernel();
    const Part part = given.parts[blockIdx.x];
    if (!part.count) return;
    const Tile& tile = part.tile;
    const int first_slot = tile.slot + part.index * part.stride;
    if (first_slot >= given.slots) return;  // only false offsets do that
    _Pragma("unroll 1") for (int item = threadIdx.x;; item += THREADS) {
        const int row = part.index + item / UNITS * part.count, unit = item % UNITS;
        const bool exists = row < ROWS && tile.query(row) < tile.end;
        if (!__any_sync(WARP, exists)) return;
        const int place = tile.query(row) * HEADS + tile.head(row);
        const bool is_marked =
            exists && !merge_unit(given, place, unit, first_slot * ROWS + row, -part.stride * ROWS, part.count);
        for (unsigned marked = __ballot_sync(WARP, is_marked && unit == 0); marked; marked &= marked - 1) {
            const int own = __shfl_sync(WARP, place, __ffs(marked) - 1);
            attend_alone(given, own / HEADS, own % HEADS);
        }
    }
}
