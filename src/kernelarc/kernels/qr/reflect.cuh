// Applies finished panels to a strip, in compact WY form: strip -= V T' V' strip, or the same with T.
#pragma once
#include "strip.cuh"

constexpr unsigned ONE_TRIANGLE = 1 << 16;

// One matrix's panels, as the tensor cores read them. Each is its triangle T, then V's tiles from the diagonal down.
struct Panels {
    Staged* first;
    unsigned* progress;  // counts each group that has written its tiles of a panel, and above that the triangles
    int tiles;

    DEVICE Staged* triangle(int panel) const { return first + panel * (tiles + 1) - panel * (panel - 1) / 2; }
    DEVICE Staged* tile(int panel, int index) const { return triangle(panel) + 1 + index - panel; }
    DEVICE bool has(int panel, int index) const { return panel <= index && index < tiles; }
};

DEVICE void request(Team& team, Staged& to, const Staged* from, int arrival) {
    expect_bytes(&team.shared.arrivals[arrival], sizeof(Staged));
    copy_in(&to, from, sizeof(Staged), &team.shared.arrivals[arrival]);
}

DEVICE void request_tile(Team& team, const Panels& panels, int panel, int slot) {
    request(team, team.own(slot).staged, panels.tile(panel, team.tile_in(slot)), TILES + team.group * SLOTS + slot);
}

DEVICE Staged& triangle_for(Shared& shared, int panel) { return panel % 2 ? shared.other_triangle : shared.triangle; }

DEVICE void request_triangle(Team& team, const Panels& panels, int panel) {
    if (team.group == 0) request(team, triangle_for(team.shared, panel), panels.triangle(panel), TRIANGLES + panel % 2);
}

// What a group's leader knows of a matrix's panels.
struct Supply {
    unsigned progress;
    bool requested = false;  // the next panel, whole

    DEVICE int tiles_done() const { return progress % ONE_TRIANGLE / GROUPS; }
    DEVICE int triangles_done() const { return progress / ONE_TRIANGLE; }
    DEVICE int panels_done() const { return min(tiles_done(), triangles_done()); }
};

DEVICE void request_tiles(Team& team, const Panels& panels, int panel) {
    team.for_tiles(panel, panels.tiles, [&](int slot, int) { request_tile(team, panels, panel, slot); });
}

// Sums in the tensor cores round towards zero, which would leave Q's columns short.
template <bool FACTORING>
DEVICE void update(Tile& tile, const Staged& v, Halves& weights) {
    if constexpr (FACTORING) {
        multiply_add<Form::PLAIN, UPDATE_BITS>(tile, v, weights);
    } else {
        Tile change = {};
        multiply_add<Form::PLAIN, UPDATE_BITS>(change, v, weights);
#pragma unroll
        for (int index = 0; index < 32; ++index) tile.at[index] += change.at[index];
    }
}

// Panels 0 to count - 1 make Q' strip; in the other order, with T plain, they make Q strip. Factoring waits for
// panels that other teams are still making. Each buffer is refilled for the next panel as soon as it has been read.
template <Form TRIANGLE_FORM, typename After>
DEVICE void reflect(Team& team, Strip& strip, const Panels& panels, int count, Supply supply, After after_each) {
    constexpr bool FACTORING = TRIANGLE_FORM == Form::TRANSPOSED;
    Shared& shared = team.shared;
    for (int done = 0; done < count; ++done) {
        const int panel = FACTORING ? done : count - 1 - done, next = FACTORING ? panel + 1 : panel - 1;
        const bool lacks_triangle = team.leads_group() && !supply.requested;
        if (lacks_triangle) {
            while (supply.tiles_done() <= done) supply.progress = read_count(panels.progress);
            request_tiles(team, panels, panel);
        }
        __syncwarp();

        Tile projection = {};
#pragma unroll
        for (int slot = 0; slot < SLOTS; ++slot) {
            if (!panels.has(panel, team.tile_in(slot))) continue;
            Halves halves = split(strip.slots[slot]);
            team.await(TILES + team.group * SLOTS + slot);
            multiply_add<Form::TRANSPOSED, PROJECTION_BITS>(projection, team.own(slot).staged, halves);
        }
        if (team.leads_group()) {
            if (done + 1 < count && supply.triangles_done() <= done + 1) supply.progress = read_count(panels.progress);
            if (lacks_triangle && team.group == 0) {
                while (supply.triangles_done() <= done) supply.progress = read_count(panels.progress);
                request_triangle(team, panels, panel);
            }
            supply.requested = done + 1 < min(count, supply.panels_done());
        }
        __syncwarp();
        team.sum(projection, [](float4 quad) { return split(quad, 1 / REFLECTOR_SCALE); });

        Halves halves = fetch_halves(shared.total);
        if (supply.requested) request_triangle(team, panels, next);
        __syncwarp();
        Tile weights = {};
        team.await(TRIANGLES + panel % 2);
        multiply_add<TRIANGLE_FORM>(weights, triangle_for(shared, panel), halves);
        halves = split(weights, -1 / (TRIANGLE_SCALE * REFLECTOR_SCALE));

#pragma unroll
        for (int slot = 0; slot < SLOTS; ++slot) {
            if (panels.has(panel, team.tile_in(slot)))
                update<FACTORING>(strip.slots[slot], team.own(slot).staged, halves);
            team.meet_group();
            if (supply.requested && panels.has(next, team.tile_in(slot))) request_tile(team, panels, next, slot);
            __syncwarp();
        }
        after_each(panel);
    }
}
