// table[ids[i]] = rows[i], rounded or quantized
#version 460
#include "kernel.glsl"

#include "table.glsl"

CONSTANT(1) uint TYPE = 0;

ARGUMENTS {
    Table table;
    Tensor ids, rows;
    uvec4 shape; // [1, ids, heads, elements or blocks]
};
INPUT(1, int, ids);
INPUT(2, uint, rows);

#include "each.glsl"
#include "storing.glsl"

void each(uvec4 index) {
    int id = AT(ids, index.y);
    if (!holds(table, id)) return;
    Row row = table_row(table, id, index.z);
    if (!is_block(TYPE)) {
        store_plain(TYPE, row, index.w, AT(rows, index));
        return;
    }
    float values[BLOCK];
    UNROLL for (uint i = 0; i < BLOCK; i++) {
        values[i] = uintBitsToFloat(AT(rows, uvec4(index.xyz, index.w * BLOCK + i)));
    }
    store_block(TYPE, row, index.w, values);
}
