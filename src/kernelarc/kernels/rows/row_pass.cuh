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

struct Thread {
    const Job& job;
    const Offset lane = threadIdx.x % LANES;
    const Offset level = threadIdx.x / LANES;
    const Offset span = blockIdx.x % SPANS;
    const Offset block = blockIdx.x / SPANS;
    const Offset group = GROUPS > 1 ? block / job.slabs : 0;
    Offset top = (block - group * job.slabs) * HEIGHT;  // the block's first row, within its group
    Offset row = 0;
    int turn = 0;
    int round = 0;
    bool has_row = false;

    // A thread without a row reads the last one, and keeps nothing of it.
    DEVICE Offset row_under(Offset first) const { return group * job.group_rows + min(first + level, job.group_rows - 1); }

    // Only a block that sums columns takes more than one turn.
    DEVICE bool next_row() {
        if (turn++) {
            top += job.slabs * HEIGHT;
            if (!COLUMN_SUMS || top >= job.group_rows) return false;
        }
        has_row = (THREADS == LANES * HEIGHT || level < HEIGHT) && (HEIGHT == 1 || top + level < job.group_rows);
        row = row_under(top);
        return true;
    }

    DEVICE bool leads_row() const { return has_row && lane == 0 && span == 0; }
    DEVICE Columns columns(int chunk = 0) const { return {((chunk * SPANS + span) * VECTORS * LANES + lane) * WIDTH}; }

    template <class... Inputs> DEVICE void fetch(Inputs&... inputs) const {
        const Offset next = top + job.slabs * HEIGHT;
        if constexpr (CHUNKS == 1)
            (inputs.advance(job, row, row_under(next), columns(), turn == 1, next >= job.group_rows), ...);
    }

    // Calls `step` on each of its elements of the row. `tensors` are those that `step` reads or writes.
    template <class Step, class... Tensors> DEVICE void sweep(Step step, Tensors&... tensors) const {
        _Pragma("unroll 1") for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            const Columns own = columns(chunk);
            if constexpr (CHUNKS > 1) (tensors.load(job, row, own), ...);
            UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
                const bool exists = has_row && own.has(vector);
                UNROLL for (int place = 0; place < WIDTH; ++place) step({vector, place, own[vector] + place, exists});
                if (exists) (tensors.store(job, row, own[vector]), ...);
            }
        }
    }

    template <class... Reductions> DEVICE void reduce(Reductions&... reductions) {
        reduce_along_row(round++, reductions...);
    }

    // A block that has had all the rows of its group finishes at once. Else `finish_columns` does.
    template <class... Sums> DEVICE void hand_over(const Sums&... sums) const {
        let_next_kernel_start();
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

#ifndef IS_FINISHING

__global__ void __launch_bounds__(THREADS, RESIDENT) row_pass(const __grid_constant__ Job job) {
    if constexpr (CLUSTER > 1) open_cluster();
    Thread thread{job};
    work(job, thread);
}

#else

// Adds up the slabs' sums. A block takes 8 columns, which are one sector of each slab.
__global__ void __launch_bounds__(FINISHERS) finish_columns(const __grid_constant__ Job job) {
    constexpr Offset TILES = (COLUMNS + 7) / 8;
    const Offset group = blockIdx.x / TILES;
    const Offset column = blockIdx.x % TILES * 8 + threadIdx.x % 8;
    const float* first = job.partial_sums + group * job.slabs * COLUMN_SUMS * COLUMNS + min(column, Offset(COLUMNS - 1));
    float sums[COLUMN_SUMS] = {};
    await_previous_kernel();
    _Pragma("unroll 8") for (Offset slab = threadIdx.x / 8; slab < job.slabs; slab += FINISHERS / 8)
        UNROLL for (int sum = 0; sum < COLUMN_SUMS; ++sum) sums[sum] += __ldcg(first + (slab * COLUMN_SUMS + sum) * COLUMNS);
    UNROLL for (int sum = 0; sum < COLUMN_SUMS; ++sum) scratch()[sum * FINISHERS + threadIdx.x] = sums[sum];
    __syncthreads();
    if (threadIdx.x >= 8 || column >= COLUMNS) return;
    UNROLL for (int sum = 0; sum < COLUMN_SUMS; ++sum)
        UNROLL for (int other = 8; other < FINISHERS; other += 8) sums[sum] += scratch()[sum * FINISHERS + other + threadIdx.x];
    finish(job, group * job.group_rows, column, sums);
}

#endif
