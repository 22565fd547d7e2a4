// What one build of the backward pass is, what a launch tells it, and where things lie in memory.
//
// backward_hopper.py defines the macros: TYPE, SIZE (of a head) and SHARED_BYTES. With MASKS there is a Summary, with
// DROPS there are dropout's bits, and with SPLITS several jobs add to a key's gradient.
#pragma once
#include "../cuda/from_shared.cuh"

constexpr int KEPT = 128, STEP = 64;  // keys of a job, and queries of a step
constexpr int PANELS = (SIZE + 63) / 64, SLICES = (SIZE + 15) / 16;
constexpr bool IS_NARROW = PANELS == 1;
constexpr float LOG2_E = 1.44269504088896341f;
enum Kind { EMPTY, PARTIAL, FULL };  // of a tile of the mask

// The FP32 sums of 64 rows of a gradient lie as the threads hold them: [panel][warp][8 columns][lane][4].
constexpr int PANEL_SUMS = 64 * 64, TILE_SUMS = PANELS * PANEL_SUMS;
DEVICE int place_of_sums(int warp, int unit, int lane) { return ((warp * 8 + unit) * 32 + lane) * 4; }

// For the queries of a step, in an order that lets a thread read four of its own at once.
struct Statistics {
    float levels[STEP];  // the logarithm to base 2 of the sum of exponentials
    float deltas[STEP];  // the sum of out * gradient
};
DEVICE int place_of_query(int query) { return query / 16 * 16 + query / 2 % 4 * 4 + query / 8 % 2 * 2 + query % 2; }

struct Heads {
    unsigned short* start;
    long long strides[3];

    DEVICE unsigned short* row(int batch, int head, int row) const {
        return start + batch * strides[0] + head * strides[1] + row * strides[2];
    }
};

struct Arguments {
    Heads out, gradient, of_queries, of_keys, of_values;
    const float* log_sums;
    const unsigned char* kinds;
    const unsigned *visible, *kept;
    float* sums;  // tiles of the queries' gradient, and then, if SPLITS, of the keys' and of the values'
    Statistics* statistics;
    unsigned* tickets;
    int batch, heads, key_heads, queries, keys;
    int mask_batch, is_causal;
    int job_heads;  // consecutive ones, of one group
    int section;    // runs of such heads whose jobs are handed out together
    float scale, binary_scale, keep_scale;  // the second is for powers of two

    DEVICE int query_tiles() const { return (queries + STEP - 1) / STEP; }
    DEVICE int key_blocks() const { return (keys + KEPT - 1) / KEPT; }
    DEVICE int all_query_tiles() const { return batch * heads * query_tiles(); }
    DEVICE int all_key_tiles() const { return batch * key_heads * key_blocks() * 2; }
};

struct MappedArguments {
    TensorMap query, gradient, key, value;
    Arguments rest;
};

// What the producer tells the other warps of a job, and of a step.
struct alignas(16) Job {
    int steps;  // negative when no job is left
    int batch, key_head, block;
};

struct alignas(8) Note {
    int tile;         // among the sums
    int first_query;  // negative if all of the tile is visible
};

// Operands lie in panels of swizzled rows, with 64 numbers in each.
constexpr int KEPT_PANEL = KEPT * 128, STEP_PANEL = STEP * 128;
constexpr int KEPT_BYTES = PANELS * KEPT_PANEL, STEP_BYTES = PANELS * STEP_PANEL;
constexpr int BITS_BYTES = KEPT * STEP / 8;  // [32 keys][query]
constexpr int SIDE_BYTES = sizeof(Statistics) + 2 * BITS_BYTES;
constexpr int JOB_SLOTS = IS_NARROW ? 2 : 1, STAGES = IS_NARROW ? 4 : 2, SCORE_SLOTS = IS_NARROW ? 4 : 3;
constexpr int NOTE_SLOTS = 16;
static_assert(NOTE_SLOTS > STAGES + SCORE_SLOTS);  // so a note needs no barrier of its own

constexpr int STAGED = JOB_SLOTS * 2 * KEPT_BYTES;
constexpr int SCORES = STAGED + STAGES * 2 * STEP_BYTES;
constexpr int OUTGOING = SCORES + SCORE_SLOTS * KEPT_PANEL;
constexpr int SIDES = OUTGOING + TILE_SUMS * sizeof(float);
constexpr int JOBS = SIDES + STAGES * SIDE_BYTES;
constexpr int NOTES = JOBS + JOB_SLOTS * sizeof(Job);
constexpr int BARRIERS = NOTES + NOTE_SLOTS * sizeof(Note);
static_assert(BARRIERS + 16 * (JOB_SLOTS + STAGES + SCORE_SLOTS) <= SHARED_BYTES);

template <class T> DEVICE T& at(int place) { return *reinterpret_cast<T*>(shared_bytes + place); }

// The slot that the `count`th use of a ring takes. Its barriers start at the FIRST pair.
template <int SLOTS, int FIRST> struct Slot {
    unsigned count;

    DEVICE int index() const { return count % SLOTS; }
    DEVICE Address full() const { return shared_memory() + BARRIERS + 16 * (FIRST + index()); }
    DEVICE Address empty() const { return full() + 8; }
    DEVICE void await_full() const { await(full(), count / SLOTS % 2); }
    DEVICE void await_empty() const { await(empty(), count / SLOTS % 2 ^ 1); }

    DEVICE static void init(int writers, int readers) {
        for (Slot slot = {0}; slot.count < SLOTS; ++slot.count) {
            init_barrier(slot.full(), writers);
            init_barrier(slot.empty(), readers);
        }
    }
};

DEVICE void arrive_as_warp(Address barrier) {
    __syncwarp();
    if (is_elected()) arrive(barrier);
}

struct JobSlot : Slot<JOB_SLOTS, 0> {
    DEVICE Address keys() const { return shared_memory() + index() * 2 * KEPT_BYTES; }
    DEVICE Address values() const { return keys() + KEPT_BYTES; }
    DEVICE Job& job() const { return at<Job>(JOBS + index() * sizeof(Job)); }
};

struct Stage : Slot<STAGES, JOB_SLOTS> {
    DEVICE Address queries() const { return shared_memory() + STAGED + index() * 2 * STEP_BYTES; }
    DEVICE Address gradients() const { return queries() + STEP_BYTES; }
    DEVICE int levels() const { return SIDES + index() * SIDE_BYTES; }
    DEVICE int deltas() const { return levels() + sizeof(Statistics::levels); }
    DEVICE int visible() const { return levels() + sizeof(Statistics); }
    DEVICE int kept() const { return visible() + BITS_BYTES; }
};

// The scores' gradient, as [keys, queries].
struct ScoreSlot : Slot<SCORE_SLOTS, JOB_SLOTS + STAGES> {
    DEVICE Address rows() const { return shared_memory() + SCORES + index() * KEPT_PANEL; }
};

DEVICE Note& note_of(unsigned step) { return at<Note>(NOTES + step % NOTE_SLOTS * sizeof(Note)); }
