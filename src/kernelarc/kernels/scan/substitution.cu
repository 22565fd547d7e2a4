// Forward substitution with a batch of small FP32 matrices. A thread keeps one column of the result in registers.
//
// SIZE      rows of a matrix
// THREADS   columns that a block takes
// IN_PLACE  1: row i gains row[:i] @ result[:i, :i] in its first i columns. 0: solves with a unit lower triangle

struct Job {
  const float* matrices;  // [batch, SIZE, SIZE]
  const float* right;     // [batch, SIZE, columns]
  float* out;             // the same
  int columns;
  int blocks_per_matrix;
};

constexpr int PITCH = (SIZE + 3) / 4 * 4;  // so that one load gets four entries of a row

extern "C" __global__ void __launch_bounds__(THREADS) substitute(const Job job) {
  __shared__ __align__(16) float matrix[SIZE][PITCH];
  const long long member = blockIdx.x / job.blocks_per_matrix;
  const int column = blockIdx.x % job.blocks_per_matrix * THREADS + threadIdx.x;
  const long long start = member * SIZE * job.columns + column;

#pragma unroll 16
  for (int place = threadIdx.x; place < SIZE * SIZE; place += THREADS) {
    matrix[place / SIZE][place % SIZE] = job.matrices[member * SIZE * SIZE + place];
  }
  __syncthreads();
  if (column >= job.columns) return;

  float solved[SIZE];
#pragma unroll
  for (int row = 0; row < SIZE; ++row) {
    solved[row] = IN_PLACE ? matrix[row][column] : job.right[start + (long long)row * job.columns];
  }
#pragma unroll
  for (int row = 0; row < SIZE; ++row) {
    float sum = 0;
#pragma unroll
    for (int earlier = 0; earlier < row; ++earlier) sum += matrix[row][earlier] * solved[earlier];
    if (!IN_PLACE) {
      solved[row] -= sum;
    } else if (column < row) {
      solved[row] += sum;
    }
    job.out[start + (long long)row * job.columns] = solved[row];
  }
}
