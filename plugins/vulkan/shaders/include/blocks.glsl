// GGUF's block types, read in place, 16 elements at a time. In each of them such a strip has one
// scale, and its codes come from 16 bytes in a row. A block lies at a multiple of the largest power
// of two, up to 16, that divides its size.
const uint STRIP = 16;
const uint EACH_BYTE = 0x01010101u, TOP_BITS = 0x80808080u;

// Element i is `scale * code + offset`, where its code is signed byte i.
struct Strip {
    uvec4 codes;
    float scale, offset;
};

// Field `n` of a word, or of each byte, where fields have `bits` bits.
uint field(uint word, uint n, const uint bits) { return (word >> n * bits) & ((1u << bits) - 1); }
uvec4 fields(uvec4 bytes, uint n, const uint bits) {
    return (bytes >> n * bits) & (((1u << bits) - 1) * EACH_BYTE);
}

uint byte_from(Row row, uint byte) { return field(word_at(row, byte), byte % 4, 8); }
uint short_from(Row row, uint byte) { return field(word_at(row, byte), byte / 2 % 2, 16); }
float f16_from(Row row, uint byte) { return from_f16(short_from(row, byte)); }

uvec4 quad_from(Row row, uint byte) {
    uvec4 words = uvec4(word_at(row, byte), word_at(row, byte + 4), word_at(row, byte + 8),
                        word_at(row, byte + 12));
    uvec4 next = uvec4(words.yzw, word_at(row, byte + 14));
    // A branch here would make each load wait for the last.
    return mix(words >> 16 | next << 16, words, bvec4(byte % 4 == 0));
}

// As `quad_from`, for a byte that may be odd.
uvec4 quad_from_any(Row row, uint byte) {
    uvec4 words = uvec4(word_at(row, byte), word_at(row, byte + 4), word_at(row, byte + 8),
                        word_at(row, byte + 12));
    uvec4 next = uvec4(words.yzw, word_at(row, byte + 15));
    uint shift = 8 * (byte % 4);
    return words >> shift | next << 8 << 24 - shift; // One shift by 32 would be undefined.
}

// Subtracts `zero` from each byte. The top bits stop the borrows.
uvec4 centred(uvec4 codes, const uint zero) {
    return ((codes | TOP_BITS) - zero * EACH_BYTE) ^ TOP_BITS;
}

// Bit i of `bits` becomes the fifth bit of byte i.
uvec4 fifth_bits(uint bits) {
    const uint SPREAD = 1 | 1 << 7 | 1 << 14 | 1 << 21;
    uvec4 nibbles = (uvec4(bits) >> uvec4(0, 4, 8, 12)) & 0xF;
    return ((nibbles * SPREAD) & EACH_BYTE) << 4;
}

const int IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                            1,    13,   25,  38,  53,  69,  89,  113};
const int DOUBLED_FP4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// Each code picks a level. Its bits choose the way down a binary tree, for all 16 codes at once.
uvec4 levels(const int LEVELS[16], uvec4 codes) {
    uvec4 tree[32];
    UNROLL for (uint i = 0; i < 16; i++) tree[16 + i] = uvec4(uint(LEVELS[i] & 0xFF) * EACH_BYTE);
    UNROLL for (uint node = 15; node > 0; node--) {
        uvec4 right = fields(codes, 3 - findMSB(node), 1) * 0xFF;
        tree[node] = (tree[2 * node] & ~right) | (tree[2 * node + 1] & right);
    }
    return tree[1];
}

// Each of these gives strip `s` of the block at byte `at`. Its comment lists the block's bytes.

// d: 2, codes: 32
Strip unpack_q8_0(Row row, uint at, uint s) {
    return Strip(quad_from(row, at + 2 + 16 * s), f16_from(row, at), 0);
}

// d: 2, codes: 16
Strip unpack_q4_0(Row row, uint at, uint s) {
    return Strip(centred(fields(quad_from(row, at + 2), s, 4), 8), f16_from(row, at), 0);
}

Strip unpack_iq4_nl(Row row, uint at, uint s) {
    return Strip(levels(IQ4_LEVELS, fields(quad_from(row, at + 2), s, 4)), f16_from(row, at), 0);
}

// exponent: 1, codes: 16. The scale is 2^(exponent - 128), of which the least two are subnormal.
Strip unpack_mxfp4(Row row, uint at, uint s) {
    uint exponent = byte_from(row, at);
    float scale = uintBitsToFloat(exponent < 2 ? 1u << 21 + exponent : exponent - 1 << 23);
    return Strip(levels(DOUBLED_FP4, fields(quad_from_any(row, at + 1), s, 4)), scale, 0);
}

// scales: 4, codes: 32. A scale is unsigned E4M3, whose NaN counts as 0. As the bits of an f16 it
// is 256 times too small, and the levels are twice too large.
Strip unpack_nvfp4(Row row, uint at, uint s) {
    uint scale = field(word_at(row, at), s, 8);
    uvec2 words = uvec2(word_at(row, at + 4 + 8 * s), word_at(row, at + 8 + 8 * s));
    return Strip(levels(DOUBLED_FP4, fields(uvec4(words, words >> 4), 0, 4)),
                 from_f16(scale == 0x7F ? 0 : (scale & 0x7F) << 7) * 128, 0);
}

// d: 2, m: 2, codes: 16
Strip unpack_q4_1(Row row, uint at, uint s) {
    return Strip(fields(quad_from(row, at + 4), s, 4), f16_from(row, at), f16_from(row, at + 2));
}

// high bits: 4, low bits: 16
uvec4 five_bit_codes(Row row, uint at, uint s) {
    return fields(quad_from(row, at + 4), s, 4) | fifth_bits(short_from(row, at + 2 * s));
}

// d: 2, codes: 20
Strip unpack_q5_0(Row row, uint at, uint s) {
    return Strip(centred(five_bit_codes(row, at + 2, s), 16), f16_from(row, at), 0);
}

// d: 2, m: 2, codes: 20
Strip unpack_q5_1(Row row, uint at, uint s) {
    return Strip(five_bit_codes(row, at + 4, s), f16_from(row, at), f16_from(row, at + 2));
}

// 64 bytes: each 32 of them hold 128 codes.
uvec4 two_bit_codes(Row row, uint at, uint s) {
    return fields(quad_from(row, at + s / 8 * 32 + s % 2 * 16), s / 2 % 4, 2);
}

// scales and mins: 16, codes: 64, d: 2, -m: 2
Strip unpack_q2_k(Row row, uint at, uint s) {
    uint both = byte_from(row, at + s);
    return Strip(two_bit_codes(row, at + 16, s), f16_from(row, at + 80) * (both & 0xF),
                 -f16_from(row, at + 82) * (both >> 4));
}

// high bits: 32, low bits: 64, scales' low bits: 8, their high bits: 4, d: 2
Strip unpack_q3_k(Row row, uint at, uint s) {
    uvec4 high = fields(quad_from(row, at + s % 2 * 16), s / 2, 1);
    uint scale = field(byte_from(row, at + 96 + s % 8), s / 8, 4) |
                 field(byte_from(row, at + 104 + s % 4), s / 4, 2) << 4;
    return Strip(centred(two_bit_codes(row, at + 32, s) | high << 2, 4),
                 f16_from(row, at + 108) * (int(scale) - 32), 0);
}

// d: 2, -m: 2, then eight scales and eight mins of six bits. The first four of each have a byte,
// whose top two bits complete the last four, which share the last four bytes.
Strip with_scale_and_min(uvec4 codes, uvec4 head, uint s) {
    uvec3 bytes = (head.yzw >> s / 2 % 4 * 8) & 0xFF;
    uvec2 late = uvec2(bytes.z & 0xF, bytes.z >> 4) | (bytes.xy >> 6) << 4;
    uvec2 both = mix(late, bytes.xy & 0x3F, bvec2(s < 8));
    return Strip(codes, from_f16(head.x) * both.x, -from_f16(head.x >> 16) * both.y);
}

// 128 aligned bytes: each 32 of them hold 64 codes.
uvec4 four_bit_codes(Row row, uint at, uint s) {
    return fields(quad_at(row, at + s / 4 * 32 + s % 2 * 16), s / 2 % 2, 4);
}

// head: 16, codes: 128
Strip unpack_q4_k(Row row, uint at, uint s) {
    return with_scale_and_min(four_bit_codes(row, at + 16, s), quad_at(row, at), s);
}

// head: 16, high bits: 32, low bits: 128
Strip unpack_q5_k(Row row, uint at, uint s) {
    uvec4 high = fields(quad_at(row, at + 16 + s % 2 * 16), s / 2, 1);
    return with_scale_and_min(four_bit_codes(row, at + 48, s) | high << 4, quad_at(row, at), s);
}

// low bits: 128, high bits: 64, signed scales: 16, d: 2
Strip unpack_q6_k(Row row, uint at, uint s) {
    uvec4 low = fields(quad_from(row, at + s / 8 * 64 + s % 4 * 16), s / 4 % 2, 4);
    int scale = bitfieldExtract(int(byte_from(row, at + 192 + s)), 0, 8);
    return Strip(centred(low | two_bit_codes(row, at + 128, s) << 4, 32),
                 f16_from(row, at + 208) * scale, 0);
}

// d: 2, scales' high bits: 2, their low bits: 4, codes: 128
Strip unpack_iq4_xs(Row row, uint at, uint s) {
    uint scale = field(word_at(row, at + 4), s / 2, 4) | field(short_from(row, at + 2), s / 2, 2)
                                                             << 4;
    return Strip(levels(IQ4_LEVELS, fields(quad_from(row, at + 8 + s / 2 * 16), s % 2, 4)),
                 f16_from(row, at) * (int(scale) - 32), 0);
}

#include "codebooks.glsl"
#include "ternary.glsl"

bool has_offset(const uint type) {
    return type == OD_q4_1 || type == OD_q5_1 || type == OD_q2_k || type == OD_q4_k ||
           type == OD_q5_k;
}

#define UNPACK(name)                                                                               \
    case OD_##name:                                                                                \
        return unpack_##name(row, row.offset + n / (OD_##name##_BLOCK / STRIP) * row.stride,       \
                             n % (OD_##name##_BLOCK / STRIP))

// Strip `n` of the row. The planner accepts just the types that are listed here.
Strip unpack(const uint type, Row row, uint n) {
    switch (type) {
        UNPACK(q8_0);
        UNPACK(q4_0);
#ifndef CACHE_TYPES_ONLY
        UNPACK(q4_1);
        UNPACK(q5_0);
        UNPACK(q5_1);
        UNPACK(iq4_nl);
        UNPACK(q2_k);
        UNPACK(q3_k);
        UNPACK(q4_k);
        UNPACK(q5_k);
        UNPACK(q6_k);
        UNPACK(iq4_xs);
        UNPACK(mxfp4);
        UNPACK(nvfp4);
        UNPACK(tq1_0);
        UNPACK(tq2_0);
        UNPACK(iq1_s);
        UNPACK(iq1_m);
        UNPACK(iq2_xxs);
        UNPACK(iq2_xs);
        UNPACK(iq2_s);
        UNPACK(iq3_xxs);
        UNPACK(iq3_s);
#endif
    }
    return Strip(uvec4(0), 0, 0);
}
