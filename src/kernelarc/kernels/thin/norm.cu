// The norm alone, with a block for each row: for rows that would not fit the registers of the matmul's blocks.
#include "norms.cuh"

__global__ void __launch_bounds__(THREADS) norm_rows(const __grid_constant__ Input input) {
    let_next_kernel_start();
    prefetch_vectors(input);
    await_previous_kernel();
    Share rows[ROWS];
    normalise(input, blockIdx.x, 1, true, rows, *reinterpret_cast<Scratch*>(shared_bytes));
}
