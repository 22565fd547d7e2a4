// One pass over the rows of a matrix. Generated code defines `work` and `finish`, and so says what it computes.
//
// LANES threads of each of SPANS blocks share a row, and a block takes HEIGHT rows at once. A thread holds VECTORS runs
// of WIDTH columns in registers. Only a row that is too long even for a cluster has several CHUNKS, which each sweep
// then reads again.
#pragma once
#include "reductions.cuh"

struct Thread;
DEVICE void work(const Job& job, Thread& thread);
DEVICE void finish(const Job& job, Offset row, Offset column, const float* sums);

struct Thread : Cursor {
    int round = 0;

    DEVICE bool next_row() { return has_turn(++turn); }
    DEVICE bool leads_row() const { return has_row() && lane == 0 && span == 0; }

    template <class... Inputs> DEVICE void begin(Inputs&... inputs) const { (inputs.begin(*this), ...); }

    // ptxas would put each load off until it is nearly needed. It moves none past a branch, even one never taken.
    template <class... Inputs> DEVICE void fetch(Inputs&... inputs) const {
        (inputs.advance(*this), ...);
        if ((ROW_REDUCTIONS || COLUMN_SUMS) && job.slabs == 0) __trap();
    }

    // Calls `step` on each of its elements of the row. `tensors` are those that `step` reads or writes.
    template <class Step, class... Tensors> DEVICE void sweep(Step step, Tensors&... tensors) const {
        _Pragma("unroll 1") for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            const Columns own = columns(chunk);
            if constexpr (CHUNKS > 1) (tensors.load_chunk(*this, chunk), ...);
            UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
                const bool exists = has_row() && own.has(vector);
                UNROLL for (int place = 0; place < WIDTH; ++place)
                    step({vector, place, own[vector] + place, own.has(vector), exists});
                if (exists) (tensors.store(*this, own[vector]), ...);
            }
        }
    }

    template <class... Reductions> DEVICE void reduce(Reductions&... reductions) {
        reduce_along_row(round++, reductions...);
    }

    // A block that has had all the rows of its group finishes at once. Else `finish_columns` does.
    template <class... Sums> DEVICE void hand_over(const Sums&... sums) const {
        let_next_kernel_start();
        if constexpr (HEIGHT == 1 && !HAS_ONE_SLAB) store_own(sums...);
        else add_up_levels(sums...);
    }

    template <class... Sums> DEVICE void store_own(const Sums&... sums) const {
        float* partial_sums = job.partial_sums + block * COLUMN_SUMS * COLUMNS;
        UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
            int number = 0;
            if (level == 0 && columns().has(vector))
                (sums.store(vector, partial_sums + number++ * COLUMNS + columns()[vector]), ...);
        }
    }

    template <class... Sums> DEVICE void add_up_levels(const Sums&... sums) const {
        UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
            float totals[ColumnSum::TAKEN][COLUMN_SUMS + !COLUMN_SUMS];
            int number = 0;
            (sums.gather(vector, number++, totals), ...);
            UNROLL for (int taken = 0; taken < ColumnSum::TAKEN; ++taken) {
                const Offset place = taken * THREADS + threadIdx.x;
                const Offset column = (span * VECTORS + vector) * LANES * WIDTH + place;
                if (place >= LANES * WIDTH || column >= COLUMNS) continue;
                if constexpr (HAS_ONE_SLAB)
                    finish(job, group * job.group_rows, column, totals[taken]);
                else
                    UNROLL for (int sum = 0; sum < COLUMN_SUMS; ++sum)
                        job.partial_sums[(block * COLUMN_SUMS + sum) * COLUMNS + column] = totals[taken][sum];
            }
        }
    }
};

#ifndef FINISHERS

__global__ void __launch_bounds__(THREADS, RESIDENT) row_pass(const __grid_constant__ Job job) {
    if constexpr (CLUSTER > 1) open_cluster();
    Thread thread{{job}};
    work(job, thread);
}

#else

// Adds up the slabs' sums. DEPTH threads share a column, and each has a batch of loads on their way at once.
__global__ void __launch_bounds__(FINISHERS) finish_columns(const __grid_constant__ Job job) {
    constexpr Offset TILE = FINISHERS / DEPTH;
    constexpr Offset TILES = (COLUMNS + TILE - 1) / TILE;
    const Offset group = blockIdx.x / TILES;
    const Offset column = blockIdx.x % TILES * TILE + threadIdx.x % TILE;
    const float* partial_sums = job.partial_sums + group * job.slabs * COLUMN_SUMS * COLUMNS;
    partial_sums += min(column, Offset(COLUMNS - 1));
    float sums[COLUMN_SUMS] = {};
    await_previous_kernel();
    _Pragma("unroll 1") for (Offset first = threadIdx.x / TILE; first < job.slabs; first += BATCH * DEPTH)
        UNROLL for (int step = 0; step < BATCH; ++step)
            UNROLL for (int sum = 0; sum < COLUMN_SUMS; ++sum) {
                const Offset slab = min(first + step * DEPTH, job.slabs - 1);
                const float part = __ldcg(partial_sums + (slab * COLUMN_SUMS + sum) * COLUMNS);
                sums[sum] += slab == first + step * DEPTH ? part : 0;
            }
    UNROLL for (int sum = 0; sum < COLUMN_SUMS; ++sum) scratch()[sum * FINISHERS + threadIdx.x] = sums[sum];
    __syncthreads();
    if (threadIdx.x >= TILE || column >= COLUMNS) return;
    UNROLL for (int sum = 0; sum < COLUMN_SUMS; ++sum)
        UNROLL for (int other = TILE; other < FINISHERS; other += TILE)
            sums[sum] += scratch()[sum * FINISHERS + other + threadIdx.x];
    finish(job, group * job.group_rows, column, sums);
}

#endif
