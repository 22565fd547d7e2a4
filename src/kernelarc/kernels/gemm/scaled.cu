// A product for Hopper whose operands have an FP32 scale for each block of terms, with the epilogue of hopper.cu.
//
// The operands are e4m3, or BF16 (OPERAND_BYTES). Either way a step is 128 bytes of each row, so the ring takes FP8 as
// 16-bit pairs. Tensor cores add up one step, since their FP8 sums keep only 14 bits. The ordinary cores scale those
// sums and add them to the total. With ONE_BLOCK, BF16 operands have one scale for all terms, which comes at the end.
#include "epilogue.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

// A piece lies within one block of a right operand's scales.
constexpr int SCALED_COLUMNS = 128, PIECES = BLOCK_N / PIECE_N;
constexpr int STEPS_A_BLOCK = OPERAND_BYTES;  // of 128 terms

#if OPERAND_BYTES == 1
#define SHAPE "k32.f32.e4m3.e4m3"
#define LAYOUTS ""
#else
#define SHAPE "k16.f32.bf16.bf16"
#define LAYOUTS ", 0, 0"
#endif

#if ONE_BLOCK
#define WIDTH MMA_N
#else
#define WIDTH PIECE_N
#endif

DEVICE void multiply_piece(float* sums, unsigned long long a, unsigned long long b, int adds) {
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %2, 0;"
                 "wgmma.mma_async.sync.aligned.m64n" TEXT(WIDTH) SHAPE
                 " {%3, %4, %5, %6" COLUMNS(WIDTH, NAMES) "}, %0, %1, adds, 1, 1" LAYOUTS "; }"
                 : "+l"(a), "+l"(b), "+r"(adds) OPERANDS(3, 4, 5, 6) COLUMNS(WIDTH, OPERANDS));
}

// The scales of a lane's rows. Four lanes share those rows, so each holds one of four blocks of terms in a row.
// The next four are loaded while these are used, since a load takes longer than a step.
class Scales {
  public:
    float of_step[SLABS][PIECES][2];

    DEVICE Scales(const Arguments& given) : given(given) {}

    DEVICE void load(Tile tile, int first_block) {
        const int blocks = ONE_BLOCK ? 1 : (given.steps + STEPS_A_BLOCK - 1) / STEPS_A_BLOCK;
        const int block = min(first_block + int(threadIdx.x % 4), blocks - 1);
        const int warp = threadIdx.x / 32;
        const int top = tile.row + warp / 4 * 64 * SLABS + warp % 4 * 16 + threadIdx.x % 32 / 4;
        UNROLL for (int slab = 0; slab < SLABS; ++slab) UNROLL for (int index = 0; index < 2; ++index) {
            const int row = min(top + 64 * slab + 8 * index, given.m - 1);
            of_rows[slab][index] = __ldg(given.block_scales[0] + 1ll * row * blocks + block);
        }
        UNROLL for (int piece = 0; piece < PIECES; ++piece) {
            const int half = piece * PIECE_N / OUT_N;
            const int column = min(tile.column + piece * PIECE_N % OUT_N, given.parts[tile.part].n - 1);
            of_pieces[piece] = __ldg(given.block_scales[1 + tile.part + half] + column / SCALED_COLUMNS * blocks + block);
        }
    }

    // To the blocks that have been loaded, which begin with this one.
    DEVICE void move_on(Tile tile, int first_block) {
        UNROLL for (int slab = 0; slab < SLABS; ++slab) UNROLL for (int piece = 0; piece < PIECES; ++piece)
            UNROLL for (int index = 0; index < 2; ++index)
                in_use[slab][piece][index] = of_rows[slab][index] * of_pieces[piece];
        load(tile, first_block + 4);
    }

    DEVICE void begin_step(Tile tile, int step) {
        UNROLL for (int slab = 0; slab < SLABS; ++slab) UNROLL for (int piece = 0; piece < PIECES; ++piece)
            UNROLL for (int index = 0; index < 2; ++index)
                of_step[slab][piece][index] = __shfl_sync(WARP, in_use[slab][piece][index], step / STEPS_A_BLOCK, 4);
        if ((step + 1) % (4 * STEPS_A_BLOCK) == 0) move_on(tile, (step + 1) / STEPS_A_BLOCK);
    }

    DEVICE void apply_to(Sums& sums) const {
        UNROLL for (int slab = 0; slab < SLABS; ++slab) UNROLL for (int sum = 0; sum < BLOCK_N / 2; ++sum)
            sums[slab][sum] *= of_rows[slab][sum / 2 % 2] * of_pieces[sum / (PIECE_N / 2)];
    }

  private:
    const Arguments& given;
    float of_rows[SLABS][2], of_pieces[PIECES];
    float in_use[SLABS][PIECES][2];
};

DEVICE void multiply_step(float* sums, Ring ring, int slab, int column, int adds) {
    UNROLL for (int slice = 0; slice < ROW_BYTES / 32; ++slice)
        multiply_piece(sums, describe<false>(ring.a() + slab * 64 * ROW_BYTES, slice),
                       describe<false>(ring.b() + column * ROW_BYTES, slice), adds + slice);
}

// While one warpgroup scales its sums, the tensor cores work for another.
DEVICE void add_scaled_step(Sums& sums, Scales& scales, Ring ring, Seat seat, Tile tile, int first_slab, int step) {
    UNROLL for (int slab = 0; slab < SLABS; ++slab) UNROLL for (int piece = 0; piece < PIECES; ++piece) {
        float part[WIDTH / 2];
        begin_products();
        multiply_step(part, ring, first_slab + slab, piece * PIECE_N, 0);
        commit_products();
        if (slab == 0 && piece == 0) scales.begin_step(tile, step);
        await_products<0>();
        UNROLL for (float& sum : part) asm volatile("" : "+f"(sum)::"memory");
        if (slab == SLABS - 1 && piece == PIECES - 1) release(seat, ring.empty());
        UNROLL for (int sum = 0; sum < PIECE_N / 2; ++sum)
            sums[slab][piece * PIECE_N / 2 + sum] += part[sum] * scales.of_step[slab][piece][sum / 2 % 2];
        pin(sums);
    }
}

DEVICE void consume(const Arguments& given, Seat seat, int first_slab) {
    Epilogue epilogue(given, seat);
    Scales scales(given);
    Ring ring;
    const int clusters = gridDim.x / CLUSTER;
    int turn = blockIdx.x / CLUSTER;
    Tile tile = locate(given, seat, turn);
    scales.load(tile, 0);
    while (true) {
        Sums sums = {};
        Address in_use;
        int step = 0;
        if constexpr (ONE_BLOCK) pin(sums);
        else scales.move_on(tile, 0);
        const auto multiply_until = [&](int end) {
            _Pragma("unroll 1") for (; step < end; ++step, ring.advance()) {
                await(ring.full(), ring.parity);
                if constexpr (ONE_BLOCK) {  // as in main_loop.cuh, products are queued before the last are awaited
                    begin_products();
                    UNROLL for (int slab = 0; slab < SLABS; ++slab)
                        multiply_step(sums[slab], ring, first_slab + slab, 0, 1);
                    commit_products();
                    await_products<1>();
                    if (step > 0) release(seat, in_use);
                    in_use = ring.empty();
                } else {
                    add_scaled_step(sums, scales, ring, seat, tile, first_slab, step);
                }
            }
        };
        epilogue.begin(tile);
        UNROLL for (int chunk = 0; chunk < (RESIDUAL ? CHUNKS : HELD); ++chunk) {
            multiply_until(1 + chunk * given.steps / (CHUNKS + 2));
            epilogue.exchange(chunk);
        }
        multiply_until(given.steps);
        if constexpr (ONE_BLOCK) {
            await_products<0>();
            pin(sums);
            release(seat, in_use);
            scales.apply_to(sums);
        }
        turn += clusters;
        const bool is_last = turn >= given.turns;
        if (!is_last) {
            tile = locate(given, seat, turn);
            scales.load(tile, 0);
        }
        epilogue.end(sums, is_last);
        if (is_last) return;
    }
}
