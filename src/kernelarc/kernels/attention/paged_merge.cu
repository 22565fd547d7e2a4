// Finishes the tiles whose keys were divided into parts. The block of each part takes an equal share of the rows.
#include "paged_rows.cuh"
#include "paged_tiles.cuh"

constexpr int WARPS = 8;
constexpr int LANES = UNITS <= 8 ? 8 : UNITS <= 16 ? 16 : 32;  // that read one part's row together
constexpr int SHARERS = 32 / LANES;  // such teams in a warp, which divide the parts
constexpr int AT_ONCE = 8;  // parts

// By a whole warp. `first` is the row's place in the first part, and `stride` leads to the next.
DEVICE void merge_row(const Arguments& given, int query, int head, int first, int stride, int count) {
    const int lane = threadIdx.x % 32;
    float peak = LOWEST, total = 0;
    for (int part = lane; part < count; part += 32)
        peak = fmaxf(peak, __ldcg(given.partial_lse + first + part * stride));
    UNROLL for (int other = 1; other < 32; other *= 2) peak = fmaxf(peak, __shfl_xor_sync(WARP, peak, other));
    const size_t place = size_t(query) * HEADS + head;
    _Pragma("unroll 1") for (int first_unit = 0; first_unit < UNITS; first_unit += LANES) {
        const int unit = min(first_unit + lane % LANES, UNITS - 1);
        float sums[8] = {};
        total = 0;
        _Pragma("unroll 1") for (int part = lane / LANES; part < count; part += AT_ONCE * SHARERS) {
            float levels[AT_ONCE];
            uint4 units[AT_ONCE];
            UNROLL for (int i = 0; i < AT_ONCE; ++i) {
                const bool exists = part + i * SHARERS < count;
                const size_t row = first + (part + i * SHARERS) * stride;
                levels[i] = exists ? __ldcg(given.partial_lse + row) : MINUS_INFINITY;
                units[i] = exists ? __ldcg(given.partial_out + row * UNITS + unit) : uint4{};
            }
            UNROLL for (int i = 0; i < AT_ONCE; ++i) {
                const float weight = power_of_two(levels[i] - peak);
                const Pair pairs[4] = {units[i].x, units[i].y, units[i].z, units[i].w};
                total += weight;
                UNROLL for (int j = 0; j < 8; ++j) sums[j] += weight * first_of(pairs[j / 2] >> j % 2 * 16);
            }
        }
        UNROLL for (int other = LANES; other < 32; other *= 2) {
            total += __shfl_xor_sync(WARP, total, other);
            UNROLL for (float& sum : sums) sum += __shfl_xor_sync(WARP, sum, other);
        }
        if (total != total) return attend_alone(given, query, head);  // a part has marked it
        const float share = __fdividef(1, total);
        const auto pair = [&](int j) { return rounded(sums[2 * j] * share, sums[2 * j + 1] * share); };
        if (lane < LANES && first_unit + lane < UNITS)
            store_global(given.out + place * UNITS + unit, {pair(0), pair(1), pair(2), pair(3)});
    }
    if (lane == 0) given.lse[place] = (peak + __log2f(total)) * given.lse_factor;
}

extern "C" __global__ __launch_bounds__(32 * WARPS) void merge_parts(const __grid_constant__ Arguments given) {
    await_previous_kernel();
    const Part part = given.parts[blockIdx.x];
    if (!part.count) return;
    const Tile& tile = part.tile;
    const int first_slot = tile.slot + part.index * part.stride;
    if (first_slot >= given.slots) return;  // only false offsets do that
    for (int row = part.index + threadIdx.x / 32 * part.count; row < ROWS; row += WARPS * part.count)
        if (tile.query(row) < tile.end)
            merge_row(given, tile.query(row), tile.head(row), first_slot * ROWS + row, -part.stride * ROWS, part.count);
}
