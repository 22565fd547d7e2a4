// Attention's backward pass for Hopper, which reads each [queries, keys] element once.
//
// A block keeps 128 keys, 64 for each of two warpgroups, and passes along the queries. So it has only a part of each
// row's sum. In each step it opens a tile: it computes all that needs no sum, posts its parts for the blocks of the
// other keys, and stashes what is left to do in shared memory. LAG steps later the sums have come, and it closes that
// tile. Those blocks have consecutive numbers, and blocks start in that order, so they all get to run together.
//
// A recomputed softmax takes no further exchange: a part is then relative to its own peak, which is posted with it.
//
// The includer defines `scored`, `opened` and `closed`, which compute one element, and describes the inputs.
#pragma once
#include "one_pass_helpers.cuh"
#include "one_pass_products.cuh"
#include "one_pass_rows.cuh"

constexpr int SUMS_WIDTH = (OF_VALUES ? VALUE_SIZE : 0) + (OF_KEYS ? KEY_SIZE : 0);
constexpr bool IS_CRAMPED = SUMS_WIDTH > (SCORES || OF_KEYS_PARTS > 1 ? 192 : 256);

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

    DEVICE float if_inside(int first, int element, float number, float outside = 0) const {
        const bool has_key = KEYS % KEPT == 0 || course.key() + key_of(element) < KEYS;
        return has_key && (QUERIES % STEP == 0 || first + query_of(element) < QUERIES) ? number : outside;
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

    DEVICE int warp_parts(unsigned tile, int number) const {
        return WARP_PARTS + (tile % 2 * ROW_NUMBERS + number) * CONSUMERS * 4;
    }

    template <int NUMBER> DEVICE float leave_part(int tile, float (&parts)[8]) const {
        const float part = across_lanes<NUMBER == PEAK>(parts, lane);
        at<float>(warp_parts(tile, NUMBER) + 4 * (32 * warp + query_of(0) + lane / 8 * 8 + lane / 4 % 2)) = part;
        return part;
    }

    DEVICE void post_parts(int tile) const {
        Row parts[CONSUMERS / 32];
        UNROLL for (int other = 0; other < CONSUMERS / 32; ++other)
            UNROLL for (int number = 0; number < ROW_NUMBERS; ++number)
                parts[other].numbers[number] = at<float>(warp_parts(tile, number) + 4 * (32 * other + lane));
        post(course.parts(given, tile) + course.block * POSTED, merged(parts));
    }

    // Turns products into the softmax's scores, and returns the warp's peak of query `lane / 4`.
    DEVICE float score(int tile, float (&scores)[16]) const {
        const int first = course.query(tile);
        float peaks[8];
        UNROLL for (int element = 0; element < 16; ++element) {
            int places[MOST_LOADS];
            find_loads(places, tile, element);
            const float found = scored(scores[element], places, diagonal(first, element));
            scores[element] = if_inside(first, element, found, MINUS_INFINITY);
        }
        UNROLL for (int query = 0; query < 8; ++query)
            peaks[query] = fmaxf(scores[query / 2 * 4 + query % 2], scores[query / 2 * 4 + query % 2 + 2]);
        return leave_part<PEAK>(tile, peaks);
    }

    DEVICE void open(int tile, const float (&products)[16], const float (&score_products)[16],
                     Pair (&for_values)[OF_VALUES_PARTS][2][4]) const {
        const int first = course.query(tile);
        float parts[8] = {}, totals[8] = {}, scores[16], peak = 0;
        if constexpr (SOFTMAX) {
            UNROLL for (int element = 0; element < 16; ++element) scores[element] = score_products[element];
            peak = score(tile, scores);
        }
        UNROLL for (int half = 0; half < 2; ++half) {
            Opened elements[8];
            UNROLL for (int i = 0; i < 8; ++i) {
                const int element = 8 * half + i, query = element / 4 * 2 + i % 2;
                int places[MOST_LOADS];
                find_loads(places, tile, element);
                Given known = {products[element], score_products[element]};
                if constexpr (SOFTMAX) {
                    known.rounded_score = scores[element];
                    known.weight = weight_of(scores[element], __shfl_sync(WARP, peak, 4 * query + lane % 4));
                    totals[query] += known.weight;
                }
                elements[i] = opened(known, places, diagonal(first, element));
                elements[i].for_values = if_inside(first, element, elements[i].for_values);
                parts[query] += if_inside(first, element, elements[i].term);
            }
            if constexpr (!LATE_VALUES)
                UNROLL for (int i = 0; i < 4; ++i)
                    split(for_values, half, i, elements[2 * i].for_values, elements[2 * i + 1].for_values);
            stash(tile, half, elements);
        }
        leave_part<SUM>(tile, parts);
        if constexpr (SOFTMAX) leave_part<TOTAL>(tile, totals);
    }

    // Where a part of a closed tile lies as [queries, keys].
    DEVICE int turned(unsigned tile, int part) const {
        return TURNED + (tile % TURNED_TILES * TURNED_PARTS + part) * TURNED_BYTES;
    }

    template <int PARTS> DEVICE void turn(int tile, int half, int first_part, const Pair (&parts)[PARTS][2][4]) const {
        const int query = 16 * half + lane / 16 * 8 + lane % 8;
        const Address row = shared_memory() + group * STEP_PANEL + swizzled(query, warp % 4 * 2 + lane / 8 % 2);
        UNROLL for (int part = 0; part < PARTS; ++part)
            store_turned(row + turned(tile, first_part + part), parts[part][half]);
    }

    // Eight lanes have consecutive keys, which fill a sector.
    DEVICE void store_wide_score(int tile, int element, float number) const {
        const int query = course.query(tile) + query_of(element), key = course.key() + key_of(element);
        const size_t place = (size_t(course.matrix(tile)) * QUERIES + query) * KEYS + key;
        if (query < QUERIES && key < KEYS) reinterpret_cast<float*>(given.of_scores)[place] = number;
    }

    DEVICE void close(unsigned tile, Pair (&for_keys)[OF_KEYS_PARTS][2][4],
                      Pair (&for_values)[OF_VALUES_PARTS][2][4]) const {
        const int first = course.query(tile);
        await(sums_barrier(tile), tile / SUM_SLOTS % 2);
        if constexpr (TURNED_TILES == 1) sync_threads(CONSUMERS);
        UNROLL for (int half = 0; half < 2; ++half) {
            float held[8][HELD];
            Pair for_queries[ADDED_PARTS][2][4], for_output[ADDED_PARTS][2][4], of_scores[1][2][4];
            unstash(tile, half, held);
            UNROLL for (int i = 0; i < 4; ++i) {
                const int element = 8 * half + 2 * i;
                float rows[2][ROW_NUMBERS];
                UNROLL for (int number = 0; number < ROW_NUMBERS; ++number) {
                    const float2 two = at<float2>(sums_of(tile, number) + 4 * query_of(element));
                    rows[0][number] = two.x;
                    rows[1][number] = two.y;
                }
                const Closed a = closed(held[2 * i], rows[0], diagonal(first, element));
                const Closed b = closed(held[2 * i + 1], rows[1], diagonal(first, element + 1));
                const auto keep = [&](auto& parts, float x, float y) {
                    split(parts, half, i, if_inside(first, element, x), if_inside(first, element + 1, y));
                };
                keep(for_keys, a.for_keys, b.for_keys);
                keep(for_queries, a.for_queries, b.for_queries);
                keep(for_output, a.for_output, b.for_output);
                if constexpr (LATE_VALUES) keep(for_values, a.for_values, b.for_values);
                split(of_scores, half, i, a.of_scores, b.of_scores);
                if constexpr (OF_SCORES == 4) {
                    store_wide_score(tile, element, a.of_scores);
                    store_wide_score(tile, element + 1, b.of_scores);
                }
            }
            if constexpr (OF_QUERIES) turn(tile, half, 0, for_queries);
            if constexpr (OF_OUTPUT) turn(tile, half, TURNED_OUTPUT, for_output);
            if constexpr (OF_SCORES == 2) turn(tile, half, TURNED_SCORES, of_scores);
        }
        if constexpr (ADDED_PANELS) show_to_engines();
    }

    template <class Piece> DEVICE void store_scores(int tile) const {
        constexpr int WIDTH = sizeof(Piece) / 2, PIECES = KEPT / WIDTH;
        const int key = threadIdx.x % PIECES * WIDTH, first = course.query(tile);
        const int from = turned(tile, TURNED_SCORES) + key / 64 * STEP_PANEL + key % 8 * 2;
        auto* out = reinterpret_cast<unsigned short*>(given.of_scores) +
                    (size_t(course.matrix(tile)) * QUERIES + first) * KEYS + course.key() + key;
        UNROLL for (int turn = 0; turn < STEP * PIECES / CONSUMERS; ++turn) {
            const int row = turn * (CONSUMERS / PIECES) + threadIdx.x / PIECES;
            if (first + row < QUERIES && course.key() + key < KEYS)
                *reinterpret_cast<Piece*>(out + row * KEYS) = at<Piece>(from + swizzled(row, key / 8 % 8));
        }
    }

    // The warpgroups take the panels of the queries' gradient, and then those of the output, in turn.
    DEVICE void queue_panel(int tile, int turn, float (&sums)[16]) const {
        const int panel = min(2 * turn + group, ADDED_PANELS - 1);
        const bool is_output = OF_OUTPUT && panel >= QUERY_PANELS;
        const int kept = is_output ? (panel - QUERY_PANELS) * KEPT_PANEL : KEPT_KEYS + panel * KEPT_PANEL;
        queue_tile<true, KEPT / 16, ADDED_PARTS>(sums, shared_memory() + kept,
                                                 shared_memory() + turned(tile, is_output * TURNED_OUTPUT));
    }

    // The sums are [columns, queries]. Two warps fill a box of 32 columns, and the first of them sends it.
    DEVICE void add_panel(int tile, int turn, float (&sums)[16]) const {
        const bool is_output = OF_OUTPUT && 2 * turn + group >= QUERY_PANELS;
        const int first = 32 * (4 * turn + warp / 2) - is_output * 64 * QUERY_PANELS;
        const int place = OUTGOING + warp / 2 * STEP_PANEL;
        pin(sums);
        if (first >= (is_output ? VALUE_SIZE : KEY_SIZE)) return;
        if (turn) {
            await_stored_bytes();
            sync_at(2 + warp / 2, 64);
        }
        UNROLL for (int element = 0; element < 16; ++element) {
            const int column = key_of(element) % 32;
            at<float>(place + swizzled(query_of(element), column / 4) + column % 4 * 4) = sums[element];
        }
        show_to_engines();
        sync_at(2 + warp / 2, 64);
        const TensorMap& result = is_output ? given.of_output : given.of_queries;
        if (threadIdx.x % 64 == 0)
            add_box(result, first, course.query(tile), course.matrix(tile), shared_memory() + place);
    }

    // The tensor cores work on one tile while the threads work on the other.
    template <bool OPENS, bool CLOSES> DEVICE void step(int tile) {
        constexpr bool ADDS_KEYS = CLOSES && OF_KEYS, ADDS_PANELS = CLOSES && ADDED_PANELS;
        constexpr bool ADDS_VALUES = (LATE_VALUES ? CLOSES : OPENS) && OF_VALUES;
        const int late = tile - course.lag;
        const Address own_rows = shared_memory() + group * 64 * 128;
        float products[16], scores[16], panel[16];
        Pair for_values[OF_VALUES_PARTS][2][4], for_keys[OF_KEYS_PARTS][2][4];
        if constexpr (IS_CRAMPED) {  // or each address would hold a register throughout
            pin(lane);
            __builtin_assume(lane < 32);
        }
        await(stage.full(), stage.parity);
        if constexpr (OPENS)
            queue_tile<false, (VALUE_SIZE + 15) / 16, GRADIENT_PARTS>(products, own_rows, stage.gradient());
        if constexpr (OPENS && SCORES)
            queue_tile<false, (KEY_SIZE + 15) / 16>(scores, own_rows + KEPT_KEYS, stage.query());
        if constexpr (CLOSES) close(late, for_keys, for_values);
        if constexpr (ADDS_KEYS) of_keys.queue<1>(for_keys, stage.late_query());
        if constexpr (OPENS) {
            await_products<ADDS_KEYS>();
            pin(products);
            if constexpr (SCORES) pin(scores);
            open(tile, products, scores, for_values);
        }
        if constexpr (ADDS_PANELS) await_stored_bytes();
        sync_threads(CONSUMERS);
        if constexpr (ADDS_PANELS) queue_panel(late, 0, panel);
        if constexpr (ADDS_VALUES)
            of_values.queue<GRADIENT_PARTS>(for_values, LATE_VALUES ? stage.late_gradient() : stage.gradient());
        if (OPENS && warp == CONSUMERS / 32 - 1) post_parts(tile);
        if constexpr (CLOSES && OF_SCORES == 2 && KEYS % 8 == 0) store_scores<uint4>(late);
        if constexpr (CLOSES && OF_SCORES == 2 && KEYS % 8 != 0) store_scores<unsigned short>(late);
        if constexpr (ADDS_PANELS) {
            await_products<ADDS_VALUES>();
            add_panel(late, 0, panel);
            UNROLL for (int turn = 1; 2 * turn < ADDED_PANELS; ++turn) {
                queue_panel(late, turn, panel);
                await_products<0>();
                add_panel(late, turn, panel);
            }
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
        give_registers<IS_LONG ? 56 : 40>();
        if (uniform(threadIdx.x) < CONSUMERS + COPIERS) copy_inputs(given, threadIdx.x - CONSUMERS);
        else collect_sums(given);
    } else {
        take_registers<IS_LONG ? 224 : 232>();
        Consumer{given}();
    }
}
