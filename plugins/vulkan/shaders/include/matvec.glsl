// Matmuls of few rows, as in decoding, whose time is that of reading the weights.
//
// A team of LANES threads shares out the depth of four columns, so that it reads each row of
// weights in long runs and each activation once for all four. A dispatch does up to four matmuls of
// one operand, as for Q, K and V. With EXPERTS, its batch axes are the tokens and their slots.
#include "table.glsl"

layout(local_size_x = 64) in;

#include "subgroups.glsl"

CONSTANT(1) uint TYPE = 0;
CONSTANT(2) uint OTHER_TYPE = 0;
CONSTANT(3) uint ROWS = 1; // At most 4.
CONSTANT(4) uint LANES = 16;
CONSTANT(5) bool EXPERTS = false;
const uint COLUMNS = 4;

struct Member {
    Segment weights; // Unless EXPERTS.
    Table experts;
    Segment result, bias, biased; // With a bias, `biased` is `result + bias`.
    uint columns;
    bool has_other_type, has_bias;
};

ARGUMENTS {
    ACTIVATIONS;
    Tensor ids;
    uvec4 grid;        // [batch, batch, tiles of all the members' columns, tiles of rows]
    uvec4 first_tiles; // Each member's first tile of columns.
    uint rows, depth;
    bool continued; // Each `result` holds the sums of the earlier terms.
    Member members[];
};
INPUT(1, int, ids);

#include "formats.glsl"

uvec4 tile;
vec4 sums[ROWS];

// The index of the tile's row `i`. Past the last row it repeats that, so that no load is skipped.
uvec3 row_index(uint i) { return uvec3(tile.xy, min(tile.w * ROWS + i, rows - 1)); }

// Adds this lane's share of the terms to `sums`, for weights of TYPE or else of OTHER_TYPE.
void accumulate(const bool other, Row weights[COLUMNS], uint lane);

// Gives false for an expert that is out of range.
bool find_weights(uint m, uint first_column, out Row weights[COLUMNS]) {
    Segment segment;
    uvec2 batch = tile.xy;
    if (EXPERTS) {
        int expert = AT(ids, tile.xy);
        if (!holds(members[m].experts, expert)) return false;
        segment = segment_of(members[m].experts, expert, batch.y);
    } else {
        segment = members[m].weights;
    }
    UNROLL for (uint j = 0; j < COLUMNS; j++) {
        weights[j] = row_of(segment, uvec3(batch, min(first_column + j, members[m].columns - 1)));
    }
    return true;
}

void store(uint m, uvec3 index, uint column, float sum) {
    Row result = row_of(members[m].result, index);
    if (continued) sum += load_f32(result, column);
    store_f32(result, column, sum);
    if (members[m].has_bias) {
        float bias = load_f32(row_of(members[m].bias, index), column);
        store_f32(row_of(members[m].biased, index), column, sum + bias);
    }
}

void run(uint group) {
    // Tiles that read the same weights are neighbours, so that they share them in the cache.
    tile = unravel(group, grid);
    uvec3 reached = uvec3(lessThanEqual(first_tiles.yzw, tile.zzz));
    uint m = reached.x + reached.y + reached.z, lane = THREAD % LANES;
    uint first_column = ((tile.z - first_tiles[m]) * (THREADS / LANES) + THREAD / LANES) * COLUMNS;

    UNROLL for (uint i = 0; i < ROWS; i++) sums[i] = vec4(0);
    Row weights[COLUMNS];
    if (find_weights(m, first_column, weights)) {
        if (OTHER_TYPE != TYPE && members[m].has_other_type) {
            accumulate(true, weights, lane);
        } else {
            accumulate(false, weights, lane);
        }
    }

    uint own_row = lane / COLUMNS, column = first_column + lane % COLUMNS;
    vec4 own = vec4(0);
    UNROLL for (uint i = 0; i < ROWS; i++) {
        own = mix(own, team_sum(sums[i], LANES), bvec4(i == own_row));
    }
    if (own_row < min(ROWS, rows - tile.w * ROWS) && column < members[m].columns) {
        store(m, row_index(own_row), column, own[lane % COLUMNS]);
    }
}
