// Where operands and sums lie, in a product whose left operand passes through registers. A step has TERMS terms.
#pragma once
#include "instructions.cuh"

// A step's share of an operand in shared memory. A line runs along the axis that is dense in global memory. Lines are
// cut into panels at most 128 bytes wide, whose 16-byte units are swizzled so that a warp's reads fall in all banks.
template <int ROWS, int SIZE_, bool TRANSPOSED_> struct Layout {
    static constexpr bool TRANSPOSED = TRANSPOSED_;
    static constexpr unsigned SIZE = SIZE_, LINES = TRANSPOSED ? TERMS : ROWS, LENGTH = TRANSPOSED ? ROWS : TERMS;
    static constexpr unsigned WIDTH = LENGTH * SIZE % 128 ? LENGTH * SIZE & -(LENGTH * SIZE) : 128;
    static constexpr unsigned PANEL = LINES * WIDTH, BYTES = LINES * LENGTH * SIZE;

    // Places add up, if one is a whole number of panels along and of 8 lines down.
    static DEVICE unsigned place(unsigned line, unsigned along) {
        const unsigned offset = line * WIDTH + along * SIZE % WIDTH;
        const unsigned swizzle = SIZE == 2 ? offset >> 3 : TRANSPOSED ? (line & 6) << 4 : (line & 3) << 5;
        return along * SIZE / WIDTH * PANEL + (offset ^ (swizzle & (WIDTH - 16)));
    }

    static DEVICE unsigned place_of(unsigned row, unsigned term) {
        return TRANSPOSED ? place(term, row) : place(row, term);
    }

    // For the tensor cores. `slice` counts 16 terms.
    static DEVICE unsigned long long describe(Address start, int slice) {
        constexpr unsigned long long swizzle = WIDTH == 128 ? 1 : WIDTH == 64 ? 2 : 3, eight_lines = 8 * WIDTH / 16;
        constexpr unsigned across = (TRANSPOSED ? PANEL / 16 : 1) << 16;
        const unsigned offset = slice * (TRANSPOSED ? 16 * WIDTH : 32);
        return swizzle << 62 | eight_lines << 32 | (across + (start & 0x3ffff) / 16 + offset / 16);
    }
};

// A lane has two rows that lie 8 apart. Of every 8 terms, and of every 8 columns of sums, it has two.
DEVICE unsigned own_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }
DEVICE unsigned own_pair() { return threadIdx.x % 4 * 2; }
