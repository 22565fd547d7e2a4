// Enough of CUDA for a plain kernel to run on a CPU. SOURCE and KERNEL name it.
//
// Blocks run in turn. Each thread is a fiber that runs until it must wait, so a missing barrier gives a wrong answer.
// A kernel that uses more, such as inline PTX or clusters, does not compile here.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <ucontext.h>
#include <vector_functions.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <utility>

#undef __shared__
#define __shared__ static
#undef __launch_bounds__
#define __launch_bounds__(...)

static uint3 threadIdx, blockIdx;
static dim3 blockDim, gridDim;
constexpr int warpSize = 32;

namespace emulator {

struct Barrier {
    unsigned members = 0, arrived = 0, round = 0;
};
struct Warp {
    Barrier barrier;
    unsigned long long words[warpSize];
};

constexpr size_t STACK_BYTES = 1 << 17;
alignas(1024) static char dynamic_shared[256 << 10];
static Barrier block;
static Warp warps[32];
static ucontext_t scheduler, fibers[1024];
static bool is_done[1024];
static unsigned thread;
static long events;  // stays the same over a pass only in a deadlock
static std::function<void()> body;

static void open_if_full(Barrier& barrier) {
    ++events;
    if (barrier.arrived == barrier.members) barrier.arrived = 0, ++barrier.round;
}

static void meet(Barrier& barrier) {
    const unsigned round = barrier.round;
    ++barrier.arrived;
    open_if_full(barrier);
    while (barrier.round == round) swapcontext(&fibers[thread], &scheduler);
}

static void run_thread() {
    body();
    is_done[thread] = true;
    for (Barrier* barrier : {&block, &warps[thread / warpSize].barrier}) --barrier->members, open_if_full(*barrier);
}

static bool run_block(char* stacks, unsigned threads) {
    block = {threads};
    for (thread = 0; thread < threads; ++thread) {
        if (thread % warpSize == 0) warps[thread / warpSize].barrier = {std::min(threads - thread, 32u)};
        is_done[thread] = false;
        getcontext(&fibers[thread]);
        fibers[thread].uc_stack = {.ss_sp = stacks + thread * STACK_BYTES, .ss_flags = 0, .ss_size = STACK_BYTES};
        fibers[thread].uc_link = &scheduler;
        makecontext(&fibers[thread], run_thread, 0);
    }
    while (block.members) {
        const long before = events;
        for (thread = 0; thread < threads; ++thread) {
            threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / blockDim.x / blockDim.y};
            if (!is_done[thread]) swapcontext(&scheduler, &fibers[thread]);
        }
        if (events == before) return false;
    }
    return true;
}

// Gives the value of the lane `source`, or the thread's own if that lies outside its group of `width` lanes.
template <class T> T from_lane(T value, int source, int width) {
    Warp& warp = warps[thread / warpSize];
    const int lane = thread % warpSize;
    std::memcpy(&warp.words[lane], &value, sizeof(T));
    meet(warp.barrier);
    if (source >= 0 && source / width == lane / width) std::memcpy(&value, &warp.words[source], sizeof(T));
    meet(warp.barrier);
    return value;
}

static int lane() { return thread % warpSize; }

}  // namespace emulator

static void __syncthreads() { emulator::meet(emulator::block); }
static void __syncwarp(unsigned = ~0u) { emulator::meet(emulator::warps[emulator::thread / warpSize].barrier); }
template <class T> T __shfl_sync(unsigned, T value, int lane, int width = warpSize) {
    return emulator::from_lane(value, emulator::lane() / width * width + lane % width, width);
}
template <class T> T __shfl_xor_sync(unsigned, T value, int flip, int width = warpSize) {
    return emulator::from_lane(value, emulator::lane() ^ flip, width);
}
template <class T> T __shfl_down_sync(unsigned, T value, int step, int width = warpSize) {
    return emulator::from_lane(value, emulator::lane() + step, width);
}
template <class T> T __shfl_up_sync(unsigned, T value, int step, int width = warpSize) {
    return emulator::from_lane(value, emulator::lane() - step, width);
}
template <class T, class U> T atomicAdd(T* place, U step) { return std::exchange(*place, *place + step); }
template <class T> T __ldg(const T* place) { return *place; }
template <class T, class U> auto min(T a, U b) { return b < a ? b : a; }
template <class T, class U> auto max(T a, U b) { return a < b ? b : a; }
static float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
static float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
static int __float_as_int(float value) { return std::bit_cast<int>(value); }
static unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
static float rsqrtf(float x) { return 1 / std::sqrt(x); }
static float __fdividef(float a, float b) { return a / b; }
#define __expf expf
#define __logf logf

#include SOURCE

template <class... Parameters> int sizes_of(void (*)(Parameters...), int* sizes) {
    ((*sizes++ = sizeof(Parameters)), ...);
    return sizeof...(Parameters);
}

template <class... Parameters, size_t... AT>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<AT...>) {
    kernel(*static_cast<Parameters*>(arguments[AT])...);
}

template <class... Parameters> void call(void (*kernel)(Parameters...), void** arguments) {
    call(kernel, arguments, std::index_sequence_for<Parameters...>());
}

extern "C" int parameter_sizes(int* sizes) { return sizes_of(KERNEL, sizes); }

// `sides` are those of the grid, and then of a block. Gives 0 on a deadlock.
extern "C" int launch(const unsigned* sides, void** arguments) {
    gridDim = {sides[0], sides[1], sides[2]};
    blockDim = {sides[3], sides[4], sides[5]};
    const unsigned threads = blockDim.x * blockDim.y * blockDim.z;
    const std::unique_ptr<char[]> stacks(new char[threads * emulator::STACK_BYTES]);
    emulator::body = [&] { call(KERNEL, arguments); };
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
                if (!emulator::run_block(stacks.get(), threads)) return 0;
    return 1;
}
