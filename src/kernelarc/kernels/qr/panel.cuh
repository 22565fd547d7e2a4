// One round on a parked strip: its part from the diagonal down becomes reflectors, as far as its condition allows.
#pragma once
#include "eliminate.cuh"
#include "reflect.cuh"

// What is left of a column may be far smaller than the column was, so it gets new `factors`. Also notes each column's
// reach, which is its last row that is not zero, or 64 for any below the top tile; and gives that tile to all blocks.
DEVICE void survey(Team& team, const Panels& panels, int panel, int first, float (&factors)[2], float (&unscale)[2]) {
    float largest[2] = {};
    int reach[2] = {};
    team.for_tiles(panel + 1, panels.tiles,
                   [&](int slot, int) { find_largest(fetch(team.own(slot).parked), largest); });
    const bool below[2] = {largest[0] > 0, largest[1] > 0};
    Tile top = {};
    team.for_tiles(panel, panel + 1, [&](int slot, int) {
        find_largest(top = fetch(team.own(slot).parked), largest);
#pragma unroll
        for (int index = 0; index < 32; ++index)
            if (top.at[index] != 0) reach[side_of(index)] = row_of(index);
    });
    const unsigned reaches = (below[0] ? WIDTH : reach[0]) | (below[1] ? WIDTH : reach[1]) << 8;
    const unsigned bytes =
        team.largest_bytes(exponent_byte(largest[0]) | exponent_byte(largest[1]) << 8 | reaches << 16);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
        const int column = own_column(side), exponent = bytes >> 8 * side & 255;
        const int shift = column < first ? 0 : SCALED_EXPONENT - max(exponent, SMALLEST_EXPONENT);
        unscale[side] *= power_of_two(-shift);
        const bool underflows = column >= first && (exponent < SMALLEST_EXPONENT || unscale[side] < power_of_two(-126));
        factors[side] = underflows ? 0 : power_of_two(shift);
        if (team.group == 0 && quad_lane() == 0)
            team.shared.reach[column] = bytes >> (16 + 8 * side) & 255, team.shared.unscale[1][column] = unscale[side];
    }
    scale_columns(top, factors);
    team.share_top(top, panel);
}

// Stages the panel's tiles as `make` gives them, and gives this group's part of their Gram matrix. The tensor cores
// round towards zero, which adds up where all terms are positive: so tiles, and the diagonal, are summed outside them.
template <typename Make, typename Keep>
DEVICE Tile stage_and_square(Team& team, const Panels& panels, int panel, Make make, Keep keep) {
    Tile gram = {};
    float squares[2] = {};
    team.for_tiles_meeting<2>(panel, panels.tiles, [&](int slot, int tile_index) {
        const Tile tile = make(slot, tile_index);
        Halves halves = split(tile);
        team.meet_group();
        stage(halves, team.own(slot).staged);
        team.meet_group();
        keep(slot, tile_index, tile);
        Tile product = {};
        multiply_add<Form::TRANSPOSED>(product, team.own(slot).staged, halves);
        float own_squares[2] = {};
#pragma unroll
        for (int index = 0; index < 32; ++index)
            gram.at[index] += product.at[index], own_squares[side_of(index)] += tile.at[index] * tile.at[index];
        squares[0] += own_squares[0], squares[1] += own_squares[1];
    });
    sum_over_quad(squares);
#pragma unroll
    for (int index = 0; index < 32; ++index)
        if (row_of(index) == column_of(index)) gram.at[index] = squares[side_of(index)];
    return gram;
}

DEVICE void store_rows_of_r(const Shared& shared, const Destination& to, int panel, int first, int end) {
    const int row = threadIdx.x % WIDTH, left = threadIdx.x / WIDTH * 16;
    const int first_column = first <= row && row < end ? row - left : WIDTH;
    float* line = to.first + (long long)left * to.rows + panel * WIDTH + row;
#pragma unroll
    for (int each = 0; each < 16; each += 4) {
        const auto quad = [&](const float* all) { return *reinterpret_cast<const float4*>(all + left + each); };
        const float4 r = times(times(quad(shared.r[row]), quad(shared.unscale[1])), quad(shared.unscale[0]));
        const float entries[4] = {r.x, r.y, r.z, r.w};
#pragma unroll
        for (int column = each; column < each + 4; ++column, line += to.rows)
            store_if(first_column <= column && column < to.columns - left, line, entries[column % 4]);
    }
}

// Carries steps `first` to `end` - 1 over to all rows. Their columns become reflectors, and their rows leave the panel.
struct Mixer {
    Halves mixture;
    float factors[2];
    int end;

    DEVICE Mixer(const Shared& shared, int first, int end) : mixture(split(fetch(shared.mixture))), end(end) {
#pragma unroll
        for (int side = 0; side < 2; ++side) {
            const int column = own_column(side);
            factors[side] = first <= column && column < end ? shared.steps[column].to_reflector * REFLECTOR_SCALE : 1;
        }
    }

    DEVICE Tile mix(const Staged& staged, bool is_top) {
        Tile tile = {};
        multiply_add<Form::PLAIN>(tile, staged, mixture);
        scale_columns(tile, factors);
        if (is_top) {
#pragma unroll
            for (int index = 0; index < 32; ++index)
                if (row_of(index) <= min(column_of(index), end - 1))
                    tile.at[index] = row_of(index) == column_of(index) ? REFLECTOR_SCALE : 0;
        }
        return tile;
    }
};
