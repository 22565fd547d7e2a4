// Householder QR of a batch in one launch. A team takes a strip, applies the panels on its left as they appear,
// factors its own, and takes the next strip. The input is read once and the result is written once.
#include "panel.cuh"
#include "triangle.cuh"

// Where a round ends at the latest.
struct Rounds {
    int steps;
    float growth;
};

struct Factoring {
    const float* input;
    float *factors, *tau;
    Staged* panels;
    unsigned* counters;  // zeros: the next ticket, then each matrix's progress
    long long matrix_stride, row_stride, column_stride;
    int batch, rows, columns;
    int kept_panels, staged_each;  // of one matrix
    int wave;  // this many matrices advance together: more wait less for each other, and fewer stay in L2
    Rounds rounds;
};

struct Task {
    long long matrix;
    int strip;
};

DEVICE Task task_for(const Factoring& job, unsigned ticket) {
    const unsigned in_wave = job.wave * tiles_for(job.columns), first = ticket / in_wave * job.wave;
    const unsigned matrices = min(job.wave, job.batch - int(first)), place = ticket % in_wave;
    return {first + place % matrices, int(place / matrices)};
}

// Above the diagonal tile it is R, and from there down V.
DEVICE void store_strip(const Team& team, const Destination& to, int panel, const float (&unscale)[2]) {
    team.for_tiles(0, tiles_for(to.rows), [&](int slot, int index) {
        Tile tile = fetch(team.own(slot).parked);
        const bool is_r = index < panel;
        scale_columns(tile, {is_r ? unscale[0] : 1 / REFLECTOR_SCALE, is_r ? unscale[1] : 1 / REFLECTOR_SCALE});
        store(tile, to, index, index == panel);
    });
}

// Rounds until the panel is reflectors, and the first half of one more, which leaves V staged and V'V in shared.total.
DEVICE void finish_strip(Team& team, const Panels& panels, int panel, int steps, const Destination& to,
                         const float (&strip_unscale)[2], const Rounds& rounds, bool is_kept) {
    Shared& shared = team.shared;
    if (team.group == 0 && quad_lane() == 0)
        shared.unscale[0][own_column(0)] = strip_unscale[0], shared.unscale[0][own_column(1)] = strip_unscale[1];
    float unscale[2] = {1, 1};
    for (int first = 0, end;; first = end) {
        float factors[2] = {1, 1};
        if (first < steps) {
            survey(team, panels, panel, first, factors, unscale);
        } else {
            store_strip(team, to, panel, strip_unscale);
            if (steps <= 0) return;
        }
        const Tile gram = stage_and_square(team, panels, panel, factors);
        if (first >= steps && is_kept) send_tiles(team, panels, panel);
        team.sum(gram, shared.total);
        if (first >= steps) return;
        team.await_top(panel);
        end = eliminate(team, first, min(steps, first + rounds.steps), rounds.growth);
        if (team.rank == CLUSTER - 1) store_rows_of_r(shared, to, panel, first, end);
        __syncwarp();
        mix(team, panels, panel, first, end);
        __syncthreads();
    }
}

// From the reflectors as they were rounded, so that Q is orthogonal however far errors grew in making them.
DEVICE float tau_of(const Shared& shared, int k, int steps) {
    const bool reflects = k < steps && shared.steps[k].to_reflector != 0;
    return reflects ? 2 * REFLECTOR_SCALE * REFLECTOR_SCALE / diagonal_of(shared.total, k) : 0;
}

TEAM_KERNEL factor(const Factoring job) {
    Team team;
    const int reflectors = min(job.rows, job.columns);
    const unsigned tickets = job.batch * tiles_for(job.columns);
    for (unsigned ticket; (ticket = team.next_ticket(job.counters)) < tickets;) {
        const Task task = task_for(job, ticket);
        const int left = task.strip * WIDTH, steps = min(WIDTH, reflectors - left);
        const Destination to = {job.factors + (task.matrix * job.columns + left) * job.rows, job.rows,
                                min(WIDTH, job.columns - left)};
        const Panels panels = {job.panels + task.matrix * job.staged_each, job.counters + 1 + task.matrix,
                               tiles_for(job.rows)};

        Strip strip;
        float unscale[2];
        const float* input = job.input + task.matrix * job.matrix_stride + task.strip * WIDTH * job.column_stride;
        load(team, strip, input, job.rows, to.columns, job.row_stride, job.column_stride);
        equilibrate(team, strip, to.columns, unscale);
        reflect<Form::TRANSPOSED>(team, strip, panels, min(task.strip, tiles_for(reflectors)));
        park(team, strip);

        finish_strip(team, panels, task.strip, steps, to, unscale, job.rounds, task.strip < job.kept_panels);
        if (const int k = threadIdx.x; k < WIDTH && team.rank == 0) {
            team.shared.tau[k] = tau_of(team.shared, k, steps);
            if (k < steps) job.tau[task.matrix * reflectors + left + k] = team.shared.tau[k];
        }
        if (task.strip < job.kept_panels) publish(team, panels, task.strip);
        fence_shared_proxy();  // the copy engine is next to write what this strip used as scratch
    }
    team.meet();
}
