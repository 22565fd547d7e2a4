// A thread's share of a row of each tensor. The launch says where the elements lie, in a `Layout` for each access.
#pragma once
#include "numbers.cuh"

using Offset = OFFSET;
constexpr int THREADS = (LANES * HEIGHT + 31) / 32 * 32;

struct Job {
    void* tensors[TENSORS];  // the inputs, and then the results
    float* partial_sums;     // [blocks of rows, COLUMN_SUMS, COLUMNS]
    Offset group_rows;       // the rows that one column sum covers
    Offset slabs;            // the blocks that take turns at those rows
};

// It has the offsets `of_row` and `of_column`. WIDTH neighbouring columns lie within PACKS loads of PACKED elements,
// from SHIFT on, unless it IS_SCATTERED. It also says whether it VARIES_BY_ROW.
template <int ACCESS> struct Layout;

template <int ACCESS> DEVICE auto* address(const Job& job, Offset row, Offset column) {
    using At = Layout<ACCESS>;
    return static_cast<typename At::Type*>(job.tensors[At::TENSOR]) + At::of_row(row) + At::of_column(column);
}

template <int ACCESS> DEVICE auto read(const Job& job, Offset row, Offset column) {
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
    bool is_in_row;
    bool exists;  // its row does too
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

// Where a thread is. Only a block that sums columns takes more than one turn.
struct Cursor {
    const Job& job;
    const Offset lane = threadIdx.x % LANES;
    const Offset level = THREADS == LANES ? 0 : threadIdx.x / LANES;
    const Offset span = blockIdx.x % SPANS;
    const Offset block = blockIdx.x / SPANS;
    const Offset group = GROUPS > 1 ? block / job.slabs : 0;
    const Offset first_top = (block - group * job.slabs) * HEIGHT;
    int turn = 0;

    // The block's first row in that turn, within its group.
    DEVICE Offset top(int at) const { return first_top + at * job.slabs * HEIGHT; }
    DEVICE bool has_turn(int at) const { return COLUMN_SUMS && top(at) < job.group_rows; }  // after the first

    // A thread without a row reads the last one, and keeps nothing of it.
    DEVICE Offset row_in(int at) const { return group * job.group_rows + min(top(at) + level, job.group_rows - 1); }
    DEVICE Offset row() const { return row_in(turn); }

    DEVICE bool has_row() const {
        return (THREADS == LANES * HEIGHT || level < HEIGHT) && (HEIGHT == 1 || top(turn) + level < job.group_rows);
    }

    DEVICE Columns columns(int chunk = 0) const { return {((chunk * SPANS + span) * VECTORS * LANES + lane) * WIDTH}; }
};

// What a sweep does with each of its tensors. Most do nothing at most steps.
struct Operand {
    DEVICE void load_chunk(const Cursor&, int) {}
    DEVICE void store(const Cursor&, Offset) {}
};

// One number for each row, such as a saved mean. It is loaded a turn ahead.
template <int ACCESS> struct RowInput : Operand {
    using Type = typename Layout<ACCESS>::Type;
    Type held;
    Type coming;

    DEVICE void begin(const Cursor& at) { coming = *address<ACCESS>(at.job, at.row(), 0); }

    DEVICE void advance(const Cursor& at) {
        held = coming;
        if (at.has_turn(at.turn + 1)) coming = *address<ACCESS>(at.job, at.row_in(at.turn + 1), 0);
    }

    DEVICE Number<Type> value() const { return widened(held); }
};

template <int ACCESS> struct Input : Operand {
    using At = Layout<ACCESS>;
    using Type = typename At::Type;
    using Loaded = Pack<Type, At::PACKED>;
    using Packs = Loaded[VECTORS][At::PACKS];
    // The hint gains in passes that take many turns, and loses in the others.
    static constexpr bool IS_READ_ONCE = At::VARIES_BY_ROW && COLUMN_SUMS;

    Packs held;
    Packs coming;  // of the next turn

    static DEVICE const Loaded* source(const Job& job, Offset row, Offset column, int pack) {
        if constexpr (At::IS_SCATTERED) return reinterpret_cast<Loaded*>(address<ACCESS>(job, row, column + pack));
        else return reinterpret_cast<Loaded*>(address<ACCESS>(job, row, column) - At::SHIFT) + pack;
    }

    static DEVICE void load(Packs& packs, const Job& job, Offset row, Columns columns) {
        UNROLL for (int vector = 0; vector < VECTORS; ++vector)
            UNROLL for (int pack = 0; pack < At::PACKS; ++pack) {
                packs[vector][pack] = {};
                if (!columns.has(vector)) continue;
                const Loaded* place = source(job, row, columns[vector], pack);
                if constexpr (IS_READ_ONCE) packs[vector][pack].load_once(place);
                else packs[vector][pack] = *place;
            }
    }

    DEVICE void begin(const Cursor& at) {
        if constexpr (CHUNKS == 1) load(At::VARIES_BY_ROW ? coming : held, at.job, at.row(), at.columns());
    }

    // A block that takes many turns would have nothing on its way while it computes, so it loads a turn ahead.
    DEVICE void advance(const Cursor& at) {
        if constexpr (CHUNKS == 1 && At::VARIES_BY_ROW) {
            memcpy(held, coming, sizeof(held));
            if (at.has_turn(at.turn + 1)) load(coming, at.job, at.row_in(at.turn + 1), at.columns());
        }
    }

    DEVICE void load_chunk(const Cursor& at, int chunk) { load(held, at.job, at.row(), at.columns(chunk)); }

    DEVICE Number<Type> operator[](Element at) const {
        const int place = At::IS_SCATTERED ? at.place : At::SHIFT + At::of_column(at.place);
        return held[at.vector][place / At::PACKED][place % At::PACKED];
    }
};

template <int ACCESS> struct Output : Operand {
    using At = Layout<ACCESS>;
    using Type = typename At::Type;
    using Stored = Pack<Type, At::PACKED>;
    static constexpr bool IS_DENSE = !At::IS_SCATTERED && At::PACKED * At::PACKS == WIDTH;

    Number<Type> numbers[WIDTH];

    DEVICE void store(const Cursor& at, Offset column) {
        if constexpr (IS_DENSE) {
            Stored* packs = reinterpret_cast<Stored*>(address<ACCESS>(at.job, at.row(), column));
            UNROLL for (int pack = 0; pack < At::PACKS; ++pack) packs[pack] = Stored::of(numbers + pack * At::PACKED);
        } else {
            UNROLL for (int place = 0; place < WIDTH; ++place)
                write<ACCESS>(at.job, at.row(), column + place, numbers[place]);
        }
    }

    DEVICE Number<Type>& operator[](Element at) { return numbers[IS_DENSE ? At::of_column(at.place) : at.place]; }
};
