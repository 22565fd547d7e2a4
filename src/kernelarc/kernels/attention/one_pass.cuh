// Attention's backward pass for Hopper, which reads each [queries, keys] element once.
//
// A block keeps 128 keys, 64 for each of two warpgroups, and passes along the queries. So it has only a part of each
// row's sum. In each step it opens a tile: it computes all that needs no sum, posts its parts for the blocks of the
// other keys, and stashes what is left to do in shared memory. LAG steps later the sums have come, and it closes that
// tile. Those blocks have consecutive numbers, and blocks start in that order, so they all get to run together.
//
// The includer defines `opened` and `closed`, which compute one element, and describes the inputs.
#pragma once
#include "one_pass_helpers.cuh"
#include "one_pass_products.cuh"

constexpr bool IS_CRAMPED = (OF_VALUES ? VALUE_SIZE : 0) + (OF_KEYS ? KEY_SIZE : 0) > 256;

// A tile is [keys, queries] here. A thread has 16 elements of it: for each 8 queries, two queries of two keys.
struct Consumer {
    const Arguments& given;
    const Course course;
    const int warp = uniform(threadIdx.x / 32), group = warp / 4;
    unsigned lane = threadIdx.x % 32;
    Gradient<VALUE_SIZE, OF_VALUES> of_values;
    Gradient<KEY_SIZE, OF_KEYS> of_keys;
    Stage stage;

    DEVICE int key_of(int element) const { return 16 * warp + lane / 4 + element / 2 % 2 * 8; }
    DEVICE int query_of(int element) const { return lane % 4 * 2 + element / 4 * 8 + element % 2; }

    DEVICE int diagonal(int first, int element) const {
        return course.key() + key_of(element) - first - query_of(element);
    }

    DEVICE float if_inside(int first, int element, float number) const {
        const bool has_key = KEYS % KEPT == 0 || course.key() + key_of(element) < KEYS;
        return has_key && (QUERIES % STEP == 0 || first + query_of(element) < QUERIES) ? number : 0;
    }

    template <int INDEX = 0> DEVICE void find_loads(int (&places)[MOST_LOADS], int tile, int element) const {
        if constexpr (INDEX < LOAD_COUNT) {
            constexpr Load load = LOADS[INDEX];
            constexpr unsigned drift = load.row_bytes % 16;
            const unsigned corner = size_t(given.loads[INDEX]) + load.batch.offset(course.matrix(tile));
            const unsigned shift = corner + query_of(0) * drift + (element / 4 * 8 + element % 2) * drift % 16;
            places[INDEX] = stage.tiles() + load.place + query_of(element) * load.pitch() +
                            (load.is_aligned ? 0 : shift % 16) + key_of(element) * load.key_bytes;
            find_loads<INDEX + 1>(places, tile, element);
        }
    }

    // Calls `work(held, element, words)` for each four words that this thread stashes of a half of its elements.
    template <class Work> DEVICE void for_stash(unsigned tile, int half, Work work) const {
        uint4* words = &at<uint4>(STASH + tile % LAG * STASH_BYTES + half * STASH_BYTES / 2) + threadIdx.x;
        UNROLL for (int held = 0; held < HELD; ++held)
            UNROLL for (int element = 0; element < 8; element += is_narrow(held) ? 8 : 4, words += CONSUMERS)
                work(held, element, reinterpret_cast<unsigned(&)[4]>(*words));
    }

    DEVICE void stash(int tile, int half, const Opened (&elements)[8]) const {
        for_stash(tile, half, [&](int held, int first, unsigned (&place)[4]) {
            unsigned words[4];
            UNROLL for (int i = 0; i < 4; ++i)
                words[i] = is_narrow(held) ? rounded(elements[2 * i].held[held], elements[2 * i + 1].held[held])
                                           : __float_as_uint(elements[first + i].held[held]);
            reinterpret_cast<uint4&>(place) = {words[0], words[1], words[2], words[3]};
        });
    }

    DEVICE void unstash(int tile, int half, float (&elements)[8][HELD]) const {
        for_stash(tile, half, [&](int held, int first, unsigned (&place)[4]) {
            const uint4 four = reinterpret_cast<uint4&>(place);
            const unsigned words[4] = {four.x, four.y, four.z, four.w};
            UNROLL for (int i = 0; i < 4; ++i) {
                if (is_narrow(held)) {
                    elements[2 * i][held] = widened(words[i]).x;
                    elements[2 * i + 1][held] = widened(words[i]).y;
                } else {
                    elements[first + i][held] = __uint_as_float(words[i]);
                }
            }
        });
    }

    DEVICE int warp_parts(unsigned tile) const { return WARP_PARTS + tile % 2 * CONSUMERS * 4; }

    // Eight lanes share eight queries. Each round halves both, until a lane has the warp's part of one query.
    DEVICE void leave_parts(int tile, float (&parts)[8]) const {
        UNROLL for (int width = 4; width; width /= 2) UNROLL for (int i = 0; i < width; ++i) {
            const bool is_upper = lane & 4 * width;
            const float traded = __shfl_xor_sync(WARP, is_upper ? parts[i] : parts[i + width], 4 * width);
            parts[i] = (is_upper ? parts[i + width] : parts[i]) + traded;
        }
        at<float>(warp_parts(tile) + 4 * (32 * warp + query_of(0) + lane / 8 * 8 + lane / 4 % 2)) = parts[0];
    }

    DEVICE void post_parts(int tile) const {
        float part = 0;
        UNROLL for (int other = 0; other < CONSUMERS / 32; ++other)
            part += at<float>(warp_parts(tile) + 4 * (32 * other + lane));
        post(course.parts(given, tile) + course.block * STEPS * STEP, part);
    }

    DEVICE void open(int tile, const float (&products)[16], Pair (&for_values)[2][4]) const {
        const int first = course.query(tile);
        float parts[8] = {};
        UNROLL for (int half = 0; half < 2; ++half) {
            Opened elements[8];
            UNROLL for (int i = 0; i < 8; ++i) {
                const int element = 8 * half + i;
                int places[MOST_LOADS];
                find_loads(places, tile, element);
                elements[i] = opened(products[element], places, diagonal(first, element));
                elements[i].for_values = if_inside(first, element, elements[i].for_values);
                parts[element / 4 * 2 + i % 2] += if_inside(first, element, elements[i].term);
            }
            UNROLL for (int i = 0; i < 4; ++i)
                for_values[half][i] = rounded(elements[2 * i].for_values, elements[2 * i + 1].for_values);
            stash(tile, half, elements);
        }
        leave_parts(tile, parts);
    }

    // Where a closed tile lies as [queries, keys], for the queries' gradient or as a result. Each has two places.
    DEVICE int turned(unsigned tile, bool is_result) const {
        return TURNED + (tile % 2 + (is_result && OF_QUERIES ? 2 : 0)) * TURNED_BYTES;
    }

    DEVICE void close(unsigned tile, Pair (&for_keys)[2][4]) const {
        const int first = course.query(tile);
        await(sums_barrier(tile), tile / SUM_SLOTS % 2);
        UNROLL for (int half = 0; half < 2; ++half) {
            float held[8][HELD];
            Pair for_queries[4], of_scores[4];
            unstash(tile, half, held);
            UNROLL for (int i = 0; i < 4; ++i) {
                const int element = 8 * half + 2 * i;
                const float2 sums = at<float2>(sums_of(tile) + 4 * query_of(element));
                const Closed a = closed(held[2 * i], sums.x, diagonal(first, element));
                const Closed b = closed(held[2 * i + 1], sums.y, diagonal(first, element + 1));
                const auto pair = [&](float x, float y) {
                    return rounded(if_inside(first, element, x), if_inside(first, element + 1, y));
                };
                for_keys[half][i] = pair(a.for_keys, b.for_keys);
                for_queries[i] = pair(a.for_queries, b.for_queries);
                of_scores[i] = rounded(a.of_scores, b.of_scores);
            }
            const int query = 16 * half + lane / 16 * 8 + lane % 8;
            const Address row = shared_memory() + group * STEP_PANEL + swizzled(query, warp % 4 * 2 + lane / 8 % 2);
            if constexpr (OF_QUERIES) store_turned(row + turned(tile, false), for_queries);
            if constexpr (OF_SCORES) store_turned(row + turned(tile, true), of_scores);
        }
        if constexpr (OF_QUERIES) show_to_engines();
    }

    template <class Piece> DEVICE void store_scores(int tile) const {
        constexpr int WIDTH = sizeof(Piece) / 2, PIECES = KEPT / WIDTH;
        const int key = threadIdx.x % PIECES * WIDTH, first = course.query(tile);
        const int from = turned(tile, true) + key / 64 * STEP_PANEL + key % 8 * 2;
        auto* out = given.of_scores + (size_t(course.matrix(tile)) * QUERIES + first) * KEYS + course.key() + key;
        UNROLL for (int turn = 0; turn < STEP * PIECES / CONSUMERS; ++turn) {
            const int row = turn * (CONSUMERS / PIECES) + threadIdx.x / PIECES;
            if (first + row < QUERIES && course.key() + key < KEYS)
                *reinterpret_cast<Piece*>(out + row * KEYS) = at<Piece>(from + swizzled(row, key / 8 % 8));
        }
    }

    // The warpgroups take the panels of the queries' gradient in turn.
    DEVICE void queue_queries(int tile, int turn, float (&sums)[16]) const {
        const Address keys = shared_memory() + KEPT_KEYS + min(2 * turn + group, KEY_PANELS - 1) * KEPT_PANEL;
        queue_tile<true, KEPT / 16>(sums, keys, shared_memory() + turned(tile, false));
    }

    // The sums are [columns, queries]. Two warps fill a box of 32 columns, and the first of them sends it.
    DEVICE void add_to_queries(int tile, int turn, float (&sums)[16]) const {
        const int box = 4 * turn + warp / 2, place = OUTGOING + box * STEP_PANEL;
        pin(sums);
        if (32 * box >= KEY_SIZE) return;
        UNROLL for (int element = 0; element < 16; ++element) {
            const int column = key_of(element) % 32;
            at<float>(place + swizzled(query_of(element), column / 4) + column % 4 * 4) = sums[element];
        }
        show_to_engines();
        sync_at(2 + warp / 2, 64);
        if (threadIdx.x % 64 == 0)
            add_box(given.of_queries, 32 * box, course.query(tile), course.matrix(tile), shared_memory() + place);
    }

    // The tensor cores work on one tile while the threads work on the other.
    template <bool OPENS, bool CLOSES> DEVICE void step(int tile) {
        constexpr bool ADDS_KEYS = CLOSES && OF_KEYS, ADDS_QUERIES = CLOSES && OF_QUERIES;
        constexpr bool ADDS_VALUES = OPENS && OF_VALUES;
        const int late = tile - course.lag;
        float products[16], of_queries[16];
        Pair for_values[2][4], for_keys[2][4];
        if constexpr (IS_CRAMPED) {  // or each address would hold a register throughout
            pin(lane);
            __builtin_assume(lane < 32);
        }
        await(stage.full(), stage.parity);
        if constexpr (OPENS)
            queue_tile<false, (VALUE_SIZE + 15) / 16>(products, shared_memory() + group * 64 * 128, stage.gradient());
        if constexpr (CLOSES) close(late, for_keys);
        if constexpr (ADDS_KEYS) of_keys.queue(for_keys, stage.query());
        if constexpr (OPENS) {
            await_products<ADDS_KEYS>();
            pin(products);
            open(tile, products, for_values);
        }
        if constexpr (ADDS_QUERIES) await_stored_bytes();
        sync_threads(CONSUMERS);
        if constexpr (ADDS_QUERIES) queue_queries(late, 0, of_queries);
        if constexpr (ADDS_VALUES) of_values.queue(for_values, stage.gradient());
        if (OPENS && warp == CONSUMERS / 32 - 1) post_parts(tile);
        if constexpr (CLOSES && OF_SCORES && KEYS % 8 == 0) store_scores<uint4>(late);
        if constexpr (CLOSES && OF_SCORES && KEYS % 8 != 0) store_scores<unsigned short>(late);
        if constexpr (ADDS_QUERIES) {
            await_products<ADDS_VALUES>();
            add_to_queries(late, 0, of_queries);
        }
        if constexpr (ADDS_QUERIES && KEY_PANELS > 2) {
            queue_queries(late, 1, of_queries);
            await_products<0>();
            add_to_queries(late, 1, of_queries);
        }
        await_products<0>();
        of_values.pin_sums(), of_keys.pin_sums();
        if constexpr (ADDS_VALUES) pin(for_values);
        if constexpr (ADDS_KEYS) pin(for_keys);
        if (lane == 0) arrive(stage.empty());
        stage.advance();
    }

    DEVICE void operator()() {
        of_values.pin_sums(), of_keys.pin_sums();
        await(kept_barrier(), 0);
        int tile = 0;
        _Pragma("unroll 1") for (; tile < course.lag; ++tile) step<true, false>(tile);
        _Pragma("unroll 1") for (; tile < course.count; ++tile) step<true, true>(tile);
        _Pragma("unroll 1") for (; tile < course.count + course.lag; ++tile) step<false, true>(tile);
        if constexpr (OF_VALUES) of_values.store(given.of_values, course.own, course.key() + key_of(0));
        if constexpr (OF_KEYS) of_keys.store(given.of_keys, course.own, course.key() + key_of(0));
        await_stored_bytes();
    }
};

extern "C" __global__ __launch_bounds__(CONSUMERS + 128, 1) void one_pass(const __grid_constant__ Arguments given) {
    if (threadIdx.x < STAGES) {
        const Stage stage = {int(threadIdx.x)};
        init_barrier(stage.full(), COPIERS + 1);
        init_barrier(stage.empty(), CONSUMERS / 32);
    } else if (threadIdx.x == 32) {
        UNROLL for (int slot = 0; slot < SUM_SLOTS; ++slot) init_barrier(sums_barrier(slot), 32);
        init_barrier(kept_barrier(), 1);
    }
    __syncthreads();
    if (uniform(threadIdx.x) >= CONSUMERS) {
        give_registers<40>();
        if (uniform(threadIdx.x) < CONSUMERS + COPIERS) copy_inputs(given, threadIdx.x - CONSUMERS);
        else collect_sums(given);
    } else {
        take_registers<232>();
        Consumer{given}();
    }
}
