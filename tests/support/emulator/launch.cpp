// One kernel, whose only parameter is a struct, as a C function. SOURCE and KERNEL name it.
#include "hopper.h"
#include SOURCE

template <typename Job>
Job job_of(void (*)(Job));

static decltype(job_of(KERNEL)) job;

extern "C" __attribute__((visibility("default"))) const char* launch(int grid, int threads, int cluster, unsigned seed,
                                                                     const char* packed, size_t size) {
    if (size != sizeof(job)) return "the job has another size";
    std::memcpy(&job, packed, size);
    return emulator::run(grid, threads, cluster, seed, [] { KERNEL(job); }) ? nullptr : "deadlock";
}
