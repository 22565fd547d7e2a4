// The instructions that only the thin kernels need.
#pragma once
#include "../cuda/warps.cuh"
#include "../gemm/activations.cuh"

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
