// Every line of PTX in this family. The tests supply the same functions for a CPU.
#pragma once
#ifndef EMULATED

#define DEVICE __device__ __forceinline__

DEVICE char* shared_memory() {
    extern __shared__ __align__(1024) char memory[];
    return memory;
}

DEVICE unsigned shared_address(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

// Both are good to about one unit in the last place.
DEVICE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float reciprocal_root(float x) {
    asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE unsigned to_halves(float first, float second) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}

DEVICE float2 from_halves(unsigned pair) {
    float2 wide;
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(wide.x), "=f"(wide.y) : "r"(pair));
    return wide;
}

// These have no branch, into which the compiler would copy the whole making of the address.
DEVICE float load_if(bool wanted, const char* first, int index, int stride) {
    float value = 0;
    asm("{ .reg .pred wanted; .reg .b64 place; setp.ne.u32 wanted, %1, 0; mad.wide.s32 place, %3, %4, %2;"
        "@wanted ld.global.cs.f32 %0, [place]; }"
        : "+f"(value) : "r"(unsigned(wanted)), "l"(first), "r"(index), "r"(stride));
    return value;
}

DEVICE void store_if(bool wanted, float* place, float value) {
    asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %0, 0; @wanted st.global.cs.f32 [%1], %2; }"
                 ::"r"(unsigned(wanted)), "l"(place), "f"(value));
}

// For a kernel that is launched early: it waits for the one before it, and lets the next one get ready.
DEVICE void follow_previous_kernel() {
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

DEVICE void named_barrier(int name, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// From global to shared memory, past the registers. One that is not wanted is zeros.
DEVICE void copy_quad_if(bool wanted, float4* to, const char* from) {
    asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %0, 0; cp.async.cg.shared.global [%1], [%2], 16, skip; }"
                 ::"r"(unsigned(wanted)), "r"(shared_address(to)), "l"(from) : "memory");
}

DEVICE void await_quads() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Transaction barriers. One thread announces the bytes of a phase, and the phase ends when they have arrived.

DEVICE void init_arrival(unsigned long long* barrier, unsigned threads) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(threads) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void expect_bytes(unsigned long long* barrier, unsigned bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// For a phase that has no bytes.
DEVICE void arrive(unsigned long long* barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// By whole warps. The compiler is told so, or it would guard every shuffle that follows.
DEVICE void await_bytes(unsigned long long* barrier, unsigned parity) {
    asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "@!done bra.uni AGAIN; }" ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

// Clusters.

DEVICE int cluster_rank() {
    int rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

DEVICE void cluster_barrier() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

DEVICE unsigned peer_address(const void* pointer, int rank) {
    unsigned address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
    return address;
}

// The peer sees it after the cluster's next barrier.
DEVICE void tell_peer(int rank, float* place, float value) {
    asm volatile("st.shared::cluster.f32 [%0], %1;" ::"r"(peer_address(place, rank)), "f"(value) : "memory");
}

DEVICE void send(int rank, unsigned* place, unsigned word, unsigned long long* barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                 ::"r"(peer_address(place, rank)), "r"(word), "r"(peer_address(barrier, rank)) : "memory");
}

DEVICE void send(int rank, float4* place, float4 quad, unsigned long long* barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
                 ::"r"(peer_address(place, rank)), "f"(quad.x), "f"(quad.y), "f"(quad.z), "f"(quad.w),
                 "r"(peer_address(barrier, rank)) : "memory");
}

// The copy engine. It and the tensor cores see ordinary stores only after a proxy fence.

DEVICE void fence_shared_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void copy_in(void* to, const void* from, unsigned bytes, unsigned long long* barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}

// To the same place in another block of the cluster.
DEVICE void copy_across(int rank, void* place, unsigned bytes, unsigned long long* barrier) {
    asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(peer_address(place, rank)), "r"(shared_address(place)), "r"(bytes),
                 "r"(peer_address(barrier, rank)) : "memory");
}

DEVICE void copy_out(void* to, const void* from, unsigned bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                 ::"l"(to), "r"(shared_address(from)), "r"(bytes) : "memory");
}

// Adds to the counter once this thread's copies have landed.
DEVICE void count_copies_out(unsigned* counter, unsigned step) {
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; fence.proxy.async.global;"
                 "red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(step) : "memory");
}

// What was counted can be copied in after this.
DEVICE unsigned read_count(const unsigned* counter) {
    unsigned count;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1]; fence.proxy.async.global;"
                 : "=r"(count) : "l"(counter) : "memory");
    return count;
}

// Tensor cores: sum[64 x 64] += left[64 x 16] right[16 x 64], with `right` in 128-byte swizzled shared memory.

// In units of 16 bytes, and within this block.
DEVICE unsigned operand_address(const void* pointer) { return (shared_address(pointer) & 0x3ffff) / 16; }

DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void finish_products() {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

#define EIGHT(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3]), \
                 "+f"(sum[i + 4]), "+f"(sum[i + 5]), "+f"(sum[i + 6]), "+f"(sum[i + 7])

template <bool TRANSPOSED>
DEVICE void add_product(float (&sum)[32], const unsigned* left, unsigned right) {
    constexpr unsigned long long SWIZZLE_128 = 1ull << 62, EIGHT_LINES = 1024 / 16;
    const unsigned long long descriptor = SWIZZLE_128 | EIGHT_LINES << 32 | right;
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21,"
                 " %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, 1, 1, 1, %37;"
                 : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24)
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(descriptor), "n"(int(TRANSPOSED)));
}

#undef EIGHT

// One warp's sum[16 x 8] += left[16 x 8] right[8 x 8]. The operands' last 13 bits are ignored.
DEVICE void add_small_product(float (&sum)[4], const unsigned (&left)[4], const unsigned (&right)[2]) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        "{%0, %1, %2, %3};" : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}

#endif
