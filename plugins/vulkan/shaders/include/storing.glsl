// Writes to a table's `Row` of any type that a cache may have.
#include "types.glsl"

const uint BLOCK = 32;

// Element `n` of a plain type, from the bits of an f32 or of an i32.
void store_plain(uint type, Row row, uint n, uint bits) {
    if (is_16_bit(type)) {
        put_short(row, byte_at(row, n), to_16_bit(type, bits));
    } else {
        put_word(row, byte_at(row, n), bits);
    }
}

// Block `n` of Q8_0 or Q4_0.
void store_block(uint type, Row row, uint n, float values[BLOCK]) {
    const float SMALLEST_SCALE = 1e-30; // Below it the f16 scale is zero, and any codes do.
    float extreme = 0;
    UNROLL for (uint i = 0; i < BLOCK; i++) {
        if (abs(values[i]) > abs(extreme)) extreme = values[i];
    }
    float d = type == OD_q8_0 ? abs(extreme) / 127 : extreme / -8;
    float inverse = abs(d) > SMALLEST_SCALE ? 1 / d : 0;
    int codes[BLOCK];
    UNROLL for (uint i = 0; i < BLOCK; i++) codes[i] = int(roundEven(values[i] * inverse));

    uint at = byte_at(row, n);
    put_short(row, at, to_f16(floatBitsToUint(d)));
    UNROLL for (uint i = 0; i < BLOCK / 2; i += 2) {
        ivec4 four = ivec4(codes[i], codes[i + 1], codes[i + 16], codes[i + 17]);
        if (type == OD_q8_0) {
            put_short(row, at + 2 + i, four.x & 0xFF | four.y << 8);
            put_short(row, at + 18 + i, four.z & 0xFF | four.w << 8);
        } else {
            ivec4 nibbles = clamp(four + 8, 0, 15) << ivec4(0, 8, 4, 12);
            put_short(row, at + 2 + i, nibbles.x | nibbles.y | nibbles.z | nibbles.w);
        }
    }
}
