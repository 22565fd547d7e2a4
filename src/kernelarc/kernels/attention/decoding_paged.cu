// One query for each request, over a paged cache. No offset or page number, however false, leads outside a tensor.
//
// A request gets a part for each `share` keys or so, so that a long one does not keep the card waiting.
// decoding_paged.py defines the macros: those of the headers, PAGE, and INDEX, the type of offsets and pages.
#include "decoding_heads.cuh"

struct Pages {
    const uint4* start;
    unsigned page_stride, key_stride, head_stride;  // in units
};

struct Batch {
    NewHeads heads;
    Pages caches[2];  // keys, and values
    Results results;
    const INDEX *kv_indptr, *kv_indices, *last_page_len;
    int requests, listed, pages;
    int share;  // zero, if each request is one part
    float scale;
};

DEVICE int clamped(INDEX value, int low, int high) { return min(max(value, INDEX(low)), INDEX(high)); }

DEVICE int offset_of(const Batch& batch, int request) {
    return clamped(__ldcg(batch.kv_indptr + request), 0, batch.listed);
}

struct Work {
    Part part;
    int first_page, keys;  // of the request
};

DEVICE Work work_of(const Batch& batch, int request, int& end_page) {
    const int first_page = offset_of(batch, request);
    end_page = offset_of(batch, request + 1);
    int keys = (end_page - first_page) * PAGE;
    if (batch.last_page_len) keys += clamped(__ldcg(batch.last_page_len + request), 0, PAGE) - PAGE;
    return {{request, request, 0, 1}, first_page, max(keys, 0)};
}

// The offsets are running sums already, so they give each request its slots without a scan. A spare slot has no part.
DEVICE Work find_work(const Batch& batch, int slot) {
    int end_page;
    if (batch.share) {
        Work& found = *reinterpret_cast<Work*>(shared().heads);
        Work own = {};
        bool is_unsorted = false;
        if (threadIdx.x == 0) found = own;
        for (int request = threadIdx.x; request < batch.requests; request += THREADS) {
            const Work work = work_of(batch, request, end_page);
            const int first_slot = work.first_page * PAGE / batch.share + request;
            const int end_slot = end_page * PAGE / batch.share + request + 1;
            is_unsorted |= end_page < work.first_page;
            if (first_slot <= slot && slot < end_slot)
                own = {{request, first_slot, slot - first_slot, end_slot - first_slot}, work.first_page, work.keys};
        }
        if (!__syncthreads_or(is_unsorted)) {
            if (own.part.count) found = own;
            __syncthreads();
            return found;
        }
    }
    return slot < batch.requests ? work_of(batch, slot, end_page) : Work{};
}

struct PagedCache {
    using Place = INDEX;  // the listed page of the lane's key
    struct Mask {};

    const Batch& batch;
    const INDEX* listed;
    const uint4* starts[2];  // the thread's unit of the head, in the first page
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
    DEVICE float score(float product, Mask, int) const { return __fmul_rn(product, batch.scale); }
    DEVICE void pass_on(int, const Row*, int, Range) const {}
};

extern "C" __global__ __launch_bounds__(THREADS, 2) IN_CLUSTERS void attend(const __grid_constant__ Batch batch) {
    let_next_kernel_start();
    await_previous_kernel();
    const Team team;
    const Work work = find_work(batch, team.slot);
    if (!work.part.count) return;
    open_cluster();
    NewUnit units[TURNS];
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
        units[turn].find(batch.heads, team, work.part.row, turn);
        units[turn].read();
    }
    PagedCache cache(batch, team, work.first_page);
    Stream<PagedCache> stream = {cache};
    stream.start(share_of({0, work.keys}, work.part));
    __syncthreads();
    expect_sums();
    UNROLL for (int turn = 0; turn < TURNS; ++turn) units[turn].share(0);
    __syncthreads();
    stream.attend();
    if (__any_sync(WARP, cache.lacks_a_page)) stream.total = __int_as_float(0x7fffffff);
    stream.leave_sums();
    merge_sums(batch.results, team, work.part, 0, true);
}
