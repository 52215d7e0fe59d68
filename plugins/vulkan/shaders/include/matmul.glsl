// What the tiled kernels of `result = a @ weights.mT` share. A workgroup computes TILE by TILE
// results. With EXPERTS, a row is a pair of a token and a slot, and a tile's rows have one expert.
//
// Step by step along the depth, the workgroup stages both operands in shared memory. Each result's
// terms are added in the same order whatever the tile's size, so that tuning changes no bit.
#ifdef EXPERTS
#include "table.glsl"
#endif

CONSTANT(1) uint TYPE = 0;
CONSTANT(2) bool WIDE = false;
CONSTANT(3) uint TILE = 64;
CONSTANT(4) uint STEP_STRIPS = 4;
// Each row and each column is staged by STAGERS threads, which take its strips in turn.
const uint STAGERS = THREADS / TILE, OWN_STRIPS = STEP_STRIPS / STAGERS;

ARGUMENTS {
#ifdef EXPERTS
    Table experts;
    Tensor ids;
    Tensor pairs; // From group_experts.
#else
    Tensor source;
#endif
    ACTIVATIONS;
    Tensor result;
    uvec4 shape; // The result's shape.
    uint depth;
    bool continued; // `result` holds the sums of the earlier terms.
};
OUTPUT(3, float, result);

const uint NO_ROW = ~0u;

shared uint result_rows[TILE]; // The byte at which each row starts in `result`.

uvec4 tile;       // Its batch, its number along the rows, and its first column.
uint tile_strips; // The number of strips along the depth.

// `place_tile` sets `tile` and `tile_strips`. `has_row` says whether the tile has a row `i`, and
// `row_at` gives the index of a real one in any case.
#ifdef EXPERTS
INPUT(4, int, ids);
INPUT(5, int, pairs);

#include "formats.glsl"

Row first_weights;
uint weights_stride;

bool has_row(uint i) { return AT(pairs, uvec2(tile.z, i)) >= 0; }

uvec3 row_at(uint i) {
    uint pair = max(AT(pairs, uvec2(tile.z, i)), 0);
    return uvec3(0, pair / shape.z, pair % shape.z);
}

void place_tile(uint group) {
    uint across = ceil_div(shape.w, TILE);
    tile = uvec4(0, 0, group / across, group % across * TILE);
    int expert = AT(ids, row_at(0).yz);
    tile_strips = 0;
    if (holds(experts, expert)) {
        tile_strips = ceil_div(depth, STRIP);
        first_weights = table_row(experts, expert, 0);
        weights_stride = table_row(experts, expert, 1).offset - first_weights.offset;
    }
}

Row weights_of(uint j) {
    Row row = first_weights;
    row.offset += min(tile.w + j, shape.w - 1) * weights_stride;
    return row;
}
#else
#include "bound_rows.glsl"
#include "formats.glsl"

bool has_row(uint i) { return tile.z * TILE + i < shape.z; }
uvec3 row_at(uint i) { return uvec3(tile.xy, min(tile.z * TILE + i, shape.z - 1)); }

// Tiles that read the same weights are neighbours, so that they share them in the cache.
void place_tile(uint group) {
    uvec2 tiles = ceil_div(shape.zw, uvec2(TILE));
    tile = unravel(group, uvec4(shape.xy, tiles.yx)).xywz * uvec4(1, 1, 1, TILE);
    tile_strips = ceil_div(depth, STRIP);
}

Row weights_of(uint j) { return source_row(uvec3(tile.xy, min(tile.w + j, shape.w - 1))); }
#endif

// Says whether there is anything to store. A barrier must come before the first `store`.
bool find_tile(uint group) {
    place_tile(group);
    if (THREAD < TILE) {
        result_rows[THREAD] = has_row(THREAD) ? byte_at(result, uvec4(row_at(THREAD), 0)) : NO_ROW;
    }
    return has_row(0);
}

bool within_result(uint i, uint j) { return result_rows[i] != NO_ROW && tile.w + j < shape.w; }

void store(uint i, uint j, float sum) {
    if (!within_result(i, j)) return;
    uint at = (result_rows[i] + (tile.w + j) * result.strides.w) / 4;
    result_data[at] = continued ? result_data[at] + sum : sum;
}
