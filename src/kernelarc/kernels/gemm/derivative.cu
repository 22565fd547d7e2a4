// A product that is the gradient of an activation's result, taken on to the gradient of that activation's input.
//
// With two SAVED matrices, the result was `activation(first) * second`, and there is a gradient for each. A chunk's
// share of them is loaded when the chunk before it leaves, from L2, which was asked for it AHEAD chunks earlier.
#define HAS_OWN_EPILOGUE
struct EpilogueTensors {
    const unsigned short *first, *second;
    unsigned short* of_second;
    float* column_sums;  // of the first gradient, for each run of 16 rows
};

#include "activations.cuh"
#include "chunks.cuh"

constexpr int AHEAD = 1;  // with more, L2 would drop some before they are loaded

class Epilogue : public Chunks<> {
  public:
    static constexpr int EXCHANGES = HELD;
    static constexpr bool HAS_EXTRA_TURN = true;

    DEVICE Epilogue(const Arguments& given, Seat seat) : Chunks(given, seat) {}

    DEVICE void begin(Tile tile) {
        move_to(tile);
        previous_left = current_left;
        current_left = tile.column;
    }

    DEVICE void exchange(int chunk) {
        if (__any_sync(WARP, previous.rows > 0)) put(chunk, previous, previous_left);
        if (chunk + 1 < HELD) load_saved(chunk + 1, previous);
        else UNROLL for (int early = HELD; early < CHUNKS; ++early) load_saved(early, current);
        // Chunks leave in the order of their numbers, but the first to go are those that are not held.
        const int later = chunk + 1 + AHEAD;
        if (later < HELD) ask_for_saved(later, previous);
        else ask_for_saved(later % CHUNKS, current);
    }

    DEVICE void end(const Sums& sums, bool) {
        UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) products[chunk] = rounded(sums, chunk);
        load_saved(0, current);
        UNROLL for (int chunk = HELD; chunk < CHUNKS; ++chunk) {
            ask_for_saved((chunk + 1 + AHEAD) % CHUNKS, current);
            put(chunk, current, current_left);
        }
    }

  private:
    Scattered products[CHUNKS];
    Rows firsts[CHUNKS], seconds[CHUNKS];
    int previous_left = 0, current_left = 0;  // each tile's first column

    DEVICE void ask_for_saved(int chunk, const Window& window) const {
        ask_for(tensors.first, chunk, window);
        if (SAVED == 2) ask_for(tensors.second, chunk, window);
    }

    DEVICE void load_saved(int chunk, const Window& window) {
        firsts[chunk] = load(tensors.first, chunk, window);
        if (SAVED == 2) seconds[chunk] = load(tensors.second, chunk, window);
    }

    // In FP32, since a product of two of them could overflow FP16 where that of all three does not.
    static DEVICE Pair times_slope(Pair gradient, Pair first, Pair second) {
        const float2 outer = widened(gradient), x = widened(first), other = SAVED == 2 ? widened(second) : float2{1, 1};
        return rounded(outer.x * other.x * slope(x.x), outer.y * other.y * slope(x.y));
    }

    static DEVICE Pair times_activated(Pair gradient, Pair first) { return times(gradient, activated(first)); }

    DEVICE void put(int chunk, const Window& window, int left) const {
        const Rows gradient = plain(products[chunk]);
        Rows of_first;
        UNROLL for (int index = 0; index < 2; ++index) {
            const uint4 outer = gradient.units[index], x = firsts[chunk].units[index];
            const uint4 other = SAVED == 2 ? seconds[chunk].units[index] : uint4{};
            of_first.units[index] = {times_slope(outer.x, x.x, other.x), times_slope(outer.y, x.y, other.y),
                                     times_slope(outer.z, x.z, other.z), times_slope(outer.w, x.w, other.w)};
        }
        const Rows of_second = each(gradient, firsts[chunk], times_activated);
        store<true>(static_cast<Element*>(given.outs[0]), chunk, window, of_first);
        if (SAVED == 2) store<true>(tensors.of_second, chunk, window, of_second);
        if (COLUMN_SUMS) store_column_sums(chunk, window, left, of_first);
    }

    // Eight lanes have the same eight columns. They halve those three times, until each has the whole sum of one.
    DEVICE void store_column_sums(int chunk, const Window& window, int left, const Rows& values) const {
        const int top = 64 * slab_of(chunk), group = lane / UNITS;
        float sums[8] = {};
        UNROLL for (int index = 0; index < 2; ++index) {
            const uint4 unit = values.units[index];
            const Pair pairs[4] = {unit.x, unit.y, unit.z, unit.w};
            UNROLL for (int at = 0; at < 4; ++at) {
                const float2 two = widened(top + 8 * index < window.rows ? pairs[at] : 0);
                sums[2 * at] += two.x, sums[2 * at + 1] += two.y;
            }
        }
        UNROLL for (int half = 4; half; half /= 2) UNROLL for (int at = 0; at < half; ++at) {
            const bool is_upper = group & half;
            const float sent = is_upper ? sums[at] : sums[at + half], kept = is_upper ? sums[at + half] : sums[at];
            sums[at] = kept + __shfl_xor_sync(WARP, sent, half * UNITS);
        }
        const int column = 8 * unit_of(chunk, 0) + group, run = (given.m - window.rows + top) / 16;
        if (top < window.rows + group && column < window.columns)
            tensors.column_sums[1ll * run * stride(0) + left + lane % UNITS * 8 + column] = sums[0];
    }
};

#include "main_loop.cuh"
