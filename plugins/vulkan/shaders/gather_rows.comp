// result[i] = table[ids[i]], or zeros
#version 460
#include "kernel.glsl"

#include "table.glsl"

CONSTANT(1) uint TYPE = 0;

ARGUMENTS {
    Table table;
    Tensor ids, result;
    uvec4 shape; // [1, ids, heads, elements]
};
INPUT(1, int, ids);
OUTPUT(2, uint, result);

#include "each.glsl"
#include "formats.glsl"

void each(uvec4 index) {
    int id = AT(ids, index.y);
    AT(result, index) =
        holds(table, id) ? load_bits(TYPE, table_row(table, id, index.z), index.w) : 0;
}
