// GGUF's block types. Each has one routine, which unpacks a piece of 16 values.
//
// Most blocks are a body, which is a multiple of 16 bytes, and a few more bytes of scales: the
// rest. A plain row is as in a file. A packed row has all its bodies first, so that they are
// aligned, and then their rests. `packing.py` makes such rows.

#include "opdock_types.h"
#include "views.h"

#define PIECE 16
#define EACH_BYTE 0x01010101u

// A value is `scale * quant + bias`. The quants are signed bytes.
typedef struct {
    u32 quants[4];
    float scale, bias;
} Piece;

typedef struct {
    Address body, rest;
    i32 alignment; // That of the body.
    u32 skip;      // As `unpack_uncentred` was given it.
} Parts;

// What a type adds to its quants, so that it can store them unsigned.
DEVICE u32 zero_point(i32 type) {
    if (type == OD_tq1_0 || type == OD_tq2_0) return 1;
    return type == OD_q3_k   ? 4
           : type == OD_q4_0 ? 8
           : type == OD_q5_0 ? 16
           : type == OD_q6_k ? 32
                             : 0;
}

DEVICE bool has_bias(i32 type) {
    return type == OD_q4_1 || type == OD_q5_1 || type == OD_q2_k || type == OD_q4_k ||
           type == OD_q5_k;
}

// How many pieces in a row have one scale and bias.
DEVICE i32 pieces_per_scale(i32 type) {
    const bool each = type == OD_q2_k || type == OD_q3_k || type == OD_q6_k || type == OD_iq1_m ||
                      type == OD_iq2_xs || type == OD_iq2_s || type == OD_nvfp4;
    return each ? 1 : 2;
}

DEVICE float half_at(Address at) { return half_to_float(AT(u16, at)); }

// Four bytes at an even address.
DEVICE u32 word_at(Address at, i32 alignment) {
    return alignment >= 4 ? AT(u32, at) : AT(u16, at) | (u32)AT(u16, at + 2) << 16;
}

// Eight, likewise.
DEVICE u64 two_words_at(Address at, i32 alignment) {
    if (alignment >= 8) return AT(u64, at);
    return word_at(at, alignment) | (u64)word_at(at + 4, alignment) << 32;
}

// 16 bytes, by the widest loads that their alignment allows, and with no byte beside them.
DEVICE void load_bytes(Address at, i32 alignment, u32 words[4]) {
    if (alignment == 16) {
        const uint4 all = AT(uint4, at);
        words[0] = all.x, words[1] = all.y, words[2] = all.z, words[3] = all.w;
    } else if (alignment == 4) {
        UNROLL for (i32 i = 0; i < 4; i++) words[i] = AT(u32, at + 4 * i);
    } else if (alignment == 2) {
        // Wherever they start, they hold three aligned words and two halves.
        const u32 skew = (u32)(u64)at & 2;
        const u32 a = AT(u32, at + skew), b = AT(u32, at + skew + 4), c = AT(u32, at + skew + 8);
        const u32 odd = AT(u16, at + (skew ? 0 : 12)), last = AT(u16, at + 14);
        words[0] = skew ? odd | a << 16 : a;
        words[1] = skew ? a >> 16 | b << 16 : b;
        words[2] = skew ? b >> 16 | c << 16 : c;
        words[3] = (skew ? c >> 16 : odd) | last << 16;
    } else {
        UNROLL for (i32 i = 0; i < 4; i++) {
            const Address four = at + 4 * i;
            words[i] = four[0] | (u32)four[1] << 8 | (u32)four[2] << 16 | (u32)four[3] << 24;
        }
    }
}

// Quants from the `count` bits at `shift` of each of 16 bytes.
DEVICE Piece fields(Address at, i32 alignment, u32 shift, u32 count) {
    Piece piece = {{0}, 0.0f, 0.0f};
    load_bytes(at, alignment, piece.quants);
    UNROLL for (i32 i = 0; i < 4; i++) {
        piece.quants[i] = piece.quants[i] >> shift & ((1u << count) - 1) * EACH_BYTE;
    }
    return piece;
}

// Puts the quants of `high` above the low `count` bits of those of `piece`.
DEVICE Piece topped(Piece piece, Piece high, u32 count) {
    UNROLL for (i32 i = 0; i < 4; i++) piece.quants[i] |= high.quants[i] << count;
    return piece;
}

// Quants from the low 16 bits, one each.
DEVICE Piece spread_bits(u32 bits) {
    Piece piece = {{0}, 0.0f, 0.0f};
    UNROLL for (i32 i = 0; i < 4; i++) {
        piece.quants[i] = (bits >> 4 * i & 15) * 0x00204081u & EACH_BYTE;
    }
    return piece;
}

// Takes `zero` from each quant. No carry crosses a byte, since the sums stay below 256.
DEVICE Piece centred(Piece piece, u32 zero) {
    UNROLL for (i32 i = 0; i < 4; i++) {
        piece.quants[i] = (piece.quants[i] + (128 - zero) * EACH_BYTE) ^ 128 * EACH_BYTE;
    }
    return piece;
}

// Replaces each quant, from 0 to 15, by that byte of these four words.
DEVICE Piece looked_up(Piece piece, u32 w0, u32 w1, u32 w2, u32 w3) {
    UNROLL for (i32 i = 0; i < 4; i++) {
        const u32 places = piece.quants[i] & 7 * EACH_BYTE;
        const u32 upper = (piece.quants[i] >> 3 & EACH_BYTE) * 255;
        piece.quants[i] =
            (pick_bytes(w0, w1, places) & ~upper) | (pick_bytes(w2, w3, places) & upper);
    }
    return piece;
}

// -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
DEVICE Piece iq4_levels(Piece piece) {
    return looked_up(piece, 0xbfad9881u, 0xf6eaddcfu, 0x26190d01u, 0x71594535u);
}

// 0, 1, 2, 3, 4, 6, 8, 12 and their negatives, which are twice the values of E2M1
DEVICE Piece fp4_levels(Piece piece) {
    return looked_up(piece, 0x03020100u, 0x0c080604u, 0xfdfeff00u, 0xf4f8fafcu);
}

DEVICE Piece scaled(Piece piece, float scale, float bias) {
    piece.scale = scale, piece.bias = bias;
    return piece;
}

// A body of 16 bytes of nibbles, of which the low ones are the first piece.
DEVICE Piece nibbles(Parts block, u32 at) { return fields(block.body, block.alignment, 4 * at, 4); }

// The routines take a block and the number of a piece in it. They leave the zero point in the
// quants.

// f16 scale, 32 bytes
DEVICE Piece unpack_q8_0(Parts block, u32 at) {
    return scaled(fields(block.body + 16 * at, block.alignment, 0, 8), half_at(block.rest), 0.0f);
}

// f16 scale, 16 bytes of nibbles
DEVICE Piece unpack_q4_0(Parts block, u32 at) {
    return scaled(nibbles(block, at), half_at(block.rest), 0.0f);
}

// f16 scale, f16 bias, 16 bytes of nibbles
DEVICE Piece unpack_q4_1(Parts block, u32 at) {
    const u32 factors = AT(u32, block.rest);
    return scaled(nibbles(block, at), half_to_float(factors & 0xffff),
                  half_to_float(factors >> 16));
}

// f16 scale, 32 fifth bits, 16 bytes of nibbles
DEVICE Piece unpack_q5_0(Parts block, u32 at) {
    const Piece high = spread_bits(AT(u16, block.rest + 2 + 2 * at));
    return scaled(topped(nibbles(block, at), high, 4), half_at(block.rest), 0.0f);
}

// f16 scale, f16 bias, 32 fifth bits, 16 bytes of nibbles
DEVICE Piece unpack_q5_1(Parts block, u32 at) {
    return topped(unpack_q4_1(block, at), spread_bits(AT(u32, block.rest + 4) >> 16 * at), 4);
}

// `at & mask`, in a form where a compiler sees which pieces of one thread have the same.
DEVICE u32 masked(Parts block, u32 at, u32 mask) {
    return ((at ^ block.skip) & mask) + (block.skip & mask);
}

// Two runs of 32 bytes, `start` bytes into the body. Each holds 128 values, 32 in each pair of
// bits.
DEVICE Piece bit_pairs(Parts block, u32 start, u32 at) {
    const u32 offset = 4 * masked(block, at, 8) + 16 * masked(block, at, 1);
    return fields(block.body + start + offset, block.alignment, masked(block, at, 6), 2);
}

// 32 bytes that hold 256 values, 32 in each bit.
DEVICE Piece single_bits(Parts block, u32 start, u32 at) {
    return fields(block.body + start + 16 * masked(block, at, 1), block.alignment, at / 2, 1);
}

// One of 16 bytes. If they are aligned, neighbours share a load.
DEVICE u8 one_byte(Parts block, u32 start, u32 at) {
    const Address run = block.body + start;
    if (block.alignment < 16) return run[at];
    const u64 eight = AT(u64, run + masked(block, at, 8));
    return (u32)(masked(block, at, 4) ? eight >> 32 : eight) >> 8 * masked(block, at, 3);
}

// 16 bytes of a 4-bit scale and minimum, 64 of bit pairs, f16 factors of the scales and minima
DEVICE Piece unpack_q2_k(Parts block, u32 at) {
    const u32 both = one_byte(block, 0, at), factors = AT(u32, block.rest);
    return scaled(bit_pairs(block, 16, at), half_to_float(factors & 0xffff) * (both & 15),
                  -half_to_float(factors >> 16) * (both >> 4));
}

// 32 bytes of third bits, 64 of bit pairs, 8 of the scales' nibbles, 4 of their top bits, f16
// factor
DEVICE Piece unpack_q3_k(Parts block, u32 at) {
    const Piece piece = topped(bit_pairs(block, 32, at), single_bits(block, 0, at), 2);
    const i32 low = block.rest[at % 8] >> 4 * (at / 8) & 15;
    const i32 high = block.rest[8 + at % 4] >> 2 * (at / 4) & 3;
    return scaled(piece, half_at(block.rest + 12) * ((low | high << 4) - 32), 0.0f);
}

// The 16 bytes that start a Q4_K or Q5_K block: f16 factors, then eight 6-bit scales and minima.
// The first four of each fill a word's low bits. The rest have their nibbles in the last word.
DEVICE Piece k_scaled(Piece piece, Parts block, u32 at) {
    const uint4 head = AT(uint4, block.body);
    // Four of each are decoded at once, and by masks, where a choice might become a branch.
    const u32 first = masked(block, at, 8) / 8 - 1, low = 15 * EACH_BYTE, high = 48 * EACH_BYTE;
    const u32 down = masked(block, at, 8) / 4, shift = 4 * masked(block, at, 6);
    const u32 scales = (((head.y & first) | (head.w & ~first)) & low) | (head.y >> down & high);
    const u32 minima =
        (((head.z & first) | (head.w >> 4 & ~first)) & low) | (head.z >> down & high);
    return scaled(piece, half_to_float(head.x & 0xffff) * (scales >> shift & 255),
                  -half_to_float(head.x >> 16) * (minima >> shift & 255));
}

// Four runs of 32 bytes. Each holds 64 values, 32 in each nibble.
DEVICE Piece k_nibbles(Parts block, u32 start, u32 at) {
    const u32 offset = 8 * masked(block, at, 12) + 16 * masked(block, at, 1);
    return fields(block.body + start + offset, 16, 2 * masked(block, at, 2), 4);
}

// 16 bytes of scales, 128 of nibbles
DEVICE Piece unpack_q4_k(Parts block, u32 at) {
    return k_scaled(k_nibbles(block, 16, at), block, at);
}

// 16 bytes of scales, 32 of fifth bits, 128 of nibbles
DEVICE Piece unpack_q5_k(Parts block, u32 at) {
    const Piece piece = topped(k_nibbles(block, 48, at), single_bits(block, 16, at), 4);
    return k_scaled(piece, block, at);
}

// Two runs of 64 bytes of nibbles, 64 bytes of top bit pairs, 16 signed scales, f16 factor
DEVICE Piece unpack_q6_k(Parts block, u32 at) {
    const u32 offset = 8 * masked(block, at, 8) + 16 * masked(block, at, 3);
    const Piece low = fields(block.body + offset, block.alignment, masked(block, at, 4), 4);
    const Piece piece = topped(low, bit_pairs(block, 128, at), 4);
    return scaled(piece, half_at(block.rest) * (i8)one_byte(block, 192, at), 0.0f);
}

// f16 scale, 16 bytes of nibbles
DEVICE Piece unpack_iq4_nl(Parts block, u32 at) { return iq4_levels(unpack_q4_0(block, at)); }

// f16 factor, 2 bytes of the eight scales' top bits, 4 of their nibbles, 8 runs of 16 of nibbles
DEVICE Piece unpack_iq4_xs(Parts block, u32 at) {
    const u32 run = at / 2, head = AT(u32, block.rest);
    const i32 scale = (AT(u32, block.rest + 4) >> 4 * run & 15) | (head >> (16 + 2 * run) & 3) << 4;
    const Piece piece = iq4_levels(fields(block.body + 16 * run, block.alignment, 4 * (at % 2), 4));
    return scaled(piece, half_to_float(head & 0xffff) * (scale - 32), 0.0f);
}

// An exponent biased by 128, 16 bytes of nibbles
DEVICE Piece unpack_mxfp4(Parts block, u32 at) {
    const u32 exponent = block.rest[0];
    const float scale = bits_float(exponent < 2 ? 1u << (21 + exponent) : (exponent - 1) << 23);
    return scaled(fp4_levels(nibbles(block, at)), scale, 0.0f);
}

// Four scales in unsigned E4M3, whose NaN counts as 0, and four runs of 8 bytes of nibbles
DEVICE Piece unpack_nvfp4(Parts block, u32 at) {
    const u64 run = two_words_at(block.body + 8 * at, block.alignment);
    const u32 a = run, b = run >> 32, low = 15 * EACH_BYTE, scale = block.rest[at];
    const Piece piece = {{a & low, b & low, a >> 4 & low, b >> 4 & low}, 0.0f, 0.0f};
    // As the bits of an f16 the scale is 256 times too small, and the levels are twice too large.
    const u32 bits = scale == 127 ? 0 : (scale & 127) << 7;
    return scaled(fp4_levels(piece), half_to_float(bits) * 128, 0.0f);
}

#include "codebooks.h"
#include "ternary.h"

#define UNPACK(name)                                                                               \
    case OD_##name:                                                                                \
        return unpack_##name(row + index / (OD_##name##_BLOCK / PIECE) * OD_##name##_BLOCK_BYTES,  \
                             (u32)index % (OD_##name##_BLOCK / PIECE) | skip)

// Where a plain block has its rest.
enum { FRONT, BACK };

DEVICE Parts find_parts(Address row, i64 blocks, bool packed, u64 index, u32 bytes, i32 side,
                        u32 skip) {
    const u32 rest = bytes % 16, body = bytes - rest;
    const Address plain = row + index * bytes;
    Parts parts;
    parts.body = packed ? row + index * body : plain + (side == FRONT ? rest : 0);
    parts.rest = packed ? row + blocks * body + index * rest : plain + (side == FRONT ? 0 : body);
    parts.alignment = packed || !rest ? 16 : bytes % 4 == 0 ? 4 : bytes % 2 == 0 ? 2 : 1;
    parts.skip = skip;
    return parts;
}

#define UNPACK_PARTS(name, side)                                                                   \
    case OD_##name:                                                                                \
        return unpack_##name(find_parts(row, (u64)width / OD_##name##_BLOCK, packed,               \
                                        index / (OD_##name##_BLOCK / PIECE),                       \
                                        OD_##name##_BLOCK_BYTES, side, skip),                      \
                             (u32)index % (OD_##name##_BLOCK / PIECE) | skip)

// The piece at `index | skip` of a row of `width` values, with the zero point still in its quants.
// `skip` stays within a block. As a constant, it lets a compiler see which loads pieces share.
//
// The planner accepts just the types that are listed here, and packs those in parts that have
// a rest.
DEVICE Piece unpack_uncentred(i32 type, Address row, i64 width, bool packed, u64 index, u32 skip) {
    switch (type) {
        UNPACK_PARTS(q8_0, FRONT);
        UNPACK_PARTS(q4_0, FRONT);
        UNPACK_PARTS(q4_1, FRONT);
        UNPACK_PARTS(q5_0, FRONT);
        UNPACK_PARTS(q5_1, FRONT);
        UNPACK_PARTS(q2_k, BACK);
        UNPACK_PARTS(q3_k, BACK);
        UNPACK_PARTS(q4_k, BACK);
        UNPACK_PARTS(q5_k, BACK);
        UNPACK_PARTS(q6_k, BACK);
        UNPACK_PARTS(iq4_nl, FRONT);
        UNPACK_PARTS(iq4_xs, FRONT);
        UNPACK_PARTS(tq1_0, BACK);
        UNPACK_PARTS(tq2_0, BACK);
        UNPACK_PARTS(nvfp4, FRONT);
#ifdef READS_iq1_s
        UNPACK_PARTS(iq1_s, FRONT);
#endif
#ifdef READS_iq1_m
        UNPACK(iq1_m);
#endif
#ifdef READS_iq2_xxs
        UNPACK_PARTS(iq2_xxs, FRONT);
#endif
#ifdef READS_iq2_xs
        UNPACK(iq2_xs);
#endif
#ifdef READS_iq2_s
        UNPACK_PARTS(iq2_s, FRONT);
#endif
#ifdef READS_iq3_xxs
        UNPACK_PARTS(iq3_xxs, FRONT);
#endif
#ifdef READS_iq3_s
        UNPACK(iq3_s);
#endif
    default: UNPACK_PARTS(mxfp4, FRONT);
    }
}

// The piece at `index` of a row of `width` values. Where `packed` is a constant true, every load of
// quants is of 16 bytes.
DEVICE Piece unpack_row(i32 type, Address row, i64 width, bool packed, u64 index) {
    const Piece piece = unpack_uncentred(type, row, width, packed, index, 0);
    return zero_point(type) ? centred(piece, zero_point(type)) : piece;
}

// The same for a plain row, such as one of a cache.
DEVICE Piece unpack(i32 type, Address row, u64 index) {
    return unpack_row(type, row, 0, false, index);
}

// The step of a packed row is from body to body.
DEVICE bool is_packed(Row row) { return row.step % 16 == 0; }
