// The routines of `blocks.h` for IQ1, IQ2 and IQ3, whose values are entries of a grid.
//
// A grid is slow to compile, so a variant has one only if READS_<type> is defined. `source.py` does
// that for each type that the variant names.

#include "opdock_grids.h"

// The levels of the four low codes of `bits` bits, a byte each.
#define GRID_LEVEL(level, codes, bits, at) (u32) level((codes) >> bits * at & (1 << bits) - 1)
#define GRID_WORD(level, codes, bits)                                                              \
    (GRID_LEVEL(level, codes, bits, 0) | GRID_LEVEL(level, codes, bits, 1) << 8 |                  \
     GRID_LEVEL(level, codes, bits, 2) << 16 | GRID_LEVEL(level, codes, bits, 3) << 24)
#define IQ2_ENTRY(codes)                                                                           \
    GRID_WORD(OD_iq2_LEVEL, codes, 2) | (u64)GRID_WORD(OD_iq2_LEVEL, codes >> 8, 2) << 32,
#define IQ3_XXS_ENTRY(codes) GRID_WORD(OD_iq3_xxs_LEVEL, codes, 4),
#define IQ3_S_ENTRY(codes) GRID_WORD(OD_iq3_s_LEVEL, codes, 4),
// In bytes IQ1's grid would fill a 16 KiB cache, so it has a nibble for each code, which is the
// level plus 1. The first four codes are the low nibbles.
#define IQ1_ENTRY(codes) GRID_WORD(+, codes, 2) | GRID_WORD(+, codes >> 8, 2) << 4,

// A piece's own nibble of 16, and its own two bytes of 32. Neighbouring pieces share the loads.
DEVICE u32 own_nibble(Address run, u32 at) {
    return AT(u16, run + 2 * (at / 4)) >> 4 * (at % 4) & 15;
}
DEVICE u32 own_short(Address run, i32 alignment, u32 at) {
    if (alignment < 4) return AT(u16, run + 2 * at);
    return AT(u32, run + 4 * (at / 2)) >> 16 * (at % 2) & 0xffff;
}

// Each of these types scales by an odd multiple of its factor.
DEVICE Piece odd_scaled(Piece piece, float factor, u32 scale) {
    return scaled(piece, factor * (2 * scale + 1), 0.0f);
}

// Negates each quant whose byte of `signs` is 1. No level is 0, so no carry crosses a byte.
DEVICE Piece negated(Piece piece, Piece signs) {
    UNROLL for (i32 i = 0; i < 4; i++) {
        piece.quants[i] = (piece.quants[i] ^ signs.quants[i] * 255) + signs.quants[i];
    }
    return piece;
}

// The signs of two runs of eight, from seven bits for each. An even number in a run are negative.
DEVICE Piece even_signs(u32 first, u32 second) {
    Piece signs = spread_bits((first & 127) | (second & 127) << 8);
    UNROLL for (i32 i = 0; i < 4; i += 2) {
        // The multiplication sums the seven in its top byte, which is where the eighth belongs.
        signs.quants[i + 1] |= (signs.quants[i] + signs.quants[i + 1]) * EACH_BYTE & 1u << 24;
    }
    return signs;
}

// A word holds seven signs for each eight of 32 values, below their scale.
DEVICE Piece signed_and_scaled(Piece piece, u32 word, u32 at, float factor) {
    const u32 signs = word >> 14 * (at % 2);
    return odd_scaled(negated(piece, even_signs(signs, signs >> 7)), factor, word >> 28);
}

DEVICE Piece two_entries(u64 first, u64 second) {
    const Piece piece = {
        {(u32)first, (u32)(first >> 32), (u32)second, (u32)(second >> 32)}, 0.0f, 0.0f};
    return piece;
}

#if defined(READS_iq1_s) || defined(READS_iq1_m)
LOOKUP_TABLE u32 IQ1_GRID[] = {OD_iq1_GRID(IQ1_ENTRY)};

// Eight values, in eighths. Each is a level of the grid plus an eighth, or minus one if `lowered`.
DEVICE u64 iq1_eighths(u32 index, bool lowered) {
    const u32 entry = IQ1_GRID[index], codes = 3 * EACH_BYTE, tops = 128 * EACH_BYTE;
    const u32 least = lowered ? (128 - 9) * EACH_BYTE : (128 - 7) * EACH_BYTE;
    const u32 first = (entry & codes) * 8 + least, last = (entry >> 4 & codes) * 8 + least;
    return (first ^ tops) | (u64)(last ^ tops) << 32;
}

// f16 factor, 32 low bytes of indices, then 16 bits for each 32 values: three high bits of each of
// four indices, three of scale, and one that lowers
DEVICE Piece unpack_iq1_s(Parts block, u32 at) {
    const u32 low = own_short(block.body, block.alignment, at);
    const u32 bits = own_short(block.body + 32, block.alignment, at / 2);
    const u32 high = bits >> 6 * (at % 2);
    const Piece piece = two_entries(iq1_eighths((low & 255) | (high & 7) << 8, bits >> 15),
                                    iq1_eighths(low >> 8 | (high >> 3 & 7) << 8, bits >> 15));
    return odd_scaled(piece, half_at(block.rest) / 8, bits >> 12 & 7);
}

// 32 low bytes of indices, a nibble for each of three high bits and one that lowers, then four
// times 16 bits: four scales of three bits, and a quarter of the f16 factor
DEVICE Piece unpack_iq1_m(Address block, u32 at) {
    const u32 low = own_short(block, 4, at);
    const u32 high = AT(u32, block + 32 + 4 * (at / 4)) >> 8 * (at % 4);
    const u32 a = AT(u32, block + 48), b = AT(u32, block + 52);
    const u32 factor = (a >> 12 & 15) | a >> 28 << 4 | (b >> 12 & 15) << 8 | b >> 28 << 12;
    const u32 scale = (at < 8 ? a : b) >> (16 * (at / 4 % 2) + 3 * (at % 4)) & 7;
    const Piece piece = two_entries(iq1_eighths((low & 255) | (high & 7) << 8, high & 8),
                                    iq1_eighths(low >> 8 | (high >> 4 & 7) << 8, high & 128));
    return odd_scaled(piece, half_to_float(factor) / 8, scale);
}
#endif

#ifdef READS_iq2_xxs
LOOKUP_TABLE u64 IQ2_XXS_GRID[] = {OD_iq2_xxs_GRID(IQ2_ENTRY)};

// f16 factor, then for each 32 values four indices and a word of signs and scale
DEVICE Piece unpack_iq2_xxs(Parts block, u32 at) {
    const u64 run = two_words_at(block.body + 8 * (at / 2), block.alignment);
    const u32 indices = (u32)run >> 16 * (at % 2) & 0xffff;
    const Piece piece = two_entries(IQ2_XXS_GRID[indices & 255], IQ2_XXS_GRID[indices >> 8]);
    return signed_and_scaled(piece, run >> 32, at, half_at(block.rest) / 8);
}
#endif

#ifdef READS_iq2_xs
LOOKUP_TABLE u64 IQ2_XS_GRID[] = {OD_iq2_xs_GRID(IQ2_ENTRY)};

// f16 factor, 32 times a 9-bit index below seven signs, 16 nibbles of scales
DEVICE Piece unpack_iq2_xs(Address block, u32 at) {
    const u32 first = AT(u16, block + 2 + 4 * at), second = AT(u16, block + 4 + 4 * at);
    const Piece piece = two_entries(IQ2_XS_GRID[first & 511], IQ2_XS_GRID[second & 511]);
    return odd_scaled(negated(piece, even_signs(first >> 9, second >> 9)), half_at(block) / 8,
                      own_nibble(block + 66, at));
}
#endif

#ifdef READS_iq2_s
LOOKUP_TABLE u64 IQ2_S_GRID[] = {OD_iq2_s_GRID(IQ2_ENTRY)};

// f16 factor, 32 low bytes of indices, 32 bytes of signs, 8 of the indices' two high bits, 16
// nibbles of scales
DEVICE Piece unpack_iq2_s(Parts block, u32 at) {
    const u32 low = own_short(block.body, block.alignment, at);
    const u32 high = own_nibble(block.body + 64, at);
    const Piece piece = two_entries(IQ2_S_GRID[(low & 255) | (high & 3) << 8],
                                    IQ2_S_GRID[low >> 8 | high >> 2 << 8]);
    const Piece signs = spread_bits(own_short(block.body + 32, block.alignment, at));
    return odd_scaled(negated(piece, signs), half_at(block.rest) / 8,
                      own_nibble(block.body + 72, at));
}
#endif

#ifdef READS_iq3_xxs
LOOKUP_TABLE u32 IQ3_XXS_GRID[] = {OD_iq3_xxs_GRID(IQ3_XXS_ENTRY)};

// f16 factor, 64 indices, 8 words of signs and scale
DEVICE Piece unpack_iq3_xxs(Parts block, u32 at) {
    const u32 indices = word_at(block.body + 4 * at, block.alignment);
    const u32 word = word_at(block.body + 64 + 4 * (at / 2), block.alignment);
    Piece piece = {{0}, 0.0f, 0.0f};
    UNROLL for (i32 i = 0; i < 4; i++) piece.quants[i] = IQ3_XXS_GRID[indices >> 8 * i & 255];
    return signed_and_scaled(piece, word, at, half_at(block.rest) / 4);
}
#endif

#ifdef READS_iq3_s
LOOKUP_TABLE u32 IQ3_S_GRID[] = {OD_iq3_s_GRID(IQ3_S_ENTRY)};

// f16 factor, 64 low bytes of indices, 8 bytes of their ninth bits, 32 of signs, 8 nibbles of
// scales
DEVICE Piece unpack_iq3_s(Address block, u32 at) {
    const u32 low = word_at(block + 2 + 4 * at, 2), high = own_nibble(block + 66, at);
    Piece piece = {{0}, 0.0f, 0.0f};
    UNROLL for (i32 i = 0; i < 4; i++) {
        piece.quants[i] = IQ3_S_GRID[(low >> 8 * i & 255) | (high >> i & 1) << 8];
    }
    const Piece signs = spread_bits(AT(u16, block + 74 + 2 * at));
    return odd_scaled(negated(piece, signs), half_at(block), own_nibble(block + 106, at / 2));
}
#endif
