// The warp of forward_hopper.cu that chooses blocks of keys, and the ring of slots through which it hands them over.
//
// A strip is 64 queries of one head. A tile is STRIPS of them that share their keys: first the heads of a group, and
// then earlier queries. With MASKS there is a Summary, and with DROPS there are dropout's bits. See masks.py.
#pragma once
#include "../cuda/from_shared.cuh"
#include "../cuda/noted_ring.cuh"

constexpr int STRIP = 64, KEYS = 128, PRODUCERS = 128, CONSUMERS = 128 * STRIPS, ROOM = SIZE <= 64 ? 64 : 128;
constexpr int STRIP_PANEL = STRIP * 128, KEY_PANEL = KEYS * 128;  // bytes for 64 columns
constexpr int STRIP_BYTES = ROOM / 64 * STRIP_PANEL, SLOT = ROOM / 64 * KEY_PANEL;
constexpr int BARRIERS = 224 << 10, HELD = BARRIERS - 2 * STRIPS * STRIP_BYTES, SLOTS = HELD / SLOT;
constexpr int NOTES = BARRIERS + 16 * (SLOTS + 2), STRIP_NOTES = NOTES + 16 * SLOTS;
static_assert(STRIP_NOTES + 2 * STRIPS * 16 <= SHARED_BYTES);
enum Kind { EMPTY, PARTIAL, FULL };

// See forward_hopper.py.
struct Arguments {
    TensorMap q, k, v;
    uint4* out;
    float* log_sums;
    const unsigned char* kinds;
    const unsigned *bits, *keep;
    int mask_step;  // 0 if all samples share the mask, and else 1
    int heads, group, queries, keys, padded_queries, blocks;
    int reach;                // without a Summary, a query sees the keys before its own number plus this
    int planes, down, tiles;  // heads of keys over the whole batch, the tiles of each, and their product
    int section;              // so many planes have their keys in L2 together
    float factor, keep_scale;
};

// It comes with a slot of keys.
struct alignas(8) Note {
    int block;
    int kinds;  // two bits for each strip
};

struct alignas(16) Strip {
    int batch, head, first;  // a strip that does not exist lies beyond the last query
    int blocks;              // that its tile takes
};

// Each block takes a slot for its keys, and the next for its values.
using Ring = NotedRing<Note, SLOT, SLOTS, BARRIERS, NOTES>;

// The queries of a block's successive tiles lie by turns in two places, whose barriers follow those of the ring.
DEVICE Ring queries_of(int round) { return {SLOTS + round % 2, round / 2 % 2}; }

DEVICE Address held_rows(int round, int strip) {
    return shared_memory() + HELD + (round % 2 * STRIPS + strip) * STRIP_BYTES;
}

DEVICE Strip& strip_note(int round, int strip) {
    return reinterpret_cast<Strip*>(shared_bytes + STRIP_NOTES)[round % 2 * STRIPS + strip];
}

// Every other round of tiles is dealt backwards, which evens out work that falls from tile to tile.
DEVICE int tile_of(int round) { return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x); }

DEVICE int stop_of(const Arguments& given, int query) { return min(query + given.reach, given.keys); }

struct Producer {
    const Arguments& given;
    const int lane = threadIdx.x % 32;
    Ring ring;
    int batch, key_head;
    int last;  // the tile's strips count down from this one, among those of its plane

    // In each section the last queries come first, since under a causal mask they have the most work.
    DEVICE void take_tile(int number) {
        const int earlier = number / (given.section * given.down) * given.section;
        const int width = min(given.section, given.planes - earlier);
        const int within = number - earlier * given.down;
        const int plane = earlier + within % width, key_heads = given.heads / given.group;
        batch = plane / key_heads;
        key_head = plane % key_heads;
        last = (given.queries + STRIP - 1) / STRIP * given.group - 1 - within / width * STRIPS;
    }

    DEVICE int kind_of(int first, int block) const {
        if constexpr (MASKS) {
            const int row = (batch * given.mask_step * given.padded_queries + first) / STRIP;
            return __ldcg(given.kinds + size_t(row) * given.blocks + block);
        }
        return (block * KEYS < stop_of(given, first + STRIP - 1)) + ((block + 1) * KEYS <= stop_of(given, first));
    }

    DEVICE int kinds_of(int block) const {
        int kinds = 0;
        UNROLL for (int strip = 0; strip < STRIPS; ++strip)
            if (block < given.blocks && strip <= last)
                kinds |= kind_of((last - strip) / given.group * STRIP, block) << 2 * strip;
        return kinds;
    }

    DEVICE void fetch_queries(int round, int blocks) {
        const Ring held = queries_of(round);
        held.await_room();
        const int head = key_head * given.group + max(last - lane, 0) % given.group;
        const int first = lane <= last ? (last - lane) / given.group * STRIP : given.queries;
        if (lane < STRIPS) strip_note(round, lane) = {batch, head, first, blocks};
        __syncwarp();
        if (lane == 0) expect_bytes(held.full(), min(last + 1, STRIPS) * STRIP_BYTES);
        __syncwarp();
        if (lane < min(last + 1, STRIPS)) UNROLL for (int box = 0; box < ROOM / 64; ++box)
            load_box(held_rows(round, lane) + box * STRIP_PANEL, given.q, 64 * box, first, head, batch, held.full());
        __syncwarp();
    }

    DEVICE void fetch(const TensorMap& map, Note note) {
        const Ring slot = ring.take();
        slot.await_room();
        if (lane == 0) {
            slot.note() = note;
            expect_bytes(slot.full(), SLOT);
            UNROLL for (int box = 0; box < ROOM / 64; ++box)
                load_box(slot.rows() + box * KEY_PANEL, map, 64 * box, note.block * KEYS, key_head, batch, slot.full());
        }
        __syncwarp();
    }

    DEVICE void operator()() {
        _Pragma("unroll 1") for (int round = 0; tile_of(round) < given.tiles; ++round) {
            take_tile(tile_of(round));
            const int first_kinds = kinds_of(lane);
            int blocks = __popc(__ballot_sync(WARP, first_kinds));
            _Pragma("unroll 1") for (int start = 32; start < given.blocks; start += 32)
                blocks += __popc(__ballot_sync(WARP, kinds_of(start + lane)));
            fetch_queries(round, blocks);
            _Pragma("unroll 1") for (int start = 0; start < given.blocks; start += 32) {
                const int kinds = start ? kinds_of(start + lane) : first_kinds;
                _Pragma("unroll 1") for (unsigned seen = __ballot_sync(WARP, kinds); seen; seen &= seen - 1) {
                    const int at = __ffs(seen) - 1;
                    const Note note = {start + at, __shfl_sync(WARP, kinds, at)};
                    fetch(given.k, note);
                    fetch(given.v, note);
                }
            }
        }
        let_next_kernel_start();
    }
};
