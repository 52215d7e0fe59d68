// Eight neighbours in a row of a cache. Fetching only starts the loads and `expand` first needs
// them, so a thread can have many in flight while it computes.

#include "attention.h"
#include "types.h"

#define OCTET 8
// The format of a row of floats that 16-byte loads cannot read. Any other format is a type's id.
#define STRIDED (-1)

typedef struct {
    u32 words[OCTET];
} Octet;

DEVICE i32 format_of(Row row, i32 width) {
    return OD_IS_PLAIN(row.type) && !(row.wide && width % OCTET == 0) ? STRIDED : row.type;
}

// The octet from `first`, a multiple of 8. Past `width`, or NOWHERE, it is zeros.
DEVICE Octet fetch(i32 format, Row row, u32 first, u32 width) {
    Octet octet = {{0}};
    if (row.data == NOWHERE || first >= width) return octet;
    if (format == OD_f16 || format == OD_bf16) {
        load_bytes(row.data + 2 * first, 16, octet.words);
    } else if (format == OD_f32) {
        load_bytes(row.data + 4 * first, 16, octet.words);
        load_bytes(row.data + 4 * first + 16, 16, octet.words + 4);
    } else if (format == STRIDED) {
        float values[OCTET];
        row.wide = false;
        load8(row, first, width, values);
        UNROLL for (i32 i = 0; i < OCTET; i++) octet.words[i] = float_bits(values[i]);
    } else {
        // A block is an f16 scale and then its quants, so that only 2 bytes are aligned.
        const u32 bytes = format == OD_q8_0 ? OD_q8_0_BLOCK_BYTES : OD_q4_0_BLOCK_BYTES;
        const Address block = row.data + first / OD_q8_0_BLOCK * bytes;
        const Address quants = block + 2 + first % (format == OD_q8_0 ? 2 * PIECE : PIECE);
        UNROLL for (i32 i = 0; i < 4; i++) octet.words[i] = AT(u16, quants + 2 * i);
        octet.words[4] = AT(u16, block);
    }
    return octet;
}

DEVICE void expand(i32 format, Octet octet, u32 first, float values[OCTET]) {
    if (format == OD_f16) {
        UNROLL for (i32 i = 0; i < OCTET; i++) {
            values[i] = half_to_float(octet.words[i / 2] >> 16 * (i % 2) & 0xffff);
        }
    } else if (format == OD_bf16) {
        UNROLL for (i32 i = 0; i < OCTET; i++) {
            values[i] = widened(OD_bf16, octet.words[i / 2] >> 16 * (i % 2));
        }
    } else if (format == OD_q8_0) {
        const float scale = half_to_float(octet.words[4]);
        UNROLL for (i32 i = 0; i < OCTET; i++) {
            values[i] = scale * (i8)(octet.words[i / 2] >> 8 * (i % 2));
        }
    } else if (format == OD_q4_0) {
        const float scale = half_to_float(octet.words[4]);
        const u32 nibble = first / PIECE % 2 * 4;
        UNROLL for (i32 i = 0; i < OCTET; i++) {
            values[i] = scale * ((i32)(octet.words[i / 2] >> (8 * (i % 2) + nibble) & 15) - 8);
        }
    } else {
        UNROLL for (i32 i = 0; i < OCTET; i++) values[i] = bits_float(octet.words[i]);
    }
}
