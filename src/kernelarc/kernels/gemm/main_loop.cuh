// The warpgroups' loop over 16-bit tiles. The includer defines an `Epilogue`, as epilogue.cuh does.
//
// It gets EXCHANGES calls during each tile's products. With HAS_EXTRA_TURN, a last turn without products stores what is
// still held: a second copy of an activation's long code would miss the cache.
#pragma once
#include "chunks.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

// Each block leaves the chunks that it does not own in its idle ring, and adds up the rest in a fixed order.
DEVICE void join_splits(Sums& sums, Seat seat) {
    const auto for_each_four = [&](bool owned, auto work) {
        UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) if (owns(seat, chunk) == owned)
            UNROLL for (int half = 0; half < HALVES; ++half) UNROLL for (int unit = 0; unit < UNITS; ++unit) {
                const int slab = slab_of(chunk), sum = sum_of(chunk, half, unit);
                const Address place = shared_memory() + 4 * ((slab * BLOCK_N / 2 + sum) * CONSUMERS + 4 * threadIdx.x);
                if (has_unit(chunk, unit)) work(&sums[slab][sum], place);
            }
    };
    sync_threads(CONSUMERS);
    for_each_four(false, [](float* four, Address place) { store_shared(place, four); });
    cluster_publish();
    cluster_wait();
    for_each_four(true, [&](float* four, Address place) {
        UNROLL for (int other = 1; other < SPLIT_K; ++other) {
            const float4 theirs = load_from((seat.rank + other * SHARERS) % CLUSTER, place);
            four[0] += theirs.x, four[1] += theirs.y, four[2] += theirs.z, four[3] += theirs.w;
        }
    });
    cluster_publish();
}

DEVICE void clear(Sums& sums) {
    UNROLL for (auto& slab : sums) UNROLL for (float& sum : slab) sum = 0;
    pin(sums);
}

DEVICE void consume(const Arguments& given, Seat seat, int first_slab) {
    constexpr bool HAS_EXTRA_TURN = Epilogue::HAS_EXTRA_TURN;
    Epilogue epilogue(given, seat);
    Ring ring;
    const int clusters = gridDim.x / CLUSTER;
    // Within the loop, the compiler would compute each bound anew between two steps' products, which costs 1.4%.
    const int own_steps = seat.end_step(given.steps) - seat.first_step(given.steps);
    for (int turn = blockIdx.x / CLUSTER; HAS_EXTRA_TURN || turn < given.turns; turn += clusters) {
        const bool is_over = HAS_EXTRA_TURN && turn >= given.turns;
        const bool is_last = !HAS_EXTRA_TURN && (SPLIT_K > 1 || turn + clusters >= given.turns);
        const int steps = is_over ? 0 : own_steps;
        Sums sums;
        // With no step to set them, the last tile's sums would keep their registers, and its epilogue would spill.
        if constexpr (HAS_EXTRA_TURN) clear(sums);
        Address in_use;
        int step = 0;
        // One step's products are queued before the last one's are awaited, so the tensor cores never run dry.
        const auto multiply_until = [&](int end) {
            _Pragma("unroll 1") for (; step < end; ++step, ring.advance()) {
                await(ring.full(), ring.parity);
                begin_products();
                UNROLL for (int slice = 0; slice < BLOCK_K / 16; ++slice)
                    UNROLL for (int slab = 0; slab < SLABS; ++slab)
                        UNROLL for (int column = 0; column < BLOCK_N; column += MMA_N)
                            multiply(sums[slab] + column / 2,
                                     describe<A_TRANSPOSED>(ring.a() + (first_slab + slab) * 64 * ROW_BYTES, slice),
                                     describe<B_TRANSPOSED>(ring.b() + column * ROW_BYTES, slice), step + slice);
                commit_products();
                await_products<1>();
                if (step > 0) release(seat, in_use);
                in_use = ring.empty();
            }
        };
        epilogue.begin(is_over ? Tile{given.m} : locate(given, seat, turn));
        UNROLL for (int chunk = 0; chunk < Epilogue::EXCHANGES; ++chunk) {
            multiply_until(!is_over + Epilogue::steps_before(chunk, steps));
            epilogue.exchange(chunk);
        }
        multiply_until(steps);
        await_products<0>();
        pin(sums);
        if (is_over) return;
        release(seat, in_use);
        if constexpr (SPLIT_K > 1) join_splits(sums, seat);  // such a grid has one tile for each cluster
        epilogue.end(sums, is_last);
    }
    if constexpr (SPLIT_K > 1) cluster_wait();  // until the others have read this block's sums
}
