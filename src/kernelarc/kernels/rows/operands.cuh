// A thread's share of a row of each tensor. The launch says where a tensor's elements lie, in a `Layout` for each access.
#pragma once
#include "numbers.cuh"

using Offset = OFFSET;

struct Job {
    void* tensors[TENSORS];  // the inputs, and then the results
    float* partial_sums;     // [blocks of rows, COLUMN_SUMS, COLUMNS]
    Offset group_rows;        // the rows that one column sum covers
    Offset slabs;             // the blocks that take turns at those rows
};

enum Order { DENSE, EQUAL, SCATTERED };  // of WIDTH neighbouring columns in memory

// It has `Type`, `TENSOR`, `ORDER`, `IS_STREAMED`, and the offsets `of_row` and `of_column`.
template <int ACCESS> struct Layout;

template <int ACCESS> DEVICE auto* address(const Job& job, Offset row, Offset column) {
    using At = Layout<ACCESS>;
    return static_cast<typename At::Type*>(job.tensors[At::TENSOR]) + At::of_row(row) + At::of_column(column);
}

template <int ACCESS> DEVICE auto read(const Job& job, Offset row, Offset column = 0) {
    return widened(*address<ACCESS>(job, row, column));
}

template <int ACCESS, class T> DEVICE void write(const Job& job, Offset row, Offset column, T number) {
    *address<ACCESS>(job, row, column) = narrowed<typename Layout<ACCESS>::Type>(number);
}

// One of the VECTORS x WIDTH elements that a thread has at a time.
struct Element {
    int vector;
    int place;
    Offset column;
    bool exists;
};

// The first columns of a thread's vectors are LANES x WIDTH apart.
struct Columns {
    Offset first;

    DEVICE Offset operator[](int vector) const { return first + vector * LANES * WIDTH; }

    DEVICE bool has(int vector) const {
        constexpr Offset LAST_START = Offset(CHUNKS * SPANS - 1) * VECTORS * LANES * WIDTH;
        return LAST_START + (vector + 1) * LANES * WIDTH <= COLUMNS || (*this)[vector] < COLUMNS;
    }
};

template <int ACCESS> struct Input {
    using At = Layout<ACCESS>;
    using Type = typename At::Type;
    static constexpr int PACKED = At::ORDER == DENSE ? WIDTH : 1;
    static constexpr int PACKS = At::ORDER == SCATTERED ? WIDTH : 1;
    using Packs = Pack<Type, PACKED>[VECTORS][PACKS];

    Packs held;
    Packs coming;  // of the next row

    static DEVICE void load(Packs& packs, const Job& job, Offset row, Columns columns) {
        UNROLL for (int vector = 0; vector < VECTORS; ++vector)
            UNROLL for (int pack = 0; pack < PACKS; ++pack) {
                const void* place = address<ACCESS>(job, row, columns[vector] + pack);
                packs[vector][pack] = {};
                if (columns.has(vector)) packs[vector][pack] = Pack<Type, PACKED>::template from<At::IS_STREAMED ? HINT : 0>(place);
            }
    }

    DEVICE void load(const Job& job, Offset row, Columns columns) { load(held, job, row, columns); }
    DEVICE void store(const Job&, Offset, Offset) {}

    // A block that takes many rows would otherwise have nothing on its way while it computes.
    DEVICE void advance(const Job& job, Offset row, Offset next_row, Columns columns, bool is_first, bool is_last) {
        if constexpr (AHEAD == 1 && At::IS_STREAMED) {
            if (is_first) load(coming, job, row, columns);
            memcpy(held, coming, sizeof(held));
            if (!is_last) load(coming, job, next_row, columns);
        } else {
            load(job, row, columns);
            if constexpr (AHEAD == 2 && At::IS_STREAMED)
                UNROLL for (int vector = 0; vector < VECTORS; ++vector)
                    if (!is_last && columns.has(vector)) prefetch(address<ACCESS>(job, next_row, columns[vector]));
        }
    }

    DEVICE Number<Type> operator[](Element at) const { return held[at.vector][at.place % PACKS][at.place % PACKED]; }
};

template <int ACCESS> struct Output {
    using Type = typename Layout<ACCESS>::Type;
    Number<Type> numbers[WIDTH];

    DEVICE void load(const Job&, Offset, Columns) {}

    DEVICE void store(const Job& job, Offset row, Offset column) {
        if constexpr (Layout<ACCESS>::ORDER == DENSE)
            *reinterpret_cast<Pack<Type, WIDTH>*>(address<ACCESS>(job, row, column)) = Pack<Type, WIDTH>::of(numbers);
        else
            UNROLL for (int place = 0; place < WIDTH; ++place) write<ACCESS>(job, row, column + place, numbers[place]);
    }

    DEVICE Number<Type>& operator[](Element at) { return numbers[at.place]; }
};
