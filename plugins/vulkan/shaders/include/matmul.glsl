// What the kernels of `result = a @ weights.mT` share. A workgroup computes one tile of the result,
// of ROWS by COLUMNS. With EXPERTS, a row is a pair of a token and a slot, and the rows of a tile
// have one expert.
#ifdef EXPERTS
#include "table.glsl"
#endif

CONSTANT(1) uint TYPE = 0;
CONSTANT(2) bool WIDE = false;

ARGUMENTS {
#ifdef EXPERTS
    Table experts;
    Tensor ids;
    Tensor pairs; // From group_experts, for tiles of several rows.
#else
    Tensor source;
#endif
    Tensor a, result;
    uvec4 shape; // The result's shape.
    uint depth;
    bool continued; // `result` holds the sums of the earlier terms.
};
INPUT(2, float, a);
layout(binding = 2) readonly buffer AQuads { vec4 a_quads[]; };
OUTPUT(3, float, result);

uvec4 tile;       // Its batch, its number along the rows, and its first column.
uint tile_strips; // The number of strips along the depth.

// `find_tile` sets `tile` and `tile_strips`, and says whether there is anything to store.
// `find_row` says whether the tile has a row `i`, and gives the index of a real one in any case.
#ifdef EXPERTS
INPUT(4, int, ids);
INPUT(5, int, pairs);

#include "formats.glsl"

Row first_weights;
uint weights_stride;

bool find_row(uint i, out uvec3 index) {
    int pair = ROWS == 1 ? int(tile.z) : AT(pairs, uvec2(tile.z, i));
    index = uvec3(0, max(pair, 0) / shape.z, max(pair, 0) % shape.z);
    return pair >= 0;
}

bool find_tile(uint group) {
    uint across = ceil_div(shape.w, COLUMNS);
    tile = uvec4(0, 0, group / across, group % across * COLUMNS);
    uvec3 first;
    bool used = find_row(0, first);
    int expert = AT(ids, first.yz);
    tile_strips = 0;
    if (holds(experts, expert)) {
        tile_strips = ceil_div(depth, STRIP);
        first_weights = table_row(experts, expert, 0);
        weights_stride = table_row(experts, expert, 1).offset - first_weights.offset;
    }
    return used;
}

Row weights_of(uint j) {
    Row row = first_weights;
    row.offset += min(tile.w + j, shape.w - 1) * weights_stride;
    return row;
}
#else
#include "bound_rows.glsl"
#include "formats.glsl"

bool find_row(uint i, out uvec3 index) {
    index = uvec3(tile.xy, min(tile.z * ROWS + i, shape.z - 1));
    return tile.z * ROWS + i < shape.z;
}

// Tiles that read the same weights are neighbours, so that they share them in the cache.
bool find_tile(uint group) {
    uvec2 tiles = ceil_div(shape.zw, uvec2(ROWS, COLUMNS));
    tile = unravel(group, uvec4(shape.xy, tiles.yx)).xywz * uvec4(1, 1, 1, COLUMNS);
    tile_strips = ceil_div(depth, STRIP);
    return true;
}

Row weights_of(uint j) { return source_row(uvec3(tile.xy, min(tile.w + j, shape.w - 1))); }
#endif

// The byte at which row `i` of the tile starts in `a`.
uint activations_of(uint i) {
    uvec3 index;
    find_row(i, index);
    return byte_at(a, uvec4(index, 0));
}

mat4 load_activations(uint start, uint n) {
    mat4 values = mat4(0);
    if (WIDE) {
        UNROLL for (uint i = 0; i < 4; i++) values[i] = a_quads[start / 16 + 4 * n + i];
    } else {
        KEEP_LOOP for (uint at = n * STRIP; at < (n + 1) * STRIP; at++) {
            push(values, at < depth ? a_data[(start + at * a.strides.w) / 4] : 0);
        }
    }
    return values;
}

mat4 load_weights(Row row, uint n) { return load_strip(TYPE, WIDE, row, n, depth); }

bool within_result(uint i, uint j) {
    uvec3 row;
    return find_row(i, row) && tile.w + j < shape.w;
}

void store(uint i, uint j, float sum) {
    uvec3 row;
    if (!find_row(i, row) || tile.w + j >= shape.w) return;
    uvec4 index = uvec4(row, tile.w + j);
    AT(result, index) = continued ? AT(result, index) + sum : sum;
}
