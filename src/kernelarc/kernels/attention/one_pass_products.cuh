// The tensor cores' products in one_pass.cuh, and the ways in which their sums leave it.
#pragma once
#include "one_pass_memory.cuh"

#define SIXTEEN_SUMS "{%6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21}"
#define PRODUCT_32(REST)                                                                                               \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %5, 0; wgmma.mma_async.sync.aligned.m64n32k16.f32."             \
                 TEXT(TYPE) "." TEXT(TYPE) " " SIXTEEN_SUMS ", " REST "; }"                                            \
                 : LEFT, "+l"(b), "+r"(adds) OPERANDS(6, 7, 8, 9) OPERANDS(10, 11, 12, 13) OPERANDS(14, 15, 16, 17)    \
                   OPERANDS(18, 19, 20, 21))

// No product here reaches beyond one panel.
DEVICE unsigned long long describe(Address rows, unsigned units) {
    return 1ull << 62 | 1024ull / 16 << 32 | ((rows & 0x3ffff) / 16 + ((1 << 16) + units));
}

// A slice is 16 terms. Those run along a panel's rows, or else down them.
DEVICE constexpr int along(int slice, int panel_bytes) { return (slice / 4 * panel_bytes + slice % 4 * 32) / 16; }
DEVICE constexpr int down(int slice) { return slice * 16 * 128 / 16; }

// 64 rows of a kept operand, or 64 of its columns, times the 32 rows at `right`. The smallest parts come first.
template <bool BY_COLUMNS, int SLICES, int PARTS = 1>
DEVICE void queue_tile(float (&sums)[16], Address left, Address right) {
    begin_products();
    UNROLL for (int term = 0; term < PARTS * SLICES; ++term) {
        const int part = PARTS - 1 - term / SLICES, slice = term % SLICES;
        auto a = describe(left, BY_COLUMNS ? down(slice) : along(slice, KEPT_PANEL));
        auto b = describe(right, along(slice, STEP_PANEL) + part * (BY_COLUMNS ? TURNED_BYTES : PART_BYTES) / 16);
        int adds = term, spare[3] = {};  // the lists of operands start at the seventh
#define LEFT "+l"(a), "+r"(spare[0]), "+r"(spare[1]), "+r"(spare[2])
        if constexpr (BY_COLUMNS) PRODUCT_32("%0, %4, adds, 1, 1, 1, 0");
        else PRODUCT_32("%0, %4, adds, 1, 1, 0, 0");
#undef LEFT
    }
    commit_products();
}

DEVICE void multiply_half_panel(float (&sums)[16], Pair (&a)[4], unsigned long long b, int adds) {
#define LEFT "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])
    PRODUCT_32("{%0, %1, %2, %3}, %4, adds, 1, 1, 1");
#undef LEFT
}

// Leaves two FP32 numbers in one place of each part, from the largest.
template <int PARTS> DEVICE void split(Pair (&parts)[PARTS][2][4], int half, int place, float first, float second) {
    UNROLL for (int part = 0; part < PARTS; ++part) {
        const Pair pair = parts[part][half][place] = rounded(first, second);
        first -= widened(pair).x;
        second -= widened(pair).y;
    }
}

// The gradient of a warpgroup's 64 keys or values, whose elements have BYTES in memory.
template <int SIZE, int BYTES> struct Gradient {
    static constexpr int HALVES = (SIZE + 31) / 32, PANELS = HALVES / 2;
    float panels[PANELS ? PANELS : 1][32] = {}, half[16] = {};

    DEVICE void pin_sums() {
        if constexpr (BYTES && PANELS) pin(panels);
        if constexpr (BYTES && HALVES % 2) pin(half);
    }

    DEVICE void queue_part(Pair (&tile)[2][4], Address rows, int units) {
        UNROLL for (int slice = 0; slice < 2; ++slice) {
            const auto right = [&](int panel) { return describe(rows, units + down(slice) + panel * STEP_PANEL / 16); };
            UNROLL for (int panel = 0; panel < PANELS; ++panel)
                multiply<true>(panels[panel], tile[slice], right(panel), 1);
            if constexpr (HALVES % 2) multiply_half_panel(half, tile[slice], right(PANELS), 1);
        }
    }

    // Of two split operands, it leaves out the products that are smaller than either's last part.
    template <int ROW_PARTS, int PARTS> DEVICE void queue(Pair (&tile)[PARTS][2][4], Address rows) {
        pin_sums(), pin(tile);
        begin_products();
        UNROLL for (int part = PARTS - 1; part >= 0; --part) UNROLL for (int other = ROW_PARTS - 1; other >= 0; --other)
            if (part + other < max(PARTS, ROW_PARTS)) queue_part(tile[part], rows, other * PART_BYTES / 16);
        commit_products();
    }

    DEVICE float2 two(int unit, int row) const {
        const float* sums = unit < 8 * PANELS ? panels[unit / 8] + unit % 8 * 4 : half + unit % 8 * 4;
        return {sums[2 * row], sums[2 * row + 1]};
    }

    // `key` is this thread's first. For 16 bits, neighbours trade pairs, so that each store fills whole sectors.
    DEVICE void store(char* out, int matrix, int key) const {
        const int quad = threadIdx.x % 4;
        UNROLL for (int row = 0; row < 2; ++row) {
            char* start = out + (size_t(matrix) * KEYS + key + 8 * row) * (SIZE * BYTES);
            const bool exists = key + 8 * row < KEYS;
            if constexpr (BYTES == 4) {
                UNROLL for (int unit = 0; unit < SIZE / 8; ++unit)
                    if (exists) reinterpret_cast<float2*>(start)[4 * unit + quad] = two(unit, row);
            } else {
                UNROLL for (int unit = 0; unit < SIZE / 8; unit += 2) {
                    const Pair first = rounded(two(unit, row).x, two(unit, row).y);
                    const Pair second = rounded(two(unit + 1, row).x, two(unit + 1, row).y);
                    const Pair traded = __shfl_xor_sync(WARP, quad % 2 ? first : second, 1);
                    const int own = unit + quad % 2;
                    if (exists && own < SIZE / 8)
                        reinterpret_cast<uint2*>(start)[2 * own + quad / 2] =
                            quad % 2 ? uint2{traded, second} : uint2{first, traded};
                }
            }
        }
    }
};

// As `store_blocks`, with each block transposed.
DEVICE void store_turned(Address row, const Pair (&blocks)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};"
                 ::"r"(blocks[0]), "r"(blocks[1]), "r"(blocks[2]), "r"(blocks[3]), "r"(row) : "memory");
}

// The copy engine adds a box of 32 x 32 FP32 numbers to memory, or stores it if no other block has a part of them.
// `await_stored_bytes` frees the box.
DEVICE void add_box(const TensorMap& map, int column, int row, int matrix, Address from) {
    if constexpr (BLOCKS > 1)
        asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.tile.bulk_group [%0, {%1, %2, %3}], [%4];"
                     ::"l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(from) : "memory");
    else
        asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.tile.bulk_group [%0, {%1, %2, %3}], [%4];"
                     ::"l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(from) : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
