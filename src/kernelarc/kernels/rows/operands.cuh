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

// It has the offsets `of_row` and `of_column`. WIDTH neighbouring columns lie within PACKS loads of PACKED elements, from
// SHIFT on, unless it IS_SCATTERED. A tensor that IS_STREAMED is about as large as the pass.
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
    static constexpr int PACKED = At::PACKED;
    static constexpr int PACKS = At::PACKS;
    using Packs = Pack<Type, PACKED>[VECTORS][PACKS];

    Packs held;
    Packs coming;  // of the next row

    static DEVICE void load(Packs& packs, const Job& job, Offset row, Columns columns) {
        UNROLL for (int vector = 0; vector < VECTORS; ++vector)
            UNROLL for (int pack = 0; pack < PACKS; ++pack) {
                const Type* place = At::IS_SCATTERED ? address<ACCESS>(job, row, columns[vector] + pack)
                                    : address<ACCESS>(job, row, columns[vector]) - At::SHIFT + pack * PACKED;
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

    DEVICE Number<Type> operator[](Element at) const {
        const int place = At::IS_SCATTERED ? at.place : At::SHIFT + At::of_column(at.place);
        return held[at.vector][place / PACKED][place % PACKED];
    }
};

template <int ACCESS> struct Output {
    using At = Layout<ACCESS>;
    using Type = typename At::Type;
    using Stored = Pack<Type, At::PACKED>;
    static constexpr bool IS_DENSE = !At::IS_SCATTERED && At::PACKED * At::PACKS == WIDTH;

    Number<Type> numbers[WIDTH];

    DEVICE void load(const Job&, Offset, Columns) {}

    DEVICE void store(const Job& job, Offset row, Offset column) {
        if constexpr (IS_DENSE)
            UNROLL for (int pack = 0; pack < At::PACKS; ++pack)
                reinterpret_cast<Stored*>(address<ACCESS>(job, row, column))[pack] = Stored::of(numbers + pack * At::PACKED);
        else
            UNROLL for (int place = 0; place < WIDTH; ++place) write<ACCESS>(job, row, column + place, numbers[place]);
    }

    DEVICE Number<Type>& operator[](Element at) { return numbers[IS_DENSE ? At::of_column(at.place) : at.place]; }
};
