// Rows of any type, to and from floats. An i32 travels as its bits.

#include "blocks.h"

DEVICE bool is_32_bit(i32 type) { return type == OD_f32 || type == OD_i32; }

DEVICE float widened(i32 type, u32 bits) {
    return type == OD_f16 ? half_to_float(bits) : bits_float(bits << 16);
}

DEVICE u32 narrowed(i32 type, float x) {
    if (type == OD_f16) return float_to_half(x);
    const u32 bits = float_bits(x), quiet_nan = 0x7fc0;
    return x != x ? quiet_nan : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Loads one element of a row that has no blocks.
DEVICE float load_one(Row row, i64 at) {
    return is_32_bit(row.type) ? ELEMENT(float, row, at) : widened(row.type, ELEMENT(u16, row, at));
}

// The eight elements from `first`, a multiple of 8, of a row that has no blocks. Those from
// `width` on are zeros.
DEVICE void load8(Row row, i64 first, i64 width, float values[8]) {
    if (!row.wide || first + 8 > width) {
        // The values shift down after each load, since a run-time index would spill them.
        UNROLL for (i32 i = 0; i < 8; i++) values[i] = 0.0f;
        ROLLED for (i64 at = first; at < first + 8; at++) {
            UNROLL for (i32 i = 1; i < 8; i++) values[i - 1] = values[i];
            values[7] = at < width ? load_one(row, at) : 0.0f;
        }
    } else if (is_32_bit(row.type)) {
        u32 words[8];
        load_bytes(row.data + 4 * first, 16, words);
        load_bytes(row.data + 4 * first + 16, 16, words + 4);
        UNROLL for (i32 i = 0; i < 8; i++) values[i] = bits_float(words[i]);
    } else {
        u32 words[4];
        load_bytes(row.data + 2 * first, 16, words);
        UNROLL for (i32 i = 0; i < 8; i++) {
            values[i] = widened(row.type, words[i / 2] >> 16 * (i % 2) & 0xffff);
        }
    }
}

DEVICE void store8(Row row, i64 first, i64 width, const float values[8]) {
    if (is_32_bit(row.type)) {
        store4(row, first, width, values);
        store4(row, first + 4, width, values + 4);
        return;
    }
    u32 bits[8];
    UNROLL for (i32 i = 0; i < 8; i++) bits[i] = narrowed(row.type, values[i]);
    if (row.wide && first + 8 <= width) {
        uint4 all;
        all.x = bits[0] | bits[1] << 16, all.y = bits[2] | bits[3] << 16;
        all.z = bits[4] | bits[5] << 16, all.w = bits[6] | bits[7] << 16;
        AT(uint4, row.data + 2 * first) = all;
    } else {
        UNROLL for (i32 i = 0; i < 8; i++) {
            if (first + i < width) ELEMENT(u16, row, first + i) = bits[i];
        }
    }
}

DEVICE void load_plain(Row row, i64 first, i64 width, float values[PIECE]) {
    load8(row, first, width, values);
    load8(row, first + 8, width, values + 8);
}

DEVICE void store_plain(Row row, i64 first, i64 width, const float values[PIECE]) {
    store8(row, first, width, values);
    store8(row, first + 8, width, values + 8);
}

DEVICE void dequantize(Piece piece, float values[PIECE]) {
    UNROLL for (i32 i = 0; i < PIECE; i++) {
        values[i] = piece.scale * (i8)(piece.quants[i / 4] >> 8 * (i % 4)) + piece.bias;
    }
}

// The piece that starts at `first`, which is below the whole `width`, of a row of any type. A type
// with a grid needs a variant of its own, which reads only that ROW_TYPE.
DEVICE void load_piece(Row row, i64 first, i64 width, float values[PIECE]) {
#ifdef ROW_TYPE
    row.type = ROW_TYPE;
#endif
    if (OD_IS_PLAIN(row.type))
        load_plain(row, first, width, values);
    else
        dequantize(unpack_row(row.type, row.data, width, is_packed(row), first / PIECE), values);
}
