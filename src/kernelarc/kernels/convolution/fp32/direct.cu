// A convolution with short sums, in plain FP32: of an image's few channels, or in narrow groups.
//
// A thread has CHANNELS outputs of one group for a column of ROWS pixels, so each number that it loads serves several
// taps. A weight has its outputs innermost. launch.py also defines those two macros, THREADS and GROUPS.
#include "epilogue.cuh"

constexpr int GROUP_INPUTS = INPUTS / GROUPS, GROUP_OUTPUTS = OUTPUTS / GROUPS;
constexpr int DEEP = OUTPUTS / CHANNELS, DOWN = (SIZE_Y + ROWS - 1) / ROWS;
constexpr int SPAN = (ROWS - 1) * STRIDE_Y + (TAPS_Y - 1) * DILATION_Y + 1;
constexpr int VECTOR = CHANNELS < 4 ? CHANNELS : 4;
using Vector = Run<VECTOR>;
using Sums = float[ROWS][CHANNELS];

// A thread's first output. Its neighbours have whatever comes next in memory: of the output if they share their
// inputs, and otherwise of the source.
struct Column {
    int sample, channel, y, x;

    DEVICE Column(unsigned index) {
        constexpr bool HAS_CHANNELS_LAST = (GROUPS > 1 ? SOURCE_C : OUT_C) == 1;
        const unsigned pixel = HAS_CHANNELS_LAST ? index / DEEP : index;
        channel = (HAS_CHANNELS_LAST ? index : index / (SIZE_X * DOWN)) % DEEP * CHANNELS;
        x = pixel % SIZE_X;
        y = pixel / SIZE_X % DOWN * ROWS;
        sample = index / (SIZE_X * DOWN * DEEP);
    }

    DEVICE bool has(int row) const { return SIZE_Y % ROWS == 0 || y + row < SIZE_Y; }
};

// Of one input channel, row by row. Loads and products that no output needs are dropped at compile time.
DEVICE void add_window(Sums& sums, const float* source, const float* weight, int top, int left) {
    Vector factors[TAPS_Y][TAPS_X][CHANNELS / VECTOR];
    UNROLL for (int y = 0; y < SPAN; ++y) {
        float numbers[TAPS_X];
        bool exists[TAPS_X];
        UNROLL for (int x = 0; x < TAPS_X; ++x) {
            exists[x] = unsigned(top + y) < LENGTH_Y && unsigned(left + x * DILATION_X) < LENGTH_X;
            numbers[x] = exists[x] ? source[y * SOURCE_Y + x * DILATION_X * SOURCE_X] : 0;
        }
        UNROLL for (int tap = 0; tap < TAPS_Y; ++tap) {
            const int reach = y - tap * DILATION_Y, row = reach / STRIDE_Y;
            if (reach < 0 || reach % STRIDE_Y || row >= ROWS) continue;
            UNROLL for (int x = 0; x < TAPS_X; ++x) UNROLL for (int at = 0; at < CHANNELS; ++at) {
                Vector& own = factors[tap][x][at / VECTOR];
                const float* const place = weight + (tap * TAPS_X + x) * OUTPUTS + at;
                if (row == 0 && at % VECTOR == 0) own = *reinterpret_cast<const Vector*>(place);
                // PyTorch's depthwise kernel skips the padding, where an infinite weight would give NaN.
                if (exists[x]) sums[row][at] += numbers[x] * own.values[at % VECTOR];
            }
        }
    }
}

// Terms come in the order of a weight's own axes, as in the libraries' kernels.
DEVICE void add_up(Sums& sums, const Tensors& given, const Column& column) {
    const int top = column.y * STRIDE_Y - PADDING_Y, left = column.x * STRIDE_X - PADDING_X;
    const int first_input = column.channel / GROUP_OUTPUTS * GROUP_INPUTS;
    const float* const source = given.source + PLACE(SOURCE, column.sample, first_input, top, left);
    const float* const weight = given.weight + column.channel;
    // Each input would otherwise wait for memory in its turn. Neighbouring threads ask for different rows.
    const int row = threadIdx.x % SPAN;
    if (SOURCE_C > 1 && unsigned(top + row) < LENGTH_Y && unsigned(left) < LENGTH_X)
        UNROLL for (int input = 1; input < GROUP_INPUTS; ++input) prefetch(source + input * SOURCE_C + row * SOURCE_Y);
    _Pragma("unroll 1") for (int input = 0; input < GROUP_INPUTS; ++input)
        add_window(sums, source + input * SOURCE_C, weight + input * (TAPS_Y * TAPS_X * OUTPUTS), top, left);
}

extern "C" __global__ __launch_bounds__(THREADS, 4) void convolve(const __grid_constant__ Tensors given) {
    const unsigned block = given.is_reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const Column column(block * THREADS + threadIdx.x);
    await_previous_kernel(), let_next_kernel_start();
    if (column.sample >= given.samples) return;
    Sums sums = {};
    add_up(sums, given, column);
    const float* const added = given.residual + PLACE(ADDED, column.sample, column.channel, column.y, column.x);
    UNROLL for (int at = 0; at < CHANNELS; ++at) {
        const Channel steps = given.channel(column.channel + at);
        UNROLL for (int row = 0; row < ROWS; ++row) {
            const float residual = RESIDUAL && column.has(row) ? added[PLACE(ADDED, 0, at, row, 0)] : 0;
            sums[row][at] = steps.finished(sums[row][at], residual);
        }
    }
    float* const out = given.out + PLACE(OUT, column.sample, column.channel, column.y, column.x);
    using Stored = Run<OUT_C == 1 ? VECTOR : 1>;
    UNROLL for (int row = 0; row < ROWS; ++row) UNROLL for (int at = 0; at < CHANNELS; at += sizeof(Stored) / 4) {
        Stored results;
        UNROLL for (int next = 0; next < sizeof(Stored) / 4; ++next) results.values[next] = sums[row][at + next];
        if (column.has(row)) *reinterpret_cast<Stored*>(out + PLACE(OUT, 0, at, row, 0)) = results;
    }
}
