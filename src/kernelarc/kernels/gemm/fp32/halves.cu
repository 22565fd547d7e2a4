// An FP32 matrix product for Hopper, from the FP16 halves that halving.cu makes. A row of a stage has 32 terms: their
// high halves, and then their low ones. So the ring is that of a 16-bit product whose K is twice as long.
#include "epilogue.cuh"

// See halves.py.
struct EpilogueTensors {
    Results results;  // but for the bias
    const int* row_notes;
    int* column_notes;  // and then one more, which is set if there is any doubt
    char* doubts;  // for every 16 x 16 results
};

#define HAS_OWN_EPILOGUE
#include "../pipeline.cuh"
#include "../wgmma.cuh"

constexpr int TERMS = BLOCK_K / 2, SLICES = TERMS / 16;
constexpr int RUN = SHORT_SUMS ? 1 : SLICES;  // slices that the tensor cores add up by themselves
constexpr int PITCH = 4 * BLOCK_N + 32;       // of the results' rows in shared memory, so that they fall in other banks
constexpr int RESULTS = BARRIERS + 16 * STAGES;

// A power of two as two factors. Those of a row and of a column can be multiplied without leaving FP32's range.
struct Unscaling {
    float first, second;

    DEVICE Unscaling(int note) {
        const int exponent = note >> 1;
        first = __int_as_float((127 + (exponent >> 1)) << 23);
        second = __int_as_float((127 + exponent - (exponent >> 1)) << 23);
    }
};

// From a warp's 16 rows of sums to shared memory. A lane has two rows that lie 8 apart, and two of every 8 columns.
class Unscaled {
  public:
    // It starts the loads that `stage` needs.
    DEVICE Unscaled(const Arguments& given, Tile tile)
        : given(given), top(tile.row + threadIdx.x / 32 * 16), left(tile.column), n(given.parts[0].n) {
        UNROLL for (int index = 0; index < 2; ++index)
            row_notes[index] = row_of(index) < given.m ? given.epilogue.row_notes[row_of(index)] : 0;
        UNROLL for (int index = 0; 32 * index < BLOCK_N; ++index) {
            const int column = left + 32 * index + lane;
            column_notes[index] = column < n ? given.epilogue.column_notes[column] : 0;
            bias[index] = given.biases[0] && column < n ? static_cast<const float*>(given.biases[0])[column] : 0;
        }
    }

    // Lost bits move a sum by at most K * 2^-21, and its terms add up to a third of the witness or more.
    DEVICE void note_doubts(const float* total, const float* crossed) const {
        int any_notes = row_notes[0] | row_notes[1];
        UNROLL for (int note : column_notes) any_notes |= note;
        bool is_doubtful = false;
        if (__any_sync(WARP, any_notes & 1)) {
            UNROLL for (int sum = 0; sum < BLOCK_N / 2; ++sum) {
                const int index = sum / 2 % 2, column = sum / 4 * 8 + sum % 2;
                const bool is_lossy = (row_notes[index] | of_column(column_notes, column)) & 1;
                const bool is_inside = (row_of(index) < given.m) & (left + column + lane % 4 * 2 < n);
                const bool is_sure = fabsf(total[sum]) + fabsf(crossed[sum]) >= 16.f * TERMS * given.steps;
                is_doubtful |= is_lossy & is_inside & !is_sure;
            }
            is_doubtful = __any_sync(WARP, is_doubtful);
        }
        if (is_doubtful) given.epilogue.column_notes[n] = 1;
        if (lane < BLOCK_N / 16 && top < given.m && left + 16 * lane < n)
            given.epilogue.doubts[1ll * top / 16 * ((n + 15) / 16) + left / 16 + lane] = is_doubtful;
    }

    DEVICE void stage(const float* total, const float* crossed) const {
        const unsigned staged = RESULTS + (threadIdx.x / 32 * 16 + lane / 4) * PITCH + lane % 4 * 8;
        const Unscaling rows[2] = {row_notes[0], row_notes[1]};
        UNROLL for (int unit = 0; unit < BLOCK_N / 8; ++unit) {
            float values[2][2];
            UNROLL for (int side = 0; side < 2; ++side) {
                const Unscaling column = of_column(column_notes, 8 * unit + side);
                const float added = of_column(bias, 8 * unit + side);
                UNROLL for (int index = 0; index < 2; ++index) {
                    const int sum = 4 * unit + 2 * index + side;
                    const float scaled = total[sum] + crossed[sum] * (1.f / 2048);
                    const float joined = scaled * (rows[index].first * column.first);
                    values[index][side] = joined * (rows[index].second * column.second) + added;
                }
            }
            UNROLL for (int index = 0; index < 2; ++index)
                shared<float2>(staged + 8 * index * PITCH + 32 * unit) = {values[index][0], values[index][1]};
        }
    }

  private:
    const Arguments& given;
    const int lane = threadIdx.x % 32, top, left, n;
    int row_notes[2];
    int column_notes[(BLOCK_N + 31) / 32];  // the warp has each column once
    float bias[(BLOCK_N + 31) / 32];

    DEVICE int row_of(int index) const { return top + 8 * index + lane / 4; }

    // `column` is that of lane 0. The others' lie beside it.
    template <class T> DEVICE T of_column(const T* held, int column) const {
        return __shfl_sync(WARP, held[column / 32], column % 32 + lane % 4 * 2);
    }
};

DEVICE void consume(const Arguments& given, Seat seat, int slab) {
    Ring ring;
    for_each_tile(given, seat, [&](Tile tile, bool) {
        const Unscaled unscaled(given, tile);
        Sums total = {}, leading, crossed;
        Address in_use;
        _Pragma("unroll 1") for (int step = 0; step < given.steps; ++step, ring.advance()) {
            const auto a = [&](int slice) { return describe<false>(ring.a() + slab * 64 * ROW_BYTES, slice); };
            const auto b = [&](int slice) { return describe<false>(ring.b(), slice); };
            await(ring.full(), ring.parity);
            UNROLL for (int first = 0; first < SLICES; first += RUN) {
                begin_products();
                UNROLL for (int slice = first; slice < first + RUN; ++slice)
                    multiply(leading[0], a(slice), b(slice), slice > first);
                commit_products();
                UNROLL for (int slice = first; slice < first + RUN; ++slice) {
                    multiply(crossed[0], a(slice), b(SLICES + slice), step + slice);
                    multiply(crossed[0], a(SLICES + slice), b(slice), 1);
                }
                commit_products();
                // Tensor cores truncate their sums, so the leading ones are short, and are added up while the rest run.
                await_products<1>();
                pin(leading);
                if (first == 0 && step > 0) release(seat, in_use);
                UNROLL for (int sum = 0; sum < BLOCK_N / 2; ++sum) total[0][sum] += leading[0][sum];
                pin(total);
            }
            in_use = ring.empty();
        }
        await_products<0>();
        pin(crossed);
        release(seat, in_use);
        const Slab<64, BLOCK_N, PITCH> results = {{}, tile.row + 64 * slab, tile.column, RESULTS + 64u * slab * PITCH};
        results.await_room();
        unscaled.stage(total[0], crossed[0]);
        unscaled.note_doubts(total[0], crossed[0]);
        results.finish(given.epilogue.results);
    });
    await_stored_bytes();
}
