// Paged attention for a batch with few keys, whose time goes to clearing the other queries and to waiting for memory.
//
// A listed key is the last that at most one query sees. So a warp is given a key, and eight heads: it reads its pages
// together with the offsets, and then the query together with the keys and values. That makes two waits in all.
// Each further chunk of keys adds a wait, so where requests are long, two warps (SHARERS) divide a query's chunks.
#include "paged_owners.cuh"

constexpr int CHUNK = 16, WARPS = 4, THREADS = 32 * WARPS, SHARERS = WARPS / OWNERS;
constexpr int K_LOADS = (UNITS + 3) / 4, V_LOADS = (UNITS + 7) / 8;  // of one row, by each thread that shares it

template <int STEP, int COUNT>
DEVICE void load_row(uint4 (&units)[COUNT], const Strided& tensor, unsigned offset, int first) {
    UNROLL for (int i = 0; i < COUNT; ++i)
        units[i] = first + i * STEP < UNITS ? (tensor.start + (offset + first))[i * STEP] : uint4{};
}

DEVICE Pair pair_of(uint4 unit, int i) { return i == 0 ? unit.x : i == 1 ? unit.y : i == 2 ? unit.z : unit.w; }

// One query's heads. Scores have a row for each and sums a column, so the weights are where the second product wants
// them. A thread weighs the head `quad`, and sums the heads 2 * `member` and the next.
struct Heads {
    const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    uint4 q[K_LOADS];
    alignas(16) float sums[V_LOADS][4][4] = {};
    float peak = LOWEST, total = 0;

    DEVICE int own_key(int i) const { return i / 2 * 8 + 2 * member + i % 2; }
    DEVICE float of_summed_head(float value, int i) const { return __shfl_sync(WARP, value, 8 * member + 4 * i); }

    // The lanes have the offsets of a chunk of keys. Those before `first` repeat it, and get no weight.
    DEVICE void add_chunk(const Arguments& given, unsigned k_offset, unsigned v_offset, int first) {
        uint4 k[CHUNK / 8][K_LOADS], v[CHUNK / 4][V_LOADS];
        UNROLL for (int i = 0; i < CHUNK / 8; ++i)
            load_row<4>(k[i], given.k, __shfl_sync(WARP, k_offset, max(8 * i + quad, first)), member);
        UNROLL for (int i = 0; i < CHUNK / 4; ++i)
            load_row<8>(v[i], given.v, __shfl_sync(WARP, v_offset, max(own_key(i), first)), quad);
        float products[CHUNK / 8][4] = {}, scores[CHUNK / 4];
        UNROLL for (int j = 0; j < K_LOADS; ++j) UNROLL for (int i = 0; i < CHUNK / 8; ++i) {
            add_product(products[i], {q[j].x, 0, q[j].y, 0}, {k[i][j].x, k[i][j].y});
            add_product(products[i], {q[j].z, 0, q[j].w, 0}, {k[i][j].z, k[i][j].w});
        }
        const float last_peak = peak;
        UNROLL for (int i = 0; i < CHUNK / 4; ++i) {
            scores[i] = own_key(i) < first ? MINUS_INFINITY : __fmul_rn(products[i / 2][i % 2], given.scale);
            peak = fmaxf(peak, scores[i]);
        }
        peak = largest_in_quad(peak);
        const float kept = power_of_two(last_peak - peak);
        const float kept_of[2] = {of_summed_head(kept, 0), of_summed_head(kept, 1)};
        total *= kept;
        UNROLL for (float& score : scores) total += score = power_of_two(score - peak);
        UNROLL for (int j = 0; j < V_LOADS; ++j) UNROLL for (int pair = 0; pair < 4; ++pair) {
            const auto of_two = [&](int key, int half) {
                return halves(pair_of(v[key][j], pair), pair_of(v[key + 1][j], pair), half);
            };
            UNROLL for (int i = 0; i < 4; ++i) sums[j][pair][i] *= kept_of[i % 2];
            UNROLL for (int i = 0; i < CHUNK / 4; i += 4)
                add_product(sums[j][pair], {of_two(i, 0), of_two(i, 1), of_two(i + 2, 0), of_two(i + 2, 1)},
                            {rounded(scores[i], scores[i + 1]), rounded(scores[i + 2], scores[i + 3])});
        }
    }

    // The first of a query's two warps, which has a key, adds the other's sums.
    DEVICE void join(int owner, bool is_second) {
        __shared__ float4 handed[OWNERS][4 * V_LOADS + 1][32];
        const auto place = [&](int at) -> float4& { return handed[owner][at][threadIdx.x % 32]; };
        const auto four = [&](int at) -> float4& { return reinterpret_cast<float4&>(sums[at / 4][at % 4]); };
        if (is_second) {
            UNROLL for (int at = 0; at < 4 * V_LOADS; ++at) place(at) = four(at);
            place(4 * V_LOADS) = {peak, total};
        }
        sync_at(owner + 1, 64);
        if (is_second) return;
        const float own_peak = peak, other_peak = place(4 * V_LOADS).x;
        peak = fmaxf(own_peak, other_peak);
        const float kept = power_of_two(own_peak - peak), added = power_of_two(other_peak - peak);
        total = total * kept + place(4 * V_LOADS).y * added;
        const float2 even = {of_summed_head(kept, 0), of_summed_head(added, 0)};
        const float2 odd = {of_summed_head(kept, 1), of_summed_head(added, 1)};
        UNROLL for (int at = 0; at < 4 * V_LOADS; ++at) {
            const float4 own = four(at), other = place(at);
            four(at) = {own.x * even.x + other.x * even.y, own.y * odd.x + other.y * odd.y,
                        own.z * even.x + other.z * even.y, own.w * odd.x + other.w * odd.y};
        }
    }

    DEVICE void store(const Arguments& given, int place, int count) {
        total = sum_in_quad(total);
        if (member == 0 && quad < count) given.lse[place + quad] = (peak + __log2f(total)) * given.lse_factor;
        UNROLL for (int i = 0; i < 2; ++i) {
            const float share = of_summed_head(__fdividef(1, total), i);
            uint4* row = given.out + size_t(place + 2 * member + i) * UNITS + quad;
            UNROLL for (int j = 0; j < V_LOADS; ++j) {
                const auto pair = [&](int at) { return rounded(sums[j][at][i] * share, sums[j][at][i + 2] * share); };
                if (2 * member + i < count && quad + 8 * j < UNITS)
                    store_global(row + 8 * j, {pair(0), pair(1), pair(2), pair(3)});
            }
        }
    }
};

DEVICE Owner find_query(const Arguments& given, int first_last, int owner) {
    __shared__ Owner found[OWNERS];
    if (threadIdx.x < OWNERS) found[threadIdx.x] = {-1, 0};
    __syncthreads();
    find_owners<THREADS>(given, first_last, found);
    __syncthreads();
    return {uniform(found[owner].query), uniform(found[owner].first_key)};
}

DEVICE void attend_to_keys(const Arguments& given, int block) {
    const int warp = uniform(threadIdx.x / 32), octet = block % OCTETS, kv_head = block / OCTETS % KV_HEADS;
    const int first_last = block / (OCTETS * KV_HEADS) * OWNERS, owner = warp / SHARERS, sharer = warp % SHARERS;
    const auto listed = [&](int key) {
        return unsigned(key) < given.listed * PAGE ? listed_page(given, key / PAGE) : 0;
    };
    int start = first_last + owner + 1 - (sharer + 1) * CHUNK;
    Integer page = listed(start + threadIdx.x % CHUNK);
    const auto [query, first_key] = find_query(given, first_last, owner);
    // Between them, the warps ask for every key and value at once.
    if (const int key = first_last + owner; !sharer && threadIdx.x % CHUNK == CHUNK - 1 && key < given.listed * PAGE) {
        const Strided& cache = threadIdx.x % 32 < CHUNK ? given.k : given.v;
        const uint4* row = cache.start + cache.of_key(page_at(given, page), key, kv_head);
        UNROLL for (int unit = 0; unit < UNITS; unit += 8) prefetch(row + unit);
    }
    if (query < 0) return;
    Heads heads;
    const int first_head = kv_head * GROUP + octet * 8, count = GROUP - octet * 8;
    load_row<4>(heads.q, given.q, given.q.of_query(query, first_head + min(heads.quad, count - 1)), heads.member);
    _Pragma("unroll 1") for (; start + CHUNK > first_key; start -= SHARERS * CHUNK) {
        const int key = start + threadIdx.x % CHUNK, known = page_at(given, page);
        if (__any_sync(WARP, key >= first_key && !is_page(given, page))) heads.total = NOT_A_NUMBER;
        page = listed(key - SHARERS * CHUNK);
        const unsigned k_offset = given.k.of_key(known, key, kv_head), v_offset = given.v.of_key(known, key, kv_head);
        heads.add_chunk(given, k_offset, v_offset, first_key - start);
    }
    if constexpr (SHARERS > 1) heads.join(owner, sharer);
    if (!sharer) heads.store(given, query * HEADS + first_head, count);
}

extern "C" __global__ __launch_bounds__(THREADS, 3) void attend(const __grid_constant__ Arguments given) {
    __shared__ unsigned attending[WARPS];
    const int clearer = blockIdx.x - attending_blocks(given);
    if (clearer >= 0) return clear_share(given, clearer, attending, [] { __nanosleep(1000); });
    attend_to_keys(given, SHARERS > 1 ? -1 - clearer : blockIdx.x);  // the longest first
}
