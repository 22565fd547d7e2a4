// Householder QR of matrices with few columns, in FP32 throughout. A block keeps a matrix in shared memory, or one
// chunk of its rows as tall.py explains, and a warp works on a column at a time.
#include "classical.cuh"

constexpr int MOST_THREADS = 1024;

struct Narrow {
    const float* input;
    float *factors, *tau;  // of the whole matrix; or the shorter one, and null
    float* q;              // null, Q, or the result of lengthening
    long long matrix_stride, row_stride, column_stride, rows;
    int columns, height, chunks;
    int pitch;  // of a column in shared memory: four times an odd number
};

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }
DEVICE int warps() { return blockDim.x / 32; }

DEVICE float sum_over_warp(float4 parts) {
    float sum = (parts.x + parts.y) + (parts.z + parts.w);
#pragma unroll
    for (int flip = 16; flip > 0; flip /= 2) sum += __shfl_xor_sync(~0u, sum, flip);
    return sum;
}

DEVICE void add_products(float4& sums, float4 a, float4 b) {
    sums.x += a.x * b.x, sums.y += a.y * b.y, sums.z += a.z * b.z, sums.w += a.w * b.w;
}

struct Column {
    float* at;
    int quads;

    DEVICE float4& quad(int index) const { return reinterpret_cast<float4*>(at)[index]; }

    // Rows 4 index to 4 index + 3 of the vector that is zero above row k, `diagonal` in it, and this column below.
    DEVICE float4 below(int index, int k, float diagonal = 0, float factor = 1) const {
        const float4 four = quad(index);
        const auto entry = [&](int row, float value) { return row > k ? value * factor : row == k ? diagonal : 0; };
        const int row = 4 * index;
        return make_float4(entry(row, four.x), entry(row + 1, four.y), entry(row + 2, four.z), entry(row + 3, four.w));
    }

    template <typename Body>
    DEVICE void for_quads(Body body) const {
#pragma unroll 4
        for (int index = lane(); index < quads; index += 32) body(index);
    }

    // Subtracts `weight` times the reflector that step k makes of `x`.
    DEVICE void subtract(const Column& x, int k, float to_reflector, float weight) const {
        __syncwarp();
        for_quads([&](int index) {
            float4 four = quad(index);
            add_products(four, x.below(index, k, 1, to_reflector), make_float4(-weight, -weight, -weight, -weight));
            quad(index) = four;
        });
    }
};

struct Chunk {
    const Narrow& job;
    const long long matrix = blockIdx.x / job.chunks, index = blockIdx.x % job.chunks;
    const long long first_row = (job.tau ? 0 : job.columns) + index * job.height;
    const int rows = min(job.rows - first_row, (long long)job.height), quads = (job.height + 3) / 4;

    // Shared memory holds four numbers for each column, then the columns, then one more for each warp that forms Q.
    DEVICE Reflection& reflection(int k) const { return *reinterpret_cast<Reflection*>(shared_memory() + 16 * k); }
    DEVICE float& unscale(int k) const { return reinterpret_cast<float*>(shared_memory())[4 * k + 3]; }
    DEVICE Column column(int k) const {
        return {reinterpret_cast<float*>(shared_memory()) + 4 * job.columns + k * job.pitch, quads};
    }

    DEVICE const float& input(long long row, int k) const {
        return job.input[matrix * job.matrix_stride + row * job.row_stride + k * job.column_stride];
    }

    DEVICE float* result(float* all, long long all_rows, int k) const {
        return all + (matrix * job.columns + k) * all_rows;
    }

    DEVICE float* shorter(int k) const { return result(job.factors, (job.chunks + 1ll) * job.columns, k); }
    DEVICE float* triangle(int k) const { return shorter(k) + (index + 1) * job.columns; }

    // Neighbouring threads read along whichever side lies closer together.
    DEVICE void load() const {
        const bool by_rows = job.column_stride < job.row_stride;
        const unsigned side = by_rows ? job.columns : 4 * quads;
        const auto place_of = [&](unsigned element, int& row, int& k) {
            row = by_rows ? element / side : element % side, k = by_rows ? element % side : element / side;
        };
        const unsigned elements = 4 * quads * job.columns;
        constexpr int IN_FLIGHT = 4;
        for (unsigned first = threadIdx.x; first < elements; first += IN_FLIGHT * blockDim.x) {
            float values[IN_FLIGHT];
            int row[IN_FLIGHT], k[IN_FLIGHT];
#pragma unroll
            for (int each = 0; each < IN_FLIGHT; ++each) {
                place_of(min(first + each * blockDim.x, elements - 1), row[each], k[each]);
                values[each] = input(first_row + min(row[each], rows - 1), k[each]);
            }
#pragma unroll
            for (int each = 0; each < IN_FLIGHT; ++each)
                if (first + each * blockDim.x < elements)
                    column(k[each]).at[row[each]] = row[each] < rows ? values[each] : 0;
        }
        __syncthreads();
    }

    DEVICE void equilibrate() const {
        for (int k = warp(); k < job.columns; k += warps()) {
            const Column own = column(k);
            float largest = 0;
            own.for_quads([&](int index) {
                const float4 four = own.quad(index);
                largest =
                    fmaxf(largest, fmaxf(fmaxf(fabsf(four.x), fabsf(four.y)), fmaxf(fabsf(four.z), fabsf(four.w))));
            });
            const Scaling scaling(__int_as_float(__reduce_max_sync(~0u, __float_as_uint(largest))));
            own.for_quads([&](int index) { own.quad(index) = own.below(index, -1, 0, scaling.factor); });
            if (lane() == 0) unscale(k) = scaling.inverse;
        }
        __syncthreads();
    }

    // Every warp works the reflection out for itself, so a step takes one barrier. Column k stays as it is.
    DEVICE void factor() const {
        load();
        equilibrate();
        for (int k = 0; k < job.columns; ++k) {
            const Column x = column(k);
            for (int later = min(k + 1, job.columns - 1) + warp(); later < job.columns; later += warps()) {
                const Column own = column(later);
                float4 squares = {}, dots = {};
                x.for_quads([&](int index) {
                    const float4 four = x.below(index, k);
                    add_products(squares, four, four), add_products(dots, four, own.quad(index));
                });
                const float dot = sum_over_warp(dots);
                const Reflection step = reflection_of(x.at[k], sum_over_warp(squares));
                if (later <= k + 1 && lane() == 0) reflection(k) = step;
                if (later > k) own.subtract(x, k, step.to_reflector, step.tau * (own.at[k] + dot * step.to_reflector));
            }
            __syncthreads();
        }
    }

    DEVICE float factor_entry(int row, int k) const {
        if (row == k) return reflection(k).beta * unscale(k);
        return column(k).at[row] * (row < k ? unscale(k) : reflection(k).to_reflector);
    }

    // job.q gets Q times the matrix whose first rows `start` gives, and whose other rows are zero.
    template <typename Start>
    DEVICE void multiply_by_q(Start start) const {
        const Column own = column(job.columns + warp());
        for (int wanted = warp(); wanted < job.columns; wanted += warps()) {
            __syncwarp();
            for (int row = lane(); row < 4 * quads; row += 32) own.at[row] = row < job.columns ? start(row, wanted) : 0;
            __syncwarp();
            for (int k = job.columns - 1; k >= 0; --k) {
                const Column x = column(k);
                const Reflection step = reflection(k);
                float4 dots = {};
                x.for_quads(
                    [&](int index) { add_products(dots, x.below(index, k, 1, step.to_reflector), own.quad(index)); });
                own.subtract(x, k, step.to_reflector, step.tau * sum_over_warp(dots));
            }
            __syncwarp();
            float* to = result(job.q, job.rows, wanted) + first_row;
            for (int row = lane(); row < rows; row += 32) to[row] = own.at[row];
        }
    }

    template <typename Body>
    DEVICE void for_entries(int height, Body body) const {
        for (unsigned entry = threadIdx.x; entry < height * job.columns; entry += blockDim.x)
            body(entry % height, entry / height);
    }
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS) factor_narrow(const Narrow job) {
    const Chunk chunk = {job};
    chunk.factor();
    chunk.for_entries(
        chunk.rows, [&](int row, int k) { chunk.result(job.factors, job.rows, k)[row] = chunk.factor_entry(row, k); });
    for (int k = threadIdx.x; k < job.columns; k += blockDim.x) *chunk.result(job.tau, 1, k) = chunk.reflection(k).tau;
    if (job.q) chunk.multiply_by_q([](int row, int k) { return float(row == k); });
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS) shorten(const Narrow job) {
    const Chunk chunk = {job};
    chunk.factor();
    chunk.for_entries(job.columns, [&](int row, int k) {
        chunk.triangle(k)[row] = row <= k ? chunk.factor_entry(row, k) : 0;
        if (chunk.index == 0) chunk.shorter(k)[row] = chunk.input(row, k);
    });
}

// Factors the chunks again, to the same bits.
extern "C" __global__ void __launch_bounds__(MOST_THREADS) lengthen(const Narrow job) {
    const Chunk chunk = {job};
    chunk.factor();
    chunk.multiply_by_q([&](int row, int k) { return chunk.triangle(k)[row]; });
    if (chunk.index == 0)
        chunk.for_entries(job.columns,
                          [&](int row, int k) { chunk.result(job.q, job.rows, k)[row] = chunk.shorter(k)[row]; });
}
