// One query's latent attention, for sixteen heads: a compressed row of the cache is both the key and the value.
//
// A head's sums are too wide for one warp, so each of four warps owns a quarter of the columns, and of the rotary ones.
// It copies only those, and keeps its quarter of the queries in registers. The warps meet once for each tile of keys,
// to add up their scores.
//
// latent_decoding.py defines the macros: those of the headers, ROTARY, KEYS of a tile, and STAGES.
#include "decoding_paged.cuh"

constexpr int HELD = 16;  // heads of a block
constexpr int TEAMS = (HEADS + HELD - 1) / HELD;
constexpr int SLICES = SIZE / 16 / WARPS;  // of 16 columns, that a warp owns beside its rotary one
constexpr int CHUNKS = KEYS / 16;
static_assert(WARPS == 4 && ROTARY <= 16 * WARPS && KEYS <= 32);

// An odd count of units keeps the rows on different banks.
using Row = uint4[2 * (SLICES + 1) + 1];

struct Shared {
    union {
        Row tiles[STAGES][KEYS];
        float4 sums[HELD][4 * SLICES + 2];  // each head's, and then its level
    } warps[WARPS];
    union {
        Row queries[WARPS][HELD];
        float4 scores[2][WARPS][2 * CHUNKS][32];  // two in turn, so that one barrier a tile is enough
    };
    Work work;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Queries by query and head, or a cache by page and key.
struct Rows {
    const uint4* start;
    unsigned strides[2];  // in units
};

struct Batch {
    Rows queries[2], caches[2];  // compressed, and rotary
    Results results;
    Requests requests;
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_bytes); }
DEVICE Address address_of(const void* place) { return Address(__cvta_generic_to_shared(place)); }

struct Warp {
    const Batch& batch;
    const Integer* listed;
    const int begin, end;  // of the block's keys
    const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
    const float scale = batch.requests.scale();
    // Keys that no other block reads should not push the partial sums out of L2.
    const unsigned long long policy = cache_policy(TEAMS == 1 && batch.requests.queries <= batch.requests.count);
    bool lacks_a_page = false;
    // A thread has the heads lane / 4 and 8 further, and two of each eight keys or columns.
    unsigned queries[SLICES + 1][4];
    float sums[2 * SLICES][4] = {};
    float peaks[2] = {LOWEST, LOWEST};
    float totals[2] = {};

    // The warp's columns of `count` rows, and zeros for the others. Each lane knows the place of one row.
    template <int ROWS> DEVICE void copy(Row* to, const Rows (&from)[2], unsigned outer, unsigned inner, int count) {
        UNROLL for (int is_rotary = 0; is_rotary < 2; ++is_rotary) {
            const int units = is_rotary ? 2 : 2 * SLICES;
            const int unit = warp * units + lane % units;
            const Rows& rows = from[is_rotary];
            const unsigned own_offset = outer * rows.strides[0] + inner * rows.strides[1];
            const uint4* start = settled(rows.start + unit);
            const Address first = address_of(&to[lane / units][is_rotary * 2 * SLICES + lane % units]);
            UNROLL for (int row = 0; row < ROWS; row += 32 / units) {
                const unsigned offset = __shfl_sync(WARP, own_offset, row + lane / units);
                const bool exists = row + lane / units < count && (!is_rotary || unit < ROTARY / 8);
                copy_unit(first + row * sizeof(Row), start + offset, exists, policy);
            }
        }
    }

    DEVICE Integer listed_at(int key) const {
        const unsigned own = key + lane % KEYS;
        return int(own) < end ? __ldcg(listed + own / PAGE) : 0;
    }

    DEVICE void request(int stage, int key, Integer listed_page) {
        if (key < end) {
            const unsigned page = batch.requests.page_at(listed_page, lacks_a_page);
            copy<KEYS>(shared().warps[warp].tiles[stage], batch.caches, page, unsigned(key + lane) % PAGE, end - key);
        }
        commit_copies();
    }

    // The lane's row and unit, where the warp loads four blocks of 8 x 8: down first, or across first.
    DEVICE Address down_first(const Row* rows) const { return address_of(&rows[lane % 16][lane / 16]); }
    DEVICE Address across_first(const Row* rows) const {
        return address_of(&rows[lane / 16 * 8 + lane % 8][lane / 8 % 2]);
    }

    DEVICE void score(float (&scores)[2 * CHUNKS][4], const Row* tile, int turn) {
        UNROLL for (int slice = 0; slice <= SLICES; ++slice) {
            const uint4 heads = {queries[slice][0], queries[slice][1], queries[slice][2], queries[slice][3]};
            UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
                unsigned blocks[4];
                load_blocks(blocks, across_first(tile + 16 * chunk) + 32 * slice);
                add_product(scores[2 * chunk], heads, {blocks[0], blocks[1]});
                add_product(scores[2 * chunk + 1], heads, {blocks[2], blocks[3]});
            }
        }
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

    DEVICE void add_values(const float (&weights)[2 * CHUNKS][4], const Row* tile) {
        UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            const auto pair = [&](int i) {
                const float* two = weights[2 * chunk + i / 2] + i % 2 * 2;
                return rounded(two[0], two[1]);
            };
            const uint4 heads = {pair(0), pair(1), pair(2), pair(3)};
            UNROLL for (int slice = 0; slice < SLICES; ++slice) {
                unsigned blocks[4];
                load_blocks<true>(blocks, down_first(tile + 16 * chunk) + 32 * slice);
                add_product(sums[2 * slice], heads, {blocks[0], blocks[1]});
                add_product(sums[2 * slice + 1], heads, {blocks[2], blocks[3]});
            }
        }
    }

    DEVICE void attend(int query, int first_head) {
        Integer pages[STAGES + 1];
        UNROLL for (int stage = 0; stage <= STAGES; ++stage) pages[stage] = listed_at(begin + stage * KEYS);
        copy<HELD>(shared().queries[warp], batch.queries, query, first_head + lane, HEADS - first_head);
        commit_copies();
        UNROLL for (int stage = 0; stage < STAGES; ++stage) request(stage, begin + stage * KEYS, pages[stage]);
        await_copy_groups<STAGES>();
        __syncwarp();
        UNROLL for (int slice = 0; slice <= SLICES; ++slice)
            load_blocks(queries[slice], down_first(shared().queries[warp]) + 32 * slice);
        __syncthreads();  // the scores take their place
        // Or each tile would wait for its page numbers as long as for its keys.
        const long long bytes = ((end - 1) / PAGE - begin / PAGE) * sizeof(Integer);
        for (long long byte = 128 * threadIdx.x; byte < bytes; byte += 128 * 32 * WARPS)
            prefetch(reinterpret_cast<const char*>(listed + begin / PAGE) + byte);
        Integer coming = pages[STAGES];
        _Pragma("unroll 1") for (int key = begin, step = 0; key < end; key += KEYS, ++step) {
            const Integer page = coming;
            coming = listed_at(key + (STAGES + 1) * KEYS);
            const Row* tile = shared().warps[warp].tiles[step % STAGES];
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
    if (!work.part.count) return;
    const int each = (work.keys + work.part.count - 1) / work.part.count;
    const int begin = work.part.index * each;
    const int first_head = blockIdx.x % TEAMS * HELD;
    Warp warp = {batch, batch.requests.kv_indices + work.first_page, begin, min(begin + each, work.keys)};
    if (warp.begin < warp.end) warp.attend(work.part.row, first_head);
    warp.store(work.part, first_head);
}
