// Paged attention for a batch with few keys, of which one request may have most. In paged_few.cu each chunk would add
// a wait.
//
// A block has 64 rows: some heads of its keys' owners. It reads the pages together with the offsets, and then all its
// queries, keys and values at once. Two warpgroups weigh half of MOST_KEYS each, and add their parts. There is no loop,
// so the time goes to instructions that run once, and what can be done during a wait is done there.
#include "../cuda/from_registers.cuh"
#include "paged_owners.cuh"
#include "paged_rows.cuh"

constexpr int THREADS = 256, HALF = MOST_KEYS / 2;
constexpr int HELD = 64, HELD_HEADS = HELD / OWNERS;
constexpr int LANES = 16;  // that copy one row
constexpr int AT_ONCE = THREADS / LANES, TURNS = HELD / AT_ONCE;
constexpr int SLICES = (SIZE + 15) / 16, COLUMNS = SIZE <= 64 ? 64 : 128;
constexpr int NO_KEY = 1 << 30;
constexpr int HOLD_BACK = 450;  // cycles, in which the other blocks ask for their keys
enum Barrier { SECOND_TURN = 1, VALUES, TOTALS = VALUES + 2 };  // the last two are one for each half

DEVICE Address address_of(const void* place) { return Address(__cvta_generic_to_shared(place)); }

// Rows of 128 numbers, as the tensor cores read them.
template <int COUNT> struct Panels {
    static constexpr int PANEL = COUNT * 128;
    char bytes[2][PANEL];

    DEVICE Address at(int row, int unit) const { return address_of(bytes[unit / 8]) + swizzled(row, unit % 8); }
};

struct Shared {
    Panels<HELD> queries;
    union {
        Panels<HALF> keys;
        Panels<HELD> part;  // of the outputs
    } halves[2];
    Panels<HALF> values[2];
    float2 weighed[2][HELD];  // a row's level and total
    Owner owners[OWNERS];  // -1 and NO_KEY for a key that has none
    unsigned attending[THREADS / 32];
    bool has_false_page;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && UNITS <= LANES);

struct Block {
    const Arguments& given;
    const int first_last, kv_head, octet;
    const int lane = threadIdx.x % 32, half = uniform(threadIdx.x / 128);
    const int copied_row = threadIdx.x / LANES, unit = threadIdx.x % LANES;
    const int warp_row = threadIdx.x / 32 % 4 * 16, own_row = warp_row + lane / 4;
    // The shuffle keeps the compiler from working the address out again at each use.
    Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(uniform(address_of(shared_bytes))));
    int copied_queries[TURNS];
    float scores[HALF / 2], levels[2], sums[COLUMNS / 2];
    Pair weights[HALF / 16][4];

    DEVICE int head(int row) const { return kv_head * GROUP + octet * 8 + row % HELD_HEADS; }
    DEVICE bool has_head(int row) const { return GROUP % HELD_HEADS == 0 || octet * 8 + row % HELD_HEADS < GROUP; }
    DEVICE int query(int row) const { return has_head(row) ? shared.owners[row / HELD_HEADS].query : -1; }

    // If the later keys all have an owner, as in one request or in whole prompts, the queries are known beforehand.
    DEVICE void prefetch_likely_queries() const {
        const int row = threadIdx.x % 128 / 2, first_unit = threadIdx.x % 2 * 8;
        const unsigned likely = given.queries - given.listed * PAGE + first_last + row / HELD_HEADS;
        if (likely < given.queries && has_head(row) && first_unit < UNITS)
            prefetch(given.q.start + given.q.of_query(likely, head(row)) + first_unit);
    }

    DEVICE void request_queries() {
        UNROLL for (int turn = 0; turn < TURNS; ++turn)
            copied_queries[turn] = unit < UNITS ? query(copied_row + turn * AT_ONCE) : -1;
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            const uint4* source = given.q.start + (given.q.of_query(copied_queries[turn], head(copied_row)) + unit);
            copy_unit(shared.queries.at(copied_row, unit) + turn * AT_ONCE * 128, source, copied_queries[turn] >= 0);
        }
        commit_copies();
    }

    // By a warpgroup. Neighbours copy one row together. Each has the start of one of their rows, and tells the others.
    DEVICE void request(const Panels<HALF>& to, const Strided& cache, unsigned own_offset) const {
        const uint4* start = settled(cache.start + unit);
        UNROLL for (int turn = 0; turn < HALF / 8; ++turn) {
            const unsigned offset = __shfl_sync(WARP, own_offset, turn, LANES);
            copy_unit(to.at(copied_row % 8, unit) + turn * 8 * 128, start + offset, offset != MISSING && unit < UNITS);
        }
        commit_copies();
    }

    DEVICE bool is_seen(int key) const {
        int first_key = NO_KEY;
        UNROLL for (int owner = 0; owner < OWNERS; ++owner) {
            const int first = shared.owners[owner].first_key;
            first_key = min(first_key, key <= first_last + owner ? first : NO_KEY);
        }
        return first_key <= key;
    }

    // The keys need not wait for the owners. Values do, since unused slots may hold NaN, which is costly to repair.
    DEVICE void gather() {
        const int key = half * HALF + unit * 8 + copied_row % 8;
        const bool is_listed = unit < HALF / 8 && key < min(first_last + OWNERS, given.listed * PAGE);
        const Integer listed = is_listed ? listed_page(given, key / PAGE) : 0;
        if (threadIdx.x < OWNERS) {
            shared.owners[threadIdx.x] = {-1, NO_KEY};
            shared.has_false_page = false;
        }
        __syncthreads();
        if (half == 1) prefetch_likely_queries();
        find_owners<THREADS>(given, first_last, shared.owners);
        const unsigned k_offset = given.k.of_key(page_at(given, listed), key, kv_head);
        const unsigned v_offset = given.v.of_key(page_at(given, listed), key, kv_head);
        // Between them, the blocks bring every key and value into L2 at once.
        if (is_listed && key >= first_last) UNROLL for (int first_unit = 0; first_unit < UNITS; first_unit += 8) {
            prefetch(given.k.start + k_offset + first_unit);
            prefetch(given.v.start + v_offset + first_unit);
        }
        request(shared.halves[half].keys, given.k, is_listed ? k_offset : MISSING);
        __syncthreads();
        request_queries();
        const bool is_needed = is_listed & is_seen(key);
        request(shared.values[half], given.v, is_needed ? v_offset : MISSING);
        if (is_needed && !is_page(given, listed)) shared.has_false_page = true;
    }

    // A bit for each of the thread's keys that the row does not see. The thread has two of every eight.
    DEVICE unsigned hidden_from(int row) const {
        const auto before = [&](int key) {
            const unsigned place = max(key - half * HALF - lane % 4 * 2, 0);
            return __funnelshift_lc(-1, 0, place / 8 * 2 + min(place % 8, 2u));
        };
        return before(shared.owners[row / HELD_HEADS].first_key) | ~before(first_last + row / HELD_HEADS + 1);
    }

    // The halves take turns, so that one weighs while the other multiplies.
    DEVICE void score() {
        const unsigned hidden[2] = {hidden_from(own_row), hidden_from(own_row + 8)};
        const bool is_masked = __any_sync(WARP, (hidden[0] | hidden[1]) << (32 - HALF / 4));
        await_copy_groups<1>();
        show_to_engines();
        __syncthreads();
        Pair queries[SLICES][4];
        UNROLL for (int slice = 0; slice < SLICES; ++slice)
            load_blocks(queries[slice], shared.queries.at(warp_row + lane % 16, 2 * slice + lane / 16));
        if (given.scale < 0) UNROLL for (int i = 0; i < 4 * SLICES; ++i) queries[i / 4][i % 4] ^= 0x80008000;
        if (half == 1) sync_at(SECOND_TURN, THREADS);
        queue_product<false, Panels<HALF>::PANEL>(scores, queries, shared.halves[half].keys.at(0, 0), false);
        if (half == 0) pass_by(SECOND_TURN, THREADS);
        await_products<0>();
        pin(scores);
        if (is_masked) UNROLL for (int row = 0; row < 2; ++row) UNROLL for (int i = 0; i < HALF / 4; ++i)
            if (hidden[row] & 1 << i) scores[i / 2 * 4 + 2 * row + i % 2] = MINUS_INFINITY;
    }

    DEVICE void weigh() {
        // A row's peak is taken before scaling, and hidden scores are infinite, so the factor must be positive.
        const float factor = fmaxf(fabsf(given.scale), 1e-30f);
        UNROLL for (int row = 0; row < 2; ++row) {
            float peaks[2] = {scores[2 * row], scores[2 * row + 1]};
            UNROLL for (int i = 2; i < HALF / 4; ++i)
                peaks[i % 2] = fmaxf(peaks[i % 2], scores[i / 2 * 4 + 2 * row + i % 2]);
            levels[row] = fmaxf(largest_in_quad(fmaxf(peaks[0], peaks[1])) * factor, LOWEST);
        }
        float totals[2] = {};
        UNROLL for (int i = 0; i < HALF / 2; ++i)
            totals[i / 2 % 2] += scores[i] = power_of_two(fmaf(scores[i], factor, -levels[i / 2 % 2]));
        UNROLL for (int i = 0; i < HALF / 4; ++i) weights[i / 4][i % 4] = rounded(scores[2 * i], scores[2 * i + 1]);
        UNROLL for (int row = 0; row < 2; ++row)
            shared.weighed[half][own_row + 8 * row] = {levels[row], sum_in_quad(totals[row])};
        pass_by(TOTALS + 1 - half, THREADS);
    }

    // Stores a row's `lse`. Returns what this half's sums count for, or NaN if the row is in doubt.
    DEVICE float close_softmax(int row, float own_level) const {
        const float2 first = shared.weighed[0][row], second = shared.weighed[1][row];
        const float level = fmaxf(first.x, second.x);
        const float total = first.y * power_of_two(first.x - level) + second.y * power_of_two(second.x - level);
        const bool is_trusted = (fabsf(level) < LARGEST_LEVEL) & !shared.has_false_page;
        const float share = power_of_two(own_level - level) * reciprocal(is_trusted ? total : NOT_A_NUMBER);
        if (half == 0 && lane % 4 < 2 && query(row) >= 0)
            given.lse[query(row) * HEADS + head(row)] = (level + __log2f(total)) * given.lse_factor;
        return share;
    }

    DEVICE void add_values() {
        await_copy_groups<0>();
        show_to_engines();
        sync_at(VALUES + half, 128);
        queue_product<true, Panels<HALF>::PANEL>(sums, weights, shared.values[half].at(0, 0), false);
        sync_at(TOTALS + half, THREADS);
        // Neighbours have the same two rows, and close one each.
        const float share = close_softmax(own_row + lane % 2 * 8, lane % 2 ? levels[1] : levels[0]);
        const float shares[2] = {__shfl_sync(WARP, share, 0, 2), __shfl_sync(WARP, share, 1, 2)};
        await_products<0>();
        pin(sums);
        UNROLL for (int slice = 0; slice < SLICES; ++slice) {
            Pair pairs[4];
            UNROLL for (int i = 0; i < 4; ++i) {
                const float* two = sums + 8 * slice + 2 * i;
                pairs[i] = rounded(two[0] * shares[i % 2], two[1] * shares[i % 2]);
            }
            store_blocks(shared.halves[half].part.at(warp_row + lane % 16, 2 * slice + lane / 16), pairs);
        }
    }

    // Adds the two parts. Returns whether all that the warp has stored is finite.
    DEVICE bool store() const {
        uint4 units[TURNS];
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            const auto part = [&](int of) {
                return load_shared(shared.halves[of].part.at(copied_row, unit) + turn * AT_ONCE * 128);
            };
            units[turn] = each_pair(plus, part(0), part(1));
        }
        uint4* out = settled(given.out + head(copied_row) * UNITS + unit);
        UNROLL for (int turn = 0; turn < TURNS; ++turn)
            if (copied_queries[turn] >= 0)
                store_global(out + size_t(copied_queries[turn]) * HEADS * UNITS, units[turn]);
        Pair zeros = 0;  // or NaN
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            const uint4 four = each_pair(times, units[turn], {});
            if (copied_queries[turn] >= 0) zeros |= four.x | four.y | four.z | four.w;
        }
        return !__any_sync(WARP, zeros & 0x7fff7fff);
    }

    DEVICE void repair_stored_rows() const {
        __syncwarp();
        _Pragma("unroll 1") for (int i = 0; i < 2 * TURNS; ++i) {
            const int row = i / 2 * AT_ONCE + threadIdx.x / 32 * 2 + i % 2;
            if (query(row) >= 0) attend_alone(given, query(row), head(row));
        }
    }

    DEVICE void attend() {
        gather();
        score();
        weigh();
        add_values();
        __syncthreads();
        if (!store()) repair_stored_rows();
    }
};

// A sleep would last too long.
DEVICE void hold_back() {
    for (const long long start = clock64(); clock64() - start < HOLD_BACK;) {}
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void attend(const __grid_constant__ Arguments given) {
    const int clearer = blockIdx.x - attending_blocks(given);
    if (clearer >= 0) return clear_share(given, clearer, reinterpret_cast<Shared*>(shared_bytes)->attending, hold_back);
    const unsigned block = -1 - clearer;  // the longest first
    const int first_last = block / (OCTETS * KV_HEADS) * OWNERS, kv_head = block / OCTETS % KV_HEADS;
    Block{given, first_last, kv_head, int(block % OCTETS)}.attend();
}
