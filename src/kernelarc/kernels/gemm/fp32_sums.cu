// A product whose sums are stored in FP32: as they are, or with ROUNDS as a 16-bit product would give them.
// It suits a weight's gradient, whose long K hides the stores.
#define HAS_OWN_EPILOGUE
struct EpilogueTensors {
    const float* row_factors;  // may be null. ROUNDS takes none
};

#include "chunks.cuh"

// With RESIDUAL, the sums are added to the output. Four lanes write one sector, so they need not trade.
class Epilogue : public Chunks<> {
  public:
    static constexpr int EXCHANGES = 0;
    static constexpr bool HAS_EXTRA_TURN = false;

    DEVICE Epilogue(const Arguments& given, Seat seat) : Chunks(given, seat) {}

    DEVICE void begin(Tile tile) { move_to(tile); }
    DEVICE void exchange(int) {}

    DEVICE void end(const Sums& sums, bool) const {
        const int shortfall = lane % UNITS * 6;  // of this lane's pair from its unit
        float* const out = static_cast<float*>(given.outs[0]) + current.offset - shortfall;
        UNROLL for (int slab = 0; slab < SLABS; ++slab) UNROLL for (int index = 0; index < 2; ++index) {
            const int row = 64 * slab + 8 * index;
            if (row >= current.rows) continue;
            const float factor = tensors.row_factors ? tensors.row_factors[given.m - current.rows + row] : 1;
            float* const start = out + 1ll * row * stride(0);
            UNROLL for (int unit = 0; unit < OUT_N / 8; ++unit) {
                const float* two = &sums[slab][4 * unit + 2 * index];
                float2 pair = {two[0] * factor, two[1] * factor};
                if (ROUNDS) pair = widened(rounded(two[0], two[1]));
                if (owns(seat, slab * CHUNKS_ACROSS + unit / UNITS))
                    put(start + 8 * unit, current.columns + shortfall - 8 * unit, pair);
            }
        }
    }

  private:
    // An atomic spares it the wait for a load. Only this thread adds there, so the order of the sum is fixed.
    static DEVICE void put(float* place, int count, float2 pair) {
        if constexpr (ALIGNED) {
            if (count > 0 && RESIDUAL) atomicAdd(reinterpret_cast<float2*>(place), pair);
            else if (count > 0) *reinterpret_cast<float2*>(place) = pair;
        } else {
            if (count > 0) place[0] = RESIDUAL ? place[0] + pair.x : pair.x;
            if (count > 1) place[1] = RESIDUAL ? place[1] + pair.y : pair.y;
        }
    }
};

#include "main_loop.cuh"
