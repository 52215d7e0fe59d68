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
#include "types.glsl"

const uint BLOCK = 32;
const float SMALLEST_SCALE = 1e-30; // Below it the f16 scale is zero, and any codes do.

void quantize(Row row, uvec4 index) {
    float values[BLOCK], extreme = 0;
    UNROLL for (uint i = 0; i < BLOCK; i++) {
        values[i] = uintBitsToFloat(AT(rows, uvec4(index.xyz, index.w * BLOCK + i)));
        if (abs(values[i]) > abs(extreme)) extreme = values[i];
    }
    float d = TYPE == OD_q8_0 ? abs(extreme) / 127 : extreme / -8;
    float inverse = abs(d) > SMALLEST_SCALE ? 1 / d : 0;

    uint bytes[BLOCK], at = byte_at(row, index.w);
    UNROLL for (uint i = 0; i < BLOCK; i++) {
        int code = int(roundEven(values[i] * inverse));
        if (TYPE == OD_q8_0) {
            bytes[i] = code & 0xFF;
        } else {
            uint nibble = clamp(code + 8, 0, 15);
            bytes[i % 16] = i < 16 ? nibble : bytes[i % 16] | nibble << 4;
        }
    }
    put_short(row, at, to_f16(floatBitsToUint(d)));
    UNROLL for (uint i = 0; i < (TYPE == OD_q8_0 ? BLOCK : BLOCK / 2); i += 2) {
        put_short(row, at + 2 + i, bytes[i] | bytes[i + 1] << 8);
    }
}

void each(uvec4 index) {
    int id = AT(ids, index.y);
    if (!holds(table, id)) return;
    Row row = table_row(table, id, index.z);
    if (is_block(TYPE)) {
        quantize(row, index);
    } else if (is_16_bit(TYPE)) {
        put_short(row, byte_at(row, index.w), to_16_bit(TYPE, AT(rows, index)));
    } else {
        put_word(row, byte_at(row, index.w), AT(rows, index));
    }
}
