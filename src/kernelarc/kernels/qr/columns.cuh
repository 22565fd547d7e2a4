// Columns in shared memory, for the kernels in which a warp works on one at a time.
#pragma once
#include "classical.cuh"

constexpr int MOST_THREADS = 1024;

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

    // As bits, whose order is that of the sizes.
    DEVICE unsigned largest() const {
        float size = 0;
        for_quads([&](int index) {
            const float4 four = quad(index);
            size = fmaxf(size, fmaxf(fmaxf(fabsf(four.x), fabsf(four.y)), fmaxf(fabsf(four.z), fabsf(four.w))));
        });
        return __reduce_max_sync(~0u, __float_as_uint(size));
    }

    DEVICE void scale(float factor) const {
        for_quads([&](int index) { quad(index) = times(quad(index), factor); });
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

    // From the other column's entry in row k, and its product with this tail. A negative k lies in another block.
    DEVICE void reflect(const Column& own, const Reflection& step, float head, float product) const {
        const float weight = step.tau * (head + product * step.to_reflector), multiple = -weight * step.to_reflector;
        __syncwarp();
        for_quads([&](int index, float4 four) {
            float4 changed = own.quad(index);
            add_products(changed, four, make_float4(multiple, multiple, multiple, multiple));
            own.quad(index) = changed;
        });
        if (k >= 0 && lane() == k / 4) own.at[k] = head - weight;
        __syncwarp();
    }

    DEVICE void reflect(const Column& own, const Reflection& step) const { reflect(own, step, own.at[k], dot(own)); }
};

// What a block keeps in shared memory of some rows of a matrix: four numbers for each column, and then the columns.
struct Columns {
    char* memory;
    int count, quads;
    int pitch;  // four times an odd number

    DEVICE Reflection& reflection(int k) const { return *reinterpret_cast<Reflection*>(memory + 16 * k); }
    DEVICE float& unscale(int k) const { return reinterpret_cast<float*>(memory)[4 * k + 3]; }
    DEVICE Column operator[](int k) const { return {reinterpret_cast<float*>(memory) + 4 * count + k * pitch, quads}; }

    // Neighbouring threads read along whichever side lies closer together. Zeros follow the last row.
    DEVICE void load(const float* from, int rows, long long row_stride, long long column_stride) const {
        const bool by_rows = column_stride < row_stride;
        const unsigned side = by_rows ? count : 4 * quads, elements = 4 * quads * count;
        constexpr int IN_FLIGHT = 8;
        for (unsigned first = threadIdx.x; first < elements; first += IN_FLIGHT * blockDim.x) {
            float values[IN_FLIGHT];
            int row[IN_FLIGHT], k[IN_FLIGHT];
#pragma unroll
            for (int each = 0; each < IN_FLIGHT; ++each) {
                const unsigned element = min(first + each * blockDim.x, elements - 1);
                row[each] = by_rows ? element / side : element % side;
                k[each] = by_rows ? element % side : element / side;
                values[each] = from[min(row[each], rows - 1) * row_stride + k[each] * column_stride];
            }
#pragma unroll
            for (int each = 0; each < IN_FLIGHT; ++each)
                if (first + each * blockDim.x < elements)
                    (*this)[k[each]].at[row[each]] = row[each] < rows ? values[each] : 0;
        }
        __syncthreads();
    }

    DEVICE void equilibrate(int k, unsigned largest) const {
        const Scaling scaling(__int_as_float(largest));
        (*this)[k].scale(scaling.factor);
        if (lane() == 0) unscale(k) = scaling.inverse;
    }

    // `diagonal` is the row of column k's diagonal entry.
    DEVICE float factor_entry(int row, int k, int diagonal) const {
        if (row == diagonal) return reflection(k).beta * unscale(k);
        return (*this)[k].at[row] * (row < diagonal ? unscale(k) : reflection(k).to_reflector);
    }

    template <typename Body>
    DEVICE void for_entries(int height, Body body) const {
        for (unsigned entry = threadIdx.x; entry < height * count; entry += blockDim.x)
            body(entry % height, entry / height);
    }
};
