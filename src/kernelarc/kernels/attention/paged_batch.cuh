// What a launch tells the paged kernels. Every offset and page number is clamped.
//
// paged_hopper.py defines the macros: TYPE, SIZE, KV_HEADS, GROUP, PAGE, and INDEX, the type of offsets and pages.
#pragma once
#include "../cuda/ptx.cuh"

constexpr int HEADS = KV_HEADS * GROUP, UNITS = SIZE / 8;  // a unit is 16 bytes

using Index = INDEX;

struct Strided {
    const uint4* start;
    unsigned strides[4];  // in units

    DEVICE unsigned of_query(int query, int head) const { return query * strides[0] + head * strides[1]; }
    DEVICE unsigned of_key(unsigned page, int key, int kv_head) const {
        return page * strides[0] + key % PAGE * strides[1] + kv_head * strides[2];
    }
};

struct Arguments {
    Strided q, k, v;
    uint4* out;
    float* lse;
    const Index *qo_indptr, *kv_indptr, *kv_indices, *last_page_len;
    int* taken;  // tiles beyond each block's first; null if there can be none
    int requests, queries, listed, pages;
    int cleared, first_wave;  // for paged_few.cu: the queries of a block that clears, and the blocks that start at once
    float scale, lse_factor;
};

// A request's queries. Those before `first` see no key.
struct Span {
    int start, first, end, first_page, keys;
};

DEVICE int clamped(Index value, int low, int high) { return min(max(value, Index(low)), Index(high)); }

DEVICE Span span_of(const Arguments& given, int request) {
    if (request >= given.requests) return {};
    const auto offset = [&](int index) { return given.qo_indptr ? __ldg(given.qo_indptr + index) : Index(index); };
    const int start = clamped(offset(request), 0, given.queries);
    const int end = clamped(offset(request + 1), start, given.queries);
    const int first_page = clamped(__ldg(given.kv_indptr + request), 0, given.listed);
    int keys = (clamped(__ldg(given.kv_indptr + request + 1), first_page, given.listed) - first_page) * PAGE;
    if (given.last_page_len) keys = max(keys - PAGE + clamped(__ldg(given.last_page_len + request), 0, PAGE), 0);
    return {start, max(start, end - keys), end, first_page, keys};
}
