// A few queries for each request, over a paged cache of keys and values.
//
// decoding_paged.py defines the macros of the headers.
#include "decoding_heads.cuh"
#include "decoding_paged.cuh"

struct Pages {
    const uint4* start;
    unsigned page_stride, key_stride, head_stride;  // in units
};

struct Batch {
    NewHeads heads;
    Pages caches[2];  // keys, and values
    Results results;
    Requests requests;
};

struct PagedCache {
    using Place = Integer;  // the listed page of the lane's key
    struct Mask {};

    const Batch& batch;
    const Integer* listed;
    const uint4* starts[2];  // the thread's unit of the head, in the first page
    const float scale = batch.requests.scale();
    bool lacks_a_page = false;

    DEVICE PagedCache(const Batch& batch, const Team& team, int first_page)
        : batch(batch), listed(batch.requests.kv_indices + first_page) {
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

    DEVICE const uint4* source(int half, Place place, int key, int row) {
        const size_t page = __shfl_sync(WARP, batch.requests.page_at(place, lacks_a_page), copied_row() + row);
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
    const Work work = find_work(batch.requests, team.slot, *reinterpret_cast<Work*>(shared().heads));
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
