// Householder QR of matrices with up to SIZE rows, in FP32 throughout. Each of a matrix's LANES threads keeps one
// column in registers. With WIDE, further columns follow in groups of SIZE. Each part of a matrix's groups makes the
// reflectors for itself.
#include "classical.cuh"

constexpr int THREADS = LANES < 32 ? 32 : LANES, MATRICES = THREADS / LANES;
static_assert(LANES == SIZE || (LANES < SIZE && !WIDE));

struct Small {
    const float* input;
    float *factors, *tau, *q;
    long long matrix_stride, row_stride, column_stride, batch, columns;
    int rows, q_columns, parts, groups_each;
};

struct Shared {
    float columns[LANES][SIZE + 4];  // each as it was when its step began; later, the results
    float tau[LANES];
    alignas(16) float reflectors[WIDE || FORMS_Q ? LANES : 1][SIZE + 4];  // with their zeros and ones
};
static_assert(MATRICES * sizeof(Shared) <= SHARED_BYTES);

using Column = float[SIZE];

DEVICE void put(const Column& from, float* to, int first) {
#pragma unroll
    for (int row = first / 4 * 4; row < SIZE; row += 4)
        *reinterpret_cast<float4*>(to + row) = make_float4(from[row], from[row + 1], from[row + 2], from[row + 3]);
}

DEVICE void get(Column& to, const float* from, int first) {
#pragma unroll
    for (int row = first / 4 * 4; row < SIZE; row += 4) {
        const float4 four = *reinterpret_cast<const float4*>(from + row);
        to[row] = four.x, to[row + 1] = four.y, to[row + 2] = four.z, to[row + 3] = four.w;
    }
}

DEVICE float dot_below(const Column& a, const Column& b, int k) {
    float sums[4] = {};
#pragma unroll
    for (int row = k + 1; row < SIZE; ++row) sums[row % 4] += a[row] * b[row];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// own -= tau v v' own, where v is 1 at row k and x to_reflector below it.
DEVICE void reflect(Column& own, const Column& x, int k, float dot, float tau, float to_reflector) {
    const float weight = tau * (own[k] + dot * to_reflector), multiple = weight * to_reflector;
    own[k] -= weight;
#pragma unroll
    for (int row = k + 1; row < SIZE; ++row) own[row] -= multiple * x[row];
}

// Through shared memory, so that neighbouring threads write neighbouring words.
DEVICE void store(Shared& shared, const Column& own, float* to, int rows, int columns) {
    const int lane = threadIdx.x % LANES;
    __syncthreads();
    put(own, shared.columns[lane], 0);
    __syncthreads();
#pragma unroll
    for (int first = 0; first < SIZE; first += LANES) {
        const int row = first + lane;
        if (row >= rows) break;
#pragma unroll 8
        for (int column = 0; column < columns; ++column) to[column * rows + row] = shared.columns[column][row];
    }
}

// Gives what undoes its scaling.
DEVICE float load(Column& own, const Small& job, long long matrix, int rows, long long column) {
    float largest = 0;
    const float* from = job.input + matrix * job.matrix_stride + column * job.column_stride;
#pragma unroll
    for (int row = 0; row < SIZE; ++row) own[row] = row < rows && column < job.columns ? from[row * job.row_stride] : 0;
#pragma unroll
    for (int row = 0; row < SIZE; ++row) largest = fmaxf(largest, fabsf(own[row]));
    const Scaling scaling(largest);
#pragma unroll
    for (int row = 0; row < SIZE; ++row) own[row] *= scaling.factor;
    return scaling.inverse;
}

DEVICE int columns_from(const Small& job, long long first) {
    return max(min(job.columns - first, (long long)SIZE), 0ll);
}

// Over whole columns, so that its callers' loops need no unrolling, which at SIZE 64 takes seconds to compile.
DEVICE void reflect_again(const Shared& shared, Column& own, int k) {
    Column v;
    get(v, shared.reflectors[k], 0);
    const float weight = shared.tau[k] * dot_below(v, own, -1);
#pragma unroll
    for (int row = 0; row < SIZE; ++row) own[row] -= weight * v[row];
}

DEVICE void reflect_group(Shared& shared, const Small& job, long long matrix, int rows, long long first) {
    Column own;
    const float unscale = load(own, job, matrix, rows, first + threadIdx.x % SIZE);
#pragma unroll 1
    for (int k = 0; k < job.rows; ++k) reflect_again(shared, own, k);
#pragma unroll
    for (int row = 0; row < SIZE; ++row) own[row] *= unscale;
    store(shared, own, job.factors + (matrix * job.columns + first) * job.rows, rows, columns_from(job, first));
}

extern "C" __global__ void __launch_bounds__(THREADS) factor_small(const Small job) {
    Shared& shared = reinterpret_cast<Shared*>(shared_memory())[threadIdx.x / LANES];
    const long long task = (long long)blockIdx.x * MATRICES + threadIdx.x / LANES;
    const long long matrix = WIDE ? task / job.parts : task, part = WIDE ? task % job.parts : 0;
    const int column = threadIdx.x % LANES, rows = matrix < job.batch ? job.rows : 0, own_rows = part == 0 ? rows : 0;
    const int steps = min(job.rows, columns_from(job, 0));

    follow_previous_kernel();
    Column own, x;
    const float unscale = load(own, job, matrix, rows, column);
    Reflection own_step = {};
#pragma unroll
    for (int k = 0; k < LANES; ++k) {
        if (k >= steps) break;
        if (column == k) put(own, shared.columns[k], k);
        __syncthreads();
        get(x, shared.columns[k], k);
        const float below = dot_below(x, x, k), dot = dot_below(x, own, k);
        const Reflection step = reflection_of(x[k], below);
        if (column == k) own_step = step;
        reflect(own, x, k, dot, column > k ? step.tau : 0, column > k ? step.to_reflector : 0);
    }

#pragma unroll
    for (int row = 0; row < SIZE; ++row) {
        own[row] =
            row > column ? own[row] * own_step.to_reflector : (row == column ? own_step.beta : own[row]) * unscale;
        x[row] = row > column ? own[row] : row == column;
        if (FORMS_Q && row > column) own[row] = 0;
    }
    if constexpr (WIDE || FORMS_Q) put(x, shared.reflectors[column], 0);
    shared.tau[column] = own_step.tau;
    store(shared, own, job.factors + matrix * job.rows * job.columns, own_rows, columns_from(job, 0));
    if (column < steps && own_rows) job.tau[matrix * steps + column] = own_step.tau;

    if constexpr (FORMS_Q) {
#pragma unroll
        for (int row = 0; row < SIZE; ++row) own[row] = row == column;
#pragma unroll 1
        for (int k = steps - 1; k >= 0; --k) reflect_again(shared, own, k);
        store(shared, own, job.q + matrix * job.rows * job.q_columns, own_rows, job.q_columns);
    }
    if constexpr (WIDE) {
#pragma unroll 1
        for (int group = 0; group < job.groups_each; ++group)
            reflect_group(shared, job, matrix, rows, (1 + part * job.groups_each + group) * SIZE);
    }
}
