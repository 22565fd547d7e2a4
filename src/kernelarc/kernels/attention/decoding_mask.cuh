// The mask of a decoding step. decoding.py defines the macro MASK as one of these kinds.
#pragma once
#include "../cuda/warps.cuh"

enum Kind { NONE, FILLS, ADDS_FILL, HALVES, FLOATS };  // the second and third are boolean, and the last two are added

template <int KIND> struct Stored { using Entry = unsigned char; };
template <> struct Stored<HALVES> { using Entry = unsigned short; };
template <> struct Stored<FLOATS> { using Entry = unsigned; };

using Entry = Stored<MASK>::Entry;

struct GivenMask {
    const Entry* start;
    long long batch_stride, head_stride;
    float fill;  // for a key that a boolean mask hides

    DEVICE const Entry* at(int row, int head) const { return start + row * batch_stride + head * head_stride; }

    DEVICE float number(unsigned entry) const {
        if (MASK == HALVES) return first_of(entry);
        if (MASK == FLOATS) return __int_as_float(entry);
        return entry ? 0 : fill;
    }
};
