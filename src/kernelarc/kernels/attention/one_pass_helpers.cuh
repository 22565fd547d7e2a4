// The warps of one_pass.cuh that do not multiply: three copy its inputs, and one collects the rows' sums.
#pragma once
#include "one_pass_memory.cuh"

// 32 rows of each panel of a matrix, with zeros beyond its ends.
template <int PANELS>
DEVICE void fetch(Address to, int panel_bytes, const TensorMap& map, Batch batch, int matrix, int row,
                  Address barrier) {
    UNROLL for (int panel = 0; panel < PANELS; ++panel)
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
                     ::"r"(to + panel * panel_bytes), "l"(&map), "r"(64 * panel), "r"(row),
                       "r"(batch.inner.index(matrix)), "r"(batch.middle.index(matrix)), "r"(batch.outer.index(matrix)),
                       "r"(barrier) : "memory");
}

DEVICE void fetch_kept(const Arguments& given, Course course) {
    expect_bytes(kept_barrier(), STAGED);
    _Pragma("unroll 1") for (int row = 0; row < KEPT; row += STEP) {
        const Address to = shared_memory() + row * 128;
        const int matrix = course.matrix(0), key = course.key() + row;
        fetch<VALUE_PANELS>(to, KEPT_PANEL, given.value, VALUE_BATCH, matrix, key, kept_barrier());
        if constexpr (OF_QUERIES)
            fetch<KEY_PANELS>(to + KEPT_KEYS, KEPT_PANEL, given.key, KEY_BATCH, matrix, key, kept_barrier());
    }
}

DEVICE void fetch_operands(const Arguments& given, Course course, int step, Stage stage) {
    const int late = step - course.lag;
    const bool has_gradient = step < course.count, has_query = OF_KEYS && late >= 0;
    expect_bytes(stage.full(), (has_gradient * VALUE_PANELS + has_query * KEY_PANELS) * STEP_PANEL);
    if (has_gradient)
        fetch<VALUE_PANELS>(stage.gradient(), STEP_PANEL, given.gradient, GRADIENT_BATCH, course.matrix(step),
                            course.query(step), stage.full());
    if (has_query)
        fetch<KEY_PANELS>(stage.query(), STEP_PANEL, given.query, QUERY_BATCH, course.matrix(late), course.query(late),
                          stage.full());
}

// The copy engine cannot start a row between two multiples of 16 bytes, so threads copy the units that cover each row.
template <int INDEX = 0>
DEVICE void copy_tiles(const Arguments& given, Course course, int tile, Stage stage, int copier) {
    if constexpr (INDEX < LOAD_COUNT) {
        constexpr Load load = LOADS[INDEX];
        constexpr unsigned units = load.pitch() / 16 - (load.is_aligned && load.key_bytes);
        const int first = course.query(tile);
        const int bytes = max(min(KEYS - course.key(), KEPT) * load.key_bytes, 1);
        const char* corner = given.loads[INDEX] + load.batch.offset(course.matrix(tile)) + first * load.row_bytes +
                             course.key() * load.key_bytes;
        _Pragma("unroll 2") for (unsigned unit = copier; unit < STEP * units; unit += COPIERS) {
            const int row = unit / units, along = unit % units * 16;
            const char* start = corner + row * load.row_bytes;
            const int from = along - (load.is_aligned ? 0 : int(size_t(start) % 16));
            const Address to = shared_memory() + stage.tiles() + load.place + row * load.pitch() + along;
            copy_unit(to, start + from, first + row < QUERIES && from < bytes);
        }
        copy_tiles<INDEX + 1>(given, course, tile, stage, copier);
    }
}

DEVICE void copy_inputs(const Arguments& given, int copier) {
    const Course course;
    Stage stage;
    if (copier == 32) fetch_kept(given, course);
    _Pragma("unroll 1") for (int step = 0; step < course.count + course.lag; ++step, stage.advance()) {
        await(stage.empty(), stage.parity ^ 1);
        if (copier == 64) fetch_operands(given, course, step, stage);
        if (step < course.count) copy_tiles(given, course, step, stage, copier);
        arrive_when_copied(stage.full());
    }
    await_copies();
}

// A part is its own flag, so there is no fence. Zero is posted as -0.
DEVICE void post(float* place, float part) {
    const unsigned bits = part == 0 ? 0x80000000 : __float_as_uint(part);
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(place), "r"(bits) : "memory");
}

// Waits until so many blocks have posted, and adds their parts in a fixed order.
template <int COUNT> DEVICE float gather(const float* first) {
    constexpr int PATIENCE = 1 << 25;  // about a minute
    for (int tries = 0; tries < PATIENCE; ++tries) {
        unsigned bits[COUNT];
        UNROLL for (int block = 0; block < COUNT; ++block)
            asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];"
                         : "=r"(bits[block]) : "l"(first + block * STEPS * STEP) : "memory");
        bool has_all = true;
        float sum = 0;
        UNROLL for (unsigned part : bits) {
            has_all &= part != 0;
            sum += __uint_as_float(part);
        }
        if (__all_sync(WARP, has_all)) return sum;
    }
    __trap();
}

// This block's own part is among those that it waits for. So it cannot overtake the readers of a slot.
DEVICE void collect_sums(const Arguments& given) {
    constexpr int AT_ONCE = 16, LAST = (BLOCKS - 1) / AT_ONCE * AT_ONCE;
    const Course course;
    const int lane = threadIdx.x % 32;
    _Pragma("unroll 1") for (int tile = 0; tile < course.count; ++tile) {
        const float* parts = course.parts(given, tile);
        float sum = gather<BLOCKS - LAST>(parts + LAST * STEPS * STEP);
        _Pragma("unroll 1") for (int block = 0; block < LAST; block += AT_ONCE)
            sum += gather<AT_ONCE>(parts + block * STEPS * STEP);
        at<float>(sums_of(tile) + 4 * lane) = sum;
        arrive(sums_barrier(tile));
        const int query = course.query(tile) + lane;
        if (given.sums && course.block == 0 && query < QUERIES)
            given.sums[size_t(course.matrix(tile)) * QUERIES + query] = sum;
    }
}
