// GGUF's block types, read in place, 16 elements at a time. In each of them such a strip has one
// scale, and its codes come from 16 bytes in a row.
//
// A block's body is a multiple of 16 bytes, and its rest is the few others. In GGUF's layout the
// block lies at a multiple of the largest power of two, up to 16, that divides its size. A PACKED
// row has all its bodies, aligned, and then from `row.stride` bytes on all its rests.
CONSTANT(101) bool PACKED = false;

const uint STRIP = 16;
const uint EACH_BYTE = 0x01010101u, TOP_BITS = 0x80808080u;

// Element i is `scale * code + offset`, where its code is signed byte i.
struct Strip {
    uvec4 codes;
    float scale, offset;
};

// The bytes at which a block's parts start.
struct Block {
    uint body, rest;
};

// Field `n` of a word, or of each byte, where fields have `bits` bits.
uint field(uint word, uint n, const uint bits) { return (word >> n * bits) & ((1u << bits) - 1); }
uvec4 fields(uvec4 bytes, uint n, const uint bits) {
    return (bytes >> n * bits) & (((1u << bits) - 1) * EACH_BYTE);
}

// As `fields`, moved up to bit `to`. With a constant `n` it takes one shift.
uvec4 high_fields(uvec4 bytes, uint n, const uint bits, const uint to) {
    uint from = n * bits, both = min(from, to);
    return (bytes >> from - both << to - both) & (((1u << bits) - 1) * EACH_BYTE << to);
}

uint byte_from(Row row, uint byte) { return field(word_at(row, byte), byte % 4, 8); }
uint short_from(Row row, uint byte) { return field(word_at(row, byte), byte / 2 % 2, 16); }
float f16_from(Row row, uint byte) { return from_f16(short_from(row, byte)); }

// Four bytes from an even one, which is a multiple of 4 if `aligned`.
uint word_from(Row row, uint byte, const bool aligned) {
    return aligned ? word_at(row, byte) : short_from(row, byte) | short_from(row, byte + 2) << 16;
}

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

uvec4 body_quad(Row row, uint byte) { return PACKED ? quad_at(row, byte) : quad_from(row, byte); }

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

const uint FP4_ZERO = 15;

// Twice the value of the E2M1 code in nibble `n` of each byte, plus FP4_ZERO. The sizes 0 to 7
// stand for 0, 1, 2, 3, 4, 6, 8 and 12: from 4 on the steps double, and the last doubles again.
// Those fit a nibble, so both strips of the bytes share most of the work.
uvec4 doubled_fp4(uvec4 bytes, uint n) {
    const uint EACH_NIBBLE = 0x11111111u;
    uvec4 large = bytes & 4 * EACH_NIBBLE, negative = bytes & 8 * EACH_NIBBLE;
    uvec4 past_four = bytes & large - (large >> 2);
    uvec4 size = (bytes & 7 * EACH_NIBBLE) + past_four + (past_four & past_four << 1);
    uvec4 flip = (negative << 1) - (negative >> 3); // 15 - size is size ^ 15.
    return fields(size ^ flip, n, 4) + fields(~flip, n, 4);
}

// Each of these gives a strip of a block, with the type's zero point still in its codes. `s` is the
// strip's number in binary, lowest digit first: where a caller unrolls some digits, the compiler
// then sees which loads and scales those strips share. The comments list the block's bytes.

uvec4 digits_of(uint n) { return uvec4(n) >> uvec4(0, 1, 2, 3) & 1; }
uint number_of(uvec4 s) { return s.x + 2 * s.y + 4 * s.z + 8 * s.w; }

// Byte `s` of 16.
uint byte_of(uvec4 bytes, uvec4 s) {
    uvec2 words = mix(bytes.xy, bytes.zw, bvec2(s.w));
    return field(words[s.z] >> 8 * s.x, 2 * s.y, 8);
}

// d: 2, codes: 32
Strip unpack_q8_0(Row row, Block at, uvec4 s) {
    return Strip(body_quad(row, at.body + 16 * s.x), f16_from(row, at.rest), 0);
}

// d: 2, codes: 16
Strip unpack_q4_0(Row row, Block at, uvec4 s) {
    return Strip(fields(body_quad(row, at.body), s.x, 4), f16_from(row, at.rest), 0);
}

// exponent: 1, codes: 16. The scale is 2^(exponent - 128), of which the least two are subnormal.
Strip unpack_mxfp4(Row row, Block at, uvec4 s) {
    uint exponent = byte_from(row, at.rest);
    float scale = uintBitsToFloat(exponent < 2 ? 1u << 21 + exponent : exponent - 1 << 23);
    uvec4 bytes = PACKED ? quad_at(row, at.body) : quad_from_any(row, at.body);
    return Strip(doubled_fp4(bytes, s.x), scale, 0);
}

// d: 2, m: 2, codes: 16
Strip unpack_q4_1(Row row, Block at, uvec4 s) {
    uint both = word_at(row, at.rest);
    return Strip(fields(body_quad(row, at.body), s.x, 4), from_f16(both), from_f16(both >> 16));
}

// d: 2, high bits: 4, low bits: 16
Strip unpack_q5_0(Row row, Block at, uvec4 s) {
    Strip strip = unpack_q4_0(row, at, s);
    strip.codes |= fifth_bits(short_from(row, at.rest + 2 + 2 * s.x));
    return strip;
}

// d: 2, m: 2, high bits: 4, low bits: 16
Strip unpack_q5_1(Row row, Block at, uvec4 s) {
    Strip strip = unpack_q4_1(row, at, s);
    strip.codes |= fifth_bits(field(word_at(row, at.rest + 4), s.x, 16));
    return strip;
}

// 64 bytes: each 32 of them hold 128 codes.
uvec4 two_bit_codes(Row row, uint at, uvec4 s) {
    return fields(body_quad(row, at + 32 * s.w + 16 * s.x), s.y + 2 * s.z, 2);
}

// scales and mins: 16, codes: 64, d: 2, -m: 2
Strip unpack_q2_k(Row row, Block at, uvec4 s) {
    uint small = byte_of(body_quad(row, at.body), s), large = word_at(row, at.rest);
    return Strip(two_bit_codes(row, at.body + 16, s), from_f16(large) * (small & 0xF),
                 -from_f16(large >> 16) * (small >> 4));
}

// high bits: 32, low bits: 64, scales' low bits: 8, their high bits: 4, d: 2
Strip unpack_q3_k(Row row, Block at, uvec4 s) {
    uvec4 high = high_fields(body_quad(row, at.body + 16 * s.x) >> 4 * s.w, s.y + 2 * s.z, 1, 2);
    uvec4 words = uvec4(word_at(row, at.rest), word_at(row, at.rest + 4), word_at(row, at.rest + 8),
                        word_at(row, at.rest + 12));
    uvec4 rest = mix(words >> 16 | uvec4(words.yzw, 0) << 16, words, bvec4(at.rest % 4 == 0));
    uvec4 scales = fields(rest.xyxy, s.w, 4) | fields(rest.zzzz, s.z + 2 * s.w, 2) << 4;
    return Strip(two_bit_codes(row, at.body + 32, s) | high,
                 from_f16(rest.w) * (int(byte_of(scales, s)) - 32), 0);
}

// d: 2, -m: 2, then eight scales and eight mins of six bits. The first four of each have a byte,
// whose top two bits complete the last four, which share the last four bytes.
Strip with_scale_and_min(uvec4 codes, uvec4 head, uvec4 s) {
    uvec2 late = (uvec2(head.w, head.w >> 4) & 0x0F0F0F0Fu) | (head.yz >> 2 & 0x30303030u);
    uvec2 both = mix(head.yz & 0x3F3F3F3Fu, late, bvec2(s.w)) >> 16 * s.z >> 8 * s.y & 0xFF;
    return Strip(codes, from_f16(head.x) * both.x, -from_f16(head.x >> 16) * both.y);
}

// 128 aligned bytes: each 32 of them hold 64 codes.
uvec4 four_bit_codes(Row row, uint at, uvec4 s) {
    return fields(quad_at(row, at + 64 * s.w + 32 * s.z + 16 * s.x), s.y, 4);
}

// head: 16, codes: 128
Strip unpack_q4_k(Row row, Block at, uvec4 s) {
    return with_scale_and_min(four_bit_codes(row, at.body + 16, s), quad_at(row, at.body), s);
}

// head: 16, high bits: 32, low bits: 128
Strip unpack_q5_k(Row row, Block at, uvec4 s) {
    uvec4 high = quad_at(row, at.body + 16 + 16 * s.x) >> 4 * s.w;
    uvec4 codes = four_bit_codes(row, at.body + 48, s) | high_fields(high, s.y + 2 * s.z, 1, 4);
    return with_scale_and_min(codes, quad_at(row, at.body), s);
}

// low bits: 128, high bits: 64, signed scales: 16, d: 2
Strip unpack_q6_k(Row row, Block at, uvec4 s) {
    uvec4 low = fields(body_quad(row, at.body + 64 * s.w + 16 * s.x + 32 * s.y), s.z, 4);
    uvec4 high = body_quad(row, at.body + 128 + 32 * s.w + 16 * s.x);
    int scale = bitfieldExtract(int(byte_of(body_quad(row, at.body + 192), s)), 0, 8);
    return Strip(low | high_fields(high, s.y + 2 * s.z, 2, 4), f16_from(row, at.rest) * scale, 0);
}

// scales: 4, codes: 32. A scale is unsigned E4M3, whose NaN counts as 0. As the bits of an f16 it
// is 256 times too small, and the levels are twice too large.
Strip unpack_nvfp4(Row row, Block at, uvec4 s) {
    uint scale = field(word_at(row, at.rest), s.x + 2 * s.y, 8);
    uvec4 runs = body_quad(row, at.body + 16 * s.y);
    uvec2 words = mix(runs.xy, runs.zw, bvec2(s.x));
    return Strip(uvec4(doubled_fp4(words.xyxy, 0).xy, doubled_fp4(words.xyxy, 1).xy),
                 from_f16(scale == 0x7F ? 0 : (scale & 0x7F) << 7) * 128, 0);
}

#include "codebooks.glsl"
#include "ternary.glsl"

uint zero_point(const uint type) {
    switch (type) {
    case OD_tq1_0:
    case OD_tq2_0: return 1;
    case OD_q3_k: return 4;
    case OD_q4_0: return 8;
    case OD_mxfp4:
    case OD_nvfp4: return FP4_ZERO;
    case OD_q5_0: return 16;
    case OD_q6_k: return 32;
    default: return 0;
    }
}

// Whether each 32 elements have one scale and one offset.
bool has_scale_per_32(const uint type) {
    return type == OD_q8_0 || type == OD_q4_0 || type == OD_q4_1 || type == OD_q5_0 ||
           type == OD_q5_1 || type == OD_iq4_nl || type == OD_mxfp4 || type == OD_q4_k ||
           type == OD_q5_k || type == OD_iq4_xs || type == OD_tq1_0 || type == OD_tq2_0 ||
           type == OD_iq1_s || type == OD_iq2_xxs || type == OD_iq3_xxs || type == OD_iq3_s;
}

bool has_offset(const uint type) {
    return type == OD_q4_1 || type == OD_q5_1 || type == OD_q2_k || type == OD_q4_k ||
           type == OD_q5_k;
}

const bool REST_AT_START = true, REST_AT_END = false;

// Block `n` of the row, where a block has `size` bytes.
Block find_block(Row row, uint n, const uint size, const bool rest_at_start) {
    const uint rest = size % 16, body = size - rest;
    if (PACKED) return Block(row.offset + n * body, row.offset + row.stride + n * rest);
    uint at = row.offset + n * size;
    return rest_at_start ? Block(at + rest, at) : Block(at, at + body);
}

#define STRIPS_OF(name) (OD_##name##_BLOCK / STRIP)

// For a routine that takes a Block. packing.py lists those of these types that have a rest.
#define UNPACK_PARTS(name, side)                                                                   \
    case OD_##name:                                                                                \
        return unpack_##name(                                                                      \
            row, find_block(row, n / STRIPS_OF(name), OD_##name##_BLOCK_BYTES, side), s)

#define UNPACK(name)                                                                               \
    case OD_##name:                                                                                \
        return unpack_##name(row, row.offset + n / STRIPS_OF(name) * OD_##name##_BLOCK_BYTES, s)

// Strip `s` of the block that holds the row's strip `n`, with the zero point still in its codes.
// The planner accepts just the types that are listed here.
Strip unpack_uncentred(const uint type, Row row, uint n, uvec4 s) {
    switch (type) {
        UNPACK_PARTS(q8_0, REST_AT_START);
        UNPACK_PARTS(q4_0, REST_AT_START);
#ifndef CACHE_TYPES_ONLY
        UNPACK_PARTS(q4_1, REST_AT_START);
        UNPACK_PARTS(q5_0, REST_AT_START);
        UNPACK_PARTS(q5_1, REST_AT_START);
        UNPACK_PARTS(iq4_nl, REST_AT_START);
        UNPACK_PARTS(q2_k, REST_AT_END);
        UNPACK_PARTS(q3_k, REST_AT_END);
        UNPACK_PARTS(q4_k, REST_AT_END);
        UNPACK_PARTS(q5_k, REST_AT_END);
        UNPACK_PARTS(q6_k, REST_AT_END);
        UNPACK_PARTS(iq4_xs, REST_AT_START);
        UNPACK_PARTS(mxfp4, REST_AT_START);
        UNPACK_PARTS(nvfp4, REST_AT_START);
        UNPACK_PARTS(tq1_0, REST_AT_END);
        UNPACK_PARTS(tq2_0, REST_AT_END);
        UNPACK_PARTS(iq1_s, REST_AT_START);
        UNPACK(iq1_m);
        UNPACK_PARTS(iq2_xxs, REST_AT_START);
        UNPACK(iq2_xs);
        UNPACK_PARTS(iq2_s, REST_AT_START);
        UNPACK_PARTS(iq3_xxs, REST_AT_START);
        UNPACK(iq3_s);
#endif
    }
    return Strip(uvec4(0), 0, 0);
}

// Strip `n` of the row.
Strip unpack(const uint type, Row row, uint n) {
    Strip strip = unpack_uncentred(type, row, n, digits_of(n));
    if (zero_point(type) != 0) strip.codes = centred(strip.codes, zero_point(type));
    return strip;
}
