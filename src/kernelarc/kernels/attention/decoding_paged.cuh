// Which query a block serves, and which part of its keys. No offset or page number, however false, leads outside a
// tensor.
//
// Each query is a row. If each request has one, it gets a part for each `share` keys or so, so that a long request does
// not keep the card waiting. Otherwise all rows have equally many parts.
//
// decoding_paged.py defines the macros: WARPS, PAGE, and INDEX, the type of offsets and pages.
#pragma once
#include "decoding_sums.cuh"

using Integer = INDEX;

struct Requests {
    const Integer *qo_indptr, *kv_indptr, *kv_indices, *last_page_len;  // the first and the last may be null
    const float* stored_scale;  // or null
    int queries, count, listed, pages;
    int share;  // zero, if each row is one part
    int slots;
    float given_scale;

    DEVICE float scale() const { return stored_scale ? __ldcg(stored_scale) : given_scale; }

    // As in PyTorch, a negative page number counts from the end. Page 0 is read in place of one that does not exist.
    DEVICE unsigned page_at(Integer listed_page, bool& lacks_a_page) const {
        const Integer counted = listed_page < 0 ? listed_page + pages : listed_page;
        const bool exists = 0 <= counted && counted < pages;
        lacks_a_page |= !exists;
        return exists ? counted : 0;
    }
};

DEVICE int clamped(Integer value, int low, int high) { return min(max(value, Integer(low)), Integer(high)); }

struct Request {
    struct Offsets {
        int begin, end;  // if they are false, they may end before they begin
    } queries, pages;
    int keys;

    DEVICE Request(const Requests& requests, int index) {
        const auto read = [&](const Integer* offsets, int most) {
            return Offsets{clamped(__ldcg(offsets + index), 0, most), clamped(__ldcg(offsets + index + 1), 0, most)};
        };
        queries = requests.qo_indptr ? read(requests.qo_indptr, requests.queries) : Offsets{index, index + 1};
        pages = read(requests.kv_indptr, requests.listed);
        const int last = requests.last_page_len ? clamped(__ldcg(requests.last_page_len + index), 0, PAGE) : PAGE;
        keys = max((pages.end - pages.begin - 1) * PAGE + last, 0);
    }
};

struct Work {
    Part part;  // a spare slot has a count of zero
    int first_page, keys;
};

// The offsets are running sums already, so they give each request its slots without a scan. Returns false unless they
// rise, and each request has one query.
DEVICE bool divide_by_length(const Requests& requests, int slot, Work& found) {
    Work own = {};
    bool is_irregular = false;
    if (threadIdx.x == 0) found = own;
    for (int index = threadIdx.x; index < requests.count; index += 32 * WARPS) {
        const Request request(requests, index);
        const int first = request.pages.begin * PAGE / requests.share + index;
        const int end = request.pages.end * PAGE / requests.share + index + 1;
        is_irregular |= request.pages.end < request.pages.begin;
        is_irregular |= request.queries.begin != index || request.queries.end != index + 1;
        if (first <= slot && slot < end)
            own = {{index, first, slot - first, end - first}, request.pages.begin, request.keys};
    }
    if (__syncthreads_or(is_irregular)) return false;
    if (own.part.count) found = own;
    __syncthreads();
    return true;
}

// Returns the last request that holds the query, or -1.
DEVICE int request_of(const Requests& requests, int query, int& found) {
    if (!requests.qo_indptr) return query;
    if (threadIdx.x == 0) found = -1;
    __syncthreads();
    for (int index = threadIdx.x; index < requests.count; index += 32 * WARPS) {
        const auto queries = Request(requests, index).queries;
        if (queries.begin <= query && query < queries.end) atomicMax(&found, index);
    }
    __syncthreads();
    return found;
}

// By the whole block. `scratch` is shared memory, which is free again after the block's next barrier.
DEVICE Work find_work(const Requests& requests, int slot, Work& scratch) {
    if (requests.share && requests.queries == requests.count && divide_by_length(requests, slot, scratch))
        return scratch;
    Work work = {};
    const int parts = requests.slots / requests.queries;
    const int row = slot / parts;
    if (row >= requests.queries) return work;
    work.part = {row, row * parts, slot % parts, parts};
    if (const int index = request_of(requests, row, scratch.keys); index >= 0) {
        const Request request(requests, index);
        work.first_page = request.pages.begin;
        work.keys = max(request.keys - (request.queries.end - 1 - row), 0);
    }
    return work;
}
