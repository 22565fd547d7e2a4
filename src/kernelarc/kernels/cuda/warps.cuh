// What a single warp needs to stream tiles through shared memory and multiply them. The macro TYPE names their type.
#pragma once
#include "from_registers.cuh"

// Sixteen rows by eight columns gain 16 terms.
DEVICE void add_product(float (&sums)[4], uint4 a, uint2 b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TEXT(TYPE) "." TEXT(TYPE) ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// As `load_blocks`, with each block transposed.
DEVICE void load_transposed_blocks(unsigned (&blocks)[4], Address row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3]) : "r"(row) : "memory");
}

// The first number of a pair.
DEVICE float widened(Pair pair) {
    float number;
    asm("cvt.f32." TEXT(TYPE) " %0, %1;" : "=f"(number) : "h"((unsigned short)pair));
    return number;
}

// Each rounds its result, as eager PyTorch does.
DEVICE Pair product_of(Pair a, Pair b) {
    asm("mul.rn." TEXT(TYPE) "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE Pair sum_of(Pair a, Pair b) {
    asm("add.rn." TEXT(TYPE) "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// Has the compiler work it out here, and not where it is used.
template <typename T> DEVICE T* settled(T* pointer) {
    asm volatile("" : "+l"(pointer));
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

// A thread's copies since its last commit make one group.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_RUNNING> DEVICE void await_copy_groups() {
    asm volatile("cp.async.wait_group %0;" ::"n"(STILL_RUNNING) : "memory");
}

// Into L2. The address and the size are multiples of 16.
DEVICE void prefetch_range(const void* start, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes) : "memory");
}

// To a block of the cluster, whose barrier counts the bytes.
DEVICE void send_to(int rank, Address place, float4 four, Address barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
                 ::"r"(in_block(rank, place)), "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w),
                   "r"(in_block(rank, barrier)) : "memory");
}

DEVICE void send_to(int rank, Address place, float2 two, Address barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
                 ::"r"(in_block(rank, place)), "f"(two.x), "f"(two.y), "r"(in_block(rank, barrier)) : "memory");
}
