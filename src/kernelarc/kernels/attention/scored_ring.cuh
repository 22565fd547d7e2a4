// What the producer of scored_hopper.cu tells its consumers, and the ring of slots through which it does.
#pragma once
#include "../cuda/from_registers.cuh"
#include "../cuda/noted_ring.cuh"

#define INFINITE __int_as_float(0x7f800000)

// A tile's rows are POSITIONS queries of each of PACKED heads, which share their keys and their mask.
constexpr int ROWS = 128, POSITIONS = ROWS / PACKED, PRODUCERS = 128, CONSUMERS = 256;
constexpr int KEY_ROOM = (KEY_SIZE + 63) / 64 * 64, VALUE_ROOM = VALUE_SIZE <= 64 ? 64 : VALUE_SIZE <= 128 ? 128 : 256;
// Wide heads leave no registers for the queries, which then stay in shared memory after the ring.
constexpr bool IS_WIDE = KEY_ROOM > 128 || VALUE_ROOM > 128;
constexpr int KEYS = IS_WIDE ? 64 : 128;
constexpr int PANEL = ROWS * 128, KEY_PANEL = KEYS * 128;  // bytes for 64 columns of queries, and of keys or values
constexpr int SLOT = 2 * PANEL, SLOTS = IS_WIDE ? 5 : 7, HELD_QUERIES = SLOTS * SLOT;
constexpr int BARRIERS = 7 * SLOT, VERDICT = BARRIERS + 16 * (SLOTS + 1), NOTES = VERDICT + 16;

// See scored_hopper.py.
struct Arguments {
    TensorMap q, k, v, mask;
    uint4* out;
    const float4* spans;
    const float* key_peaks;
    const float* sinks;
    float2* levels;  // see scored_guests.py
    int span_strides[3], mask_batches, mask_heads;
    int batches, heads, key_heads, queries, length;
    int section;  // so many heads, over the whole batch, have their keys in L2 together
    int band_first, band_last;
    float scale, cap, fill, hidden_row;
};

// It comes with a slot of queries, or one of keys.
struct alignas(16) Note {
    enum Kind { CLEAR = 0, MASKED = 1, CUT = 2, QUERIES = 4, END = 8 };  // a block may be both masked and cut
    int kind;
    int first;    // query, or key
    int head;     // the first of the tile, over the whole batch
    float limit;  // keys were skipped, which is right if no query's magnitudes add up to this
};

// A tile takes one slot for its queries, through which the tile before it is then stored. Each block takes one for its
// keys, one for its mask if it has one, and one for its values. Wide queries lie in a last slot, outside the ring.
using Ring = NotedRing<Note, SLOT, SLOTS, BARRIERS, NOTES>;

// The consumers' answer to a finite `limit`. A warp that exceeds it writes the number of the question.
DEVICE Address verdict_barrier() { return shared_memory() + VERDICT; }
DEVICE volatile int& last_excess() { return *reinterpret_cast<volatile int*>(shared_bytes + VERDICT + 8); }

// `head` counts over the whole batch. A guest's lies one batch further.
DEVICE size_t row_of(const Arguments& given, int head, int query) {
    return (size_t(head / given.heads) * given.queries + query) * given.heads + head % given.heads;
}

DEVICE Address unit_of(Address slot, int row, int unit) { return slot + unit / 8 * PANEL + swizzled(row, unit % 8); }

// A lane's row of the blocks for 16 columns, given that for the first 16. The compiler cannot keep eight such
// addresses in registers, as it would if each were a sum.
DEVICE Address in_slice(Address first, int slice) { return (first ^ slice % 4 * 32) + slice / 4 * PANEL; }
