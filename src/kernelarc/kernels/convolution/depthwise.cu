// A depthwise 16-bit convolution with the channels last, and perhaps a layer norm over them.
//
// A thread has two channels of a patch of TILE_Y x TILE_X outputs, so each number that it loads serves many taps.
// depthwise.py defines the macros. Sizes are among them, which makes most of an address part of its instruction:
// CHANNELS, THREADS, BLOCKS, NORMALISES, and for each axis LENGTH, SIZE, TAPS, STRIDE, PADDING, DILATION and TILE.
#include "epilogue.cuh"

constexpr int PAIRS = CHANNELS / 2, PATCH = TILE_Y * TILE_X;
constexpr int ACROSS = (SIZE_X + TILE_X - 1) / TILE_X, DOWN = (SIZE_Y + TILE_Y - 1) / TILE_Y;
constexpr int SPAN_Y = (TILE_Y - 1) * STRIDE_Y + (TAPS_Y - 1) * DILATION_Y + 1;
constexpr int SPAN_X = (TILE_X - 1) * STRIDE_X + (TAPS_X - 1) * DILATION_X + 1;

struct Arguments {
    const Pair *source, *weight, *residual;
    Pair* out;
    Affine affine;
    const uint4 *norm_weight, *norm_bias;
    float norm_epsilon;
    int samples, is_reversed;
};

// Its first output.
struct Patch {
    int sample, y, x;

    DEVICE Patch(unsigned index)
        : sample(index / (ACROSS * DOWN)), y(index / ACROSS % DOWN * TILE_Y), x(index % ACROSS * TILE_X) {}

    DEVICE long long pixel(int down, int across) const {
        return (1ll * sample * SIZE_Y + y + down) * SIZE_X + x + across;
    }

    DEVICE bool has(int down, int across) const {
        return (SIZE_Y % TILE_Y == 0 || y + down < SIZE_Y) && (SIZE_X % TILE_X == 0 || x + across < SIZE_X);
    }
};

DEVICE Pair load_if(bool exists, const Pair* place) {
    Pair pair = 0;
    if (exists) pair = *place;
    return pair;
}

// Goes through the input row by row. Loads and products that no output needs are dropped at compile time.
DEVICE void add_up(float2 (&sums)[TILE_Y][TILE_X], const Arguments& given, Patch patch, int pair) {
    const int top = patch.y * STRIDE_Y - PADDING_Y, left = patch.x * STRIDE_X - PADDING_X;
    const Pair* corner = given.source + ((1ll * patch.sample * LENGTH_Y + top) * LENGTH_X + left) * PAIRS + pair;
    float2 weights[TAPS_Y][TAPS_X];
    UNROLL for (int y = 0; y < SPAN_Y; ++y) {
        float2 row[SPAN_X];
        UNROLL for (int x = 0; x < SPAN_X; ++x) {
            const bool exists = unsigned(top + y) < LENGTH_Y && unsigned(left + x) < LENGTH_X;
            row[x] = widened(load_if(exists, corner + (y * LENGTH_X + x) * PAIRS));
        }
        UNROLL for (int down = 0; down < TILE_Y; ++down) {
            const int reach = y - down * STRIDE_Y, tap_y = reach / DILATION_Y;
            if (reach < 0 || reach % DILATION_Y || tap_y >= TAPS_Y) continue;
            UNROLL for (int tap_x = 0; tap_x < TAPS_X; ++tap_x) {
                float2& weight = weights[tap_y][tap_x];
                if (down == 0) weight = widened(given.weight[(tap_y * TAPS_X + tap_x) * PAIRS + pair]);
                UNROLL for (int across = 0; across < TILE_X; ++across) {
                    const float2 value = row[across * STRIDE_X + tap_x * DILATION_X];
                    sums[down][across].x += value.x * weight.x;
                    sums[down][across].y += value.y * weight.y;
                }
            }
        }
    }
}

// The same, tap by tap and without the padding, as PyTorch does it. An infinite weight makes NaN of those zeros.
DEVICE void add_up_inside(float2 (&sums)[TILE_Y][TILE_X], const Arguments& given, Patch patch, int pair) {
    const Pair* image = given.source + 1ll * patch.sample * LENGTH_Y * LENGTH_X * PAIRS + pair;
    UNROLL for (auto& row : sums) UNROLL for (float2& sum : row) sum = {};
    _Pragma("unroll 1") for (int tap = 0; tap < TAPS_Y * TAPS_X; ++tap) {
        const float2 weight = widened(given.weight[tap * PAIRS + pair]);
        UNROLL for (int down = 0; down < TILE_Y; ++down) UNROLL for (int across = 0; across < TILE_X; ++across) {
            const int y = (patch.y + down) * STRIDE_Y - PADDING_Y + tap / TAPS_X * DILATION_Y;
            const int x = (patch.x + across) * STRIDE_X - PADDING_X + tap % TAPS_X * DILATION_X;
            if (unsigned(y) >= LENGTH_Y || unsigned(x) >= LENGTH_X) continue;
            const float2 value = widened(image[(1ll * y * LENGTH_X + x) * PAIRS]);
            sums[down][across].x += value.x * weight.x;
            sums[down][across].y += value.y * weight.y;
        }
    }
}

// A few lanes share a pixel, and each has some of its units of 8 channels.
constexpr int UNITS = (CHANNELS + 7) / 8, LANES = UNITS > 64 ? 32 : UNITS > 32 ? 16 : UNITS > 16 ? 8 : 4;
constexpr int UNITS_A_LANE = (UNITS + LANES - 1) / LANES;
constexpr int PATCHES = THREADS / PAIRS;  // of a block that normalises

DEVICE float mean_over_lanes(float part) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2) part += __shfl_xor_sync(WARP, part, distance);
    return part * (1.f / CHANNELS);
}

DEVICE void widen(float* eight, uint4 unit) {
    const Pair pairs[4] = {unit.x, unit.y, unit.z, unit.w};
    UNROLL for (int at = 0; at < 4; ++at) reinterpret_cast<float2*>(eight)[at] = widened(pairs[at]);
}

// The layer norm of the block's pixels, which lie in shared memory.
DEVICE void normalise(const Arguments& given, int first_patch) {
    const int lane = threadIdx.x % LANES;
    const auto is_mine = [&](int index) { return UNITS % LANES == 0 || lane + index * LANES < UNITS; };
    float weights[UNITS_A_LANE][8], biases[UNITS_A_LANE][8];
    UNROLL for (int index = 0; index < UNITS_A_LANE; ++index) {
        const int unit = is_mine(index) ? lane + index * LANES : 0;
        widen(weights[index], given.norm_weight[unit]);
        widen(biases[index], given.norm_bias[unit]);
    }
    _Pragma("unroll 1") for (int first = 0; first < PATCHES * PATCH; first += THREADS / LANES) {
        const int wanted = first + threadIdx.x / LANES, row = min(wanted, PATCHES * PATCH - 1);
        const uint4* units = reinterpret_cast<const uint4*>(shared_bytes) + row * UNITS + lane;
        float values[UNITS_A_LANE][8], sum = 0, squares = 0;
        UNROLL for (int index = 0; index < UNITS_A_LANE; ++index) {
            widen(values[index], is_mine(index) ? units[index * LANES] : uint4{});
            UNROLL for (const float value : values[index]) sum += value;
        }
        const float mean = mean_over_lanes(sum);
        UNROLL for (int index = 0; index < UNITS_A_LANE; ++index) if (is_mine(index))
            UNROLL for (float& value : values[index]) value -= mean, squares += value * value;
        const float factor = rsqrtf(mean_over_lanes(squares) + given.norm_epsilon);
        const Patch patch(first_patch + row / PATCH);
        const int down = row % PATCH / TILE_X, across = row % TILE_X;
        if (wanted != row || patch.sample >= given.samples || !patch.has(down, across)) continue;
        uint4* out = reinterpret_cast<uint4*>(given.out) + patch.pixel(down, across) * UNITS + lane;
        UNROLL for (int index = 0; index < UNITS_A_LANE; ++index) if (is_mine(index)) {
            float* eight = values[index];
            UNROLL for (int at = 0; at < 8; ++at)
                eight[at] = eight[at] * factor * weights[index][at] + biases[index][at];
            out[index * LANES] = {rounded(eight[0], eight[1]), rounded(eight[2], eight[3]),
                                  rounded(eight[4], eight[5]), rounded(eight[6], eight[7])};
        }
    }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS) void depthwise(const __grid_constant__ Arguments given) {
    const unsigned block = given.is_reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const unsigned index = block * (NORMALISES ? PATCHES * PAIRS : THREADS) + threadIdx.x;
    const Patch patch(index / PAIRS);
    const int pair = index % PAIRS;
    if (blockIdx.x * THREADS < PAIRS && threadIdx.x % 8 == 0) given.affine.prefetch(2 * pair);
    await_previous_kernel(), let_next_kernel_start();
    if (patch.sample < given.samples && (!NORMALISES || threadIdx.x < PATCHES * PAIRS)) {
        const Folded both = given.affine.folded(2 * pair);
        float2 sums[TILE_Y][TILE_X] = {};
        add_up(sums, given, patch, pair);
        if (!isfinite(sums[0][0].x + sums[0][0].y)) add_up_inside(sums, given, patch, pair);  // any weight shows there
        const long long start = patch.pixel(0, 0) * PAIRS + pair;
        Pair residuals[TILE_Y][TILE_X];  // all are loaded before any store, which might be to the same place
        UNROLL for (int y = 0; y < TILE_Y; ++y) UNROLL for (int x = 0; x < TILE_X; ++x)
            residuals[y][x] = load_if(RESIDUAL && patch.has(y, x), given.residual + start + (y * SIZE_X + x) * PAIRS);
        Pair* rows = reinterpret_cast<Pair*>(shared_bytes) + threadIdx.x / PAIRS * PATCH * PAIRS + pair;
        UNROLL for (int y = 0; y < TILE_Y; ++y) UNROLL for (int x = 0; x < TILE_X; ++x) {
            const Pair result = finished(sums[y][x].x, sums[y][x].y, both, residuals[y][x]);
            if constexpr (NORMALISES) rows[(y * TILE_X + x) * PAIRS] = result;
            else if (patch.has(y, x)) given.out[start + (y * SIZE_X + x) * PAIRS] = result;
        }
    }
    if constexpr (NORMALISES) {
        __syncthreads();
        normalise(given, block * PATCHES);
    }
}
