// One warpgroup's product on the tensor cores: 64 x MMA_N sums gain 16 terms, from operands in shared memory.
// The includer defines MMA_N, TYPE, A_TRANSPOSED and B_TRANSPOSED. Or it defines MMA_N and IN_TF32, for 8 terms.
#pragma once
#include "ptx.cuh"

// The instruction lists every register, so each width has its list of operand numbers. The first eight columns'
// are 3 to 6.
#define COLUMNS_16(F) F(7, 8, 9, 10)
#define COLUMNS_32(F) COLUMNS_16(F) F(11, 12, 13, 14) F(15, 16, 17, 18)
#define COLUMNS_48(F) COLUMNS_32(F) F(19, 20, 21, 22) F(23, 24, 25, 26)
#define COLUMNS_64(F) COLUMNS_48(F) F(27, 28, 29, 30) F(31, 32, 33, 34)
#define COLUMNS_80(F) COLUMNS_64(F) F(35, 36, 37, 38) F(39, 40, 41, 42)
#define COLUMNS_96(F) COLUMNS_80(F) F(43, 44, 45, 46) F(47, 48, 49, 50)
#define COLUMNS_112(F) COLUMNS_96(F) F(51, 52, 53, 54) F(55, 56, 57, 58)
#define COLUMNS_128(F) COLUMNS_112(F) F(59, 60, 61, 62) F(63, 64, 65, 66)
#define COLUMNS_144(F) COLUMNS_128(F) F(67, 68, 69, 70) F(71, 72, 73, 74)
#define COLUMNS_160(F) COLUMNS_144(F) F(75, 76, 77, 78) F(79, 80, 81, 82)
#define COLUMNS_176(F) COLUMNS_160(F) F(83, 84, 85, 86) F(87, 88, 89, 90)
#define COLUMNS_192(F) COLUMNS_176(F) F(91, 92, 93, 94) F(95, 96, 97, 98)
#define COLUMNS_208(F) COLUMNS_192(F) F(99, 100, 101, 102) F(103, 104, 105, 106)
#define COLUMNS_224(F) COLUMNS_208(F) F(107, 108, 109, 110) F(111, 112, 113, 114)
#define COLUMNS_240(F) COLUMNS_224(F) F(115, 116, 117, 118) F(119, 120, 121, 122)
#define COLUMNS_256(F) COLUMNS_240(F) F(123, 124, 125, 126) F(127, 128, 129, 130)
#define JOIN(a, b) a##b
#define COLUMNS(n, F) JOIN(COLUMNS_, n)(F)
#define NAMES(i, j, k, l) ", %" #i ", %" #j ", %" #k ", %" #l
#define OPERANDS(i, j, k, l) , "+f"(sums[i - 3]), "+f"(sums[j - 3]), "+f"(sums[k - 3]), "+f"(sums[l - 3])

#ifdef IN_TF32
#define TERMS_AND_TYPES "k8.f32.tf32.tf32"
#define TRANSPOSITIONS ""
#else
#define TERMS_AND_TYPES "k16.f32." TEXT(TYPE) "." TEXT(TYPE)
#define TRANSPOSITIONS ", " TEXT(A_TRANSPOSED) ", " TEXT(B_TRANSPOSED)
#endif

// Asynchronous: `sums` are not to be touched until `await_products`.
DEVICE void multiply(float* sums, unsigned long long a, unsigned long long b, int adds) {
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %2, 0;"
                 "wgmma.mma_async.sync.aligned.m64n" TEXT(MMA_N) TERMS_AND_TYPES
                 " {%3, %4, %5, %6" COLUMNS(MMA_N, NAMES) "}, %0, %1, adds, 1, 1" TRANSPOSITIONS "; }"
                 : "+l"(a), "+l"(b), "+r"(adds) OPERANDS(3, 4, 5, 6) COLUMNS(MMA_N, OPERANDS));
}
