// The warp of scored_hopper.cu that decides which blocks of keys a tile visits, and has the copy engine fetch them.
#pragma once
#include "scored_ring.cuh"

constexpr float UNDERFLOW = 128;  // so far under its row's peak, a score has a weight of zero
constexpr int TILE_COST = 2;      // blocks, in whose time a tile's queries are fetched and its results stored

DEVICE float largest_in_warp(float value) {
    UNROLL for (int other = 1; other < 32; other *= 2) value = fmaxf(value, __shfl_xor_sync(WARP, value, other));
    return value;
}

struct Producer {
    const Arguments& given;
    const int lane = threadIdx.x % 32;
    const int blocks = (given.length + KEYS - 1) / KEYS;
    Ring ring;
    int batch, head, key_head, position;
    int start, end;               // the tile's blocks
    int clear_first, clear_stop;  // the keys on which its mask is zero
    float limit;
    int questions = 0, tiles = 0;

    // In each section the last queries come first, since under a causal mask they have the most work.
    DEVICE bool take_tile(int number) {
        const int down = (given.queries + POSITIONS - 1) / POSITIONS;
        const int planes = given.batches * given.heads / PACKED;
        if (number >= planes * down) return false;
        const int earlier = number / (given.section * down) * given.section;
        const int width = min(given.section, planes - earlier);
        const int within = number - earlier * down;
        const int first_head = (earlier + within % width) * PACKED;
        position = (down - 1 - within / width) * POSITIONS;
        batch = first_head / given.heads;
        head = first_head % given.heads;
        key_head = head / (given.heads / given.key_heads);
        return true;
    }

    // Narrows the tile's keys to its queries' spans, and returns their least gap. See scored_spans.py.
    DEVICE float read_spans(int& first, int& stop) {
        const float4* spans = given.spans + size_t(batch) * given.span_strides[0];
        spans += size_t(head) * given.span_strides[1];
        int own_first = given.length, own_stop = 0, own_clear_first = 0, own_clear_stop = given.length;
        float gap = INFINITE;
        UNROLL for (int row = 0; row < POSITIONS; row += 32) {
            const int query = min(position + (row + lane) % POSITIONS, given.queries - 1);
            const float4 span = __ldcg(spans + query * given.span_strides[2]);
            own_first = min(own_first, int(span.x));
            own_stop = max(own_stop, int(span.y));
            own_clear_first = max(own_clear_first, int(span.x));
            own_clear_stop = min(own_clear_stop, span.z > 0 ? int(span.y) : 0);
            gap = fminf(gap, span.w == span.w ? span.w : 0);
        }
        first = __reduce_min_sync(WARP, own_first);
        stop = __reduce_max_sync(WARP, own_stop);
        clear_first = __reduce_max_sync(WARP, own_clear_first);
        clear_stop = __reduce_min_sync(WARP, own_clear_stop);
        return -largest_in_warp(-gap);
    }

    DEVICE float largest_key() const {
        if (!given.key_peaks) return INFINITE;
        const float* peaks = given.key_peaks + size_t(batch * given.key_heads + key_head) * blocks;
        float peak = 0;
        for (int block = lane; block < blocks; block += 32) peak = fmaxf(peak, __ldcg(peaks + block));
        return largest_in_warp(peak);
    }

    DEVICE void choose_blocks() {
        int first = max(position + given.band_first, 0);
        int stop = min(position + POSITIONS + given.band_last, given.length);
        clear_first = 0;
        clear_stop = MASK_ROWS ? 0 : given.length;
        const float gap = given.spans ? read_spans(first, stop) : INFINITE;
        // A tile that sees no key still takes a block, in which all its weights are zero.
        start = min(first / KEYS, blocks - 1);
        end = max((stop + KEYS - 1) / KEYS, start + 1);
        limit = INFINITE;
        if (gap == INFINITE || (CAP && gap > 3 * given.cap + UNDERFLOW) || end - start == blocks) return;
        limit = (gap - UNDERFLOW) / (3 * given.scale * largest_key());
        if (limit > 0) return;
        start = 0;
        end = blocks;
        limit = INFINITE;
    }

    // Each box has 64 columns. `corner` has the first column, the row, the head and the batch.
    template <int BOXES, int BOX_ROWS, int APART>
    DEVICE void fetch(Ring slot, const TensorMap& map, int4 corner, Note note = {}) {
        await(slot.empty(), slot.parity ^ 1);
        if (lane == 0) {
            slot.note() = note;
            expect_bytes(slot.full(), BOXES * BOX_ROWS * 128);
            UNROLL for (int box = 0; box < BOXES; ++box)
                load_box(slot.rows() + box * APART, map, corner.x + 64 * box, corner.y, corner.z, corner.w,
                         slot.full());
        }
        __syncwarp();
    }

    DEVICE void fetch_blocks(int from, int to) {
        _Pragma("unroll 1") for (int first = from * KEYS; first < to * KEYS; first += KEYS) {
            const int last = first + KEYS - 1;
            const bool is_masked = MASK_ROWS && (first < clear_first || min(last, given.length - 1) >= clear_stop);
            const bool is_cut = last >= given.length || first < position + POSITIONS - 1 + given.band_first ||
                                last > position + given.band_last;
            const int4 corner = {0, first, key_head, batch};
            const Note note = {is_masked * Note::MASKED | is_cut * Note::CUT, first};
            fetch<KEY_ROOM / 64, KEYS, KEY_PANEL>(ring.take(), given.k, corner, note);
            if (is_masked) {
                const int row = MASK_ROWS > 1 ? position : 0;
                const int4 own = {first, row, head % given.mask_heads, batch % given.mask_batches};
                fetch<KEYS / 64, MASK_ROWS, PANEL>(ring.take(), given.mask, own);
            }
            fetch<VALUE_ROOM / 64, KEYS, KEY_PANEL>(ring.take(), given.v, corner);
        }
    }

    DEVICE void tell(Note note) { fetch<0, 0, 0>(ring.take(), given.q, {}, note); }

    DEVICE bool was_limit_exceeded() {
        await(verdict_barrier(), questions++ % 2);
        return last_excess() == questions;
    }

    DEVICE void fetch_queries(int batches_further, float asked) {
        const Note note = {Note::QUERIES, position, (batch + batches_further) * given.heads + head, asked};
        if constexpr (IS_WIDE) tell(note);
        const Ring slot = IS_WIDE ? Ring{SLOTS, tiles++ % 2} : ring.take();
        fetch<KEY_ROOM / 64, ROWS, PANEL>(slot, given.q, {0, position, head, batch}, note);
    }

    // Chooses the blocks of the tile that is as far from the other end of the queries, and returns their number.
    DEVICE int turn_to_mirror() {
        position = (given.queries - 1) / POSITIONS * POSITIONS - position;
        choose_blocks();
        return end - start;
    }

    // Under a causal mask, the last tile would run for twice the mean. So of a tile and its mirror, the shorter first
    // takes the other's last blocks as a guest. Returns how many of its own this tile leaves to its mirror.
    DEVICE int balance() {
        const int other = turn_to_mirror();
        const int own = turn_to_mirror();
        const int excess = (own - other - TILE_COST) / 2;
        const int lack = (other - own - TILE_COST) / 2;
        if (lack > 0) {
            turn_to_mirror();
            fetch_queries(given.batches, INFINITE);
            fetch_blocks(end - lack, end);
            turn_to_mirror();
        }
        if (excess > 0) return excess;
        for (int row = lane; row < ROWS; row += 32) {
            const int guest = (batch + given.batches) * given.heads + head + row / POSITIONS;
            const int query = position + row % POSITIONS;
            if (query < given.queries) given.levels[row_of(given, guest, query)] = {};
        }
        return 0;
    }

    // Every other round of tiles is dealt backwards, which evens out work that falls from tile to tile.
    DEVICE void operator()() {
        const int backwards = gridDim.x - 1 - blockIdx.x;
        for (int round = 0; take_tile(round * gridDim.x + (round % 2 ? backwards : blockIdx.x)); ++round) {
            int handed = 0;
            if constexpr (BALANCES) handed = balance();
            else choose_blocks();
            fetch_queries(0, limit);
            fetch_blocks(start, end - handed);
            if (limit < INFINITE && was_limit_exceeded()) {
                fetch_blocks(0, start);
                fetch_blocks(end, blocks);
            }
        }
        tell({Note::END});
        let_next_kernel_start();
    }
};
