// How the tensor cores read an operand in shared memory.
#pragma once
#include "../cuda/products.cuh"
#include "shape.cuh"

// An operand lies in rows of 128 bytes, swizzled in blocks of 8 rows. A row runs along K; or, if the operand is
// transposed, along 64 of M or N, and the next 64 start after BLOCK_K rows. `slice` counts 16 terms of K.
template <bool TRANSPOSED> DEVICE unsigned long long describe(Address tile, int slice) {
    constexpr unsigned long long swizzle = 1ull << 62, block = 1024ull / 16 << 32;
    constexpr unsigned across = (TRANSPOSED ? BLOCK_K * ROW_BYTES / 16 : 1) << 16;
    return swizzle | block | (across + (tile & 0x3ffff) / 16 + slice * (TRANSPOSED ? 16 * ROW_BYTES : 32) / 16);
}
