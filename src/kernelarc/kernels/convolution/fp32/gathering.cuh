// How the threads of halo.cu fill patches from a source of any layout.
#pragma once
#include "tiles.cuh"

// A piece is 16 channels of one pixel of a patch. Neighbouring pieces have neighbouring pixels.
constexpr int PATCH_PIXELS = PLANES * PLANE_PIXELS, PIECES = 2 * PATCH_PIXELS, MOST_PIECES = 5;  // in flight

DEVICE void load_piece(float (&numbers)[16], const Tensors& given, const Tile& tile, unsigned piece, bool is_wanted) {
    const unsigned plane = piece % PATCH_PIXELS / PLANE_PIXELS, within = piece % PLANE_PIXELS;
    const int channel = piece / PATCH_PIXELS * 16;
    const int y = tile.top() + within / PATCH_X, x = tile.left() + within % PATCH_X * STRIDE_X + plane;
    const bool exists = is_wanted && within < PATCH_Y * PATCH_X && unsigned(y) < LENGTH_Y && unsigned(x) < LENGTH_X;
    const float* const first = given.source + PLACE(SOURCE, tile.sample, channel, y, x);
    UNROLL for (int at = 0; at < 16; ++at) {
        const bool has_channel = INPUTS % CHUNK == 0 || channel + at / 4 * 4 < INPUTS;  // they come in fours
        numbers[at] = exists && has_channel ? first[at * (long long)SOURCE_C] : 0;
    }
}

// A pixel has 128 bytes, whose units of 16 are swizzled within 8 pixels.
DEVICE void put_piece(const float (&numbers)[16], Address patches, unsigned piece) {
    const Address pixel = patches + piece / PIECES * PATCH_BYTES + piece % PATCH_PIXELS * ROW_BYTES;
    UNROLL for (int unit = 0; unit < 4; ++unit) {
        unsigned rounded[4];
        UNROLL for (int at = 0; at < 4; ++at) rounded[at] = as_tf32(numbers[4 * unit + at]);
        store_shared(pixel + 16 * ((piece / PATCH_PIXELS % 2 * 4 + unit) ^ piece % 8), rounded);
    }
}

// THREADS fill the patches of COUNT chunks, from that of `chunk` on. They wait for room after their first loads.
template <int THREADS, int COUNT>
DEVICE void gather(const Tensors& given, const Tile& tile, int chunk, const Patches& ring, unsigned thread) {
    constexpr int EACH = (COUNT * PIECES + THREADS - 1) / THREADS, BATCHES = (EACH + MOST_PIECES - 1) / MOST_PIECES;
    constexpr int BATCH = (EACH + BATCHES - 1) / BATCHES;
    _Pragma("unroll 1") for (int batch = 0; batch < BATCHES; ++batch) {
        float numbers[BATCH][16];
        const auto piece = [&](int at) { return thread + (batch * BATCH + at) * THREADS; };
        UNROLL for (int at = 0; at < BATCH; ++at)
            load_piece(numbers[at], given, tile, chunk * PIECES + piece(at), piece(at) < COUNT * PIECES);
        if (STREAMS && batch == 0) await(ring.empty(), ring.parity ^ 1);
        UNROLL for (int at = 0; at < BATCH; ++at)
            if (piece(at) < COUNT * PIECES) put_piece(numbers[at], ring.numbers(), piece(at));
    }
    show_to_engines();
}

DEVICE void gather_patches(const Tensors& given, unsigned thread) {
    Patches ring;
    for (int turn = 0; Tile::exists(given, turn); ++turn) {
        const Tile tile(given, turn);
        _Pragma("unroll 1") for (int chunk = 0; chunk < CHUNKS; ++chunk, ring.advance()) {
            gather<96, 1>(given, tile, chunk, ring, thread);
            __syncwarp();
            if (thread % 32 == 0) arrive(ring.full());
        }
    }
}
