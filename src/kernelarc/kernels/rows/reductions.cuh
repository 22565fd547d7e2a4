// Reductions along a row and down the columns. Their order is fixed by the tiling, and none uses an atomic.
#pragma once
#include "operands.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int PARTS = LANES / 32 * CLUSTER;  // the warps that share a row

// Shared memory begins with a cluster's two barriers.
DEVICE float* scratch() { return reinterpret_cast<float*>(shared_bytes + 16); }
DEVICE Address cluster_barrier_of(int round) { return shared_memory() + round % 2 * 8; }

struct Adding {
    static DEVICE float identity() { return 0; }
    static DEVICE float combine(float a, float b) { return a + b; }
};

struct Rising {
    static DEVICE float identity() { return MINUS_INFINITY; }
    static DEVICE float combine(float a, float b) { return maximum(a, b); }
};

struct Falling {
    static DEVICE float identity() { return -MINUS_INFINITY; }
    static DEVICE float combine(float a, float b) { return minimum(a, b); }
};

template <class Way> struct Reduction {
    float value = Way::identity();

    DEVICE void take(Element at, float number) { value = at.is_in_row ? Way::combine(value, number) : value; }

    DEVICE void among_lanes(int count) {
        UNROLL for (int other = count / 2; other; other /= 2)
            value = Way::combine(value, __shfl_xor_sync(WARP, value, other));
    }

    // Each warp combines all the parts of its row, in the same order, so that no second barrier is needed.
    DEVICE void among_parts(const float* parts) {
        constexpr int COUNT = PARTS > 16 ? 32 : PARTS > 8 ? 16 : PARTS > 4 ? 8 : PARTS > 2 ? 4 : 2;
        value = Way::identity();
        UNROLL for (int first = 0; first < PARTS; first += COUNT)
            if (const int part = first + threadIdx.x % COUNT; part < PARTS) value = Way::combine(value, parts[part]);
        among_lanes(COUNT);
    }
};

using Sum = Reduction<Adding>;
using Largest = Reduction<Rising>;
using Least = Reduction<Falling>;

DEVICE void open_cluster() {
    if (threadIdx.x < 2) init_barrier(cluster_barrier_of(threadIdx.x), 1);
    __syncthreads();
    cluster_arrive();
}

// Gives every thread of a row its totals. Rounds alternate between two buffers, as a warp may be one round ahead.
template <class... Reductions> DEVICE void reduce_along_row(int round, Reductions&... reductions) {
    (reductions.among_lanes(LANES < 32 ? LANES : 32), ...);
    if constexpr (PARTS > 1) {
        constexpr int EACH = WARPS * CLUSTER;
        const int warp = threadIdx.x / 32;
        const int lane = threadIdx.x % 32;
        float* buffer = scratch() + round % 2 * ROW_REDUCTIONS * EACH;
        int number = 0;
        if constexpr (CLUSTER == 1) {
            if (lane == 0) ((buffer[number++ * EACH + warp] = reductions.value), ...);
            __syncthreads();
        } else {
            if (round == 0) cluster_wait();
            const Address barrier = cluster_barrier_of(round);
            const Address own = __cvta_generic_to_shared(buffer + blockIdx.x % CLUSTER * WARPS + warp);
            if (threadIdx.x == 0) expect_bytes(barrier, sizeof...(reductions) * EACH * 4);
            if (lane < CLUSTER) (send_to(lane, own + number++ * EACH * 4, reductions.value, barrier), ...);
            await(barrier, round / 2 % 2);
        }
        number = 0;
        (reductions.among_parts(buffer + number++ * EACH + threadIdx.x / LANES * PARTS), ...);
    }
}

// A thread's sums, over all the rows that it takes.
struct ColumnSum {
    static constexpr int TAKEN = (LANES * WIDTH + THREADS - 1) / THREADS;
    float sums[VECTORS][WIDTH] = {};

    DEVICE void take(Element at, float number) {
        if (at.exists) sums[at.vector][at.place] += number;
    }

    DEVICE void store(int vector, float* place) const {
        *reinterpret_cast<Pack<float, WIDTH>*>(place) = Pack<float, WIDTH>::of(sums[vector]);
    }

    // The block's sums of one vector's columns. They come to consecutive threads, which then write side by side.
    DEVICE void gather(int vector, int number, float (&totals)[TAKEN][COLUMN_SUMS + !COLUMN_SUMS]) const {
        __syncthreads();
        store(vector, scratch() + threadIdx.x * WIDTH);
        __syncthreads();
        UNROLL for (int taken = 0; taken < TAKEN; ++taken) {
            const int place = taken * THREADS + threadIdx.x;
            float total = 0;
            if (place < LANES * WIDTH)
                UNROLL for (int level = 0; level < HEIGHT; ++level) total += scratch()[level * LANES * WIDTH + place];
            totals[taken][number] = total;
        }
    }
};
