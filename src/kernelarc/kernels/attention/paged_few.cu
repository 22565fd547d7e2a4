// Paged attention for a batch with few keys, whose time goes to clearing the other queries and to waiting for memory.
//
// A listed key is the last that at most one query sees. So a warp is given a key, and eight heads: it reads its pages
// together with the offsets, and then the query together with the keys and values. That makes two waits in all.
#include "../cuda/from_registers.cuh"
#include "paged_batch.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS, OCTETS = (GROUP + 7) / 8;
constexpr int K_LOADS = (UNITS + 3) / 4, V_LOADS = (UNITS + 7) / 8;  // of one row, by each thread that shares it

DEVICE void add_product(float (&sums)[4], uint4 a, uint2 b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TEXT(TYPE) "." TEXT(TYPE) ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

template <int STEP, int COUNT> DEVICE void load_row(uint4 (&units)[COUNT], const uint4* start, unsigned offset, int first) {
    UNROLL for (int i = 0; i < COUNT; ++i)
        units[i] = first + i * STEP < UNITS ? (start + (offset + first))[i * STEP] : uint4{};
}

DEVICE Pair pair_of(uint4 unit, int index) { return index == 0 ? unit.x : index == 1 ? unit.y : index == 2 ? unit.z : unit.w; }

DEVICE void attend(const Arguments& given, int block) {
    __shared__ int2 found[WARPS];  // a warp's query, and the first key of its request
    const int lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0), quad = lane / 4, member = lane % 4;
    const int octet = block % OCTETS, kv_head = block / OCTETS % KV_HEADS, first_last = block / (OCTETS * KV_HEADS) * WARPS;
    const auto listed = [&](int key) { return unsigned(key) < given.listed * PAGE ? __ldg(given.kv_indices + key / PAGE) : 0; };
    int start = first_last + warp + 1 - CHUNK;
    INDEX page = listed(start + lane % CHUNK);
    if (lane == 0) found[warp] = {-1, 0};
    __syncthreads();
    _Pragma("unroll 1") for (int request = threadIdx.x; request < given.requests; request += THREADS) {
        const Span span = span_of(given, request);
        UNROLL for (int other = 0; other < WARPS; ++other) {
            const int query = span.end + first_last + other - span.first_page * PAGE - span.keys;
            if (span.first <= query && query < span.end) found[other] = {query, span.first_page * PAGE};
        }
    }
    __syncthreads();
    const int query = __shfl_sync(WARP, found[warp].x, 0), first_key = __shfl_sync(WARP, found[warp].y, 0);
    if (query < 0) return;

    // Scores have a row for each head, and sums a column, so that the weights are already where the second product wants them.
    const int first_head = kv_head * GROUP + octet * 8, head_count = GROUP - octet * 8;
    uint4 q[K_LOADS];
    load_row<4>(q, given.q.start, query * given.q.strides[0] + (first_head + min(quad, head_count - 1)) * given.q.strides[1], member);
    float peak = MINUS_INFINITY, total = 0, sums[V_LOADS][4][4] = {};
    _Pragma("unroll 1") for (; start + CHUNK > first_key; start -= CHUNK) {
        const int key = start + lane % CHUNK;
        const unsigned known = clamped(page, 0, given.pages - 1);
        const unsigned k_offset = given.k.of_key(known, key, kv_head), v_offset = given.v.of_key(known, key, kv_head);
        // ptxas puts the loads of values off until the keys have come.
        if (key >= first_key) UNROLL for (int unit = 0; unit < UNITS; unit += 8) prefetch(given.v.start + v_offset + unit);
        // Keys before the request's first repeat it, and get no weight.
        const auto of_key = [&](unsigned offset, int place) { return __shfl_sync(WARP, offset, max(place, first_key - start)); };
        const auto own_key = [&](int i) { return i / 2 * 8 + 2 * member + i % 2; };
        uint4 k[CHUNK / 8][K_LOADS], v[CHUNK / 4][V_LOADS];
        UNROLL for (int i = 0; i < CHUNK / 8; ++i) load_row<4>(k[i], given.k.start, of_key(k_offset, 8 * i + quad), member);
        UNROLL for (int i = 0; i < CHUNK / 4; ++i) load_row<8>(v[i], given.v.start, of_key(v_offset, own_key(i)), quad);
        page = listed(key - CHUNK);

        float products[CHUNK / 8][4] = {}, scores[CHUNK / 4], total_here = 0;
        UNROLL for (int j = 0; j < K_LOADS; ++j) UNROLL for (int i = 0; i < CHUNK / 8; ++i) {
            add_product(products[i], {q[j].x, 0, q[j].y, 0}, {k[i][j].x, k[i][j].y});
            add_product(products[i], {q[j].z, 0, q[j].w, 0}, {k[i][j].z, k[i][j].w});
        }
        const float last_peak = peak;
        UNROLL for (int i = 0; i < CHUNK / 4; ++i)
            peak = fmaxf(peak, scores[i] = start + own_key(i) < first_key ? MINUS_INFINITY : products[i / 2][i % 2] * given.scale);
        UNROLL for (int other = 1; other < 4; other *= 2) peak = fmaxf(peak, __shfl_xor_sync(WARP, peak, other));
        UNROLL for (float& score : scores) total_here += score = power_of_two(score - peak);
        const float kept = power_of_two(last_peak - peak);
        const float kept_of[2] = {__shfl_sync(WARP, kept, 8 * member), __shfl_sync(WARP, kept, 8 * member + 4)};
        total = total * kept + total_here;
        UNROLL for (int j = 0; j < V_LOADS; ++j) UNROLL for (int pair = 0; pair < 4; ++pair) {
            UNROLL for (int i = 0; i < 4; ++i) sums[j][pair][i] *= kept_of[i % 2];
            UNROLL for (int i = 0; i < CHUNK / 4; i += 4) {
                const auto of_two = [&](int row, int halves) { return __byte_perm(pair_of(v[row][j], pair), pair_of(v[row + 1][j], pair), halves); };
                add_product(sums[j][pair], {of_two(i, 0x5410), of_two(i, 0x7632), of_two(i + 2, 0x5410), of_two(i + 2, 0x7632)},
                            {rounded(scores[i], scores[i + 1]), rounded(scores[i + 2], scores[i + 3])});
            }
        }
    }
    UNROLL for (int other = 1; other < 4; other *= 2) total += __shfl_xor_sync(WARP, total, other);
    const int place = query * HEADS + first_head;
    if (member == 0 && quad < head_count) given.lse[place + quad] = (peak + __log2f(total)) * given.lse_factor;
    UNROLL for (int i = 0; i < 2; ++i) {
        const float share = __shfl_sync(WARP, __fdividef(1, total), 8 * member + 4 * i);
        UNROLL for (int j = 0; j < V_LOADS; ++j) {
            const auto pair = [&](int index) { return rounded(sums[j][index][i] * share, sums[j][index][i + 2] * share); };
            if (2 * member + i < head_count && quad + 8 * j < UNITS)
                store_global(given.out + size_t(place + 2 * member + i) * UNITS + quad + 8 * j, {pair(0), pair(1), pair(2), pair(3)});
        }
    }
}

// Those of up to 32 queries that see no key.
DEVICE void clear(const Arguments& given, int from, int count) {
    __shared__ unsigned found[WARPS];
    const auto before = [&](int query) { return __funnelshift_lc(-1, 0, max(query - from, 0)); };  // a bit for each
    unsigned attending = 0;
    _Pragma("unroll 1") for (int request = threadIdx.x; request < given.requests; request += THREADS) {
        const Span span = span_of(given, request);
        attending |= before(span.end) & ~before(span.first);
    }
    attending = __reduce_or_sync(WARP, attending);
    if (threadIdx.x % 32 == 0) found[threadIdx.x / 32] = attending;
    __syncthreads();
    for (unsigned empty = before(from + count) & ~(found[0] | found[1] | found[2] | found[3]); empty; empty &= empty - 1) {
        const size_t place = size_t(from + __ffs(empty) - 1) * HEADS;
        UNROLL for (int unit = 0; unit < HEADS * UNITS; unit += THREADS)
            if (unit + threadIdx.x < HEADS * UNITS) store_global(given.out + place * UNITS + unit + threadIdx.x, {});
        UNROLL for (int head = 0; head < HEADS; head += THREADS)
            if (head + threadIdx.x < HEADS) given.lse[place + head + threadIdx.x] = MINUS_INFINITY;
    }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS) void attend_to_few(const __grid_constant__ Arguments given) {
    const int clearer = blockIdx.x - (given.listed * PAGE + WARPS - 1) / WARPS * KV_HEADS * OCTETS;
    if (clearer >= 0) clear(given, clearer * given.cleared, min(given.cleared, given.queries - clearer * given.cleared));
    else attend(given, blockIdx.x);
}
