// What a launch tells the paged kernels. No offset or page number, however false, leads outside a tensor.
//
// paged_hopper.py defines the macros: TYPE, SIZE, KV_HEADS, GROUP, PAGE, SHARED_BYTES, and
//   INDEX    the type of offsets and pages
//   ROTARY   the further columns that queries and keys have in latent attention, or zero
//   ROWS     of a tile, and also the keys of a block
//   CAUSAL   whether a query sees only keys up to its own. Without it, which needs tiles, it sees all its request's
//   LISTED   whether there is a list of pages. Without it they are in order
//   SPLITS   whether a tile's keys may be divided among blocks
#pragma once
#include "../cuda/warps.cuh"

constexpr int HEADS = KV_HEADS * GROUP, UNITS = SIZE / 8;  // a unit is 16 bytes
constexpr float LOWEST = -3e38f;  // a peak to start from, which a score of -inf can be taken from
constexpr unsigned MISSING = -1;  // the offset of a row that reads as zeros
#define NOT_A_NUMBER __int_as_float(0x7fffffff)

using Integer = INDEX;

struct Strided {
    const uint4* start;
    unsigned strides[4];  // in units

    DEVICE unsigned of_query(int query, int head) const { return query * strides[0] + head * strides[1]; }
    DEVICE unsigned of_key(unsigned page, int key, int kv_head) const {
        return page * strides[0] + key % PAGE * strides[1] + kv_head * strides[2];
    }
};

struct Part;

struct Arguments {
    Strided q, k, v, q_rotary, k_rotary;
    uint4* out;
    float* lse;
    const Integer *qo_indptr, *kv_indptr, *kv_indices, *last_page_len;  // all but the second may be null
    int* taken;  // tiles beyond each block's first; null if they are dealt in turn
    Part* parts;  // [slots], zeroed. This and the next two are for SPLITS
    uint4* partial_out;  // [slots, ROWS, UNITS]
    float* partial_lse;  // [slots, ROWS], in base 2
    int requests, queries, listed, pages;
    int slots;  // the most tiles, or parts of them, that there can be
    int cleared, first_wave;  // with few keys: the queries of a block that clears, and the blocks that start at once
    float scale, lse_factor;
};

// A request's queries. Those before `first` see no key.
struct Span {
    int start, first, end, first_page, keys;

    DEVICE int hidden_from(int query) const { return CAUSAL ? end - 1 - query : 0; }  // of its last keys
};

DEVICE int clamped(Integer value, int low, int high) { return min(max(value, Integer(low)), Integer(high)); }

DEVICE Integer listed_page(const Arguments& given, int index) {
    return LISTED ? __ldg(given.kv_indices + index) : index;
}

// As in PyTorch, a negative page number counts from the end. Page 0 is read in place of one that does not exist.
DEVICE Integer counted(const Arguments& given, Integer listed) { return listed < 0 ? listed + given.pages : listed; }
DEVICE bool is_page(const Arguments& given, Integer listed) {
    const Integer page = counted(given, listed);
    return 0 <= page && page < given.pages;
}
DEVICE int page_at(const Arguments& given, Integer listed) {
    return is_page(given, listed) ? counted(given, listed) : 0;
}

DEVICE Span span_of(const Arguments& given, int request) {
    if (request >= given.requests) return {};
    const auto query_offset = [&](int index) { return given.qo_indptr ? __ldg(given.qo_indptr + index) : index; };
    const int start = clamped(query_offset(request), 0, given.queries);
    const int end = clamped(query_offset(request + 1), start, given.queries);
    const int first_page = clamped(__ldg(given.kv_indptr + request), 0, given.listed);
    int keys = (clamped(__ldg(given.kv_indptr + request + 1), first_page, given.listed) - first_page) * PAGE;
    if (given.last_page_len) keys = max(keys - PAGE + clamped(__ldg(given.last_page_len + request), 0, PAGE), 0);
    return {start, CAUSAL || !keys ? max(start, end - keys) : start, end, first_page, keys};
}
