// One query's latent attention, for sixteen heads: a compressed row of the cache is both the key and the value.
//
// A head's sums are too wide for one warp, so each of four warps owns a quarter of the columns, and keeps that quarter
// of the queries in registers. It also owns the rotary rows of a quarter of the keys. A warp copies only what it owns,
// and meets the others once for each tile of keys, to add up their scores.
//
// latent_decoding.py defines the macros: those of the headers, ROTARY, and STREAMS, if L2 should drop keys first.
#include "decoding_paged.cuh"

constexpr int HELD = 16;  // heads of a block
constexpr int TEAMS = (HEADS + HELD - 1) / HELD;
constexpr int SLICES = SIZE / 16 / WARPS;  // of 16 columns, that a warp owns
constexpr int ROTARY_SLICES = 4;
constexpr int KEYS = 8 * WARPS, CHUNKS = KEYS / 16;  // of a tile
constexpr int STAGES = 2;
static_assert(WARPS == 4 && ROTARY <= 16 * ROTARY_SLICES);

DEVICE Address address_of(const void* place) { return Address(__cvta_generic_to_shared(place)); }

// Each row's units are permuted, which keeps eight rows on different banks. Padding would do that too, but would part
// the copies from the lines of the cache.
template <int ROWS, int UNITS> struct alignas(256) Panel {
    uint4 units[ROWS][UNITS];

    static DEVICE int swizzle(int row) { return UNITS < 8 ? row / 2 % 4 : row % 8; }
    DEVICE Address at(int row, int unit) const { return address_of(&units[row][unit ^ swizzle(row)]); }

    // From a place, by a row and a unit that share no bit with its own.
    static DEVICE Address moved(Address place, int row, int unit) {
        return (place ^ (unit ^ swizzle(row)) % 8 * 16) + (row * UNITS + unit / 8 * 8) * 16;
    }
};

template <int ROWS, int ROTARY_ROWS> struct Tile {
    Panel<ROWS, 2 * SLICES> compressed;
    Panel<ROTARY_ROWS, 2 * ROTARY_SLICES> rotary;
};
using KeyTile = Tile<KEYS, KEYS / WARPS>;
using QueryTile = Tile<HELD, HELD>;

struct Shared {
    union {
        KeyTile tiles[STAGES];
        float4 sums[HELD][4 * SLICES + 2];  // each head's, and then its level
    } warps[WARPS];
    union {
        QueryTile queries[WARPS];
        float4 scores[2][WARPS][2 * CHUNKS][32];  // two in turn, so that one barrier a tile is enough
    };
    Work work;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Queries by query and head, or a cache by page and key.
struct Rows {
    const uint4* start;
    unsigned strides[2];  // in units

    DEVICE unsigned offset(unsigned outer, unsigned inner) const { return outer * strides[0] + inner * strides[1]; }
};

struct Batch {
    Rows queries[2], caches[2];  // compressed, and rotary
    Results results;
    Requests requests;
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_bytes); }

template <bool TRANSPOSED = false> DEVICE uint4 blocks_at(Address row) {
    unsigned blocks[4];
    load_blocks<TRANSPOSED>(blocks, row);
    return {blocks[0], blocks[1], blocks[2], blocks[3]};
}

struct Warp {
    const Batch& batch;
    const Integer* listed;
    const int begin, end;  // of the block's keys
    const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
    const float scale = batch.requests.scale();
    bool lacks_a_page = false;
    // A thread has the heads lane / 4 and 8 further, and two of each eight keys or columns.
    uint4 queries[SLICES], rotary_queries[ROTARY_SLICES];
    float sums[2 * SLICES][4] = {};
    float peaks[2] = {LOWEST, LOWEST};
    float totals[2] = {};

    // The rows from `first` on, with zeros from `count` on and after `units`. Each lane has the offset of one row.
    template <int ROWS, int UNITS>
    DEVICE void copy(Panel<ROWS, UNITS>& to, const uint4* from, unsigned own_offset, int first, int count, int units) {
        const int own_row = first + lane / UNITS;
        const uint4* start = settled(from + lane % UNITS);
        const Address own = to.at(lane / UNITS, lane % UNITS);
        // Keys that are read once should not push the partial sums out of L2.
        const auto policy = STREAMS ? cache_policy(true) : 0;
        UNROLL for (int row = 0; row < ROWS; row += 32 / UNITS) {
            const uint4* source = start + __shfl_sync(WARP, own_offset, own_row + row);
            const bool exists = own_row + row < count && lane % UNITS < units;
            if (STREAMS) copy_unit(to.moved(own, row, 0), source, exists, policy);
            else copy_unit(to.moved(own, row, 0), source, exists);
        }
    }

    template <typename Tile>
    DEVICE void copy_tile(Tile& to, const Rows* from, unsigned outer, unsigned inner, int first_rotary, int count) {
        copy(to.compressed, from[0].start + warp * 2 * SLICES, from[0].offset(outer, inner), 0, count, 2 * SLICES);
        copy(to.rotary, from[1].start, from[1].offset(outer, inner), first_rotary, count, ROTARY / 8);
    }

    DEVICE Integer listed_at(int key) const {
        const unsigned own = key + lane;
        return int(own) < end ? __ldcg(listed + own / PAGE) : 0;
    }

    DEVICE void request(int stage, int key, Integer listed_page) {
        if (key < end) {
            const unsigned page = batch.requests.page_at(listed_page, lacks_a_page);
            KeyTile& tile = shared().warps[warp].tiles[stage];
            copy_tile(tile, batch.caches, page, unsigned(key + lane) % PAGE, KEYS / WARPS * warp, end - key);
        }
        commit_copies();
    }

    // Four blocks of 8 x 8, from 16 rows and 16 columns: down first, or across first.
    template <bool TRANSPOSED = false, typename Panel> DEVICE uint4 down_first(const Panel& from, int row, int slice) {
        return blocks_at<TRANSPOSED>(from.moved(from.at(lane % 16, lane / 16), row, 2 * slice));
    }
    template <typename Panel> DEVICE uint4 across_first(const Panel& from, int row, int slice) {
        return blocks_at(from.moved(from.at(lane / 16 * 8 + lane % 8, lane / 8 % 2), row, 2 * slice));
    }

    DEVICE void score(float (&scores)[2 * CHUNKS][4], const KeyTile& tile, int turn) {
        float rotary[4] = {};
        UNROLL for (int slice = 0; slice < ROTARY_SLICES; slice += 2) {
            const uint4 keys = blocks_at(tile.rotary.moved(tile.rotary.at(lane % 8, lane / 8), 0, 2 * slice));
            add_product(rotary, rotary_queries[slice], {keys.x, keys.y});
            add_product(rotary, rotary_queries[slice + 1], {keys.z, keys.w});
        }
        UNROLL for (int slice = 0; slice < SLICES; ++slice) UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            const uint4 keys = across_first(tile.compressed, 16 * chunk, slice);
            add_product(scores[2 * chunk], queries[slice], {keys.x, keys.y});
            add_product(scores[2 * chunk + 1], queries[slice], {keys.z, keys.w});
        }
        UNROLL for (int i = 0; i < 8 * CHUNKS; ++i) scores[i / 4][i % 4] += i / 4 == warp ? rotary[i % 4] : 0;
        auto& quarters = shared().scores[turn];
        UNROLL for (int i = 0; i < 2 * CHUNKS; ++i)
            quarters[warp][i][lane] = {scores[i][0], scores[i][1], scores[i][2], scores[i][3]};
        __syncthreads();
        UNROLL for (int i = 0; i < 2 * CHUNKS; ++i) {
            const float4 a = quarters[0][i][lane], b = quarters[1][i][lane];
            const float4 c = quarters[2][i][lane], d = quarters[3][i][lane];
            scores[i][0] = (a.x + b.x) + (c.x + d.x);
            scores[i][1] = (a.y + b.y) + (c.y + d.y);
            scores[i][2] = (a.z + b.z) + (c.z + d.z);
            scores[i][3] = (a.w + b.w) + (c.w + d.w);
        }
    }

    // Turns the first `count` scores into weights, and scales the sums so far to the new peaks.
    DEVICE void weigh(float (&scores)[2 * CHUNKS][4], int count) {
        UNROLL for (int half = 0; half < 2; ++half) {
            float peak = peaks[half];
            UNROLL for (int i = 0; i < 4 * CHUNKS; ++i) {
                float& score = scores[i / 2][2 * half + i % 2];
                score = i / 2 * 8 + lane % 4 * 2 + i % 2 < count ? __fmul_rn(score, scale) : MINUS_INFINITY;
                peak = fmaxf(peak, score);
            }
            peak = largest_in_quad(peak);
            const float kept = weight_of(peaks[half], peak);
            peaks[half] = peak;
            totals[half] *= kept;
            UNROLL for (int i = 0; i < 4 * CHUNKS; ++i) {
                float& score = scores[i / 2][2 * half + i % 2];
                score = weight_of(score, peak);
                totals[half] += score;
            }
            UNROLL for (int i = 0; i < 4 * SLICES; ++i) sums[i / 2][2 * half + i % 2] *= kept;
        }
    }

    DEVICE void add_values(const float (&weights)[2 * CHUNKS][4], const KeyTile& tile) {
        UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            const auto pair = [&](int i) {
                const float* two = weights[2 * chunk + i / 2] + i % 2 * 2;
                return rounded(two[0], two[1]);
            };
            const uint4 heads = {pair(0), pair(1), pair(2), pair(3)};
            UNROLL for (int slice = 0; slice < SLICES; ++slice) {
                const uint4 values = down_first<true>(tile.compressed, 16 * chunk, slice);
                add_product(sums[2 * slice], heads, {values.x, values.y});
                add_product(sums[2 * slice + 1], heads, {values.z, values.w});
            }
        }
    }

    DEVICE void attend(int query, int first_head) {
        Integer pages[STAGES + 1];
        UNROLL for (int stage = 0; stage <= STAGES; ++stage) pages[stage] = listed_at(begin + stage * KEYS);
        QueryTile& own = shared().queries[warp];
        copy_tile(own, batch.queries, query, first_head + lane, 0, HEADS - first_head);
        commit_copies();
        UNROLL for (int stage = 0; stage < STAGES; ++stage) request(stage, begin + stage * KEYS, pages[stage]);
        await_copy_groups<STAGES>();
        __syncwarp();
        UNROLL for (int slice = 0; slice < SLICES; ++slice) queries[slice] = down_first(own.compressed, 0, slice);
        UNROLL for (int slice = 0; slice < ROTARY_SLICES; ++slice)
            rotary_queries[slice] = down_first(own.rotary, 0, slice);
        __syncthreads();  // the scores take their place
        Integer coming = pages[STAGES];
        _Pragma("unroll 1") for (int key = begin, step = 0; key < end; key += KEYS, ++step) {
            const Integer page = coming;
            coming = listed_at(key + (STAGES + 1) * KEYS);
            const KeyTile& tile = shared().warps[warp].tiles[step % STAGES];
            await_copy_groups<STAGES - 1>();
            __syncwarp();
            float scores[2 * CHUNKS][4] = {};
            score(scores, tile, step % 2);
            weigh(scores, end - key);
            add_values(scores, tile);
            __syncwarp();
            request(step % STAGES, key + STAGES * KEYS, page);
        }
    }

    // Through the place of the warp's tiles, so that neighbouring lanes write neighbouring numbers.
    DEVICE void store(Part part, int first_head) {
        auto& heads = shared().warps[warp].sums;
        const bool is_unknown = __any_sync(WARP, lacks_a_page);
        UNROLL for (int half = 0; half < 2; ++half) {
            float4* head = heads[8 * half + lane / 4];
            UNROLL for (int i = 0; i < 2 * SLICES; ++i)
                reinterpret_cast<float2*>(head)[4 * i + lane % 4] = {sums[i][2 * half], sums[i][2 * half + 1]};
            const float total = sum_in_quad(is_unknown ? __int_as_float(0x7fffffff) : totals[half]);
            if (lane % 4 == 0) head[4 * SLICES] = {peaks[half], total, 0, 0};
        }
        __syncwarp();
        _Pragma("unroll 4") for (int item = lane; item < HELD * 4 * SLICES; item += 32) {
            const int head = item / (4 * SLICES), four = item % (4 * SLICES);
            const Partial partial = {heads[head][four], *reinterpret_cast<const float2*>(heads[head] + 4 * SLICES)};
            if (first_head + head < HEADS)
                batch.results.store(part, first_head + head, warp * 4 * SLICES + four, partial);
        }
    }
};

extern "C" __global__ __launch_bounds__(32 * WARPS, 2) void attend(const __grid_constant__ Batch batch) {
    let_next_kernel_start();
    await_previous_kernel();
    const Work work = find_work(batch.requests, blockIdx.x / TEAMS, shared().work);
    if (!uniform(work.part.count)) return;
    const int each = (work.keys + work.part.count - 1) / work.part.count;
    const int begin = uniform(work.part.index * each);
    const int end = uniform(min(begin + each, work.keys));
    const int first_head = blockIdx.x % TEAMS * HELD;
    Warp warp = {batch, batch.requests.kv_indices + work.first_page, begin, end};
    if (begin < end) warp.attend(work.part.row, first_head);
    warp.store(work.part, first_head);
}
