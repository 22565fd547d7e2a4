// CUDA's qualifiers and vector types. Its own headers for them need a whole toolkit, so they are marked as included.
#pragma once
#define __CUDA_RUNTIME_H__
#define __HOST_DEFINES_H__
#define __VECTOR_FUNCTIONS_H__
#define __VECTOR_TYPES_H__

#define __global__
#define __device__
#define __device_builtin__
#define __host__
#define __constant__
#define __grid_constant__
#define __shared__ static  // so it serves one block at a time
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __NV_SILENCE_DEPRECATION_BEGIN
#define __NV_SILENCE_DEPRECATION_END

#define EMULATED_VECTORS(name, Number)                                                \
    struct alignas(2 * sizeof(Number)) name##2 {                                      \
        Number x, y;                                                                  \
    };                                                                                \
    struct name##3 {                                                                  \
        Number x, y, z;                                                               \
    };                                                                                \
    struct alignas(sizeof(Number) < 4 ? 4 * sizeof(Number) : 16) name##4 {            \
        Number x, y, z, w;                                                            \
    };                                                                                \
    inline name##2 make_##name##2(Number x, Number y) { return {x, y}; }              \
    inline name##3 make_##name##3(Number x, Number y, Number z) { return {x, y, z}; } \
    inline name##4 make_##name##4(Number x, Number y, Number z, Number w) { return {x, y, z, w}; }

EMULATED_VECTORS(char, signed char)
EMULATED_VECTORS(uchar, unsigned char)
EMULATED_VECTORS(short, short)
EMULATED_VECTORS(ushort, unsigned short)
EMULATED_VECTORS(int, int)
EMULATED_VECTORS(uint, unsigned)
EMULATED_VECTORS(float, float)
EMULATED_VECTORS(double, double)

using dim3 = uint3;

// cuda_fp8.h converts from both.
struct alignas(16) double4_16a : double4 {};
struct alignas(32) double4_32a : double4 {};
