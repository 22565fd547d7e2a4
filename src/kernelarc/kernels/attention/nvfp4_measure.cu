// The largest magnitude in each of q, k and v. Keys and values come last, and so are still in L2 to be laid out.
#include "nvfp4_tiles.cuh"

constexpr int THREADS = 256, ROWS = 128, UNITS = SIZE / 8;

DEVICE void measure(const Arguments& given, const Strided& tensor, Operand operand, int heads, int rows, int block) {
    const int down = (rows + ROWS - 1) / ROWS, plane = block / down, first_row = block % down * ROWS;
    const float known = given.largest_of(operand, plane);
    const char* start = tensor.row(plane, heads, 0);
    Pair top = 0;
    UNROLL for (int first = 0; first < ROWS * UNITS; first += THREADS) {
        const int unit = first + threadIdx.x, row = min(first_row + unit / UNITS, rows - 1);
        const uint4 four = __ldg(reinterpret_cast<const uint4*>(start + row * tensor.strides[2]) + unit % UNITS);
        const auto of_two = [](Pair a, Pair b) { return __vmaxu2(a & 0x7fff7fff, b & 0x7fff7fff); };
        top = __vmaxu2(top, __vmaxu2(of_two(four.x, four.y), of_two(four.z, four.w)));
    }
    raise_largest(given.largest_of(operand, plane), known, max(top << 16, top & 0xffff0000));
}

extern "C" __global__ __launch_bounds__(THREADS) void measure_all(const __grid_constant__ Arguments given) {
    const int of_keys = given.batch * given.kv_heads * ((given.keys + ROWS - 1) / ROWS);
    const int past = gridDim.x - 1 - blockIdx.x;
    if (past >= 2 * of_keys) measure(given, given.q, Q, given.kv_heads * given.group, given.queries, blockIdx.x);
    else if (past >= of_keys) measure(given, given.k, K, given.kv_heads, given.keys, past - of_keys);
    else measure(given, given.v, V, given.kv_heads, given.keys, past);
}
