// Makes the FP16 halves that halves.cu multiplies, from up to two FP32 operands with any strides. See halves.py.
#include "instructions.cuh"

constexpr int TERMS = 32;  // their high halves, and then their low ones, make a row of one of that kernel's stages
constexpr unsigned INFINITE = 0x7f800000;

struct Operand {
    const float* numbers;
    long long row, term;  // strides
    signed char* shifts;  // for each term, the exponent of a power of two by which it is multiplied
    uint4* halves;
    int* notes;  // for each row; and then one more, which halves.cu sets if it has any doubt
    int rows;
};

struct Arguments {
    Operand operands[2];  // the second may have no rows
    int k;
    int blocks;           // of a cluster, which has 32 rows
    int follows_balance;  // that kernel comes just before, and has waited for the operands
};

// The bits of magnitudes are in the order of the numbers, with NaN last.
DEVICE unsigned size_of(float x) { return __float_as_uint(x) & 0x7fffffff; }
DEVICE float two_to(int exponent) { return __int_as_float((127 + exponent) << 23); }

// The exponent of a term's largest entry in a sample of the rows, with FP32's bias. It is zero if that says nothing.
DEVICE int sampled_exponent(const Operand& operand, int term) {
    constexpr int SAMPLES = 16;
    unsigned peak = 0;
    const float* from = operand.numbers + term * operand.term;
    const long long stride = operand.rows / SAMPLES * operand.row;
    UNROLL for (int sample = 0; sample < SAMPLES; ++sample, from += stride) peak = max(peak, size_of(*from));
    return peak < INFINITE ? peak >> 23 : 0;
}

// Equilibrates K. No scale of a row helps a term that is tiny in one operand and huge in the other, so such a term
// gets shifts that cancel. A thread has one term.
extern "C" __global__ __launch_bounds__(TERMS, 1) void balance(const __grid_constant__ Arguments given) {
    constexpr int LEAST_SHIFT = 6;  // a smaller one may be the sample's chance, and gains nothing
    await_previous_kernel();
    let_next_kernel_start();
    const int term = blockIdx.x * TERMS + threadIdx.x;
    int own[2], spread[2], excess[2];
    UNROLL for (int side = 0; side < 2; ++side) {
        own[side] = sampled_exponent(given.operands[side], min(term, given.k - 1));
        spread[side] = sampled_exponent(given.operands[side], threadIdx.x * given.k / TERMS);
    }
    UNROLL for (int side = 0; side < 2; ++side) {
        const int known = __reduce_add_sync(WARP, int(spread[side] > 0));
        const int usual = __reduce_add_sync(WARP, spread[side]) / max(known, 1);
        excess[side] = own[side] > 0 && known > 0 ? own[side] - usual : 0;
    }
    const int size = min(min(abs(excess[0]), abs(excess[1])), 126);
    const int shift = excess[0] * excess[1] >= 0 || size < LEAST_SHIFT ? 0 : excess[0] > 0 ? -size : size;
    given.operands[0].shifts[term] = shift;
    given.operands[1].shifts[term] = -shift;
}

// A warp's 32 rows by 32 terms. Each lane has a row.
class Square {
  public:
    DEVICE Square(const Operand& operand, int top, unsigned room) : operand(operand), top(top), room(room) {}

    // Lanes read side by side along whichever axis is dense.
    DEVICE void load(int step, int k) {
        const int rows = operand.rows - top, terms = k - step * TERMS;
        const bool is_along_k = operand.term == 1;
        const float* from = operand.numbers + top * operand.row + step * TERMS * operand.term;
        from += lane * (is_along_k ? 1 : operand.row);
        const long long stride = is_along_k ? operand.row : operand.term;
        const int count = lane < (is_along_k ? terms : rows) ? (is_along_k ? rows : terms) : 0;
        UNROLL for (int i = 0; i < TERMS; ++i, from += stride) values[i] = i < count ? __ldcg(from) : 0;
        if (!is_along_k) return;
        UNROLL for (int i = 0; i < TERMS; ++i) shared<float>(room + i * PITCH + 4 * lane) = values[i];
        __syncwarp();
        UNROLL for (int i = 0; i < TERMS; i += 4) {
            const float4 four = shared<float4>(room + lane * PITCH + 4 * i);
            values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
        }
        __syncwarp();
    }

    // An entry that its shift takes out of FP32's range becomes infinite, which puts its row in doubt.
    DEVICE void shift(int own_shift) {
        if (!__any_sync(WARP, own_shift != 0)) return;
        UNROLL for (int i = 0; i < TERMS; ++i) {
            const int exponent = __shfl_sync(WARP, own_shift, i);
            const float shifted = values[i] * two_to(exponent);
            const bool underflows = exponent < 0 && values[i] != 0 && fabsf(shifted) < two_to(-126);
            values[i] = underflows ? __uint_as_float(INFINITE) : shifted;
        }
    }

    // `x` is the largest size, and `y` is the least size minus one. There a zero wraps around, and so does not count.
    DEVICE void measure(uint2& extremes) const {
        UNROLL for (float value : values)
            extremes = {max(extremes.x, size_of(value)), min(extremes.y, size_of(value) - 1)};
    }

    DEVICE void store(int step, int steps, float scale) const {
        UNROLL for (int unit = 0; unit < 4; ++unit) {
            unsigned high[4], low[4];
            UNROLL for (int pair = 0; pair < 4; ++pair) {
                const float first = values[8 * unit + 2 * pair] * scale;
                const float second = values[8 * unit + 2 * pair + 1] * scale;
                high[pair] = as_f16(first, second);
                const float2 kept = from_f16(high[pair]);
                low[pair] = as_f16((first - kept.x) * 2048, (second - kept.y) * 2048);
            }
            shared<uint4>(room + lane * PITCH + 16 * unit) = {high[0], high[1], high[2], high[3]};
            shared<uint4>(room + lane * PITCH + 16 * unit + 64) = {low[0], low[1], low[2], low[3]};
        }
        __syncwarp();
        uint4* to = operand.halves + (1ll * (top + lane / 8) * steps + step) * 8 + lane % 8;
        const int rows = min(32, operand.rows - top);
        _Pragma("unroll 4") for (int row = lane / 8; row < rows; row += 4, to += 32ll * steps)
            *to = shared<uint4>(room + row * PITCH + lane % 8 * 16);
        __syncwarp();
    }

    static constexpr int PITCH = 144, BYTES = 32 * PITCH;  // the padding puts rows in different banks

  private:
    const Operand& operand;
    const int top, lane = threadIdx.x % 32;
    const unsigned room;
    float values[TERMS];
};

constexpr int MOST_WARPS = 16;
constexpr int OF_BLOCK = MOST_WARPS * 32 * 8, SQUARES = OF_BLOCK + 32 * 16;  // each thread's extremes come first

// Of each lane's row, over the warps of a block and then over the blocks of a cluster.
DEVICE uint2 joined(uint2 extremes, int blocks) {
    const int lane = threadIdx.x % 32;
    const auto join = [&](unsigned x, unsigned y) { extremes = {max(extremes.x, x), min(extremes.y, y)}; };
    shared<uint2>(8 * threadIdx.x) = extremes;
    __syncthreads();
    for (int thread = lane; thread < blockDim.x; thread += 32) {
        const uint2 theirs = shared<uint2>(8 * thread);
        join(theirs.x, theirs.y);
    }
    if (blocks == 1) return extremes;
    if (threadIdx.x < 32) shared<uint2>(OF_BLOCK + 16 * lane) = extremes;
    cluster_publish();
    cluster_wait();
    _Pragma("unroll 4") for (int block = 0; block < blocks; ++block) {
        const float4 theirs = load_from(block, shared_memory() + OF_BLOCK + 16 * lane);
        join(__float_as_uint(theirs.x), __float_as_uint(theirs.y));
    }
    cluster_publish();
    return extremes;
}

// A cluster has whole rows. If it has a warp for each step, it reads them only once.
extern "C" __global__ __launch_bounds__(32 * MOST_WARPS, 2) void halve(const __grid_constant__ Arguments given) {
    const int cluster = blockIdx.x / given.blocks, of_first = (given.operands[0].rows + 31) / 32;
    const Operand& operand = given.operands[cluster >= of_first];
    const int top = 32 * (cluster >= of_first ? cluster - of_first : cluster), lane = threadIdx.x % 32;
    const int warp = uniform(threadIdx.x / 32), warps = blockDim.x / 32;
    const int first = blockIdx.x % given.blocks * warps + warp, stride = given.blocks * warps;
    const int steps = (given.k + TERMS - 1) / TERMS;
    Square square(operand, top, SQUARES + warp * Square::BYTES);
    const auto read = [&](int step) {
        square.load(step, given.k);
        await_previous_kernel();
        square.shift(__ldcg(operand.shifts + step * TERMS + lane));
    };
    if (!given.follows_balance) await_previous_kernel();
    uint2 extremes = {0, ~0u};
    int step = first;
    _Pragma("unroll 1") for (; step < steps; step += stride) {
        read(step);
        square.measure(extremes);
    }
    extremes = joined(extremes, given.blocks);
    let_next_kernel_start();
    const int exponent = max(int(extremes.x >> 23) - 141, -126);  // the scaled peak lies between 2^14 and 2^15
    const float scale = two_to(-exponent);
    const bool has_tiny = extremes.x > 0 && __uint_as_float(extremes.y + 1) * scale < two_to(-14);
    const int note = 2 * exponent + (has_tiny || extremes.x >= INFINITE);
    if (first == 0 && top + lane < operand.rows) operand.notes[top + lane] = note;
    if (first == 0 && top + lane == 0) operand.notes[operand.rows] = 0;
    if (first < steps) square.store(step - stride, steps, scale);
    _Pragma("unroll 1") for (step -= 2 * stride; step >= 0; step -= stride) {
        read(step);
        square.store(step, steps, scale);
    }
    if (given.blocks > 1) cluster_wait();  // until the others have read this block's extremes
}
