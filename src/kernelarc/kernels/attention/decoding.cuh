// One query's attention, for up to eight heads that share their keys. Dense and paged caches both use it.
//
// Each warp streams a range of the keys through its own shared memory, and waits for no other. The warps' sums are
// merged in their block, and the blocks' sums in their cluster.
//
// decoding_launch.py defines the macros: those of decoding_sums.cuh, and WARPS, STAGES and CLUSTER.
#pragma once
#include "decoding_sums.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int CHUNK = 16;  // keys of one product
constexpr int UNITS = SIZE / 8;  // of 16 bytes
constexpr int SLICES = (SIZE + 15) / 16;
constexpr int LANES = SLICES <= 4 ? 8 : SLICES <= 8 ? 16 : 32;  // that copy one row
constexpr int ROWS_AT_ONCE = 32 / LANES;
constexpr int HELD = GROUP < 8 ? GROUP : 8;  // heads of a block
constexpr int OCTETS = (GROUP + 7) / 8;
constexpr int TEAMS = KV_HEADS * OCTETS;  // clusters that serve one part of a row
constexpr int ITEMS = HELD * FOURS;
constexpr int OWNED = (ITEMS + CLUSTER - 1) / CLUSTER;  // items that a block merges for its cluster

// An odd count of units keeps the rows on different banks.
using Row = uint4[2 * SLICES + 1];

struct Shared {
    union {
        Row tiles[STAGES][2][CHUNK];  // keys, and values
        float4 sums[HELD][4 * SLICES + 1];  // each head's, and then its level
    } warps[WARPS];
    Row heads[HELD + 2];  // the queries, and then the step's own key and value
    float4 sent_sums[CLUSTER][OWNED];
    float2 sent_levels[CLUSTER][OWNED];
    unsigned long long arrivals;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_bytes); }
DEVICE Address address_of(const void* place) { return Address(__cvta_generic_to_shared(place)); }
DEVICE int own_lane() { return threadIdx.x % 32; }
DEVICE int own_warp() { return uniform(threadIdx.x / 32); }
DEVICE int own_rank() { return blockIdx.x % CLUSTER; }

// A thread copies this unit of this row of a tile, and of each ROWS_AT_ONCE further.
DEVICE int copied_row() { return own_lane() / LANES; }
DEVICE int copied_unit() { return own_lane() % LANES; }

// Scores have a row for each head, and sums a column, so the weights are where the second product wants them.
// A thread weighs four keys of a chunk for one head.
DEVICE int weighed_head() { return own_lane() / 4; }
DEVICE int weighed_key(int i) { return i / 2 * 8 + own_lane() % 4 * 2 + i % 2; }

struct Team {
    int slot, kv_head, first_head, heads;

    DEVICE Team() {
        const int cluster = blockIdx.x / CLUSTER;
        const int before = cluster % OCTETS * 8;
        slot = cluster / TEAMS;
        kv_head = cluster % TEAMS / OCTETS;
        first_head = kv_head * GROUP + before;
        heads = min(GROUP - before, 8);
    }

    // The spare rows of a product repeat the last head.
    DEVICE int head(int index) const { return first_head + min(index, heads - 1); }
};

struct Range {
    int begin, end;
};

// This warp's share. Neighbouring shares go to different blocks, so that even a few keys use them all.
DEVICE Range share_of(Range keys, Part part) {
    const unsigned workers = part.count * WARPS * CLUSTER;
    const unsigned worker = (own_warp() * part.count + part.index) * CLUSTER + own_rank();
    const unsigned chunks = (keys.end - keys.begin + CHUNK - 1) / CHUNK;
    const unsigned each = chunks / workers;
    const unsigned spare = chunks - each * workers;
    const int begin = keys.begin + CHUNK * (worker * each + min(worker, spare));
    return {begin, min(begin + CHUNK * int(each + (worker < spare)), keys.end)};
}

// A cache says where its rows are, and what becomes of a product. `key` is the first of a chunk.
//   find(key, end)                   starts to read where the chunk is
//   stored_end(end)                  the end of the keys that are read from the cache
//   source(half, place, key, row)    the thread's unit in the key (half 0) or value (half 1) at copied_row() + row
//   new_key()                        the key that is taken from `Shared::heads`, or -1
//   read_mask(key, end)              starts to read what `score` needs
//   score(product, mask, i)          of weighed_key(i)
//   pass_on(half, tile, key, range)  is shown each tile once it has arrived
template <typename Cache> struct Stream {
    Cache& cache;
    Range range;
    const int warp = own_warp();
    typename Cache::Place coming;  // of the first chunk that is not yet on its way
    typename Cache::Mask mask;     // of the next chunk to be weighed
    float sums[SLICES][4] = {};
    float peak = LOWEST;
    float total = 0;

    DEVICE Row* tile(int stage, int half) const { return shared().warps[warp].tiles[stage][half]; }
    DEVICE auto place_of(int key) const { return cache.find(key, range.end); }

    DEVICE void request(int stage, int half, int key, typename Cache::Place place) {
        if (key < range.end) {
            const Address own = address_of(&tile(stage, half)[copied_row()][copied_unit()]);
            const int rows = copied_unit() < UNITS ? cache.stored_end(range.end) - key - copied_row() : 0;
            UNROLL for (int row = 0; row < CHUNK; row += ROWS_AT_ONCE) {
                const uint4* source = cache.source(half, place, key, row);
                if (copied_unit() < 2 * SLICES) copy_unit(own + row * sizeof(Row), source, row < rows);
            }
        }
        commit_copies();
    }

    // It needs no query yet.
    DEVICE void start(Range keys) {
        range = keys;
        typename Cache::Place places[STAGES];
        UNROLL for (int stage = 0; stage < STAGES; ++stage) places[stage] = place_of(range.begin + stage * CHUNK);
        coming = place_of(range.begin + STAGES * CHUNK);
        mask = cache.read_mask(range.begin, range.end);
        UNROLL for (int stage = 0; stage < STAGES; ++stage) {
            request(stage, 0, range.begin + stage * CHUNK, places[stage]);
            request(stage, 1, range.begin + stage * CHUNK, places[stage]);
        }
    }

    DEVICE void start_again(Range keys) {
        await_copy_groups<0>();
        start(keys);
    }

    // Returns the place that this lane names when the warp loads blocks of the tile.
    DEVICE Address await_tile(int stage, int half, int key) const {
        await_copy_groups<2 * STAGES - 1>();
        __syncwarp();
        const int row = own_lane() / 16 * 8 + own_lane() % 8;
        const bool is_new = key + row == cache.new_key() && key + row < range.end;
        return address_of(is_new ? shared().heads[HELD + half] : tile(stage, half)[row]) + own_lane() / 8 % 2 * 16;
    }

    DEVICE void reuse_tile(int stage, int half, int key, typename Cache::Place place) {
        cache.pass_on(half, tile(stage, half), key, range);
        __syncwarp();
        request(stage, half, key + STAGES * CHUNK, place);
    }

    // Returns the weights, and scales the sums so far to the new peak.
    DEVICE uint2 weigh(const float (&products)[2][2][4], int key) {
        const float last_peak = peak;
        float scores[4];
        UNROLL for (int i = 0; i < 4; ++i) {
            const float score = cache.score(products[0][i / 2][i % 2] + products[1][i / 2][i % 2], mask, i);
            scores[i] = weighed_key(i) < range.end - key ? score : MINUS_INFINITY;
            peak = fmaxf(peak, scores[i]);
        }
        peak = largest_in_quad(peak);
        const float kept = weight_of(last_peak, peak);
        total *= kept;
        UNROLL for (int i = 0; i < 4; ++i) {
            scores[i] = weight_of(scores[i], peak);
            total += scores[i];
        }
        UNROLL for (int i = 0; i < 2; ++i) {
            const float factor = __shfl_sync(WARP, kept, own_lane() % 4 * 8 + 4 * i);
            UNROLL for (int slice = 0; slice < SLICES; ++slice) {
                sums[slice][i] *= factor;
                sums[slice][i + 2] *= factor;
            }
        }
        return {rounded(scores[0], scores[1]), rounded(scores[2], scores[3])};
    }

    // The block's heads must be in shared memory.
    DEVICE void attend() {
        if (range.begin >= range.end) return;
        const Pair* own_query = reinterpret_cast<const Pair*>(shared().heads[min(weighed_head(), HELD - 1)]);
        Pair query[2 * SLICES];
        UNROLL for (int unit = 0; unit < 2 * SLICES; ++unit) query[unit] = own_query[4 * unit + own_lane() % 4];
        int stage = 0;
        _Pragma("unroll 1") for (int key = range.begin; key < range.end; key += CHUNK) {
            const auto place = coming;
            coming = place_of(key + (STAGES + 1) * CHUNK);
            const auto next_mask = cache.read_mask(key + CHUNK, range.end);
            unsigned blocks[4];
            float products[2][2][4] = {};  // even and odd slices apart, which halves the chain of waits
            const Address keys = await_tile(stage, 0, key);
            UNROLL for (int slice = 0; slice < SLICES; ++slice) {
                load_blocks(blocks, keys + 32 * slice);
                const uint4 heads = {query[2 * slice], 0, query[2 * slice + 1], 0};
                add_product(products[slice % 2][0], heads, {blocks[0], blocks[1]});
                add_product(products[slice % 2][1], heads, {blocks[2], blocks[3]});
            }
            reuse_tile(stage, 0, key, place);
            const uint2 weights = weigh(products, key);
            const Address values = await_tile(stage, 1, key);
            UNROLL for (int slice = 0; slice < SLICES; ++slice) {
                load_blocks<true>(blocks, values + 32 * slice);
                add_product(sums[slice], {blocks[0], blocks[1], blocks[2], blocks[3]}, weights);
            }
            reuse_tile(stage, 1, key, place);
            mask = next_mask;
            stage = (stage + 1) % STAGES;
        }
    }

    // In the place of the warp's tiles.
    DEVICE void leave_sums() {
        auto& heads = shared().warps[warp].sums;
        UNROLL for (int i = 0; i < 4; ++i) {
            const int head = own_lane() % 4 * 2 + i % 2;
            if (head >= HELD) continue;
            float* own = reinterpret_cast<float*>(heads[head]) + i / 2 * 8 + own_lane() / 4;
            UNROLL for (int slice = 0; slice < SLICES; ++slice) own[16 * slice] = sums[slice][i];
        }
        total = sum_in_quad(total);
        if (own_lane() % 4 == 0 && weighed_head() < HELD) heads[weighed_head()][4 * SLICES] = {peak, total, 0, 0};
    }
};

// No block may send its sums before their receiver expects them.
DEVICE void open_cluster() {
    if constexpr (CLUSTER > 1) {
        if (threadIdx.x == 0) {
            const int owned = (ITEMS - own_rank() + CLUSTER - 1) / CLUSTER;
            init_barrier(address_of(&shared().arrivals), 1);
            expect_bytes(address_of(&shared().arrivals), owned * CLUSTER * (sizeof(float4) + sizeof(float2)));
        }
        __syncwarp();
        cluster_arrive();
        cluster_wait();
    }
}

// Merges what the cluster's warps have left.
DEVICE void merge_sums(const Results& results, const Team& team, Part part) {
    Shared& memory = shared();
    const Address barrier = address_of(&memory.arrivals);
    const auto store = [&](int item, Partial partial) {
        if (item / FOURS < team.heads) results.store(part, team.head(item / FOURS), item % FOURS, partial);
    };
    __syncthreads();
    _Pragma("unroll 1") for (int item = threadIdx.x; item < ITEMS; item += THREADS) {
        const Partial partial = merged<WARPS>([&](int warp) {
            const float4* head = memory.warps[warp].sums[item / FOURS];
            return Partial{head[item % FOURS], *reinterpret_cast<const float2*>(head + 4 * SLICES)};
        });
        if constexpr (CLUSTER == 1) {
            store(item, partial);
        } else {
            const int owner = item % CLUSTER;
            send_to(owner, address_of(&memory.sent_sums[own_rank()][item / CLUSTER]), partial.sums, barrier);
            send_to(owner, address_of(&memory.sent_levels[own_rank()][item / CLUSTER]), partial.level, barrier);
        }
    }
    if constexpr (CLUSTER > 1) {
        await(barrier, 0);
        _Pragma("unroll 1") for (int own = threadIdx.x; own * CLUSTER + own_rank() < ITEMS; own += THREADS) {
            const Partial partial = merged<CLUSTER>([&](int rank) {
                return Partial{memory.sent_sums[rank][own], memory.sent_levels[rank][own]};
            });
            store(own * CLUSTER + own_rank(), partial);
        }
    }
}

#if CLUSTER > 1
#define IN_CLUSTERS __cluster_dims__(CLUSTER, 1, 1)
#else
#define IN_CLUSTERS
#endif
