// A product of BF16 logits that stores `exp(factor * (logit - shift))`, with a shift for each row.
//
// It also leaves each row's sum of those in each tile, and its largest logit there. See loss/exponential_loss.py.
#define HAS_OWN_EPILOGUE
#define IS_CONDITIONAL
struct EpilogueTensors {
    const float* shifts;
    float2* notes;         // [tiles across, M]: the sum, and the largest logit
    const int* is_needed;  // else the kernel ends at once
};

#include "chunks.cuh"

constexpr Pair NOTHING = 0xff80ff80;  // minus infinity, twice

class Epilogue : public Chunks<64> {
  public:
    static constexpr int EXCHANGES = CHUNKS;
    static constexpr bool HAS_EXTRA_TURN = true;

    DEVICE Epilogue(const Arguments& given, Seat seat) : Chunks(given, seat) {}

    DEVICE void begin(Tile tile) {
        move_to(tile);
        previous_across = current_across;
        current_across = tile.column / OUT_N;
    }

    DEVICE void exchange(int chunk) {
        if (__any_sync(WARP, previous.rows > 0)) put(chunk);
        if (chunk + 1 == CHUNKS) load_shifts(0, current);
        else if (ends_slab(chunk)) load_shifts(slab_of(chunk + 1), previous);
    }

    DEVICE void end(const Sums& sums, bool) {
        UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) products[chunk] = rounded(sums, chunk);
        start_slab();
    }

  private:
    Scattered products[CHUNKS];
    float shifts[2], totals[2];  // of this lane's rows of a slab
    Pair peaks;                  // one of each row
    int previous_across = 0, current_across = 0;

    static constexpr DEVICE bool ends_slab(int chunk) { return (chunk + 1) % CHUNKS_ACROSS == 0; }

    static DEVICE Pair larger(Pair a, Pair b) {
        asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        return a;
    }

    DEVICE void start_slab() { totals[0] = totals[1] = 0, peaks = NOTHING; }

    DEVICE void load_shifts(int slab, const Window& window) {
        UNROLL for (int index = 0; index < 2; ++index) {
            const int row = 64 * slab + 8 * index;
            shifts[index] = row < window.rows ? tensors.shifts[given.m - window.rows + row] : 0;
        }
    }

    // Only the last tile of a row needs it. The pin keeps the others from working it out.
    static DEVICE void hide_beyond(int count, Rows& rows) {
        const auto kept = [&](int at) { return count > 2 * at + 1 ? ~0u : count > 2 * at ? 0xffffu : 0u; };
        const auto hidden = [](Pair pair, Pair mask) {
            pin(pair);
            return pair & mask | NOTHING & ~mask;
        };
        UNROLL for (uint4& unit : rows.units) unit = each_pair(hidden, unit, {kept(0), kept(1), kept(2), kept(3)});
    }

    DEVICE void put(int chunk) {
        Rows rows = plain(products[chunk]);
        const int count = previous.columns - 8 * unit_of(chunk, 0);
        if (__any_sync(WARP, count < 8)) hide_beyond(count, rows);
        Pair largest[2];
        UNROLL for (int index = 0; index < 2; ++index) {
            uint4& unit = rows.units[index];
            Pair pairs[4] = {unit.x, unit.y, unit.z, unit.w};
            largest[index] = larger(larger(pairs[0], pairs[1]), larger(pairs[2], pairs[3]));
            UNROLL for (Pair& pair : pairs) pair = exponentials(pair, index);
            unit = {pairs[0], pairs[1], pairs[2], pairs[3]};
        }
        peaks = larger(peaks, larger(halves(largest[0], largest[1], false), halves(largest[0], largest[1], true)));
        store<true>(static_cast<Element*>(given.outs[0]), chunk, previous, rows);
        if (ends_slab(chunk)) store_notes(slab_of(chunk));
    }

    // The total is that of the rounded numbers, so that the shares of a row add up to one.
    DEVICE Pair exponentials(Pair logits, int index) {
        const float2 wide = widened(logits);
        const float factor = given.parts[0].factor;  // with the change of base
        const Pair result =
            rounded(power_of_two((wide.x - shifts[index]) * factor), power_of_two((wide.y - shifts[index]) * factor));
        totals[index] += widened(result).x + widened(result).y;
        return result;
    }

    DEVICE void store_notes(int slab) {
        UNROLL for (int other = 1; other < UNITS; other *= 2) {
            UNROLL for (float& total : totals) total += __shfl_xor_sync(WARP, total, other);
            peaks = larger(peaks, __shfl_xor_sync(WARP, peaks, other));
        }
        const int index = lane % UNITS, row = 64 * slab + 8 * index;
        const float2 note = index ? float2{totals[1], widened(peaks).y} : float2{totals[0], widened(peaks).x};
        if (index < 2 && row < previous.rows && previous.columns + 8 * index > 0)
            tensors.notes[(previous_across + 1ll) * given.m - previous.rows + row] = note;
        start_slab();
    }
};

#include "main_loop.cuh"
