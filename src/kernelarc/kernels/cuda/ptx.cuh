// Hopper's barriers, clusters and copy engine. Shared memory is named by its 32-bit address throughout.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define QUOTED(word) #word
#define TEXT(macro) QUOTED(macro)

using Address = unsigned;
constexpr unsigned WARP = -1;  // all of its lanes
#define MINUS_INFINITY __int_as_float(0xff800000)

struct alignas(64) TensorMap {
    char opaque[128];
};

extern __shared__ __align__(1024) char shared_bytes[];
DEVICE Address shared_memory() { return Address(__cvta_generic_to_shared(shared_bytes)); }

DEVICE Address in_block(int rank, Address own) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(own) : "r"(rank));
    return own;
}

// Tells the compiler that a warp's lanes agree on it.
DEVICE int uniform(int value) { return __shfl_sync(WARP, value, 0); }

// Keeps the compiler from moving what reads or writes these registers across a wait or a fence.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }
template <typename T, int COUNT> DEVICE void pin(T (&values)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; ++i) pin(values[i]);
}

// Has the compiler work it out here, and not where it is used.
template <typename T> DEVICE T* settled(T* pointer) {
    asm volatile("" : "+l"(pointer));
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

DEVICE bool is_elected() {
    unsigned elected;
    asm volatile("{ .reg .pred one; elect.sync _|one, -1; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
    return elected;
}

template <int COUNT> DEVICE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A barrier's phase ends when all have arrived, and so have the bytes that they announced.

DEVICE void init_barrier(Address barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void expect_bytes(Address barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void arrive(Address barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void arrive_in(int rank, Address barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(rank, barrier)) : "memory");
}

DEVICE void await(Address barrier, int parity) {
    asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; "
                 "@!done bra AGAIN; }"
                 ::"r"(barrier), "r"(parity) : "memory");
}

DEVICE void sync_at(int barrier, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

DEVICE void pass_by(int barrier, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

DEVICE void sync_threads(int count) { sync_at(1, count); }

// Sixteen bytes, without waiting. Zeros take the place of what does not exist, which is not read.
DEVICE void copy_unit(Address to, const void* from, bool exists) {
    asm volatile("{ .reg .pred none; setp.eq.b32 none, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, none; }"
                 ::"r"(to), "l"(from), "r"(int(exists)) : "memory");
}

// The same with a `cache_policy`. L2 fetches the whole line of 128 bytes.
DEVICE void copy_unit(Address to, const void* from, bool exists, unsigned long long policy) {
    asm volatile("{ .reg .pred none; setp.eq.b32 none, %2, 0; "
                 "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, none, %3; }"
                 ::"r"(to), "l"(from), "r"(int(exists)), "l"(policy) : "memory");
}

DEVICE void arrive_when_copied(Address barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A thread's copies since its last commit make one group.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_RUNNING> DEVICE void await_copy_groups() {
    asm volatile("cp.async.wait_group %0;" ::"n"(STILL_RUNNING) : "memory");
}

// Between threads' writes to shared memory, and the tensor cores' or the copy engine's reads.
DEVICE void show_to_engines() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The cluster's barrier counts only threads that have not exited.
DEVICE void cluster_publish() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

DEVICE unsigned long long cache_policy(bool is_streamed) {
    unsigned long long policy;
    if (is_streamed) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

// One box, to the same place in each block of the `receivers` mask. What lies outside the matrix reads as zero.
template <bool MULTICAST>
DEVICE void load_box(Address to, const TensorMap& map, int inner, int outer, Address barrier,
                     unsigned short receivers, unsigned long long policy) {
    if constexpr (MULTICAST)
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                     ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;"
                     ::"r"(to), "l"(&map), "r"(inner), "r"(outer), "r"(barrier), "h"(receivers), "l"(policy)
                     : "memory");
    else
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;"
                     ::"r"(to), "l"(&map), "r"(inner), "r"(outer), "r"(barrier), "l"(policy) : "memory");
}

// The same for one block, of a tensor with three axes or four. The innermost comes first.
DEVICE void load_box(Address to, const TensorMap& map, int first, int second, int third, Address barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 ::"r"(to), "l"(&map), "r"(first), "r"(second), "r"(third), "r"(barrier) : "memory");
}

DEVICE void load_box(Address to, const TensorMap& map, int first, int second, int third, int fourth, Address barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6];"
                 ::"r"(to), "l"(&map), "r"(first), "r"(second), "r"(third), "r"(fourth), "r"(barrier) : "memory");
}

DEVICE void load_bytes(Address to, const void* from, int bytes, Address barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

DEVICE void prefetch(const void* place) { asm volatile("prefetch.global.L2 [%0];" ::"l"(place)); }

// Into L2. The address and the size are multiples of 16.
DEVICE void prefetch_range(const void* start, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes) : "memory");
}

DEVICE void store_global(void* place, uint4 four) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 ::"l"(place), "r"(four.x), "r"(four.y), "r"(four.z), "r"(four.w));
}

DEVICE void store_shared(Address place, const float* four) {
    asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
                 ::"r"(place), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]) : "memory");
}

DEVICE void store_shared(Address place, const unsigned* four) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                 ::"r"(place), "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3]) : "memory");
}

DEVICE uint4 load_shared(Address place) {
    uint4 four;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four.x), "=r"(four.y), "=r"(four.z), "=r"(four.w) : "r"(place) : "memory");
    return four;
}

DEVICE float4 load_from(int rank, Address place) {
    float4 four;
    asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w) : "r"(in_block(rank, place)));
    return four;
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

// Four blocks of 8 rows by 16 bytes, whose rows the lanes name in turn. A thread gets 4 bytes of each block.
template <bool TRANSPOSED = false> DEVICE void load_blocks(unsigned (&blocks)[4], Address row) {
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3]) : "r"(row) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3]) : "r"(row) : "memory");
}

DEVICE void store_blocks(Address row, const unsigned (&blocks)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
                 ::"r"(blocks[0]), "r"(blocks[1]), "r"(blocks[2]), "r"(blocks[3]), "r"(row) : "memory");
}

DEVICE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Programmatic dependent launch. A kernel that is launched early must wait before it touches global memory.
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// By the copy engine. The thread may write to `from` again, or exit, after `await_stored_bytes`.
DEVICE void store_bytes(void* to, Address from, int bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
                 ::"l"(to), "r"(from), "r"(bytes) : "memory");
}

DEVICE void await_stored_bytes() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

DEVICE void store_shared(Address place, float2 two) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(place), "f"(two.x), "f"(two.y) : "memory");
}
