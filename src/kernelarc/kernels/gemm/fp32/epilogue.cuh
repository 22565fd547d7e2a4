// The epilogue of the FP32 kernels: from sums in shared memory to the output, in whole runs of its rows.
//
// epilogue.py defines the macros ACTIVATION, GATE, RESIDUAL, RESIDUAL_FIRST and OUTPUT.
#pragma once
#include "instructions.cuh"

enum Activation { none, relu, relu6, hardswish, gelu, gelu_tanh, quick_gelu, silu };
enum Type { f32, bf16, f16 };

DEVICE void sync_warpgroup() { sync_at(3 + threadIdx.x / 128, 128); }

// A place in the batch: along each of its axes, and in the order of the output.
struct Member {
    unsigned places[3], index;
};

// Strides count elements.
struct Matrix {
    const void* numbers;
    long long members[3], row, column;

    template <class T> DEVICE const T* at(const Member& member, int down, int across) const {
        long long offset = down * row + across * column;
        UNROLL for (int axis = 0; axis < 3; ++axis) offset += member.places[axis] * members[axis];
        return static_cast<const T*>(numbers) + offset;
    }
};

// The output is `activation((sums + bias) * factor * scale + shift) * gate + residual`.
struct Results {
    void* out;
    const float *bias, *scale, *shift;  // for each column. Each may be null
    Matrix gate, residual;
    int m, n;
    float factor;
    int is_aligned;  // every row can be read and written four numbers at a time

    DEVICE bool has_steps() const {
        return ACTIVATION != none || GATE || RESIDUAL || bias || scale || shift || factor != 1;
    }
};

template <int COUNT> struct alignas(4 * COUNT) Run {
    float values[COUNT];
};

DEVICE float times_sigmoid(float x, float of) { return x / (1 + expf(-of)); }

// Comparisons pass NaN on, as a maximum would not.
DEVICE float from_0_to_6(float x) { return x < 0 ? 0 : x > 6 ? 6 : x; }

DEVICE float activated(float x) {
    if constexpr (ACTIVATION == relu) return x < 0 ? 0 : x;
    if constexpr (ACTIVATION == relu6) return from_0_to_6(x);
    if constexpr (ACTIVATION == hardswish) return x * from_0_to_6(x + 3) * (1.f / 6);
    if constexpr (ACTIVATION == gelu) return 0.5f * x * (1 + erff(0.707106781f * x));
    if constexpr (ACTIVATION == gelu_tanh) return 0.5f * x * (1 + tanhf(0.797884561f * (x + 0.044715f * x * x * x)));
    if constexpr (ACTIVATION == quick_gelu) return times_sigmoid(x, 1.702f * x);
    if constexpr (ACTIVATION == silu) return times_sigmoid(x, x);
    return x;
}

DEVICE unsigned narrowed(float first, float second) {
    return OUTPUT == bf16 ? as_bf16(first, second) : as_f16(first, second);
}

template <int COUNT> DEVICE void store(void* out, long long place, const Run<COUNT>& run) {
    const float* values = run.values;
    unsigned short* const narrow = static_cast<unsigned short*>(out) + place;
    if constexpr (OUTPUT == f32) static_cast<float*>(out)[place] = values[0];
    else if constexpr (COUNT == 1) *narrow = narrowed(values[0], 0);
    else *reinterpret_cast<uint2*>(narrow) = {narrowed(values[0], values[1]), narrowed(values[2], values[3])};
}

// A warpgroup's part of a tile: up to LINES rows of the output by WIDTH columns, which lie at `staged`.
// Each of `blocks` blocks of a cluster has a share of every sum there, and finishes a share of the rows.
template <int LINES, int WIDTH, int PITCH> struct Slab {
    Member member;
    int top, left;
    unsigned staged;
    int rank = 0, blocks = 1;

    // Until the last tile's results have left `staged`.
    static DEVICE void await_room() {
        await_stored_bytes();
        sync_warpgroup();
    }

    // Aligned FP32 rows go back to `staged`. The copy engine takes them from there, during the next tile's products.
    DEVICE void finish(const Results& results) const {
        const int first_line = rank * (LINES / blocks);
        const int end_line = min(first_line + LINES / blocks, results.m - top);
        if (blocks > 1) {
            cluster_publish();
            cluster_wait();
            join(first_line, end_line - first_line);
        }
        const bool is_copied = OUTPUT == f32 && results.is_aligned;
        if (!is_copied || results.has_steps()) {
            sync_warpgroup();
            if (results.is_aligned) finish_in_runs<4>(results, first_line, end_line);
            else finish_in_runs<1>(results, first_line, end_line);
        }
        if (is_copied) {
            show_to_engines();
            sync_warpgroup();
            const int line = first_line + threadIdx.x % 32 * 4 + threadIdx.x / 32 % 4;
            float* const row = static_cast<float*>(results.out) + start_of(results, line);
            if (line < end_line && left < results.n)
                store_bytes(row, shared_memory() + staged + line * PITCH, 4 * min(WIDTH, results.n - left));
        }
        __syncwarp();
    }

  private:
    DEVICE long long start_of(const Results& results, int line) const {
        return (1ll * member.index * results.m + top + line) * results.n + left;
    }

    // Adds the other blocks' shares to the rows that this one finishes, in a fixed order.
    DEVICE void join(int first_line, int lines) const {
        for (int four = threadIdx.x % 128; four < lines * (WIDTH / 4); four += 128) {
            const unsigned place = staged + (first_line + four / (WIDTH / 4)) * PITCH + four % (WIDTH / 4) * 16;
            float4 sums = {};
            _Pragma("unroll 4") for (int block = 0; block < blocks; ++block) {
                const float4 share = load_from(block, shared_memory() + place);
                sums = {sums.x + share.x, sums.y + share.y, sums.z + share.z, sums.w + share.w};
            }
            shared<float4>(place) = sums;
        }
    }

    template <int COUNT> DEVICE void finish_in_runs(const Results& results, int first_line, int end_line) const {
        using Numbers = Run<COUNT>;
        constexpr int ACROSS = WIDTH / COUNT, DOWN = 128 / ACROSS;
        constexpr int AHEAD = COUNT == 1 ? 8 : 4;  // rows whose loads are in flight together
        const int thread = threadIdx.x % 128, along = thread % ACROSS * COUNT, column = left + along;
        if (thread >= ACROSS * DOWN || column >= results.n) return;
        float bias[COUNT], scale[COUNT], shift[COUNT];
        UNROLL for (int at = 0; at < COUNT; ++at) {
            bias[at] = results.bias ? results.bias[column + at] : -0.f;
            scale[at] = results.scale ? results.scale[column + at] : 1;
            shift[at] = results.shift ? results.shift[column + at] : -0.f;
        }
        const float* const gates = results.gate.at<float>(member, top, column);
        const float* const residuals = results.residual.at<float>(member, top, column);
        const auto at_line = [&](int line) -> Numbers& { return shared<Numbers>(staged + line * PITCH + 4 * along); };
        const long long corner = start_of(results, 0) + along;
        _Pragma("unroll 1") for (int first = first_line + thread / ACROSS; first < end_line; first += AHEAD * DOWN) {
            Numbers sums[AHEAD], gate[AHEAD], residual[AHEAD];
            UNROLL for (int turn = 0; turn < AHEAD; ++turn) {
                const int line = min(first + turn * DOWN, end_line - 1);
                if (GATE) gate[turn] = *reinterpret_cast<const Numbers*>(gates + line * results.gate.row);
                if (RESIDUAL)
                    residual[turn] = *reinterpret_cast<const Numbers*>(residuals + line * results.residual.row);
                sums[turn] = at_line(line);
            }
            UNROLL for (int turn = 0; turn < AHEAD; ++turn) {
                UNROLL for (int at = 0; at < COUNT; ++at) {
                    float y = (sums[turn].values[at] + bias[at]) * results.factor * scale[at] + shift[at];
                    if (RESIDUAL && RESIDUAL_FIRST) y += residual[turn].values[at];
                    y = activated(y);
                    if (GATE) y *= gate[turn].values[at];
                    if (RESIDUAL && !RESIDUAL_FIRST) y += residual[turn].values[at];
                    sums[turn].values[at] = y;
                }
                const int line = first + turn * DOWN;
                if (line >= end_line) continue;
                if constexpr (OUTPUT == f32 && COUNT == 4) at_line(line) = sums[turn];
                else store(results.out, corner + 1ll * line * results.n, sums[turn]);
            }
        }
    }
};
