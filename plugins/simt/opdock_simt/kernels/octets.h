// Eight neighbours in a row of a cache. Fetching only starts the loads and `expand` first needs
// them, so a thread can have many in flight while it computes. A row of floats must be dense,
// aligned and whole octets.

#include "attention.h"
#include "types.h"

#define OCTET 8

typedef struct {
    u32 words[OCTET];
} Octet;

// The octet from `first`, a multiple of 8. Past `width`, or NOWHERE, it is zeros.
DEVICE Octet fetch(Row row, u32 first, u32 width) {
    Octet octet = {{0}};
    if (row.data == NOWHERE || first >= width) return octet;
    const i32 type = row.type;
    if (type == OD_f16 || type == OD_bf16) {
        load_bytes(row.data + 2 * first, 16, octet.words);
    } else if (type == OD_f32) {
        load_bytes(row.data + 4 * first, 16, octet.words);
        load_bytes(row.data + 4 * first + 16, 16, octet.words + 4);
    } else {
        // A block is an f16 scale and then its quants, so that only 2 bytes are aligned.
        const u32 bytes = type == OD_q8_0 ? OD_q8_0_BLOCK_BYTES : OD_q4_0_BLOCK_BYTES;
        const Address block = row.data + first / OD_q8_0_BLOCK * bytes;
        const Address quants = block + 2 + first % (type == OD_q8_0 ? 2 * PIECE : PIECE);
        UNROLL for (i32 i = 0; i < 4; i++) octet.words[i] = AT(u16, quants + 2 * i);
        octet.words[4] = AT(u16, block);
    }
    return octet;
}

DEVICE void expand(i32 type, Octet octet, u32 first, float values[OCTET]) {
    if (type == OD_f16) {
        UNROLL for (i32 i = 0; i < OCTET; i++) {
            values[i] = half_to_float(octet.words[i / 2] >> 16 * (i % 2) & 0xffff);
        }
    } else if (type == OD_bf16) {
        UNROLL for (i32 i = 0; i < OCTET; i++) {
            values[i] = widened(OD_bf16, octet.words[i / 2] >> 16 * (i % 2));
        }
    } else if (type == OD_q8_0) {
        const float scale = half_to_float(octet.words[4]);
        UNROLL for (i32 i = 0; i < OCTET; i++) {
            values[i] = scale * (i8)(octet.words[i / 2] >> 8 * (i % 2));
        }
    } else if (type == OD_q4_0) {
        const float scale = half_to_float(octet.words[4]);
        const u32 nibble = first / PIECE % 2 * 4;
        UNROLL for (i32 i = 0; i < OCTET; i++) {
            values[i] = scale * ((i32)(octet.words[i / 2] >> (8 * (i % 2) + nibble) & 15) - 8);
        }
    } else {
        UNROLL for (i32 i = 0; i < OCTET; i++) values[i] = bits_float(octet.words[i]);
    }
}
