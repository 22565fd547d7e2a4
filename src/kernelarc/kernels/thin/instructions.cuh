// The instructions that only the thin kernels need.
#pragma once
#include "../gemm/pairs.cuh"

// It stays behind the wait for the previous kernel, as a load that the compiler took for read-only might not.
DEVICE uint4 load_global(const void* place) {
    uint4 four;
    asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four.x), "=r"(four.y), "=r"(four.z), "=r"(four.w) : "l"(place) : "memory");
    return four;
}

// By the copy engine, for what is read only once: L2 lets it go before anything else.
DEVICE void stream_bytes(Address to, const void* from, int bytes, Address barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4;"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(cache_policy(true)) : "memory");
}

DEVICE void prefetch_bytes(const void* from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_RUNNING> DEVICE void await_copy_groups() {
    asm volatile("cp.async.wait_group %0;" ::"n"(STILL_RUNNING) : "memory");
}

// Four matrices of 8 x 8. Each lane names one row.
DEVICE void load_fragments(unsigned (&four)[4], Address row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3]) : "r"(row) : "memory");
}

// A warp's 16 x 8 sums gain 16 terms.
DEVICE void multiply_fragments(float (&sums)[4], const unsigned* left, const unsigned* right) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TEXT(TYPE) "." TEXT(TYPE) ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}
