// The warp of backward_hopper.cu that takes jobs, finds their tiles that are not empty, and has those copied.
#pragma once
#include "backward_hopper_memory.cuh"

struct Producer {
    const MappedArguments& maps;
    const Arguments& given = maps.rest;
    const int lane = threadIdx.x % 32;
    JobSlot slot = {};
    Stage stage = {};
    int batch, first_head, block;

    // Early keys are seen by most queries, so their jobs come first. They do so within a section, whose queries and
    // sums then stay in L2.
    DEVICE void take(unsigned ticket, unsigned runs) {
        const unsigned first_run = ticket / (given.section * given.key_blocks()) * given.section;
        const unsigned width = min(unsigned(given.section), runs - first_run);
        const unsigned within = ticket - first_run * given.key_blocks();
        const unsigned matrix = (first_run + within % width) * given.job_heads;
        block = within / width;
        batch = matrix / given.heads;
        first_head = matrix % given.heads;
    }

    DEVICE int padded_query_tiles() const { return (given.query_tiles() + 1) / 2 * 2; }
    DEVICE int mask_index() const { return given.mask_batch > 1 ? batch : 0; }

    DEVICE int kind_of(int tile) const {
        if (tile < 0) return EMPTY;
        if constexpr (MASKS)
            return given.kinds[size_t(mask_index() * padded_query_tiles() + tile) * given.key_blocks() + block];
        if (given.is_causal && tile < 2 * block + 2) return tile < 2 * block ? EMPTY : PARTIAL;
        return (block + 1) * KEPT > given.keys ? PARTIAL : FULL;
    }

    DEVICE void start_job() {
        int tiles = 0;
        _Pragma("unroll 1") for (int last = given.query_tiles() - 1; last >= 0; last -= 32)
            tiles += __popc(__ballot_sync(WARP, kind_of(last - lane) != EMPTY));
        const int key_head = unsigned(first_head * given.key_heads) / given.heads;
        slot.await_empty();
        if (is_elected()) {
            slot.job() = {tiles * given.job_heads, batch, key_head, block};
            expect_bytes(slot.full(), tiles ? 2 * KEPT_BYTES : 0);
            if (tiles) {
                fetch<KEPT>(slot.keys(), maps.key, block, key_head, slot.full());
                fetch<KEPT>(slot.values(), maps.value, block, key_head, slot.full());
            }
        }
        __syncwarp();
        ++slot.count;
    }

    template <int ROWS> DEVICE void fetch(Address to, const TensorMap& map, int tile, int head, Address barrier) const {
        UNROLL for (int panel = 0; panel < PANELS; ++panel)
            load_box(to + panel * ROWS * 128, map, 64 * panel, tile * ROWS, head, batch, barrier);
    }

    DEVICE void fetch_bits(int to, const unsigned* bits, int matrix, int tile) const {
        const int pitch = padded_query_tiles() * STEP;
        bits += size_t(matrix * given.key_blocks() + block) * (KEPT / 32) * pitch + tile * STEP;
        _Pragma("unroll 1") for (int word = 0; word < KEPT / 32; ++word, bits += pitch)
            load_bytes(shared_memory() + to + word * 4 * STEP, bits, 4 * STEP, stage.full());
    }

    DEVICE void start_step(int tile, int head, bool is_partial) {
        const int matrix = batch * given.heads + head, number = matrix * given.query_tiles() + tile;
        const bool has_bits = MASKS && is_partial;
        stage.await_empty();
        if (is_elected()) {
            note_of(stage.count) = {number, is_partial ? tile * STEP : -1};
            expect_bytes(stage.full(), 2 * STEP_BYTES + sizeof(Statistics) + (has_bits + DROPS) * BITS_BYTES);
            fetch<STEP>(stage.queries(), maps.query, tile, head, stage.full());
            fetch<STEP>(stage.gradients(), maps.gradient, tile, head, stage.full());
            load_bytes(shared_memory() + stage.levels(), given.statistics + number, sizeof(Statistics), stage.full());
            if (has_bits) fetch_bits(stage.visible(), given.visible, mask_index(), tile);
            if constexpr (DROPS) fetch_bits(stage.kept(), given.kept, matrix, tile);
        }
        __syncwarp();
        ++stage.count;
    }

    // From the last query, so that jobs which start together read the same tiles together.
    DEVICE void start_steps() {
        _Pragma("unroll 1") for (int last = given.query_tiles() - 1; last >= 0; last -= 32) {
            const int kind = kind_of(last - lane);
            const unsigned partial = __ballot_sync(WARP, kind == PARTIAL);
            _Pragma("unroll 1") for (unsigned left = __ballot_sync(WARP, kind != EMPTY); left; left &= left - 1) {
                const int back = __ffs(left) - 1;
                _Pragma("unroll 1") for (int head = first_head; head < first_head + given.job_heads; ++head)
                    start_step(last - back, head, partial >> back & 1);
            }
        }
    }

    DEVICE void operator()() {
        const unsigned runs = unsigned(given.batch * given.heads) / given.job_heads;
        for (unsigned ticket = blockIdx.x; ticket < runs * given.key_blocks();) {
            take(ticket, runs);
            start_job();
            start_steps();
            ticket = gridDim.x + __shfl_sync(WARP, lane == 0 ? atomicAdd(given.tickets, 1) : 0, 0);
        }
        slot.await_empty();
        if (is_elected()) {
            slot.job().steps = -1;
            arrive(slot.full());
        }
    }
};
