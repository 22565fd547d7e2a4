// Householder QR of matrices with few columns, in FP32 throughout. A block keeps a matrix in shared memory, or one
// chunk of its rows as tall.py explains, and a warp works on a column at a time.
#include "columns.cuh"

struct Narrow {
    const float* input;
    float *factors, *tau;  // of the whole matrix; or the shorter one, and null
    float* q;              // null, Q, or the result of lengthening
    long long matrix_stride, row_stride, column_stride, rows;
    int columns, height, chunks, pitch;
};

struct Chunk {
    const Narrow& job;
    const long long matrix = blockIdx.x / job.chunks, index = blockIdx.x % job.chunks;
    const long long first_row = (job.tau ? 0 : job.columns) + index * job.height;
    const int rows = min(job.rows - first_row, (long long)job.height);
    // After the matrix's own comes one more for each warp that forms Q.
    const Columns columns = {shared_memory(), job.columns, (job.height + 3) / 4, job.pitch};

    DEVICE const float& input(long long row, int k) const {
        return job.input[matrix * job.matrix_stride + row * job.row_stride + k * job.column_stride];
    }

    DEVICE float* result(float* all, long long all_rows, int k) const {
        return all + (matrix * job.columns + k) * all_rows;
    }

    DEVICE float* shorter(int k) const { return result(job.factors, (job.chunks + 1ll) * job.columns, k); }
    DEVICE float* triangle(int k) const { return shorter(k) + (index + 1) * job.columns; }

    // Every warp works the reflection out for itself, so a step takes one barrier. Column k stays as it is.
    DEVICE void factor() const {
        columns.load(&input(first_row, 0), rows, job.row_stride, job.column_stride);
        for (int k = warp(); k < job.columns; k += warps()) columns.equilibrate(k, columns[k].largest());
        __syncthreads();
        for (int k = 0; k < job.columns; ++k) {
            if (warp() == 0 || k + 1 + warp() < job.columns) {
                const Tail x(columns[k], k);
                const Reflection step = reflection_of(x.column.at[k], x.dot(x.column));
                if (threadIdx.x == 0) columns.reflection(k) = step;
                for (int later = k + 1 + warp(); later < job.columns; later += warps()) x.reflect(columns[later], step);
            }
            __syncthreads();
        }
    }

    // job.q gets Q times the matrix whose first rows `start` gives, and whose other rows are zero.
    template <typename Start>
    DEVICE void multiply_by_q(Start start) const {
        const Column own = columns[job.columns + warp()];
        for (int wanted = warp(); wanted < job.columns; wanted += warps()) {
            __syncwarp();
            for (int row = lane(); row < 4 * own.quads; row += 32)
                own.at[row] = row < job.columns ? start(row, wanted) : 0;
            __syncwarp();
            for (int k = job.columns - 1; k >= 0; --k) Tail(columns[k], k).reflect(own, columns.reflection(k));
            float* to = result(job.q, job.rows, wanted) + first_row;
            for (int row = lane(); row < rows; row += 32) to[row] = own.at[row];
        }
    }
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS) factor_narrow(const Narrow job) {
    const Chunk chunk = {job};
    chunk.factor();
    chunk.columns.for_entries(chunk.rows, [&](int row, int k) {
        chunk.result(job.factors, job.rows, k)[row] = chunk.columns.factor_entry(row, k, k);
    });
    for (int k = threadIdx.x; k < job.columns; k += blockDim.x)
        *chunk.result(job.tau, 1, k) = chunk.columns.reflection(k).tau;
    if (job.q) chunk.multiply_by_q([](int row, int k) { return float(row == k); });
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS) shorten(const Narrow job) {
    const Chunk chunk = {job};
    chunk.factor();
    chunk.columns.for_entries(job.columns, [&](int row, int k) {
        chunk.triangle(k)[row] = row <= k ? chunk.columns.factor_entry(row, k, k) : 0;
        if (chunk.index == 0) chunk.shorter(k)[row] = chunk.input(row, k);
    });
}

// Factors the chunks again, to the same bits.
extern "C" __global__ void __launch_bounds__(MOST_THREADS) lengthen(const Narrow job) {
    const Chunk chunk = {job};
    chunk.factor();
    chunk.multiply_by_q([&](int row, int k) { return chunk.triangle(k)[row]; });
    if (chunk.index == 0)
        chunk.columns.for_entries(
            job.columns, [&](int row, int k) { chunk.result(job.q, job.rows, k)[row] = chunk.shorter(k)[row]; });
}
