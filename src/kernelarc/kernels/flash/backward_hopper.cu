// Attention's backward pass for Hopper, which computes the weights again from the rows' saved sums.
//
// A job keeps 128 keys and passes along the queries that see them, 64 in each step. A block takes job after job:
//   - one warp has the operands copied;
//   - two warpgroups, with 64 keys each, compute the weights and the scores' gradient, and sum the keys' and the
//     values' gradients in registers;
//   - one warpgroup multiplies the scores' gradient by the keys, and adds that to the queries' sums in memory.
// The first two warpgroups thus never wait for each other, and one's exponentials overlap the other's products.
// No block waits for another.
#include "backward_hopper_producer.cuh"

constexpr bool HOLDS_OPERANDS = PANELS == 1 && HOLDS;  // in registers, which spares shared memory's bandwidth
constexpr bool ADDS_VALUES_EARLY = PANELS == 1 && !DROPS && EARLY;
constexpr bool OVERLAPS_STEPS = PANELS == 1 ? CARRIES : CARRIES == 2;
constexpr int AHEAD = PANELS == 1 ? 4 : 1 + 2 * RICH, LATER = PANELS == 2 ? 1 + 2 * RICH : HOLDS_OPERANDS && ADDS_VALUES_EARLY && HELPED ? 2 : 4;

template <int COUNT> DEVICE void add_tile(float* tile, const float (&sums)[COUNT]) {
    float* own = settled(tile + place_of_sums(threadIdx.x / 32 % 4, 0, threadIdx.x % 32));
    UNROLL for (int unit = 0; unit < COUNT / 4; ++unit)
        add_global(own + unit / 8 * PANEL_SUMS + place_of_sums(0, unit % 8, 0), sums + 4 * unit);
}

DEVICE void add_to_queries(float* panel, float (&sums)[32]) {
    if (SKIPS && sums[0] != 1234.5f) return;
    if constexpr (BULK) {
        const int warp = uniform(threadIdx.x / 32 % (HELPED ? 4 : 8));
        const Address own = shared_memory() + OUTGOING + 4 * place_of_sums(warp, 0, 0);
        await_stored_bytes();
        __syncwarp();
        UNROLL for (int unit = 0; unit < 8; ++unit)
            store_shared(own + 4 * place_of_sums(0, unit, threadIdx.x % 32), sums + 4 * unit);
        show_to_engines();
        __syncwarp();
        if (is_elected()) add_bytes(panel + place_of_sums(warp % 4, 0, 0), own, PANEL_SUMS);
    } else {
        add_tile(panel, sums);
    }
}

// A tile is [keys, queries] here. A thread has 32 elements of it: for each 8 queries, two queries of two keys.
struct KeyWarpgroup {
    const Arguments& given;
    const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    JobSlot slot = {};
    unsigned step = 0;
    Pair keys[SLICES][4], values[SLICES][4];
    float of_keys[32 * PANELS], of_values[32 * PANELS];

    DEVICE int own_key() const { return 16 * warp + lane / 4; }  // the other is 8 further

    // The row that this lane names when its warp moves 16 columns of its keys.
    DEVICE Address slice_at(Address rows, int slice) const {
        return rows + (swizzled(16 * warp + lane % 16, lane / 16) ^ 32 * slice);
    }

    DEVICE void queue_tile(float (&sums)[32], Pair (&held)[SLICES][4], Address kept, Address right) const {
        if constexpr (HOLDS_OPERANDS) queue_product<false, STEP_PANEL>(sums, held, right, false);
        else queue_shared_product<false, SLICES, KEPT_PANEL, STEP_PANEL>(sums, kept + warp / 4 * 64 * 128, right);
    }

    // The bits of four elements, from the `unit`th 8 queries.
    DEVICE void read_bits(bool (&bits)[4], int tile, int unit) const {
        const uint2 words = at<uint2>(tile + warp / 2 * 4 * STEP + 32 * unit + lane % 4 * 8);
        UNROLL for (int i = 0; i < 4; ++i) bits[i] = (i % 2 ? words.y : words.x) & (i / 2 ? 256 : 1) << own_key() % 32;
    }

    DEVICE void hide(float (&scores)[32], Stage stage, int first_query) const {
        if constexpr (MASKED) {
            UNROLL for (int unit = 0; unit < 8; ++unit) {
                bool is_visible[4];
                read_bits(is_visible, stage.visible(), unit);
                UNROLL for (int i = 0; i < 4; ++i)
                    if (!is_visible[i]) scores[4 * unit + i] = MINUS_INFINITY;
            }
        } else {
            UNROLL for (int row = 0; row < 2; ++row) {
                const int key = slot.job().block * KEPT + own_key() + 8 * row;
                const int hidden = key >= given.keys ? STEP : given.is_causal ? key - first_query - lane % 4 * 2 : 0;
                UNROLL for (int i = 0; i < 16; ++i)
                    if (i / 2 * 8 + i % 2 < hidden) scores[i / 2 * 4 + 2 * row + i % 2] = MINUS_INFINITY;
            }
        }
    }

    // Four numbers for each of some slices of 16 queries.
    template <int FIRST, int END> DEVICE void read_statistic(float4 (&numbers)[4], int place) const {
        UNROLL for (int slice = FIRST; slice < END; ++slice)
            numbers[slice] = at<float4>(place + 64 * slice + lane % 4 * 16);
    }

    DEVICE static float of_element(const float4 (&numbers)[4], int element) {
        const float4 four = numbers[element / 8];
        return element % 8 < 4 ? (element % 2 ? four.y : four.x) : (element % 2 ? four.w : four.z);
    }

    // Turns a slice of the weights' gradient into the scores', and drops weights.
    DEVICE void differentiate(float* weights, float* gradients, const float4 (&deltas)[4], Stage stage, int slice) const {
        bool is_kept[4];
        UNROLL for (int i = 8 * slice; i < 8 * slice + 8; ++i) {
            const float delta = of_element(deltas, i);
            if constexpr (DROPS) {
                if (i % 4 == 0) read_bits(is_kept, stage.kept(), i / 4);
                gradients[i] = weights[i] * (is_kept[i % 4] ? gradients[i] * given.keep_scale - delta : -delta);
                weights[i] = is_kept[i % 4] ? weights[i] : 0;
            } else {
                gradients[i] = weights[i] * (gradients[i] - delta);
            }
        }
    }

    DEVICE static void round_slice(Pair (&pairs)[4], const float* numbers) {
        UNROLL for (int i = 0; i < 4; ++i) pairs[i] = rounded(numbers[2 * i], numbers[2 * i + 1]);
    }

    DEVICE bool owns_queries() const { return !HELPED && (PANELS == 2 || step % 2 == warp / 4); }

    // For the step before. `queue_more` gives the tensor cores so many products to do meanwhile.
    template <int MORE, class Work> DEVICE void add_queries(Work queue_more) const {
        const ScoreSlot scores = {step - 1};
        const int panel = PANELS == 2 ? warp / 4 : 0;
        float sums[32];
        scores.await_full();
        queue_shared_product<true, KEPT / 16>(sums, scores.rows(), slot.keys() + panel * KEPT_PANEL);
        queue_more();
        float* tile = given.sums + size_t(uniform(note_of(scores.count).tile)) * TILE_SUMS;
        await_products<MORE>();
        pin(sums);
        arrive_as_warp(scores.empty());
        add_to_queries(tile + panel * PANEL_SUMS, sums);
    }

    // Its last products still run when the next step starts.
    DEVICE void take_step(bool is_first) {
        const Stage stage = {step};
        const ScoreSlot shared_scores = {step};
        float weights[32], gradients[32];
        Pair for_values[4][4], for_keys[4][4];
        stage.await_full();
        if constexpr (TURNS == 2) sync_at(1 + warp / 4, 256);
        queue_tile(weights, keys, slot.keys(), stage.queries());
        const int first_query = note_of(step).first_query;
        if constexpr (OVERLAPS_STEPS) await_products<1>();
        queue_tile(gradients, values, slot.values(), stage.gradients());
        if (OVERLAPS_STEPS && !is_first) arrive_as_warp(Stage{step - 1}.empty());

        float4 levels[4], deltas[4];
        read_statistic<0, AHEAD>(levels, stage.statistics());
        if constexpr (TURNS == 1) sync_at(1 + warp / 4, 256);
        if constexpr (TURNS == 2) pass_by(2 - warp / 4, 256);
        await_products<1>();
        pin(weights);
        if (first_query >= 0) hide(weights, stage, first_query);
        read_statistic<AHEAD, 4>(levels, stage.statistics());
        UNROLL for (int i = 0; i < 32; ++i) weights[i] = power_of_two(weights[i] * given.binary_scale - of_element(levels, i));
        if constexpr (ADDS_VALUES_EARLY) {
            UNROLL for (int slice = 0; slice < 4; ++slice) round_slice(for_values[slice], weights + 8 * slice);
            queue_product<true, STEP_PANEL>(of_values, for_values, stage.gradients(), true);
        }

        pin(weights);
        if constexpr (TURNS == 1) pass_by(2 - warp / 4, 256);
        read_statistic<0, LATER>(deltas, stage.statistics() + 4 * STEP);
        shared_scores.await_empty();
        await_products<ADDS_VALUES_EARLY>();
        pin(gradients);
        read_statistic<LATER, 4>(deltas, stage.statistics() + 4 * STEP);
        UNROLL for (int slice = 0; slice < 4; ++slice) {
            differentiate(weights, gradients, deltas, stage, slice);
            if constexpr (!ADDS_VALUES_EARLY) round_slice(for_values[slice], weights + 8 * slice);
            round_slice(for_keys[slice], gradients + 8 * slice);
        }
        UNROLL for (int slice = 0; slice < 4; ++slice)
            store_blocks(slice_at(shared_scores.rows(), slice), for_keys[slice]);
        const auto queue_sums = [&] {
            if constexpr (!ADDS_VALUES_EARLY)
                queue_product<true, STEP_PANEL>(of_values, for_values, stage.gradients(), true);
            queue_product<true, STEP_PANEL>(of_keys, for_keys, stage.queries(), true);
            show_to_engines();
            arrive_as_warp(shared_scores.full());
        };
        if (!is_first && owns_queries()) add_queries<2 - ADDS_VALUES_EARLY>(queue_sums);
        else queue_sums();
        ++step;
        if constexpr (!OVERLAPS_STEPS) end_step();
    }

    DEVICE void end_step() const {
        await_products<0>();
        arrive_as_warp(Stage{step - 1}.empty());
    }

    // Neighbours trade pairs, so that each store fills whole sectors.
    DEVICE void store(unsigned short* out, const float (&sums)[32 * PANELS], float factor, Job job) const {
        UNROLL for (int row = 0; row < 2; ++row) {
            const int key = job.block * KEPT + own_key() + 8 * row;
            auto* start = out + ((size_t(job.batch) * given.keys + key) * given.key_heads + job.key_head) * SIZE;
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
            add_tile(given.sums + tile * TILE_SUMS, of_keys);
            add_tile(given.sums + (tile + given.all_key_tiles()) * TILE_SUMS, of_values);
        } else {
            store(given.of_keys, of_keys, given.scale, job);
            store(given.of_values, of_values, given.keep_scale, job);
        }
    }

    DEVICE void operator()() {
        if (TURNS && warp >= 4) pass_by(1, 256);
        for (;; ++slot.count) {
            slot.await_full();
            const int steps = uniform(slot.job().steps);
            if (TURNS && steps < 0 && warp < 4) sync_at(1, 256);
            if (steps < 0) return;
            UNROLL for (int i = 0; i < 32 * PANELS; ++i) of_keys[i] = of_values[i] = 0;
            if constexpr (HOLDS_OPERANDS) {
                UNROLL for (int slice = 0; slice < SLICES; ++slice) {
                    load_blocks(keys[slice], slice_at(slot.keys(), slice));
                    load_blocks(values[slice], slice_at(slot.values(), slice));
                }
            }
            pin(of_keys), pin(of_values);
            if (steps) {
                _Pragma("unroll 1") for (int taken = 0; taken < steps; ++taken) take_step(taken == 0);
                if constexpr (OVERLAPS_STEPS) end_step();
                if (owns_queries()) add_queries<0>([] {});
            }
            pin(of_keys), pin(of_values);
            end_job();
        }
    }
};

DEVICE void sum_for_queries(const Arguments& given) {
    ScoreSlot scores = {};
    for (JobSlot slot = {};; ++slot.count) {
        slot.await_full();
        const int steps = uniform(slot.job().steps);
        if (steps < 0) break;
        _Pragma("unroll 1") for (int taken = 0; taken < steps; ++taken, ++scores.count) {
            scores.await_full();
            float* tile = given.sums + size_t(uniform(note_of(scores.count).tile)) * TILE_SUMS;
            _Pragma("unroll 1") for (int panel = 0; panel < PANELS; ++panel) {
                float sums[32];
                queue_shared_product<true, KEPT / 16>(sums, scores.rows(), slot.keys() + panel * KEPT_PANEL);
                await_products<0>();
                pin(sums);
                if (panel == PANELS - 1) arrive_as_warp(scores.empty());
                add_to_queries(tile + panel * PANEL_SUMS, sums);
            }
        }
        arrive_as_warp(slot.empty());
    }
    await_stored_bytes();
}

extern "C" __global__ __launch_bounds__(HELPED ? 512 : 384, 1) void backward(const __grid_constant__ Arguments given) {
    if (threadIdx.x == 0) {
        JobSlot::init(1, HELPED ? 12 : 8);
        Stage::init(1, 8);
        ScoreSlot::init(8, HELPED ? 4 : 4 * PANELS);
    }
    __syncthreads();
    await_previous_kernel();
    let_next_kernel_start();
    const int warp = uniform(threadIdx.x / 32);
    if (warp < 8) {
        take_registers<HELPED ? 208 : 232 + 8 * RICH>();
        KeyWarpgroup{given}();
        await_stored_bytes();
    } else if (HELPED && warp < 12) {
        give_registers<64>();
        sum_for_queries(given);
    } else {
        give_registers<HELPED ? 32 : 40 - 16 * RICH>();
        if (warp % 4 == 0) Producer{given}();
    }
}
