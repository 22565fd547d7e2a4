// Householder QR of matrices that fit one block's registers, in FP32 throughout. A group of LANES threads shares each
// column. Rows are dealt to lanes and columns to groups in turn, so all stay busy as the matrix shrinks.
#include "classical.cuh"

constexpr int LANES = 8, GROUPS = 32;
constexpr int PITCH = (ROW_SLOTS / 4 | 1) * 4;  // four times an odd number spreads the lanes over the banks
constexpr int STEP_SLOTS = ROW_SLOTS < COLUMN_SLOTS * GROUPS / LANES ? ROW_SLOTS : COLUMN_SLOTS * GROUPS / LANES;

struct Medium {
    const float* input;
    float *factors, *tau, *q;
    long long matrix_stride, row_stride, column_stride;
    int rows, columns, q_columns;
};

struct Shared {
    float tails[STEP_SLOTS * LANES][LANES][PITCH];  // each column under its diagonal, as it was when its step began
    float diagonal[STEP_SLOTS * LANES];
    Reflection steps[STEP_SLOTS * LANES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using Part = float[ROW_SLOTS];
using Parts = Part[COLUMN_SLOTS];

DEVICE int row_in(int slot) { return slot * LANES + threadIdx.x % LANES; }
DEVICE int column_in(int slot) { return slot * GROUPS + threadIdx.x / LANES; }

// Step k, whose row is in SLOT. That is a constant, since registers cannot be indexed.
template <int SLOT>
struct Step {
    static constexpr int COLUMN_SLOT = SLOT * LANES / GROUPS;
    const int k;
    Part tail;

    DEVICE void publish(Shared& shared, const Part& own) const {
        const auto below = [&](int at) { return at > SLOT || (at == SLOT && row_in(at) > k) ? own[at] : 0.f; };
#pragma unroll
        for (int at = SLOT / 4 * 4; at < ROW_SLOTS; at += 4)
            *reinterpret_cast<float4*>(&shared.tails[k][threadIdx.x % LANES][at]) =
                make_float4(below(at), below(at + 1), below(at + 2), below(at + 3));
        if (row_in(SLOT) == k) shared.diagonal[k] = own[SLOT];
    }

    DEVICE void fetch(const Shared& shared) {
#pragma unroll
        for (int at = SLOT / 4 * 4; at < ROW_SLOTS; at += 4) {
            const float4 four = *reinterpret_cast<const float4*>(&shared.tails[k][threadIdx.x % LANES][at]);
            tail[at] = four.x, tail[at + 1] = four.y, tail[at + 2] = four.z, tail[at + 3] = four.w;
        }
    }

    DEVICE float dot(const Part& other) const {
        float sums[2] = {};
#pragma unroll
        for (int at = SLOT; at < ROW_SLOTS; ++at) sums[at % 2] += tail[at] * other[at];
        float sum = sums[0] + sums[1];
#pragma unroll
        for (int flip = 1; flip < LANES; flip *= 2) sum += __shfl_xor_sync(~0u, sum, flip);
        return sum;
    }

    // Columns before `first` stay as they are.
    DEVICE void reflect(Parts& own, const Reflection& reflection, int first) const {
        float weights[COLUMN_SLOTS];
#pragma unroll
        for (int j = COLUMN_SLOT; j < COLUMN_SLOTS; ++j) {
            const float top = __shfl_sync(~0u, own[j][SLOT], threadIdx.x % 32 / LANES * LANES + k % LANES);
            const float weight = reflection.tau * (top + dot(own[j]) * reflection.to_reflector);
            weights[j] = j > COLUMN_SLOT || column_in(j) >= first ? weight : 0;
        }
#pragma unroll
        for (int j = COLUMN_SLOT; j < COLUMN_SLOTS; ++j) {
            const float multiple = weights[j] * reflection.to_reflector;
            if (row_in(SLOT) == k) own[j][SLOT] -= weights[j];
#pragma unroll
            for (int at = SLOT; at < ROW_SLOTS; ++at) own[j][at] -= multiple * tail[at];
        }
    }
};

// Gives what undoes the column's scaling.
DEVICE float equilibrate(Part& own) {
    float largest = 0;
#pragma unroll
    for (int at = 0; at < ROW_SLOTS; ++at) largest = fmaxf(largest, fabsf(own[at]));
#pragma unroll
    for (int flip = 1; flip < LANES; flip *= 2) largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, flip));
    const Scaling scaling(largest);
#pragma unroll
    for (int at = 0; at < ROW_SLOTS; ++at) own[at] *= scaling.factor;
    return scaling.inverse;
}

template <typename Visit>
DEVICE void for_entries(Parts& own, Visit visit) {
#pragma unroll
    for (int j = 0; j < COLUMN_SLOTS; ++j)
#pragma unroll
        for (int at = 0; at < ROW_SLOTS; ++at) visit(own[j][at], row_in(at), column_in(j), j);
}

DEVICE void store(Parts& own, float* all, int rows, int columns) {
    float* to = all + (long long)blockIdx.x * rows * columns;
    for_entries(own, [&](float entry, int row, int column, int) {
        if (row < rows && column < columns) to[column * rows + row] = entry;
    });
}

// Every group works the reflection out for itself, so a step takes one barrier.
template <int SLOT = 0>
DEVICE void factor(Shared& shared, Parts& own, int steps) {
#pragma unroll 1
    for (int k = SLOT * LANES; k < min((SLOT + 1) * LANES, steps); ++k) {
        Step<SLOT> step = {k};
        if (column_in(step.COLUMN_SLOT) == k) step.publish(shared, own[step.COLUMN_SLOT]);
        __syncthreads();
        step.fetch(shared);
        const Reflection reflection = reflection_of(shared.diagonal[k], step.dot(step.tail));
        step.reflect(own, reflection, k + 1);
        if (threadIdx.x == 0) shared.steps[k] = reflection;
    }
    if constexpr (SLOT + 1 < STEP_SLOTS) factor<SLOT + 1>(shared, own, steps);
}

// The columns of the identity that a step passes over are zero from its row on.
template <int SLOT = STEP_SLOTS - 1>
DEVICE void identity_to_q(const Shared& shared, Parts& own, int steps) {
#pragma unroll 1
    for (int k = min((SLOT + 1) * LANES, steps) - 1; k >= SLOT * LANES; --k) {
        Step<SLOT> step = {k};
        step.fetch(shared);
        step.reflect(own, shared.steps[k], k);
    }
    if constexpr (SLOT > 0) identity_to_q<SLOT - 1>(shared, own, steps);
}

extern "C" __global__ void __launch_bounds__(LANES * GROUPS, 2) factor_medium(const Medium job) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    const int steps = min(job.rows, job.columns);
    const float* input = job.input + blockIdx.x * job.matrix_stride;

    Parts own;
    float unscale[COLUMN_SLOTS];
    for_entries(own, [&](float& entry, int row, int column, int) {
        entry = row < job.rows && column < job.columns ? input[row * job.row_stride + column * job.column_stride] : 0;
    });
#pragma unroll
    for (int j = 0; j < COLUMN_SLOTS; ++j) unscale[j] = equilibrate(own[j]);

    factor(shared, own, steps);
    __syncthreads();

    for_entries(own, [&](float& entry, int row, int column, int j) {
        const Reflection& its = shared.steps[min(column, steps - 1)];
        entry = row > column ? entry * its.to_reflector : (row == column ? its.beta : entry) * unscale[j];
    });
    store(own, job.factors, job.rows, job.columns);
    if (threadIdx.x < steps) job.tau[(long long)blockIdx.x * steps + threadIdx.x] = shared.steps[threadIdx.x].tau;
    if (!job.q) return;

    for_entries(own, [](float& entry, int row, int column, int) { entry = row == column; });
    identity_to_q(shared, own, steps);
    store(own, job.q, job.rows, job.q_columns);
}
