// Attention's backward pass for Hopper, which computes the weights again from the rows' saved sums.
//
// A job keeps 128 keys and passes along the queries that see them, 64 in each step. A block takes job after job, and
// never waits for another block. One warp has the operands copied. Two warpgroups, with 64 keys each, compute the
// weights and the scores' gradient, and sum the keys' and the values' gradients in registers. They need not keep in
// step, so one's exponentials overlap the other's products.
//
// The queries' gradient needs the scores' gradient of both, and is added to FP32 sums in memory. With heads of up to
// 64, a third warpgroup does that. Wider heads leave it no registers, so each of the two takes a panel, one step late.
#include "backward_hopper_elements.cuh"
#include "backward_hopper_producer.cuh"

// Adds one panel of a step's part to the queries' sums. `queue_more` gives the tensor cores MORE to do meanwhile.
template <int MORE, class Work>
DEVICE void add_to_queries(const Arguments& given, JobSlot slot, ScoreSlot scores, int warp, Work queue_more) {
    const int panel = warp / 4;
    float sums[32];
    scores.await_full();
    queue_shared_product<true, KEPT / 16>(sums, scores.rows(), slot.keys() + panel * KEPT_PANEL);
    queue_more();
    float* tile = given.sums + size_t(uniform(note_of(scores.count).tile)) * TILE_SUMS;
    await_products<MORE>();
    pin(sums);
    arrive_as_warp(scores.empty());

    const Address own = shared_memory() + OUTGOING + 4 * place_of_sums(warp, 0, 0);
    await_stored_bytes();
    __syncwarp();
    UNROLL for (int unit = 0; unit < 8; ++unit)
        store_shared(own + 4 * place_of_sums(0, unit, threadIdx.x % 32), sums + 4 * unit);
    show_to_engines();
    __syncwarp();
    if (is_elected()) add_bytes(tile + place_of_sums(warp, 0, 0), own, 4 * place_of_sums(1, 0, 0));
}

DEVICE void sum_for_queries(const Arguments& given, int warp) {
    ScoreSlot scores = {};
    for (JobSlot slot = {};; ++slot.count) {
        slot.await_full();
        const int steps = uniform(slot.job().steps);
        if (steps < 0) return;
        _Pragma("unroll 1") for (int taken = 0; taken < steps; ++taken, ++scores.count)
            add_to_queries<0>(given, slot, scores, warp, [] {});
        arrive_as_warp(slot.empty());
    }
}

// Narrow heads leave registers for the keys and values themselves, which spares shared memory's bandwidth, and for
// starting a step while the last products of the one before still run.
struct Consumer : Elements {
    JobSlot slot = {};
    unsigned step = 0;
    Pair keys[SLICES][4], values[SLICES][4];
    float of_keys[32 * PANELS], of_values[32 * PANELS];

    // The row that this lane names when its warp moves 16 columns of its keys.
    DEVICE Address slice_at(Address rows, int slice) const {
        return rows + (swizzled(16 * warp + lane % 16, lane / 16) ^ 32 * slice);
    }

    DEVICE void queue_tile(float (&sums)[32], Pair (&held)[SLICES][4], Address kept, Address right) const {
        if constexpr (IS_NARROW) queue_product<false, STEP_PANEL>(sums, held, right, false);
        else queue_shared_product<false, SLICES, KEPT_PANEL, STEP_PANEL>(sums, kept + warp / 4 * 64 * 128, right);
    }

    DEVICE void release_last_stage() const { arrive_as_warp(Stage{step - 1}.empty()); }

    DEVICE void take_step(bool is_first) {
        constexpr int AHEAD = IS_NARROW ? 4 : 3;  // slices of a statistic for which there are registers during a wait
        const Stage stage = {step};
        const ScoreSlot of_scores = {step};
        float weights[32], of_weights[32];
        stage.await_full();
        queue_tile(weights, keys, slot.keys(), stage.queries());
        const int first_query = note_of(step).first_query;
        if constexpr (IS_NARROW) await_products<1>();
        queue_tile(of_weights, values, slot.values(), stage.gradients());
        if (IS_NARROW && !is_first) release_last_stage();

        Statistic levels, deltas;
        levels.read<0, AHEAD>(stage.levels());
        await_products<1>();
        pin(weights);
        if (first_query >= 0) hide(weights, stage, first_query, slot.job().block);
        levels.read<AHEAD, 4>(stage.levels());
        weigh(weights, levels);
        pin(weights);

        Pair for_values[4][4], for_keys[4][4];
        deltas.read<0, AHEAD>(stage.deltas());
        of_scores.await_empty();
        await_products<0>();
        pin(of_weights);
        deltas.read<AHEAD, 4>(stage.deltas());
        differentiate(for_values, for_keys, weights, of_weights, deltas, stage);
        UNROLL for (int slice = 0; slice < 4; ++slice) store_blocks(slice_at(of_scores.rows(), slice), for_keys[slice]);

        const auto queue_sums = [&] {
            queue_product<true, STEP_PANEL>(of_values, for_values, stage.gradients(), true);
            queue_product<true, STEP_PANEL>(of_keys, for_keys, stage.queries(), true);
            show_to_engines();
            arrive_as_warp(of_scores.full());
        };
        if (IS_NARROW || is_first) queue_sums();
        else add_to_queries<2>(given, slot, {step - 1}, warp, queue_sums);
        ++step;
        if constexpr (!IS_NARROW) {
            await_products<0>();
            release_last_stage();
        }
    }

    DEVICE void take_steps(int steps) {
        if constexpr (IS_NARROW) {
            UNROLL for (int slice = 0; slice < SLICES; ++slice) {
                load_blocks(keys[slice], slice_at(slot.keys(), slice));
                load_blocks(values[slice], slice_at(slot.values(), slice));
            }
        }
        _Pragma("unroll 1") for (int taken = 0; taken < steps; ++taken) take_step(taken == 0);
        if constexpr (IS_NARROW) {
            await_products<0>();
            release_last_stage();
        } else {
            add_to_queries<0>(given, slot, {step - 1}, warp, [] {});
        }
    }

    DEVICE void add(size_t tile, const float (&sums)[32 * PANELS]) const {
        float* own = settled(given.sums + tile * TILE_SUMS + place_of_sums(warp % 4, 0, lane));
        UNROLL for (int unit = 0; unit < 8 * PANELS; ++unit)
            add_global(own + place_of_sums(unit / 8 * 4, unit % 8, 0), sums + 4 * unit);
    }

    // Neighbours trade pairs, so that each store fills whole sectors.
    DEVICE void store(const Heads& out, const float (&sums)[32 * PANELS], float factor, Job job) const {
        UNROLL for (int row = 0; row < 2; ++row) {
            const int key = job.block * KEPT + own_key() + 8 * row;
            unsigned short* start = out.row(job.batch, job.key_head, key);
            UNROLL for (int slice = 0; slice < SLICES; ++slice) {
                const float* own = sums + 8 * slice + 2 * row;
                const Pair first = rounded(own[0] * factor, own[1] * factor);
                const Pair second = rounded(own[4] * factor, own[5] * factor);
                const Pair traded = __shfl_xor_sync(WARP, lane % 2 ? first : second, 1);
                const int column = 16 * slice + lane % 2 * 8 + lane / 2 % 2 * 4;
                if (key < given.keys && column < SIZE)
                    *reinterpret_cast<uint2*>(start + column) = lane % 2 ? uint2{traded, second} : uint2{first, traded};
            }
        }
    }

    DEVICE void end_job() {
        const Job job = slot.job();
        arrive_as_warp(slot.empty());
        if constexpr (SPLITS) {
            const int block = (job.batch * given.key_heads + job.key_head) * given.key_blocks() + job.block;
            const size_t tile = given.all_query_tiles() + 2 * block + warp / 4;
            add(tile, of_keys);
            add(tile + given.all_key_tiles(), of_values);
        } else {
            store(given.of_keys, of_keys, given.scale, job);
            store(given.of_values, of_values, given.keep_scale, job);
        }
    }

    DEVICE void operator()() {
        for (;; ++slot.count) {
            slot.await_full();
            const int steps = uniform(slot.job().steps);
            if (steps < 0) return;
            UNROLL for (int i = 0; i < 32 * PANELS; ++i) of_keys[i] = of_values[i] = 0;
            pin(of_keys), pin(of_values);
            if (steps) take_steps(steps);
            pin(of_keys), pin(of_values);
            end_job();
        }
    }
};

constexpr int WARPS = IS_NARROW ? 12 : 8;  // that multiply

extern "C" __global__ __launch_bounds__(32 * WARPS + 128, 1)
void backward(const __grid_constant__ MappedArguments given) {
    if (threadIdx.x == 0) {
        JobSlot::init(1, WARPS);
        Stage::init(1, 8);
        ScoreSlot::init(8, 4 * PANELS);
    }
    __syncthreads();
    await_previous_kernel();
    let_next_kernel_start();
    const int warp = uniform(threadIdx.x / 32);
    if (warp < 8) {
        take_registers<IS_NARROW ? 208 : 240>();
        Consumer{given.rest}();
    } else if (warp < WARPS) {
        give_registers<64>();
        sum_for_queries(given.rest, warp - 8);
    } else {
        give_registers<IS_NARROW ? 32 : 24>();
        if (warp == WARPS) Producer{given}();
    }
    await_stored_bytes();
}
