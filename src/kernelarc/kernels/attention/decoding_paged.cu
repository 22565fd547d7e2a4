// A few queries for each request, over a paged cache. No offset or page number, however false, leads outside a tensor.
//
// Each query is a row. If each request has one, it gets a part for each `share` keys or so, so that a long request does
// not keep the card waiting. Otherwise all rows have equally many parts.
//
// decoding_paged.py defines the macros: those of the headers, PAGE, and INDEX, the type of offsets and pages.
#include "decoding_heads.cuh"

using Integer = INDEX;

struct Pages {
    const uint4* start;
    unsigned page_stride, key_stride, head_stride;  // in units
};

struct Batch {
    NewHeads heads;
    Pages caches[2];  // keys, and values
    Results results;
    const Integer *qo_indptr, *kv_indptr, *kv_indices, *last_page_len;  // the first and the last may be null
    const float* stored_scale;  // or null
    int queries, requests, listed, pages;
    int share;  // zero, if each row is one part
    int slots;
    float scale;
};

DEVICE int clamped(Integer value, int low, int high) { return min(max(value, Integer(low)), Integer(high)); }

struct Request {
    Range queries, pages;  // with false offsets, they may end before they begin
    int keys;

    DEVICE Request(const Batch& batch, int index) {
        const auto range = [&](const Integer* offsets, int most) {
            return Range{clamped(__ldcg(offsets + index), 0, most), clamped(__ldcg(offsets + index + 1), 0, most)};
        };
        queries = batch.qo_indptr ? range(batch.qo_indptr, batch.queries) : Range{index, index + 1};
        pages = range(batch.kv_indptr, batch.listed);
        const int last = batch.last_page_len ? clamped(__ldcg(batch.last_page_len + index), 0, PAGE) : PAGE;
        keys = max((pages.end - pages.begin - 1) * PAGE + last, 0);
    }
};

struct Work {
    Part part;  // a spare slot has a count of zero
    int first_page, keys;
};

// The offsets are running sums already, so they give each request its slots without a scan. Returns false unless they
// rise, and each request has one query.
DEVICE bool divide_by_length(const Batch& batch, int slot, Work& work) {
    Work& found = *reinterpret_cast<Work*>(shared().heads);
    Work own = {};
    bool is_irregular = false;
    if (threadIdx.x == 0) found = own;
    for (int index = threadIdx.x; index < batch.requests; index += THREADS) {
        const Request request(batch, index);
        const int first = request.pages.begin * PAGE / batch.share + index;
        const int end = request.pages.end * PAGE / batch.share + index + 1;
        is_irregular |= request.pages.end < request.pages.begin;
        is_irregular |= request.queries.begin != index || request.queries.end != index + 1;
        if (first <= slot && slot < end)
            own = {{index, first, slot - first, end - first}, request.pages.begin, request.keys};
    }
    if (__syncthreads_or(is_irregular)) return false;
    if (own.part.count) found = own;
    __syncthreads();
    work = found;
    return true;
}

// Returns the last request that holds the query, or -1.
DEVICE int request_of(const Batch& batch, int query) {
    if (!batch.qo_indptr) return query;
    int& found = *reinterpret_cast<int*>(shared().heads);
    if (threadIdx.x == 0) found = -1;
    __syncthreads();
    for (int index = threadIdx.x; index < batch.requests; index += THREADS) {
        const Range queries = Request(batch, index).queries;
        if (queries.begin <= query && query < queries.end) atomicMax(&found, index);
    }
    __syncthreads();
    return found;
}

DEVICE Work find_work(const Batch& batch, int slot) {
    Work work = {};
    if (batch.share && batch.queries == batch.requests && divide_by_length(batch, slot, work)) return work;
    const int parts = batch.slots / batch.queries;
    const int row = slot / parts;
    if (row >= batch.queries) return work;
    work.part = {row, row * parts, slot % parts, parts};
    if (const int index = request_of(batch, row); index >= 0) {
        const Request request(batch, index);
        work.first_page = request.pages.begin;
        work.keys = max(request.keys - (request.queries.end - 1 - row), 0);
    }
    return work;
}

struct PagedCache {
    using Place = Integer;  // the listed page of the lane's key
    struct Mask {};

    const Batch& batch;
    const Integer* listed;
    const uint4* starts[2];  // the thread's unit of the head, in the first page
    const float scale = batch.stored_scale ? __ldcg(batch.stored_scale) : batch.scale;
    bool lacks_a_page = false;

    DEVICE PagedCache(const Batch& batch, const Team& team, int first_page)
        : batch(batch), listed(batch.kv_indices + first_page) {
        UNROLL for (int half = 0; half < 2; ++half) {
            const Pages& cache = batch.caches[half];
            starts[half] = settled(cache.start + size_t(team.kv_head) * cache.head_stride + copied_unit());
        }
    }

    DEVICE Place find(int key, int end) const {
        const unsigned own = key + own_lane() % CHUNK;
        return int(own) < end ? __ldcg(listed + own / PAGE) : 0;
    }

    DEVICE int stored_end(int end) const { return end; }

    // As in PyTorch, a negative page number counts from the end. Page 0 is read in place of one that does not exist.
    DEVICE const uint4* source(int half, Place place, int key, int row) {
        const Place counted = place < 0 ? place + batch.pages : place;
        const bool exists = 0 <= counted && counted < batch.pages;
        lacks_a_page |= !exists;
        const size_t page = __shfl_sync(WARP, unsigned(exists ? counted : 0), copied_row() + row);
        const size_t within = unsigned(key + copied_row() + row) % PAGE;
        return starts[half] + page * batch.caches[half].page_stride + within * batch.caches[half].key_stride;
    }

    DEVICE int new_key() const { return -1; }
    DEVICE Mask read_mask(int, int) const { return {}; }
    DEVICE float score(float product, Mask, int) const { return __fmul_rn(product, scale); }
    DEVICE void pass_on(int, const Row*, int, Range) const {}
};

extern "C" __global__ __launch_bounds__(THREADS, 2) IN_CLUSTERS void attend(const __grid_constant__ Batch batch) {
    let_next_kernel_start();
    await_previous_kernel();
    const Team team;
    const Work work = find_work(batch, team.slot);
    if (!work.part.count) return;
    NewUnit units[TURNS];
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
        units[turn].find(batch.heads, team, work.part.row, turn);
        units[turn].read();
    }
    PagedCache cache(batch, team, work.first_page);
    Stream<PagedCache> stream = {cache};
    stream.start(share_of({0, work.keys}, work.part));
    __syncthreads();  // `work` was read from where the heads go
    open_cluster();
    UNROLL for (int turn = 0; turn < TURNS; ++turn) units[turn].share(0);
    __syncthreads();
    stream.attend();
    if (__any_sync(WARP, cache.lacks_a_page)) stream.total = __int_as_float(0x7fffffff);
    stream.leave_sums();
    merge_sums(batch.results, team, work.part);
}
