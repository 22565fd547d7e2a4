// Householder QR of a batch in one launch. A team takes a strip, applies the panels on its left as they appear,
// factors its own, and takes the next strip. The input is read once and the result is written once.
#include "panel.cuh"
#include "triangle.cuh"

struct Factoring {
    const float* input;
    float *factors, *tau;
    Staged* panels;
    unsigned* counters;  // zeros: the next ticket, then each matrix's progress
    long long matrix_stride, row_stride, column_stride;
    int batch, rows, columns;
    int kept_panels, staged_each;  // of one matrix
    int wave;  // this many matrices advance together: more wait less for each other, and fewer stay in L2
    int round_steps;  // the most in one round
    float growth;
    int stores_reflectors;  // or zeros in their place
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

DEVICE const float* input_of(const Factoring& job, Task task) {
    return job.input + task.matrix * job.matrix_stride + task.strip * WIDTH * job.column_stride;
}

DEVICE int columns_of(const Factoring& job, Task task) { return min(WIDTH, job.columns - task.strip * WIDTH); }

// Gives false if the tickets have run out.
DEVICE bool begin_task(Team& team, const Factoring& job, unsigned drawn, Task& task) {
    const unsigned ticket = team.share_ticket(drawn);
    if (ticket >= job.batch * tiles_for(job.columns)) return false;
    task = task_for(job, ticket);
    if (WHOLE_QUADS) request_rows(team, input_of(job, task), job.rows, columns_of(job, task), job.row_stride);
    return true;
}

// Also requests the first panel, if it is there by now.
DEVICE Supply load_strip(Team& team, Strip& strip, const Factoring& job, Task task, const Panels& panels) {
    Supply supply = {task.strip > 0 && team.leads_group() ? read_count(panels.progress) : 0};
    __syncwarp();
    if constexpr (WHOLE_QUADS) receive_rows(team, strip);
    else load(team, strip, input_of(job, task), job.rows, columns_of(job, task), job.row_stride, job.column_stride);
    supply.requested = supply.panels_done() > 0;
    if (supply.requested) {
        request_tiles(team, panels, 0);
        request_triangle(team, panels, 0);
    }
    __syncwarp();
    return supply;
}

// Rounds until the parked panel is reflectors. Stores them, sends them if it `is_kept`, and leaves V'V in shared.total.
DEVICE void factor_panel(Team& team, const Panels& panels, int panel, int steps, const Destination& to,
                         const float (&strip_unscale)[2], const Factoring& job) {
    Shared& shared = team.shared;
    const bool is_kept = panel < job.kept_panels;
    if (team.group == 0 && quad_lane() == 0)
        shared.unscale[0][own_column(0)] = strip_unscale[0], shared.unscale[0][own_column(1)] = strip_unscale[1];
    float unscale[2] = {1, 1};
    for (int first = 0, end;; first = end) {
        float factors[2];
        survey(team, panels, panel, first, factors, unscale);
        const auto scaled = [&](int slot, int) {
            Tile tile = fetch(team.own(slot).parked);
            scale_columns(tile, factors);
            return tile;
        };
        const Tile gram = stage_and_square(team, panels, panel, scaled, [](int, int, const Tile&) {});
        team.await_top(panel);  // so that, after the sum, no copy is still reading it
        team.sum(gram);
        end = eliminate(team, first, min(steps, first + job.round_steps), job.growth);
        if (team.rank == CLUSTER - 1) store_rows_of_r(shared, to, panel, first, end);
        __syncwarp();
        Mixer mixer(shared, first, end);
        const auto mixed = [&](int slot, int index) { return mixer.mix(team.own(slot).staged, index == panel); };
        if (end == steps) {
            const Tile overlaps = stage_and_square(team, panels, panel, mixed, [&](int slot, int index, Tile v) {
                if (is_kept && team.leads_group()) copy_out(panels.tile(panel, index), &team.own(slot), sizeof(Staged));
                scale_columns(v, {1 / REFLECTOR_SCALE, 1 / REFLECTOR_SCALE});
                if (!job.stores_reflectors) v = {};
                store(v, to, index, index == panel);
                __syncwarp();
            });
            __syncthreads();  // the sum's scratch is where R's rows were
            team.sum(overlaps);
            return;
        }
        team.for_tiles_meeting<1>(panel, panels.tiles, [&](int slot, int index) {
            const Tile tile = mixed(slot, index);
            team.meet_group();
            park(tile, team.own(slot).parked);
        });
        fence_shared_proxy();  // the copy engine is next to write where the multiples were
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
    Task task;
    for (bool has_task = begin_task(team, job, team.draw_ticket(job.counters), task); has_task;) {
        const int panel = task.strip, left = panel * WIDTH, steps = min(WIDTH, reflectors - left);
        const Destination to = {job.factors + (task.matrix * job.columns + left) * job.rows, job.rows,
                                columns_of(job, task)};
        const Panels panels = {job.panels + task.matrix * job.staged_each, job.counters + 1 + task.matrix,
                               tiles_for(job.rows)};

        Strip strip;
        float unscale[2];
        const Supply supply = load_strip(team, strip, job, task, panels);
        equilibrate(team, strip, to.columns, unscale);
        const auto store_r = [&](int applied) { store(team, strip, to, applied, unscale); };
        reflect<Form::TRANSPOSED>(team, strip, panels, min(panel, tiles_for(reflectors)), supply, store_r);
        park(team, strip, panel);

        const unsigned drawn = team.draw_ticket(job.counters);
        if (steps > 0) factor_panel(team, panels, panel, steps, to, unscale, job);
        if (const int k = threadIdx.x; k < WIDTH && team.rank == 0) {
            team.shared.tau[k] = tau_of(team.shared, k, steps);
            if (k < steps) job.tau[task.matrix * reflectors + left + k] = team.shared.tau[k];
        }
        if (panel < job.kept_panels) publish_tiles(team, panels);
        fence_shared_proxy();  // the copy engine is next to write what this strip used as scratch
        if (panel < job.kept_panels) publish_triangle(team, panels, panel);
        has_task = begin_task(team, job, drawn, task);
    }
    team.leave();
}
