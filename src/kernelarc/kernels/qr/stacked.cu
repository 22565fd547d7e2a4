// Householder QR of a few tall matrices with few columns, in one launch and in FP32 throughout. The blocks of a cluster
// share a matrix's rows, and the first has its diagonal. Column k is always the work of the same warp in each block.
#include "columns.cuh"

struct Stacked {
    const float* input;
    float *factors, *tau, *q;  // q may be null
    long long matrix_stride, row_stride, column_stride;
    int rows, columns, height, pitch;
};

// What every block is told about a column in one step.
struct News {
    float parts[CLUSTER], head;

    DEVICE float sum() const {
        float total = 0;
#pragma unroll
        for (int rank = 0; rank < CLUSTER; ++rank) total += parts[rank];
        return total;
    }
};
using Mail = News[2][WIDEST];  // a block may be one step ahead of another
static_assert(sizeof(Mail) % 16 == 0);

struct Share {
    const Stacked& job;
    const int rank = cluster_rank(), first_row = rank * job.height, rows = min(job.rows - first_row, job.height);
    const long long matrix = blockIdx.x / CLUSTER;
    const Columns columns = {shared_memory() + sizeof(Mail), job.columns, (job.height + 3) / 4, job.pitch};
    int meetings = 0;

    DEVICE int diagonal(int k) const { return rank == 0 ? k : -1; }
    DEVICE int own_from(int first) const { return first + (warp() + WIDEST * warps() - first) % warps(); }
    DEVICE News* mail(int meeting) const { return (*reinterpret_cast<Mail*>(shared_memory()))[meeting % 2]; }

    DEVICE void tell(int k, float part, float head) const {
        if (lane() < CLUSTER) tell_peer(lane(), &mail(meetings)[k].parts[rank], part);
        if (lane() < CLUSTER && rank == 0) tell_peer(lane(), &mail(meetings)[k].head, head);
    }

    DEVICE const News* meet() {
        cluster_barrier();
        return mail(meetings++);
    }

    DEVICE void equilibrate() {
        for (int k = warp(); k < job.columns; k += warps()) tell(k, __int_as_float(columns[k].largest()), 0);
        const News* news = meet();
        for (int k = warp(); k < job.columns; k += warps())
            columns.equilibrate(k, __reduce_max_sync(~0u, __float_as_uint(news[k].parts[lane() % CLUSTER])));
        __syncthreads();
    }

    // Applies reflection k to the later columns, and first makes it if it is new. Column k stays as it is.
    DEVICE void step(int k, bool is_new) {
        const Tail x(columns[k], diagonal(k));
        for (int own = own_from(k); own < job.columns; own += warps())
            tell(own, x.dot(columns[own]), columns[own].at[k]);
        const News* news = meet();
        const Reflection reflection = is_new ? reflection_of(news[k].head, news[k].sum()) : columns.reflection(k);
        if (is_new && threadIdx.x == 0) columns.reflection(k) = reflection;
        for (int own = own_from(k + 1); own < job.columns; own += warps())
            x.reflect(columns[own], reflection, news[own].head, news[own].sum());
        __syncthreads();
    }

    // From reflector k to the column of Q that the earlier reflections are then applied to.
    DEVICE void turn_into_q(int k) const {
        const Reflection reflection = columns.reflection(k);
        const Column own = columns[k];
        own.scale(-reflection.tau * reflection.to_reflector);
        __syncwarp();
        for (int row = lane(); row <= diagonal(k); row += 32) own.at[row] = row == k ? 1 - reflection.tau : 0;
        __syncwarp();
    }

    template <typename Entry>
    DEVICE void store(float* to, Entry entry) const {
        to += matrix * job.rows * job.columns + first_row;
        columns.for_entries(rows, [&](int row, int k) { to[k * job.rows + row] = entry(row, k); });
    }
};

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(MOST_THREADS)
    factor_stacked(const Stacked job) {
    Share share = {job};
    const Columns& columns = share.columns;
    const float* input = job.input + share.matrix * job.matrix_stride + share.first_row * job.row_stride;
    columns.load(input, share.rows, job.row_stride, job.column_stride);
    cluster_barrier();  // a block must have started before it is told anything
    share.equilibrate();
    for (int k = 0; k < job.columns; ++k) share.step(k, true);
    share.store(job.factors, [&](int row, int k) { return columns.factor_entry(row, k, share.diagonal(k)); });
    if (share.rank == 0 && threadIdx.x < job.columns)
        job.tau[share.matrix * job.columns + threadIdx.x] = columns.reflection(threadIdx.x).tau;
    if (!job.q) return;
    for (int k = job.columns - 1; k >= 0; --k) {
        share.step(k, false);
        if (share.own_from(k) == k) share.turn_into_q(k);
    }
    __syncthreads();
    share.store(job.q, [&](int row, int k) { return columns[k].at[row]; });
}
