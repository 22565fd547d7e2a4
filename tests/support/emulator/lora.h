// What LoRA's kernels use of kernels/cuda, on a CPU.
#pragma once
#include "warps.h"

inline Pair transposed_block(Pair block) {
    const unsigned* lanes = emulator::exchange(block);
    const int line = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 8 + line / 2, shift = line % 2 * 16;
    return (lanes[first] >> shift & 0xffff) | lanes[first + 4] >> shift << 16;
}

// Addresses in shared memory start at zero.
inline char* first_shared_byte() { return shared_memory(); }
#undef shared_bytes
#define shared_bytes first_shared_byte()
#define shared_memory() 0u
