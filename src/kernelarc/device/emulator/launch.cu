// One kernel as C functions. SOURCE and KERNEL name it.
#include "built_ins.cuh"
#include SOURCE

namespace emulator {

template <size_t position, class Parameter> Parameter argument;

template <class... Parameters> int sizes_of(void (*)(Parameters...), int* sizes) {
    ((*sizes++ = sizeof(Parameters)), ...);
    return sizeof...(Parameters);
}

template <class... Parameters, size_t... positions>
void bind_each(void (*)(Parameters...), void** given, std::index_sequence<positions...>) {
    (std::memcpy(&argument<positions, Parameters>, given[positions], sizeof(Parameters)), ...);
    body = [] { KERNEL(argument<positions, Parameters>...); };
}

template <class... Parameters> void bind(void (*kernel)(Parameters...), void** given) {
    bind_each(kernel, given, std::index_sequence_for<Parameters...>());
}

}  // namespace emulator

extern "C" [[gnu::visibility("default")]] int emulated_parameters(int* sizes) {
    return emulator::sizes_of(KERNEL, sizes);
}

// `sides` are those of the grid, and then of a block. Gives 0 on a deadlock.
extern "C" [[gnu::visibility("default")]] int emulated_launch(const unsigned* sides, int cluster, int resident,
                                                              int shared, unsigned seed, void** arguments) {
    gridDim = {sides[0], sides[1], sides[2]};
    blockDim = {sides[3], sides[4], sides[5]};
    emulator::cluster_size = cluster;
    emulator::random_state = seed;
    emulator::bind(KERNEL, arguments);
    return emulator::run(resident, shared);
}
