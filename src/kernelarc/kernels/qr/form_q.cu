// Q from the panels that factor.cu kept. A team takes a strip of the identity through them, last panel first.
#include "reflect.cuh"

struct Forming {
    const float* start;  // null, or what to take through in place of the identity; zeros follow its rows
    float* q;
    Staged* panels;
    unsigned* counter;                                   // zero: the next ticket
    long long matrix_stride, row_stride, column_stride;  // of `start`
    int batch, rows, columns, start_rows;
    int kept_panels, staged_each;  // of one matrix
};

DEVICE void set_to_identity(const Team& team, Strip& strip, int index) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
#pragma unroll
        for (int at = 0; at < 32; ++at)
            strip.slots[slot].at[at] = (team.tile_in(slot) - index) * WIDTH + row_of(at) == column_of(at);
    }
}

TEAM_KERNEL form_q(const Forming job) {
    Team team;
    const unsigned strips = tiles_for(job.columns);
    for (unsigned ticket; (ticket = team.share_ticket(team.draw_ticket(job.counter))) < job.batch * strips;) {
        const long long matrix = ticket / strips;
        const int index = strips - 1 - ticket % strips, left = index * WIDTH;  // the longest first
        const Destination to = {job.q + (matrix * job.columns + left) * job.rows, job.rows,
                                min(WIDTH, job.columns - left)};
        const Panels panels = {job.panels + matrix * job.staged_each, nullptr, tiles_for(job.rows)};

        Strip strip;
        int count = job.kept_panels;
        if (job.start) {
            const float* first = job.start + matrix * job.matrix_stride + left * job.column_stride;
            load(team, strip, first, job.start_rows, to.columns, job.row_stride, job.column_stride);
        } else {
            set_to_identity(team, strip, index);
            count = min(count, index + 1);  // later panels start below this strip's ones
        }
        float unscale[2];
        equilibrate(team, strip, to.columns, unscale);
        reflect<Form::PLAIN>(team, strip, panels, count, {count * (ONE_TRIANGLE + GROUPS)}, [](int) {});
#pragma unroll
        for (int slot = 0; slot < SLOTS; ++slot) {
            scale_columns(strip.slots[slot], unscale);
            if (team.tile_in(slot) < panels.tiles) store(strip.slots[slot], to, team.tile_in(slot));
        }
    }
    team.leave();
}
