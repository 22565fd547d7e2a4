// What the GEMM kernels share. One thread has the copy engine fill a ring of stages in shared memory, and warpgroups
// multiply out of it. Blocks of a cluster that need the same operand each fetch a share of it for all.
#pragma once
#include "shape.cuh"

constexpr int A_BYTES = BLOCK_M * ROW_BYTES, STAGE_BYTES = A_BYTES + BLOCK_N * ROW_BYTES;
constexpr int BARRIERS = STAGES * STAGE_BYTES;

struct Ring {
    int stage = 0, parity = 0;

    DEVICE Address a() const { return shared_memory() + stage * STAGE_BYTES; }
    DEVICE Address b() const { return a() + A_BYTES; }
    DEVICE Address full() const { return shared_memory() + BARRIERS + 16 * stage; }
    DEVICE Address empty() const { return full() + 8; }

    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// This block's share of fetching ROWS rows of an operand that has `size`. `SHARED_BY` blocks take its boxes in turn.
template <int ROWS, int BOX, int SHARED_BY, bool TRANSPOSED> struct Fetch {
    const Operand& operand;
    int size, row, turn;  // a negative turn takes every box, for this block alone
    unsigned short receivers;
    unsigned long long policy;

    // Rows outside the matrix are not fetched. Whatever lies in their place reaches no sum that is stored.
    DEVICE int bytes() const {
        return max(0, min(ROWS, TRANSPOSED ? (size - row + 63) / 64 * 64 : size - row)) * ROW_BYTES;
    }

    DEVICE void operator()(Address to, int step, Address barrier, int first_turn = 0) const {
        UNROLL for (int box = 0; box < ROWS / BOX; ++box) {
            const int first = row + box * BOX, k = step * BLOCK_K;
            if (first < size && (SHARED_BY == 1 || turn < 0 || turn == (first_turn + box) % SHARED_BY))
                load_box<(SHARED_BY > 1)>(to + box * BOX * ROW_BYTES,
                                          first + BOX <= size ? operand.whole : operand.edge,
                                          TRANSPOSED ? first : k, TRANSPOSED ? k : first, barrier, receivers, policy);
        }
    }
};

// Where a step of the whole sum lies in one term: at its start or its end, if outside.
DEVICE int within(const Arguments& given, int term, int step) {
#if SUMMED > 1
    step = min(max(step, given.starts[term]), given.starts[term + 1]) - given.starts[term];
#endif
    return step;
}

DEVICE void produce(const Arguments& given, Seat seat) {
    unsigned short same_row = 0;
    UNROLL for (int across = 0; across < CLUSTER_N; ++across)
        same_row |= 1 << (seat.rank + (across - seat.across) * CLUSTER_M);
    const unsigned short same_column = ((1 << CLUSTER_M) - 1) << (seat.rank - seat.down), alone = 1 << seat.rank;
    Ring ring;
    bool is_first = true;
    for_each_tile(given, seat, [&](Tile tile, bool is_last) {
        const auto a_policy = cache_policy(given.is_a_streamed);
        // The next band starts on the columns with which this one ends.
        const auto b_policy = cache_policy(given.is_b_streamed && (is_last || !tile.ends_band));
        UNROLL for (int term = 0; term < SUMMED; ++term) {
            const Fetch<BLOCK_M, A_BOX, CLUSTER_N, A_TRANSPOSED> a =
                {given.terms[term].a, given.m, tile.row, seat.across, same_row, a_policy};
            const auto b = [&](int half) {
                return Fetch<OUT_N, B_BOX, CLUSTER_M, B_TRANSPOSED>{
                    given.terms[term].b[tile.part + half], given.parts[tile.part].n, tile.column,
                    tile.is_left_over ? -1 : seat.down, tile.is_left_over ? alone : same_column, b_policy};
            };
            const int bytes = a.bytes() + HALVES * b(0).bytes();
            if (is_first) cluster_wait(), is_first = false;  // for the barriers, as late as can be
            int step = within(given, term, seat.first_step(given.steps));
            _Pragma("unroll 1") for (; step < within(given, term, seat.end_step(given.steps)); ++step) {
                await(ring.empty(), ring.parity ^ 1);
                if (is_elected()) {
                    expect_bytes(ring.full(), bytes);
                    UNROLL for (int half = 0; half < HALVES; ++half)
                        b(half)(ring.b() + half * OUT_N * ROW_BYTES, step, ring.full(), half * OUT_N / B_BOX);
                    a(ring.a(), step, ring.full());
                }
                ring.advance();
            }
        }
    });
    let_next_kernel_start();  // no sooner, or a profile would count this kernel's time as the next one's too
    // A block may not exit while another can still arrive at its barriers.
    for (int stage = 0; SHARERS > 1 && stage < STAGES; ++stage, ring.advance()) await(ring.empty(), ring.parity ^ 1);
}

// A warp has finished with a stage. Every block that writes into it must know.
DEVICE void release(Seat seat, Address empty) {
    const int lane = threadIdx.x % 32;
    if constexpr (SHARERS > 1) {
        if (lane < SHARERS) arrive_in(seat.split * SHARERS + lane, empty);
    } else if (lane == 0) {
        arrive(empty);
    }
}

// Each kernel has its own. A warpgroup multiplies SLABS slabs of each tile, and stores them.
DEVICE void consume(const Arguments& given, Seat seat, int first_slab);

extern "C" __global__ __launch_bounds__(CONSUMERS + 128, 1)
#if CLUSTER_M * CLUSTER_N * SPLIT_K > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
void gemm(const __grid_constant__ Arguments given) {
    const Seat seat;
    if (threadIdx.x < STAGES) {
        const Ring ring = {int(threadIdx.x)};
        init_barrier(ring.full(), 1);
        init_barrier(ring.empty(), CONSUMERS / 32 * SHARERS);
    } else if (threadIdx.x == CONSUMERS) {
        UNROLL for (const Term& term : given.terms) {
            prefetch(term.a.whole), prefetch(term.a.edge);
            UNROLL for (const Operand& b : term.b) prefetch(b.whole), prefetch(b.edge);
        }
    }
    cluster_arrive();
    await_previous_kernel();  // all before this overlaps its end
#ifdef IS_CONDITIONAL
    if (!*given.epilogue.is_needed) return cluster_wait();
#endif
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // so the compiler knows it to be uniform
    if (warp < CONSUMERS / 32) {
        cluster_wait();
        if constexpr (GROUPS > 1) take_registers<GROUPS == 2 ? 232 : 160>();
        consume(given, seat, warp / 4 * SLABS);
    } else {
        if constexpr (GROUPS > 1) give_registers<32>();
        if (warp == CONSUMERS / 32) produce(given, seat);
        else cluster_wait();
    }
}
