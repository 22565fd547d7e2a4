// A 16-bit matrix product for Hopper. One thread has the copy engine fill a ring of stages in shared memory, and
// warpgroups multiply out of it. Blocks of a cluster that need the same operand each fetch a share of it for all.
#include "epilogue.cuh"
#include "wgmma.cuh"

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
        const Fetch<BLOCK_M, A_BOX, CLUSTER_N, A_TRANSPOSED> a =
            {given.a, given.m, tile.row, seat.across, same_row, a_policy};
        const auto b = [&](int half) {
            return Fetch<OUT_N, B_BOX, CLUSTER_M, B_TRANSPOSED>{
                given.b[tile.part + half], given.parts[tile.part].n, tile.column,
                tile.is_left_over ? -1 : seat.down, tile.is_left_over ? alone : same_column, b_policy};
        };
        const int bytes = a.bytes() + HALVES * b(0).bytes();
        if (is_first) cluster_wait(), is_first = false;  // for the barriers, as late as can be
        _Pragma("unroll 1") for (int step = seat.first_step(given.steps); step < seat.end_step(given.steps); ++step) {
            await(ring.empty(), ring.parity ^ 1);
            if (is_elected()) {
                expect_bytes(ring.full(), bytes);
                UNROLL for (int half = 0; half < HALVES; ++half)
                    b(half)(ring.b() + half * OUT_N * ROW_BYTES, step, ring.full(), half * OUT_N / B_BOX);
                a(ring.a(), step, ring.full());
            }
            ring.advance();
        }
    });
    // A block may not exit while another can still arrive at its barriers.
    for (int stage = 0; SHARERS > 1 && stage < STAGES; ++stage, ring.advance()) await(ring.empty(), ring.parity ^ 1);
}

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

DEVICE void consume(const Arguments& given, Seat seat, int first_slab) {
    const int lane = threadIdx.x % 32, steps = seat.end_step(given.steps) - seat.first_step(given.steps);
    const auto release = [&](Address empty) {
        if constexpr (SHARERS > 1) { if (lane < SHARERS) arrive_in(seat.split * SHARERS + lane, empty); }
        else if (lane == 0) arrive(empty);
    };
    Epilogue epilogue(given, seat);
    Ring ring;
    for_each_tile(given, seat, [&](Tile tile, bool is_last) {
        Sums sums;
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
                if (step > 0) release(in_use);
                in_use = ring.empty();
            }
        };
        epilogue.begin(tile);
        UNROLL for (int chunk = 0; chunk < (RESIDUAL ? CHUNKS : HELD); ++chunk) {
            multiply_until(1 + chunk * steps / (CHUNKS + 2));  // evenly, but so that the residual comes in time
            epilogue.exchange(chunk);
        }
        multiply_until(steps);
        await_products<0>();
        pin(sums);
        release(in_use);
        if constexpr (SPLIT_K > 1) join_splits(sums, seat);  // such a grid has one tile for each cluster
        epilogue.end(sums, is_last);
    });
    if constexpr (SPLIT_K > 1) cluster_wait();  // until the others have read this block's sums
}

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
        prefetch(given.a.whole), prefetch(given.a.edge);
        UNROLL for (const Operand& b : given.b) prefetch(b.whole), prefetch(b.edge);
    }
    cluster_arrive();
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
