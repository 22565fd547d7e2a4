// Paged attention for a batch with few keys, which fall to few requests. In paged_few.cu each chunk would add a wait.
//
// A block reads all pages together with the offsets, and then its four queries together with all their keys and values.
// Its warps divide the keys to score them, the rows to weigh them, and the columns to sum them, so that nothing is read
// twice or merged.
#include "paged_owners.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int MOST_KEYS = THREADS, CHUNK = 16, TURNS = MOST_KEYS / CHUNK / WARPS;
constexpr int HELD = 8 * OWNERS;  // rows of a block
constexpr int LOADS = (UNITS + 3) / 4;  // of one row, by each of the four threads that share it
constexpr int LANES = 16;  // that copy one row
static_assert(UNITS <= LANES && THREADS == 8 * HELD);

struct Shared {
    uint4 values[MOST_KEYS][LANES];  // unit u is at u ^ (key % 8), which keeps the rows on different banks
    uint4 queries[HELD][LANES + 4];  // two rows are read at once, four units of each
    float4 scores[HELD][MOST_KEYS / 4 + 1];  // and then, in half the room, their weights
    int pages[MOST_KEYS];  // -1 for one that does not exist
    float shares[HELD];
    Owner owners[OWNERS];  // -1, and after all keys, for a key that has none
    unsigned attending[WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_bytes); }
DEVICE Address address_of(const void* place) { return Address(__cvta_generic_to_shared(place)); }

// Keys are counted from the first that any of the block's queries sees.
struct Block {
    const Arguments& given;
    const int first_last, kv_head, octet;
    const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32), quad = lane / 4, member = lane % 4;
    int first_key = MOST_KEYS, keys;

    DEVICE int head(int row) const { return kv_head * GROUP + octet * 8 + row % 8; }
    DEVICE int query(int row) const { return octet * 8 + row % 8 < GROUP ? shared().owners[row / 8].query : -1; }
    DEVICE int page(int key) const { return shared().pages[first_key + key]; }
    DEVICE int first_seen(int owner) const { return shared().owners[owner].first_key - first_key; }
    DEVICE int last_seen(int owner) const { return first_last + owner - first_key; }
    DEVICE int scored_key(int turn, int half) const { return (warp * TURNS + turn) * CHUNK + 8 * half + quad; }

    DEVICE const uint4* row_of(const Strided& cache, int key) const {
        return cache.start + cache.of_key(max(page(key), 0), first_key + key, kv_head);
    }

    DEVICE void find_queries() {
        const int end = min(first_last + OWNERS, given.listed * PAGE);
        const Integer listed = threadIdx.x < end ? listed_page(given, threadIdx.x / PAGE) : 0;
        if (threadIdx.x < OWNERS) shared().owners[threadIdx.x] = {-1, MOST_KEYS};
        __syncthreads();
        find_owners<THREADS>(given, first_last, shared().owners);
        shared().pages[threadIdx.x] = is_page(given, listed) ? counted(given, listed) : -1;
        __syncthreads();
        UNROLL for (const Owner& owner : shared().owners) first_key = min(first_key, owner.first_key);
        keys = end - first_key;
    }

    DEVICE void request_queries_and_values() const {
        const int unit = threadIdx.x % LANES;
        UNROLL for (int turn = 0; turn < HELD * LANES / THREADS; ++turn) {
            const int row = (turn * THREADS + threadIdx.x) / LANES;
            const uint4* source = given.q.start + given.q.of_query(query(row), head(row)) + unit;
            copy_unit(address_of(&shared().queries[row][unit]), source, query(row) >= 0 && unit < UNITS);
        }
        commit_copies();
        _Pragma("unroll 4") for (int key = threadIdx.x / LANES; key < keys; key += THREADS / LANES)
            copy_unit(address_of(&shared().values[key][unit ^ key % 8]), row_of(given.v, key) + unit, unit < UNITS);
        commit_copies();
    }

    // The keys go straight to registers. A product's terms may come in any order, if both operands have the same.
    DEVICE void score() const {
        uint4 k[TURNS][2][LOADS];
        UNROLL for (int turn = 0; turn < TURNS; ++turn) UNROLL for (int half = 0; half < 2; ++half) {
            const int key = scored_key(turn, half);
            const uint4* row = row_of(given.k, min(key, keys - 1)) + member;
            UNROLL for (int i = 0; i < LOADS; ++i)
                k[turn][half][i] = key < keys && member + 4 * i < UNITS ? __ldg(row + 4 * i) : uint4{};
        }
        request_queries_and_values();
        await_copy_groups<1>();
        __syncthreads();
        if (warp * TURNS * CHUNK >= keys) return;
        float products[TURNS][OWNERS][4] = {};
        UNROLL for (int i = 0; i < LOADS; ++i) UNROLL for (int owner = 0; owner < OWNERS; ++owner) {
            const uint4 q = shared().queries[8 * owner + quad][member + 4 * i];
            UNROLL for (int turn = 0; turn < TURNS; ++turn) {
                const uint4 upper = k[turn][0][i], lower = k[turn][1][i];
                add_product(products[turn][owner], {upper.x, lower.x, upper.y, lower.y}, {q.x, q.y});
                add_product(products[turn][owner], {upper.z, lower.z, upper.w, lower.w}, {q.z, q.w});
            }
        }
        UNROLL for (int turn = 0; turn < TURNS; ++turn) UNROLL for (int half = 0; half < 2; ++half) {
            const int key = scored_key(turn, half);
            const float scale = page(min(key, keys - 1)) < 0 ? NOT_A_NUMBER : given.scale;
            UNROLL for (int i = 0; i < 2 * OWNERS; ++i) {
                float* row = reinterpret_cast<float*>(shared().scores[i / 2 * 8 + 2 * member + i % 2]);
                row[key] = products[turn][i / 2][2 * half + i % 2] * scale;
            }
        }
    }

    // Eight lanes share a row.
    DEVICE void weigh() const {
        const int row = threadIdx.x / 8, sharer = lane % 8;
        const int first = first_seen(row / 8) - 4 * sharer, last = last_seen(row / 8) - 4 * sharer;
        alignas(16) float scores[MOST_KEYS / 32][4];
        float peak = LOWEST, total = 0;
        UNROLL for (int turn = 0; turn < MOST_KEYS / 32; ++turn) {
            if (32 * turn >= keys) break;
            *reinterpret_cast<float4*>(scores[turn]) = shared().scores[row][8 * turn + sharer];
            UNROLL for (int i = 0; i < 4; ++i) {
                if (32 * turn + i < first || 32 * turn + i > last) scores[turn][i] = MINUS_INFINITY;
                peak = fmaxf(peak, scores[turn][i]);
            }
        }
        peak = largest_in_quad(fmaxf(peak, __shfl_xor_sync(WARP, peak, 4)));
        __syncwarp();
        UNROLL for (int turn = 0; turn < MOST_KEYS / 32; ++turn) {
            if (32 * turn >= keys) break;
            float (&weights)[4] = scores[turn];
            UNROLL for (float& weight : weights) {
                weight = power_of_two(weight - peak);
                total += weight;
            }
            const uint2 pairs = {rounded(weights[0], weights[1]), rounded(weights[2], weights[3])};
            reinterpret_cast<uint2*>(shared().scores[row])[8 * turn + sharer] = pairs;
        }
        total = sum_in_quad(total + __shfl_xor_sync(WARP, total, 4));
        if (sharer != 0) return;
        shared().shares[row] = __fdividef(1, total);
        if (query(row) >= 0) given.lse[query(row) * HEADS + head(row)] = (peak + __log2f(total)) * given.lse_factor;
    }

    // A warp has 16 columns. They are a product's rows, and each query's heads are its columns.
    DEVICE void add_values(float (&sums)[OWNERS][4]) const {
        const int named_row = lane / 16 * 8 + lane % 8, named_unit = lane / 8 % 2;
        const int own_unit = (2 * warp + named_unit) ^ lane % 8;
        int firsts[OWNERS], common_first = 0;
        UNROLL for (int owner = 0; owner < OWNERS; ++owner) {
            firsts[owner] = first_seen(owner);
            if (shared().owners[owner].query >= 0) common_first = max(common_first, firsts[owner]);
        }
        const auto add_chunk = [&](int first, auto mask) {
            unsigned values[4], weights[OWNERS / 2][4];
            load_blocks<true>(values, address_of(&shared().values[first + named_row][own_unit]));
            UNROLL for (int two = 0; two < OWNERS / 2; ++two)
                load_blocks(weights[two], address_of(&shared().scores[16 * two + named_row][first / 8 + named_unit]));
            UNROLL for (int owner = 0; owner < OWNERS; ++owner) {
                const unsigned low = mask(owner, first + 2 * member), high = mask(owner, first + 8 + 2 * member);
                const unsigned* heads = weights[owner / 2] + owner % 2 * 2;
                const uint4 seen = {values[0] & low, values[1] & low, values[2] & high, values[3] & high};
                add_product(sums[owner], seen, {heads[0], heads[1]});
            }
        };
        // A weight of zero would not hide a NaN, so a query gets zeros for the values that it does not see.
        const auto only_seen = [&](int owner, int key) {
            const auto is_seen = [&](int one) { return firsts[owner] <= one && one <= last_seen(owner); };
            return (is_seen(key) ? 0xffffu : 0) | (is_seen(key + 1) ? 0xffff0000u : 0);
        };
        // First the chunks that all the queries see whole.
        const int begin = (common_first + CHUNK - 1) / CHUNK * CHUNK, end = (last_seen(0) + 1) / CHUNK * CHUNK;
        _Pragma("unroll 2") for (int first = begin; first < end; first += CHUNK)
            add_chunk(first, [](int, int) { return ~0u; });
        _Pragma("unroll 1") for (int first = begin ? 0 : end; first < keys; first += CHUNK)
            if (first < begin || first >= end) add_chunk(first, only_seen);
    }

    // Lanes with neighbouring columns trade a head, so that each writes pairs.
    DEVICE void store(const float (&sums)[OWNERS][4]) const {
        const int odd = quad % 2;
        UNROLL for (int owner = 0; owner < OWNERS; ++owner) UNROLL for (int half = 0; half < 2; ++half) {
            const int row = 8 * owner + 2 * member + odd, unit = 2 * warp + half;
            const float* two = sums[owner] + 2 * half;
            const float own = odd ? two[1] : two[0], other = __shfl_xor_sync(WARP, odd ? two[0] : two[1], 4);
            const float share = shared().shares[row];
            Pair* pairs = reinterpret_cast<Pair*>(given.out + size_t(query(row) * HEADS + head(row)) * UNITS + unit);
            if (query(row) >= 0 && unit < UNITS)
                pairs[quad / 2] = rounded((odd ? other : own) * share, (odd ? own : other) * share);
        }
    }

    DEVICE void attend() {
        find_queries();
        if (keys <= 0) return;
        score();
        __syncthreads();
        weigh();
        await_copy_groups<0>();
        __syncthreads();
        float sums[OWNERS][4] = {};
        add_values(sums);
        store(sums);
    }
};

extern "C" __global__ __launch_bounds__(THREADS, 2) void attend(const __grid_constant__ Arguments given) {
    const int clearer = blockIdx.x - attending_blocks(given);
    if (clearer >= 0) return clear_share(given, clearer, shared().attending);
    const int block = -1 - clearer;  // the longest first
    Block{given, block / (OCTETS * KV_HEADS) * OWNERS, block / OCTETS % KV_HEADS, block % OCTETS}.attend();
}
