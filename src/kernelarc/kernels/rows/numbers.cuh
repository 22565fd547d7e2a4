// A tensor's elements as the numbers that a kernel computes with, and several neighbours of them in registers.
#pragma once
#include "instructions.cuh"

struct bfloat16 { unsigned short bits; };
struct float16 { unsigned short bits; };

template <class A, class B> constexpr bool IS_SAME = false;
template <class A> constexpr bool IS_SAME<A, A> = true;
template <class T> constexpr bool IS_HALF = IS_SAME<T, bfloat16> || IS_SAME<T, float16>;

template <class T> DEVICE T widened(T number) { return number; }
DEVICE float widened(bfloat16 number) { return __uint_as_float(unsigned(number.bits) << 16); }
DEVICE float widened(float16 number) { return from_float16(number.bits); }
template <class T> using Number = decltype(widened(T()));

template <class T> DEVICE unsigned paired(float first, float second) {
    return IS_SAME<T, bfloat16> ? to_bfloat16(first, second) : to_float16(first, second);
}

template <class T> DEVICE T narrowed(Number<T> number) {
    if constexpr (IS_HALF<T>) return {static_cast<unsigned short>(paired<T>(number, 0))};
    else return number;
}

// What a 16-bit tensor would have kept of it. A BF16 number in the high half of a register is a float already.
template <class T> DEVICE float rounded(float number) {
    if constexpr (IS_SAME<T, bfloat16>) return __uint_as_float(to_bfloat16(0, number));
    else return widened(narrowed<T>(number));
}

template <class T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }

template <int BYTES> struct UnitOf { using Type = uint4; };
template <> struct UnitOf<1> { using Type = unsigned char; };
template <> struct UnitOf<2> { using Type = unsigned short; };
template <> struct UnitOf<4> { using Type = unsigned; };
template <> struct UnitOf<8> { using Type = uint2; };

// It stays packed, so that a row of narrow numbers takes few registers. Up to 16 bytes of it are one load.
template <class T, int COUNT> struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Pack {
    using Word = typename UnitOf<(sizeof(T) * COUNT < 4 ? sizeof(T) * COUNT : 4)>::Type;
    Word words[sizeof(T) * COUNT / sizeof(Word)];

    DEVICE Number<T> operator[](int at) const {
        if constexpr (IS_SAME<T, bfloat16>) {
            const unsigned pair = words[at / 2];
            return __uint_as_float(at % 2 ? pair & 0xffff0000 : pair << 16);
        } else if constexpr (IS_SAME<T, bool>) {
            return words[at / 4] & 0xffu << at % 4 * 8;
        } else {
            T number;
            memcpy(&number, reinterpret_cast<const char*>(words) + at * sizeof(T), sizeof(T));
            return widened(number);
        }
    }

    // L2 lets it go before anything else.
    DEVICE void load_once(const Pack* place) {
        using Whole = typename UnitOf<sizeof(Pack)>::Type;
        const Whole whole = __ldcs(reinterpret_cast<const Whole*>(place));
        memcpy(words, &whole, sizeof(whole));
    }

    static DEVICE Pack of(const Number<T>* numbers) {
        Pack pack;
        if constexpr (!IS_HALF<T>) memcpy(pack.words, numbers, sizeof(pack));
        else if constexpr (COUNT == 1) pack.words[0] = paired<T>(numbers[0], 0);
        else UNROLL for (int at = 0; at < COUNT; at += 2) pack.words[at / 2] = paired<T>(numbers[at], numbers[at + 1]);
        return pack;
    }
};
