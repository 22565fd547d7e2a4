// The threads of a GPU, on a CPU.
//
// Each is a fiber that runs until it must wait. Their order is shuffled and dynamic shared memory starts as NaN, so a
// missing barrier shows as a wrong answer.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "types.cuh"

inline uint3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;
constexpr int warpSize = 32;

namespace emulator {

struct Barrier {
    int arrived = 0;
    int absent = 0;  // threads that have exited, and that nobody waits for
    unsigned round = 0;
};

struct Warp {
    Barrier barrier;
    unsigned words[2][warpSize];
    unsigned turns[2][warpSize] = {};  // the exchange that each word is of
};

struct Block {
    alignas(1024) char memory[227 << 10];
    Barrier barrier, cluster_barrier, named_barriers[16];
    Warp warps[32];
    int votes;
};

struct Fiber {
    char stack[1 << 17];
    jmp_buf place;
    Block* block;
    Warp* warp;
    uint3 thread_index, block_index;
    unsigned lane, exchanges;
    bool done;
};

inline Fiber* fibers;
inline Fiber* current;
inline jmp_buf scheduler;
inline void (*body)();
inline int block_size, cluster_size;
inline long events;  // stays the same over a pass only in a deadlock
inline unsigned long long random_state;

inline Block& block() { return *current->block; }
inline Warp& warp() { return *current->warp; }
inline int cluster_rank() { return blockIdx.x % cluster_size; }
inline Block& peer(int rank) { return current->block[rank - cluster_rank()]; }

[[gnu::noinline]] inline void pause() {
    if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}

inline void open_if_full(Barrier& barrier, int threads) {
    ++events;
    if (barrier.arrived + barrier.absent < threads) return;
    barrier.arrived = 0;
    ++barrier.round;
}

inline void meet(Barrier& barrier, int threads) {
    const unsigned round = barrier.round;
    ++barrier.arrived;
    open_if_full(barrier, threads);
    while (barrier.round == round) pause();
}

inline void leave(Barrier& barrier, int threads) {
    ++barrier.absent;
    open_if_full(barrier, threads);
}

inline void meet_cluster() { meet(peer(0).cluster_barrier, cluster_size * block_size); }

// Gives the words of all the warp's lanes.
inline const unsigned* exchange(unsigned word) {
    Warp& own = *current->warp;
    const unsigned turn = ++current->exchanges;
    own.words[turn % 2][current->lane] = word;
    own.turns[turn % 2][current->lane] = turn;
    meet(own.barrier, warpSize);
    return own.words[turn % 2];
}

inline void begin_fiber() {
    pause();
    body();
    current->done = true;
    leave(warp().barrier, warpSize);
    leave(block().barrier, block_size);
    leave(peer(0).cluster_barrier, cluster_size * block_size);
    _longjmp(scheduler, 1);
}

[[gnu::noinline]] inline void resume(Fiber* fiber, ucontext_t* start = nullptr) {
    current = fiber;
    threadIdx = fiber->thread_index;
    blockIdx = fiber->block_index;
    if (_setjmp(scheduler)) return;
    if (start) setcontext(start);
    _longjmp(fiber->place, 1);
}

inline unsigned random_below(unsigned limit) {
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    return (random_state >> 33) % limit;
}

inline uint3 index_in(dim3 sides, unsigned number) {
    return {number % sides.x, number / sides.x % sides.y, number / sides.x / sides.y};
}

// `own` has a fiber for each lane of its warps, also for those beyond the last thread.
inline void begin_block(Block& block, unsigned number, Fiber* own, int lanes, int shared_bytes) {
    std::memset(block.memory, 0xff, shared_bytes);
    block.barrier = {};
    block.cluster_barrier = {};
    for (Barrier& barrier : block.named_barriers) barrier = {};
    ucontext_t start;
    getcontext(&start);
    for (int thread = 0; thread < lanes; ++thread) {
        Fiber& fiber = own[thread];
        fiber.block = &block;
        fiber.warp = &block.warps[thread / warpSize];
        fiber.thread_index = index_in(blockDim, thread);
        fiber.block_index = index_in(gridDim, number);
        fiber.lane = thread % warpSize;
        fiber.exchanges = 0;
        fiber.done = thread >= block_size;
        if (fiber.lane == 0) *fiber.warp = {};
        if (fiber.done) {
            ++fiber.warp->barrier.absent;
            continue;
        }
        start.uc_stack = {.ss_sp = fiber.stack, .ss_flags = 0, .ss_size = sizeof(fiber.stack)};
        makecontext(&start, begin_fiber, 0);
        resume(&fiber, &start);
    }
}

// A warp runs as far ahead of the others as it can.
inline void run_warp(Fiber* lanes) {
    for (long before = -1; before != events;) {
        before = events;
        const unsigned flip = random_below(warpSize);
        for (unsigned lane = 0; lane < warpSize; ++lane)
            if (!lanes[lane ^ flip].done) resume(&lanes[lane ^ flip]);
    }
}

// Gives false on a deadlock.
inline bool run_warps(Fiber** warps, int count) {
    while (count) {
        const long before = events;
        for (int at = count - 1; at >= 0; --at) {
            std::swap(warps[at], warps[random_below(at + 1)]);
            run_warp(warps[at]);
            if (warps[at]->warp->barrier.absent == warpSize) warps[at] = warps[--count];
        }
        if (events == before) return false;
    }
    return true;
}

// The blocks run in waves of `resident`, which must divide their number. Gives false on a deadlock.
inline bool run(int resident, int shared_bytes) {
    block_size = blockDim.x * blockDim.y * blockDim.z;
    const int lanes = (block_size + warpSize - 1) / warpSize * warpSize;
    const int warp_count = resident * lanes / warpSize;
    auto* blocks = static_cast<Block*>(std::aligned_alloc(alignof(Block), resident * sizeof(Block)));
    auto** warps = new Fiber*[warp_count];
    fibers = new Fiber[resident * lanes];
    bool has_ended = true;
    for (unsigned first = 0; has_ended && first < gridDim.x * gridDim.y * gridDim.z; first += resident) {
        for (int at = 0; at < resident; ++at)
            begin_block(blocks[at], first + at, fibers + at * lanes, lanes, shared_bytes);
        for (int at = 0; at < warp_count; ++at) warps[at] = fibers + at * warpSize;
        has_ended = run_warps(warps, warp_count);
    }
    delete[] fibers;
    delete[] warps;
    std::free(blocks);
    return has_ended;
}

}  // namespace emulator
