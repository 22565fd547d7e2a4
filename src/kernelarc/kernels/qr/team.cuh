// The CLUSTER thread blocks, of two warpgroups each, that work on one strip, and what they tell each other.
#pragma once
#include "tile.cuh"

constexpr int THREADS = 256, GROUPS = 2 * CLUSTER;
constexpr int BAND = 4;  // the rows that one warp eliminates at a time

// A sum is cut into 32 pieces of 32 quads, which are dealt out to the blocks.
constexpr int PIECES_EACH = (32 + CLUSTER - 1) / CLUSTER;

// Indices into Shared::arrivals. All announcements have one parity.
enum Arrival {
    TRIANGLES,
    INBOX = TRIANGLES + 2,
    TOTAL,
    RECEIPT,
    TOP,
    WORDS,
    TILES = WORDS + 2,
    ANNOUNCEMENTS = TILES + 2 * SLOTS,
    ARRIVALS = ANNOUNCEMENTS + WIDTH / BAND
};

struct alignas(8) Step {
    float to_reflector;  // what its column is to be multiplied by
    float pivot;         // its column's square
};

union Slot {
    Staged staged;
    Parked parked;
    float4 rows[WIDTH][WIDTH / 4];  // of the input, swizzled
};

struct Shared {
    Slot slots[2][SLOTS];
    union {
        Staged triangle;
        Square top, multiples;
    };
    union {
        Parked total;
        float corner[WIDTH / 2][PADDED];
    };
    union {
        Parked handed;
        Square r, overlaps;
    };
    union {
        Staged other_triangle;
        Square mixture, t;
    };
    float4 inbox[CLUSTER > 1 ? PIECES_EACH * CLUSTER : 1][32];
    unsigned words[2][GROUPS][32];

    float terms[THREADS / 32][WIDTH];
    Step steps[WIDTH];
    alignas(16) float tau[WIDTH], unscale[2][WIDTH];
    int reach[WIDTH], ends[WIDTH / BAND];

    unsigned long long arrivals[ARRIVALS];
    unsigned ticket, receipt;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// So that the compiler knows that a warp agrees on it.
DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

DEVICE float4 add(float4 a, float4 b) { return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w); }

DEVICE float4 times(float4 a, float4 b) { return make_float4(a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w); }

DEVICE unsigned largest_bytes_in_quad(unsigned bytes) {
    bytes = __vmaxu4(bytes, __shfl_xor_sync(~0u, bytes, 1));
    return __vmaxu4(bytes, __shfl_xor_sync(~0u, bytes, 2));
}

struct Team {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    const int rank = CLUSTER > 1 ? cluster_rank() : 0;
    const int group = uniform(threadIdx.x / 128);
    unsigned parities = CLUSTER == 2 ? 1 << RECEIPT : 0;  // the first sum needs no receipt
    unsigned turn = 0;

    DEVICE Team() {
        if (threadIdx.x < ARRIVALS)
            init_arrival(&shared.arrivals[threadIdx.x], threadIdx.x < ANNOUNCEMENTS ? 1 : 32);
        fence_shared_proxy();
        meet();
    }

    DEVICE void meet() const { CLUSTER > 1 ? cluster_barrier() : __syncthreads(); }

    // Nothing may be on its way to a block that has ended.
    DEVICE void leave() {
        if constexpr (CLUSTER == 2) await(RECEIPT);
        meet();
    }

    DEVICE void meet_group() const { named_barrier(1 + group, 128); }
    DEVICE bool leads_group() const { return group_lane() == 0; }

    // Tiles are dealt out in turn, so that all groups stay busy as the top of the matrix is finished.
    DEVICE int tile_in(int slot) const { return slot * GROUPS + group * CLUSTER + rank; }

    DEVICE Slot& own(int slot) const { return shared.slots[group][slot]; }

    // Over this group's tiles from `first` to `end` - 1. Never unrolled: see strip.cuh.
    template <typename Body>
    DEVICE void for_tiles(int first, int end, Body body) const {
#pragma unroll 1
        for (int slot = (first - tile_in(0) + GROUPS - 1) / GROUPS; tile_in(slot) < end; ++slot)
            body(slot, tile_in(slot));
    }

    // The same, for a body that meets its group MEETINGS times. A group with fewer tiles makes up the difference:
    // racecheck sees false races once the warps of a block have passed different numbers of barriers.
    template <int MEETINGS, typename Body>
    DEVICE void for_tiles_meeting(int first, int end, Body body) const {
        int owed = (end - first + GROUPS - 1) / GROUPS * MEETINGS;
        for_tiles(first, end, [&](int slot, int index) { body(slot, index), owed -= MEETINGS; });
#pragma unroll 1
        for (; owed > 0; --owed) meet_group();
    }

    DEVICE unsigned next_parity(int arrival) {
        parities ^= 1 << arrival;
        return ~parities >> arrival & 1;
    }

    DEVICE void await(int arrival) { await_bytes(&shared.arrivals[arrival], next_parity(arrival)); }

    // Into shared.total, after `finish` has had each quad. Every block gets the same bits, and so decides alike.
    DEVICE void sum(const Tile& part) {
        sum(part, [](float4 quad) { return quad; });
    }

    template <typename Finish>
    DEVICE void sum(const Tile& part, Finish finish) {
        const int lane = group_lane(), kept = 4 * group;
#pragma unroll
        for (int quad = 0; quad < 8; ++quad)
            if (quad / 4 != group) shared.handed.quads[quad][lane] = quad_of(part, quad);
        __syncthreads();
        float4 both[4];
#pragma unroll
        for (int quad = 0; quad < 4; ++quad) {
            const float4 own = group ? quad_of(part, 4 + quad) : quad_of(part, quad);
            both[quad] = add(own, shared.handed.quads[kept + quad][lane]);
        }
        if constexpr (CLUSTER > 2) {
            send_pieces(both);
            share_pieces(finish);
        } else {
            if constexpr (CLUSTER == 2) add_peers(both);
#pragma unroll
            for (int quad = 0; quad < 4; ++quad) shared.total.quads[kept + quad][lane] = finish(both[quad]);
        }
        __syncthreads();
        if (CLUSTER == 2 && threadIdx.x == 0) {
            expect_bytes(&shared.arrivals[RECEIPT], sizeof(unsigned));
            send(1 - rank, &shared.receipt, 0u, &shared.arrivals[RECEIPT]);
        }
    }

    // A pair of blocks swaps its sums whole. Each sends a receipt when its inbox may be filled again.
    DEVICE void add_peers(float4 (&own)[4]) {
        float4* inbox = shared.inbox[0] + threadIdx.x;
        if (threadIdx.x == 0) expect_bytes(&shared.arrivals[INBOX], sizeof(Parked));
        await(RECEIPT);
#pragma unroll
        for (int quad = 0; quad < 4; ++quad) send(1 - rank, inbox + quad * THREADS, own[quad], &shared.arrivals[INBOX]);
        await(INBOX);
#pragma unroll
        for (int quad = 0; quad < 4; ++quad) own[quad] = add(own[quad], inbox[quad * THREADS]);
    }

    DEVICE void send_pieces(const float4 (&own)[4]) {
#pragma unroll
        for (int quad = 0; quad < 4; ++quad) {
            const unsigned piece = (4 * group + quad) * 4 + group_lane() / 32;
            send(piece % CLUSTER, &shared.inbox[piece / CLUSTER * CLUSTER + rank][threadIdx.x % 32], own[quad],
                 &shared.arrivals[INBOX]);
        }
    }

    template <typename Finish>
    DEVICE void share_pieces(Finish finish) {
        const int pieces = (32 - rank + CLUSTER - 1) / CLUSTER, lane = threadIdx.x % 32;
        if (threadIdx.x == 0) {
            expect_bytes(&shared.arrivals[INBOX], pieces * CLUSTER * sizeof(shared.inbox[0]));
            expect_bytes(&shared.arrivals[TOTAL], sizeof(Parked));
        }
        await(INBOX);
#pragma unroll 1
        for (int each = threadIdx.x / 32; each < pieces; each += THREADS / 32) {
            float4 quad = shared.inbox[each * CLUSTER][lane];
#pragma unroll
            for (int peer = 1; peer < CLUSTER; ++peer) quad = add(quad, shared.inbox[each * CLUSTER + peer][lane]);
            quad = finish(quad);
            const int piece = each * CLUSTER + rank;
#pragma unroll 2
            for (int peer = 0; peer < CLUSTER; ++peer)
                send(unsigned(rank + peer) % CLUSTER, &shared.total.quads[piece / 4][piece % 4 * 32 + lane], quad,
                     &shared.arrivals[TOTAL]);
        }
        await(TOTAL);
    }

    // From the group that holds the tile of this index to shared.top in all blocks, where it is after await_top.
    DEVICE void share_top(const Tile& tile, int index) {
        const bool is_here = index % GROUPS == tile_in(0);
        if (is_here) park(tile, shared.top);
        if constexpr (CLUSTER > 1) {
            fence_shared_proxy();
            meet_group();
            if (is_here && group_lane() < CLUSTER && group_lane() != rank)
                copy_across(group_lane(), &shared.top, sizeof(Square), &shared.arrivals[TOP]);
            if (threadIdx.x == 0 && index % CLUSTER != rank) expect_bytes(&shared.arrivals[TOP], sizeof(Square));
            __syncwarp();
        }
    }

    DEVICE void await_top(int index) {
        if (index % CLUSTER != rank) await(TOP);
    }

    // Byte by byte, over all threads that hold the same columns. A peer can be one call ahead: hence two buffers.
    DEVICE unsigned largest_bytes(unsigned bytes) {
        const int pair = group_lane() / 4;
        auto& words = shared.words[turn ^= 1];
        bytes = largest_bytes_in_quad(bytes);
        if constexpr (CLUSTER == 1) {
            if (quad_lane() == 0) words[group][pair] = bytes;
            __syncthreads();
            return __vmaxu4(bytes, words[1 - group][pair]);
        } else {
            if (threadIdx.x == 0) expect_bytes(&shared.arrivals[WORDS + turn], sizeof(words));
#pragma unroll 1
            for (int peer = quad_lane(); peer < CLUSTER; peer += 4)
                send(peer, &words[2 * rank + group][pair], bytes, &shared.arrivals[WORDS + turn]);
            await(WORDS + turn);
#pragma unroll
            for (int other = 0; other < GROUPS; other += 4)
                bytes = __vmaxu4(bytes, words[min(other + quad_lane(), GROUPS - 1)][pair]);
            __syncthreads();
            return largest_bytes_in_quad(bytes);
        }
    }

    // Strips are taken in order, and wait only for earlier ones. So whatever is waited for is already running,
    // however few blocks are resident. Between drawing a ticket and sharing it, a team must wait for no other.
    DEVICE unsigned draw_ticket(unsigned* counter) const {
        return threadIdx.x == 0 && rank == 0 ? atomicAdd(counter, 1) : 0;
    }

    DEVICE unsigned share_ticket(unsigned drawn) {
        if (threadIdx.x == 0) shared.ticket = drawn;
        __syncthreads();
        return uniform(largest_bytes(shared.ticket));
    }
};

// A cluster size that the kernel itself states makes its launch as cheap for the host as any other.
#if CLUSTER > 1
#define TEAM_KERNEL extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, 1)
#else
#define TEAM_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1)
#endif
