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

DEVICE float4 times(float4 four, float factor) {
    return make_float4(four.x * factor, four.y * factor, four.z * factor, four.w * factor);
}

struct Column {
    float* at;
    int quads;

    DEVICE float4& quad(int index) const { return reinterpret_cast<float4*>(at)[index]; }

    template <typename Body>
    DEVICE void for_quads(Body body, int first = 0) const {
#pragma unroll 4
        for (int index = first + lane(); index < quads; index += 32) body(index);
    }
};

// A column under row k, and zero from there up. The warp's first quads reach past any k, so only they need a mask.
struct Tail {
    Column column;
    int k;
    float4 first = {};

    DEVICE Tail(const Column& column, int k) : column(column), k(k) {
        const int row = 4 * lane();
        if (lane() < column.quads) first = column.quad(lane());
        first = make_float4(row > k ? first.x : 0, row + 1 > k ? first.y : 0, row + 2 > k ? first.z : 0,
                            row + 3 > k ? first.w : 0);
    }

    template <typename Body>
    DEVICE void for_quads(Body body) const {
        if (lane() < column.quads) body(lane(), first);
        column.for_quads([&](int index) { body(index, column.quad(index)); }, 32);
    }

    DEVICE float dot(const Column& other) const {
        float4 sums = {};
        for_quads([&](int index, float4 four) { add_products(sums, four, other.quad(index)); });
        return sum_over_warp(sums);
    }

    DEVICE void reflect(const Column& own, const Reflection& step) const {
        const float head = own.at[k], weight = step.tau * (head + dot(own) * step.to_reflector);
        const float multiple = -weight * step.to_reflector;
        __syncwarp();
        for_quads([&](int index, float4 four) {
            float4 changed = own.quad(index);
            add_products(changed, four, make_float4(multiple, multiple, multiple, multiple));
            own.quad(index) = changed;
        });
        if (lane() == k / 4) own.at[k] = head - weight;
        __syncwarp();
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
        constexpr int IN_FLIGHT = 8;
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
            own.for_quads([&](int index) { own.quad(index) = times(own.quad(index), scaling.factor); });
            if (lane() == 0) unscale(k) = scaling.inverse;
        }
        __syncthreads();
    }

    // Every warp works the reflection out for itself, so a step takes one barrier. Column k stays as it is.
    DEVICE void factor() const {
        load();
        equilibrate();
        for (int k = 0; k < job.columns; ++k) {
            if (warp() == 0 || k + 1 + warp() < job.columns) {
                const Tail x(column(k), k);
                const Reflection step = reflection_of(x.column.at[k], x.dot(x.column));
                if (threadIdx.x == 0) reflection(k) = step;
                for (int later = k + 1 + warp(); later < job.columns; later += warps()) x.reflect(column(later), step);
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
            for (int k = job.columns - 1; k >= 0; --k) Tail(column(k), k).reflect(own, reflection(k));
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
