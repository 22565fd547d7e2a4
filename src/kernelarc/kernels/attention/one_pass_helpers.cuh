// The three warps of one_pass.cuh that copy its inputs.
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
        if constexpr (KEEPS_KEYS)
            fetch<KEY_PANELS>(to + KEPT_KEYS, KEPT_PANEL, given.key, KEY_BATCH, matrix, key, kept_barrier());
    }
}

DEVICE void fetch_operands(const Arguments& given, Course course, int step, Stage stage) {
    const int late = step - course.lag;
    const bool opens = step < course.count, closes = late >= 0;
    const auto fetch_gradient = [&](Address to, int tile) {
        UNROLL for (int part = 0; part < GRADIENT_PARTS; ++part)
            fetch<VALUE_PANELS>(to + part * PART_BYTES, STEP_PANEL, given.gradient[part], GRADIENT_BATCH,
                                course.matrix(tile), course.query(tile), stage.full());
    };
    const auto fetch_query = [&](Address to, const TensorMap& map, Batch batch, int tile) {
        fetch<KEY_PANELS>(to, STEP_PANEL, map, batch, course.matrix(tile), course.query(tile), stage.full());
    };
    expect_bytes(stage.full(), opens * OPENING_BYTES + closes * (OPERAND_BYTES - OPENING_BYTES));
    if (opens) fetch_gradient(stage.gradient(), step);
    if (opens && SCORES) fetch_query(stage.query(), given.query, QUERY_BATCH, step);
    if (closes && OF_KEYS) fetch_query(stage.late_query(), given.late_query, LATE_QUERY_BATCH, late);
    if (closes && LATE_VALUES) fetch_gradient(stage.late_gradient(), late);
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
