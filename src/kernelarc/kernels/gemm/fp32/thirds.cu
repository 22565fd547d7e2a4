// An FP32 matrix product for Hopper that splits its operands as it goes. An FP32 number is the sum of three BF16
// numbers, its thirds, and six products of thirds stand for one of the numbers. A 16-bit operand is its only third.
//
// One warpgroup copies both operands into a ring of stages, and another splits `b` from there into a second ring.
// One or two more split `a` into their registers, and multiply.
//
// thirds.py defines the macros. Knobs: BLOCK_M, BLOCK_N, TERMS, STAGES, and SWAPPED, where `a` runs along the output's
// columns. Operands: A_SIZE and B_SIZE in bytes, A_TRANSPOSED, B_TRANSPOSED, and TYPE for the tensor cores.
#include "epilogue.cuh"
#include "layouts.cuh"

constexpr int GROUPS = BLOCK_M / 64, CONSUMERS = 128 * GROUPS, SLICES = TERMS / 16;
constexpr int A_THIRDS = A_SIZE == 4 ? 3 : 1, B_THIRDS = B_SIZE == 4 ? 3 : 1;
// BF16 ends 16 bits above the least FP32 number. Lifted by as much, every number has exact thirds.
constexpr float LIFT = 65536, DROP = (A_SIZE == 4 ? 1 / LIFT : 1) * (B_SIZE == 4 ? 1 / LIFT : 1);

// Its rows are those of M or N, and its columns are terms.
struct Operand {
    Matrix matrix;
    int rows;
    int is_aligned;  // its lines can be read 16 bytes at a time
};

struct Arguments {
    Operand a, b;
    Results results;
    // Unless these are null, only tiles with a doubt are computed. There is one for every 16 x 16 results.
    const char* doubts;
    const int* has_doubts;
    int k;
    unsigned middle, inner;  // sizes of the batch's last two axes
    unsigned tiles;
    int split_k;  // blocks of a cluster, a power of two. With several, the cluster has only one tile
};

// A thread's runs of COUNT numbers, when a warpgroup goes through a layout. Run `i` is that far beyond the first.
template <class Shape, int COUNT> struct Runs {
    static constexpr unsigned IN_PANEL = Shape::WIDTH / Shape::SIZE, ACROSS = IN_PANEL / COUNT, DOWN = 128 / ACROSS;
    static constexpr unsigned PASSES = (Shape::LINES + DOWN - 1) / DOWN, TOTAL = PASSES * (Shape::LENGTH / IN_PANEL);
    const unsigned line = threadIdx.x % 128 / ACROSS, along = threadIdx.x % ACROSS * COUNT;

    static DEVICE unsigned lines_to(int i) { return i % PASSES * DOWN; }
    static DEVICE unsigned numbers_to(int i) { return i / PASSES * IN_PANEL; }
    DEVICE bool has(int i) const { return Shape::LINES % DOWN == 0 || line + lines_to(i) < Shape::LINES; }

    template <class Other> DEVICE unsigned place(int i) const {
        return Other::place(line, along) + Other::place(lines_to(i), numbers_to(i));
    }
};

using A = Layout<BLOCK_M, A_SIZE, A_TRANSPOSED>;
using B = Layout<BLOCK_N, B_SIZE, B_TRANSPOSED>;
using Third = Layout<BLOCK_N, 2, B_TRANSPOSED>;

// The padding of the sums' rows puts a warp's stores in different banks.
constexpr int OUT_LINES = SWAPPED ? BLOCK_N : 64, OUT_WIDTH = SWAPPED ? 64 : BLOCK_N;
constexpr int PITCH = 4 * OUT_WIDTH + (SWAPPED ? 16 : 32);
constexpr int SPLIT_STAGES = B_SIZE == 4 ? 2 : 0;
constexpr int SPLITS = STAGES * (A::BYTES + B::BYTES), STAGED = SPLITS + SPLIT_STAGES * 3 * Third::BYTES;
constexpr int BARRIERS = STAGED + GROUPS * OUT_LINES * PITCH;

template <int COUNT, int START, int BYTES, int FIRST_BARRIER> struct Ring {
    int stage = 0, parity = 0;

    DEVICE unsigned place() const { return START + stage * BYTES; }
    DEVICE Address full() const { return shared_memory() + FIRST_BARRIER + 16 * stage; }
    DEVICE Address empty() const { return full() + 8; }

    DEVICE void advance() {
        if (++stage == COUNT) stage = 0, parity ^= 1;
    }
};

using Copies = Ring<STAGES, 0, A::BYTES + B::BYTES, BARRIERS>;
using Splits = Ring<SPLIT_STAGES, SPLITS, 3 * Third::BYTES, BARRIERS + 16 * STAGES>;

DEVICE void arrive_as_warp(Address barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(barrier);
}

struct Tile {
    Member member;
    int row, column;  // of `a` and of `b`
    int first_step, end_step;
};

DEVICE bool is_in_doubt(const Arguments& given, const Tile& tile) {
    const int rows = (given.a.rows + 15) / 16, columns = (given.b.rows + 15) / 16;
    bool is_doubtful = false;
    for (int index = threadIdx.x % 32; index < BLOCK_M / 16 * (BLOCK_N / 16); index += 32) {
        const int row = tile.row / 16 + index / (BLOCK_N / 16), column = tile.column / 16 + index % (BLOCK_N / 16);
        is_doubtful |= row < rows && column < columns && given.doubts[1ll * row * columns + column];
    }
    return __any_sync(WARP, is_doubtful);
}

// The grid is persistent. Tiles are taken down the columns of a band of rows, so that their operands stay in L2.
template <class Work> DEVICE void for_each_tile(const Arguments& given, Work work) {
    constexpr unsigned BAND = 8;
    const unsigned down = (given.a.rows + BLOCK_M - 1) / BLOCK_M, across = (given.b.rows + BLOCK_N - 1) / BLOCK_N;
    const int steps = (given.k + TERMS - 1) / TERMS, shift = __ffs(given.split_k) - 1;
    const int rank = blockIdx.x & (given.split_k - 1);
    _Pragma("unroll 1") for (unsigned turn = blockIdx.x >> shift; turn < given.tiles; turn += gridDim.x >> shift) {
        const unsigned member = turn / (down * across), own = turn % (down * across);
        const unsigned top = own / (BAND * across) * BAND, rest = own % (BAND * across), height = min(BAND, down - top);
        const unsigned outer = member / given.inner;
        const Tile tile = {
            {{outer / given.middle, outer % given.middle, member % given.inner}, member},
            int(top + rest % height) * BLOCK_M, int(rest / height) * BLOCK_N,
            steps * rank >> shift, steps * (rank + 1) >> shift};
        if (!given.doubts || is_in_doubt(given, tile)) work(tile);
    }
}

// Starts to copy what lies at `corner`. What is beyond `rows` or `terms` reads as zero.
template <class Shape>
DEVICE void fetch(const Operand& operand, const char* corner, int rows, int terms, unsigned place) {
    const int lines = Shape::TRANSPOSED ? terms : rows, length = Shape::TRANSPOSED ? rows : terms;
    const long long pitch = Shape::SIZE * (Shape::TRANSPOSED ? operand.matrix.column : operand.matrix.row);
    const Address to = shared_memory() + place;
    if (Shape::SIZE == 2 || operand.is_aligned) {
        const Runs<Shape, 16 / Shape::SIZE> runs;
        const char* from = corner + runs.line * pitch + runs.along * Shape::SIZE;
        const bool is_whole = lines >= int(Shape::LINES) && length >= int(Shape::LENGTH);
        const auto copy = [&](int i, int bytes) {
            const char* run = from + runs.lines_to(i) * pitch + runs.numbers_to(i) * Shape::SIZE;
            if (runs.has(i)) copy_some<16>(to + runs.template place<Shape>(i), run, bytes);
        };
        if (is_whole) {
            UNROLL for (int i = 0; i < runs.TOTAL; ++i) copy(i, 16);
        } else {
            _Pragma("unroll 2") for (int i = 0; i < runs.TOTAL; ++i) {
                const int bytes = (length - int(runs.along + runs.numbers_to(i))) * int(Shape::SIZE);
                copy(i, int(runs.line + runs.lines_to(i)) < lines ? max(0, min(16, bytes)) : 0);
            }
        }
    } else {
        const Runs<Shape, 1> runs;
        const long long stride = Shape::SIZE * (Shape::TRANSPOSED ? operand.matrix.row : operand.matrix.column);
        _Pragma("unroll 1") for (int along = runs.along; along < Shape::LENGTH; along += runs.IN_PANEL) {
            const char* from = corner + runs.line * pitch + along * stride;
            const int existing = along < length ? lines : 0;
            _Pragma("unroll 4") for (int line = runs.line; line < Shape::LINES; line += runs.DOWN) {
                copy_some<4>(to + Shape::place(line, along), from, line < existing ? 4 : 0);
                from += runs.DOWN * pitch;
            }
        }
    }
}

template <int SIZE> struct Bytes {
    char bytes[SIZE];
};

DEVICE void copy_operands(const Arguments& given) {
    Copies copies;
    for_each_tile(given, [&](const Tile& tile) {
        int term = tile.first_step * TERMS;
        auto a = given.a.matrix.at<Bytes<A_SIZE>>(tile.member, tile.row, term);
        auto b = given.b.matrix.at<Bytes<B_SIZE>>(tile.member, tile.column, term);
        _Pragma("unroll 1") for (; term < tile.end_step * TERMS; term += TERMS) {
            await(copies.empty(), copies.parity ^ 1);
            fetch<B>(given.b, b->bytes, given.b.rows - tile.column, given.k - term, copies.place() + A::BYTES);
            fetch<A>(given.a, a->bytes, given.a.rows - tile.row, given.k - term, copies.place());
            arrive_when_copied(copies.full());
            copies.advance();
            a += TERMS * given.a.matrix.column;
            b += TERMS * given.b.matrix.column;
        }
    });
    await_copies();
    let_next_kernel_start();
}

// The thirds of two numbers, from the largest.
struct Thirds {
    unsigned pairs[3];

    DEVICE Thirds(float first, float second) {
        first *= LIFT;
        second *= LIFT;
        UNROLL for (unsigned& pair : pairs) {
            pair = as_bf16(first, second);
            first -= __uint_as_float(pair << 16);
            second -= __uint_as_float(pair & 0xffff0000);
        }
    }
};

DEVICE void split_b(const Arguments& given) {
    using Fours = Runs<Third, 4>;
    constexpr int AHEAD = Fours::TOTAL % 4 == 0 ? 4 : Fours::TOTAL % 3 == 0 ? 3 : Fours::TOTAL;
    const Fours runs;
    Copies copies;
    Splits splits;
    for_each_tile(given, [&](const Tile& tile) {
        _Pragma("unroll 1") for (int step = tile.first_step; step < tile.end_step; ++step) {
            await(copies.full(), copies.parity);
            await(splits.empty(), splits.parity ^ 1);
            UNROLL for (int first = 0; first < runs.TOTAL; first += AHEAD) {
                float4 fours[AHEAD];
                UNROLL for (int i = 0; i < AHEAD; ++i)
                    if (runs.has(first + i))
                        fours[i] = shared<float4>(copies.place() + A::BYTES + runs.place<B>(first + i));
                UNROLL for (int i = 0; i < AHEAD; ++i) {
                    const Thirds left(fours[i].x, fours[i].y), right(fours[i].z, fours[i].w);
                    const unsigned place = splits.place() + runs.place<Third>(first + i);
                    UNROLL for (int third = 0; third < 3; ++third)
                        if (runs.has(first + i))
                            shared<uint2>(place + third * Third::BYTES) = {left.pairs[third], right.pairs[third]};
                }
            }
            show_to_engines();
            arrive_as_warp(splits.full());
            arrive_as_warp(copies.empty());
            copies.advance();
            splits.advance();
        }
    });
}

using Sums = float[BLOCK_N / 2];
using Fragments = unsigned[SLICES][A_THIRDS][4];

DEVICE void load_a(Fragments& fragments, unsigned place) {
    const unsigned lane = threadIdx.x % 32;
    UNROLL for (int slice = 0; slice < SLICES; ++slice) {
        if constexpr (A_SIZE == 2) {
            const unsigned row = threadIdx.x / 32 * 16 + lane / 8 % 2 * 8, term = 16 * slice + lane / 16 * 8;
            const unsigned line = A_TRANSPOSED ? A::place(term + lane % 8, row) : A::place(row + lane % 8, term);
            load_blocks<A_TRANSPOSED>(fragments[slice][0], shared_memory() + place + line);
        } else {
            UNROLL for (int at = 0; at < 4; ++at) {
                const unsigned down = at % 2 * 8, term = 16 * slice + at / 2 * 8;
                const unsigned first = A_TRANSPOSED ? A::place(own_pair(), own_row() + down) + A::place(term, 0)
                                                    : A::place(own_row(), own_pair() + term) + A::place(down, 0);
                const float2 two = A_TRANSPOSED
                                       ? float2{shared<float>(place + first), shared<float>(place + first + A::WIDTH)}
                                       : shared<float2>(place + first);
                const Thirds thirds(two.x, two.y);
                UNROLL for (int third = 0; third < A_THIRDS; ++third) fragments[slice][third][at] = thirds.pairs[third];
            }
        }
    }
}

// Tensor cores truncate their sums. So they add up only one step, and its smallest products first.
DEVICE void queue_products(Sums& sums, Fragments& a, Address b) {
    bool adds = false;
    pin(a);
    begin_products();
    UNROLL for (int depth = 2; depth >= 0; --depth)
        UNROLL for (int slice = 0; slice < SLICES; ++slice)
            UNROLL for (int left = 0; left < A_THIRDS; ++left) {
                const int right = depth - left;
                if (right < 0 || right >= B_THIRDS) continue;
                multiply_fragment(sums, a[slice][left], Third::describe(b + right * Third::BYTES, slice), adds);
                adds = true;
            }
    commit_products();
}

template <int SIZE> DEVICE float number_at(const Bytes<SIZE>* place) {
    if constexpr (SIZE == 4) return *reinterpret_cast<const float*>(place);
    else return __uint_as_float(unsigned(*reinterpret_cast<const unsigned short*>(place)) << 16);
}

DEVICE float plain_sum(const Arguments& given, const Tile& tile, int row, int column) {
    const auto a = given.a.matrix.at<Bytes<A_SIZE>>(tile.member, row, 0);
    const auto b = given.b.matrix.at<Bytes<B_SIZE>>(tile.member, column, 0);
    const int end = min(given.k, tile.end_step * TERMS);
    float total = 0;
    _Pragma("unroll 1") for (int first = tile.first_step * TERMS; first < end && total == total; first += TERMS) {
        float sum = 0;
        _Pragma("unroll 8") for (int term = first; term < min(end, first + TERMS); ++term)
            sum += number_at(a + term * given.a.matrix.column) * number_at(b + term * given.b.matrix.column);
        total += sum;
    }
    return total;
}

// Leaves the sums in shared memory, as the output has them.
DEVICE void stage(const Arguments& given, const Tile& tile, const Sums& total, unsigned staged) {
    const auto down = [](int sum) { return sum / 2 % 2 * 8; };
    const auto across = [](int sum) { return sum / 4 * 8 + sum % 2; };
    const auto offset = [](int row, int column) {
        return SWAPPED ? column * PITCH + 4 * row : row * PITCH + 4 * column;
    };
    const unsigned own = staged + offset(own_row() % 64, own_pair());
    float nothing = 0;  // or NaN, after a sum that is not finite
    UNROLL for (int sum = 0; sum < BLOCK_N / 2; sum += 2) {
        const float2 two = {total[sum] * DROP, total[sum + 1] * DROP};
        const unsigned place = own + offset(down(sum), across(sum));
        if constexpr (SWAPPED) {
            shared<float>(place) = two.x;
            shared<float>(place + PITCH) = two.y;
        } else {
            shared<float2>(place) = two;
        }
        nothing += 0 * (two.x + two.y);
    }
    // An infinity has no thirds, and neither has a number that the lift makes infinite.
    if (DROP == 1 || nothing == 0) return;
    _Pragma("unroll 1") for (int sum = 0; sum < BLOCK_N / 2; ++sum) {
        const int row = tile.row + own_row() + down(sum), column = tile.column + own_pair() + across(sum);
        float& value = shared<float>(own + offset(down(sum), across(sum)));
        if (0 * value != 0 && row < given.a.rows && column < given.b.rows) value = plain_sum(given, tile, row, column);
    }
}

DEVICE void consume(const Arguments& given, int group) {
    // Two warpgroups take turns at the tensor cores, so that one splits and adds while the other multiplies.
    // That pays where the two take about as long.
    constexpr bool TAKES_TURNS = GROUPS == 2 && A_THIRDS * B_THIRDS == 3;
    if (TAKES_TURNS && group == 1) pass_by(1, CONSUMERS);
    const unsigned staged = STAGED + group * OUT_LINES * PITCH;
    Copies copies;
    Splits splits;
    for_each_tile(given, [&](const Tile& tile) {
        Sums total = {}, sums;
        _Pragma("unroll 1") for (int step = tile.first_step; step < tile.end_step; ++step) {
            Fragments a;
            await(copies.full(), copies.parity);
            load_a(a, copies.place());
            if constexpr (B_SIZE == 4) {
                arrive_as_warp(copies.empty());
                await(splits.full(), splits.parity);
            } else {
                show_to_engines();
            }
            pin(a);
            if constexpr (TAKES_TURNS) sync_at(1 + group, CONSUMERS);
            queue_products(sums, a, shared_memory() + (B_SIZE == 4 ? splits.place() : copies.place() + A::BYTES));
            if constexpr (TAKES_TURNS) pass_by(2 - group, CONSUMERS);
            await_products<0>();
            pin(sums);
            arrive_as_warp(B_SIZE == 4 ? splits.empty() : copies.empty());
            UNROLL for (int sum = 0; sum < BLOCK_N / 2; ++sum) total[sum] += sums[sum];
            copies.advance();
            splits.advance();
        }
        const int row = tile.row + 64 * group, rank = blockIdx.x & (given.split_k - 1);
        const Slab<OUT_LINES, OUT_WIDTH, PITCH> slab = {
            tile.member, SWAPPED ? tile.column : row, SWAPPED ? row : tile.column, staged, rank, given.split_k};
        slab.await_room();
        stage(given, tile, total, staged);
        __syncwarp();
        slab.finish(given.results);
    });
    await_stored_bytes();
    if (given.split_k > 1) {  // the cluster's other blocks may still be reading this one's sums
        cluster_publish();
        cluster_wait();
    }
}

extern "C" __global__ __launch_bounds__(CONSUMERS + 256, 1) void gemm(const __grid_constant__ Arguments given) {
    if (threadIdx.x < STAGES) {
        const Copies copies = {int(threadIdx.x)};
        init_barrier(copies.full(), 128);
        init_barrier(copies.empty(), CONSUMERS / 32 + (B_SIZE == 4 ? 4 : 0));
    } else if (threadIdx.x < STAGES + SPLIT_STAGES) {
        const Splits splits = {int(threadIdx.x) - STAGES};
        init_barrier(splits.full(), 4);
        init_barrier(splits.empty(), CONSUMERS / 32);
    }
    __syncthreads();
    await_previous_kernel();  // all before this overlaps its end
    if (given.doubts && !*given.has_doubts) return;
    const int group = uniform(threadIdx.x / 128);
    if (group < GROUPS) {
        take_registers<B_SIZE == 4 ? 200 : 216>();
        consume(given, group);
    } else if (group == GROUPS) {
        give_registers<56>();
        copy_operands(given);
    } else {
        give_registers<B_SIZE == 4 ? 56 : 24>();
        if constexpr (B_SIZE == 4) split_b(given);
    }
}
