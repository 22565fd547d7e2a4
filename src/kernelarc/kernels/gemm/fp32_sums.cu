// A product whose sums are stored in FP32, as they are. It suits a weight's gradient, whose K is long.
#define HAS_OWN_EPILOGUE
struct EpilogueTensors {
    const float* row_factors;  // may be null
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
        UNROLL for (int slab = 0; slab < SLABS; ++slab) UNROLL for (int index = 0; index < 2; ++index) {
            const int row = 64 * slab + 8 * index;
            if (row >= current.rows) continue;
            const float factor = tensors.row_factors ? tensors.row_factors[given.m - current.rows + row] : 1;
            float* const start = static_cast<float*>(given.outs[0]) + current.offset + 1ll * row * stride(0) - shortfall;
            UNROLL for (int unit = 0; unit < OUT_N / 8; ++unit) {
                const float* two = &sums[slab][4 * unit + 2 * index];
                if (owns(seat, slab * CHUNKS_ACROSS + unit / UNITS))
                    put(start + 8 * unit, current.columns + shortfall - 8 * unit, two[0] * factor, two[1] * factor);
            }
        }
    }

  private:
    // Only this thread adds to these places, so the atomics keep the order of the sum. They spare it the wait for a load.
    static DEVICE void put(float* place, int count, float first, float second) {
        if constexpr (ALIGNED) {
            if (count > 0 && RESIDUAL) atomicAdd(reinterpret_cast<float2*>(place), float2{first, second});
            else if (count > 0) *reinterpret_cast<float2*>(place) = {first, second};
        } else {
            if (count > 0) place[0] = RESIDUAL ? place[0] + first : first;
            if (count > 1) place[1] = RESIDUAL ? place[1] + second : second;
        }
    }
};

#include "main_loop.cuh"
